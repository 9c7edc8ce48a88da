"""What each device must implement. A launcher enqueues the kernels for one part of a step; `network.py` calls them.

A launcher reads the network from `batch.topology`. Sizes go to the kernel as arguments. Formulas and scales choose
the kernel from a factory, which compiles it once for each choice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from kernels.buffers import (
    Batch,
    Buffer,
    FtOrder,
    FtStep,
    LayerBuffers,
    Parameters,
    PlannedBatch,
    Room,
    RowSchedule,
    Workspace,
)
from kernels.formulas import LayerStep, Loss
from kernels.spec import Layer, Topology


class LaunchStream(Protocol):
    """All that a launcher needs of a device."""

    def launch(self, kernel: Any, blocks: int, *arguments: object) -> None:
        """The kernel is of the device's own kind. A block is a task on the CPU."""

    def zero(self, buffer: Any) -> None: ...


class ForwardLaunchers(Protocol):
    def accumulate(self, stream: LaunchStream, batch: Batch, seen: LayerBuffers, accumulators: Buffer) -> None:
        """Sums each perspective's rows of the tables, and keeps the sums clamped. A rounded net's are the engine's."""

    def accumulate_as_engine(
        self, stream: LaunchStream, batch: Batch, quantized: LayerBuffers, accumulators: Buffer
    ) -> None:
        """The same in wrapping int16."""

    def sum_l1(self, stream: LaunchStream, batch: Batch, accumulators: Buffer, seen: Buffer, sums: Buffer) -> None:
        """Multiplies the activated accumulators by L1's weights, into float32 sums."""

    def sum_l1_as_engine(
        self, stream: LaunchStream, batch: Batch, accumulators: Buffer, quantized: Buffer, sums: Buffer
    ) -> None:
        """The same with the inputs cut short as in the engine, into int32 sums."""

    def score_as_engine(
        self, stream: LaunchStream, batch: Batch, sums: Buffer, quantized: LayerBuffers, raw: Buffer
    ) -> None:
        """Goes from L1's int32 sums to the engine's output."""

    def sum_l1_float(
        self, stream: LaunchStream, batch: Batch, weights: LayerBuffers, accumulators: Buffer, sums: Buffer
    ) -> None:
        """Goes from the features to L1's sums with the float weights. It may overwrite the accumulators."""

    def score_float(
        self, stream: LaunchStream, batch: Batch, sums: Buffer, weights: LayerBuffers, logits: Buffer
    ) -> None:
        """Goes on from those sums to the output, before the sigmoid."""


class BackwardLaunchers(Protocol):
    def backpropagate_head(
        self, stream: LaunchStream, batch: Batch, seen: LayerBuffers, work: Workspace, loss: Loss
    ) -> None:
        """Goes from L1's sums to the loss and back: L1's deltas, and the gradients of L2 and L3."""

    def sum_l1_gradient(self, stream: LaunchStream, batch: Batch, l1_seen: Buffer, work: Workspace) -> None:
        """Sums L1's gradient in parts, which `update_dense` adds up. It fills any room for accumulator deltas."""

    def sum_ft_gradient(self, stream: LaunchStream, batch: PlannedBatch, l1_seen: Buffer, work: Workspace) -> None:
        """Computes the accumulator deltas and sums them by row, each sum in a fixed order.

        A device may leave this to `update_ft`, and so use each gradient while it is in the cache.
        """


class OptimizerLaunchers(Protocol):
    def update_ft(
        self,
        stream: LaunchStream,
        batch: PlannedBatch,
        parameters: Parameters,
        l1_seen: Buffer,
        work: Workspace,
        step: FtStep,
    ) -> None:
        """Steps the factorizer, the biases and the bucket rows that are due, and rewrites them as they are seen."""

    def quantize_ft(self, stream: LaunchStream, topology: Topology, parameters: Parameters) -> None:
        """Brings FT's quantized copy up to date, in a net whose passes do not read it."""

    def update_dense(
        self,
        stream: LaunchStream,
        batch: Batch,
        layer: Layer,
        variants: range,
        parameters: Parameters,
        parts: Buffer,
        step: LayerStep,
    ) -> None:
        """Adds up the parts of a dense layer's gradient, steps those variants and rewrites their quantized copy."""

    def add_to_mean(self, stream: LaunchStream, mean: Buffer, weights: Buffer, share: float) -> None:
        """Moves a mean of a layer's weights by this share of the way to the present ones."""


class PlanLaunchers(Protocol):
    """These need no weights, so they run beside the forward pass."""

    def prepare_ft_gradient(self, stream: LaunchStream, batch: PlannedBatch) -> None:
        """Counts each segment's entries by row, and plans each chunk."""

    def schedule_rows(
        self,
        stream: LaunchStream,
        batch: PlannedBatch,
        following: PlannedBatch | None,
        schedule: RowSchedule,
        step: FtStep,
    ) -> None:
        """Makes the rows due that `batch` has a gradient for, or that `following` reads; with None, all rows."""


class FlatLaunchers(Protocol):
    """A flat net has these in place of the plans, `sum_ft_gradient` and `update_ft`."""

    def decode_boards(self, stream: LaunchStream, boards: Buffer, batch: PlannedBatch) -> None:
        """Fills the batch's lists and targets. A matrix's slots are in the order of their positions."""

    def sum_flat_gradient(self, stream: LaunchStream, batch: PlannedBatch, l1_seen: Buffer, work: Workspace) -> None:
        """Sums FT's gradient in parts. A device may leave this to `update_flat`."""

    def update_flat(
        self,
        stream: LaunchStream,
        batch: PlannedBatch,
        parameters: Parameters,
        l1_seen: Buffer,
        work: Workspace,
        step: LayerStep[Buffer],
    ) -> None:
        """Steps all of FT, and rewrites it as it is seen."""


class ThreatLaunchers(Protocol):
    """For a net with threats. All but the last need no weights, so they run beside the forward pass."""

    def list_threats(self, stream: LaunchStream, batch: Batch, index_tables: Buffer) -> None:
        """Fills `batch.threats` from the features."""

    def count_threats(self, stream: LaunchStream, batch: PlannedBatch) -> None:
        """Counts the entries of each row."""

    def schedule_threat_rows(
        self, stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
    ) -> None:
        """As `schedule_rows`. A device may also sort the batch's entries by row."""

    def update_threats(
        self,
        stream: LaunchStream,
        batch: PlannedBatch,
        parameters: Parameters,
        l1_seen: Buffer,
        work: Workspace,
        step: FtStep,
    ) -> None:
        """Sums the gradient of TI's due rows, steps them, and rewrites their quantized copy."""


class Launchers(NamedTuple):
    forward: ForwardLaunchers
    backward: BackwardLaunchers
    optimizer: OptimizerLaunchers
    plans: PlanLaunchers
    flat: FlatLaunchers
    threats: ThreatLaunchers
    ft_order: FtOrder
    ft_room: Callable[[Topology, int], Room]  # for a batch of so many positions
