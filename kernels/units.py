"""A topology's scales, as the constants that the heavy kernels take.

A unit is what one step of an integer is worth. The passes work on the integers, and scale each sum once at its end.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.formulas import SHORT_ONE, ZERO, f32
from kernels.spec import BYTE_TOP, FIXED_POINT, SHORT_TOP, Topology

MAX_SHORT = f32(32767)
TINY = f32(1e-20)  # stands in for the largest of deltas that are all zero; its unit is still a normal float
# Training needs a top even where the engine has none. With this one, a single input of L1 is worth 256.
UNCLAMPED_TOP = 16


class L1Form(NamedTuple):
    """What L1's kernels are compiled for."""

    activation: str
    outputs: int  # padded to 1, 16 or 32
    top: int  # of the accumulators, as they are kept
    shift: int = 0  # of each input
    is_bytes: bool = False  # whether the accumulators and the weights are bytes, which multiply as integers
    as_engine: bool = False  # then the sums are int32
    has_float_weights: bool = True  # otherwise they are the quantized ones

    @property
    def is_paired(self) -> bool:
        return ACCUMULATOR_ACTIVATIONS[self.activation].is_paired

    @property
    def pair_inputs(self) -> int:
        """How many inputs two columns of the accumulators make."""
        return 1 if self.is_paired else 2

    @property
    def if_bytes(self) -> Self | None:
        """Without the shift, which the way back to the accumulators ignores."""
        return self._replace(shift=0) if self.is_bytes else None

    @property
    def planes(self) -> int:
        return self.pair_inputs * self.outputs // 16

    @property
    def accumulator_type(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype(np.uint8 if self.top <= BYTE_TOP else np.uint16)

    @property
    def largest_factor(self) -> int:
        return self.top ** (ACCUMULATOR_ACTIVATIONS[self.activation].degree - 1)


class L1Pass(NamedTuple):
    """One way from the tables to L1's sums."""

    form: L1Form
    float_top: float | None  # where float accumulators are clamped, or None if the tables are read as integers
    input_unit: float
    sum_unit: float
    slope_unit: float  # of a weight times the activation's factor
    penalty: float = ZERO  # what the sparsity penalty adds to each input's sum of weights times deltas

    @property
    def penalty_slope(self) -> float:
        return self.penalty * self.slope_unit


def _with_units(topology: Topology, form: L1Form, float_top: float | None) -> L1Pass:
    activation, gain = ACCUMULATOR_ACTIVATIONS[topology.activation], topology.l1_scales.gain
    unit = float_top / SHORT_ONE if float_top else 1 / topology.ft.weights.scale
    weight_unit = 1 if form.has_float_weights else 1 / topology.dense[0].weights.scale
    input_unit = gain * unit**activation.degree * 2**form.shift
    slope_unit = gain * activation.steepness * unit ** (activation.degree - 1) * weight_unit
    if form.as_engine and form.has_float_weights:
        return L1Pass(form, None, f32(input_unit * FIXED_POINT), f32(1 / FIXED_POINT), f32(0))
    return L1Pass(form, float_top, f32(input_unit), f32(input_unit * weight_unit), f32(slope_unit))


def _on_integers(topology: Topology, top: int, shift: int, as_engine: bool) -> L1Pass:
    weights, outputs = topology.dense[0].weights, topology.dense_layers[0].padded[1]
    are_bytes = weights.dtype == "int8" and round(weights.clip * weights.scale) <= 127
    is_bytes = are_bytes and top <= BYTE_TOP and outputs > 1
    has_floats = weights.is_float or not (is_bytes or as_engine)
    return _with_units(
        topology, L1Form(topology.activation, outputs, top, shift, is_bytes, as_engine, has_floats), None
    )


def _training_top(topology: Topology) -> float:
    return topology.top if ACCUMULATOR_ACTIVATIONS[topology.activation].has_top else UNCLAMPED_TOP


@functools.cache
def on_floats(topology: Topology) -> L1Pass:
    form = L1Form(topology.activation, topology.dense_layers[0].padded[1], int(SHORT_ONE))
    return _with_units(topology, form, _training_top(topology))


@functools.cache
def in_training(topology: Topology) -> L1Pass:
    top = min(round(topology.ft.weights.scale * _training_top(topology)), SHORT_TOP)
    return _on_integers(topology, top, topology.shift, False) if topology.is_rounded else on_floats(topology)


def penalised(topology: Topology, input_cost: float) -> L1Pass:
    """The training pass of a loss that has `input_cost` times each of L1's inputs added."""
    l1 = in_training(topology)
    return l1._replace(penalty=f32(input_cost * (1 if l1.form.has_float_weights else topology.dense[0].weights.scale)))


@functools.cache
def in_the_engine(topology: Topology) -> L1Pass:
    """With float weights, each product is cut to fixed point, so that the order of the sum does not matter."""
    return _on_integers(topology, topology.whole_top, topology.l1_scales.shift, True)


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
