"""The small functions that several CPU kernels use."""

import numpy as np

from kernels.cpu.simd import (
    HAS_AVX512,
    Memory,
    Vec,
    broadcast_each,
    convert,
    copysign,
    fma,
    inline,
    load,
    peek,
    repeat,
    store,
    zeros,
)
from kernels.formulas import JUST_UNDER_HALF
from kernels.limits import L1_OUTPUTS

TILE_SPAN = 16
BLOCK_ROWS = 8 if HAS_AVX512 else 4  # eight registers of sums hide the latency of an FMA
BLOCK = BLOCK_ROWS * L1_OUTPUTS


@inline
def tile_span(task: int, tiles: int) -> tuple[int, int, int]:
    """Splits a task's number into an item and a range of tiles. A thread that knows its next tile can prefetch it."""
    spans = (tiles + TILE_SPAN - 1) // TILE_SPAN
    first = task % spans * TILE_SPAN
    return task // spans, first, min(first + TILE_SPAN, tiles)


@inline
def read_entry(table: Memory, index: int) -> tuple[int, int, int]:
    """The first three fields of a group, a chunk or a segment."""
    return peek(table, 4 * index), peek(table, 4 * index + 1), peek(table, 4 * index + 2)


@inline
def fill_with_zeros(memory: Memory, first: int, count: int) -> None:
    """`count` is a multiple of 16."""
    for at in range(first, first + count, 16):
        store(memory, at, zeros(memory, 16))


@inline
def multiply_block(left: Memory, row_stride: int, step: int, right: Memory, depth: int) -> Vec:
    """BLOCK_ROWS rows of the matrix product of `left` and right[depth][L1_OUTPUTS]. `step` goes along a row."""
    sums = zeros(right, BLOCK)
    for k in range(depth):
        row = repeat(load(right, k * L1_OUTPUTS, L1_OUTPUTS), BLOCK_ROWS)
        sums = fma(broadcast_each(left, k * step, row_stride, BLOCK_ROWS, L1_OUTPUTS), row, sums)
    return sums


@inline
def l1_biases(l1: Memory, variant: int, inputs: int) -> Vec:
    return load(l1, (variant * (inputs + 1) + inputs) * L1_OUTPUTS, L1_OUTPUTS)


@inline
def quantize(weight: Vec, scale: float) -> Vec:
    """round(weight * scale), half away from zero."""
    scaled = weight * scale
    return convert(scaled + copysign(JUST_UNDER_HALF, scaled), np.int32)
