"""The errors of the network in training, on a fixed set of positions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import download
from cudatrainer.nets.evals import score_of
from cudatrainer.network import Network
from cudatrainer.training.iteration import ValidationErrors
from cudatrainer.training.scoring import ResidentPositions
from kernels.buffers import PassWeights
from kernels.spec import MAX_PIECES

FLOAT_SUBSET = 4096


class Errors(NamedTuple):
    """The validation RMSE of the packed nets that a run would write now."""

    latest: float
    average: float | None


def _rmse(scores: NDArray[np.float64], targets: NDArray[np.float32], counts: NDArray[np.int64] | None = None) -> float:
    return float(np.sqrt(np.average(np.square(scores - targets), weights=counts)))


def without_repeats(examples: Examples) -> tuple[Examples, NDArray[np.int64]]:
    """With how often each occurs. A draw repeats a small set many times over. The float subset stays as it is."""
    rest = examples.part(slice(FLOAT_SUBSET, None))
    words = rest.features.reshape(len(rest.targets), 2 * MAX_PIECES).view(np.uint32)
    factors = np.random.default_rng(0).integers(0, 2**64, 2 + MAX_PIECES, np.uint64)
    hashes = np.einsum("pw,w->p", words, factors[2:], dtype=np.uint64)
    hashes += rest.targets.view(np.uint32) * factors[0] + rest.output_buckets * factors[1]
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    subset = np.arange(len(examples.targets) - len(rest.targets))
    return examples.part(np.concatenate([subset, FLOAT_SUBSET + firsts])), np.concatenate(
        [np.ones_like(subset), counts]
    )


class Validation:
    """Scores a network in place: its quantized copy is the packed net, so no weights leave the device."""

    def __init__(self, network: Network, examples: Examples, counts: NDArray[np.int64] | None = None) -> None:
        device, subset = network.device, min(FLOAT_SUBSET, len(examples.targets))
        self._network = network
        self._positions = ResidentPositions.beside(network, examples, [subset])
        self._targets = np.empty_like(examples.targets)
        self._targets[self._positions.order] = examples.targets
        self._counts, self.size = np.ones(len(examples.targets), np.int64), len(examples.targets)
        self._counts[self._positions.order] = 1 if counts is None else counts
        self._logits = device.allocate(subset, np.float32)
        self._host_logits = device.allocate_pinned(subset, np.float32)
        self._host_raw = device.allocate_pinned(self._positions.count, np.int32)
        self._began, self._ended = device.event(timed=True), device.event(timed=True)

    def begin(self) -> None:
        """Starts on the weights as they are now. Training may go on at once."""
        stream = self._network.fork()
        stream.record(self._began)
        self._positions.score_packed(stream, self._network.quantized)
        self._positions.score_float(stream, self._network.weights, self._logits)
        stream.download(self._host_raw, self._positions.raw)
        stream.download(self._host_logits, self._logits)
        stream.record(self._ended)

    def result(self) -> ValidationErrors:
        self._ended.synchronize()
        scores, subset = score_of(self._host_raw, self._network.architecture), slice(self._logits.size)
        float_scores = 0.5 + 0.5 * np.tanh(self._host_logits.astype(np.float64) / 2)
        return ValidationErrors(
            _rmse(scores, self._targets, self._counts),
            _rmse(float_scores, self._targets[subset]),
            _rmse(scores[subset], self._targets[subset]),
            self._ended.milliseconds_since(self._began),
        )

    def check_lists(self) -> None:
        self._positions.check_lists(self._network.fork())

    def error_of(self, quantized: PassWeights) -> float:
        """Scores a packed net between iterations, and waits for the result."""
        stream = self._network.fork()
        self._positions.score_packed(stream, quantized)
        scores = score_of(download(stream, self._positions.raw), self._network.architecture)
        self.check_lists()
        return _rmse(scores, self._targets, self._counts)
