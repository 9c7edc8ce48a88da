"""A network's tensors on the host, by name: as floats with their Adam state, and as the engine's integers.

Every array is [output bucket][input][output], as its `Tensor` says.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.errors import OverflowingValue
from cudatrainer.nets.architecture import Architecture
from kernels.formulas import JUST_UNDER_HALF
from kernels.spec import BUCKET_ROWS, Layer, Quantization, Tensor, Topology

FloatArray: TypeAlias = NDArray[np.float32]
FloatTensors: TypeAlias = dict[str, FloatArray]
Stored: TypeAlias = NDArray[np.signedinteger] | FloatArray  # as the engine has a tensor: nearly always as integers
TensorChange: TypeAlias = Callable[[Tensor, np.ndarray], np.ndarray]

# Further copies of the weights: Ranger's slow one, and the mean over iterations.
SLOW, AVERAGE = EXTRAS = "slow", "average"


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    weights: FloatTensors  # the biases and the factorizer too
    first_moments: FloatTensors
    second_moments: FloatTensors
    steps: dict[str, int]  # of Adam, by layer
    extras: dict[str, FloatTensors] = field(default_factory=dict)  # SLOW and AVERAGE, if the recipe keeps them
    averaged: int = 0  # how many iterations the average is of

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
        """A model of another architecture, made by changing each tensor and its moments alike. A new one is zeros."""
        names = {tensor.name for tensor in architecture.topology.tensors}
        tensors = [tensor for tensor in self.architecture.topology.tensors if tensor.name in names]
        steps = {layer.name: self.steps.get(layer.name, 0) for layer in architecture.topology.layers}

        def each_changed(arrays: FloatTensors) -> FloatTensors:
            changed = {tensor.name: change(tensor, arrays[tensor.name]) for tensor in tensors}
            return self.untrained(architecture, changed).weights

        weights, firsts, seconds = map(each_changed, self.floats)
        extras = {name: each_changed(arrays) for name, arrays in self.extras.items()}
        return type(self)(architecture, weights, firsts, seconds, steps, extras, self.averaged)

    def without(self, *extras: str) -> Self:
        kept = {name: arrays for name, arrays in self.extras.items() if name not in extras}
        return replace(self, extras=kept, averaged=self.averaged if AVERAGE in kept else 0)

    def average(self) -> Self:
        """The net that has the average for its weights. Its other state means nothing."""
        return replace(self, weights=self.extras[AVERAGE])


@dataclass(frozen=True)
class PackedNet:
    """What the engine loads, with the factorizer added into the weights."""

    architecture: Architecture
    tensors: dict[str, Stored]
    description: bytes | None = None  # that its file had

    @classmethod
    def zeros(cls, architecture: Architecture) -> Self:
        """Tables have the kernels' type. Other tensors are int32, in which an overflow still shows."""
        topology, tensors = architecture.topology, {}
        of_tables = {table.name: table.dtype for table in topology.tables}
        for layer in topology.layers:
            for tensor in layer.packed_tensors:
                dtype = "float32" if tensor.quantization.is_float else of_tables.get(layer.name, "int32")
                tensors[tensor.name] = np.zeros(tensor.shape, dtype)
        return cls(architecture, tensors)

    def __getitem__(self, name: str) -> Stored:
        return self.tensors[name]

    def of_layer(self, layer: Layer) -> tuple[Stored, ...]:
        """Its weights and its biases."""
        return tuple(self.tensors[tensor.name] for tensor in layer.packed_tensors)

    def changed(self, architecture: Architecture, change: TensorChange) -> Self:
        tensors = self.architecture.topology.packed_tensors
        changed = {tensor.name: change(tensor, self[tensor.name]) for tensor in tensors}
        return type(self)(architecture, self.zeros(architecture).tensors | changed, self.description)


def quantize(values: FloatArray, scale: float) -> NDArray[np.int32]:
    """round(values * scale), half away from zero, in the float32 arithmetic of the kernels."""
    scaled = values * np.float32(scale)
    return (scaled + np.copysign(JUST_UNDER_HALF, scaled)).astype(np.int32)


def stored_form(values: FloatArray, quantization: Quantization) -> Stored:
    return values if quantization.is_float else quantize(values, quantization.scale)


def dequantized(stored: Stored, quantization: Quantization) -> FloatArray:
    """As the kernels and the C header have a tensor in a layer that works in floats."""
    return stored.astype(np.float32) * np.float32(1 / quantization.scale)


def folded_pieces(
    topology: Topology, weights: FloatTensors, layers: Sequence[Layer] = ()
) -> Iterator[tuple[Tensor, slice, FloatArray]]:
    """The engine's tensors as floats. A table comes a bucket at a time, which needs no large temporary."""
    for layer in layers or topology.layers:
        shared = dict(zip(layer.tensors, each.tensors, strict=True)) if (each := topology.factorizer_of(layer)) else {}
        if layer.factorizer and topology.ft.is_factorized:
            shared[layer.weights] = layer.factorizer
        for tensor in layer.packed_tensors:
            in_buckets = (slice(first, first + BUCKET_ROWS) for first in range(0, tensor.shape[1], BUCKET_ROWS))
            for rows in in_buckets if layer in topology.table_layers else [slice(None)]:
                values = weights[tensor.name][:, rows]
                yield tensor, rows, values + weights[shared[tensor].name] if tensor in shared else values


@np.errstate(over="ignore", invalid="ignore")
def pack(model: Model) -> PackedNet:
    """A value beyond its type wraps, as on a device. `check_fits` comes before any export."""
    net = PackedNet.zeros(model.architecture)
    for tensor, rows, values in folded_pieces(model.architecture.topology, model.weights):
        net[tensor.name][:, rows] = stored_form(values, tensor.quantization)
    return net


@np.errstate(over="ignore")
def _fits(value: float, quantization: Quantization) -> bool:
    if quantization.is_float:
        return True
    limits, scaled = np.iinfo(quantization.dtype), float(np.float32(value) * np.float32(quantization.scale))
    return limits.min - 0.5 < scaled < limits.max + 0.5


def can_overflow(topology: Topology) -> bool:
    """Whether the clips allow a value that its type cannot hold. `within_types` sees to a value beyond them."""
    shared = {topology.table_layers[0].weights: topology.ft.factorizer.clip} if topology.ft.factorizer else {}
    return not all(_fits(t.quantization.clip + shared.get(t, 0), t.quantization) for t in topology.packed_tensors)


def check_fits(topology: Topology, weights: FloatTensors, path: Path) -> None:
    for tensor, _, values in folded_pieces(topology, weights):
        quantization = tensor.quantization
        for extreme in (values.min(), values.max()):
            if not _fits(extreme, quantization):
                raise OverflowingValue(
                    f"{path}: cannot pack the {tensor.name}: {extreme:.6g} times the scale {quantization.scale:.6g} "
                    f"does not fit {quantization.dtype}; an architecture with a lower clip or scale would"
                )


def _move_excess_to_factorizer(model: Model) -> None:
    """A packed net has the sum of the two, which may be beyond the weights' own clip, where it could not grow."""
    ft = model.architecture.topology.table_layers[0]
    assert ft.factorizer
    by_bucket, clip = model.weights[ft.weights.name].reshape(-1, *ft.factorizer.shape[1:]), ft.weights.quantization.clip
    shared, shared_clip = model.weights[ft.factorizer.name], ft.factorizer.quantization.clip
    shared[0] = np.clip(0, by_bucket.max(axis=0) - clip, by_bucket.min(axis=0) + clip).clip(-shared_clip, shared_clip)
    by_bucket -= shared


def unpack(net: PackedNet) -> Model:
    """Floats that pack to `net`, with the Adam state at zero. So is the factorizer, as far as the clips allow."""
    topology = net.architecture.topology
    weights = {
        t.name: net[t.name].astype(np.float32) / np.float32(t.quantization.scale) for t in topology.packed_tensors
    }
    model = Model.untrained(net.architecture, weights)
    if topology.ft.is_factorized:
        _move_excess_to_factorizer(model)
    return model
