"""Turns a kernel into a cubin for one architecture, through a disk cache.

The driver gets machine code, not PTX: an older driver of the same CUDA major cannot compile a newer toolkit's PTX.
"""

import hashlib
import re
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numba
import numba_cuda
import numpy as np
from numba import cuda

from cudatrainer.device.toolkit import find_toolkit, link_ptx
from cudatrainer.errors import TrainerError
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.compile_cache import cache_folder, one_process_at_a_time
from kernels.cuda.kernel import Kernel
from kernels.cuda.types import Parameter

Capability = tuple[int, int]

NO_CACHE_SINCE = 12, 5
# One PTX serves every card, since linking retargets it. For targets after sm_90, NVVM would leave loops rolled.
PTX_TARGET = 7, 5

# numba-cuda 0.30 still calls this alias, which numpy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)


class Binary(NamedTuple):
    entry: str
    report: str  # registers, shared memory and spills, as ptxas prints them
    ptx: str
    cubin: bytes


def _numba_type(parameter: Parameter) -> numba.types.Type:
    if parameter.floats:
        return numba.types.NamedUniTuple(numba.float32, parameter.floats, parameter.dtype)
    scalar = numba.from_dtype(np.dtype(parameter.dtype))
    return numba.types.CPointer(scalar) if parameter.is_pointer else scalar


def compile_ptx(kernel: Kernel) -> str:
    find_toolkit()  # numba may not find a system's NVVM by itself
    signature = tuple(map(_numba_type, kernel.parameters))
    # Older cards hold 1024 threads an SM, and ptxas ignores a bound that cannot be met.
    bounds = kernel.threads, min(kernel.resident, 1024 // kernel.threads)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return cuda.compile(
            kernel.function, signature, device=False, abi="numba", cc=PTX_TARGET, fastmath=True, launch_bounds=bounds
        )[0]


def link(ptx: str, capability: Capability) -> Binary:
    # With -lineinfo the cubin carries its PTX, which profilers and sanitizers show. The code stays the same.
    options = ["-arch=sm_{}{}".format(*capability), "-lineinfo", "-Xptxas=-v", "-verbose"]
    if find_toolkit().nvjitlink >= NO_CACHE_SINCE:
        options.append("-no-cache")  # with a real driver, a repeated link would come from a cache without its report
    cubin, log = link_ptx(ptx, options)
    entry = re.findall(r"\.entry\s+(\w+)", ptx)[0]
    return Binary(entry, log.replace(entry, "kernel"), ptx, cubin)


def build(kernel: Kernel, capability: Capability) -> Binary:
    folder = cache_folder("cuda")
    if folder is None:
        return link(compile_ptx(kernel), capability)
    own_file = Path(kernel.function.__code__.co_filename).read_bytes()  # it may lie outside `kernels`
    made_by = repr([kernel.choices, find_toolkit(), numba_cuda.__version__]).encode()
    path = folder / "{}-sm{}{}-{}".format(kernel.name, *capability, hashlib.sha256(own_file + made_by).hexdigest()[:16])
    with one_process_at_a_time(path.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            checksum, content = path.read_bytes().split(b"\0", 1)
            if int(checksum) == zlib.crc32(content):
                entry, report, ptx, cubin = content.split(b"\0", 3)
                return Binary(entry.decode(), report.decode(), ptx.decode(), cubin)
        binary = link(compile_ptx(kernel), capability)
        content = b"\0".join([binary.entry.encode(), binary.report.encode(), binary.ptx.encode(), binary.cubin])
        with suppress(TrainerError), atomic_write(path) as file:
            file.write(b"%d\0%s" % (zlib.crc32(content), content))
    return binary
