"""The backward pass on the CPU.

The three large products run on int16 with `dot_pairs`, at twice the rate of floats. L1's errors are rounded for that,
each time with a unit that is shared by few values, so that an outlier costs the others little.
"""

import math

import numpy as np

from kernels.common import (
    BUCKET_ROWS,
    CHUNK,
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
    MAX_SHORT,
    PLAN_WORDS,
    PRODUCT_UNIT,
    TILE,
    TILE_PAIRS,
    TINY,
    Batch,
    Buffer,
    Layers,
    PlannedBatch,
    Stream,
    Workspace,
    ceil_div,
)
from kernels.cpu.forward import (
    BLOCK,
    BLOCK_ROWS,
    GROUP_SUMS,
    PRODUCT_OFFSET,
    TILE_SPAN,
    TILE_WEIGHTS,
    dot_block,
    fill_with_zeros,
    l1_biases,
    l1_tile,
    multiply_block,
    offset_products,
    pack_shorts,
    read_entry,
    tile_span,
)
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
    as_bytes,
    clamp,
    convert,
    dot_pairs,
    fma,
    inline,
    interleave,
    larger,
    largest,
    load,
    magnitude,
    peek,
    prefetch,
    reinterpret,
    repeat,
    rounded,
    scratch,
    spread,
    store,
    total,
    where,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel

GROUP_L2 = GROUP * L2_OUTPUTS
FOUR_L2_ROWS = 4 * L2_OUTPUTS
ERROR_WORDS = L1_OUTPUTS // 2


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
    slot_shorts: Memory,
    slot_units: Memory,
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
            errors = multiply_block(errors2, p * L2_OUTPUTS, L2_OUTPUTS, w2_transposed, L2_OUTPUTS)
            store(errors1, p * L1_OUTPUTS, _through_crelu(errors, load(h1, p * L1_OUTPUTS, BLOCK)))
        for p in range(count):
            error1 = load(errors1, p * L1_OUTPUTS, L1_OUTPUTS)
            store(l1_errors, (first + p) * L1_OUTPUTS, error1)
            scale = MAX_SHORT / max(largest(magnitude(error1)), TINY)
            shorts = reinterpret(convert(rounded(error1 * scale), np.int16), np.int32)
            for side in range(2):
                slot = peek(slots, 2 * (first + p) + side)
                store(slot_shorts, slot * ERROR_WORDS, shorts)
                slot_units[slot] = FT_ERROR_UNIT / scale

        losses[group] += loss
        store(l2_parts, group * L2_SIZE + L2_WEIGHTS, b2_gradient)
        store(l3_parts, group * L3_SIZE, w3_gradient)
        l3_parts[group * L3_SIZE + L2_OUTPUTS] = b3_gradient


def backpropagate_head(stream: Stream, batch: Batch, mirrors: Layers[Buffer], work: Workspace) -> None:
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *mirrors[1:]
    outputs = work.l1_errors, work.slot_shorts, work.slot_units, work.losses, *work.gradients[2:]
    stream.launch(_backpropagate_head, batch.counts.groups, *inputs, *outputs, batch.shape.width)


RUN = 64  # slots that are summed in int32
RUN_WORDS = RUN // 2 * L1_OUTPUTS
RUN_PRODUCTS = RUN // 2 * TILE_PAIRS
GROUP_WORDS = GROUP // RUN * RUN_WORDS
GROUP_UNITS = GROUP // RUN * L1_OUTPUTS
# A run's rounded errors of one sign add up to about this. Times the largest product, that still fits int32.
RUN_TOTAL = np.float32(32000)


@inline
def _round_run(errors: Memory, shorts: Memory) -> tuple[Vec, Vec]:
    """Fills shorts[two slots][output]. Returns each output's unit, and the sum of its rounded errors."""
    positive = negative = zeros(np.float32, L1_OUTPUTS)
    for slot in range(RUN):
        error = load(errors, slot * L1_OUTPUTS, L1_OUTPUTS)
        positive, negative = positive + larger(error, 0), negative + larger(0 - error, 0)
    scales = RUN_TOTAL / larger(larger(positive, negative), TINY)
    sums = zeros(np.int32, L1_OUTPUTS)
    for k in range(RUN // 2):
        even = rounded(load(errors, 2 * k * L1_OUTPUTS, L1_OUTPUTS) * scales)
        odd = rounded(load(errors, (2 * k + 1) * L1_OUTPUTS, L1_OUTPUTS) * scales)
        store(shorts, k * L1_OUTPUTS, pack_shorts(even, odd))
        sums += even + odd
    return 1 / scales, sums


@inline
def _add_run(
    gradient: Memory, accumulators: Memory, count: int, next_tile: int, shorts: Memory, unit: Vec, offset_sums: Vec
) -> None:
    """Adds up to RUN slots to one tile of a half's gradient."""
    products = scratch(np.int32, RUN_PRODUCTS)  # [two slots][pair]
    for slot in range(0, count, 2):
        even, odd = offset_products(accumulators, slot, 0), offset_products(accumulators, min(slot + 1, count - 1), 0)
        store(products, slot // 2 * TILE_PAIRS, reinterpret(interleave(even, odd), np.int32))
    for pair in range(0, TILE_PAIRS, BLOCK_ROWS):
        for slot in range(pair * RUN // TILE_PAIRS, (pair + BLOCK_ROWS) * RUN // TILE_PAIRS, 2):
            prefetch(accumulators, next_tile + slot * TILE)
        exact = dot_block(advance(products, pair), 1, TILE_PAIRS, shorts, (count + 1) // 2, offset_sums)
        before = load(gradient, pair * L1_OUTPUTS, BLOCK)
        store(gradient, pair * L1_OUTPUTS, fma(convert(exact, np.float32), repeat(unit, BLOCK_ROWS), before))


@kernel
def _sum_l1_gradient(
    tasks: Memory,
    half_starts: Memory,
    perspectives: Memory,
    accumulators: Memory,
    l1_errors: Memory,
    gradient: Memory,
    variants: int,
    width: int,
) -> None:
    """A task owns a few tiles of one half's gradient. It walks through that half's slots in every bucket."""
    errors, shorts = scratch(np.float32, GROUP_SUMS), scratch(np.int32, GROUP_WORDS)
    units, offset_sums = scratch(np.float32, GROUP_UNITS), scratch(np.int32, GROUP_UNITS)
    tile_size = peek(half_starts, half_starts.size - 1) * TILE
    for task in claimed(tasks):
        half, first_tile, end_tile = tile_span(task, width // TILE)
        fill_with_zeros(gradient, l1_tile(half, first_tile, width), (end_tile - first_tile) * TILE_WEIGHTS)
        bias_gradient = zeros(np.float32, L1_OUTPUTS)
        for in_bucket in range(half, half_starts.size - 1, 2 * variants):
            end = peek(half_starts, in_bucket + 1)
            for first in range(peek(half_starts, in_bucket), end, GROUP):
                count = min(GROUP, end - first)
                runs = (count + RUN - 1) // RUN
                for k in range(count):
                    error = load(l1_errors, peek(perspectives, first + k) // 2 * L1_OUTPUTS, L1_OUTPUTS)
                    store(errors, k * L1_OUTPUTS, error)
                    bias_gradient += error
                fill_with_zeros(errors, count * L1_OUTPUTS, (runs * RUN - count) * L1_OUTPUTS)
                for run in range(runs):
                    unit, sums = _round_run(advance(errors, run * RUN * L1_OUTPUTS), advance(shorts, run * RUN_WORDS))
                    store(units, run * L1_OUTPUTS, unit * PRODUCT_UNIT)
                    store(offset_sums, run * L1_OUTPUTS, sums * PRODUCT_OFFSET)

                for tile in range(first_tile, end_tile):
                    next_tile = tile_size if tile + 1 < end_tile else (first_tile - tile) * tile_size + GROUP * TILE
                    for run in range(runs):
                        _add_run(
                            advance(gradient, l1_tile(half, tile, width)),
                            advance(accumulators, tile * tile_size + (first + run * RUN) * TILE),
                            min(RUN, count - run * RUN),
                            next_tile,
                            advance(shorts, run * RUN_WORDS),
                            load(units, run * L1_OUTPUTS, L1_OUTPUTS),
                            load(offset_sums, run * L1_OUTPUTS, L1_OUTPUTS),
                        )
        if first_tile == 0 and half % 2 == 0:
            store(gradient, (half // 2 * (width + 1) + width) * L1_OUTPUTS, bias_gradient)


def sum_l1_gradient(stream: Stream, batch: Batch, work: Workspace) -> None:
    """It leaves one part for each variant."""
    shape = batch.shape
    buffers = batch.half_starts, batch.perspectives, work.accumulators, work.l1_errors, work.gradients.l1
    tasks = 2 * shape.variants * ceil_div(shape.tiles, TILE_SPAN)
    stream.launch(_sum_l1_gradient, tasks, *buffers, shape.variants, shape.width)


HALF_WORDS = ERROR_WORDS * TILE_PAIRS
MAX_VARIANTS = 16
TILE_L1_WORDS = 2 * MAX_VARIANTS * HALF_WORDS
CHUNK_ERRORS = (CHUNK + 1) * TILE
SLAB = BUCKET_ROWS * TILE


@inline
def transpose_l1_tile(weights: Memory, l1: Memory, tile: int, width: int) -> None:
    """Fills weights[half][two outputs][pair in tile]."""
    for half in range(2 * l1.size // ((width + 1) * L1_OUTPUTS)):
        for pair in range(TILE_PAIRS):
            at = l1_tile(half, tile, width) + pair * L1_OUTPUTS
            for k in range(ERROR_WORDS):
                low, high = peek(l1, at + 2 * k), peek(l1, at + 2 * k + 1)
                weights[half * HALF_WORDS + k * TILE_PAIRS + pair] = low & 0xFFFF | high << 16


@inline
def _product_errors(weights: Memory, shorts: Memory) -> Vec:
    sums = zeros(np.int32, TILE_PAIRS)
    for k in range(ERROR_WORDS):
        sums += dot_pairs(load(weights, k * TILE_PAIRS, TILE_PAIRS), shorts[k])
    return convert(sums, np.float32)


@inline
def _slope(own: Vec, partner: Vec) -> Vec:
    """Of a product, with respect to its accumulator `own`."""
    is_open = own - 1 < FT_SCALE - 1  # 0 < own < 255, in wrapping bytes
    return convert(where(is_open, partner, 0), np.float32)


@inline
def _write_errors(
    errors: Memory, first: int, count: int, weights: Memory, accumulators: Memory, by_slot: tuple
) -> None:
    halves, slot_shorts, slot_units = by_slot
    for k in range(count):
        slot = first + k
        prefetch(accumulators, (slot + CHUNK) * TILE)
        half_weights = advance(weights, peek(halves, slot) * HALF_WORDS)
        shorts, unit = advance(slot_shorts, slot * ERROR_WORDS), peek(slot_units, slot)
        product_errors = _product_errors(half_weights, shorts) * unit
        firsts = load(accumulators, slot * TILE, TILE_PAIRS)
        seconds = load(accumulators, slot * TILE + TILE_PAIRS, TILE_PAIRS)
        store(errors, k * TILE, product_errors * _slope(firsts, seconds))
        store(errors, k * TILE + TILE_PAIRS, product_errors * _slope(seconds, firsts))


@inline
def _add_planned_rows(slab: Memory, errors: Memory, plan: Memory) -> None:
    rows = peek(plan, 0)
    entry, slots = 0, as_bytes(advance(plan, 1 + rows))
    for rank in range(rows):
        descriptor = peek(plan, 1 + rank)
        at, end = (descriptor & 0x3FF) * TILE, entry + (descriptor >> 10)
        sums = load(slab, at, TILE)
        while True:
            sums += load(errors, peek(slots, entry) * TILE, TILE) + load(errors, peek(slots, entry + 1) * TILE, TILE)
            entry += 2
            if entry == end:
                break
        store(slab, at, sums)


@inline
def add_bucket(slab: Memory, bucket: int, lists: tuple, weights: Memory, accumulators: Memory, by_slot: tuple) -> None:
    """Adds one tile of a bucket's gradient to a slab. A chunk's errors never leave the L1 cache."""
    segments, chunks, plans = lists
    errors = scratch(np.float32, CHUNK_ERRORS)
    fill_with_zeros(errors, CHUNK * TILE, TILE)  # what fills up a list
    for segment in range(segments.size // 4):
        if peek(segments, 4 * segment + 3) == bucket:
            _, first_chunk, chunk_count = read_entry(segments, segment)
            for chunk in range(first_chunk, first_chunk + chunk_count):
                first, count, _ = read_entry(chunks, chunk)
                _write_errors(errors, first, count, weights, accumulators, by_slot)
                _add_planned_rows(slab, errors, advance(plans, chunk * PLAN_WORDS))


def sum_ft_gradient(stream: Stream, batch: PlannedBatch, l1_mirror: Buffer, work: Workspace) -> None:
    """Left to `update_ft`, which calls `add_bucket` and steps each bucket while its gradient is in the cache."""
