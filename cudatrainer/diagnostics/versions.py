"""The driver and the packages that the trainer finds, and what to do about each mismatch."""

import ctypes
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import NamedTuple

# From which version, and below which. A test keeps these in step with setup.cfg.
SUPPORTED = {
    "numba": ((0, 68), (0, 69)),
    "numba-cuda": ((0, 30, 4), (0, 31)),
    "numpy": ((2, 0), (2, 5)),
    "cuda-core": ((1, 0), (2,)),
}
COMPILERS = {12: "nvidia-cuda-nvcc-cu12", 13: "nvidia-nvvm"}


class Finding(NamedTuple):
    name: str
    version: str
    remedy: str = ""


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _driver_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _cuda_findings() -> Iterator[Finding]:
    driver = _driver_version()
    if driver is None:
        yield Finding("NVIDIA driver", "none")
        return
    too_old = driver[0] < min(COMPILERS)
    yield Finding("NVIDIA driver", f"for CUDA {dotted(driver)}", "update it to version 525 or later" * too_old)
    remedy = f"pip install '.[cu{max(min(driver[0], max(COMPILERS)), min(COMPILERS))}]' in a new environment"
    compilers = [(name, installed(name)) for name in COMPILERS.values() if installed(name)]
    for name, version in [("cuda-bindings", installed("cuda-bindings")), *(compilers or [("CUDA compiler", None)])]:
        suits = version is not None and _numbers(version)[0] <= driver[0]
        yield Finding(name, version or "no package", "" if suits else remedy)


def findings() -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    for package, (first, beyond) in SUPPORTED.items():
        version = installed(package)
        suits = version is not None and first <= _numbers(version) < beyond
        remedy = "" if suits else f"pip install '{package}>={dotted(first)},<{dotted(beyond)}'"
        yield Finding(package, version or "no package", remedy)
    yield from _cuda_findings()
