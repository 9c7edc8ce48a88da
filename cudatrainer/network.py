"""The network on a device: its layers, three streams, and the order of a training step.

main   forward, head, L1 gradient, FT gradient, updates
aux    validation; then the next batch's threats and plans, and this step's row schedules
copy   uploads, two batches ahead

A step updates only those FT rows that its own batch or the next one uses, so it is enqueued once the next batch has
been given. On one device, nothing here waits for it until `finish`.
"""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cudatrainer.device.base import Device, Event, Pinned, PinnedBatch, Stream, download, upload
from cudatrainer.device.timing import StepTimer
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import AVERAGE, FloatTensors, Model, pack
from cudatrainer.optimizers import OptimizerSettings, as_trained
from cudatrainer.weights_storage import DownloadedCopy, Extent, HostCopy, WeightsStorage, layer_layouts
from kernels.buffers import MAX_TURNS, Buffer, FtStep, LayerBuffers, PlannedBatch, Room, Workspace
from kernels.formulas import LayerStep
from kernels.threat_index import INDEX_TABLES

# Where a network holds only a slice of the pairs, this adds the other slices' shares to L1's sums.
CompleteSums = Callable[[Stream, Buffer], None]


def already_complete(stream: Stream, sums: Buffer) -> None:
    pass


def threat_index_on(device: Device, stream: Stream) -> Buffer:
    upload(stream, tables := device.allocate(INDEX_TABLES.size, np.int64), INDEX_TABLES)
    return tables


def _trained_ranges(variants: int, frozen: Collection[int]) -> list[range]:
    """The stretches of variants between the frozen ones. Each is a launch, so a frozen variant is never touched."""
    bounds = itertools.pairwise([-1, *sorted(frozen), variants])
    return [range(before + 1, after) for before, after in bounds if after > before + 1]


class WaitingStep(NamedTuple):
    batch: PlannedBatch
    rate: float


class StepTotals(NamedTuple):
    squared_error: float
    train_ms: float  # with any wait for uploads
    device_ms: float


class Network:
    def __init__(
        self,
        device: Device,
        architecture: Architecture,
        batch_size: int,
        optimizer: OptimizerSettings,
        complete_sums: CompleteSums = already_complete,
    ) -> None:
        architecture.require_kernels()
        topology, launchers = architecture.topology, device.launchers
        self.device, self.architecture, self.complete_sums = device, architecture, complete_sums
        self._optimizer = optimizer
        self._trained_variants = _trained_ranges(topology.variants, optimizer.frozen_variants)
        layouts = layer_layouts(topology, launchers.ft_order)
        self._layers = [
            WeightsStorage(device, layout, topology.is_rounded, optimizer, batch_size) for layout in layouts
        ]
        self._ft, self._dense = self._layers[0], self._layers[len(topology.tables) :]
        self._ti = self._layers[1] if topology.has_threats else None
        self.quantized = LayerBuffers.of(topology, (storage.parameters.quantized for storage in self._layers))
        self.weights = LayerBuffers.of(topology, (storage.parameters.weights for storage in self._layers))
        self._seen = LayerBuffers.of(topology, (storage.parameters.seen for storage in self._layers))
        room = launchers.ft_room(topology, batch_size) if optimizer.trains_ft else Room()
        self.work = Workspace(topology, batch_size, room, device.allocate)
        self._main, self._aux, self._copy = device.stream(), device.stream(), device.stream()
        self._forked, self._joined = device.event(), device.event()
        self._allocate_batches(batch_size)
        self._threat_index = threat_index_on(device, self._main) if self._ti else None
        self._waiting: WaitingStep | None = None
        self._turn = 0
        self.averaged = 0  # iterations
        averaged_layouts = layouts if optimizer.averages else []
        self._packed_average = [device.allocate(each.quantized_size, each.quantized_type) for each in averaged_layouts]
        self._timer = StepTimer(device)
        self._main.zero(self.work.losses)

    def _allocate_batches(self, batch_size: int) -> None:
        """One batch trains while the next is planned and a third arrives."""
        topology = self.architecture.topology
        self._batches = deque(PlannedBatch(topology, batch_size, self.device.allocate) for _ in range(3))

    def load(self, model: Model) -> None:
        """A step never brings a weight back within its clip, so a clip that the recipe lowers is applied here."""
        model = as_trained(model, self._optimizer)
        packed = pack(model)
        for storage in self._layers:
            storage.load(self._main, model, packed)
        self.averaged = model.averaged if self._optimizer.averages else 0

    def add_to_average(self) -> None:
        """The weights must be whole."""
        self.averaged += 1
        for storage in self._layers:
            mean, weights = storage.extras[AVERAGE], storage.parameters.weights
            if self.averaged == 1:
                self._main.copy(mean, weights)
            else:
                self.device.launchers.optimizer.add_to_mean(self._main, mean, weights, 1 / self.averaged)

    def quantized_average(self) -> LayerBuffers:
        """It is packed on the host, since it is needed only for a table's occasional row."""
        weights: FloatTensors = {}
        for storage in self._layers:
            weights |= storage.layout.unstack_floats(download(self._main, storage.extras[AVERAGE]))
        packed = pack(Model(self.architecture, weights, {}, {}, {}))
        for buffer, storage in zip(self._packed_average, self._layers, strict=True):
            upload(self._main, buffer, storage.layout.stack_quantized(packed))
        return LayerBuffers.of(self.architecture.topology, self._packed_average)

    def copy_to_host(self, extent: Extent = Extent.WHOLE_MODEL) -> HostCopy:
        return DownloadedCopy(self._main, self.architecture, self._layers, extent, self.averaged)

    def read_model(self) -> Model:
        return self.copy_to_host().take_model()

    def back_up(self) -> None:
        """Copies all that training changes, within the device. The weights must be whole."""
        for storage in self._layers if self._optimizer.trains_ft else self._dense:
            storage.back_up(self._main)

    def drop_backup(self) -> None:
        for storage in self._layers:
            storage.drop_backup()

    def roll_back(self) -> None:
        """Returns to the backup, from any point of a step. The weights can then be read, but not trained on."""
        self._join()
        for storage in self._layers if self._optimizer.trains_ft else self._dense:
            storage.restore(self._main)
        self.load(self.read_model())

    def sit_out(self, steps: int) -> None:
        """Takes part in the other ranks' steps without a batch, so that they are not left waiting."""
        for _ in range(steps if self.complete_sums is not already_complete else 0):
            self._main.zero(self.work.l1_sums)
            self.complete_sums(self._main, self.work.l1_sums)

    def fork(self, at: Event | None = None) -> Stream:
        """The aux stream, caught up with main. What is put on it is done before the next update begins."""
        self._main.record(at or self._forked)
        self._aux.wait(at or self._forked)
        return self._aux

    def _join(self) -> None:
        self._aux.record(self._joined)
        self._main.wait(self._joined)

    def train(self, pinned: Pinned, rate: float) -> None:
        """Enqueues the batch's upload and the step before it. The weights are whole only after `finish`."""
        assert isinstance(pinned, PinnedBatch)
        self._batches.rotate()
        batch = self._batches[0]
        batch.counts = pinned.counts
        with self.device.in_use():
            self._upload(batch.memory, pinned.memory, pinned.uploaded)
            with self._timed(pinned.uploaded):
                self._prepare(batch)
                self._take_waiting_step(following=batch)
        self._waiting = WaitingStep(batch, rate)

    def _prepare(self, batch: PlannedBatch) -> None:
        launchers = self.device.launchers
        if self._threat_index is not None:
            launchers.threats.list_threats(self._aux, batch, self._threat_index)
            if self._waiting is None:  # otherwise the waiting step's join covers these lists too
                self._join()
            if self._optimizer.trains_ft:
                launchers.threats.count_threats(self._aux, batch)
        if self._optimizer.trains_ft:
            launchers.plans.prepare_ft_gradient(self._aux, batch)

    def _upload(self, target: Buffer, source: np.ndarray, uploaded: Event) -> None:
        if reader := self._timer.before_last:  # the last work that has read the target
            self._copy.wait(reader.ended)
        self._copy.upload(target, source)
        self._copy.record(uploaded)

    @contextmanager
    def _timed(self, uploaded: Event | None) -> Iterator[None]:
        """What the block enqueues, on main or on aux, comes after the upload and all of main's earlier work."""
        times = self._timer.next_step()
        self._main.record(times.due)
        if uploaded:
            self._main.wait(uploaded)
        self.fork(at=times.started)
        yield
        self._main.record(times.ended)

    def _take_waiting_step(self, following: PlannedBatch | None) -> None:
        if self._waiting is None:
            return
        (batch, rate), self._waiting = self._waiting, None
        _, backward, optimizer, *_ = self.device.launchers
        main, work, l1_seen = self._main, self.work, self._seen.dense[0]
        ft_step, ti_step = self._schedule_tables(batch, following, rate) if self._optimizer.trains_ft else (None, None)

        self._forward_and_back_to_l1(main, batch)
        self._join()
        if ft_step:
            backward.sum_ft_gradient(main, batch, l1_seen, work)
            optimizer.update_ft(main, batch, self._ft.parameters, l1_seen, work, ft_step)
        if self._ti and ti_step:
            self.device.launchers.threats.update_threats(main, batch, self._ti.parameters, l1_seen, work, ti_step)
        self._update_dense(main, batch, [each.next_step(rate) for each in self._dense])

    def _forward_and_back_to_l1(self, stream: Stream, batch: PlannedBatch) -> None:
        (forward, backward, *_), work, seen = self.device.launchers, self.work, self._seen
        forward.accumulate(stream, batch, seen, work.accumulators)
        forward.sum_l1(stream, batch, work.accumulators, seen.dense[0], work.l1_sums)
        self.complete_sums(stream, work.l1_sums)
        backward.backpropagate_head(stream, batch, seen, work, self._optimizer.loss)
        backward.sum_l1_gradient(stream, batch, seen.dense[0], work)

    def _update_dense(self, stream: Stream, batch: PlannedBatch, steps: Sequence[LayerStep]) -> None:
        update = self.device.launchers.optimizer.update_dense
        for storage, parts, step in zip(self._dense, self.work.gradients.dense, steps, strict=True):
            for variants in self._trained_variants:
                update(stream, batch, storage.layer, variants, storage.parameters, parts, step)

    def _schedule_tables(
        self, batch: PlannedBatch, following: PlannedBatch | None, rate: float
    ) -> tuple[FtStep, FtStep | None]:
        step = FtStep(self._ft.next_step(rate), self._turn)
        if step.turn == MAX_TURNS - 1:
            following = None  # the table of missed steps is full, so every row catches up
        self._turn = step.turn + 1 if following else 0
        self.device.launchers.plans.schedule_rows(self._aux, batch, following, self.work.schedule, step)
        ti_step = FtStep(self._ti.next_step(rate), step.turn) if self._ti else None
        if ti_step:
            self.device.launchers.threats.schedule_threat_rows(self._aux, batch, following, self.work, ti_step)
        return step, ti_step

    def finish(self) -> StepTotals:
        """Takes the last step, in which every FT row catches up. Waits for the steps, and sums them up."""
        with self._timed(uploaded=None):
            self._take_waiting_step(following=None)
            if self._ft.has_folded_copy and self._optimizer.trains_ft:
                self._join()  # a validation may still read the quantized copy
                self.device.launchers.optimizer.quantize_ft(self._main, self.architecture.topology, self._ft.parameters)
        losses = download(self._main, self.work.losses)
        self._main.zero(self.work.losses)
        return StepTotals(float(losses.sum(dtype=np.float64)), *self._timer.take_totals())
