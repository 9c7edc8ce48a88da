"""One tile of a whole batch's accumulator deltas, as float16, from which the listed rows gather their gradient.

A slot's are then one cache line, and the batch's 4 MB stay in the last-level cache. Reading a line from there costs a
third of what adding a delta to its row's gradient would.
"""

import numpy as np

from kernels.cpu import simd
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, Vec, load, peek, prefetch, store, zeros
from kernels.formulas import f32
from kernels.spec import TILE

KEPT = np.dtype(np.uint16 if simd.HAS_FLOAT16 else np.float32)
narrowed, widened = (simd.to_float16, simd.from_float16) if simd.HAS_FLOAT16 else (inline(lambda v: v),) * 2
FIRST_SCALE, SCALE_STEP, LARGEST = f32(2.0**80), f32(2.0**-4), f32(65504)
AHEAD = 64  # entries


@inline
def keep(kept: Memory, first: int, count: int, deltas: Memory, scale: float) -> float:
    """Appends a chunk's deltas, times the scale. That falls by powers of two, which round nothing, to hold them all."""
    sizes, before = zeros(np.float32, TILE), scale
    for k in range(count):
        delta = load(deltas, k * TILE, TILE)
        sizes = simd.larger(simd.magnitude(delta), sizes)
        store(kept, (first + k) * TILE, narrowed(delta * scale))
    while simd.largest(sizes) * scale > LARGEST:
        scale *= SCALE_STEP
    if scale != before:
        for slot in range(first):
            store(kept, slot * TILE, narrowed(widened(load(kept, slot * TILE, TILE)) * (scale / before)))
        for k in range(count):
            store(kept, (first + k) * TILE, narrowed(load(deltas, k * TILE, TILE) * scale))
    return scale


@inline
def gathered(kept: Memory, sorted_slots: Memory, first: int, end: int) -> Vec:
    """The sum over some entries, which come in fours."""
    even = odd = zeros(np.float32, TILE)
    for entry in range(first, end, 4):
        for k in range(4):
            prefetch(kept, peek(sorted_slots, entry + AHEAD + k) * TILE)
        for k in range(0, 4, 2):
            even += widened(load(kept, peek(sorted_slots, entry + k) * TILE, TILE))
            odd += widened(load(kept, peek(sorted_slots, entry + k + 1) * TILE, TILE))
    return even + odd
