"""Scoring fixed positions on the device, with the engine's integer arithmetic."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.batches import arrange
from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, Stream
from cudatrainer.model import PackedNet, score_of, shape_of_packed
from cudatrainer.network import CompleteSums, Network, already_complete
from cudatrainer.weights_storage import LayerLayout, download, upload
from kernels.common import L1_OUTPUTS, SPECS, Batch, Buffer, Layers, Shape

BATCH_SIZE = 32768
FLOAT_SUBSET = 4096


class ResidentPositions:
    """Examples that stay on the device. No batch straddles one of the `cuts`."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        shape: Shape,
        examples: Examples,
        cuts: Sequence[int] = (),
        complete_sums: CompleteSums = already_complete,
    ) -> None:
        self._forward, self._complete_sums = device.launchers.forward, complete_sums
        self.count = len(examples.targets)
        self.order = np.empty(self.count, np.int64)  # the place of each example's output
        self._batches: list[Batch] = []
        self._starts = sorted({0, *cuts, *range(max(cuts, default=0), self.count, BATCH_SIZE), self.count})
        for first, end in zip(self._starts, self._starts[1:], strict=False):
            host = Batch(shape, end - first, np.zeros)
            self.order[first:end] = first + arrange(examples.part(slice(first, end)), host)
            batch = Batch(shape, end - first, device.allocate)
            batch.counts = host.counts
            upload(stream, batch.memory, host.memory)
            self._batches.append(batch)
        largest = max(batch.capacity for batch in self._batches)
        self._accumulators = device.allocate(2 * largest * shape.width, np.uint8)
        self._sums = device.allocate(largest * L1_OUTPUTS, np.int32)
        self.raw = device.allocate(self.count, np.int32)

    @classmethod
    def beside(cls, network: Network, examples: Examples, cuts: Sequence[int] = ()) -> Self:
        return cls(network.device, network.fork(), network.shape, examples, cuts, network.complete_sums)

    def _spans(self) -> Iterator[tuple[Batch, slice, Buffer]]:
        for batch, first, end in zip(self._batches, self._starts, self._starts[1:], strict=False):
            yield batch, slice(first, end), self._sums[: batch.capacity * L1_OUTPUTS]

    def score_packed(self, stream: Stream, mirrors: Layers[Buffer]) -> None:
        for batch, span, sums in self._spans():
            self._forward.accumulate(stream, batch, mirrors.ft, self._accumulators)
            self._forward.sum_l1(stream, batch, self._accumulators, mirrors.l1, sums)
            self._complete_sums(stream, sums)
            self._forward.score(stream, batch, sums, mirrors, self.raw[span])

    def score_float(self, stream: Stream, weights: Layers[Buffer], logits: Buffer) -> None:
        """Scores as many examples as `logits` has room for; that must be a cut."""
        for batch, span, room in self._spans():
            if span.stop <= logits.size:
                sums = room.view(np.float32)
                self._forward.sum_l1_float(stream, batch, weights, sums)
                self._complete_sums(stream, sums)
                self._forward.score(stream, batch, sums, weights, logits[span])

    def evaluate(self, stream: Stream, mirrors: Layers[Buffer]) -> NDArray[np.int32]:
        """The raw outputs, in the examples' order. Waits for them."""
        self.score_packed(stream, mirrors)
        return download(stream, self.raw)[self.order]


class Errors(NamedTuple):
    packed: float
    float_subset: float
    packed_subset: float
    milliseconds: float


def _rmse(scores: NDArray[np.float64], targets: NDArray[np.float32]) -> float:
    return float(np.sqrt(np.mean(np.square(scores - targets))))


class Validation:
    """Scores a network in place: its mirror is the packed net, so no weights leave the device."""

    def __init__(self, network: Network, examples: Examples) -> None:
        device, subset = network.device, min(FLOAT_SUBSET, len(examples.targets))
        self._network = network
        self._positions = ResidentPositions.beside(network, examples, [subset])
        self._targets = np.empty_like(examples.targets)
        self._targets[self._positions.order] = examples.targets
        self._logits = device.allocate(subset, np.float32)
        self._host_logits = device.allocate_pinned(subset, np.float32)
        self._host_raw = device.allocate_pinned(self._positions.count, np.int32)
        self._began, self._ended = device.event(timed=True), device.event(timed=True)

    def begin(self) -> None:
        """Starts on the weights as they are now. Training may go on at once."""
        stream = self._network.fork()
        stream.record(self._began)
        self._positions.score_packed(stream, self._network.mirrors)
        self._positions.score_float(stream, self._network.weights, self._logits)
        stream.download(self._host_raw, self._positions.raw)
        stream.download(self._host_logits, self._logits)
        stream.record(self._ended)

    def result(self) -> Errors:
        self._ended.synchronize()
        scores, subset = score_of(self._host_raw), slice(self._logits.size)
        float_scores = 0.5 + 0.5 * np.tanh(self._host_logits.astype(np.float64) / 2)
        return Errors(
            _rmse(scores, self._targets),
            _rmse(float_scores, self._targets[subset]),
            _rmse(scores[subset], self._targets[subset]),
            self._ended.milliseconds_since(self._began),
        )


class Evaluator:
    """A packed net on a device, without any training state."""

    def __init__(self, device: Device, net: PackedNet) -> None:
        self._device, self._shape, self._stream = device, shape_of_packed(net), device.stream()
        buffers = []
        for spec, packed in zip(SPECS, net, strict=True):
            mirror = LayerLayout(device, self._shape, spec).mirror(packed)
            buffers.append(device.allocate(mirror.size, mirror.dtype))
            upload(self._stream, buffers[-1], mirror)
        self._mirrors = Layers(*buffers)

    def raw_outputs(self, examples: Examples) -> NDArray[np.int32]:
        if not len(examples.targets):
            return np.empty(0, np.int32)
        positions = ResidentPositions(self._device, self._stream, self._shape, examples)
        return positions.evaluate(self._stream, self._mirrors)
