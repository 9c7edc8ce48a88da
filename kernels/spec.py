"""What a network is made of: tables, whose rows add up to accumulators; L1; and links between the dense layers.

These are frozen values, and every other file learns the network from them. The words:

table          weights with a row for each input feature. A position's accumulator is the sum of its features' rows
FT             the feature transformer: the table with a row for each piece on each square, in each king bucket
listed         a further table, such as TI for threats, whose rows each device finds by itself (see `inputs/`)
PSQT           a narrow table beside each of those, whose sums go straight to the output
factorizer     one more bucket's worth of weights, which training adds to those of every bucket
perspective    a position as one side sees it. Each of the two has its own accumulator
neuron         one output of the accumulators' activation. A pairwise one takes the columns k and k + width/2
output bucket  one of the copies of the dense layers, chosen by the material
L1 to L4       the dense layers (never a cache). L1 reads the neurons, and each later one reads earlier ones by links
head           all that follows L1's products
top            the value at which a clamp ends
flat           a net with one king bucket, one output of L1 and nothing else
padded         a size as the devices have it. The weights in the padding are zero, and stay so
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.links import Link, Reading, Rescale, is_whole, nearest_shift

BUCKET_ROWS = 768  # 12 piece kinds on 64 squares
OWN_KING_ROWS = 5 * 64  # where they begin within a bucket
MAX_PIECES = 32
BYTE_TOP, SHORT_TOP = 255, 32767
TILE = 32  # columns; the kernels take the accumulators in such pieces
FIXED_POINT = 1 << 20  # makes a whole number of a float sum, and keeps all the digits that it has


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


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


class Toolkit(NamedTuple):
    """All that an input set needs of a device."""

    jit: Callable[[Any], Any]
    popcount: Callable[[int], int]
    fetch_and_add: Callable[[Any, int, int], int]


class InputSet(Protocol):
    """The features of a listed table: a frozen dataclass, whose fields are further keys of an architecture file."""

    @property
    def title(self) -> str: ...
    @property
    def rows(self) -> int: ...
    @property
    def max_active(self) -> int:
        """On any board, legal or not."""

    @property
    def index_tables(self) -> NDArray[np.int64]: ...

    def lister(self, device: Toolkit, at: int, first_row: int) -> Any:
        """Gives `append(board, tables, rows, end)`, which returns the list's new end.

        Its index tables begin in `tables` at `at`. Each row that it writes has `first_row` added.
        """

    def c_text(self, function: str) -> str:
        """Defines `int function(const int board[64], int *rows)`, which returns how many rows it has written."""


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
    inputs: InputSet | None = None  # of a listed table

    @property
    def buckets(self) -> int:
        return len(self.king_squares)

    @property
    def dtype(self) -> str:
        """The type in which the kernels read its rows."""
        return "int16" if self.king_squares else "int8"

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
    weights: Quantization
    biases: Quantization
    links: tuple[Link, ...] = ()  # none in L1
    top: float = 1  # of its links' clamps
    factorizer: Factorizer | None = None

    @property
    def inputs(self) -> int:
        return max(link.place + link.length for link in self.links)

    @property
    def has_floats(self) -> bool:
        return self.weights.is_float or self.biases.is_float

    @property
    def input_scale(self) -> float:
        """What an input of 1 is in the engine, which adds the biases to the integer products as they are."""
        return self.biases.scale / self.weights.scale


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, int, int]  # [output bucket][input][output]; biases have one input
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
    padded: tuple[int, int]  # the stack's rows and outputs
    shared_by: str = ""  # if this is the factorizer of a dense layer or of PSQT, that layer's name

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.weights, self.factorizer, self.biases)))

    @property
    def packed_tensors(self) -> tuple[Tensor, ...]:
        """Those that the engine loads. The factorizer is added into the weights."""
        return () if self.shared_by else tuple(filter(None, (self.weights, self.biases)))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the layer's tensors, stacked row after row."""
        output_buckets, _, outputs = self.weights.shape
        return output_buckets, sum(tensor.shape[1] for tensor in self.tensors), outputs

    @property
    def padded_size(self) -> int:
        return self.shape[0] * math.prod(self.padded)


class L1Scales(NamedTuple):
    """The way from the activated accumulators to L1's sums, in the engine."""

    shift: int  # of each input
    unit: float  # what 1 is worth in the int32 sums of the products
    rescale: Rescale | None = None  # brings those to the scale of the biases, if L1 works in integers
    gain: float = 1


@dataclass(frozen=True)
class Topology:
    tables: tuple[Table, ...]
    width: int
    activation: str  # of the accumulators
    dense: tuple[Dense, ...]
    output: tuple[Link, ...]  # each of one value; the output is their sum
    output_buckets: int
    is_rounded: bool = True  # whether the training passes see the weights as the engine will
    perspectives: int = 2  # that L1 reads, the side to move first
    shift: int = 0  # of L1's inputs, in the engine and in rounded training
    top: float = 1  # of the accumulators
    psqt: Quantization | None = None

    @property
    def ft(self) -> Table:
        return self.tables[0]

    @property
    def has_lists(self) -> bool:
        return len(self.tables) > 1

    @cached_property
    def input_sets(self) -> tuple[InputSet, ...]:
        return tuple(table.inputs for table in self.tables if table.inputs)

    @cached_property
    def listed_starts(self) -> tuple[int, ...]:
        """A device keeps the listed tables end to end. These are their first rows, and last the number of all."""
        return tuple(itertools.accumulate((table.rows for table in self.tables[1:]), initial=0))

    @cached_property
    def list_room(self) -> int:
        """The entries that a slot's list can need, with its filling and a look beyond its end, in whole cache lines."""
        return 32 * (1 + ceil_div(sum(table.max_active for table in self.tables[1:]), 32))

    @property
    def is_paired(self) -> bool:
        return ACCUMULATOR_ACTIVATIONS[self.activation].is_paired

    @property
    def is_flat(self) -> bool:
        return self.ft.buckets == 1 and len(self.layers) == 2 and self.dense[0].outputs == 1

    @property
    def neurons(self) -> int:
        """How many one perspective has."""
        return self.width >> self.is_paired

    @cached_property
    def padded_width(self) -> int:
        return TILE * ceil_div(self.width, TILE)

    @property
    def padded_neurons(self) -> int:
        return self.padded_width >> self.is_paired

    @property
    def whole_top(self) -> int:
        """Where the engine clamps the accumulators."""
        return (
            round(self.ft.weights.scale * self.top) if ACCUMULATOR_ACTIVATIONS[self.activation].has_top else SHORT_TOP
        )

    @property
    def activation_scale(self) -> float:
        """What an activated accumulator of 1 is in the engine."""
        return self.ft.weights.scale ** ACCUMULATOR_ACTIVATIONS[self.activation].degree

    @cached_property
    def sum_scales(self) -> tuple[float | None, ...]:
        """What 1 is in each dense layer's sums, or None if the engine has those as floats."""
        readers = [layer for layer in self.dense if any(link.source == 0 for link in layer.links)]
        only_feeds_floats = all(layer.has_floats for layer in readers) and all(link.source for link in self.output)
        floats = self.dense[0].has_floats or only_feeds_floats, *(layer.has_floats for layer in self.dense[1:])
        return tuple(None if is_float else each.biases.scale for each, is_float in zip(self.dense, floats, strict=True))

    @cached_property
    def l1_scales(self) -> L1Scales:
        """A lone L1 divides its sums, as engines do. Another, if it has no `shift`, cuts its inputs instead."""
        l1, is_alone = self.dense[0], len(self.dense) == 1
        if l1.weights.is_float:
            return L1Scales(self.shift, 1 / FIXED_POINT)
        if not (wanted := self.sum_scales[0]):
            return L1Scales(self.shift, 2**self.shift / (self.activation_scale * l1.weights.scale))
        ratio = self.activation_scale * l1.weights.scale / wanted
        shift = self.shift or (0 if is_alone else max(nearest_shift(ratio) or 0, 0))
        ratio /= 2**shift
        rescale = Rescale(divisor=round(ratio)) if is_alone and is_whole(ratio) else Rescale.dividing_by(ratio)
        return L1Scales(shift, rescale.gain(ratio) / ratio / wanted, rescale, rescale.gain(ratio))

    @cached_property
    def input_scales(self) -> tuple[float | None, ...]:
        """What 1 is in the inputs of each layer after L1, and last in the output; or None for floats."""
        later = (None if layer.has_floats else layer.input_scale for layer in self.dense[1:])
        summed = [self.sum_scales[link.source] for link in self.output]
        return *later, summed[0] if all(summed) else None

    @cached_property
    def readings(self) -> tuple[tuple[Reading, ...], ...]:
        """The links of those readers. One in integers first rounds a float sum to its own scale."""

        def reading(link: Link, top: float, scale: float | None) -> Reading:
            source_scale = self.sum_scales[link.source] or scale
            return Reading.in_integers(link, top, source_scale, scale) if scale and source_scale else Reading(link, top)

        readers = *((layer.links, layer.top) for layer in self.dense[1:]), (self.output, 1)
        scaled = zip(readers, self.input_scales, strict=True)
        return tuple(tuple(reading(link, top, scale) for link in links) for (links, top), scale in scaled)

    @property
    def output_scale(self) -> float:
        """The engine's raw output for a logit of 1."""
        return self.psqt.scale if self.psqt else self.input_scales[-1] or FIXED_POINT

    @property
    def output_rescale(self) -> Rescale:
        """From the sum of the output's terms to that scale. Terms in floats are rounded to it instead."""
        return Rescale.exactly((self.input_scales[-1] or self.output_scale) / self.output_scale)

    @cached_property
    def table_layers(self) -> tuple[Layer, ...]:
        return tuple(map(self._table_layer, self.tables))

    @cached_property
    def dense_layers(self) -> tuple[Layer, ...]:
        return tuple(map(self._dense_layer, self.dense))

    @cached_property
    def psqt_layers(self) -> tuple[Layer, ...]:
        """FT's has a part for each king bucket, where a dense layer has one for each output bucket."""

        def beside(table: Table, quantization: Quantization) -> Layer:
            shape = table.buckets or 1, BUCKET_ROWS if table.buckets else table.rows, self.output_buckets
            return Layer(name := f"{table.name} psqt", Tensor(name, shape, quantization, None), None, None, shape[1:])

        return tuple(beside(table, self.psqt) for table in self.tables) if self.psqt else ()

    @cached_property
    def small_layers(self) -> tuple[Layer, ...]:
        """All but the tables. Each kind comes after the older ones, because a layer's place seeds its weights."""
        pairs = zip(self.dense_layers, self.dense, strict=True)
        shared = (_factorizer_of(layer, dense.factorizer.clip) for layer, dense in pairs if dense.factorizer)
        of_psqt = [_factorizer_of(self.psqt_layers[0], self.psqt.clip)] if self.psqt and self.ft.factorizer else []
        return *self.dense_layers, *shared, *self.psqt_layers, *of_psqt

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return *self.table_layers, *self.small_layers

    @cached_property
    def small_starts(self) -> dict[str, int]:
        """Where each of those begins in a device's `DenseCopies`."""
        starts = itertools.accumulate((layer.padded_size for layer in self.small_layers), initial=0)
        return {layer.name: start for layer, start in zip(self.small_layers, starts, strict=False)}

    @cached_property
    def psqt_span(self) -> slice:
        """The same for all of PSQT."""
        start = self.small_starts[self.psqt_layers[0].name] if self.psqt else 0
        return slice(start, start + sum(layer.padded_size for layer in self.psqt_layers))

    def is_of_the_tables(self, layer: Layer) -> bool:
        """With their PSQT and its factorizer."""
        return layer.name.split()[0] in (table.name for table in self.tables)

    @cached_property
    def part_starts(self) -> tuple[int, ...]:
        """Where each layer after L1 begins in one group's part of their gradient, and last the size of that."""
        return tuple(itertools.accumulate((math.prod(each.padded) for each in self.dense_layers[1:]), initial=0))

    def factorizer_of(self, layer: Layer) -> Layer | None:
        sharing = (each for each in self.layers if each.shared_by == layer.name)
        return next((each for each in sharing if each.weights not in self.idle_tensors), None)

    @cached_property
    def idle_tensors(self) -> tuple[Tensor, ...]:
        """FT's factorizer and that of its PSQT, while they are off."""
        of_psqt = (layer.weights for layer in self.small_layers if layer.shared_by and self.is_of_the_tables(layer))
        return () if self.ft.is_factorized else tuple(filter(None, (self.table_layers[0].factorizer, *of_psqt)))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for layer in self.layers for tensor in layer.tensors)

    @property
    def packed_tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for layer in self.layers for tensor in layer.packed_tensors)

    def _table_layer(self, table: Table) -> Layer:
        def tensor(name: str, rows: int, quantization: Quantization) -> Tensor:
            return Tensor(name, (1, rows, self.width), quantization, neuron_axis=2)

        weights, factorizer, biases = tensor(f"{table.name} weights", table.rows, table.weights), None, None
        if table.factorizer:
            factorizer = tensor("factorizer", BUCKET_ROWS, replace(table.weights, clip=table.factorizer.clip))
        if table.biases:
            biases = tensor(f"{table.name} biases", 1, table.biases)
        rows = table.padding + BUCKET_ROWS * bool(factorizer)
        return Layer(table.name, weights, factorizer, biases, (rows, self.padded_width))

    def _dense_layer(self, dense: Dense) -> Layer:
        if dense is self.dense[0]:
            inputs, axis = self.perspectives * self.neurons, 1
            padded = 2 * self.padded_neurons + 1, 16 * ceil_div(dense.outputs, 16) if dense.outputs > 1 else 1
        else:
            inputs, axis, padded = dense.inputs, None, (dense.inputs + 1, dense.outputs)
        weights = Tensor(f"{dense.name} weights", (self.output_buckets, inputs, dense.outputs), dense.weights, axis)
        biases = Tensor(f"{dense.name} biases", (self.output_buckets, 1, dense.outputs), dense.biases, None)
        return Layer(dense.name, weights, None, biases, padded)


def _factorizer_of(layer: Layer, clip: float) -> Layer:
    def shared(tensor: Tensor, clip: float) -> Tensor:
        name = tensor.name.replace(" ", " factorizer ")
        return Tensor(name, (1, *tensor.shape[1:]), Quantization("float32", 1, clip), tensor.neuron_axis)

    biases = layer.biases and shared(layer.biases, layer.biases.quantization.clip)
    return Layer(f"{layer.name} factorizer", shared(layer.weights, clip), None, biases, layer.padded, layer.name)
