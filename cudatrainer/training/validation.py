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
from kernels.buffers import LayerBuffers

FLOAT_SUBSET = 4096


class Errors(NamedTuple):
    """The validation RMSE of the packed nets that a run would write now."""

    latest: float
    average: float | None


def _rmse(scores: NDArray[np.float64], targets: NDArray[np.float32]) -> float:
    return float(np.sqrt(np.mean(np.square(scores - targets))))


class Validation:
    """Scores a network in place: its quantized copy is the packed net, so no weights leave the device."""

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
            _rmse(scores, self._targets),
            _rmse(float_scores, self._targets[subset]),
            _rmse(scores[subset], self._targets[subset]),
            self._ended.milliseconds_since(self._began),
        )

    def error_of(self, quantized: LayerBuffers) -> float:
        """Of a packed net, between iterations. It waits for the result."""
        stream = self._network.fork()
        self._positions.score_packed(stream, quantized)
        return _rmse(score_of(download(stream, self._positions.raw), self._network.architecture), self._targets)
