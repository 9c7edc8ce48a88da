"""The threats of examples, on the host. Training never needs this: each device finds them by itself."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.support.compile_cache import compiled
from kernels.cpu.lists import write_list
from kernels.inputs.threats import INDEX_TABLES, LIST_WORDS, NO_THREAT
from kernels.spec import MAX_PIECES, MAX_THREATS, Topology


@compiled
def _list_threats(features: NDArray[np.uint16], pad: int, tables: NDArray[np.int64], rows: NDArray[np.uint16]) -> None:
    words = np.empty(LIST_WORDS, np.uint32)
    for perspective in range(len(rows)):
        length = write_list(features, perspective * MAX_PIECES, pad, tables, words, 0)
        for entry in range(length):
            rows[perspective, entry] = words[entry // 2] >> 16 * (entry % 2) & 0xFFFF


def threats_of(features: NDArray[np.uint16], topology: Topology) -> NDArray[np.uint16]:
    """TI's rows as [position][side][entry], filled up with NO_THREAT. A net without threats has no entries."""
    rows = np.full((2 * len(features), MAX_THREATS * topology.has_threats), NO_THREAT, np.uint16)
    if topology.has_threats:
        _list_threats(np.ascontiguousarray(features).reshape(-1), topology.ft.padding, INDEX_TABLES, rows)
    return rows.reshape(len(features), 2, rows.shape[1])
