import ctypes

import pytest


@pytest.fixture
def take_faults(capfd):
    """Returns what the emulator has reported since the last call, and forgives it."""

    def take():
        count = ctypes.CDLL("libcuda.so.1").emulator_take_faults()
        lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("emulator: ")]
        assert len(lines) == count
        return "\n".join(lines)

    return take
