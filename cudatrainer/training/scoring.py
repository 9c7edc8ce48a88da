"""Scoring fixed positions on the device, with the engine's integer arithmetic."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import Records
from cudatrainer.dataset.batches import arrange
from cudatrainer.dataset.features import Examples, make_examples
from cudatrainer.device.base import Device, Stream, download, upload
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.evals import eval_of
from cudatrainer.nets.model import PackedNet
from cudatrainer.network import CompleteSums, Network, already_complete, threat_index_on
from cudatrainer.weights_storage import layer_layouts
from kernels.buffers import Batch, Buffer, LayerBuffers, ThreatLists

BATCH_SIZE = 32768


class ResidentPositions:
    """Examples that stay on the device. No batch straddles one of the `cuts`."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        architecture: Architecture,
        examples: Examples,
        cuts: Sequence[int] = (),
        complete_sums: CompleteSums = already_complete,
    ) -> None:
        self._forward, self._complete_sums = device.launchers.forward, complete_sums
        topology = architecture.topology
        self.count = len(examples.targets)
        self.order = np.empty(self.count, np.int64)  # the place of each example's output
        self._batches: list[Batch] = []
        self._starts = sorted({0, *cuts, *range(max(cuts, default=0), self.count, BATCH_SIZE), self.count})
        for first, end in zip(self._starts, self._starts[1:], strict=False):
            host = Batch(topology, end - first, np.zeros)
            self.order[first:end] = first + arrange(examples.part(slice(first, end)), architecture, host)
            batch = Batch(topology, end - first, device.allocate)
            batch.counts = host.counts
            upload(stream, batch.memory, host.memory)
            self._batches.append(batch)
        largest = max(batch.capacity for batch in self._batches)
        self._threats, self._threat_index = device.launchers.threats, None
        if topology.has_threats:  # they are listed anew each time, since the room for one batch's is large
            self._threat_index, lists = threat_index_on(device, stream), ThreatLists.allocated(largest, device.allocate)
            for batch in self._batches:
                batch.threats = lists
        accumulator_type = np.uint8 if topology.has_byte_l1 else np.uint16  # the widest that any pass keeps
        self._accumulators = device.allocate(2 * largest * topology.width, accumulator_type)
        self._l1_outputs = topology.dense[0].outputs
        self._sums = device.allocate(largest * self._l1_outputs, np.int32)
        self.raw = device.allocate(self.count, np.int32)

    @classmethod
    def beside(cls, network: Network, examples: Examples, cuts: Sequence[int] = ()) -> Self:
        return cls(network.device, network.fork(), network.architecture, examples, cuts, network.complete_sums)

    def _spans(self, stream: Stream, count: int) -> Iterator[tuple[Batch, slice, Buffer]]:
        """The batches of the first `count` examples, each ready for its launches."""
        for batch, first, end in zip(self._batches, self._starts, self._starts[1:], strict=False):
            if end > count:
                return
            if self._threat_index is not None:
                self._threats.list_threats(stream, batch, self._threat_index)
            yield batch, slice(first, end), self._sums[: batch.capacity * self._l1_outputs]

    def score_packed(self, stream: Stream, quantized: LayerBuffers) -> None:
        for batch, span, sums in self._spans(stream, self.count):
            self._forward.accumulate_as_engine(stream, batch, quantized, self._accumulators)
            self._forward.sum_l1_as_engine(stream, batch, self._accumulators, quantized.dense[0], sums)
            self._complete_sums(stream, sums)
            self._forward.score_as_engine(stream, batch, sums, quantized, self.raw[span])

    def score_float(self, stream: Stream, weights: LayerBuffers, logits: Buffer) -> None:
        """Scores as many examples as `logits` has room for; that must be a cut."""
        for batch, span, room in self._spans(stream, logits.size):
            sums = room.view(np.float32)
            self._forward.sum_l1_float(stream, batch, weights, self._accumulators, sums)
            self._complete_sums(stream, sums)
            self._forward.score_float(stream, batch, sums, weights, logits[span])

    def evaluate(self, stream: Stream, quantized: LayerBuffers) -> NDArray[np.int32]:
        """The raw outputs, in the examples' order. Waits for them."""
        self.score_packed(stream, quantized)
        return download(stream, self.raw)[self.order]


class Evaluator:
    """A packed net on a device, without any training state."""

    def __init__(self, device: Device, net: PackedNet) -> None:
        net.architecture.require_kernels()
        self._device, self.architecture, self._stream = device, net.architecture, device.stream()
        buffers = []
        for layout in layer_layouts(net.architecture.topology, device.launchers.ft_order):
            buffers.append(device.allocate(layout.quantized_size, layout.quantized_type))
            upload(self._stream, buffers[-1], layout.stack_quantized(net))
        self._quantized = LayerBuffers.of(net.architecture.topology, buffers)

    def raw_outputs(self, examples: Examples) -> NDArray[np.int32]:
        if not len(examples.targets):
            return np.empty(0, np.int32)
        positions = ResidentPositions(self._device, self._stream, self.architecture, examples)
        return positions.evaluate(self._stream, self._quantized)

    def evals(self, records: Records) -> list[int]:
        """For the side to move."""
        return eval_of(self.raw_outputs(make_examples(records, self.architecture)), self.architecture).tolist()
