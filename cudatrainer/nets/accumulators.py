"""A packed net's accumulators on the host, with how far they reach before they wrap or are clamped."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.listed_rows import rows_by_table
from cudatrainer.nets.model import PackedNet
from cudatrainer.support.compile_cache import compiled


@compiled
def _add_rows(sums: NDArray[np.int32], table: NDArray[np.signedinteger], lists: NDArray[np.uint32]) -> None:
    for perspective in range(len(lists)):
        for entry in range(lists.shape[1]):
            row = lists[perspective, entry]
            if row < len(table):
                for column in range(table.shape[1]):
                    sums[perspective, column] += table[row, column]


def accumulate(
    net: PackedNet, features: NDArray[np.uint16]
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """The clamped accumulators, and each column's lowest and highest sum."""
    topology = net.architecture.topology
    sums = np.tile(net.of_layer(topology.table_layers[0])[1][0].astype(np.int32), (2 * len(features), 1))
    for layer, lists in zip(topology.table_layers, rows_by_table(features, topology), strict=True):
        _add_rows(sums, np.ascontiguousarray(net[layer.weights.name][0]), lists)
    clamped = sums.astype(np.int16).clip(0, topology.whole_top).astype(np.int32)
    return clamped.reshape(len(features), 2, -1), sums.min(axis=0), sums.max(axis=0)
