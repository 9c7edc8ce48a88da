"""A batch's accumulator deltas as float16, [tile][slot][column], from which the listed rows gather their gradient.

A slot's share of a tile is then one cache line, and the tile's 4 MB stay in the last-level cache. Reading a line from
there costs less than adding a delta to its row's gradient would.
"""

from typing import TypeAlias

import numpy as np

from kernels.buffers import Batch, Buffer, Workspace
from kernels.cpu import simd
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, Vec, advance, load, peek, prefetch, store, zeros
from kernels.cpu.tasks import claimed, kernel
from kernels.formulas import f32
from kernels.launchers import LaunchStream
from kernels.spec import TILE
from kernels.units import TINY

KEPT = np.dtype(np.uint16 if simd.HAS_FLOAT16 else np.float32)
narrowed, widened = (simd.to_float16, simd.from_float16) if simd.HAS_FLOAT16 else (inline(lambda v: v),) * 2
LARGEST = f32(60000)  # a little below the largest float16
AHEAD = 64  # entries

Kept: TypeAlias = tuple[Memory, Memory]  # the deltas, and their one scale. A scale of 0 means that none are kept
NOT_KEPT = np.zeros(1, KEPT), np.zeros(1, np.float32)


@inline
def _largest_size(values: Memory, first: int, end: int) -> float:
    whole, sizes = end - (end - first) % TILE, zeros(np.float32, TILE)
    for at in range(first, whole, TILE):
        sizes = simd.larger(simd.magnitude(simd.convert(load(values, at, TILE), np.float32)), sizes)
    for at in range(whole, end):
        sizes = simd.larger(sizes, abs(f32(peek(values, at))))
    return simd.largest(sizes)


@kernel
def _choose_scale(
    tasks: Memory, deltas: Memory, l1: Memory, scale: Memory, shape: tuple[int, int], slope: float, penalty: float
) -> None:
    """There is one task. float16 keeps its digits over 30 powers of two, so a loose bound will do."""
    (rows, outputs), weight = shape, f32(0)
    for _ in claimed(tasks):
        for first in range(0, l1.size, rows * outputs):  # an output bucket's last row has its biases
            weight = max(weight, _largest_size(l1, first, first + (rows - 1) * outputs))
        bound = max(outputs * _largest_size(deltas, 0, deltas.size) * weight * slope + penalty, TINY)
        # A power of two rounds the deltas alike on every rank, although each has its own weights and so its own bound.
        scale[0] = np.exp2(np.floor(np.log2(LARGEST / bound)))


def kept_of(work: Workspace) -> Kept:
    return (work.listed.deltas.view(KEPT), work.listed.scales) if work.listed else NOT_KEPT


def choose_scale(stream: LaunchStream, batch: Batch, l1_weights: Buffer, work: Workspace) -> None:
    if work.listed:
        l1, form = work.l1, work.l1.form
        bounds = f32(l1.slope_unit * form.largest_factor), f32(l1.penalty_slope * form.largest_factor)
        deltas, shape = work.l1_deltas[: batch.counts.positions * form.outputs], batch.topology.dense_layers[0].padded
        stream.launch(_choose_scale, 1, deltas, l1_weights, work.listed.scales, shape, *bounds)


@inline
def kept_tile(kept: Kept, tile: int, slots: int) -> tuple[Memory, float]:
    """Each tile ends in one more slot, whose deltas are 0."""
    return advance(kept[0], tile * (slots + 1) * TILE), peek(kept[1], 0)


@inline
def fetched_tile(kept: Kept, tile: int, slots: int) -> tuple[Memory, float]:
    """Ready for gathering. Memory delivers its lines much faster in order than as the rows ask for them."""
    lines, scale = kept_tile(kept, tile, slots)
    for slot in range(slots):
        simd.touch(lines, slot * TILE)
    store(lines, slots * TILE, zeros(lines, TILE))
    return lines, scale


@inline
def keep(tile: tuple[Memory, float], first: int, count: int, deltas: Memory) -> None:
    """Those of a chunk."""
    lines, scale = tile
    for k in range(count if scale else 0):
        simd.store_past_cache(lines, (first + k) * TILE, narrowed(load(deltas, k * TILE, TILE) * scale))


@inline
def gathered(lines: Memory, sorted_slots: Memory, first: int, end: int) -> Vec:
    """The sum over some entries, which come in fours."""
    even = odd = zeros(np.float32, TILE)
    for entry in range(first, end, 4):
        for k in range(4):
            prefetch(lines, peek(sorted_slots, entry + AHEAD + k) * TILE)
        for k in range(0, 4, 2):
            even += widened(load(lines, peek(sorted_slots, entry + k) * TILE, TILE))
            odd += widened(load(lines, peek(sorted_slots, entry + k + 1) * TILE, TILE))
    return even + odd
