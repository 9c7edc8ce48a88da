"""The small functions that several CPU kernels use."""

from collections.abc import Callable

import numpy as np

from kernels.cpu import simd
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, Vec, convert, load, peek, store, zeros
from kernels.formulas import JUST_UNDER_HALF

TILE_SPAN = 16
BLOCK = 128 if simd.HAS_AVX512 else 64  # eight registers of sums hide the latency of an FMA
STRIP = 16  # inputs of L1: all that a tile makes if it is paired, and otherwise half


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


def block_multiplier(outputs: int, multiply_add: Callable[[Vec, Vec, Vec], Vec]) -> Callable[..., Vec]:
    rows = BLOCK // outputs

    @inline
    def multiply_block(left: Memory, row_stride: int, step: int, right: Memory, depth: int, sums: Vec) -> Vec:
        """Adds a block of rows of the matrix product of `left` and right[depth][outputs]. `step` goes along a row."""
        for k in range(depth):
            row = simd.repeat(load(right, k * outputs, outputs), rows)
            sums = multiply_add(simd.broadcast_each(left, k * step, row_stride, rows, outputs), row, sums)
        return sums

    return multiply_block


@inline
def strip_row(l1_half: int, strip: int, strips: int) -> int:
    """The row of L1's weights at which a strip of one L1 half begins. Each output bucket ends in a row of biases."""
    return l1_half // 2 + (l1_half * strips + strip) * STRIP


@inline
def quantize(weight: Vec, scale: float) -> Vec:
    """round(weight * scale), half away from zero."""
    scaled = weight * scale
    return convert(scaled + simd.copysign(JUST_UNDER_HALF, scaled), np.int32)
