"""What threats add to the CPU's forward pass: the sums of TI's rows."""

from collections.abc import Callable

import numpy as np

from kernels.buffers import CHUNK, TILE
from kernels.cpu.pieces import TILE_SPAN
from kernels.cpu.simd import Memory, Vec, convert, inline, load, peek, prefetch, store, zeros
from kernels.cpu.threat_lists import AHEAD, ThreatInputs, list_of

WIDE_LANES = 4 * TILE  # int16; as many as AVX2's registers hold with ease
SUMS_STRIDE = (TILE_SPAN + 1) * TILE  # odd in cache lines, so that one tile's sums spread over the cache's sets
CHUNK_SUMS = CHUNK * SUMS_STRIDE


def threat_summer(lanes: int) -> Callable[..., None]:
    @inline
    def sum_threat_rows(
        out: Memory, table: Memory, width: int, columns: int, threats: ThreatInputs, first: int, end: int
    ) -> None:
        """Fills out[slot - first][column] from the int8 rows. Memory delivers them faster in long pieces."""
        for slot in range(first, end):
            (entries, length), (later, _) = list_of(threats, slot), list_of(threats, min(slot + 1, end - 1))
            for column in range(0, columns, lanes):
                sums = zeros(np.int16, lanes)
                for entry in range(length):
                    for line in range(0, lanes, 2 * TILE):
                        prefetch(table, peek(later, entry) * width + column + line)
                    sums += convert(load(table, peek(entries, entry) * width + column, lanes), np.int16)
                store(out, (slot - first) * SUMS_STRIDE + column, sums)

    return sum_threat_rows


@inline
def add_float_threat_rows(sums: Vec, table: Memory, threats: ThreatInputs, slot: int) -> Vec:
    """The float weights have no row for the filling."""
    entries, length = list_of(threats, slot)
    for entry in range(length):
        for line in range(2):
            prefetch(table, peek(entries, entry + AHEAD) * TILE + line * TILE // 2)
        sums += load(table, peek(entries, entry) * TILE, TILE)
    return sums
