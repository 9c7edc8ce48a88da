"""Cuts a network into narrower ones by its pairs, and joins them again.

A shard has its pairs' FT columns and L1 inputs. L1's biases, L2 and L3 are the same in every shard.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudatrainer.errors import TrainerError
from cudatrainer.model import LayerState, Model, shape_of
from cudatrainer.weights_storage import Snapshot
from kernels.common import FT, L1, SPECS, TILE, Layers, LayerSpec


def check_split(width: int, count: int) -> None:
    if width // TILE % count:
        possible = ", ".join(str(n) for n in range(1, width // TILE + 1) if width // TILE % n == 0)
        raise TrainerError(f"an accumulator of width {width} cannot be split over {count} ranks, only over {possible}")


def _cut(spec: LayerSpec, layer: LayerState, own: NDArray[np.intp]) -> LayerState:
    if spec not in (FT, L1):
        return layer
    weights, firsts, seconds = (a.take(own, 2) if spec == FT else a.take([*own, -1], 1) for a in layer.arrays)
    return LayerState(weights, firsts, seconds, layer.steps)


def split(model: Model, count: int) -> Iterator[Model]:
    if count == 1:
        yield model
        return
    # Pair k is FT's columns k and k + width/2, and the L1 inputs of the same numbers.
    for own in np.arange(shape_of(model).width).reshape(2, count, -1).swapaxes(0, 1).reshape(count, -1):
        yield Layers(*(_cut(spec, layer, own) for spec, layer in zip(SPECS, model, strict=True)))


class JoinedSnapshot:
    """One layer, from every rank's snapshot of it."""

    def __init__(self, spec: LayerSpec, shards: Sequence[Snapshot]) -> None:
        self._spec, self._shards = spec, shards

    def _join(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        if self._spec not in (FT, L1):
            return arrays[0]
        axis = 2 if self._spec == FT else 1
        halves = [np.split(array if self._spec == FT else array[:, :-1], 2, axis) for array in arrays]
        pieces = [half[k] for k in range(2) for half in halves]
        return np.concatenate(pieces if self._spec == FT else [*pieces, arrays[0][:, -1:]], axis)

    def packed(self) -> NDArray[Any]:
        return self._join([shard.packed() for shard in self._shards])

    def weights(self) -> NDArray[np.float32]:
        return self._join([shard.weights() for shard in self._shards])

    def take_state(self) -> LayerState:
        states = [shard.take_state() for shard in self._shards]
        weights, firsts, seconds = (self._join([state.arrays[k] for state in states]) for k in range(3))
        return LayerState(weights, firsts, seconds, states[0].steps)


def join(shards: Sequence[Layers[Snapshot]]) -> Layers[Snapshot]:
    if len(shards) == 1:
        return shards[0]
    return Layers(*(JoinedSnapshot(spec, layers) for spec, *layers in zip(SPECS, *shards, strict=True)))
