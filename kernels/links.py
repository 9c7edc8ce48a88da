"""How one dense layer reads another, and what the two layers' scales make of that.

The engine's integers are the definition. It changes a scale by a shift wherever a power of two comes close, as when
it takes 128 for a 1 that is really 127. Training then gives the link the same small gain.
"""

import math
from fractions import Fraction
from typing import NamedTuple, Self

from kernels.activations import ACTIVATIONS

CLOSE_OCTAVES = 0.05


def is_whole(value: float) -> bool:
    return round(value) >= 1 and math.isclose(value, round(value), rel_tol=1e-6)


def nearest_shift(ratio: float) -> int | None:
    """The shift that an engine takes for a division by `ratio`, if there is one. Exact ones come before close ones."""
    shift = round(math.log2(ratio))
    is_exact = math.isclose(ratio, 2.0**shift, rel_tol=1e-6)
    return shift if is_exact or (not is_whole(ratio) and abs(math.log2(ratio) - shift) < CLOSE_OCTAVES) else None


class Rescale(NamedTuple):
    """`(value * multiplier) div divisor >> shift`, in int64. `div` rounds towards zero."""

    multiplier: int = 1
    divisor: int = 1
    shift: int = 0

    @classmethod
    def shifting(cls, shift: int) -> Self:
        return cls(shift=shift) if shift >= 0 else cls(multiplier=1 << -shift)

    @classmethod
    def dividing_by(cls, ratio: float) -> Self:
        return cls.exactly(ratio) if (shift := nearest_shift(ratio)) is None else cls.shifting(shift)

    @classmethod
    def exactly(cls, ratio: float) -> Self:
        fractions = (Fraction(ratio).limit_denominator(1 << bits) for bits in range(64))
        simplest = next(each for each in fractions if math.isclose(each, ratio, rel_tol=1e-6))
        return cls(simplest.denominator, simplest.numerator)

    def gain(self, ratio: float) -> float:
        """How much larger its results are than those of an exact division by `ratio`."""
        gain = ratio * self.multiplier / self.divisor / 2**self.shift
        return 1.0 if math.isclose(gain, 1, rel_tol=1e-5) else gain


class Link(NamedTuple):
    """Some outputs of an earlier layer, which pass through an activation and are added to as many of the inputs."""

    source: int  # the layer's place among the dense ones
    first: int
    length: int
    activation: str
    place: int = 0  # of the first input
    sign: int = 1
    gate: int = 0  # if not 0, each value is multiplied by the sum that lies so many outputs further on


class Reading(NamedTuple):
    """A link with its constants. In floats it gives `activation(gain * sum, top)`."""

    link: Link
    top: float
    gain: float = 1
    rescale: Rescale | None = None  # from the source's scale to the reader's, if the reader works in integers
    one: int = 0  # in the reader's integers
    whole_top: int = 0

    @classmethod
    def in_integers(cls, link: Link, top: float, source_scale: float, scale: float) -> Self:
        if ACTIVATIONS[link.activation].squares_first:
            rescale = Rescale.shifting(max(round(math.log2(source_scale**2 / scale)), 0))
            gain = math.sqrt(rescale.gain(source_scale**2 / scale))
        else:
            rescale = Rescale.dividing_by(source_scale / scale)
            gain = rescale.gain(source_scale / scale)
        return cls(link, top, gain, rescale, round(scale), round(scale * top))
