"""The backward pass on the CPU. The FT gradient is stored as [tile][slab][row][2][pair in tile]."""

import math

import numpy as np

from kernels.common import (
    BUCKET_ROWS,
    FT_ERROR_UNIT,
    FT_SCALE,
    GROUP,
    L1_BIAS_UNIT,
    L1_OUTPUTS,
    L1_SUM_UNIT,
    L2_BIAS_UNIT,
    L2_OUTPUTS,
    L2_SIZE,
    L2_WEIGHT_UNIT,
    L2_WEIGHTS,
    L3_BIAS_UNIT,
    L3_SIZE,
    L3_WEIGHT_UNIT,
    MAX_PIECES,
    PRODUCT_UNIT,
    TILE,
    TILE_PAIRS,
    Batch,
    Buffer,
    Layers,
    Shape,
    Stream,
    Workspace,
    ceil_div,
)
from kernels.cpu.forward import (
    BLOCK,
    BLOCK_ROWS,
    GROUP_INPUTS,
    GROUP_SUMS,
    TILE_SPAN,
    fill_with_zeros,
    gather_products,
    l1_biases,
    multiply_block,
    read_entry,
    tile_span,
)
from kernels.cpu.simd import (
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
    where,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel

HALF_WEIGHTS = L1_OUTPUTS * TILE_PAIRS
GROUP_L2 = GROUP * L2_OUTPUTS
FOUR_L2_ROWS = 4 * L2_OUTPUTS
MAX_VARIANTS = 16
MAX_CHUNK = Shape().chunk
TILE_L1_WEIGHTS = 2 * MAX_VARIANTS * HALF_WEIGHTS
CHUNK_ERRORS = (MAX_CHUNK + 1) * TILE
LENGTH_CLASSES = MAX_CHUNK // 4 + 1
LINE = 16  # floats
SLAB = BUCKET_ROWS * TILE


@inline
def _dequantize(mirror: Memory, at: int, unit: float) -> Vec:
    return convert(load(mirror, at, L2_OUTPUTS), np.float32) * unit


@inline
def _through_crelu(error: Vec, value: Vec) -> Vec:
    return where((value > 0) & (value < 1), error, 0)


@kernel
def _backpropagate_head(
    tasks: Memory,
    groups: Memory,
    slots: Memory,
    targets: Memory,
    sums: Memory,
    l1: Memory,
    l2: Memory,
    l3: Memory,
    l1_errors: Memory,
    slot_errors: Memory,
    losses: Memory,
    l2_parts: Memory,
    l3_parts: Memory,
    width: int,
) -> None:
    w2, w2_transposed = scratch(np.float32, L2_WEIGHTS), scratch(np.float32, L2_WEIGHTS)
    h1, h2 = scratch(np.float32, GROUP_SUMS), scratch(np.float32, GROUP_L2)
    errors1, errors2 = scratch(np.float32, GROUP_SUMS), scratch(np.float32, GROUP_L2)
    logits = scratch(np.float32, GROUP)
    fill_with_zeros(h1, 0, GROUP_SUMS)  # a last block reads past the group's end
    fill_with_zeros(errors2, 0, GROUP_L2)
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        for k in range(L2_WEIGHTS):
            w2[k] = np.float32(l2[variant * L2_SIZE + k]) * L2_WEIGHT_UNIT
            w2_transposed[k % L2_OUTPUTS * L1_OUTPUTS + k // L2_OUTPUTS] = w2[k]
        b1 = convert(l1_biases(l1, variant, width), np.float32) * L1_BIAS_UNIT
        b2 = _dequantize(l2, variant * L2_SIZE + L2_WEIGHTS, L2_BIAS_UNIT)
        w3 = _dequantize(l3, variant * L3_SIZE, L3_WEIGHT_UNIT)
        b3 = np.float32(l3[variant * L3_SIZE + L2_OUTPUTS]) * L3_BIAS_UNIT

        # Each stage takes the whole group, so that the positions' chains of dependent operations overlap.
        for p in range(count):
            z1 = fma(load(sums, (first + p) * L1_OUTPUTS, L1_OUTPUTS), L1_SUM_UNIT, b1)
            store(h1, p * L1_OUTPUTS, clamp(z1, 0, 1))
        for p in range(count):
            z2 = b2
            for k in range(L1_OUTPUTS):
                z2 = fma(load(w2, k * L2_OUTPUTS, L2_OUTPUTS), h1[p * L1_OUTPUTS + k], z2)
            store(h2, p * L2_OUTPUTS, clamp(z2, 0, 1))
            logits[p] = total(clamp(z2, 0, 1) * w3) + b3
        b2_gradient = w3_gradient = zeros(np.float32, L2_OUTPUTS)
        b3_gradient = loss = 0.0
        for p in range(count):
            score = 1 / (1 + math.exp(-np.float64(logits[p])))
            miss = score - targets[first + p]
            error3, active = 2 * miss * score * (1 - score), load(h2, p * L2_OUTPUTS, L2_OUTPUTS)
            error2 = _through_crelu(w3 * error3, active)
            store(errors2, p * L2_OUTPUTS, error2)
            loss, b3_gradient = loss + miss * miss, b3_gradient + error3
            w3_gradient, b2_gradient = fma(active, error3, w3_gradient), b2_gradient + error2
        for k in range(0, L1_OUTPUTS, 4):
            rows = zeros(np.float32, FOUR_L2_ROWS)
            for p in range(count):
                error2 = load(errors2, p * L2_OUTPUTS, L2_OUTPUTS)
                rows = fma(spread(h1, p * L1_OUTPUTS + k, 1, 4, L2_OUTPUTS), repeat(error2, 4), rows)
            store(l2_parts, group * L2_SIZE + k * L2_OUTPUTS, rows)
        for p in range(0, count, BLOCK_ROWS):
            errors = multiply_block(errors2, p * L2_OUTPUTS, L2_OUTPUTS, 1, w2_transposed, 0, L2_OUTPUTS)
            store(errors1, p * L1_OUTPUTS, _through_crelu(errors, load(h1, p * L1_OUTPUTS, BLOCK)))
        for p in range(count):
            error1 = load(errors1, p * L1_OUTPUTS, L1_OUTPUTS)
            store(l1_errors, (first + p) * L1_OUTPUTS, error1)
            for side in range(2):
                store(slot_errors, peek(slots, 2 * (first + p) + side) * L1_OUTPUTS, error1)

        losses[group] += loss
        store(l2_parts, group * L2_SIZE + L2_WEIGHTS, b2_gradient)
        store(l3_parts, group * L3_SIZE, w3_gradient)
        l3_parts[group * L3_SIZE + L2_OUTPUTS] = b3_gradient


def backpropagate_head(stream: Stream, batch: Batch, mirrors: Layers[Buffer], work: Workspace) -> None:
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *mirrors[1:]
    outputs = work.l1_errors, work.slot_errors, work.losses, *work.gradients[2:]
    stream.launch(_backpropagate_head, batch.counts.groups, *inputs, *outputs, batch.shape.width)


@kernel
def _sum_l1_gradient(
    tasks: Memory,
    groups: Memory,
    slots: Memory,
    accumulators: Memory,
    errors: Memory,
    parts: Memory,
    slot_count: int,
    width: int,
) -> None:
    products = scratch(np.float32, GROUP_INPUTS)
    for group in claimed(tasks):
        _, first, count = read_entry(groups, group)
        bias_gradient = zeros(np.float32, L1_OUTPUTS)
        for position in range(first, first + count):
            bias_gradient += load(errors, position * L1_OUTPUTS, L1_OUTPUTS)
        store(parts, (group * (width + 1) + width) * L1_OUTPUTS, bias_gradient)
        for tile in range(width // TILE):
            gather_products(products, accumulators, tile, slots, first, count, slot_count, 0)
            for k in range(0, TILE, BLOCK_ROWS):
                sums = multiply_block(products, k, 1, TILE, errors, first * L1_OUTPUTS, count)
                row = k // TILE_PAIRS * (width // 2) + tile * TILE_PAIRS + k % TILE_PAIRS
                store(parts, (group * (width + 1) + row) * L1_OUTPUTS, sums * PRODUCT_UNIT)


def sum_l1_gradient(stream: Stream, batch: Batch, work: Workspace) -> None:
    buffers = batch.groups, batch.slots, work.accumulators, work.l1_errors, work.gradients.l1
    stream.launch(_sum_l1_gradient, batch.counts.groups, *buffers, 2 * batch.counts.positions, batch.shape.width)


@kernel
def _plan_chunks(
    tasks: Memory,
    chunks: Memory,
    features: Memory,
    plans: Memory,
    plan_bytes: Memory,
    plan_words: int,
    no_slot: int,
    pad: int,
) -> None:
    """Two counting sorts: the rows by the length of their lists, and the entries by row."""
    lengths, next_byte = scratch(np.int64, BUCKET_ROWS), scratch(np.int64, BUCKET_ROWS)
    next_rank, next_word = scratch(np.int64, LENGTH_CLASSES), scratch(np.int64, LENGTH_CLASSES)
    for chunk in claimed(tasks):
        plan, first = chunk * plan_words, peek(chunks, 2 * chunk) * MAX_PIECES
        entries = peek(chunks, 2 * chunk + 1) * MAX_PIECES
        first_row = peek(features, first) // BUCKET_ROWS * BUCKET_ROWS
        fill_with_zeros(lengths, 0, BUCKET_ROWS)
        for entry in range(entries):
            feature = peek(features, first + entry)
            if feature != pad:
                lengths[feature - first_row] += 1

        for quads in range(LENGTH_CLASSES):
            next_rank[quads] = 0
        for row in range(BUCKET_ROWS):
            next_rank[(lengths[row] + 3) // 4] += 1
        rows = BUCKET_ROWS - next_rank[0]
        rank, word = 1, 1 + rows
        for quads in range(LENGTH_CLASSES - 1, 0, -1):
            members = next_rank[quads]
            next_rank[quads], next_word[quads] = rank, word
            rank, word = rank + members, word + members * quads
        plans[plan] = rows | word << 16

        for row in range(BUCKET_ROWS):
            quads = (lengths[row] + 3) // 4
            if quads:
                plans[plan + next_rank[quads]] = row | quads << 10 | next_word[quads] << 16
                next_byte[row] = 4 * (plan + next_word[quads])
                next_rank[quads] += 1
                next_word[quads] += quads
                plans[plan + next_word[quads] - 1] = no_slot * 0x01010101
        for entry in range(entries):
            feature = peek(features, first + entry)
            if feature != pad:
                plan_bytes[next_byte[feature - first_row]] = entry // MAX_PIECES
                next_byte[feature - first_row] += 1


def prepare_ft_gradient(stream: Stream, batch: Batch, work: Workspace) -> None:
    # The clear is left to the task that owns a slab: that way it brings the slab into the right cache.
    shape = batch.shape
    buffers = batch.chunks, batch.features, work.plans, work.plans.view(np.uint8)
    stream.launch(_plan_chunks, batch.counts.chunks, *buffers, shape.plan_words, shape.chunk, shape.padding)


@inline
def _transpose_l1_tile(weights: Memory, l1: Memory, tile: int, width: int) -> None:
    """Fills weights[half][output][pair in tile]."""
    for half in range(2 * l1.size // ((width + 1) * L1_OUTPUTS)):
        first = (half // 2 * (width + 1) + half % 2 * (width // 2) + tile * TILE_PAIRS) * L1_OUTPUTS
        for pair in range(TILE_PAIRS):
            for output in range(L1_OUTPUTS):
                weight = np.float32(peek(l1, first + pair * L1_OUTPUTS + output))
                weights[half * HALF_WEIGHTS + output * TILE_PAIRS + pair] = weight * FT_ERROR_UNIT


@inline
def _product_errors(weights: Vec, slot_errors: Memory, slot: int) -> Vec:
    """`weights` is [output][pair in tile]. Two chains of multiply-adds, so that one hides the other's latency."""
    at = slot * L1_OUTPUTS
    sums = part(weights, 0, TILE) * spread(slot_errors, at, 1, 2, TILE_PAIRS)
    sums = fma(part(weights, 32, TILE), spread(slot_errors, at + 2, 1, 2, TILE_PAIRS), sums)
    sums = fma(part(weights, 64, TILE), spread(slot_errors, at + 4, 1, 2, TILE_PAIRS), sums)
    sums = fma(part(weights, 96, TILE), spread(slot_errors, at + 6, 1, 2, TILE_PAIRS), sums)
    sums = fma(part(weights, 128, TILE), spread(slot_errors, at + 8, 1, 2, TILE_PAIRS), sums)
    sums = fma(part(weights, 160, TILE), spread(slot_errors, at + 10, 1, 2, TILE_PAIRS), sums)
    sums = fma(part(weights, 192, TILE), spread(slot_errors, at + 12, 1, 2, TILE_PAIRS), sums)
    sums = fma(part(weights, 224, TILE), spread(slot_errors, at + 14, 1, 2, TILE_PAIRS), sums)
    return part(sums, 0, TILE_PAIRS) + part(sums, TILE_PAIRS, TILE_PAIRS)


@inline
def _accumulator_error(product_error: Vec, own: Vec, partner: Vec) -> Vec:
    is_open = own - 1 < FT_SCALE - 1  # 0 < own < 255, in wrapping bytes
    return where(is_open, product_error * convert(partner, np.float32), 0)


@inline
def _write_errors(
    errors: Memory,
    count: int,
    halves: Memory,
    weights: Memory,
    slot_errors: Memory,
    accumulators: Memory,
    wanted: Memory,
) -> None:
    """A chunk's accumulator errors. Meanwhile it prefetches `wanted`, a line a slot."""
    slot = 0
    while slot < count:
        half = peek(halves, slot)
        half_weights = load(weights, half * HALF_WEIGHTS, HALF_WEIGHTS)  # in registers while the half stays
        while slot < count and peek(halves, slot) == half:
            prefetch(accumulators, (slot + MAX_CHUNK) * TILE)
            prefetch(wanted, slot * LINE)
            product_errors = _product_errors(half_weights, slot_errors, slot)
            firsts = load(accumulators, slot * TILE, TILE_PAIRS)
            seconds = load(accumulators, slot * TILE + TILE_PAIRS, TILE_PAIRS)
            store(errors, slot * TILE, _accumulator_error(product_errors, firsts, seconds))
            store(errors, slot * TILE + TILE_PAIRS, _accumulator_error(product_errors, seconds, firsts))
            slot += 1


@inline
def _add_planned_rows(slab: Memory, errors: Memory, plan: Memory) -> None:
    for rank in range(peek(plan, 0) & 0xFFFF):
        descriptor = peek(plan, 1 + rank)
        row, word = (descriptor & 0x3FF) * TILE, descriptor >> 16
        end = word + (descriptor >> 10 & 0x3F)
        sums = load(slab, row, TILE)
        while word < end:
            quad = peek(plan, word)
            a, b = load(errors, (quad & 255) * TILE, TILE), load(errors, (quad >> 8 & 255) * TILE, TILE)
            c, d = load(errors, (quad >> 16 & 255) * TILE, TILE), load(errors, (quad >> 24) * TILE, TILE)
            sums += a + b + c + d
            word += 1
        store(slab, row, sums)


@kernel
def _sum_ft_gradient(
    tasks: Memory,
    segments: Memory,
    chunks: Memory,
    halves: Memory,
    plans: Memory,
    accumulators: Memory,
    slot_errors: Memory,
    l1: Memory,
    slabs: Memory,
    slot_count: int,
    width: int,
    plan_words: int,
    no_slot: int,
) -> None:
    """A task is one segment in a few tiles. A chunk's errors never leave the L1 cache."""
    weights, errors = scratch(np.float32, TILE_L1_WEIGHTS), scratch(np.float32, CHUNK_ERRORS)
    fill_with_zeros(errors, no_slot * TILE, TILE)
    tiles = width // TILE
    for task in claimed(tasks):
        segment, first_tile, end_tile = tile_span(task, tiles)
        slab_number, first_chunk, chunk_count = read_entry(segments, segment)
        for tile in range(first_tile, end_tile):
            slab = advance(slabs, tile * (slabs.size // tiles) + slab_number * SLAB)
            fill_with_zeros(slab, 0, SLAB)
            _transpose_l1_tile(weights, l1, tile, width)
            for k in range(chunk_count):
                first, count = peek(chunks, 2 * (first_chunk + k)), peek(chunks, 2 * (first_chunk + k) + 1)
                next_slab = advance(slab, slabs.size // tiles + min(k * MAX_CHUNK * LINE, SLAB - MAX_CHUNK * LINE))
                sources = advance(slot_errors, first * L1_OUTPUTS)
                gates = advance(accumulators, (tile * slot_count + first) * TILE)
                _write_errors(errors, count, advance(halves, first), weights, sources, gates, next_slab)
                _add_planned_rows(slab, errors, advance(plans, (first_chunk + k) * plan_words))


def sum_ft_gradient(stream: Stream, batch: Batch, l1_mirror: Buffer, work: Workspace) -> None:
    shape = batch.shape
    assert shape.variants <= MAX_VARIANTS
    tasks = batch.counts.segments * ceil_div(shape.tiles, TILE_SPAN)
    lists = batch.segments, batch.chunks, batch.halves, work.plans
    values = work.accumulators, work.slot_errors, l1_mirror, work.gradients.ft
    sizes = 2 * batch.counts.positions, shape.width, shape.plan_words, shape.chunk
    stream.launch(_sum_ft_gradient, tasks, *lists, *values, *sizes)
