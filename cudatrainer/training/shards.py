"""Cuts a network into narrower ones by its accumulator's neurons, and joins them again.

A shard has its neurons' FT columns and L1 inputs. The other tensors are the same in every shard.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import FloatTensors, Model, PackedNet
from cudatrainer.nets.reshaping import join_neurons, take_neurons
from cudatrainer.weights_storage import HostCopy
from kernels.limits import WIDTH_MULTIPLE


def check_split(width: int, count: int) -> None:
    if width // WIDTH_MULTIPLE % count:
        possible = ", ".join(str(n) for n in range(1, width // WIDTH_MULTIPLE + 1) if width // WIDTH_MULTIPLE % n == 0)
        raise TrainerError(f"an accumulator of width {width} cannot be split over {count} ranks, only over {possible}")


def split(model: Model, count: int) -> Iterator[Model]:
    if count == 1:
        yield model
        return
    for own in np.split(np.arange(model.architecture.topology.neurons), count):
        yield take_neurons(model, own)


class JoinedCopy:
    """The whole network, from every rank's copy of its shard."""

    def __init__(self, shards: Sequence[HostCopy]) -> None:
        self._shards, self._shard_topology = shards, shards[0].architecture.topology
        self.architecture = shards[0].architecture.with_width(len(shards) * self._shard_topology.width)

    def _joined(self, shards: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        tensors = (tensor for tensor in self._shard_topology.tensors if tensor.name in shards[0])
        neurons = self._shard_topology.neurons
        return {t.name: join_neurons(t, [shard[t.name] for shard in shards], neurons) for t in tensors}

    def packed(self) -> PackedNet:
        return PackedNet(self.architecture, self._joined([shard.packed().tensors for shard in self._shards]))

    def weights(self) -> FloatTensors:
        return self._joined([shard.weights() for shard in self._shards])

    def take_model(self) -> Model:
        models = [shard.take_model() for shard in self._shards]
        weights, firsts, seconds = map(self._joined, zip(*(model.floats for model in models), strict=True))
        extras = {name: self._joined([model.extras[name] for model in models]) for name in models[0].extras}
        return Model(self.architecture, weights, firsts, seconds, models[0].steps, extras, models[0].averaged)


def join(shards: Sequence[HostCopy]) -> HostCopy:
    return shards[0] if len(shards) == 1 else JoinedCopy(shards)
