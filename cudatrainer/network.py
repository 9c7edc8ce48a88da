"""The network on a device: its layers, three streams, and the order of a training step.

main   the accumulators, L1, PSQT, the head, the gradients, each table's update, the small layers' updates
aux    validation; then the next batch's lists and plans, and this step's row schedules
copy   uploads, two batches ahead

A step updates only those rows of a table that its own batch or the next one uses, so it is enqueued once the next batch
has been given. On one device, nothing here waits for it until `finish`.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from cudatrainer.device.base import Device, Event, Pinned, PinnedBatch, Stream, constant, download
from cudatrainer.device.timing import StepTimer
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import AVERAGE, FloatTensors, Model, pack
from cudatrainer.nets.own_inputs.input_set import own_sets, require_no_faults
from cudatrainer.optimizers import OptimizerSettings, as_trained
from cudatrainer.weights_storage import DownloadedCopy, Extent, HostCopy, PackedWeights, WeightsStorage
from kernels.buffers import MAX_STEPS_SINCE_SYNC, Buffer, FtStep, PassWeights, PlannedBatch, Workspace
from kernels.dense_update import DenseUpdate
from kernels.formulas import LayerStep
from kernels.launchers import Pass, nothing
from kernels.limits import MAX_BUCKETS
from kernels.spec import Topology

# Where a network holds only a slice of the neurons, this adds the other slices' shares to L1's sums.
CompleteSums = Callable[[Stream, Buffer], None]


def already_complete(stream: Stream, sums: Buffer) -> None:
    pass


def check_lists(stream: Stream, topology: Topology, way: Pass) -> None:
    """Raises any fault that a user's function has had on that pass."""
    if own_sets(topology):
        require_no_faults(topology, download(stream, way.listings[0]))


def _trained_ranges(output_buckets: int, frozen: Collection[int]) -> list[range]:
    """The stretches of output buckets between the frozen ones. Each is a launch, so no frozen one is touched."""
    bounds = itertools.pairwise([-1, *sorted(frozen), output_buckets])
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
        is_rounded: bool | None = None,
    ) -> None:
        architecture.require_kernels()
        self._saved_as, architecture = architecture, architecture.with_rounding(is_rounded)
        topology, launchers = architecture.topology, device.launchers
        self.device, self.architecture, self.complete_sums = device, architecture, complete_sums
        self._optimizer, self._packed = optimizer, PackedWeights(device, topology)
        parts = zip(self._packed.layouts, self._packed.copies, strict=True)
        self._layers = [WeightsStorage(device, layout, copies, optimizer, batch_size) for layout, copies in parts]
        tables = [storage for storage in self._layers if storage.layout.is_table]
        self._small = dict(zip(topology.small_layers, self._layers[len(tables) :], strict=True))
        kinds = zip(tables, launchers.tables_of(topology), strict=True)
        self._trained_tables = [(storage, kind) for storage, kind in kinds if storage.trains]
        self._trained_small = {layer.name: storage for layer, storage in self._small.items() if storage.trains}
        trains_psqt = any(layer.name in self._trained_small for layer in topology.psqt_layers)
        self._sum_psqt_gradient = launchers.sum_psqt_gradient if trains_psqt else nothing

        self.quantized, unrounded = self._packed.for_the_pass, self._packed.dense.unrounded
        own = tuple(table.parameters.weights for table in tables)
        self.weights = self.quantized._replace(tables=own, floats=unrounded, is_folded=False)
        forward_weights = self.quantized._replace(
            tables=tuple(table.parameters.forward_weights for table in tables), floats=unrounded
        )
        self._forward_weights = self.quantized if topology.is_rounded else forward_weights

        sizes = launchers.scratch_sizes(topology, batch_size).for_training(
            tables[0].trains, any(each.trains for each in tables[1:])
        )
        self.work = Workspace(topology, batch_size, sizes, device.allocate, optimizer.input_cost)
        self._l1_weights = self._forward_weights.of_l1(self.work.l1.form)
        self._main, self._aux, self._copy = device.stream(), device.stream(), device.stream()
        self._pass = Pass(
            launchers, topology, self.work.l1, functools.partial(constant, device, self._main), trains=True
        )
        self._forked, self._joined = device.event(), device.event()
        self._allocate_batches(batch_size)
        self._waiting: WaitingStep | None = None
        self._steps_since_sync = 0
        self.averaged = 0  # iterations
        self._packed_average = PackedWeights(device, topology) if optimizer.averages else None
        self._timer = StepTimer(device)
        self._dense_updates = list(self._plan_dense_updates())
        self._main.zero(self.work.losses)
        self._main.zero(self.work.psqt_sums)

    def _plan_dense_updates(self) -> Iterator[tuple[str, DenseUpdate]]:
        """A factorizer moves before its layer, whose copies include it. With frozen output buckets it must rest."""
        topology, frozen = self.architecture.topology, self._optimizer.frozen_variants
        parameters = {layer.name: storage.parameters for layer, storage in self._small.items()}
        counting = constant(self.device, self._main, np.arange(MAX_BUCKETS + 1, dtype=np.uint32))
        buffers = parameters, self._packed.dense, self.work, counting
        for layer in (layer for layer in reversed(self._small) if layer.name in self._trained_small):
            for buckets in [] if layer.shared_by and frozen else _trained_ranges(layer.shape[0], frozen):
                yield layer.name, DenseUpdate(topology, layer, buckets, *buffers)

    def _allocate_batches(self, batch_size: int) -> None:
        """One batch trains while the next is planned and a third arrives."""
        topology = self.architecture.topology
        self._batches = deque(PlannedBatch(topology, batch_size, self.device.allocate) for _ in range(3))

    def load(self, model: Model) -> None:
        """A step never brings a weight back within its clip, so a clip that the recipe lowers is applied here."""
        model = as_trained(model, self._optimizer)
        self._packed.load(self._main, pack(model))
        for storage in self._layers:
            storage.load(self._main, model)
        self.averaged = model.averaged if self._optimizer.averages else 0

    def add_to_average(self) -> None:
        """The weights must be whole."""
        self.averaged += 1
        for storage in self._layers:
            mean, weights = storage.extras[AVERAGE], storage.parameters.weights
            if self.averaged == 1:
                self._main.copy(mean, weights)
            else:
                self.device.launchers.add_to_mean(self._main, mean, weights, 1 / self.averaged)

    def quantized_average(self) -> PassWeights:
        """It is packed on the host, since it is needed only for a table's occasional row."""
        weights: FloatTensors = {}
        for storage in self._layers:
            weights |= storage.layout.unstack_floats(download(self._main, storage.extras[AVERAGE]))
        assert self._packed_average
        self._packed_average.load(self._main, pack(Model(self.architecture, weights, {}, {}, {})))
        return self._packed_average.for_the_pass

    def common_weights(self) -> FloatTensors:
        """Those that do not depend on the accumulator's neurons, and so are the same on every rank."""
        weights: FloatTensors = {}
        for layer, storage in self._small.items():
            arrays = storage.layout.unstack_floats(download(self.fork(), storage.parameters.weights))
            weights |= {each.name: arrays[each.name] for each in layer.tensors if each.neuron_axis is None}
        return weights

    def copy_to_host(self, extent: Extent = Extent.WHOLE_MODEL) -> HostCopy:
        return DownloadedCopy(self._main, self._saved_as, self._layers, extent, self.averaged)

    def read_model(self) -> Model:
        return self.copy_to_host().take_model()

    def back_up(self) -> None:
        """Copies all that training changes, within the device. The weights must be whole."""
        for storage in (each for each in self._layers if each.trains):
            storage.back_up(self._main)

    def drop_backup(self) -> None:
        for storage in self._layers:
            storage.drop_backup()

    def roll_back(self) -> None:
        """Returns to the backup, from any point of a step. The weights can then be read, but not trained on."""
        self._join()
        for storage in (each for each in self._layers if each.trains):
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
        self._pass.list_features(self._aux, batch)
        if self._pass.listings and self._waiting is None:  # otherwise the waiting step's join covers these lists too
            self._join()
        for _, table in self._trained_tables:
            table.prepare(self._aux, batch)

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
        steps_since_sync = self._steps_since_sync
        if steps_since_sync == MAX_STEPS_SINCE_SYNC - 1:
            following = None  # the table of missed steps is full, so every row catches up
        self._steps_since_sync = steps_since_sync + 1 if following else 0
        steps = [
            FtStep(storage.next_steps(rate), steps_since_sync, storage.frozen) for storage, _ in self._trained_tables
        ]
        for (_, table), step in zip(self._trained_tables, steps, strict=True):
            table.schedule(self._aux, batch, following, self.work, step)
        self._forward_and_back_to_l1(self._main, batch)
        self._join()
        of_small_layers = {name: storage.next_steps(rate)[0] for name, storage in self._trained_small.items()}
        self._update(self._main, batch, steps, of_small_layers)

    def _forward_and_back_to_l1(self, stream: Stream, batch: PlannedBatch) -> None:
        work, program, loss = self.work, self._pass.program, self._optimizer.loss
        self._pass.sum_l1(stream, batch, self._forward_weights, work.accumulators, work.l1_sums)
        self._pass.sum_psqt(stream, batch, self._forward_weights, work.psqt)
        self.complete_sums(stream, work.l1_sums)
        self.device.launchers.backpropagate_head(stream, batch, program, self._forward_weights, work, loss)
        self._pass.l1.sum_gradient(stream, batch, self._l1_weights, work)
        self._sum_psqt_gradient(stream, batch, work)

    def _update(
        self, stream: Stream, batch: PlannedBatch, of_tables: list[FtStep], of_dense: Mapping[str, LayerStep]
    ) -> None:
        """The tables come first, since their gradients need L1's weights as the forward pass saw them."""
        for (storage, table), step in zip(self._trained_tables, of_tables, strict=True):
            table.sum_gradient(stream, batch, self._l1_weights, self.work)
            table.update(stream, batch, storage.parameters, self._l1_weights, self.work, step)
        for name, update in self._dense_updates:
            self.device.launchers.update_dense(stream, batch, update, of_dense[name])

    def has_diverged(self) -> bool:
        """After `finish`. A moment keeps any NaN for good, and what reaches a table has passed the dense layers."""
        dense = (self._small[layer].parameters for layer in self.architecture.topology.dense_layers)
        return not all(np.isfinite(download(self._main, each.second_moments).max()) for each in dense)

    def check_lists(self) -> None:
        """After `finish`."""
        check_lists(self._main, self.architecture.topology, self._pass)

    def finish(self) -> StepTotals:
        """Takes the last step, in which every row catches up. Waits for the steps, and sums them up."""
        with self._timed(uploaded=None):
            self._take_waiting_step(following=None)
            if self.work.feeds_ft and not self.architecture.is_rounded:
                self._join()  # a validation may still read the quantized copy
                self.device.launchers.quantize_ft(self._main, self.architecture.topology, self._layers[0].parameters)
        losses = download(self._main, self.work.losses)
        self._main.zero(self.work.losses)
        return StepTotals(float(losses.sum(dtype=np.float64)), *self._timer.take_totals())
