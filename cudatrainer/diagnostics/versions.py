"""The driver and the libraries that the trainer finds, and what to do about each mismatch."""

import importlib
import platform
from collections.abc import Iterator
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from cudatrainer.device.toolkit import OLDEST_MAJOR, ToolkitError, dotted, downgrade_for, extra_for, find_toolkit
from cudatrainer.support.platforms import IS_MAC, driver_version

# By requirement, the module that tells its version. A test keeps these in step with setup.cfg.
SUPPORTED = {
    "numba>=0.68,<0.69": "numba",
    "numba-cuda>=0.30.4,<0.31": "numba_cuda",
    "numpy>=2.0,<2.6": "numpy",
    "cuda-core>=1.0,<2": "cuda.core",
}
MISSING = "does not import"


class Finding(NamedTuple):
    name: str
    version: str
    remedy: str = ""


def imported_version(module: str) -> Version | None:
    try:
        return Version(importlib.import_module(module).__version__)
    except ImportError:
        return None


def _cuda_findings() -> Iterator[Finding]:
    driver = driver_version()
    if driver is None:
        yield Finding("NVIDIA driver", "none")
        return
    too_old = driver[0] < OLDEST_MAJOR
    yield Finding("NVIDIA driver", f"for CUDA {dotted(driver)}", "update it to version 525 or later" if too_old else "")
    try:
        toolkit = find_toolkit()
    except ToolkitError as error:
        if bindings := imported_version("cuda.bindings"):
            yield Finding("cuda-bindings", str(bindings), downgrade_for(driver) if bindings.major > driver[0] else "")
        else:
            yield Finding("cuda-bindings", MISSING, f"{extra_for(driver)} in a new environment")
        yield Finding("CUDA compiler", str(error), f"{extra_for(driver)}, or set CUDA_HOME")
        return
    for name, version in toolkit.versions().items():
        yield Finding(name, dotted(version), toolkit.remedies(driver).get(name, ""))


def findings() -> Iterator[Finding]:
    yield Finding("Python", platform.python_version())
    for text, module in SUPPORTED.items():
        if IS_MAC and "cuda" in module:
            continue
        requirement, version = Requirement(text), imported_version(module)
        is_supported = version is not None and requirement.specifier.contains(version, prereleases=True)
        yield Finding(requirement.name, str(version or MISSING), "" if is_supported else f"pip install '{text}'")
    yield from _cuda_findings()
