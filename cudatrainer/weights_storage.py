"""The weights on a device: each layer's floats, Adam state and quantized copy, and their way to and from the host."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import accumulate, compress, pairwise
from typing import Protocol

import numpy as np

from cudatrainer.device.base import Device, Stream, download, upload
from cudatrainer.device.layouts import LayerLayout, layer_layouts
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import AVERAGE, SLOW, FloatArray, FloatTensors, Model, PackedNet, Stored
from cudatrainer.optimizers import LayerSteps, OptimizerSettings
from kernels.buffers import Buffer, DenseCopies, Parameters, PassWeights
from kernels.formulas import AdamStep, LayerStep
from kernels.spec import Topology


class PackedWeights:
    """A packed net on a device, as the engine's pass reads it."""

    def __init__(self, device: Device, topology: Topology) -> None:
        self.layouts = layouts = layer_layouts(topology, device.launchers.ft_order)
        starts = list(accumulate((layer.padded_size for layer in topology.small_layers), initial=0))
        tables = tuple(device.allocate(each.quantized_size, each.quantized_type) for each in layouts if each.is_table)
        self.dense = DenseCopies(*(device.allocate(starts[-1], dtype) for dtype in (np.int32, np.float32, np.float32)))
        self.for_the_pass = PassWeights(tables, self.dense.rounded, self.dense.quantized, starts[1])
        of_small_layers = (tuple(each[first:end] for each in self.dense) for first, end in pairwise(starts))
        self.copies = [*((table,) for table in tables), *of_small_layers]

    def load(self, stream: Stream, net: PackedNet) -> None:
        for layout, (quantized, *floats) in zip(self.layouts, self.copies, strict=True):
            upload(stream, quantized, layout.stack_quantized(net))
            if floats:
                upload(stream, floats[0], layout.stack_rounded(net))


class WeightsStorage:
    def __init__(
        self,
        device: Device,
        layout: LayerLayout,
        copies: Sequence[Buffer],
        optimizer: OptimizerSettings,
        batch_size: int,
    ) -> None:
        """`copies` are the layer's own among the `PackedWeights`."""
        self.layout, is_rounded = layout, layout.topology.is_rounded
        weights, firsts, seconds = (device.allocate(layout.float_size, np.float32) for _ in range(3))
        kept = compress((SLOW, AVERAGE), (optimizer.rule.looks_ahead, optimizer.averages))
        self.extras = {name: device.allocate(layout.float_size, np.float32) for name in kept}
        self.folded = None if layout.is_table else copies[-1]  # the floats, with any factorizer added in
        if layout.is_ft and not is_rounded:
            self.folded = device.allocate(layout.quantized_size, np.float32)
        forward_weights = copies[0] if is_rounded else weights if self.folded is None else self.folded
        self.parameters = Parameters(
            weights, firsts, seconds, self.extras.get(SLOW, weights), copies[0], forward_weights
        )
        self._stepped = self.parameters.stepped if SLOW in self.extras else self.parameters.floats
        self._constants = {each.name: LayerSteps(optimizer, each, layout.is_ft, batch_size) for each in layout.layers}
        self.steps = self._backup_steps = dict.fromkeys(self._constants, 0)
        self.frozen = [k for k, each in enumerate(layout.layers) if not optimizer.trains(each, layout.topology)]
        self.trains = len(self.frozen) < len(layout.layers)
        self._device = device
        self._backup: list[Buffer] = []

    def load(self, stream: Stream, model: Model) -> None:
        for buffer, arrays in zip(self.parameters.floats, model.floats, strict=True):
            upload(stream, buffer, self.layout.stack_floats(arrays))
        for name, buffer in self.extras.items():
            upload(stream, buffer, self.layout.stack_floats(model.extras.get(name, model.weights)))
        if self.folded is not None:
            upload(stream, self.folded, self.layout.stack_folded(model.weights))
        self.steps = {name: model.steps[name] for name in self.steps}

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

    def next_steps(self, rate: float) -> list[LayerStep[AdamStep]]:
        """One for each of its layers. A table that a net has gained is younger than the others."""
        self.steps = {name: steps + (k not in self.frozen) for k, (name, steps) in enumerate(self.steps.items())}
        return [self._constants[name].at(max(steps, 1), rate) for name, steps in self.steps.items()]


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
        self._steps = {name: steps for storage in layers for name, steps in storage.steps.items()}
        weights, firsts, seconds, _, quantized, _ = zip(*(storage.parameters for storage in layers), strict=True)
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
