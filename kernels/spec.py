"""What a network is made of: sparse tables, an accumulator, an activation, and dense layers by variant.

These are frozen values, and every other file learns the network from them. The words:

table        weights with a row for each input feature. A position's accumulator is the sum of its features' rows
FT           the feature transformer: the table with a row for each piece on each square, in each king bucket
TI           the threat inputs: a second table, with a row for each way in which one piece can attack another
factorizer   one more bucket's worth of rows, which training adds to those of every bucket
perspective  a position as one side sees it. Each of the two has its own accumulator
neuron       one output of an activation. After PAIRWISE it is a pair: accumulator columns k and k + width/2
variant      one of the copies of the dense layers, chosen by the material; the field's "output bucket"
L1, L2, L3   the dense layers (never a cache). A net has all three, or only L1, with one output
flat         a net with one king bucket, one dense layer and no threats
"""

import itertools
import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

BUCKET_ROWS = 768  # 12 piece kinds on 64 squares
OWN_KING_ROWS = 5 * 64  # where they begin within a bucket
MAX_PIECES = 32
THREAT_ROWS = 60144
MAX_THREATS = 8 * (MAX_PIECES - 2)  # of one perspective: no piece attacks more than eight, and kings do not count
BYTE_ONE = 255  # the highest accumulator of 1 that fits a byte
FLOAT_HEAD_SCALE = 1 << 20  # makes a whole number of a float output, and keeps all the digits that it has


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


class Activation(Enum):
    """`formulas.py` has their arithmetic."""

    NONE = "none"
    CRELU = "CReLU"  # clamped to 0..1
    SCRELU = "SCReLU"  # and then squared
    PAIRWISE = "pairwise CReLU"  # the product of two clamped values


@dataclass(frozen=True)
class Quantization:
    """The engine holds round(value * scale) in the NumPy type `dtype`. No step moves the value beyond +-clip."""

    dtype: str
    scale: float
    clip: float

    @property
    def is_float(self) -> bool:
        """Then the engine holds the value itself, and the scale is 1."""
        return self.dtype == "float32"


@dataclass(frozen=True)
class Factorizer:
    clip: float
    is_on: bool = True  # when it is off, its rows stay in the checkpoint, and nothing reads or trains them


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    max_active: int  # features of one perspective
    weights: Quantization
    biases: Quantization | None = None  # the tables share an accumulator, so only one of them needs any
    factorizer: Factorizer | None = None
    king_squares: tuple[tuple[int, ...], ...] = ()  # by bucket, where the own king can stand; none without kings
    is_mirrored: bool = False  # whether a king on the files e to h flips the board

    @property
    def buckets(self) -> int:
        return len(self.king_squares)

    @property
    def padding(self) -> int:
        """The feature that fills up a list. On a device it is a row of zeros after all the others."""
        return self.rows + (self.biases is not None)

    @property
    def is_factorized(self) -> bool:
        return self.factorizer is not None and self.factorizer.is_on


@dataclass(frozen=True)
class Dense:
    name: str
    outputs: int
    activation: Activation
    weights: Quantization
    biases: Quantization

    @property
    def input_scale(self) -> float:
        """What an input of 1 is in the engine, which adds the biases to the integer products as they are."""
        return self.biases.scale / self.weights.scale


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, int, int]  # [variant][input][output]; biases have one input
    quantization: Quantization
    neuron_axis: int | None  # the axis that runs over the accumulator's neurons, along which ranks split it

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layer:
    """The tensors that take an optimizer step together. A device and a checkpoint stack their rows in this order."""

    name: str
    weights: Tensor
    factorizer: Tensor | None
    biases: Tensor | None

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.weights, self.factorizer, self.biases)))

    @property
    def packed_tensors(self) -> tuple[Tensor, ...]:
        """Those that the engine loads. The factorizer is added into the weights."""
        return tuple(filter(None, (self.weights, self.biases)))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """Of the stack."""
        variants, _, outputs = self.weights.shape
        return variants, sum(tensor.shape[1] for tensor in self.tensors), outputs


class Hidden(NamedTuple):
    """What follows a dense layer that is not the last. The engine shifts the layer's sums right before it."""

    activation: Activation
    shift: int
    one: int  # an activation of 1 in the engine


@dataclass(frozen=True)
class Topology:
    tables: tuple[Table, ...]
    width: int
    activation: Activation  # of the accumulators
    dense: tuple[Dense, ...]
    variants: int
    is_rounded: bool = True  # whether the training passes see the weights as the engine will

    @property
    def ft(self) -> Table:
        return self.tables[0]

    @property
    def has_threats(self) -> bool:
        """Then the second table is TI."""
        return len(self.tables) > 1

    @property
    def is_paired(self) -> bool:
        return self.activation is Activation.PAIRWISE

    @property
    def is_flat(self) -> bool:
        return self.ft.buckets == 1 and len(self.dense) == 1 and not self.has_threats

    @property
    def has_float_head(self) -> bool:
        """Whether the engine goes on in floats from L1's integer sums."""
        return self.dense[-1].weights.is_float

    @cached_property
    def has_byte_l1(self) -> bool:
        """Whether L1 trains on pairs of bytes and on int8, as Caissa's does. Its kernels then multiply integers."""
        l1 = self.dense[0].weights
        is_int8 = l1.dtype == "int8" and round(l1.clip * l1.scale) <= 127
        is_on_bytes = self.is_rounded and self.ft.weights.scale == BYTE_ONE and is_int8
        return is_on_bytes and self.is_paired and len(self.dense) > 1 and not self.has_float_head

    @property
    def neurons(self) -> int:
        """Of one perspective. The first dense layer takes those of the side to move, and then the other side's."""
        return self.width // 2 if self.is_paired else self.width

    @cached_property
    def table_layers(self) -> tuple[Layer, ...]:
        return tuple(map(self._table_layer, self.tables))

    @cached_property
    def dense_layers(self) -> tuple[Layer, ...]:
        inputs = 2 * self.neurons, *(dense.outputs for dense in self.dense)
        return tuple(map(self._dense_layer, self.dense, inputs))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.table_layers + self.dense_layers

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for layer in self.layers for tensor in layer.tensors)

    @property
    def packed_tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for layer in self.layers for tensor in layer.packed_tensors)

    @property
    def activation_scale(self) -> float:
        """What an activated accumulator of 1 is in the engine."""
        return self.ft.weights.scale ** (1 if self.activation is Activation.CRELU else 2)

    @cached_property
    def l1_divisor(self) -> int:
        """What the engine divides by to reach the scale of L1's biases: a last layer's sum, or else each input."""
        return 1 if self.has_float_head else round(self.activation_scale / self.dense[0].input_scale)

    @cached_property
    def product_shift(self) -> int:
        """How far the engine shifts an activated accumulator right, to make it an input of L1."""
        return round(math.log2(self.l1_divisor)) if len(self.dense) > 1 else 0

    @property
    def l1_sum_unit(self) -> float:
        """What 1 is worth in the integer sums that a float head starts from."""
        return 1 / (self.activation_scale * self.dense[0].weights.scale)

    @property
    def output_scale(self) -> float:
        """The engine's raw output for a logit of 1."""
        return FLOAT_HEAD_SCALE if self.has_float_head else self.dense[-1].biases.scale

    @cached_property
    def hidden(self) -> tuple[Hidden, ...]:
        return tuple(
            Hidden(dense.activation, round(math.log2(dense.weights.scale)), round(following.input_scale))
            for dense, following in itertools.pairwise(self.dense)
        )

    def _table_layer(self, table: Table) -> Layer:
        def tensor(name: str, rows: int, quantization: Quantization) -> Tensor:
            return Tensor(name, (1, rows, self.width), quantization, neuron_axis=2)

        weights, factorizer, biases = tensor(f"{table.name} weights", table.rows, table.weights), None, None
        if table.factorizer:
            factorizer = tensor("factorizer", BUCKET_ROWS, replace(table.weights, clip=table.factorizer.clip))
        if table.biases:
            biases = tensor(f"{table.name} biases", 1, table.biases)
        return Layer(table.name, weights, factorizer, biases)

    def _dense_layer(self, dense: Dense, inputs: int) -> Layer:
        neuron_axis = 1 if dense is self.dense[0] else None
        weights = Tensor(f"{dense.name} weights", (self.variants, inputs, dense.outputs), dense.weights, neuron_axis)
        biases = Tensor(f"{dense.name} biases", (self.variants, 1, dense.outputs), dense.biases, None)
        return Layer(dense.name, weights, None, biases)
