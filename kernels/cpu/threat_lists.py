"""The threat lists on the CPU. A run of slots has its lists end to end."""

import numpy as np

from kernels.buffers import Batch, Buffer
from kernels.cpu.simd import Memory, advance, inline, peek, popcount
from kernels.threat_index import threat_lister

AHEAD = 24  # entries; beyond a run's end they are another's, stale or zero, and so still rows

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
