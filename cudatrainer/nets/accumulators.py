"""A packed net's accumulators on the host, with how far they reach before they wrap or are clamped."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.threats import threats_of
from cudatrainer.support.compile_cache import compiled

INT16 = np.iinfo(np.int16)


@compiled
def _accumulate(
    table: NDArray[np.int16],
    biases: NDArray[np.int16],
    features: NDArray[np.uint16],
    ti: NDArray[np.int8],
    threats: NDArray[np.uint16],
    one: int,
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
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
            for threat in threats[position, side]:
                if threat < len(ti):
                    for column in range(width):
                        sums[column] += ti[threat, column]
            for column in range(width):
                lowest[column] = min(lowest[column], sums[column])
                highest[column] = max(highest[column], sums[column])
                clamped[position, side, column] = np.minimum(np.maximum(np.int16(sums[column]), 0), np.int16(one))
    return clamped, lowest, highest


def accumulate(
    net: PackedNet, features: NDArray[np.uint16]
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """The clamped accumulators, and each column's lowest and highest sum."""
    topology = net.architecture.topology
    table, biases = (np.ascontiguousarray(array[0], np.int16) for array in net.of_layer(topology.table_layers[0]))
    ti = net.of_layer(topology.table_layers[1])[0][0] if topology.has_threats else np.empty((0, 0))
    threats = np.ascontiguousarray(ti, np.int8), threats_of(features, topology)
    return _accumulate(table, biases[0], features, *threats, round(topology.ft.weights.scale))


def headroom(lowest: int, highest: int) -> int:
    """Negative if the accumulator wraps."""
    return min(lowest - INT16.min, INT16.max - highest)
