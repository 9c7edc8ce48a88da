"""A Windows Python under Wine, with the trainer installed from its wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

UV = sys.executable, "-m", "uv", "--quiet"
PACKAGED = "cudatrainer", "kernels", "setup.cfg", "pyproject.toml", "README.md"


def build_wheel(folder):
    """From a copy, since setuptools leaves files beside the source."""
    source = folder / "source"
    source.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    subprocess.run([*UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, source], check=True)
    return next(folder.glob("*.whl"))


def windows_path(path):
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


class Wine:
    def __init__(self, folder):
        self.home = folder / "python"
        self.python = windows_path(self.home / "python.exe")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "WINEPREFIX": str(folder / "prefix"),
            "WINEPATH": f"{windows_path(self.home)};{windows_path(self.home / 'Library/bin')}",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe,mscoree,mshtml=d",
            "WINEDEBUG": "-all",
            "LC_ALL": "C.UTF-8",
        }

    def install(self, wheel):
        conda = "micromamba", "create", "-qy", "-c", "conda-forge", "--platform", "win-64", "python=3.12"
        subprocess.run([*conda, "-p", self.home], check=True)
        packages, target = self.home / "Lib/site-packages", ("--python-platform", "windows", "--python-version", "3.12")
        install = *UV, "pip", "install", "--python", sys.executable, *target, "--target", packages
        subprocess.run([*install, f"{wheel}[pgn,plot]"], check=True)
        (packages / "sitecustomize.py").write_text('import sys\nsys.modules["_wmi"] = None  # it crashes in Wine 8\n')
        Path(self.variables["WINEPREFIX"]).mkdir()
        # Otherwise Wine boots for every command, and its services keep the pipes open until they time out.
        subprocess.run(["wineserver", "--persistent"], env=self.variables, check=True)
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=self.variables, check=True)

    def start(self, *arguments, cwd):
        """Python with these arguments. Under Wine it starts only if all three streams are pipes."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = ["wine", self.python, *map(str, arguments)]
        return subprocess.Popen(command, cwd=cwd, env=self.variables, encoding="utf-8", errors="replace", **pipes)

    def close(self):
        subprocess.run(["wineserver", "--kill"], env=self.variables)
