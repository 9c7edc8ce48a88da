"""How a CUDA kernel is declared, and the small device functions that several of them use.

A kernel takes bare pointers and 32-bit scalars, which its annotations name. A team is eight neighbouring lanes of a
warp: at 16 bytes each, they move one 128-byte line together.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import ParamSpec, cast

from numba import cuda

from kernels import formulas
from kernels.cuda.intrinsics import multiply_add, multiply_rounded, pick_bytes, reciprocal, shuffle_xor, square_root
from kernels.cuda.types import Floats, Four, Parameter, i32, u32
from kernels.formulas import JUST_UNDER_HALF, ONE, ZERO, Formula, f32
from kernels.units import TINY

Choices = ParamSpec("Choices")

WARP = 32
TEAM = 8
NOTHING = ZERO, ZERO, ZERO, ZERO


class Kernel:
    """A numba.cuda kernel for one-dimensional blocks of `threads`, of which `resident` must fit on an SM."""

    def __init__(self, function: Callable[..., None], threads: int, resident: int, suffix: str) -> None:
        self.function, self.threads, self.resident = function, threads, resident
        self.name = function.__name__.lstrip("_") + suffix
        self.choices = ""  # what a factory made it for
        declared = inspect.signature(function).parameters.values()
        self.parameters: list[Parameter] = [parameter.annotation.__metadata__[0] for parameter in declared]


def kernel(threads: int, resident: int = 1, suffix: str = "") -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, threads, resident, suffix)


def kernel_factory(make: Callable[Choices, Kernel]) -> Callable[Choices, Kernel]:
    """For a kernel that has plain values compiled in. They become part of its key in the compile cache."""

    def made_for(*choices: Choices.args, **named: Choices.kwargs) -> Kernel:
        made = make(*choices, **named)
        made.choices = repr((choices, named))
        return made

    return cast(Callable[Choices, Kernel], functools.cache(made_for))


def device_function(function: Formula) -> Formula:
    return cuda.jit(device=True, fastmath=True, forceinline=True)(function)


@device_function
def _sigmoid(value: float) -> float:
    return ONE / (ONE + f32(math.exp(-value)))


@device_function
def _power(base: float, exponent: float) -> float:
    return f32(math.exp(exponent * f32(math.log(base))))


@device_function
def _scaled_square(factor: float, value: float) -> float:
    return multiply_rounded(multiply_rounded(factor, value), value)


@device_function
def _quotient_plus_product(dividend: float, divisor: float, a: float, b: float) -> float:
    return multiply_add(dividend, reciprocal(divisor), multiply_rounded(a, b))


device_formula = formulas.scalar_compiler(
    device_function,
    sigmoid=_sigmoid,
    power=_power,
    multiply=multiply_rounded,
    multiply_add=multiply_add,
    scaled_square=_scaled_square,
    quotient_plus_product=_quotient_plus_product,
    square_root=square_root,
    flush=device_function(lambda value: value),  # `multiply_add` flushes denormals already
)


@device_function
def quantize(value: float, scale: float) -> int:
    """round(value * scale), half away from zero."""
    scaled = multiply_rounded(value, scale)
    return i32(scaled + f32(math.copysign(JUST_UNDER_HALF, scaled)))


@device_function
def byte(word: int, index: int) -> int:
    return pick_bytes(word, 0, 0x4440 + index)


@device_function
def pack_shorts(low: int, high: int) -> int:
    return pick_bytes(low, high, 0x5410)


@device_function
def pack_bytes(a: int, b: int, c: int, d: int) -> int:
    return pack_shorts(pick_bytes(a, b, 0x40), pick_bytes(c, d, 0x40))


@device_function
def add4(a: Four[float], b: Four[float]) -> Four[float]:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@device_function
def fold_across_lanes(values: Floats, count: int, lane: int, distance: int) -> None:
    """Two lanes add their `2 * count` values. The lower lane keeps the first half of the sums, the upper the second."""
    is_upper = lane & distance != 0
    for k in range(count):
        low, high = values[k], values[count + k]
        values[k] = (high if is_upper else low) + shuffle_xor(low if is_upper else high, distance)


@device_function
def fold_across_team(values: Floats, lane: int) -> None:
    """A team's lanes add up their 64 values. Each is left with eight neighbouring sums, in its first places."""
    fold_across_lanes(values, 32, lane, 4)
    fold_across_lanes(values, 16, lane, 2)
    fold_across_lanes(values, 8, lane, 1)


@device_function
def largest_in_warp(value: float) -> float:
    for step in range(5):
        value = max(value, shuffle_xor(value, i32(1 << step)))
    return value


@device_function
def largest_size(values: Floats, first: int, end: int, lane: int) -> float:
    """The largest magnitude among some floats. The whole warp must call it."""
    largest, at = TINY, u32(first + lane)
    while at < end:
        largest, at = max(largest, abs(values[at])), u32(at + WARP)
    return largest_in_warp(largest)
