"""The weights on a device: each layer's floats, Adam state and quantized copy, and their way to and from the host."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Protocol

import numpy as np

from cudatrainer.device.base import Device, Stream, download, upload
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import AVERAGE, SLOW, FloatArray, FloatTensors, Model, PackedNet, Stored, folded_pieces
from cudatrainer.optimizers import LayerSteps, OptimizerSettings
from kernels.buffers import Buffer, FtOrder, Parameters
from kernels.formulas import AdamStep, LayerStep
from kernels.spec import Layer, Tensor, Topology


class LayerLayout:
    """Translates between a layer's named tensors and the one buffer in which a device stacks their rows."""

    def __init__(self, topology: Topology, layer: Layer, ft_order: FtOrder | None) -> None:
        """`ft_order` is None for a dense layer."""
        self.layer, self.is_ft, self._topology, self._ft_order = layer, layer is topology.layers[0], topology, ft_order
        self.float_size = math.prod(layer.shape)
        padding_row = layer.shape[2] if ft_order else 0
        self.quantized_size = sum(tensor.size for tensor in layer.packed_tensors) + padding_row
        self.quantized_type = np.dtype(
            layer.weights.quantization.dtype if ft_order else "f4" if topology.has_float_head else "i4"
        )

    def _places(self, stack: np.ndarray, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        variants, _, outputs = self.layer.shape
        if order := self._ft_order:
            order = order.of_threat_bytes if stack.dtype == np.int8 else order
            rows = order.rows_of(stack, outputs, self._topology.is_paired)[np.newaxis]
        else:
            rows = stack.reshape(variants, -1, outputs)
        for tensor in tensors:
            yield tensor, rows[:, : tensor.shape[1]]
            rows = rows[:, tensor.shape[1] :]

    def _filled(self, stack: np.ndarray, tensors: Sequence[Tensor], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        for tensor, place in self._places(stack, tensors):
            place[...] = arrays[tensor.name].reshape(place.shape)
        return stack

    def stack_floats(self, arrays: FloatTensors) -> FloatArray:
        return self._filled(np.empty(self.float_size, np.float32), self.layer.tensors, arrays)

    def stack_quantized(self, net: PackedNet) -> Stored:
        return self._filled(np.zeros(self.quantized_size, self.quantized_type), self.layer.packed_tensors, net.tensors)

    def stack_folded(self, weights: FloatTensors) -> FloatArray:
        """As the quantized copy, but in floats."""
        stack = np.zeros(self.quantized_size, np.float32)
        places = dict(self._places(stack, self.layer.packed_tensors))
        for tensor, rows, values in folded_pieces(self._topology, weights):
            if tensor in places:
                places[tensor][:, rows] = values.reshape(places[tensor][:, rows].shape)
        return stack

    def unstack_floats(self, stack: FloatArray) -> FloatTensors:
        return {t.name: place.reshape(t.shape) for t, place in self._places(stack, self.layer.tensors)}

    def unstack_quantized(self, stack: Stored) -> dict[str, Stored]:
        tensors = {}
        for tensor, place in self._places(stack, self.layer.packed_tensors):
            is_whole_in_floats = stack.dtype == np.float32 and not tensor.quantization.is_float
            tensors[tensor.name] = (place.astype(np.int32) if is_whole_in_floats else place).reshape(tensor.shape)
        return tensors


def layer_layouts(topology: Topology, ft_order: FtOrder) -> list[LayerLayout]:
    """Those of the tables, and then those of the dense layers."""
    tables = topology.table_layers
    return [LayerLayout(topology, layer, ft_order if layer in tables else None) for layer in topology.layers]


class WeightsStorage:
    def __init__(
        self, device: Device, layout: LayerLayout, is_rounded: bool, optimizer: OptimizerSettings, batch_size: int
    ) -> None:
        self.layer, self.layout = layout.layer, layout
        self.has_folded_copy = layout.is_ft and not is_rounded
        weights, firsts, seconds = (device.allocate(layout.float_size, np.float32) for _ in range(3))
        quantized = device.allocate(layout.quantized_size, layout.quantized_type)
        seen = quantized if is_rounded else weights
        if self.has_folded_copy:
            seen = device.allocate(layout.quantized_size, np.float32)
        kept = [SLOW] * optimizer.rule.looks_ahead + [AVERAGE] * optimizer.averages
        self.extras = {name: device.allocate(layout.float_size, np.float32) for name in kept}
        self.parameters = Parameters(weights, firsts, seconds, quantized, seen, self.extras.get(SLOW, weights))
        self._stepped = self.parameters.stepped if SLOW in self.extras else self.parameters.floats
        self._constants = LayerSteps(optimizer, layout.layer, layout.is_ft, batch_size)
        self.steps = self._backup_steps = 0
        self._device = device
        self._backup: list[Buffer] = []

    def load(self, stream: Stream, model: Model, packed: PackedNet) -> None:
        for buffer, arrays in zip(self.parameters.floats, model.floats, strict=True):
            upload(stream, buffer, self.layout.stack_floats(arrays))
        for name, buffer in self.extras.items():
            upload(stream, buffer, self.layout.stack_floats(model.extras.get(name, model.weights)))
        upload(stream, self.parameters.quantized, self.layout.stack_quantized(packed))
        if self.has_folded_copy:
            upload(stream, self.parameters.seen, self.layout.stack_folded(model.weights))
        self.steps = model.steps[self.layer.name]

    def back_up(self, stream: Stream) -> None:
        self._backup = self._backup or [self._device.allocate(each.size, each.dtype) for each in self._stepped]
        for copy, buffer in zip(self._backup, self._stepped, strict=True):
            stream.copy(copy, buffer)
        self._backup_steps = self.steps

    def restore(self, stream: Stream) -> None:
        """Only the floats."""
        for copy, buffer in zip(self._backup, self._stepped, strict=True):
            stream.copy(buffer, copy)
        self.steps = self._backup_steps
        self.drop_backup()

    def drop_backup(self) -> None:
        """On the CPU this makes room for a save's copy. A card's memory stays taken until it is closed."""
        if self._device.is_host:
            self._backup = []

    def next_step(self, rate: float) -> LayerStep[AdamStep]:
        self.steps += 1
        return self._constants.at(self.steps, rate)


class Extent(Enum):
    """How much a copy on the host holds. Each includes those before it."""

    PACKED_NET = auto()
    WEIGHTS = auto()
    WHOLE_MODEL = auto()


class HostCopy(Protocol):
    """A network as it was at one moment."""

    architecture: Architecture

    def packed(self) -> PackedNet: ...
    def weights(self) -> FloatTensors: ...

    def take_model(self) -> Model:
        """The last use of this copy."""


class DownloadedCopy:
    """Taking it holds up training for the copy alone. Reordering for a file is left to the thread that asks."""

    def __init__(
        self,
        stream: Stream,
        architecture: Architecture,
        layers: Sequence[WeightsStorage],
        extent: Extent,
        averaged: int,
    ) -> None:
        def copies(buffers: Iterable[Buffer], is_wanted: bool = True) -> list[np.ndarray]:
            return [download(stream, buffer) for buffer in buffers] if is_wanted else []

        self.architecture, self._averaged = architecture, averaged
        self._layouts = [storage.layout for storage in layers]
        self._steps = {storage.layer.name: storage.steps for storage in layers}
        weights, firsts, seconds, quantized, *_ = zip(*(storage.parameters for storage in layers), strict=True)
        self._quantized = copies(quantized)
        self._weight_stacks = copies(weights, extent is not Extent.PACKED_NET)
        self._moment_stacks = [copies(moments, extent is Extent.WHOLE_MODEL) for moments in (firsts, seconds)]
        extras = [name for name in layers[0].extras if extent is Extent.WHOLE_MODEL and (name != AVERAGE or averaged)]
        self._extra_stacks = {name: copies(storage.extras[name] for storage in layers) for name in extras}
        self._weights: FloatTensors = {}

    def _unstacked(self, stacks: list[FloatArray]) -> FloatTensors:
        """Gives each stack up as it goes, so that no second copy of them all is ever held."""
        tensors: FloatTensors = {}
        for layout in self._layouts:
            tensors |= layout.unstack_floats(stacks.pop(0))
        return tensors

    def packed(self) -> PackedNet:
        tensors: dict[str, Stored] = {}
        for layout, stack in zip(self._layouts, self._quantized, strict=True):
            tensors |= layout.unstack_quantized(stack)
        return PackedNet(self.architecture, tensors)

    def weights(self) -> FloatTensors:
        self._weights = self._weights or self._unstacked(self._weight_stacks)
        return self._weights

    def take_model(self) -> Model:
        weights = self.weights()
        firsts, seconds = map(self._unstacked, self._moment_stacks)
        extras = {name: self._unstacked(stacks) for name, stacks in self._extra_stacks.items()}
        return Model(self.architecture, weights, firsts, seconds, self._steps, extras, self._averaged)
