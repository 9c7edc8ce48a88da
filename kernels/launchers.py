"""What each device must implement, and the choice among it for one net. `network.py` calls the launchers in order.

A launcher enqueues the kernels for one part of a step, and reads the sizes from `batch.topology`. Those go to the
kernel as arguments. Formulas and forms choose the kernel from a factory, which compiles it once for each choice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from kernels.buffers import (
    Batch,
    Buffer,
    FtOrder,
    FtStep,
    Parameters,
    PassWeights,
    PlannedBatch,
    ScratchSizes,
    Workspace,
)
from kernels.dense_update import DenseUpdate
from kernels.formulas import LayerStep, Loss
from kernels.head_program import LineRoom, head_program
from kernels.inputs.listing import index_tables
from kernels.spec import Topology
from kernels.units import L1Pass


class LaunchStream(Protocol):
    """All that a launcher needs of a device."""

    def launch(self, kernel: Any, blocks: int, *arguments: object) -> None:
        """The kernel is of the device's own kind. A block is a task on the CPU."""

    def zero(self, buffer: Any) -> None: ...


def nothing(*_: object) -> None:
    """Stands for a launcher whose work a device does elsewhere, or a kind of table does not need."""


Accumulate: TypeAlias = Callable[[LaunchStream, Batch, L1Pass, PassWeights, Buffer], None]


class L1Launchers(NamedTuple):
    # Multiplies the activated accumulators by the weights, into unscaled sums.
    sum: Callable[[LaunchStream, Batch, L1Pass, Buffer, Buffer, Buffer], None]
    # Sums L1's gradient in parts, and leaves the tables what they need for the accumulator deltas.
    sum_gradient: Callable[[LaunchStream, Batch, Buffer, Workspace], None]


class TableLaunchers(NamedTuple):
    """One kind of table. The first two need no weights, so they run beside the forward pass."""

    # Counts and plans a batch's entries by row.
    prepare: Callable[[LaunchStream, PlannedBatch], None]
    # Makes the rows due that a batch has a gradient for, or that the following one reads; with None, all rows.
    schedule: Callable[[LaunchStream, PlannedBatch, PlannedBatch | None, Workspace, FtStep], None]
    # Computes the accumulator deltas from L1's weights, and sums them by row, each sum in a fixed order.
    sum_gradient: Callable[[LaunchStream, PlannedBatch, Buffer, Workspace], None]
    # Steps the due rows, any factorizer and any biases, and rewrites the forward weights.
    update: Callable[[LaunchStream, PlannedBatch, Parameters, Buffer, Workspace, FtStep], None]


class Launchers(NamedTuple):
    """All that a device has."""

    # These sum each perspective's rows of the tables, in wrapping int16 or in floats, and keep the sums clamped.
    accumulate: Accumulate
    accumulate_floats: Accumulate
    byte_l1: L1Launchers
    float_l1: L1Launchers
    # These take a head's program. One goes from L1's sums to the output, and the other to the loss and back.
    score: Callable[[LaunchStream, Batch, Buffer, PassWeights, Buffer, Buffer], None]
    backpropagate_head: Callable[[LaunchStream, Batch, Buffer, PassWeights, Workspace, Loss], None]
    sum_psqt: Callable[[LaunchStream, Batch, Buffer, Buffer], None]  # from its tables, by position, for the head
    sum_psqt_gradient: Callable[[LaunchStream, Batch, Workspace], None]
    bucketed: TableLaunchers
    flat: TableLaunchers
    listed: TableLaunchers
    decode_boards: Callable[[LaunchStream, Buffer, PlannedBatch], None]  # into a flat net's lists and targets
    list_threats: Callable[[LaunchStream, Batch, Buffer], None]
    update_dense: Callable[[LaunchStream, Batch, DenseUpdate, LayerStep], None]
    quantize_ft: Callable[[LaunchStream, Topology, Parameters], None]  # for a net whose passes do not read that copy
    add_to_mean: Callable[[LaunchStream, Buffer, Buffer, float], None]  # moves it by a share of the way to the weights
    ft_order: FtOrder
    line_room: LineRoom
    scratch_sizes: Callable[[Topology, int], ScratchSizes]  # for a batch of so many positions

    def tables_of(self, topology: Topology) -> list[TableLaunchers]:
        return [self.flat if topology.is_flat else self.bucketed, *([self.listed] if topology.has_lists else [])]


class Pass:
    """One way through a net, bound to a device: the engine's, that of training, or that of the float weights."""

    def __init__(
        self, launchers: Launchers, topology: Topology, l1: L1Pass, upload: Callable[[np.ndarray], Buffer], trains: bool
    ) -> None:
        self._l1_pass, self._list_threats = l1, launchers.list_threats
        self._accumulate = launchers.accumulate_floats if l1.float_top else launchers.accumulate
        self.l1 = launchers.byte_l1 if l1.form.is_bytes else launchers.float_l1
        self.program = upload(head_program(topology, l1, launchers.line_room, trains))
        self.listings = [upload(index_tables(topology.input_sets))] if topology.has_lists else []
        self._sum_psqt, self._psqt = launchers.sum_psqt if topology.psqt else nothing, topology.psqt_span

    def list_features(self, stream: LaunchStream, batch: Batch) -> None:
        for tables in self.listings:
            self._list_threats(stream, batch, tables)

    def sum_psqt(self, stream: LaunchStream, batch: Batch, weights: PassWeights, out: Buffer) -> None:
        small_layers = weights.quantized if self._l1_pass.form.as_engine else weights.floats
        self._sum_psqt(stream, batch, small_layers[self._psqt], out)

    def sum_l1(self, stream: LaunchStream, batch: Batch, weights: PassWeights, columns: Buffer, sums: Buffer) -> None:
        """Goes from the features through the accumulators, which it leaves in `columns`, to L1's sums."""
        l1 = self._l1_pass
        accumulators = columns.view(l1.form.accumulator_type)
        self._accumulate(stream, batch, l1, weights, accumulators)
        self.l1.sum(stream, batch, l1, accumulators, weights.of_l1(l1.form), sums)
