"""The threat lists on the CPU, and the sums of their rows. A run of slots has its lists end to end."""

import numpy as np

from kernels.buffers import TILE, Batch, Buffer
from kernels.cpu.simd import Memory, Vec, advance, convert, inline, load, peek, popcount, prefetch
from kernels.threat_index import threat_lister

RUN = 224  # slots
AHEAD = 24  # entries; beyond a run's end they are stale or zero, and so still rows

write_list = threat_lister(inline, popcount)

ThreatInputs = tuple[Memory, Memory, Memory]  # the entries as uint16, and each slot's first word and length


def threat_inputs(batch: Batch, ti: Buffer | None, like: Buffer) -> tuple[ThreatInputs, Buffer]:
    """The lists and the table. A net without threats gives others of their types, which nothing reads."""
    if batch.threats is None or ti is None:
        return (batch.features, batch.slots, batch.slots), like
    return (batch.threats.words.view(np.uint16), batch.threats.starts, batch.threats.lengths), ti


@inline
def list_of(threats: ThreatInputs, slot: int) -> tuple[Memory, int]:
    return advance(threats[0], 2 * peek(threats[1], slot)), peek(threats[2], slot)


@inline
def add_threat_rows(sums: Vec, table: Memory, threats: ThreatInputs, slot: int) -> Vec:
    """Of one tile, from int8. Going by fours makes the loop's end easier to predict."""
    entries, length = list_of(threats, slot)
    for entry in range(0, length, 4):
        for k in range(4):
            prefetch(table, peek(entries, entry + k + AHEAD) * TILE)
            sums += convert(load(table, peek(entries, entry + k) * TILE, TILE), np.int16)
    return sums


@inline
def add_float_threat_rows(sums: Vec, table: Memory, threats: ThreatInputs, slot: int) -> Vec:
    """The float weights have no row for the filling."""
    entries, length = list_of(threats, slot)
    for entry in range(length):
        for line in range(2):
            prefetch(table, peek(entries, entry + AHEAD) * TILE + line * TILE // 2)
        sums += load(table, peek(entries, entry) * TILE, TILE)
    return sums
