"""What goes on inside a packed net. The devices' kernels clamp and discard just the values that a diagnosis needs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Examples
from cudatrainer.nets.model import PackedNet
from cudatrainer.support.compile_cache import compiled
from kernels.formulas import ACCUMULATOR_ACTIVATIONS, ACTIVATIONS

CHUNK = 512
L1_GROUP = 4  # the engine skips this many aligned inputs at once if all are zero


class Transformed(NamedTuple):
    """What FT makes of some positions."""

    variants: NDArray[np.uint8]
    inputs: NDArray[np.int32]  # of L1, as [position][side][neuron]
    lowest: NDArray[np.int32]  # [column] of the accumulators, before they wrap or are clamped
    highest: NDArray[np.int32]


@compiled
def _accumulate(
    table: NDArray[np.int16], biases: NDArray[np.int16], features: NDArray[np.uint16], one: int
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """The clamped accumulators, and each column's extremes."""
    rows, width = table.shape
    clamped, sums = np.empty((len(features), 2, width), np.int32), np.empty(width, np.int32)
    lowest, highest = np.full(width, 2**31 - 1, np.int32), np.full(width, -(2**31), np.int32)
    for position in range(len(features)):
        for side in range(2):
            for column in range(width):
                sums[column] = biases[column]
            for feature in features[position, side]:
                if feature < rows:
                    for column in range(width):
                        sums[column] += table[feature, column]
            for column in range(width):
                lowest[column] = min(lowest[column], sums[column])
                highest[column] = max(highest[column], sums[column])
                clamped[position, side, column] = np.minimum(np.maximum(np.int16(sums[column]), 0), np.int16(one))
    return clamped, lowest, highest


def transform(net: PackedNet, examples: Examples) -> Iterator[Transformed]:
    """In chunks, so that memory does not grow with the positions. A formula runs in NumPy as it is."""
    topology = net.architecture.topology
    table, biases = (np.ascontiguousarray(array[0], np.int16) for array in net.of_layer(topology.table_layers[0]))
    activate: Callable[..., Any] = ACCUMULATOR_ACTIVATIONS[topology.activation].forward
    for first in range(0, len(examples.variants), CHUNK):
        span = slice(first, first + CHUNK)
        clamped, *extremes = _accumulate(table, biases[0], examples.features[span], round(topology.ft.weights.scale))
        inputs = activate(clamped[..., : topology.neurons], clamped[..., -topology.neurons :]) >> topology.product_shift
        yield Transformed(examples.variants[span], inputs, *extremes)


def hidden_outputs(net: PackedNet, inputs: NDArray[np.int32], variant: int) -> Iterator[np.ndarray]:
    """Of each hidden layer in turn. float64 holds integer sums exactly, and multiplies far faster than integers."""
    topology, values = net.architecture.topology, inputs.astype(np.float64)
    if topology.has_float_head:
        values *= topology.l1_sum_unit
    for layer, hidden in zip(topology.dense_layers, topology.hidden, strict=False):
        (weights, biases), formulas = net.of_layer(layer), ACTIVATIONS[hidden.activation]
        sums: Any = values @ weights[variant].astype(np.float64) + biases[variant]
        if topology.has_float_head:
            values = np.asarray(formulas.forward(sums))
        else:
            values = np.asarray(formulas.as_engine(sums.astype(np.int64) >> hidden.shift, hidden.one), np.float64)
        yield values
