"""The forward pass on the CPU. Accumulators are stored as [tile][slot][2][pair in tile]."""

import numpy as np

from kernels.common import (
    BUCKET_ROWS,
    FT_SCALE,
    GROUP,
    HIDDEN_MAX,
    HIDDEN_SHIFT,
    L1_OUTPUTS,
    L2_OUTPUTS,
    L2_SIZE,
    L2_WEIGHTS,
    L3_SIZE,
    MAX_PIECES,
    PRODUCT_SHIFT,
    TILE,
    TILE_PAIRS,
    Batch,
    Buffer,
    Layers,
    Stream,
    ceil_div,
)
from kernels.cpu.simd import (
    HAS_AVX512,
    Memory,
    Vec,
    advance,
    clamp,
    convert,
    fma,
    inline,
    load,
    part,
    peek,
    prefetch,
    repeat,
    scratch,
    spread,
    store,
    total,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel

TILE_SPAN = 8
BLOCK_ROWS = 8 if HAS_AVX512 else 4  # eight registers of sums hide the latency of an FMA
BLOCK = BLOCK_ROWS * L1_OUTPUTS
GROUP_INPUTS = GROUP * TILE
GROUP_SUMS = GROUP * L1_OUTPUTS
TILE_WEIGHTS = TILE * L1_OUTPUTS


@inline
def tile_span(task: int, tiles: int) -> tuple[int, int, int]:
    """Splits a task's number into an item and a range of tiles. A thread that knows its next tile can prefetch it."""
    spans = (tiles + TILE_SPAN - 1) // TILE_SPAN
    first = task % spans * TILE_SPAN
    return task // spans, first, min(first + TILE_SPAN, tiles)


@inline
def read_entry(table: Memory, index: int) -> tuple[int, int, int]:
    """The first three fields of a group or a segment."""
    return peek(table, 4 * index), peek(table, 4 * index + 1), peek(table, 4 * index + 2)


@inline
def _sum_rows(table: Memory, features: Memory, pad: int) -> Vec:
    sums = load(table, (pad - 1) * TILE, TILE)
    for entry in range(0, MAX_PIECES, 4):
        if peek(features, entry) == pad:
            break
        for k in range(4):
            sums += load(table, peek(features, entry + k) * TILE, TILE)
    return sums


@kernel
def _accumulate(
    tasks: Memory,
    segments: Memory,
    chunks: Memory,
    features: Memory,
    mirror: Memory,
    out: Memory,
    slots: int,
    tiles: int,
    pad: int,
) -> None:
    """A task is one segment in a few tiles. While it works from its bucket's rows in one, it prefetches the next's."""
    for task in claimed(tasks):
        segment, first_tile, end_tile = tile_span(task, tiles)
        _, first_chunk, chunk_count = read_entry(segments, segment)
        if chunk_count == 0:
            continue
        first, last_chunk = peek(chunks, 2 * first_chunk), first_chunk + chunk_count - 1
        end = peek(chunks, 2 * last_chunk) + peek(chunks, 2 * last_chunk + 1)
        rows_a_slot = min(BUCKET_ROWS // (end - first) + 1, 4)  # a rare bucket uses few of its rows
        for tile in range(first_tile, end_tile):
            table = advance(mirror, tile * (pad + 1) * TILE)
            upcoming, row = advance(table, (pad + 1 + peek(segments, 4 * segment + 3) * BUCKET_ROWS) * TILE), 0
            for slot in range(first, end):
                if row < BUCKET_ROWS:
                    for _ in range(rows_a_slot):
                        prefetch(upcoming, row * TILE)
                        row += 1
                at = (tile * slots + slot) * TILE
                prefetch(out, at + 32 * TILE)
                sums = _sum_rows(table, advance(features, slot * MAX_PIECES), pad)
                store(out, at, convert(clamp(sums, 0, FT_SCALE), np.uint8))


def accumulate(stream: Stream, batch: Batch, ft_mirror: Buffer, accumulators: Buffer) -> None:
    shape, lists = batch.shape, (batch.segments, batch.chunks, batch.features)
    tasks, sizes = batch.counts.segments * ceil_div(shape.tiles, TILE_SPAN), (shape.tiles, shape.padding)
    stream.launch(_accumulate, tasks, *lists, ft_mirror, accumulators, 2 * batch.counts.positions, *sizes)


@inline
def gather_products(
    products: Memory,
    accumulators: Memory,
    tile: int,
    slots: Memory,
    first: int,
    count: int,
    slot_count: int,
    shift: int,
) -> None:
    """Fills products[position][side][pair] for one tile of a group."""
    for k in range(2 * count):
        at = (tile * slot_count + peek(slots, 2 * first + k)) * TILE
        prefetch(accumulators, at + slot_count * TILE)
        firsts = convert(load(accumulators, at, TILE_PAIRS), np.uint16)
        seconds = convert(load(accumulators, at + TILE_PAIRS, TILE_PAIRS), np.uint16)
        store(products, k * TILE_PAIRS, convert(convert(firsts * seconds, np.int32) >> shift, np.float32))


@inline
def multiply_block(left: Memory, at: int, row_stride: int, step: int, right: Memory, right_at: int, depth: int) -> Vec:
    """BLOCK_ROWS rows of the matrix product of `left` and right[depth][L1_OUTPUTS]."""
    sums = zeros(np.float32, BLOCK)
    for k in range(depth):
        row = repeat(load(right, right_at + k * L1_OUTPUTS, L1_OUTPUTS), BLOCK_ROWS)
        sums = fma(spread(left, at + k * step, row_stride, BLOCK_ROWS, L1_OUTPUTS), row, sums)
    return sums


@inline
def _add_tile(sums: Memory, products: Memory, count: int, l1: Memory, variant: int, tile: int, width: int) -> None:
    """Adds one tile's share to a group's L1 sums. The engine's products keep that share exact in float32."""
    weights = scratch(np.float32, TILE_WEIGHTS)
    for k in range(TILE):
        row = variant * (width + 1) + k // TILE_PAIRS * (width // 2) + tile * TILE_PAIRS + k % TILE_PAIRS
        store(weights, k * L1_OUTPUTS, convert(load(l1, row * L1_OUTPUTS, L1_OUTPUTS), np.float32))
    for position in range(0, count, BLOCK_ROWS):
        share = multiply_block(products, position * TILE, TILE, 1, weights, 0, TILE)
        before = load(sums, position * L1_OUTPUTS, BLOCK)
        store(sums, position * L1_OUTPUTS, before + convert(share, before))


@inline
def fill_with_zeros(memory: Memory, first: int, count: int) -> None:
    """`count` is a multiple of 16."""
    for at in range(first, first + count, 16):
        store(memory, at, zeros(memory, 16))


@kernel
def _sum_l1(
    tasks: Memory,
    groups: Memory,
    slots: Memory,
    accumulators: Memory,
    mirror: Memory,
    out: Memory,
    slot_count: int,
    width: int,
    shift: int,
) -> None:
    products, sums = scratch(np.float32, GROUP_INPUTS), scratch(out, GROUP_SUMS)
    fill_with_zeros(products, 0, GROUP_INPUTS)  # a last block reads past the group's end
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        fill_with_zeros(sums, 0, GROUP_SUMS)
        for tile in range(width // TILE):
            gather_products(products, accumulators, tile, slots, first, count, slot_count, shift)
            _add_tile(sums, products, count, mirror, variant, tile, width)
        for k in range(count):
            store(out, (first + k) * L1_OUTPUTS, load(sums, k * L1_OUTPUTS, L1_OUTPUTS))


def sum_l1(stream: Stream, batch: Batch, accumulators: Buffer, mirror: Buffer, sums: Buffer) -> None:
    shift = PRODUCT_SHIFT if sums.dtype == np.int32 else 0
    sizes = 2 * batch.counts.positions, batch.shape.width, shift
    stream.launch(_sum_l1, batch.counts.groups, batch.groups, batch.slots, accumulators, mirror, sums, *sizes)


@inline
def _l2_sums(h1: Vec, l2: Memory, variant: int) -> Vec:
    inputs = scratch(l2, L1_OUTPUTS)
    store(inputs, 0, h1)
    sums = load(l2, variant * L2_SIZE + L2_WEIGHTS, L2_OUTPUTS)
    for k in range(L1_OUTPUTS):
        sums += load(l2, variant * L2_SIZE + k * L2_OUTPUTS, L2_OUTPUTS) * inputs[k]
    return sums


@inline
def _l3_sum(h2: Vec, l3: Memory, variant: int) -> float:
    return total(h2 * load(l3, variant * L3_SIZE, L2_OUTPUTS)) + l3[variant * L3_SIZE + L2_OUTPUTS]


@inline
def l1_biases(l1: Memory, variant: int, width: int) -> Vec:
    return load(l1, (variant * (width + 1) + width) * L1_OUTPUTS, L1_OUTPUTS)


@kernel
def _score_packed(
    tasks: Memory, groups: Memory, sums: Memory, l1: Memory, l2: Memory, l3: Memory, raw: Memory, width: int
) -> None:
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        for position in range(first, first + count):
            z1 = load(sums, position * L1_OUTPUTS, L1_OUTPUTS) + l1_biases(l1, variant, width)
            z2 = _l2_sums(clamp(z1 >> HIDDEN_SHIFT, 0, HIDDEN_MAX), l2, variant)
            raw[position] = _l3_sum(clamp(z2 >> HIDDEN_SHIFT, 0, HIDDEN_MAX), l3, variant)


@kernel
def _score_float(
    tasks: Memory, groups: Memory, sums: Memory, l1: Memory, l2: Memory, l3: Memory, logits: Memory, width: int
) -> None:
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        for position in range(first, first + count):
            z1 = load(sums, position * L1_OUTPUTS, L1_OUTPUTS) + l1_biases(l1, variant, width)
            logits[position] = _l3_sum(clamp(_l2_sums(clamp(z1, 0, 1), l2, variant), 0, 1), l3, variant)


def score(stream: Stream, batch: Batch, sums: Buffer, layers: Layers[Buffer], outputs: Buffer) -> None:
    chosen = _score_packed if sums.dtype == np.int32 else _score_float
    stream.launch(chosen, batch.counts.groups, batch.groups, sums, *layers[1:], outputs, batch.shape.width)


@kernel
def _sum_l1_float(
    tasks: Memory,
    groups: Memory,
    slots: Memory,
    features: Memory,
    ft: Memory,
    l1: Memory,
    out: Memory,
    width: int,
    inputs: int,
) -> None:
    products, sums = scratch(np.float32, GROUP_INPUTS), scratch(np.float32, GROUP_SUMS)
    fill_with_zeros(products, 0, GROUP_INPUTS)
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        fill_with_zeros(sums, 0, GROUP_SUMS)
        for tile in range(width // TILE):
            table = tile * (inputs + BUCKET_ROWS + 1)
            for k in range(2 * count):
                accumulator = load(ft, (table + inputs + BUCKET_ROWS) * TILE, TILE)
                for entry in range(MAX_PIECES):
                    feature = peek(features, peek(slots, 2 * first + k) * MAX_PIECES + entry)
                    if feature >= inputs:
                        break
                    shared = load(ft, (table + inputs + feature % BUCKET_ROWS) * TILE, TILE)
                    accumulator += load(ft, (table + feature) * TILE, TILE) + shared
                active = clamp(accumulator, 0, 1)
                store(products, k * TILE_PAIRS, part(active, 0, TILE_PAIRS) * part(active, TILE_PAIRS, TILE_PAIRS))
            _add_tile(sums, products, count, l1, variant, tile, width)
        for k in range(count):
            store(out, (first + k) * L1_OUTPUTS, load(sums, k * L1_OUTPUTS, L1_OUTPUTS))


def sum_l1_float(stream: Stream, batch: Batch, weights: Layers[Buffer], sums: Buffer) -> None:
    lists, sizes = (batch.groups, batch.slots, batch.features), (batch.shape.width, batch.shape.inputs)
    stream.launch(_sum_l1_float, batch.counts.groups, *lists, weights.ft, weights.l1, sums, *sizes)
