"""How a CUDA kernel is declared, and the small device functions that several of them use.

A kernel takes bare pointers and 32-bit scalars, which its annotations name. numba widens integer arithmetic to
64 bits and float literals to float64, so results are cast back with `u32`, `i32` and `f32`.
"""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numba import cuda

from kernels.common import JUST_UNDER_HALF, AdamStep
from kernels.intrinsics import multiply_rounded, pick_bytes

u32: Any = np.uint32
i32: Any = np.int32
f32: Any = np.float32

WARP = 32
ZERO, ONE = f32(0), f32(1)
NOTHING = ZERO, ZERO, ZERO, ZERO


class Parameter(NamedTuple):
    dtype: Any  # a NumPy scalar type, or AdamStep
    is_pointer: bool = False


U8s: TypeAlias = Annotated[Any, Parameter(np.uint8, is_pointer=True)]
U32s: TypeAlias = Annotated[Any, Parameter(np.uint32, is_pointer=True)]
I32s: TypeAlias = Annotated[Any, Parameter(np.int32, is_pointer=True)]
F32s: TypeAlias = Annotated[Any, Parameter(np.float32, is_pointer=True)]
U32: TypeAlias = Annotated[Any, Parameter(np.uint32)]
F32: TypeAlias = Annotated[Any, Parameter(np.float32)]
Step: TypeAlias = Annotated[AdamStep, Parameter(AdamStep)]


class Kernel:
    """A numba.cuda kernel for one-dimensional blocks of `threads`, of which `resident` must fit on an SM."""

    def __init__(self, function: Callable[..., None], threads: int, resident: int, variant: str) -> None:
        self.function, self.threads, self.resident = function, threads, resident
        self.name = function.__name__.lstrip("_") + variant
        declared = inspect.signature(function).parameters.values()
        self.parameters: list[Parameter] = [parameter.annotation.__metadata__[0] for parameter in declared]


def kernel(threads: int, resident: int = 1, variant: str = "") -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, threads, resident, variant)


device_function = cuda.jit(device=True, fastmath=True, forceinline=True)


@device_function
def crelu(value: Any) -> Any:
    return min(max(value, ZERO), ONE)


@device_function
def quantize(value: Any, scale: Any) -> Any:
    """round(value * scale), half away from zero."""
    scaled = multiply_rounded(value, scale)
    return i32(scaled + f32(math.copysign(JUST_UNDER_HALF, scaled)))


@device_function
def byte(word: Any, index: int) -> Any:
    return pick_bytes(word, 0, 0x4440 + index)


@device_function
def pack_shorts(low: Any, high: Any) -> Any:
    return pick_bytes(low, high, 0x5410)


@device_function
def pack_bytes(a: Any, b: Any, c: Any, d: Any) -> Any:
    return pack_shorts(pick_bytes(a, b, 0x40), pick_bytes(c, d, 0x40))


@device_function
def add4(a: Any, b: Any) -> Any:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]
