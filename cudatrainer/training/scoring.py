"""Scoring fixed positions on the device, with the engine's integer arithmetic."""

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import Records
from cudatrainer.dataset.batches import arrange
from cudatrainer.dataset.features import Examples, make_examples
from cudatrainer.device.base import Device, Stream, constant, download, upload
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.evals import eval_of
from cudatrainer.nets.listed_rows import check_own_functions
from cudatrainer.nets.model import PackedNet
from cudatrainer.network import CompleteSums, Network, already_complete, check_lists
from cudatrainer.weights_storage import PackedWeights
from kernels.buffers import Batch, Buffer, Lists, PassWeights
from kernels.launchers import Pass
from kernels.units import in_the_engine, on_floats

BATCH_SIZE = 32768


class ResidentPositions:
    """Examples that stay on the device. No batch straddles one of the `cuts`, up to which floats can score them."""

    def __init__(
        self,
        device: Device,
        stream: Stream,
        architecture: Architecture,
        examples: Examples,
        cuts: Sequence[int] = (),
        complete_sums: CompleteSums = already_complete,
    ) -> None:
        self._score, self._complete_sums = device.launchers.score, complete_sums
        self._topology = topology = architecture.topology
        check_own_functions(examples.features, topology)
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
        if topology.has_lists:  # they are listed anew each time, since the room for one batch's is large
            lists = Lists.allocated(topology, largest, device.allocate)
            for batch in self._batches:
                batch.lists = lists
        engine, uploaded = in_the_engine(topology), functools.partial(constant, device, stream)
        self._engine, self._floats = (
            Pass(device.launchers, topology, l1, uploaded, False) for l1 in (engine, on_floats(topology))
        )
        column_bytes = max(largest * engine.form.accumulator_type.itemsize, 2 * max(cuts, default=0))
        self._accumulators = device.allocate(2 * topology.padded_width * column_bytes, np.uint8)
        self._l1_outputs = engine.form.outputs
        self._sums = device.allocate(largest * self._l1_outputs, np.int32)
        self.raw = device.allocate(self.count, np.int32)

    @classmethod
    def beside(cls, network: Network, examples: Examples, cuts: Sequence[int] = ()) -> Self:
        return cls(network.device, network.fork(), network.architecture, examples, cuts, network.complete_sums)

    def _score_into(self, out: Buffer, stream: Stream, way: Pass, weights: PassWeights) -> None:
        for batch, first, end in zip(self._batches, self._starts, self._starts[1:], strict=False):
            if end <= out.size:
                sums = self._sums[: batch.capacity * self._l1_outputs].view(out.dtype)
                way.list_features(stream, batch)
                way.sum_l1(stream, batch, weights, self._accumulators, sums)
                way.sum_psqt(stream, batch, weights, out[first:end])
                self._complete_sums(stream, sums)
                self._score(stream, batch, way.program, weights, sums, out[first:end])

    def score_packed(self, stream: Stream, quantized: PassWeights) -> None:
        self._score_into(self.raw, stream, self._engine, quantized)

    def score_float(self, stream: Stream, weights: PassWeights, logits: Buffer) -> None:
        """Scores as many examples as `logits` has room for; that must be a cut."""
        self._score_into(logits, stream, self._floats, weights)

    def check_lists(self, stream: Stream) -> None:
        check_lists(stream, self._topology, self._engine)

    def evaluate(self, stream: Stream, quantized: PassWeights) -> NDArray[np.int32]:
        """The raw outputs, in the examples' order. Waits for them."""
        self.score_packed(stream, quantized)
        self.check_lists(stream)
        return download(stream, self.raw)[self.order]


class Evaluator:
    """A packed net on a device, without any training state."""

    def __init__(self, device: Device, net: PackedNet) -> None:
        net.architecture.require_kernels()
        self._device, self.architecture, self._stream = device, net.architecture, device.stream()
        self._packed = PackedWeights(device, net.architecture.topology)
        self._packed.load(self._stream, net)

    def raw_outputs(self, examples: Examples) -> NDArray[np.int32]:
        if not len(examples.targets):
            return np.empty(0, np.int32)
        positions = ResidentPositions(self._device, self._stream, self.architecture, examples)
        return positions.evaluate(self._stream, self._packed.for_the_pass)

    def evals(self, records: Records) -> list[int]:
        """For the side to move."""
        return eval_of(self.raw_outputs(make_examples(records, self.architecture)), self.architecture).tolist()
