"""One layer on the device: its weights, Adam moments, step count and mirror."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cudatrainer.device.base import Device, Stream
from cudatrainer.model import LayerState, pack_layer
from kernels.common import FT, AdamStep, Buffer, LayerSpec, Parameters, Shape


class LayerLayout:
    """Translates one layer's arrays between the order of the files and that of a device."""

    def __init__(self, device: Device, shape: Shape, spec: LayerSpec) -> None:
        self._ft_layout = device.launchers.ft_layout if spec == FT else None
        self._size = shape.of(spec)
        self.master_size = math.prod(self._size)
        self.mirror_size = (shape.padding + 1) * shape.width if spec == FT else self.master_size
        self.mirror_type = np.int16 if spec == FT else np.int32

    def stored(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._ft_layout.to_device(array[0]) if self._ft_layout else array.ravel()

    def restored(self, stored: NDArray[Any]) -> NDArray[Any]:
        if self._ft_layout:
            return self._ft_layout.from_device(stored, self._size[2])[np.newaxis]
        return stored.reshape(self._size)

    def mirror(self, packed: NDArray[Any]) -> NDArray[Any]:
        return self.stored(np.pad(packed, [(0, 0), (0, 1), (0, 0)]) if self._ft_layout else packed)

    def packed(self, mirror: NDArray[Any]) -> NDArray[Any]:
        return self.restored(mirror)[:, :-1] if self._ft_layout else self.restored(mirror)


def upload(stream: Stream, target: Buffer, source: NDArray[Any]) -> None:
    """Copies from ordinary host memory, and waits."""
    stream.upload(target, source)
    stream.synchronize()


def download(stream: Stream, source: Buffer) -> NDArray[Any]:
    """Copies to ordinary host memory, and waits."""
    target = np.empty(source.size, source.dtype)
    stream.download(target, source)
    stream.synchronize()
    return target


class WeightsStorage:
    def __init__(self, device: Device, shape: Shape, spec: LayerSpec) -> None:
        self.spec = spec
        self.layout = layout = LayerLayout(device, shape, spec)
        weights, firsts, seconds = (device.allocate(layout.master_size, np.float32) for _ in range(3))
        self.parameters = Parameters(weights, firsts, seconds, device.allocate(layout.mirror_size, layout.mirror_type))
        self.steps = 0

    def load(self, stream: Stream, state: LayerState) -> None:
        for buffer, array in zip(self.parameters[:3], state.arrays, strict=True):
            upload(stream, buffer, self.layout.stored(array))
        upload(stream, self.parameters.mirror, self.layout.mirror(pack_layer(self.spec, state.weights)))
        self.steps = state.steps

    def next_step(self, rate: float, betas: tuple[float, float], decay: float) -> AdamStep:
        self.steps += 1
        return AdamStep.at(self.steps, rate, *betas, decay)


class Snapshot(Protocol):
    """A layer as it was at one moment, in the order of the files."""

    def packed(self) -> NDArray[Any]: ...
    def weights(self) -> NDArray[np.float32]: ...
    def take_state(self) -> LayerState: ...


class LayerSnapshot:
    """A copy of the first `masters` of a layer's three float arrays, and of its mirror.

    Taking it holds up training for the copy alone. Reordering for a file is left to the thread that asks.
    """

    def __init__(self, stream: Stream, storage: WeightsStorage, masters: int) -> None:
        self._layout, self._steps = storage.layout, storage.steps
        self._masters = [download(stream, buffer) for buffer in storage.parameters[:masters]]
        self._mirror = download(stream, storage.parameters.mirror)

    def packed(self) -> NDArray[Any]:
        return self._layout.packed(self._mirror)

    def weights(self) -> NDArray[np.float32]:
        if self._masters[0].ndim == 1:
            self._masters[0] = self._layout.restored(self._masters[0])
        return self._masters[0]

    def take_state(self) -> LayerState:
        """Gives up the masters one by one, so that no second copy of them all is ever held."""
        weights = self.weights()
        seconds = self._layout.restored(self._masters.pop())
        return LayerState(weights, self._layout.restored(self._masters.pop()), seconds, self._steps)
