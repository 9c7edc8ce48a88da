"""What the launchers are handed. The network's own words are in `spec.py`; these are about how a batch is laid out.

quantized        a layer's weights as the integers that the engine would load. The optimizer keeps this copy current
forward weights  what the training passes read: that copy, or floats if the net is not rounded
delta            the gradient of one position's loss at a sum, before that sum's activation
owner            the one CUDA thread, team or block, or the one CPU task, that writes a sum
tile             32 columns of the accumulators; if they are paired, 16 pairs
span             64 columns, in CUDA's gradients of the tables. One slot's deltas in a span are a line, of 128 bytes
group            up to GROUP consecutive positions of one output bucket; a batch's positions are sorted by those
L1 half          the weights of L1 that one perspective meets, numbered 2 * output bucket + side (side 0 is to move)
plane            an L1 half's weights for 16 outputs, and for one input of each pair of columns
slot             a perspective's place when the batch is sorted by king bucket, and then by L1 half
chunk            up to CHUNK consecutive slots of one king bucket, whose accumulator deltas fit in the fastest memory
segment          consecutive chunks of one king bucket; popular ones have several, so that no owner has much more to do
slab             768 rows of FT's gradient. Slab b is king bucket b's; its further segments use spill slabs
entry            one slot's use of one row, of FT or of a listed table
plan             a chunk transposed: for each FT row, the list of its entries
crowded          a listed row with so many entries that CUDA gives it a whole block
sync             a step after which every row of the tables is up to date; see `RowSchedule`
burst            several batches of a flat net, which are uploaded and trained in one go
board            a position and its target in 32 bytes, from which a device makes a flat net's features

Perspectives are numbered 2 * position + side.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernels.formulas import LayerStep
from kernels.spec import BUCKET_ROWS, MAX_PIECES, TILE, Topology, ceil_div
from kernels.units import L1Form, in_training, penalised

GROUP = 128
TILE_PAIRS = TILE // 2
SPILL_SLABS = 16
# A chunk's deltas, its plan and the planes of its L1 halves fill the 48 KB of a CUDA block's shared memory.
CHUNK = 224
CHUNK_PLANES = 8
# A plan has a header, a word for each list (24 more, for the lists that CUDA splits), and a byte for each entry,
# with every list filled up to a whole word.
PLAN_WORDS = 4 + (BUCKET_ROWS + 24) + (CHUNK * MAX_PIECES + 3 * BUCKET_ROWS) // 4
MAX_STEPS_SINCE_SYNC = 64
SCHEDULE_FLOATS = 4 * (MAX_STEPS_SINCE_SYNC + 1)  # of one table in `RowSchedule.steps`


def max_slabs(topology: Topology) -> int:
    return topology.ft.buckets + SPILL_SLABS


def max_groups(topology: Topology, positions: int) -> int:
    return positions // GROUP + topology.output_buckets


def chunk_l1_halves(topology: Topology) -> int:
    form = in_training(topology).form
    return CHUNK_PLANES // form.planes if form.is_bytes else CHUNK_PLANES


def max_chunks(topology: Topology, positions: int) -> int:
    return 2 * positions // CHUNK + topology.ft.buckets * ceil_div(
        2 * topology.output_buckets, chunk_l1_halves(topology)
    )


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
    def of_listed_bytes(self) -> "FtOrder":
        """A tile of a listed table's quantized copy would be half a cache line, so even the CPU keeps it by row."""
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


class Lists(NamedTuple):
    """Each slot's rows of the listed tables, which the device finds. A list is filled up to a multiple of four."""

    rows: Buffer  # there is room for the longest lists, and only the used part is ever touched
    starts: Buffer  # [slot] its first entry. The CPU puts the lists end to end, and CUDA `list_room` apart
    lengths: Buffer  # [slot] its entries

    @classmethod
    def allocated(cls, topology: Topology, positions: int, allocate: Allocate) -> Self:
        return cls(*(allocate(2 * positions * each, np.uint32) for each in (topology.list_room, 1, 1)))


class Batch(Generic[B]):
    """Typed views of one block of bytes, so that a batch is uploaded in one copy."""

    features: B  # [slot][MAX_PIECES], filled up with topology.ft.padding
    perspectives: B  # [slot]
    l1_halves: B  # [slot]
    slots: B  # [perspective]
    targets: B  # [position]
    groups: B  # [group] (output bucket, first position, positions, unused)
    output_bucket_groups: B  # [output bucket + 1] the first group of each output bucket
    l1_half_starts: B  # [bucket][L1 half] the first slot, and at the end the number of slots
    chunks: B  # [chunk] (first slot, slots, slab, unused)
    segments: B  # [segment] (slab, first chunk, chunks, bucket), longest first; each bucket has at least one
    bucket_spills: B  # [bucket + 1] the first spill slab of each bucket
    king_rows: B  # the rows of the segments' slabs that an own king can use, as slab * BUCKET_ROWS + row

    def __init__(self, topology: Topology, capacity: int, allocate: Callable[[int, DTypeLike], B]) -> None:
        parts = {
            "features": (np.uint16, 2 * capacity * MAX_PIECES),
            "perspectives": (np.uint32, 2 * capacity),
            "l1_halves": (np.uint8, 2 * capacity),
            "slots": (np.uint32, 2 * capacity),
            "targets": (np.float32, capacity),
            "groups": (np.uint32, 4 * max_groups(topology, capacity)),
            "output_bucket_groups": (np.uint32, topology.output_buckets + 1),
            "l1_half_starts": (np.uint32, 2 * topology.ft.buckets * topology.output_buckets + 1),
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
        self.lists: Lists | None = None  # on a device


class PlannedBatch(Batch[Buffer]):
    """A training batch on the device, with what `prepare_ft_gradient` finds out about it."""

    def __init__(self, topology: Topology, capacity: int, allocate: Allocate) -> None:
        super().__init__(topology, capacity, allocate)
        self.plans = allocate(max_chunks(topology, capacity) * PLAN_WORDS, np.uint32)  # in each device's own format
        slab_rows = max_slabs(topology) * BUCKET_ROWS
        self.row_entries = allocate(slab_rows, np.uint32)  # [slab][row] how many slots use the row
        self.rankings = allocate(slab_rows, np.uint32)  # [slab][rank] the rows, most used first
        self.usage = self.bucket_spills, self.row_entries  # all that it takes to tell whether a row is used
        if topology.has_lists:
            self.lists = Lists.allocated(topology, capacity, allocate)
            self.listed_entries = allocate(topology.listed_starts[-1], np.uint32)  # [row] how many slots use it


class DenseCopies(NamedTuple):
    """The small layers end to end, each as [output bucket][row][output] with its factorizer added in."""

    quantized: Buffer  # int32; a float tensor has its bits there
    rounded: Buffer  # the floats that those stand for
    unrounded: Buffer


class PassWeights(NamedTuple):
    """What one pass reads."""

    tables: tuple[Buffer, ...]  # FT, and any listed ones as one
    floats: Buffer  # the small layers, as one of the two in `DenseCopies`
    quantized: Buffer
    l1_size: int  # it comes first in both
    is_folded: bool = True  # otherwise FT is the optimizer's own, with the factorizer apart and no row for the padding

    def of_l1(self, form: L1Form) -> Buffer:
        return (self.floats if form.has_float_weights else self.quantized)[: self.l1_size]


class Parameters(NamedTuple):
    """A layer on the device. A table's quantized copy has its weights, any biases, and the row of the padding.

    In a net that is not rounded, FT's forward weights are floats in that shape, with the factorizer added in, and the
    listed tables' are their own. A dense layer's copies are among the `DenseCopies`.
    """

    weights: Buffer
    first_moments: Buffer
    second_moments: Buffer
    slow_weights: Buffer  # Ranger's. Under another rule nothing touches them, and this is `weights` again
    quantized: Buffer
    forward_weights: Buffer

    @property
    def floats(self) -> tuple[Buffer, ...]:
        return self[:3]

    @property
    def stepped(self) -> tuple[Buffer, ...]:
        return self[:4]


class RowSchedule(NamedTuple):
    """Which bucket rows of FT a step updates. The listed tables share another.

    AdamW moves every weight in every step, but most rows can wait. A row is due if this batch has a gradient for it,
    or if the next batch reads its quantized copy, which is stale because the factorizer in it has moved. A due row
    first takes the steps that it missed, in registers, with the same arithmetic and so with the same bits.
    """

    steps_applied: Buffer  # [bucket row]
    due: Buffer  # a word a bucket row, in each device's own format: how many steps the row takes now
    steps: Buffer  # [steps since the sync] the part of the weights' AdamStep that changes: `formulas.CHANGING`.
    # Each listed table has its own, which end in its clip.

    @classmethod
    def allocated(cls, rows: int, tables: int, allocate: Allocate) -> Self:
        return cls(allocate(rows, np.uint32), allocate(rows, np.uint32), allocate(tables * SCHEDULE_FLOATS, np.float32))

    def of_table(self, number: int, rows: slice) -> Self:
        return type(self)(self.steps_applied[rows], self.due[rows], self.steps[number * SCHEDULE_FLOATS :])


class FtStep(NamedTuple):
    tables: Sequence[LayerStep[Any]]  # of AdamSteps; in a flat net, of the places that hold them
    steps_since_sync: int
    frozen: Collection[int] = ()  # the listed tables that take no step

    @property
    def constants(self) -> LayerStep[Any]:
        """FT is a table by itself."""
        return self.tables[0]


class ScratchSizes(NamedTuple):
    """What a device needs for the tables' gradients."""

    slabs: int = 0  # floats
    accumulator_deltas: int = 0  # words
    kept_deltas: int = 0  # words, for the listed tables
    kept_scales: int = 0  # floats

    def for_training(self, ft: bool, listed: bool) -> "ScratchSizes":
        """Frozen tables need none, and their gradients are not computed."""
        return ScratchSizes(
            self.slabs * ft, self.accumulator_deltas * (ft or listed), *(size * listed for size in self[2:])
        )


class ListedWork:
    """For the listed tables. The batch's entries are sorted by row, and each row gathers from the kept deltas."""

    def __init__(self, topology: Topology, positions: int, sizes: ScratchSizes, allocate: Allocate) -> None:
        rows = topology.listed_starts[-1]
        self.schedule = RowSchedule.allocated(rows, len(topology.input_sets), allocate)
        self.deltas = allocate(sizes.kept_deltas, np.uint32)  # float16, as [CUDA's span or CPU's tile][slot][column]
        entries = 2 * positions * topology.list_room + 3 * rows
        self.sorted_slots = allocate(entries, np.uint32)  # row by row, each row's filled up to a multiple of four
        self.row_ends = allocate(rows, np.uint32)  # [row] among those, without the filling
        # The CPU's deltas have one scale. In CUDA each slot has a unit for its deltas, and notes the largest of them.
        self.scales = allocate(sizes.kept_scales, np.float32)
        # The rest is only CUDA's.
        self.factors = allocate(entries if sizes.kept_scales > 1 else 1, np.float32)  # of each entry
        self.row_units = allocate(rows, np.float32)
        self.crowded = allocate(rows, np.uint32)  # the rows
        self.taken = allocate(2, np.uint32)  # how much of `sorted_slots` and of `crowded`


class Workspace:
    """What a training step passes from launch to launch. Each device orders the large buffers its own way."""

    def __init__(
        self, topology: Topology, positions: int, sizes: ScratchSizes, allocate: Allocate, input_cost: float = 0
    ) -> None:
        self.l1, groups = penalised(topology, input_cost), max_groups(topology, positions)
        sums, columns = positions * self.l1.form.outputs, 2 * positions * topology.padded_width
        self.accumulators = allocate(columns, self.l1.form.accumulator_type)  # clamped
        self.l1_sums = allocate(sums, np.float32)  # unscaled, and without the bias
        self.l1_deltas = allocate(sums, np.float32)  # by position
        self.slot_deltas = allocate(2 * sums, np.int32)  # the same by slot, as int16 or as floats
        self.slot_units = allocate(2 * positions, np.float32)  # what 1 is worth in a slot's accumulator deltas
        self.accumulator_deltas = allocate(sizes.accumulator_deltas, np.uint32) if sizes.accumulator_deltas else None
        self.losses = allocate(groups, np.float32)  # squared error by group, summed over steps
        self.schedule = RowSchedule.allocated(topology.ft.rows, 1, allocate)
        self.listed = ListedWork(topology, positions, sizes, allocate) if sizes.kept_deltas else None
        self.feeds_ft, self.feeds_tables = sizes.slabs > 0, sizes.slabs + sizes.kept_deltas > 0
        self.slabs = allocate(max(sizes.slabs, 1), np.float32)
        # The dense layers' gradients come in parts, by group, which the optimizer adds in order.
        self.l1_parts = allocate(groups * math.prod(topology.dense_layers[0].padded), np.float32)
        self.head_parts = allocate(max(groups * topology.part_starts[-1], 1), np.float32)
        psqt_size = max(topology.psqt_span.stop - topology.psqt_span.start, 1)
        self.psqt = allocate(positions, np.float32)  # its part of each output; after the head, the output's delta
        self.psqt_sums = allocate(psqt_size, np.int64)  # zeros between the steps
        self.psqt_gradient = allocate(psqt_size, np.float32)
