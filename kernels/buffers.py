"""What the launchers are handed. The network's own words are in `spec.py`; these are about how a batch is laid out.

quantized  a layer's weights as the integers that the engine would load. The optimizer keeps this copy current
seen       a layer's weights as the training passes read them: that copy, or floats if the net is not rounded
delta      the gradient of one position's loss at a sum, before that sum's activation
head       all that follows L1's sums: their activation, L2, L3 and the loss
owner      the one CUDA thread, team or block, or the one CPU task, that writes a sum
tile       32 columns of the accumulators; if they are paired, 16 pairs
span       64 columns, in CUDA's gradients of FT and TI. One slot's deltas in a span are a line, of 128 bytes
group      up to GROUP consecutive positions of one variant; a batch's positions are sorted by variant
matrix     the L1 weights that a perspective meets, numbered 2 * variant + side (side 0 is to move)
slot       a perspective's place when the batch is sorted by king bucket, and then by matrix
chunk      up to CHUNK consecutive slots of one bucket, whose accumulator deltas fit in the fastest memory
segment    consecutive chunks of one bucket; popular buckets have several, so that no owner has much more to do
slab       768 rows of the FT gradient. Slab b is bucket b's; further segments of a bucket use spill slabs
entry      one slot's use of one row, of FT or of the threats' table TI
plan       a chunk transposed: for each FT row, the list of its entries
crowded    a row of TI with so many entries that CUDA gives it a whole block
turn       a step's number, counted from the last time that every FT row was up to date

burst      several batches of a flat net, which are uploaded and trained in one go
board      a position and its target in 32 bytes, from which a device makes a flat net's features

Perspectives are numbered 2 * position + side.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernels.formulas import AdamStep, LayerStep
from kernels.limits import WIDTH_MULTIPLE
from kernels.spec import BUCKET_ROWS, MAX_PIECES, MAX_THREATS, THREAT_ROWS, Layer, Topology, ceil_div
from kernels.threat_index import LIST_WORDS
from kernels.units import L1Pass

GROUP = 128
TILE = WIDTH_MULTIPLE  # columns
TILE_PAIRS = TILE // 2
SPILL_SLABS = 16
# A chunk's deltas, its plan and its matrices fill the 48 KB of a CUDA block's shared memory.
CHUNK = 224
CHUNK_MATRICES = 8
# A plan has a header, a word for each list (24 more, for the lists that CUDA splits), and a byte for each entry,
# with every list filled up to a whole word.
PLAN_WORDS = 4 + (BUCKET_ROWS + 24) + (CHUNK * MAX_PIECES + 3 * BUCKET_ROWS) // 4
MAX_TURNS = 64


def max_slabs(topology: Topology) -> int:
    return topology.ft.buckets + SPILL_SLABS


def max_groups(topology: Topology, positions: int) -> int:
    return positions // GROUP + topology.variants


def max_chunks(topology: Topology, positions: int) -> int:
    return 2 * positions // CHUNK + topology.ft.buckets * ceil_div(2 * topology.variants, CHUNK_MATRICES)


class Buffer(Protocol):
    """A flat array in a device's memory. On the CPU it is a NumPy array."""

    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...
    def __getitem__(self, span: slice, /) -> Self: ...
    def view(self, dtype: DTypeLike, /) -> Self: ...


Number = TypeVar("Number", bound=np.generic)
B = TypeVar("B", bound=Buffer)
Allocate = Callable[[int, DTypeLike], Buffer]


class FtOrder(Enum):
    """How a device stores FT's rows. In a file they are [row][first or second column of the pair][pair]."""

    BY_ROW = "[row][pair][2]"
    BY_TILE = "[tile][row][2][pair in tile]"
    TILES_BY_ROW = "[row][tile][2][pair in tile]"

    @property
    def of_threat_bytes(self) -> "FtOrder":
        """A tile of TI's quantized copy would be half a cache line, so even the CPU keeps that row by row."""
        return FtOrder.TILES_BY_ROW if self is FtOrder.BY_TILE else self

    def rows_of(self, stored: NDArray[Number], width: int, is_paired: bool) -> NDArray[Number]:
        """A view in the order of a file, with several axes for a row. Columns without a partner keep their order."""
        if not is_paired:
            by_tile = self is FtOrder.BY_TILE
            return stored.reshape(width // TILE, -1, TILE).swapaxes(0, 1) if by_tile else stored.reshape(-1, width)
        if self is FtOrder.BY_TILE:
            return stored.reshape(width // TILE, -1, 2, TILE_PAIRS).transpose(1, 2, 0, 3)
        if self is FtOrder.TILES_BY_ROW:
            return stored.reshape(-1, width // TILE, 2, TILE_PAIRS).transpose(0, 2, 1, 3)
        return stored.reshape(-1, width // TILE, TILE_PAIRS, 2).transpose(0, 3, 1, 2)


class Counts(NamedTuple):
    positions: int
    groups: int
    chunks: int
    segments: int
    king_rows: int


def lay_out(parts: Mapping[str, tuple[DTypeLike, int]]) -> tuple[dict[str, slice], int]:
    """Each part's bytes within one block, at the start of a cache line, and the size of the block."""
    spans, end = {}, 0
    for name, (dtype, count) in parts.items():
        spans[name] = slice(end, end + np.dtype(dtype).itemsize * count)
        end = 128 * ceil_div(spans[name].stop, 128)
    return spans, end


class ThreatLists(NamedTuple):
    """Each slot's rows of TI, which the device finds by itself. A list is filled up to a multiple of four."""

    words: Buffer  # two entries each. There is room for the longest lists, and only the used part is ever touched
    starts: Buffer  # [slot] its first word. The CPU puts the lists end to end, and CUDA LIST_WORDS apart
    lengths: Buffer  # [slot] its entries

    @classmethod
    def allocated(cls, positions: int, allocate: Allocate) -> Self:
        return cls(*(allocate(2 * positions * each, np.uint32) for each in (LIST_WORDS, 1, 1)))


class Batch(Generic[B]):
    """Typed views of one block of bytes, so that a batch is uploaded in one copy."""

    features: B  # [slot][MAX_PIECES], filled up with topology.ft.padding
    perspectives: B  # [slot]
    matrices: B  # [slot]
    slots: B  # [perspective]
    targets: B  # [position]
    groups: B  # [group] (variant, first position, positions, unused)
    variant_groups: B  # [variant + 1] the first group of each variant
    matrix_starts: B  # [bucket][matrix] the first slot, and at the end the number of slots
    chunks: B  # [chunk] (first slot, slots, slab, unused)
    segments: B  # [segment] (slab, first chunk, chunks, bucket), longest first; each bucket has at least one
    bucket_spills: B  # [bucket + 1] the first spill slab of each bucket
    king_rows: B  # the rows of the segments' slabs that an own king can use, as slab * BUCKET_ROWS + row

    def __init__(self, topology: Topology, capacity: int, allocate: Callable[[int, DTypeLike], B]) -> None:
        parts = {
            "features": (np.uint16, 2 * capacity * MAX_PIECES),
            "perspectives": (np.uint32, 2 * capacity),
            "matrices": (np.uint8, 2 * capacity),
            "slots": (np.uint32, 2 * capacity),
            "targets": (np.float32, capacity),
            "groups": (np.uint32, 4 * max_groups(topology, capacity)),
            "variant_groups": (np.uint32, topology.variants + 1),
            "matrix_starts": (np.uint32, 2 * topology.ft.buckets * topology.variants + 1),
            "chunks": (np.uint32, 4 * max_chunks(topology, capacity)),
            "segments": (np.uint32, 4 * max_slabs(topology)),
            "bucket_spills": (np.uint32, topology.ft.buckets + 1),
            "king_rows": (np.uint32, (SPILL_SLABS + 1) * 64),
        }
        spans, size = lay_out(parts)
        self.memory = allocate(size, np.uint8)
        for name, (dtype, _) in parts.items():
            setattr(self, name, self.memory[spans[name]].view(dtype))
        self.topology = topology
        self.capacity = capacity
        self.counts = Counts(0, 0, 0, 0, 0)
        self.threats: ThreatLists | None = None  # on a device


class PlannedBatch(Batch[Buffer]):
    """A training batch on the device, with what `prepare_ft_gradient` finds out about it."""

    def __init__(self, topology: Topology, capacity: int, allocate: Allocate) -> None:
        super().__init__(topology, capacity, allocate)
        self.plans = allocate(max_chunks(topology, capacity) * PLAN_WORDS, np.uint32)  # in each device's own format
        self.row_entries = allocate(
            max_slabs(topology) * BUCKET_ROWS, np.uint32
        )  # [slab][row] how many slots use the row
        self.rankings = allocate(max_slabs(topology) * BUCKET_ROWS, np.uint32)  # [slab][rank] the rows, most used first
        self.usage = self.bucket_spills, self.row_entries  # all that it takes to tell whether a row is used
        if topology.has_threats:
            self.threats = ThreatLists.allocated(capacity, allocate)
            self.threat_entries = allocate(THREAT_ROWS, np.uint32)  # [row of TI] how many slots use it


class LayerBuffers(NamedTuple):
    """A buffer for each layer, with its tensors stacked as [variant][row][output]."""

    ft: Buffer
    dense: tuple[Buffer, ...]
    ti: Buffer | None = None

    @classmethod
    def of(cls, topology: Topology, buffers: Iterable[Buffer]) -> Self:
        """From those of `topology.layers`."""
        ft, *others = buffers
        return cls(ft, tuple(others[1:]), others[0]) if topology.has_threats else cls(ft, tuple(others))


class Parameters(NamedTuple):
    """A layer on the device. FT's quantized copy is int16: its weights, its biases, and the row of the padding.

    That of TI is int8, and has no biases. That of a dense layer is shaped like its float weights. It is int32, or
    float32 in a net with a float head. In a net that is not rounded, FT is seen as floats in the shape of its quantized
    copy, with the factorizer added in, and the other layers as their own weights.
    """

    weights: Buffer
    first_moments: Buffer
    second_moments: Buffer
    quantized: Buffer
    seen: Buffer
    slow_weights: Buffer  # Ranger's. Under another rule nothing touches them, and this is `weights` again

    @property
    def floats(self) -> tuple[Buffer, Buffer, Buffer]:
        return self.weights, self.first_moments, self.second_moments

    @property
    def stepped(self) -> tuple[Buffer, Buffer, Buffer, Buffer]:
        return *self.floats, self.slow_weights

    def of_variants(self, layer: Layer, variants: range) -> Self:
        _, rows, outputs = layer.shape
        span = slice(variants.start * rows * outputs, variants.stop * rows * outputs)
        return type(self)(*(buffer[span] for buffer in self))


class RowSchedule(NamedTuple):
    """Which bucket rows of FT a step updates. TI has one too.

    AdamW moves every weight in every step, but most rows can wait. A row is due if this batch has a gradient for it,
    or if the next batch reads its quantized copy, which is stale because the factorizer in it has moved. A due row
    first takes the steps that it missed, in registers, with the same arithmetic and so with the same bits.
    """

    turns_taken: Buffer  # [bucket row]
    due: Buffer  # a word a bucket row, in each device's own format: how many turns the row takes now
    steps: Buffer  # [turn] (rate, unbias2, decay, looks_ahead): the part of the weights' AdamStep that changes

    @classmethod
    def allocated(cls, rows: int, allocate: Allocate) -> Self:
        return cls(allocate(rows, np.uint32), allocate(rows, np.uint32), allocate(4 * MAX_TURNS, np.float32))


class FtStep(NamedTuple):
    constants: LayerStep[AdamStep]
    turn: int


class Room(NamedTuple):
    """What a device needs for the tables' gradients."""

    slabs: int = 0  # floats
    accumulator_deltas: int = 0  # words
    threat_deltas: int = 0  # words
    threat_gradients: int = 0  # floats


class ThreatWork:
    """What TI's update needs. CUDA gathers each row's gradient from kept deltas, and the CPU scatters to the rows."""

    def __init__(self, positions: int, room: Room, allocate: Allocate) -> None:
        self.schedule = RowSchedule.allocated(THREAT_ROWS, allocate)
        if room.threat_gradients:
            self.gradients = allocate(room.threat_gradients, np.float32)  # [thread][row][column in tile]
        if room.threat_deltas:
            self.deltas = allocate(room.threat_deltas, np.uint32)  # [span][slot][pair in span] two float16
            self.scales = allocate(room.threat_deltas // 16, np.float32)  # [span][slot] (their unit, their largest)
            self.sorted_slots = allocate(2 * positions * MAX_THREATS, np.uint32)  # the entries, row by row
            self.row_ends = allocate(THREAT_ROWS, np.uint32)  # [row] among those
            self.crowded = allocate(THREAT_ROWS, np.uint32)  # the rows
            self.taken = allocate(2, np.uint32)  # how much of `sorted_slots` and of `crowded`


class Workspace:
    """What a training step passes from launch to launch. Each device orders the large buffers its own way."""

    def __init__(self, topology: Topology, positions: int, room: Room, allocate: Allocate) -> None:
        groups, l1 = max_groups(topology, positions), L1Pass.in_training(topology)
        self.accumulators = allocate(2 * positions * topology.width, l1.accumulator_type)  # clamped
        self.l1_sums = allocate(positions * l1.outputs, np.float32)  # without the bias
        self.l1_deltas = allocate(positions * l1.outputs, np.float32)  # by position
        self.slot_deltas = allocate(2 * positions * l1.outputs, np.int32)  # the same by slot, as int16 or as floats
        self.slot_units = allocate(2 * positions, np.float32)  # what 1 is worth in a slot's accumulator deltas
        self.accumulator_deltas = allocate(room.accumulator_deltas, np.uint32) if room.accumulator_deltas else None
        self.losses = allocate(groups, np.float32)  # squared error by group, summed over steps
        self.schedule = RowSchedule.allocated(topology.ft.rows, allocate)
        self.threats = ThreatWork(positions, room, allocate) if room.threat_deltas or room.threat_gradients else None
        # FT's gradient is held by slab. The others are held by group, and the optimizer adds them in order.
        self.gradients = LayerBuffers(
            allocate(max(room.slabs, 1), np.float32),
            tuple(allocate(groups * math.prod(layer.shape[1:]), np.float32) for layer in topology.dense_layers),
        )
