"""Shapes, scales, buffer layouts and the launcher interface that the CUDA and CPU kernels share.

Vocabulary, used throughout:

FT           the feature transformer: a table with a row for each piece on each square, in each king bucket
factorizer   768 more rows, which training adds to those of every bucket
variant      one of the copies of L1, L2 and L3, chosen by the piece count; the field's "output bucket"
pair         FT columns k and k + width/2, whose clamped product is one L1 input
tile         16 pairs
mirror       a layer's weights as the integers that the engine would load; the optimizer keeps it current
perspective  a position as one side sees it, numbered 2 * position + side (side 0 is to move)
half         the L1 weights that a perspective meets, numbered 2 * variant + side (never a 16-bit float)
group        up to GROUP consecutive positions of one variant; a batch's positions are sorted by variant
slot         a perspective's place when the batch is sorted by king bucket, and then by half
chunk        up to CHUNK consecutive slots of one bucket, whose accumulator errors fit in shared memory or the L1 cache
segment      consecutive chunks of one bucket; popular buckets have several, so that no owner has much more to do
slab         768 rows of the FT gradient. Slab b is bucket b's; further segments of a bucket use spill slabs
plan         a chunk transposed: for each FT row, the list of the slots that use it. Each of those is an entry
turn         a step's number, counted from the last time that every FT row was up to date
team         on CUDA, eight lanes of a warp that move one row's 128 bytes together
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

BUCKET_ROWS = 768  # 12 piece kinds on 64 squares
OWN_KING_ROWS = 5 * 64
MAX_PIECES = 32
L1_OUTPUTS = 16
L2_OUTPUTS = 32
L2_WEIGHTS = L1_OUTPUTS * L2_OUTPUTS
L2_SIZE = L2_WEIGHTS + L2_OUTPUTS
L3_SIZE = L2_OUTPUTS + 1
ENGINE_WIDTH = 1536
MAX_WIDTH = 8192

FT_SCALE = 255
PRODUCT_SHIFT = 9
HIDDEN_SHIFT = 6
HIDDEN_MAX = 127
HIDDEN_SCALE = 1 << HIDDEN_SHIFT
ACTIVATION_SCALE = FT_SCALE * FT_SCALE / (1 << PRODUCT_SHIFT)
OUTPUT_SCALE = 262144
FACTORIZER_CLIP = 0.99
ADAM_EPSILON = 1e-8
# Adding this with the value's sign, then truncating, rounds every float32 half away from zero.
JUST_UNDER_HALF = np.nextafter(np.float32(0.5), np.float32(0))

GROUP = 128
TILE_PAIRS = 16
TILE = 2 * TILE_PAIRS
SPILL_SLABS = 16
# A chunk's errors, its plan and the L1 weights of its halves fill the 48 KB of a CUDA block's shared memory.
CHUNK = 224
CHUNK_HALVES = 8
# A plan has a header, a word for each list (24 more, for the lists that CUDA splits), and a byte for each entry,
# with every list filled up to a whole word.
PLAN_WORDS = 4 + (BUCKET_ROWS + 24) + (CHUNK * MAX_PIECES + 3 * BUCKET_ROWS) // 4
MAX_TURNS = 64


class LayerSpec(NamedTuple):
    name: str
    weight_scale: float
    bias_scale: float
    weight_clip: float
    bias_clip: float


FT = LayerSpec("FT", FT_SCALE, FT_SCALE, 6, 6)
L1 = LayerSpec("L1", HIDDEN_SCALE, HIDDEN_SCALE * ACTIVATION_SCALE, HIDDEN_MAX / HIDDEN_SCALE, 64)
L2 = L1._replace(name="L2")
L3 = LayerSpec("L3", OUTPUT_SCALE / ACTIVATION_SCALE, OUTPUT_SCALE, 32767 * ACTIVATION_SCALE / OUTPUT_SCALE, 64)

# What one step of each integer is worth.
PRODUCT_UNIT = np.float32(1 / FT_SCALE**2)
L1_SUM_UNIT = np.float32(1 / (FT_SCALE**2 * L1.weight_scale))
L1_BIAS_UNIT = np.float32(1 / L1.bias_scale)
L2_WEIGHT_UNIT = np.float32(1 / L2.weight_scale)
L2_BIAS_UNIT = np.float32(1 / L2.bias_scale)
L3_WEIGHT_UNIT = np.float32(1 / L3.weight_scale)
L3_BIAS_UNIT = np.float32(1 / L3.bias_scale)
FT_ERROR_UNIT = np.float32(1 / (FT_SCALE * L1.weight_scale))
MAX_SHORT = np.float32(32767)
TINY = np.float32(1e-20)  # stands in for the largest of errors that are all zero; its unit is still a normal float

T = TypeVar("T")


class Layers(NamedTuple, Generic[T]):
    """One value for each layer."""

    ft: T
    l1: T
    l2: T
    l3: T


SPECS = Layers(FT, L1, L2, L3)


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


@dataclass(frozen=True)
class Shape:
    width: int = ENGINE_WIDTH
    buckets: int = 32
    variants: int = 8

    @property
    def pairs(self) -> int:
        return self.width // 2

    @property
    def tiles(self) -> int:
        return self.width // TILE

    @property
    def inputs(self) -> int:
        """The bucket rows. The factorizer and the biases follow in the masters, the biases in the mirror."""
        return self.buckets * BUCKET_ROWS

    @property
    def padding(self) -> int:
        """The feature that fills a list up to MAX_PIECES. Its mirror row, the last, is all zero."""
        return self.inputs + 1

    @property
    def layers(self) -> Layers[tuple[int, int, int]]:
        """The master weights as [variant][inputs + 1][outputs]; the last row holds the biases."""
        return Layers(
            (1, self.inputs + BUCKET_ROWS + 1, self.width),
            (self.variants, self.width + 1, L1_OUTPUTS),
            (self.variants, L1_OUTPUTS + 1, L2_OUTPUTS),
            (self.variants, L2_OUTPUTS + 1, 1),
        )

    def of(self, spec: LayerSpec) -> tuple[int, int, int]:
        return self.layers[SPECS.index(spec)]

    @property
    def slabs(self) -> int:
        return self.buckets + SPILL_SLABS

    def max_groups(self, positions: int) -> int:
        return positions // GROUP + self.variants

    def max_chunks(self, positions: int) -> int:
        return 2 * positions // CHUNK + self.buckets * ceil_div(2 * self.variants, CHUNK_HALVES)


class FtLayout(NamedTuple):
    """How a device stores an FT table whose file order is [row][first or second][pair]."""

    tiled: bool  # True: [tile][row][2][pair in tile]. False: [row][pair][2]

    def to_device(self, table: NDArray[Any]) -> NDArray[Any]:
        split = table.reshape(len(table), 2, -1, TILE_PAIRS)
        return split.transpose((2, 0, 1, 3) if self.tiled else (0, 2, 3, 1)).ravel()

    def from_device(self, stored: NDArray[Any], width: int) -> NDArray[Any]:
        tiles = width // TILE
        if self.tiled:
            split = stored.reshape(tiles, -1, 2, TILE_PAIRS).transpose(1, 2, 0, 3)
        else:
            split = stored.reshape(-1, tiles, TILE_PAIRS, 2).transpose(0, 3, 1, 2)
        return split.reshape(-1, width)


class Buffer(Protocol):
    """A flat array in a device's memory. On the CPU it is a NumPy array."""

    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, span: slice, /) -> Self: ...
    def view(self, dtype: Any, /) -> Self: ...


B = TypeVar("B", bound=Buffer)
Allocate = Callable[[int, DTypeLike], Buffer]


class Stream(Protocol):
    """All that a launcher needs of a device."""

    def launch(self, kernel: Any, blocks: int, *arguments: Any) -> None: ...
    def zero(self, buffer: Buffer) -> None: ...


class Counts(NamedTuple):
    positions: int
    groups: int
    chunks: int
    segments: int


class Batch(Generic[B]):
    """Typed views of one block of bytes, so that a batch is uploaded in one copy."""

    features: B  # [slot][MAX_PIECES], filled up with shape.padding
    perspectives: B  # [slot]
    halves: B  # [slot]
    slots: B  # [perspective]
    targets: B  # [position]
    groups: B  # [group] (variant, first position, positions, unused)
    variant_groups: B  # [variant + 1] the first group of each variant
    half_starts: B  # [bucket][half] the first slot, and at the end the number of slots
    chunks: B  # [chunk] (first slot, slots, slab, unused)
    segments: B  # [segment] (slab, first chunk, chunks, bucket), longest first; each bucket has at least one
    bucket_spills: B  # [bucket + 1] the first spill slab of each bucket

    def __init__(self, shape: Shape, capacity: int, allocate: Callable[[int, DTypeLike], B]) -> None:
        parts = {
            "features": (np.uint16, 2 * capacity * MAX_PIECES),
            "perspectives": (np.uint32, 2 * capacity),
            "halves": (np.uint8, 2 * capacity),
            "slots": (np.uint32, 2 * capacity),
            "targets": (np.float32, capacity),
            "groups": (np.uint32, 4 * shape.max_groups(capacity)),
            "variant_groups": (np.uint32, shape.variants + 1),
            "half_starts": (np.uint32, 2 * shape.buckets * shape.variants + 1),
            "chunks": (np.uint32, 4 * shape.max_chunks(capacity)),
            "segments": (np.uint32, 4 * shape.slabs),
            "bucket_spills": (np.uint32, shape.buckets + 1),
        }
        sizes = [np.dtype(dtype).itemsize * count for dtype, count in parts.values()]
        starts = np.cumsum([0] + [128 * ceil_div(size, 128) for size in sizes]).tolist()
        self.memory = allocate(starts[-1], np.uint8)
        for (name, (dtype, _)), start, size in zip(parts.items(), starts, sizes, strict=False):
            setattr(self, name, self.memory[start : start + size].view(dtype))
        self.shape = shape
        self.capacity = capacity
        self.counts = Counts(0, 0, 0, 0)


class PlannedBatch(Batch[Buffer]):
    """A training batch on the device, with what `prepare_ft_gradient` finds out about it."""

    def __init__(self, shape: Shape, capacity: int, allocate: Allocate) -> None:
        super().__init__(shape, capacity, allocate)
        self.plans = allocate(shape.max_chunks(capacity) * PLAN_WORDS, np.uint32)  # in each device's own format
        self.row_entries = allocate(shape.slabs * BUCKET_ROWS, np.uint32)  # [slab][row] how many slots use the row
        self.rankings = allocate(shape.slabs * BUCKET_ROWS, np.uint32)  # [slab][rank] the rows, most used first
        self.usage = self.bucket_spills, self.row_entries  # all that it takes to tell whether a row is used


class Parameters(NamedTuple):
    """A layer on the device. FT's mirror is int16; the others are int32, shaped like their masters."""

    weights: Buffer
    first_moments: Buffer
    second_moments: Buffer
    mirror: Buffer


class AdamStep(NamedTuple):
    """The float32 constants of one AdamW step."""

    beta1: np.float32
    beta2: np.float32
    gain1: np.float32  # 1 - beta1
    gain2: np.float32  # 1 - beta2
    rate: np.float32  # the learning rate over 1 - beta1^t
    unbias2: np.float32  # 1 / (1 - beta2^t)
    decay: np.float32  # the learning rate times the weight decay

    @classmethod
    def at(cls, t: int, rate: float, beta1: float, beta2: float, decay: float) -> Self:
        values = beta1, beta2, 1 - beta1, 1 - beta2, rate / (1 - beta1**t), 1 / (1 - beta2**t), rate * decay
        return cls(*map(np.float32, values))


class RowSchedule(NamedTuple):
    """Which bucket rows of FT a step updates.

    AdamW moves every weight in every step, but most rows can wait. A row is due if this batch has a gradient for it,
    or if the next batch reads its mirror, which is stale because the factorizer in it has moved. A due row first
    takes the steps that it missed, in registers, with the same arithmetic and so with the same bits.
    """

    turns_taken: Buffer  # [bucket row]
    due: Buffer  # a word a bucket row, in each device's own format: how many turns the row takes now
    steps: Buffer  # [turn] (rate, unbias2, decay, unused): the part of an AdamStep that changes

    @classmethod
    def allocated(cls, shape: Shape, allocate: Allocate) -> Self:
        rows = (allocate(shape.inputs, np.uint32) for _ in range(2))
        return cls(next(rows), next(rows), allocate(4 * MAX_TURNS, np.float32))


class FtStep(NamedTuple):
    constants: AdamStep
    turn: int


class Workspace:
    """What a training step passes from launch to launch. Each device orders the large buffers its own way."""

    def __init__(self, shape: Shape, positions: int, ft_slabs: int, allocate: Allocate) -> None:
        groups = shape.max_groups(positions)
        self.accumulators = allocate(2 * positions * shape.width, np.uint8)  # clamped to 0..255
        self.l1_sums = allocate(positions * L1_OUTPUTS, np.float32)  # unscaled, without the bias
        self.l1_errors = allocate(positions * L1_OUTPUTS, np.float32)  # by position
        self.slot_shorts = allocate(positions * L1_OUTPUTS, np.int32)  # the same by slot, rounded to int16
        self.slot_units = allocate(2 * positions, np.float32)  # what 1 is worth there, towards an accumulator error
        self.losses = allocate(groups, np.float32)  # squared error by group, summed over steps
        self.schedule = RowSchedule.allocated(shape, allocate)
        # FT's gradient is held by slab. The others are held by group, and the optimizer adds them in order.
        self.gradients = Layers(
            allocate(max(ft_slabs * BUCKET_ROWS * shape.width, 1), np.float32),
            *(allocate(groups * rows * outputs, np.float32) for _, rows, outputs in shape.layers[1:]),
        )


class ForwardLaunchers(Protocol):
    def accumulate(self, stream: Stream, batch: Batch, ft_mirror: Buffer, accumulators: Buffer) -> None:
        """Sums each perspective's FT rows in wrapping int16, and clamps the sums to 0..255."""

    def sum_l1(self, stream: Stream, batch: Batch, accumulators: Buffer, mirror: Buffer, sums: Buffer) -> None:
        """Multiplies pair products by L1's weights: whole into float32 sums, as the engine does into int32."""

    def sum_l1_float(self, stream: Stream, batch: Batch, weights: Layers[Buffer], sums: Buffer) -> None:
        """Goes from the features to L1's sums with the unquantized master weights."""

    def score(self, stream: Stream, batch: Batch, sums: Buffer, layers: Layers[Buffer], outputs: Buffer) -> None:
        """Finishes from L1's sums: as the engine does with int32 mirrors, or up to the sigmoid with float32 masters."""


class BackwardLaunchers(Protocol):
    def backpropagate_head(self, stream: Stream, batch: Batch, mirrors: Layers[Buffer], work: Workspace) -> None:
        """Goes from L1's sums to the loss and back: L1's errors, and the gradients of L2 and L3."""

    def sum_l1_gradient(self, stream: Stream, batch: Batch, work: Workspace) -> None:
        """Sums L1's gradient in parts, which `update_dense` adds up."""

    def sum_ft_gradient(self, stream: Stream, batch: PlannedBatch, l1_mirror: Buffer, work: Workspace) -> None:
        """Computes the accumulator errors and sums them by row, each sum in a fixed order.

        A device may leave this to `update_ft`, and so use each gradient while it is in the cache.
        """


class OptimizerLaunchers(Protocol):
    def update_ft(
        self, stream: Stream, batch: PlannedBatch, layer: Parameters, l1_mirror: Buffer, work: Workspace, step: FtStep
    ) -> None:
        """Steps the factorizer, the biases and the bucket rows that are due, and rewrites their mirror."""

    def update_dense(
        self, stream: Stream, batch: Batch, spec: LayerSpec, layer: Parameters, parts: Buffer, step: AdamStep
    ) -> None:
        """Adds up the groups' gradients of L1, L2 or L3, steps the layer and rewrites its mirror."""


class PlanLaunchers(Protocol):
    """These need no weights, so they run beside the forward pass."""

    def prepare_ft_gradient(self, stream: Stream, batch: PlannedBatch) -> None:
        """Counts each segment's entries by row, and plans each chunk."""

    def schedule_rows(
        self, stream: Stream, batch: PlannedBatch, following: PlannedBatch | None, schedule: RowSchedule, step: FtStep
    ) -> None:
        """Makes the rows due that `batch` has a gradient for, or that `following` will read. Without that, all."""


class Launchers(NamedTuple):
    forward: ForwardLaunchers
    backward: BackwardLaunchers
    optimizer: OptimizerLaunchers
    plans: PlanLaunchers
    ft_layout: FtLayout
    ft_slabs: Callable[[Shape], int]  # how much room the FT gradient takes
