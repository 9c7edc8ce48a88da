"""The activations, as formulas (see `formulas.py`). A new one is an entry here, and one in diagnostics/reference.py."""

from collections.abc import Callable
from typing import NamedTuple

from kernels.formulas import HALF, TWO, ZERO, Value, clamp, f32, larger, multiply, quotient, smaller, where

THREE, SIX, THIRD, SIXTH = f32(3), f32(6), f32(1 / 3), f32(1 / 6)
NONE, GATED = "none", "hardSwish"  # a gate multiplies this activation of one sum by another sum


class Activation(NamedTuple):
    """What a dense layer may read a sum `z` through. A clamp ends at `top`, which is 1 in most nets."""

    forward: Callable[[Value, float], Value]
    backward: Callable[[Value, Value, float], Value]  # from the loss's gradient at the output to that at `z`
    in_integers: Callable[[int, int, int], int]  # `z`, `top` and `one`, and the result, are at the reader's scale
    squares_first: bool = False  # whether the engine squares the sum before it cuts it down to that scale
    has_top: bool = True


ACTIVATIONS = {
    NONE: Activation(lambda z, top: z, lambda delta, z, top: delta, lambda z, top, one: z, has_top=False),
    "ReLU": Activation(
        lambda z, top: larger(z, ZERO),
        lambda delta, z, top: where(z > ZERO, delta, ZERO),
        lambda z, top, one: larger(z, 0),
        has_top=False,
    ),
    "CReLU": Activation(
        lambda z, top: clamp(z, ZERO, top),
        lambda delta, z, top: where((z > ZERO) & (z < top), delta, ZERO),
        lambda z, top, one: clamp(z, 0, top),
    ),
    "SCReLU": Activation(
        lambda z, top: multiply(clamp(z, ZERO, top), clamp(z, ZERO, top)),
        lambda delta, z, top: where((z > ZERO) & (z < top), delta * z * TWO, ZERO),
        lambda z, top, one: quotient(clamp(z, 0, top) * clamp(z, 0, top), one),
    ),
    "square": Activation(
        lambda z, top: smaller(multiply(z, z), top),
        lambda delta, z, top: where(z * z < top, delta * z * TWO, ZERO),
        lambda squared, top, one: smaller(squared, top),
        squares_first=True,
    ),
    GATED: Activation(
        lambda z, top: multiply(multiply(z, clamp(z + THREE, ZERO, SIX)), SIXTH),
        lambda delta, z, top: where(z > -THREE, where(z < THREE, delta * (z * THIRD + HALF), delta), ZERO),
        lambda z, top, one: quotient(z * clamp(z + 3 * one, 0, 6 * one), 6 * one),
        has_top=False,
    ),
}


class AccumulatorActivation(NamedTuple):
    """It clamps an accumulator, and multiplies it by a factor. The kernels do that on whole numbers, at any scale."""

    factor: Callable[[Value, Value], Value]  # of the accumulator and its partner, the other column of its pair
    degree: int  # the power to which it raises the scale
    is_paired: bool = False
    has_top: bool = True

    @property
    def steepness(self) -> int:
        """The slope is the factor times this, since a square has the accumulator twice."""
        return 1 if self.is_paired else self.degree


ACCUMULATOR_ACTIVATIONS = {
    "CReLU": AccumulatorActivation(lambda own, partner: own * 0 + 1, 1),
    "SCReLU": AccumulatorActivation(lambda own, partner: own, 2),
    "pairwise": AccumulatorActivation(lambda own, partner: partner, 2, is_paired=True),
    "SqrReLU": AccumulatorActivation(lambda own, partner: own, 2, has_top=False),
}
