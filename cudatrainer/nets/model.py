"""A network's tensors on the host, by name: as floats with their Adam state, and as the engine's integers.

Every array is [variant][input][output], as its `Tensor` says.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture
from kernels.formulas import JUST_UNDER_HALF
from kernels.spec import BUCKET_ROWS, Layer, Tensor

FloatArray: TypeAlias = NDArray[np.float32]
FloatTensors: TypeAlias = dict[str, FloatArray]
Integers: TypeAlias = NDArray[np.signedinteger]
TensorChange: TypeAlias = Callable[[Tensor, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    weights: FloatTensors  # the biases and the factorizer too
    first_moments: FloatTensors
    second_moments: FloatTensors
    steps: dict[str, int]  # of Adam, by layer

    @classmethod
    def untrained(cls, architecture: Architecture, weights: FloatTensors) -> Self:
        """Any tensor that `weights` lacks starts at zero."""
        topology = architecture.topology

        def zeros() -> FloatTensors:
            return {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in topology.tensors}

        return cls(architecture, zeros() | weights, zeros(), zeros(), {layer.name: 0 for layer in topology.layers})

    @property
    def floats(self) -> tuple[FloatTensors, FloatTensors, FloatTensors]:
        return self.weights, self.first_moments, self.second_moments

    def changed(self, architecture: Architecture, change: TensorChange) -> Self:
        """A model of another architecture, made by changing each tensor and its moments alike."""
        tensors = self.architecture.topology.tensors
        weights, firsts, seconds = ({t.name: change(t, arrays[t.name]) for t in tensors} for arrays in self.floats)
        return type(self)(architecture, weights, firsts, seconds, self.steps)


@dataclass(frozen=True)
class PackedNet:
    """What the engine loads, with the factorizer added into the weights."""

    architecture: Architecture
    tensors: dict[str, Integers]

    @classmethod
    def zeros(cls, architecture: Architecture) -> Self:
        """The tables have the engine's type. The small dense layers are int32, in which an overflow still shows."""
        topology, tensors = architecture.topology, {}
        for layer in topology.layers:
            for tensor in layer.packed_tensors:
                dtype = tensor.quantization.dtype if layer in topology.table_layers else "int32"
                tensors[tensor.name] = np.zeros(tensor.shape, dtype)
        return cls(architecture, tensors)

    def __getitem__(self, name: str) -> Integers:
        return self.tensors[name]

    def of_layer(self, layer: Layer) -> tuple[Integers, ...]:
        """Its weights and its biases."""
        return tuple(self.tensors[tensor.name] for tensor in layer.packed_tensors)

    def changed(self, architecture: Architecture, change: TensorChange) -> Self:
        tensors = self.architecture.topology.packed_tensors
        return type(self)(architecture, {tensor.name: change(tensor, self[tensor.name]) for tensor in tensors})


def quantize(values: FloatArray, scale: float) -> NDArray[np.int32]:
    """round(values * scale), half away from zero, in the float32 arithmetic of the kernels."""
    scaled = values * np.float32(scale)
    return (scaled + np.copysign(JUST_UNDER_HALF, scaled)).astype(np.int32)


def pack(model: Model) -> PackedNet:
    net, topology = PackedNet.zeros(model.architecture), model.architecture.topology
    for layer in topology.layers:
        for tensor in layer.packed_tensors:
            # A bucket at a time, which suits the factorizer and needs no large temporary.
            for first in range(0, tensor.shape[1], BUCKET_ROWS):
                rows = slice(first, first + BUCKET_ROWS)
                values = model.weights[tensor.name][:, rows]
                if layer.factorizer and tensor is layer.weights and topology.ft.is_factorized:
                    values = values + model.weights[layer.factorizer.name]
                net[tensor.name][:, rows] = quantize(values, tensor.quantization.scale)
    return net


def unpack(net: PackedNet) -> Model:
    """Floats that pack to `net`, with the factorizer and the Adam state at zero."""
    tensors = net.architecture.topology.packed_tensors
    weights = {t.name: net[t.name].astype(np.float32) / np.float32(t.quantization.scale) for t in tensors}
    return Model.untrained(net.architecture, weights)
