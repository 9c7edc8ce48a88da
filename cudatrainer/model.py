"""The network on the host, in the order of its files: float masters with their Adam state, and packed integers."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernels.common import BUCKET_ROWS, JUST_UNDER_HALF, OUTPUT_SCALE, SPECS, Layers, LayerSpec, Shape

Floats: TypeAlias = NDArray[np.float32]
# FT is int16 [1][inputs + 1][width], the factorizer folded in. The others are int32, shaped like their masters.
PackedNet: TypeAlias = Layers[NDArray[Any]]

EVAL_UNITS = 174  # internal units for one unit of the network's output
MAX_EVAL = 19999


@dataclass
class LayerState:
    """Each array is [variant][inputs + 1][outputs]; the last row holds the biases."""

    weights: Floats
    first_moments: Floats
    second_moments: Floats
    steps: int = 0

    @classmethod
    def untrained(cls, weights: Floats) -> Self:
        return cls(weights, np.zeros(weights.shape, np.float32), np.zeros(weights.shape, np.float32))

    @property
    def arrays(self) -> tuple[Floats, Floats, Floats]:
        return self.weights, self.first_moments, self.second_moments


Model: TypeAlias = Layers[LayerState]


def shape_of(model: Model) -> Shape:
    _, rows, width = model.ft.weights.shape
    return Shape(width, rows // BUCKET_ROWS - 1, len(model.l1.weights))


def shape_of_packed(net: PackedNet) -> Shape:
    _, rows, width = net.ft.shape
    return Shape(width, rows // BUCKET_ROWS, len(net.l1))


def quantize(values: Floats, scale: Any) -> NDArray[np.int32]:
    """round(values * scale), half away from zero, in the float32 arithmetic of the kernels."""
    scaled = values * np.float32(scale)
    return (scaled + np.copysign(JUST_UNDER_HALF, scaled)).astype(np.int32)


def _row_scales(spec: LayerSpec, rows: int) -> Floats:
    return np.array([[spec.weight_scale]] * (rows - 1) + [[spec.bias_scale]], np.float32)


def pack_layer(spec: LayerSpec, weights: Floats) -> NDArray[Any]:
    if spec != SPECS.ft:
        return quantize(weights, _row_scales(spec, weights.shape[1]))
    table = weights[0]
    inputs = len(table) - BUCKET_ROWS - 1
    packed = np.empty((1, inputs + 1, table.shape[1]), np.int16)
    for first in range(0, inputs, BUCKET_ROWS):
        rows = slice(first, first + BUCKET_ROWS)
        packed[0, rows] = quantize(table[rows] + table[inputs:-1], spec.weight_scale)
    packed[0, -1] = quantize(table[-1], spec.bias_scale)
    return packed


def pack(model: Model) -> PackedNet:
    return Layers(*(pack_layer(spec, layer.weights) for spec, layer in zip(SPECS, model, strict=True)))


def unpack(net: PackedNet) -> Model:
    """Masters that pack to `net`, with the factorizer and the Adam state at zero."""
    weights = [
        integers.astype(np.float32) / _row_scales(spec, integers.shape[1])
        for spec, integers in zip(SPECS, net, strict=True)
    ]
    factorizer = np.zeros((1, BUCKET_ROWS, net.ft.shape[2]), np.float32)
    weights[0] = np.concatenate([weights[0][:, :-1], factorizer, weights[0][:, -1:]], axis=1)
    return Layers(*map(LayerState.untrained, weights))


def score_of(raw: NDArray[np.int32]) -> NDArray[np.float64]:
    """The expected result that the engine reads from the packed net's output."""
    return 1 / (1 + 10.0 ** (raw * (-EVAL_UNITS / OUTPUT_SCALE / 400)))


def eval_of(raw: NDArray[np.int32]) -> NDArray[np.int64]:
    """The engine's evaluation, in its internal units."""
    size = (np.abs(raw.astype(np.int64)) * EVAL_UNITS + OUTPUT_SCALE // 2) // OUTPUT_SCALE
    is_certain = np.abs(score_of(raw) - 0.5) > 0.5 - 1e-5
    return np.sign(raw) * np.where(is_certain, MAX_EVAL, size)


class Spread(NamedTuple):
    minimum: float
    maximum: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, values: Floats) -> Self:
        # einsum accumulates in float64 without a float64 copy of FT.
        mean = values.mean(dtype=np.float64)
        square = np.einsum("vio,vio->", values, values, dtype=np.float64) / values.size
        return cls(float(values.min()), float(values.max()), float(mean), float(max(square - mean**2, 0) ** 0.5))


def weight_statistics(weights: Layers[Floats]) -> Layers[tuple[Spread, Spread]]:
    """The spread of each layer's weights, and of its biases."""
    return Layers(*((Spread.of(layer[:, :-1]), Spread.of(layer[:, -1:])) for layer in weights))
