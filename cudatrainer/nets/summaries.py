"""The figures of `-weights.tsv`."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cudatrainer.nets.model import FloatArray, FloatTensors
from kernels.spec import Topology


class WeightSummary(NamedTuple):
    minimum: float
    maximum: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, arrays: Sequence[FloatArray]) -> Self:
        count = sum(array.size for array in arrays)
        mean = sum(float(array.sum(dtype=np.float64)) for array in arrays) / count
        # einsum accumulates in float64 without a float64 copy of FT.
        square = sum(float(np.einsum("vio,vio->", array, array, dtype=np.float64)) for array in arrays) / count
        lowest, highest = min(float(array.min()) for array in arrays), max(float(array.max()) for array in arrays)
        return cls(lowest, highest, mean, math.sqrt(max(square - mean**2, 0)))


class LayerSummary(NamedTuple):
    name: str
    weights: WeightSummary  # with the factorizer's rows among them, as Caissa counts
    biases: WeightSummary


def summarise(topology: Topology, weights: FloatTensors) -> list[LayerSummary]:
    summaries = []
    for layer in topology.layers:
        others = WeightSummary.of([weights[tensor.name] for tensor in layer.tensors if tensor is not layer.biases])
        biases = WeightSummary.of([weights[layer.biases.name]]) if layer.biases else WeightSummary(0, 0, 0, 0)
        summaries.append(LayerSummary(layer.name, others, biases))
    return summaries
