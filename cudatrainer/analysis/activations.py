"""What goes on inside a packed net. The devices' kernels clamp and discard just the values that a diagnosis needs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Examples
from cudatrainer.nets.model import Integers, PackedNet
from cudatrainer.support.compile_cache import compiled
from kernels.formulas import ACTIVATIONS
from kernels.spec import Hidden

CHUNK = 4096
L1_GROUP = 4  # the engine skips this many aligned inputs at once if all are zero


class Transformed(NamedTuple):
    """What FT makes of some positions."""

    variants: NDArray[np.uint8]
    products: NDArray[np.uint8]  # [position][side][pair], the inputs of L1
    lowest: NDArray[np.int32]  # [column] of the accumulators, before they wrap or are clamped
    highest: NDArray[np.int32]


@compiled
def _transform(
    table: NDArray[np.int16], biases: NDArray[np.int16], features: NDArray[np.uint16], one: int, product_shift: int
) -> tuple[NDArray[np.uint8], NDArray[np.int32], NDArray[np.int32]]:
    rows, width = table.shape
    products = np.empty((len(features), 2, width // 2), np.uint8)
    lowest, highest = np.full(width, 2**31 - 1, np.int32), np.full(width, -(2**31), np.int32)
    sums, clamped = np.empty(width, np.int32), np.empty(width, np.uint16)
    first, second = clamped[: width // 2], clamped[width // 2 :]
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
                clamped[column] = np.minimum(np.maximum(np.int16(sums[column]), 0), np.int16(one))
            for pair in range(width // 2):
                products[position, side, pair] = (first[pair] * second[pair]) >> product_shift
    return products, lowest, highest


def transform(net: PackedNet, examples: Examples) -> Iterator[Transformed]:
    """In chunks, so that memory does not grow with the positions."""
    topology = net.architecture.topology
    table, biases = (np.ascontiguousarray(array[0], np.int16) for array in net.of_layer(topology.table_layers[0]))
    scaling = round(topology.ft.weights.scale), topology.product_shift
    for first in range(0, len(examples.variants), CHUNK):
        span = slice(first, first + CHUNK)
        yield Transformed(examples.variants[span], *_transform(table, biases[0], examples.features[span], *scaling))


def hidden_outputs(inputs: NDArray[np.uint8], weights: Integers, biases: Integers, hidden: Hidden) -> NDArray[np.uint8]:
    """Of one variant of a hidden layer. float64 holds these sums exactly, and multiplies far faster than integers."""
    sums = (inputs.astype(np.float64) @ weights.astype(np.float64)).astype(np.int64) + biases
    activate: Callable[..., object] = ACTIVATIONS[hidden.activation].as_engine  # a formula runs in NumPy as it is
    return np.asarray(activate(sums >> hidden.shift, hidden.one), np.uint8)
