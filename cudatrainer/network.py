"""The network on a device: its layers, three streams, and the order of a training step.

main   forward, head, L1 gradient, FT gradient, updates
aux    validation, then the FT gradient's clear and plan, beside the forward pass
copy   the next batch's upload, beside the previous step

Nothing here waits for the device until `finish`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cudatrainer.device.base import Device, Event, PinnedBatch, Stream
from cudatrainer.model import Model
from cudatrainer.weights_storage import LayerSnapshot, WeightsStorage, download
from kernels.common import SPECS, Batch, Layers, Shape, Workspace


@dataclass(frozen=True)
class Optimizer:
    betas: tuple[float, float] = (0.9, 0.999)
    ft_decay: float = 0.0025
    trains_ft: bool = True


class StepTimes(NamedTuple):
    due: Event  # main is ready for the batch
    started: Event  # the batch has arrived
    ended: Event


class Totals(NamedTuple):
    squared_error: float
    train_ms: float  # with any wait for uploads
    device_ms: float


class Network:
    def __init__(self, device: Device, shape: Shape, batch_size: int, optimizer: Optimizer) -> None:
        self.device, self.shape, self._optimizer = device, shape, optimizer
        self.layers = Layers(*(WeightsStorage(device, shape, spec) for spec in SPECS))
        self.mirrors = Layers(*(layer.parameters.mirror for layer in self.layers))
        self.weights = Layers(*(layer.parameters.weights for layer in self.layers))
        self.work = Workspace(shape, batch_size, optimizer.trains_ft, device.allocate)
        self._main, self._aux, self._copy = device.stream(), device.stream(), device.stream()
        self._forked, self._joined = device.event(), device.event()
        # Two device batches, each with the event after its last reader: one trains while the other arrives.
        self._batches = [(Batch(shape, batch_size, device.allocate), device.event()) for _ in range(2)]
        self._times: list[StepTimes] = []
        self._steps = 0
        self._main.zero(self.work.losses)

    def load(self, model: Model) -> None:
        for storage, state in zip(self.layers, model, strict=True):
            storage.load(self._main, state)

    def snapshot(self, masters: int = 3) -> Layers[LayerSnapshot]:
        return Layers(*(LayerSnapshot(self._main, storage, masters) for storage in self.layers))

    def read_model(self) -> Model:
        return Layers(*(layer.take_state() for layer in self.snapshot()))

    def fork(self) -> Stream:
        """The aux stream, caught up with main. What is put on it is done before the next update begins."""
        self._main.record(self._forked)
        self._aux.wait(self._forked)
        return self._aux

    def _join(self) -> None:
        self._aux.record(self._joined)
        self._main.wait(self._joined)

    def train(self, pinned: PinnedBatch, rate: float) -> None:
        """Enqueues one step."""
        if self._steps == len(self._times):
            self._times.append(StepTimes(*(self.device.event(timed=True) for _ in StepTimes._fields)))
        times = self._times[self._steps]
        self._steps += 1
        self._batches.reverse()
        batch, released = self._batches[0]

        batch.counts = pinned.counts
        self._copy.wait(released)
        self._copy.upload(batch.memory, pinned.memory)
        self._copy.record(pinned.uploaded)

        self._main.record(times.due)
        self._main.wait(pinned.uploaded)
        self._main.record(times.started)
        self._compute_gradients(batch)
        self._update(batch, rate)
        self._main.record(released)
        self._main.record(times.ended)

    def _compute_gradients(self, batch: Batch) -> None:
        forward, backward, *_ = self.device.launchers
        main, work, mirrors = self._main, self.work, self.mirrors
        if self._optimizer.trains_ft:
            backward.prepare_ft_gradient(self.fork(), batch, work)
        forward.accumulate(main, batch, mirrors.ft, work.accumulators)
        forward.sum_l1(main, batch, work.accumulators, mirrors.l1, work.l1_sums)
        backward.backpropagate_head(main, batch, mirrors, work)
        backward.sum_l1_gradient(main, batch, work)
        self._join()
        if self._optimizer.trains_ft:
            backward.sum_ft_gradient(main, batch, mirrors.l1, work)

    def _update(self, batch: Batch, rate: float) -> None:
        launchers, gradients, betas = self.device.launchers.optimizer, self.work.gradients, self._optimizer.betas
        for layer, parts in zip(self.layers[1:], gradients[1:], strict=True):
            step = layer.next_step(rate, betas, decay=0)
            launchers.update_dense(self._main, batch, layer.spec, layer.parameters, parts, step)
        if self._optimizer.trains_ft:
            step = self.layers.ft.next_step(rate, betas, self._optimizer.ft_decay)
            launchers.update_ft(self._main, batch, self.layers.ft.parameters, gradients.ft, step)

    def finish(self) -> Totals:
        """Waits for the steps since the last call, and sums them up."""
        losses = download(self._main, self.work.losses)
        self._main.zero(self.work.losses)
        times, self._steps = self._times[: self._steps], 0
        return Totals(
            float(losses.sum(dtype=np.float64)),
            sum(step.ended.milliseconds_since(step.due) for step in times),
            sum(step.ended.milliseconds_since(step.started) for step in times),
        )
