"""Finds or builds the Python environment that the scripts of a checkout run in.

Standard library only. As a script, `environment.py EXTRA ...` prints the interpreter's path.
"""

import configparser
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
from io import FileIO
from pathlib import Path
from types import SimpleNamespace
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PLATFORM = SimpleNamespace(**runpy.run_path(str(ROOT / "cudatrainer" / "support" / "platforms.py")))
VENV_PYTHON = VENV / PLATFORM.VENV_PYTHON
INSTALLED = VENV / "cudatrainer-requirements.json"
CUDA_EXTRAS = {"cu12", "cu13"}
COMMAND_EXTRAS = {
    "plotRuns": "plot",
    "inspectNet": "plot",
    "pgnToTrainingData": "pgn",
    "convertData": "pgn",
    "matchNets": "pgn",
    "generateData": "pgn",
    "relabelData": "pgn",
    "gpu-report": "test",
}
TEST_EXTRAS = "test", "cuda", "pgn", "plot", "mpi", "tensorboard"
# cuda-python is only a metapackage, and a server often has its parts without it.
MODULES = {"cuda-python": "cuda.bindings", "cuda-core": "cuda.core", "pyyaml": "yaml", "pytest-xdist": "xdist"}
ONLY_FOR_CONVERTING = "xopen"  # a Python that lacks it can still train
NOT_MODULES = {"mpich", "nvidia-cuda-nvdisasm", "types-psutil", "types-PyYAML", "import-linter"}


def requirements(extras: set[str]) -> list[str]:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lists = [config["options"]["install_requires"], *(config["options.extras_require"][e] for e in extras)]
    lines = {line for text in lists for line in text.splitlines() if line}
    return sorted(line.partition(";")[0] for line in lines if f'sys_platform != "{sys.platform}"' not in line)


def driver_extra() -> str | None:
    """The CUDA extra that suits the NVIDIA driver, or None without a driver."""
    version = PLATFORM.driver_version()
    if version is None:
        return None
    return "cu13" if version[0] >= 13 else "cu12"


def is_importable(requirement: str) -> bool:
    name = re.split(r"[^\w-]", requirement)[0]
    if name in NOT_MODULES:
        return any(importlib.metadata.distributions(name=name))
    try:
        return importlib.util.find_spec(MODULES.get(name, name.replace("-", "_"))) is not None
    except ImportError:  # of a parent package
        return False


def has_compiler() -> bool:
    """From NVIDIA's wheels or from a toolkit on the system, as the trainer itself finds it."""
    probe = [sys.executable, "-c", "from cudatrainer.device.toolkit import find_toolkit; find_toolkit()"]
    return subprocess.run(probe, cwd=ROOT, capture_output=True).returncode == 0


def interpreter(*extras: str, needed: list[str] | None = None) -> Path:
    """A Python with the dependencies and these extras. "cuda" asks for a CUDA compiler even without a driver.

    The Python at hand serves if it has them, or in place of the extras' packages those that are `needed`.
    """
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before anything has checked the version)
        sys.exit(f"error: cudatrainer needs Python 3.11 or later; {sys.executable} is older")
    wanted = set(extras) - {"cuda"}
    packages = requirements(wanted) if needed is None else requirements(set()) + needed
    packages = [package for package in packages if not package.startswith(ONLY_FOR_CONVERTING)]
    in_our_venv = Path(sys.prefix).resolve() == VENV.resolve()
    if not in_our_venv and all(map(is_importable, packages)) and ("cuda" not in extras or has_compiler()):
        return Path(sys.executable)
    try:
        update_venv(wanted, needs_cuda="cuda" in extras)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: could not set up {VENV}: {error}")
    return VENV_PYTHON


def interpreter_for_tests() -> Path:
    """Our own .venv gets all that the tests can use. In another Python, those skip that lack something."""
    return interpreter(*TEST_EXTRAS, needed=["pytest"])


def asks_for_tensorboard(arguments: list[str]) -> bool:
    """By the flag, or in a config or a sweep."""
    configs = (Path(each.removeprefix("--config=")) for each in arguments if each.endswith((".yaml", ".yml")))
    with contextlib.suppress(OSError):
        return "--tensorboard" in arguments or any(
            b"tensorboard" in each.read_bytes() for each in configs if each.is_file()
        )
    return False


def interpreter_for(arguments: list[str]) -> Path:
    """The Python for a command. Our own .venv gets the command's extras; any other is left as it is."""
    python = interpreter()
    extras = set(COMMAND_EXTRAS.get(arguments[0] if arguments else "", "").split())
    extras |= {"mpi" for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK") if name in os.environ}
    extras |= {"tensorboard"} if asks_for_tensorboard(arguments) else set()
    converts = bool(arguments) and arguments[0].endswith(("convertData", "ToTrainingData"))
    if (python == VENV_PYTHON and extras) or (converts and not is_importable(ONLY_FOR_CONVERTING)):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):  # the command says what it lacks
            update_venv(extras, needs_cuda=False)
            return VENV_PYTHON
    return python


def missing_extras(wanted: set[str], needs_cuda: bool) -> set[str] | None:
    """All the extras that .venv should have, or None if it is up to date."""
    exists = INSTALLED.exists() and VENV_PYTHON.exists()
    state = json.loads(INSTALLED.read_text()) if exists else {"extras": [], "requirements": []}
    extras = wanted | set(state["extras"])
    if suited := driver_extra():
        extras = extras - CUDA_EXTRAS | {suited}
    elif needs_cuda and not extras & CUDA_EXTRAS:
        extras.add("cu13")
    return None if requirements(extras) == state["requirements"] else extras


def update_venv(wanted: set[str], needs_cuda: bool) -> None:
    if missing_extras(wanted, needs_cuda) is None:
        return
    with FileIO(ROOT / ".venv.lock", "a") as lock, PLATFORM.locked_byte(lock):
        extras = missing_extras(wanted, needs_cuda)
        if extras is None:
            return
        print(f"Setting up {VENV} ({', '.join(sorted(extras)) or 'CPU only'}) ...", file=sys.stderr)
        before = set(json.loads(INSTALLED.read_text())["extras"]) if INSTALLED.exists() else None
        # The two CUDA majors cannot share an environment.
        if before is None or before & CUDA_EXTRAS - extras or not VENV_PYTHON.exists():
            base_python = Path(sys.executable).resolve()
            subprocess.run([base_python, "-m", "venv", "--clear", VENV], check=True, stdout=sys.stderr)
        pip = [str(VENV_PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, *requirements(extras)], check=True, stdout=sys.stderr)
        INSTALLED.write_text(json.dumps({"extras": sorted(extras), "requirements": requirements(extras)}))


def hand_over(python: Path, *arguments: str) -> NoReturn:
    """Becomes `python`, with this checkout ahead of any installed copy and of the working folder."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    sys.exit(PLATFORM.become([str(python), "-P", *arguments]))


if __name__ == "__main__":
    print(interpreter(*sys.argv[1:]))
