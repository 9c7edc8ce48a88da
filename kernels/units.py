"""A topology's scales and clips, as the constants that kernels take.

A unit is what one step of an integer is worth. The passes work on the integers, and scale each sum once at its end.
"""

import functools
import math
from typing import NamedTuple, Self

import numpy as np

from kernels.formulas import ACCUMULATOR_ACTIVATIONS, SHORT_ONE, f32
from kernels.spec import BYTE_ONE, Activation, Layer, Quantization, Topology

PRODUCT_UNIT = f32(1 / BYTE_ONE**2)
MAX_SHORT = f32(32767)
MAX_FLOAT16_TERM = f32(65504 / 4)  # four of them can be added in float16
MAX_LOGIT = f32(2047)  # of a float head, so that its raw output fits int32
TINY = f32(1e-20)  # stands in for the largest of deltas that are all zero; its unit is still a normal float


def _unit(topology: Topology, quantization: Quantization) -> float:
    """Of a dense tensor, as the training passes get it."""
    return f32(1 / quantization.scale if topology.is_rounded else 1)


def trains_on_floats(topology: Topology) -> bool:
    """Whether the training passes get the dense layers in buffers of float32."""
    return topology.has_float_head or not topology.is_rounded


def seen_l1_clip(topology: Topology) -> float:
    """The clip of L1's weights as the training passes get them. Rounding may take a weight a little further."""
    weights = topology.dense[0].weights
    return f32(math.ceil(weights.clip * weights.scale) if topology.is_rounded else weights.clip)


class L1Pass(NamedTuple):
    """One way through L1, from the clamped accumulators to the sums."""

    activation: Activation
    outputs: int
    one: int  # an accumulator of 1
    weight_unit: float
    has_float_weights: bool
    as_engine: bool = False  # then the sums are int32, and not scaled
    shift: int = 0  # of each input

    @classmethod
    def on_floats(cls, topology: Topology) -> Self:
        return cls(topology.activation, topology.dense[0].outputs, int(SHORT_ONE), f32(1), has_float_weights=True)

    @classmethod
    def in_training(cls, topology: Topology) -> Self:
        if not topology.is_rounded:
            return cls.on_floats(topology)
        l1, one = topology.dense[0], round(topology.ft.weights.scale)
        return cls(topology.activation, l1.outputs, one, _unit(topology, l1.weights), topology.has_float_head)

    @classmethod
    def in_the_engine(cls, topology: Topology) -> Self:
        outputs, one = topology.dense[0].outputs, round(topology.ft.weights.scale)
        return cls(topology.activation, outputs, one, f32(1), topology.has_float_head, True, topology.product_shift)

    @property
    def is_paired(self) -> bool:
        return self.activation is Activation.PAIRWISE

    @property
    def accumulator_type(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(np.uint8 if self.one <= BYTE_ONE else np.uint16)

    @property
    def input_unit(self) -> float:
        return f32(self.one ** -ACCUMULATOR_ACTIVATIONS[self.activation].degree)

    @property
    def slope_unit(self) -> float:
        """Of a weight times the activation's slope."""
        return f32(self.weight_unit * self.input_unit * self.one)

    @property
    def steepest_slope(self) -> float:
        """In the integers' own terms."""
        degree = ACCUMULATOR_ACTIVATIONS[self.activation].degree
        return f32(degree * self.one ** (degree - 1))


class Units(NamedTuple):
    l1_sum: float
    l1_bias: float
    accumulator_delta: float  # makes a slot's unit from that of its L1 deltas in int16
    l2_weight: float = 0
    l2_bias: float = 0
    l3_weight: float = 0
    l3_bias: float = 0


@functools.cache
def units_of(topology: Topology) -> Units:
    l1, *others = topology.dense
    later = (_unit(topology, tensor) for layer in others for tensor in (layer.weights, layer.biases))
    if topology.has_byte_l1:
        l1_sum, accumulator_delta = 1 / (BYTE_ONE**2 * l1.weights.scale), 1 / (BYTE_ONE * l1.weights.scale)
    else:
        # These kernels scale L1's sums themselves. The unit makes the largest delta that can be a MAX_FLOAT16_TERM.
        steepest = ACCUMULATOR_ACTIVATIONS[topology.activation].degree
        l1_sum, accumulator_delta = 1, MAX_SHORT * l1.outputs * l1.weights.clip * steepest / MAX_FLOAT16_TERM
    return Units(f32(l1_sum), _unit(topology, l1.biases), f32(accumulator_delta), *later)


class FtForm(NamedTuple):
    """What FT's update is compiled for."""

    has_factorizer: bool  # its rows lie before the biases, even if it is off
    is_factorized: bool
    scale: float
    is_rounded: bool

    @classmethod
    def of(cls, topology: Topology) -> Self:
        ft = topology.ft
        return cls(ft.factorizer is not None, ft.is_factorized, f32(ft.weights.scale), topology.is_rounded)


def dense_scales(layer: Layer) -> tuple[float, ...]:
    """Of the weights and the biases. 0 stands for a float tensor, which is not rounded."""
    return tuple(f32(0 if each.quantization.is_float else each.quantization.scale) for each in layer.tensors)
