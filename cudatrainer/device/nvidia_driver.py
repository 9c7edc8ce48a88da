"""Whether there is an NVIDIA driver. bin/environment.py runs this file before anything is installed."""

import ctypes


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10
