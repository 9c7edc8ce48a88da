"""Runs the CUDA launchers on NumPy arrays, under Numba's simulator."""

import sys

import numpy as np
from numba import cuda
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray


def poisoned(count, dtype):
    """Uninitialised memory, in a form that spoils whatever reads it."""
    return np.full(count, np.nan if dtype == np.float32 else 0x5B, dtype)


def _shared_array(memory, shape, dtype, alignment=None):
    caller = sys._getframe(1)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), poisoned(shape, dtype))


def accept_compiler_hints():
    """The simulator refuses `forceinline` and `alignment`. This must run before the kernels are imported."""
    from numba.cuda.simulator.kernelapi import FakeCUDAShared

    jit = cuda.jit
    cuda.jit = lambda *arguments, forceinline=False, **options: jit(*arguments, **options)
    FakeCUDAShared.array = _shared_array


class SimulatedStream:
    def __init__(self, max_blocks=None):
        self._max_blocks = max_blocks

    def launch(self, kernel, blocks, *arguments):
        typed = []
        for (dtype, is_pointer), argument in zip(kernel.parameters, arguments, strict=True):
            assert not is_pointer or argument.dtype == dtype
            # The simulator would copy a bare array, and two arguments that overlap would then part.
            as_given = FakeCUDAArray if is_pointer else (lambda same: same) if isinstance(argument, tuple) else dtype
            typed.append(as_given(argument))
        cuda.jit(kernel.function)[min(blocks, self._max_blocks or blocks), kernel.threads](*typed)

    def zero(self, buffer):
        buffer.fill(0)
