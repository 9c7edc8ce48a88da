"""The threat lists on the CPU, and the sums of their rows. A run of slots has its lists end to end."""

from collections.abc import Callable

import numpy as np

from kernels.buffers import CHUNK, Batch
from kernels.cpu import simd
from kernels.cpu.blocks import TILE_SPAN
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, store, zeros
from kernels.inputs.threats import threat_lister
from kernels.spec import TILE

AHEAD = 24  # entries; beyond a run's end they are another's, stale or zero, and so still rows
WIDE_LANES = 4 * TILE  # int16; as many as AVX2's registers hold with ease
SUMS_STRIDE = (TILE_SPAN + 1) * TILE  # odd in cache lines, so that one tile's sums spread over the cache's sets
CHUNK_SUMS = CHUNK * SUMS_STRIDE

write_list = threat_lister(inline, simd.popcount)

ThreatInputs = tuple[Memory, Memory, Memory]  # the entries as uint16, and each slot's first word and length


def threat_inputs(batch: Batch) -> ThreatInputs:
    """A net without threats gives other buffers of these types, which nothing reads."""
    if batch.threats is None:
        return batch.features, batch.slots, batch.slots
    return batch.threats.words.view(np.uint16), batch.threats.starts, batch.threats.lengths


@inline
def list_of(threats: ThreatInputs, slot: int) -> tuple[Memory, int]:
    return advance(threats[0], 2 * peek(threats[1], slot)), peek(threats[2], slot)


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
