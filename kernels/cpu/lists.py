"""The listed tables' lists on the CPU, and the sums of their rows. A run of slots has its lists end to end."""

from collections.abc import Callable

import numpy as np

from kernels.buffers import CHUNK, Batch
from kernels.cpu.blocks import TILE_SPAN
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, store, zeros
from kernels.spec import TILE

AHEAD = 24  # entries; beyond a run's end they are another's, stale or zero, and so still rows
WIDE_LANES = 4 * TILE  # int16; as many as AVX2's registers hold with ease
SUMS_STRIDE = (TILE_SPAN + 1) * TILE  # odd in cache lines, so that one tile's sums spread over the cache's sets
CHUNK_SUMS = CHUNK * SUMS_STRIDE

ListInputs = tuple[Memory, Memory, Memory]  # as `buffers.Lists`


def list_inputs(batch: Batch) -> ListInputs:
    """A net without lists gives other buffers of their type, which nothing reads."""
    rows, starts, lengths = batch.lists or (batch.slots,) * 3
    return rows, starts, lengths


@inline
def list_of(lists: ListInputs, slot: int) -> tuple[Memory, int]:
    return advance(lists[0], peek(lists[1], slot)), peek(lists[2], slot)


def listed_summer(lanes: int) -> Callable[..., None]:
    @inline
    def sum_listed_rows(
        out: Memory, table: Memory, width: int, columns: int, lists: ListInputs, first: int, end: int
    ) -> None:
        """Fills out[slot - first][column] from the int8 rows. Memory delivers them faster in long pieces."""
        for slot in range(first, end):
            (entries, length), (later, _) = list_of(lists, slot), list_of(lists, min(slot + 1, end - 1))
            for column in range(0, columns, lanes):
                sums = zeros(np.int16, lanes)
                for entry in range(length):
                    for line in range(0, lanes, 2 * TILE):
                        prefetch(table, peek(later, entry) * width + column + line)
                    sums += convert(load(table, peek(entries, entry) * width + column, lanes), np.int16)
                store(out, (slot - first) * SUMS_STRIDE + column, sums)

    return sum_listed_rows


@inline
def add_listed_floats(sums: Vec, table: Memory, lists: ListInputs, slot: int) -> Vec:
    """The float weights have no row for the filling."""
    entries, length = list_of(lists, slot)
    for entry in range(length):
        for line in range(2):
            prefetch(table, peek(entries, entry + AHEAD) * TILE + line * TILE // 2)
        sums += load(table, peek(entries, entry) * TILE, TILE)
    return sums
