"""The rows that examples have in each table, on the host. Training never needs this: each device finds its own."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudatrainer.support.compile_cache import cached_cpu_kernel
from kernels.buffers import Lists
from kernels.cpu.listed import list_rows
from kernels.inputs.listing import index_tables
from kernels.spec import MAX_PIECES, Topology


class _OnThisThread:
    def launch(self, kernel: Any, blocks: int, *arguments: object) -> None:
        cached_cpu_kernel(kernel)(np.array([0, blocks]), *arguments)

    def zero(self, buffer: np.ndarray) -> None:
        buffer.fill(0)


def rows_by_table(features: NDArray[np.uint16], topology: Topology) -> list[NDArray[np.uint32]]:
    """Each table's as [perspective][entry], in no certain order. Among them are numbers beyond its last row."""
    tables = [features.reshape(-1, MAX_PIECES).astype(np.uint32)]
    if not topology.has_lists:
        return tables
    lists = Lists.allocated(topology, len(tables[0]) // 2, np.zeros)
    list_rows(_OnThisThread(), topology, features.ravel(), index_tables(topology.input_sets), lists)
    rows, starts, lengths = map(np.asarray, lists)
    entries = np.arange(np.max(lengths, initial=0))
    found = rows[starts[:, None] + entries]
    found[entries >= lengths[:, None]] = topology.listed_starts[-1]
    return tables + [found - np.uint32(first) for first in topology.listed_starts[:-1]]  # an earlier table's wrap round
