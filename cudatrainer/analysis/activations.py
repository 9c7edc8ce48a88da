"""What goes on inside a packed net. The devices' kernels clamp and discard just the values that a diagnosis needs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.compile_cache import compiled
from cudatrainer.dataset.features import Examples
from cudatrainer.model import PackedNet
from kernels.common import FT_SCALE, HIDDEN_MAX, HIDDEN_SHIFT, PRODUCT_SHIFT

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
    table: NDArray[np.int16], features: NDArray[np.uint16]
) -> tuple[NDArray[np.uint8], NDArray[np.int32], NDArray[np.int32]]:
    bias_row, width = len(table) - 1, table.shape[1]
    products = np.empty((len(features), 2, width // 2), np.uint8)
    lowest, highest = np.full(width, 2**31 - 1, np.int32), np.full(width, -(2**31), np.int32)
    sums, clamped = np.empty(width, np.int32), np.empty(width, np.uint16)
    first, second = clamped[: width // 2], clamped[width // 2 :]
    for position in range(len(features)):
        for side in range(2):
            for column in range(width):
                sums[column] = table[bias_row, column]
            for feature in features[position, side]:
                if feature < bias_row:
                    for column in range(width):
                        sums[column] += table[feature, column]
            for column in range(width):
                lowest[column] = min(lowest[column], sums[column])
                highest[column] = max(highest[column], sums[column])
                clamped[column] = np.minimum(np.maximum(np.int16(sums[column]), 0), FT_SCALE)
            for pair in range(width // 2):
                products[position, side, pair] = first[pair] * second[pair] >> PRODUCT_SHIFT
    return products, lowest, highest


def transform(net: PackedNet, examples: Examples) -> Iterator[Transformed]:
    """In chunks, so that memory does not grow with the positions."""
    table = np.ascontiguousarray(net.ft[0], np.int16)
    for first in range(0, len(examples.variants), CHUNK):
        span = slice(first, first + CHUNK)
        yield Transformed(examples.variants[span], *_transform(table, examples.features[span]))


def hidden_outputs(inputs: NDArray[np.uint8], layer: NDArray[np.int32]) -> NDArray[np.uint8]:
    """Of one variant of L1 or L2. float64 holds these sums exactly, and multiplies far faster than integers."""
    sums = (inputs.astype(np.float64) @ layer[:-1].astype(np.float64)).astype(np.int64) + layer[-1]
    return (sums >> HIDDEN_SHIFT).clip(0, HIDDEN_MAX).astype(np.uint8)
