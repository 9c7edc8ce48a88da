"""Runs the tests that need the emulator or the simulator. Neither can be switched on within a process."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.emulator.build import cuda_header
from tests.support import ROOT

pytestmark = pytest.mark.long(rank=2)


def assert_passes(*command, **environment):
    finished = subprocess.run(
        [*command, "-q", "-p", "no:cacheprovider"],
        cwd=ROOT,
        env={key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")} | environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    print(finished.stdout)
    assert finished.returncode == 0 and " passed" in finished.stdout


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
@pytest.mark.skipif(not cuda_header(), reason="the emulator needs cuda.h")
@pytest.mark.parametrize("speed", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_in_the_emulator(speed):
    assert_passes(
        sys.executable, "tests/emulator/run", "python", "-m", "pytest", "-m", f"(cuda or emulator) and {speed}"
    )


def test_in_the_simulator():
    assert_passes(sys.executable, "-m", "pytest", "tests/kernels", "-m", "simulator", NUMBA_ENABLE_CUDASIM="1")
