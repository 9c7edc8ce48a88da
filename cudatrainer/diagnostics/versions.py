"""The driver and the libraries that the trainer finds, and what to do about each mismatch."""

import importlib
import platform
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudatrainer.device.toolkit import (
    OLDEST_MAJOR,
    ToolkitError,
    Version,
    dotted,
    driver_version,
    extra_for,
    find_toolkit,
)

# The module, from which version, and below which. A test keeps these in step with setup.cfg.
SUPPORTED = {
    "numba": ("numba", (0, 68), (0, 69)),
    "numba-cuda": ("numba_cuda", (0, 30, 4), (0, 31)),
    "numpy": ("numpy", (2, 0), (2, 6)),
    "cuda-core": ("cuda.core", (1, 0), (2,)),
}
MISSING = "does not import"


class Finding(NamedTuple):
    name: str
    version: str
    remedy: str = ""


def imported_version(module: str) -> Version | None:
    try:
        version = importlib.import_module(module).__version__
    except ImportError:
        return None
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _cuda_findings() -> Iterator[Finding]:
    driver = driver_version()
    if driver is None:
        yield Finding("NVIDIA driver", "none")
        return
    too_old = driver[0] < OLDEST_MAJOR
    yield Finding("NVIDIA driver", f"for CUDA {dotted(driver)}", "update it to version 525 or later" * too_old)
    bindings = imported_version("cuda.bindings")
    remedy = "" if bindings and bindings[0] <= driver[0] else f"{extra_for(driver)} in a new environment"
    yield Finding("cuda-bindings", dotted(bindings) if bindings else MISSING, remedy)
    try:
        toolkit = find_toolkit()
    except ToolkitError as error:
        yield Finding("CUDA compiler", str(error), f"{extra_for(driver)}, or set CUDA_HOME")
        return
    for name, version in toolkit.versions().items():
        yield Finding(name, dotted(version), toolkit.remedies(driver).get(name, ""))


def findings() -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    for package, (module, first, beyond) in SUPPORTED.items():
        version = imported_version(module)
        remedy = f"pip install '{package}>={dotted(first)},<{dotted(beyond)}'"
        yield Finding(
            package, dotted(version) if version else MISSING, "" if version and first <= version < beyond else remedy
        )
    yield from _cuda_findings()
