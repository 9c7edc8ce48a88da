"""The backward pass on the CPU. The FT gradient is stored as [tile][slab][row][half][pair in tile]."""

import math

import numpy as np

from kernels.common import (
    BUCKET_ROWS,
    FT_ERROR_UNIT,
    FT_SCALE,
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
)
from kernels.cpu.forward import (
    BLOCK_ROWS,
    GROUP_INPUTS,
    fill_with_zeros,
    gather_products,
    l1_biases,
    multiply_block,
    read_group,
)
from kernels.cpu.simd import (
    Memory,
    Vec,
    clamp,
    convert,
    fma,
    inline,
    load,
    peek,
    prefetch,
    scratch,
    store,
    total,
    where,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel

SIDE_WEIGHTS = L1_OUTPUTS * TILE_PAIRS
MAX_VARIANTS = 16
MAX_CHUNK = Shape().chunk
TILE_L1_WEIGHTS = 2 * MAX_VARIANTS * SIDE_WEIGHTS
CHUNK_ERRORS = (MAX_CHUNK + 1) * TILE
LENGTH_CLASSES = MAX_CHUNK // 4 + 1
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
    l1_parts: Memory,
    l2_parts: Memory,
    l3_parts: Memory,
    width: int,
) -> None:
    w2, w2_transposed = scratch(np.float32, L2_WEIGHTS), scratch(np.float32, L2_WEIGHTS)
    h1, error2 = scratch(np.float32, L1_OUTPUTS), scratch(np.float32, L2_OUTPUTS)
    for group in claimed(tasks):
        variant, first, count = read_group(groups, group)
        for k in range(L2_WEIGHTS):
            w2[k] = np.float32(l2[variant * L2_SIZE + k]) * L2_WEIGHT_UNIT
            w2_transposed[k % L2_OUTPUTS * L1_OUTPUTS + k // L2_OUTPUTS] = w2[k]
        b1 = convert(l1_biases(l1, variant, width), np.float32) * L1_BIAS_UNIT
        b2 = _dequantize(l2, variant * L2_SIZE + L2_WEIGHTS, L2_BIAS_UNIT)
        w3 = _dequantize(l3, variant * L3_SIZE, L3_WEIGHT_UNIT)
        b3 = np.float32(l3[variant * L3_SIZE + L2_OUTPUTS]) * L3_BIAS_UNIT

        fill_with_zeros(l2_parts, group * L2_SIZE, L2_WEIGHTS)
        b1_gradient = zeros(np.float32, L1_OUTPUTS)
        b2_gradient = w3_gradient = zeros(np.float32, L2_OUTPUTS)
        b3_gradient = loss = 0.0
        for position in range(first, first + count):
            z1 = fma(load(sums, position * L1_OUTPUTS, L1_OUTPUTS), L1_SUM_UNIT, b1)
            store(h1, 0, clamp(z1, 0, 1))
            z2 = b2
            for k in range(L1_OUTPUTS):
                z2 = fma(load(w2, k * L2_OUTPUTS, L2_OUTPUTS), h1[k], z2)
            h2 = clamp(z2, 0, 1)
            score = 1 / (1 + math.exp(-np.float64(total(h2 * w3) + b3)))
            miss = score - targets[position]
            loss += miss * miss

            error3 = 2 * miss * score * (1 - score)
            b3_gradient += error3
            w3_gradient = fma(h2, error3, w3_gradient)
            errors = _through_crelu(w3 * error3, z2)
            b2_gradient += errors
            for k in range(L1_OUTPUTS):
                at = group * L2_SIZE + k * L2_OUTPUTS
                store(l2_parts, at, fma(errors, h1[k], load(l2_parts, at, L2_OUTPUTS)))
            store(error2, 0, errors)
            error1 = zeros(np.float32, L1_OUTPUTS)
            for k in range(L2_OUTPUTS):
                error1 = fma(load(w2_transposed, k * L1_OUTPUTS, L1_OUTPUTS), error2[k], error1)
            error1 = _through_crelu(error1, z1)
            b1_gradient += error1
            store(l1_errors, position * L1_OUTPUTS, error1)
            for side in range(2):
                store(slot_errors, peek(slots, 2 * position + side) * L1_OUTPUTS, error1)

        losses[group] += loss
        store(l1_parts, (group * (width + 1) + width) * L1_OUTPUTS, b1_gradient)
        store(l2_parts, group * L2_SIZE + L2_WEIGHTS, b2_gradient)
        store(l3_parts, group * L3_SIZE, w3_gradient)
        l3_parts[group * L3_SIZE + L2_OUTPUTS] = b3_gradient


def backpropagate_head(stream: Stream, batch: Batch, mirrors: Layers[Buffer], work: Workspace) -> None:
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *mirrors[1:]
    outputs = work.l1_errors, work.slot_errors, work.losses, *work.gradients[1:]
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
        _, first, count = read_group(groups, group)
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
    """Fills weights[variant][side][output][pair in tile]."""
    for half in range(2 * l1.size // ((width + 1) * L1_OUTPUTS)):
        first = (half // 2 * (width + 1) + half % 2 * (width // 2) + tile * TILE_PAIRS) * L1_OUTPUTS
        for pair in range(TILE_PAIRS):
            for output in range(L1_OUTPUTS):
                weight = np.float32(peek(l1, first + pair * L1_OUTPUTS + output))
                weights[half * SIDE_WEIGHTS + output * TILE_PAIRS + pair] = weight * FT_ERROR_UNIT


@inline
def _product_errors(weights: Memory, at: int, slot_errors: Memory, slot: int) -> Vec:
    even = odd = zeros(np.float32, TILE_PAIRS)
    for k in range(0, L1_OUTPUTS, 2):
        error = slot * L1_OUTPUTS + k
        even = fma(load(weights, at + k * TILE_PAIRS, TILE_PAIRS), peek(slot_errors, error), even)
        odd = fma(load(weights, at + (k + 1) * TILE_PAIRS, TILE_PAIRS), peek(slot_errors, error + 1), odd)
    return even + odd


@inline
def _accumulator_error(product_error: Vec, own: Vec, partner: Vec) -> Vec:
    is_open = own - 1 < FT_SCALE - 1  # 0 < own < 255, in wrapping bytes
    return where(is_open, product_error * convert(partner, np.float32), 0)


@inline
def _add_planned_rows(slabs: Memory, slab: int, errors: Memory, plans: Memory, plan_bytes: Memory, plan: int) -> None:
    for rank in range(peek(plans, plan) & 0xFFFF):
        descriptor = peek(plans, plan + 1 + rank)
        row, first = slab + (descriptor & 0x3FF) * TILE, plan + (descriptor >> 16)
        sums = zeros(np.float32, TILE)
        for word in range(first, first + (descriptor >> 10 & 0x3F)):
            a = load(errors, peek(plan_bytes, 4 * word) * TILE, TILE)
            b = load(errors, peek(plan_bytes, 4 * word + 1) * TILE, TILE)
            c = load(errors, peek(plan_bytes, 4 * word + 2) * TILE, TILE)
            d = load(errors, peek(plan_bytes, 4 * word + 3) * TILE, TILE)
            sums += a + b + c + d
        store(slabs, row, sums + load(slabs, row, TILE))


@kernel
def _sum_ft_gradient(
    tasks: Memory,
    segments: Memory,
    chunks: Memory,
    perspectives: Memory,
    variants: Memory,
    plans: Memory,
    plan_bytes: Memory,
    accumulators: Memory,
    slot_errors: Memory,
    l1: Memory,
    slabs: Memory,
    slot_count: int,
    width: int,
    plan_words: int,
    no_slot: int,
) -> None:
    """A task is one segment in one tile. A chunk's errors never leave the L1 cache."""
    weights, errors = scratch(np.float32, TILE_L1_WEIGHTS), scratch(np.float32, CHUNK_ERRORS)
    fill_with_zeros(errors, no_slot * TILE, TILE)
    tiles = width // TILE
    for task in claimed(tasks):
        segment, tile = 4 * (task // tiles), task % tiles
        slab = tile * (slabs.size // tiles) + peek(segments, segment) * SLAB
        fill_with_zeros(slabs, slab, SLAB)
        _transpose_l1_tile(weights, l1, tile, width)
        first_chunk = peek(segments, segment + 1)
        for chunk in range(first_chunk, first_chunk + peek(segments, segment + 2)):
            first = peek(chunks, 2 * chunk)
            for k in range(peek(chunks, 2 * chunk + 1)):
                slot = first + k
                half = 2 * peek(variants, slot) + (peek(perspectives, slot) & 1)
                product_errors = _product_errors(weights, half * SIDE_WEIGHTS, slot_errors, slot)
                at = (tile * slot_count + slot) * TILE
                prefetch(accumulators, at + MAX_CHUNK * TILE)
                firsts = load(accumulators, at, TILE_PAIRS)
                seconds = load(accumulators, at + TILE_PAIRS, TILE_PAIRS)
                store(errors, k * TILE, _accumulator_error(product_errors, firsts, seconds))
                store(errors, k * TILE + TILE_PAIRS, _accumulator_error(product_errors, seconds, firsts))
            _add_planned_rows(slabs, slab, errors, plans, plan_bytes, chunk * plan_words)


def sum_ft_gradient(stream: Stream, batch: Batch, l1_mirror: Buffer, work: Workspace) -> None:
    shape = batch.shape
    assert shape.variants <= MAX_VARIANTS
    lists = (batch.segments, batch.chunks, batch.perspectives, batch.variants, work.plans, work.plans.view(np.uint8))
    values = work.accumulators, work.slot_errors, l1_mirror, work.gradients.ft
    sizes = 2 * batch.counts.positions, shape.width, shape.plan_words, shape.chunk
    stream.launch(_sum_ft_gradient, batch.counts.segments * shape.tiles, *lists, *values, *sizes)
