"""Scores any number of positions with a packed net, in buffers of a fixed size."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.batches import arrange
from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, PinnedBatch, constant
from cudatrainer.nets.model import PackedNet
from cudatrainer.network import check_lists
from cudatrainer.weights_storage import PackedWeights
from kernels.buffers import Batch, Lists
from kernels.launchers import Pass
from kernels.units import in_the_engine

IN_FLIGHT = 2  # batches: the host prepares one while the device scores another


class StreamingScorer:
    def __init__(self, device: Device, net: PackedNet, capacity: int) -> None:
        net.architecture.require_kernels()
        self._device, self._architecture, self._stream = device, net.architecture, device.stream()
        topology, l1 = net.architecture.topology, in_the_engine(net.architecture.topology)
        self._packed = PackedWeights(device, topology)
        self._packed.load(self._stream, net)
        self._pass = Pass(device.launchers, topology, l1, functools.partial(constant, device, self._stream), False)
        self._batch = Batch(topology, capacity, device.allocate)
        self._batch.lists = Lists.allocated(topology, capacity, device.allocate) if topology.has_lists else None
        self._accumulators = device.allocate(2 * capacity * topology.padded_width, l1.form.accumulator_type)
        self._sums, self._raw = (
            device.allocate(capacity * l1.form.outputs, np.int32),
            device.allocate(capacity, np.int32),
        )
        self._turns = [
            (PinnedBatch(device, topology, capacity), device.allocate_pinned(capacity, np.int32), device.event())
            for _ in range(IN_FLIGHT)
        ]

    def submit(self, examples: Examples) -> Callable[[], NDArray[np.int32]]:
        """Gives the function that waits for the raw outputs. It must be called before IN_FLIGHT more are submitted."""
        if not (count := len(examples.targets)):
            return lambda: np.empty(0, np.int32)
        self._turns.append(self._turns.pop(0))
        (pinned, raw, scored), stream, batch, weights = (
            self._turns[0],
            self._stream,
            self._batch,
            self._packed.for_the_pass,
        )
        places = arrange(examples, self._architecture, pinned)
        batch.counts = pinned.counts
        stream.upload(batch.memory, pinned.memory)
        self._pass.list_features(stream, batch)
        self._pass.sum_l1(stream, batch, weights, self._accumulators, self._sums)
        self._pass.sum_psqt(stream, batch, weights, self._raw)
        self._device.launchers.score(stream, batch, self._pass.program, weights, self._sums, self._raw)
        stream.download(raw[:count], self._raw[:count])
        stream.record(scored)

        def outputs() -> NDArray[np.int32]:
            scored.synchronize()
            return raw[places]

        return outputs

    def check_lists(self) -> None:
        check_lists(self._stream, self._architecture.topology, self._pass)
