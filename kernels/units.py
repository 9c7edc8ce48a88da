"""A topology's scales and clips, as the float32 constants that kernels take.

A unit is what one step of an integer is worth. The passes work on the integers, and scale each sum once at its end.
"""

import functools
from typing import NamedTuple, Self

from kernels.formulas import f32
from kernels.limits import ACCUMULATOR_ONE
from kernels.spec import Dense, Layer, Table

PRODUCT_UNIT = f32(1 / ACCUMULATOR_ONE**2)
MAX_SHORT = f32(32767)
TINY = f32(1e-20)  # stands in for the largest of deltas that are all zero; its unit is still a normal float


class Units(NamedTuple):
    l1_sum: float
    l1_bias: float
    l2_weight: float
    l2_bias: float
    l3_weight: float
    l3_bias: float
    accumulator_delta: float  # an L1 weight times an accumulator


@functools.cache
def units_of(dense: tuple[Dense, ...]) -> Units:
    l1, l2, l3 = dense
    return Units(
        l1_sum=f32(1 / (ACCUMULATOR_ONE**2 * l1.weights.scale)),
        l1_bias=f32(1 / l1.biases.scale),
        l2_weight=f32(1 / l2.weights.scale),
        l2_bias=f32(1 / l2.biases.scale),
        l3_weight=f32(1 / l3.weights.scale),
        l3_bias=f32(1 / l3.biases.scale),
        accumulator_delta=f32(1 / (ACCUMULATOR_ONE * l1.weights.scale)),
    )


class FtClips(NamedTuple):
    weights: float
    biases: float
    factorizer: float
    is_factorized: bool

    @classmethod
    def of(cls, ft: Table) -> Self:
        assert ft.biases and ft.factorizer
        return cls(f32(ft.weights.clip), f32(ft.biases.clip), f32(ft.factorizer.clip), ft.is_factorized)


class DenseRanges(NamedTuple):
    weight_scale: float
    bias_scale: float
    weight_clip: float
    bias_clip: float

    @classmethod
    def of(cls, layer: Layer) -> Self:
        weights, biases = (tensor.quantization for tensor in layer.tensors)
        return cls(f32(weights.scale), f32(biases.scale), f32(weights.clip), f32(biases.clip))
