"""The CUDA compiler's libraries: which versions they say they are, and whether they fit each other and the driver.

The libraries come from NVIDIA's wheels or from a toolkit on the system. Each is found on its own, so they can differ.
"""

import ctypes
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from packaging.version import parse

Version = tuple[int, ...]

SYSTEM_TOOLKIT = "/usr/local/cuda"
OLDEST_MAJOR, NEWEST_MAJOR = 12, 13
EMPTY_MODULE = b"""
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-\
v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""

# NVIDIA's loader looks here last, after the wheels and the system's library path, and only if it is told to.
if os.path.isdir(SYSTEM_TOOLKIT) and "CUDA_PATH" not in os.environ:
    os.environ.setdefault("CUDA_HOME", SYSTEM_TOOLKIT)


class ToolkitError(Exception):
    pass


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def extra_for(driver: Version) -> str:
    return f"pip install '.[cu{min(max(driver[0], OLDEST_MAJOR), NEWEST_MAJOR)}]'"


def downgrade_for(driver: Version) -> str:
    return f"too new for this CUDA {driver[0]} driver; {extra_for(driver)} in a new environment"


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Linked(NamedTuple):
    cubin: bytes
    log: str


def link_ptx(ptx: str, options: list[str]) -> Linked:
    """Raises ToolkitError if the linker does not start, and RuntimeError with its reason if it refuses the PTX."""
    from cuda.bindings import nvjitlink

    try:
        linker = nvjitlink.create(len(options), options)
    except Exception as error:  # the bindings' errors have no common base
        raise ToolkitError(f"nvJitLink does not start with {' '.join(options)} ({_cause(error)})") from error
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx.encode()), "kernel")
        nvjitlink.complete(linker)
        cubin, log = bytearray(nvjitlink.get_linked_cubin_size(linker)), bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError as error:
        nvjitlink.get_error_log(linker, log := bytearray(nvjitlink.get_error_log_size(linker)))
        raise RuntimeError(log.strip(b"\0\n").decode() or str(error)) from error
    finally:
        nvjitlink.destroy(linker)
    return Linked(bytes(cubin), log.replace(b"\0", b"").decode())


def _load_nvvm() -> None:
    """NVIDIA's loader knows only a toolkit's nvvm/lib64. It takes a library that is already loaded."""
    from cuda import pathfinder

    try:
        pathfinder.load_nvidia_dynamic_lib("nvvm")
    except pathfinder.DynamicLibNotFoundError:
        roots = filter(None, [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), SYSTEM_TOOLKIT])
        found = [path for root in roots for path in sorted(Path(root).glob("lib*/libnvvm.so*"))]
        if not found:
            raise
        ctypes.CDLL(str(found[0]))


def _empty_ptx() -> str:
    """NVVM tells its CUDA release nowhere but in the PTX that it writes."""
    from cuda.bindings import nvvm

    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, EMPTY_MODULE, len(EMPTY_MODULE), "empty")
        nvvm.compile_program(program, 1, ["-arch=compute_75"])
        nvvm.get_compiled_result(program, ptx := bytearray(nvvm.get_compiled_result_size(program)))
    finally:
        nvvm.destroy_program(program)
    return ptx.rstrip(b"\0").decode()


class Toolkit(NamedTuple):
    bindings: Version  # calls the driver and the other three
    nvvm: Version  # turns numba's code into PTX
    nvjitlink: Version  # turns PTX into machine code
    nvrtc: Version  # numba asks it which architectures there are
    links: bool  # whether nvJitLink takes the PTX that NVVM writes

    def remedies(self, driver: Version) -> dict[str, str]:
        """What to do about each library that cannot be used."""
        found = {name: downgrade_for(driver) for name, version in self.versions().items() if version[0] > driver[0]}
        if not found and not self.links:
            package = "nvidia-nvjitlink" + ("-cu12" if self.nvvm[0] == 12 else "")
            found["nvJitLink"] = (
                f"older than NVVM {dotted(self.nvvm[:2])}, whose PTX it refuses (installing torch can cause this); "
                f"pip install '{package}>={dotted(self.nvvm[:2])},<{self.nvvm[0] + 1}'"
            )
        return found

    def versions(self) -> dict[str, Version]:
        return {"cuda-bindings": self.bindings, "NVVM": self.nvvm, "nvJitLink": self.nvjitlink, "NVRTC": self.nvrtc}


@functools.cache
def find_toolkit() -> Toolkit:
    try:
        from cuda.bindings import __version__, nvjitlink, nvrtc

        _load_nvvm()
        ptx = _empty_ptx()
        release = tuple(map(int, re.findall(r"release [\d.]+, V([\d.]+)", ptx)[0].split(".")))
        bindings = parse(__version__).release
        toolkit = Toolkit(bindings, release, tuple(nvjitlink.version()), tuple(nvrtc.nvrtcVersion()[1:]), links=True)
    except Exception as error:  # the bindings' errors have no common base
        raise ToolkitError(f"the CUDA compiler's libraries are missing or older than 12.3 ({_cause(error)})") from error
    try:
        link_ptx(ptx, ["-arch=sm_75"])
    except RuntimeError:
        return toolkit._replace(links=False)
    return toolkit
