import os
import subprocess
import sys

import pytest

from bin import environment
from tests.platforms.wine import UV, build_wheel
from tests.support import ROOT, same_bytes, train, train_arguments

AS_ON_A_MAC = """
import sys, numba.core, psutil, filelock, subprocess, ctypes.util
sys.modules.update(dict.fromkeys(["cuda", "numba_cuda", "numba.cuda"]))
real, sys.platform = sys.platform, "darwin"
import cudatrainer.support.platforms
sys.platform = real
del psutil.Process.cpu_affinity
from cudatrainer.cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("uv")
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "aarch64-manylinux_2_34"])
def test_the_requirements_resolve_to_wheels(wheel, platform):
    target = "--python", sys.executable, "--python-platform", platform, "--python-version", "3.12"
    wheels = "--only-binary", ":all:", "--no-binary", "chess"  # which is Python alone
    command, wanted = [*UV[:-1], "pip", "compile", *target, *wheels, "-"], f"{wheel}[cu13,pgn,plot,tensorboard,test]"
    variables = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    pinned = subprocess.check_output(command, input=wanted, env=variables, text=True)
    assert "\nnumba==" in pinned and ("\nnumba-cuda==" in pinned) == ("\ncuda-" in pinned) == ("darwin" not in platform)


def test_a_checkout_on_a_mac_asks_for_no_cuda_package(monkeypatch):
    assert any("cuda" in name for name in environment.requirements(set()))
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not [name for name in environment.requirements({"cu13", "test"}) if "cuda" in name or ";" in name]


def test_a_mac_trains_without_the_cuda_packages_and_says_why_it_has_no_card(tmp_path):
    def on_a_mac(*arguments):
        return subprocess.run([sys.executable, "-c", AS_ON_A_MAC, *arguments], cwd=ROOT, capture_output=True, text=True)

    train(tmp_path / "linux", iterations=1)
    assert on_a_mac(*train_arguments(tmp_path / "mac", iterations=1, device="auto")).returncode == 0
    assert same_bytes(tmp_path / "linux/linux.pnn", tmp_path / "mac/mac.pnn")
    assert "macOS has no CUDA" in on_a_mac(*train_arguments(tmp_path / "card", device="cuda")).stderr
