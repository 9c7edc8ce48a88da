"""The backward pass on the CPU.

With a byte L1, the three large products run on int16 with `dot_pairs`, at twice the rate of floats. L1's deltas are
rounded for that, each time with a unit that is shared by few values, so that an outlier costs the others little.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import (
    CHUNK,
    GROUP,
    PLAN_WORDS,
    TILE,
    TILE_PAIRS,
    Batch,
    Buffer,
    LayerBuffers,
    PlannedBatch,
    Workspace,
)
from kernels.cpu import general_l1, heads
from kernels.cpu.forward import (
    GROUP_SUMS,
    PRODUCT_OFFSET,
    TILE_WEIGHTS,
    dot_block,
    l1_tile,
    offset_products,
    pack_shorts,
)
from kernels.cpu.general_l1 import DeltaSource
from kernels.cpu.operations import vector_formula
from kernels.cpu.pieces import (
    BLOCK,
    BLOCK_ROWS,
    TILE_SPAN,
    fill_with_zeros,
    l1_biases,
    multiply_block,
    read_entry,
    tile_span,
)
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
    as_bytes,
    broadcast_each,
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
    store,
    total,
    where,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.formulas import ACTIVATIONS, Loss, error_and_delta
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, L2_SIZE, L2_WEIGHTS, L3_SIZE, MAX_VARIANTS
from kernels.spec import BUCKET_ROWS, BYTE_ONE, Hidden, ceil_div
from kernels.units import MAX_SHORT, PRODUCT_UNIT, TINY, L1Pass, Units, units_of

GROUP_L2 = GROUP * L2_OUTPUTS
FOUR_L2_ROWS = 4 * L2_OUTPUTS
DELTA_WORDS = L1_OUTPUTS // 2


@inline
def _dequantize(quantized: Memory, at: int, unit: float) -> Vec:
    return convert(load(quantized, at, L2_OUTPUTS), np.float32) * unit


@kernel_factory
def _head_kernel(units: Units, hidden: tuple[Hidden, ...], has_byte_l1: bool) -> Dispatcher:
    activate_l1, activate_l2 = (vector_formula(ACTIVATIONS[each.activation].forward) for each in hidden)
    l1_backward, l2_backward = (vector_formula(ACTIVATIONS[each.activation].backward) for each in hidden)
    through_loss = vector_formula(error_and_delta)
    accumulator_delta = units.accumulator_delta

    @inline
    def as_shorts(deltas: Vec) -> tuple[Vec, float]:
        scale = MAX_SHORT / max(largest(magnitude(deltas)), TINY)
        return reinterpret(convert(rounded(deltas * scale), np.int16), np.int32), accumulator_delta / scale

    @inline
    def as_floats(deltas: Vec) -> tuple[Vec, float]:
        return reinterpret(deltas, np.int32), 1

    for_slots, slot_words = (as_shorts, DELTA_WORDS) if has_byte_l1 else (as_floats, L1_OUTPUTS)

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
        l1_deltas: Memory,
        slot_deltas: Memory,
        slot_units: Memory,
        losses: Memory,
        l2_parts: Memory,
        l3_parts: Memory,
        loss: Loss,
        inputs: int,
    ) -> None:
        """A task is a group, which it takes from L1's sums to the loss and back to L1's deltas."""
        w2, w2_transposed = scratch(np.float32, L2_WEIGHTS), scratch(np.float32, L2_WEIGHTS)
        h1, h2 = scratch(np.float32, GROUP_SUMS), scratch(np.float32, GROUP_L2)
        deltas1, deltas2 = scratch(np.float32, GROUP_SUMS), scratch(np.float32, GROUP_L2)
        logits = scratch(np.float32, GROUP)
        fill_with_zeros(h1, 0, GROUP_SUMS)  # a last block reads past the group's end
        fill_with_zeros(deltas2, 0, GROUP_L2)
        for group in claimed(tasks):
            variant, first, count = read_entry(groups, group)
            for k in range(L2_WEIGHTS):
                w2[k] = np.float32(l2[variant * L2_SIZE + k]) * units.l2_weight
                w2_transposed[k % L2_OUTPUTS * L1_OUTPUTS + k // L2_OUTPUTS] = w2[k]
            b1 = convert(l1_biases(l1, variant, inputs), np.float32) * units.l1_bias
            b2 = _dequantize(l2, variant * L2_SIZE + L2_WEIGHTS, units.l2_bias)
            w3 = _dequantize(l3, variant * L3_SIZE, units.l3_weight)
            b3 = np.float32(l3[variant * L3_SIZE + L2_OUTPUTS]) * units.l3_bias

            # Each stage takes the whole group, so that the positions' chains of dependent operations overlap.
            for p in range(count):
                z1 = fma(load(sums, (first + p) * L1_OUTPUTS, L1_OUTPUTS), units.l1_sum, b1)
                store(h1, p * L1_OUTPUTS, activate_l1(z1))
            for p in range(count):
                z2 = b2
                for k in range(L1_OUTPUTS):
                    z2 = fma(load(w2, k * L2_OUTPUTS, L2_OUTPUTS), h1[p * L1_OUTPUTS + k], z2)
                store(h2, p * L2_OUTPUTS, activate_l2(z2))
                logits[p] = total(activate_l2(z2) * w3) + b3
            b2_gradient = w3_gradient = zeros(np.float32, L2_OUTPUTS)
            b3_gradient = error = 0.0
            for p in range(count):
                own_error, delta3 = through_loss(logits[p], targets[first + p], loss)
                active = load(h2, p * L2_OUTPUTS, L2_OUTPUTS)
                delta2 = l2_backward(w3 * delta3, active)
                store(deltas2, p * L2_OUTPUTS, delta2)
                error, b3_gradient = error + own_error, b3_gradient + delta3
                w3_gradient, b2_gradient = fma(active, delta3, w3_gradient), b2_gradient + delta2
            for k in range(0, L1_OUTPUTS, 4):
                rows = zeros(np.float32, FOUR_L2_ROWS)
                for p in range(count):
                    delta2 = load(deltas2, p * L2_OUTPUTS, L2_OUTPUTS)
                    rows = fma(broadcast_each(h1, p * L1_OUTPUTS + k, 1, 4, L2_OUTPUTS), repeat(delta2, 4), rows)
                store(l2_parts, group * L2_SIZE + k * L2_OUTPUTS, rows)
            for p in range(0, count, BLOCK_ROWS):
                deltas = multiply_block(advance(deltas2, p * L2_OUTPUTS), L2_OUTPUTS, 1, w2_transposed, L2_OUTPUTS)
                store(deltas1, p * L1_OUTPUTS, l1_backward(deltas, load(h1, p * L1_OUTPUTS, BLOCK)))
            for p in range(count):
                delta1 = load(deltas1, p * L1_OUTPUTS, L1_OUTPUTS)
                store(l1_deltas, (first + p) * L1_OUTPUTS, delta1)
                words, unit = for_slots(delta1)
                for side in range(2):
                    slot = peek(slots, 2 * (first + p) + side)
                    store(slot_deltas, slot * slot_words, words)
                    slot_units[slot] = unit

            losses[group] += error
            store(l2_parts, group * L2_SIZE + L2_WEIGHTS, b2_gradient)
            store(l3_parts, group * L3_SIZE, w3_gradient)
            l3_parts[group * L3_SIZE + L2_OUTPUTS] = b3_gradient

    return _backpropagate_head


def backpropagate_head(stream: LaunchStream, batch: Batch, seen: LayerBuffers, work: Workspace, loss: Loss) -> None:
    topology = batch.topology
    if len(topology.dense) == 1:
        return heads.backpropagate_one_layer(stream, batch, seen, work, loss)
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *seen.dense
    outputs = work.l1_deltas, work.slot_deltas, work.slot_units, work.losses, *work.gradients.dense[1:]
    chosen = _head_kernel(units_of(topology), topology.hidden, topology.has_byte_l1)
    stream.launch(chosen, batch.counts.groups, *inputs, *outputs, loss, 2 * topology.neurons)


RUN = 64  # slots that are summed in int32
RUN_WORDS = RUN // 2 * L1_OUTPUTS
RUN_PRODUCTS = RUN // 2 * TILE_PAIRS
GROUP_DELTA_WORDS = GROUP // RUN * RUN_WORDS
GROUP_UNITS = GROUP // RUN * L1_OUTPUTS
# A run's rounded deltas of one sign add up to about this. Times the largest product, that still fits int32.
RUN_TOTAL = np.float32(32000)


@inline
def _round_run(deltas: Memory, shorts: Memory) -> tuple[Vec, Vec]:
    """Fills shorts[two slots][output]. Returns each output's unit, and the sum of its rounded deltas."""
    positive = negative = zeros(np.float32, L1_OUTPUTS)
    for slot in range(RUN):
        delta = load(deltas, slot * L1_OUTPUTS, L1_OUTPUTS)
        positive, negative = positive + larger(delta, 0), negative + larger(0 - delta, 0)
    scales = RUN_TOTAL / larger(larger(positive, negative), TINY)
    sums = zeros(np.int32, L1_OUTPUTS)
    for k in range(RUN // 2):
        even = rounded(load(deltas, 2 * k * L1_OUTPUTS, L1_OUTPUTS) * scales)
        odd = rounded(load(deltas, (2 * k + 1) * L1_OUTPUTS, L1_OUTPUTS) * scales)
        store(shorts, k * L1_OUTPUTS, pack_shorts(even, odd))
        sums += even + odd
    return 1 / scales, sums


@inline
def _add_run(
    gradient: Memory, accumulators: Memory, count: int, next_tile: int, shorts: Memory, unit: Vec, offset_sums: Vec
) -> None:
    """Adds up to RUN slots to one tile of a matrix's gradient."""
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
    matrix_starts: Memory,
    perspectives: Memory,
    accumulators: Memory,
    l1_deltas: Memory,
    gradient: Memory,
    variants: int,
    width: int,
) -> None:
    """A task owns a few tiles of one matrix's gradient. It walks through that matrix's slots in every bucket."""
    deltas, shorts = scratch(np.float32, GROUP_SUMS), scratch(np.int32, GROUP_DELTA_WORDS)
    units, offset_sums = scratch(np.float32, GROUP_UNITS), scratch(np.int32, GROUP_UNITS)
    tile_size = peek(matrix_starts, matrix_starts.size - 1) * TILE
    for task in claimed(tasks):
        matrix, first_tile, end_tile = tile_span(task, width // TILE)
        fill_with_zeros(gradient, l1_tile(matrix, first_tile, width), (end_tile - first_tile) * TILE_WEIGHTS)
        bias_gradient = zeros(np.float32, L1_OUTPUTS)
        for in_bucket in range(matrix, matrix_starts.size - 1, 2 * variants):
            end = peek(matrix_starts, in_bucket + 1)
            for first in range(peek(matrix_starts, in_bucket), end, GROUP):
                count = min(GROUP, end - first)
                runs = (count + RUN - 1) // RUN
                for k in range(count):
                    delta = load(l1_deltas, peek(perspectives, first + k) // 2 * L1_OUTPUTS, L1_OUTPUTS)
                    store(deltas, k * L1_OUTPUTS, delta)
                    bias_gradient += delta
                fill_with_zeros(deltas, count * L1_OUTPUTS, (runs * RUN - count) * L1_OUTPUTS)
                for run in range(runs):
                    unit, sums = _round_run(advance(deltas, run * RUN * L1_OUTPUTS), advance(shorts, run * RUN_WORDS))
                    store(units, run * L1_OUTPUTS, unit * PRODUCT_UNIT)
                    store(offset_sums, run * L1_OUTPUTS, sums * PRODUCT_OFFSET)

                for tile in range(first_tile, end_tile):
                    next_tile = tile_size if tile + 1 < end_tile else (first_tile - tile) * tile_size + GROUP * TILE
                    for run in range(runs):
                        _add_run(
                            advance(gradient, l1_tile(matrix, tile, width)),
                            advance(accumulators, tile * tile_size + (first + run * RUN) * TILE),
                            min(RUN, count - run * RUN),
                            next_tile,
                            advance(shorts, run * RUN_WORDS),
                            load(units, run * L1_OUTPUTS, L1_OUTPUTS),
                            load(offset_sums, run * L1_OUTPUTS, L1_OUTPUTS),
                        )
        if first_tile == 0 and matrix % 2 == 0:
            store(gradient, (matrix // 2 * (width + 1) + width) * L1_OUTPUTS, bias_gradient)


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_seen: Buffer, work: Workspace) -> None:
    """It leaves one part for each variant."""
    topology = batch.topology
    if not topology.has_byte_l1:
        return general_l1.sum_l1_gradient(stream, batch, work)
    buffers = batch.matrix_starts, batch.perspectives, work.accumulators, work.l1_deltas, work.gradients.dense[0]
    tasks = 2 * topology.variants * ceil_div(topology.width // TILE, TILE_SPAN)
    stream.launch(_sum_l1_gradient, tasks, *buffers, topology.variants, topology.width)


MATRIX_WORDS = DELTA_WORDS * TILE_PAIRS
TILE_L1_WORDS = 2 * MAX_VARIANTS * MATRIX_WORDS
CHUNK_DELTAS = (CHUNK + 1) * TILE
SLAB = BUCKET_ROWS * TILE

ChunkLists: TypeAlias = tuple[Memory, Memory, Memory]  # segments, chunks and plans
SlotInputs: TypeAlias = tuple[Memory, Memory, Memory]  # by slot: its matrix, L1's deltas, and their unit


@inline
def _transpose_l1_tile(weights: Memory, l1: Memory, tile: int, width: int) -> None:
    """Fills weights[matrix][two outputs][pair in tile]."""
    for matrix in range(2 * l1.size // ((width + 1) * L1_OUTPUTS)):
        for pair in range(TILE_PAIRS):
            at = l1_tile(matrix, tile, width) + pair * L1_OUTPUTS
            for k in range(DELTA_WORDS):
                low, high = peek(l1, at + 2 * k), peek(l1, at + 2 * k + 1)
                weights[matrix * MATRIX_WORDS + k * TILE_PAIRS + pair] = low & 0xFFFF | high << 16


@inline
def _product_deltas(weights: Memory, shorts: Memory) -> Vec:
    sums = zeros(np.int32, TILE_PAIRS)
    for k in range(DELTA_WORDS):
        sums += dot_pairs(load(weights, k * TILE_PAIRS, TILE_PAIRS), shorts[k])
    return convert(sums, np.float32)


@inline
def _slope(own: Vec, partner: Vec) -> Vec:
    """Of a product, with respect to its accumulator `own`."""
    is_open = own - 1 < BYTE_ONE - 1  # 0 < own < 255, in wrapping bytes
    return convert(where(is_open, partner, 0), np.float32)


@inline
def _write_deltas(
    deltas: Memory, first: int, count: int, weights: Memory, accumulators: Memory, by_slot: SlotInputs
) -> None:
    matrices, slot_shorts, slot_units = by_slot
    for k in range(count):
        slot = first + k
        prefetch(accumulators, (slot + CHUNK) * TILE)
        matrix_weights = advance(weights, peek(matrices, slot) * MATRIX_WORDS)
        shorts, unit = advance(slot_shorts, slot * DELTA_WORDS), peek(slot_units, slot)
        product_deltas = _product_deltas(matrix_weights, shorts) * unit
        firsts = load(accumulators, slot * TILE, TILE_PAIRS)
        seconds = load(accumulators, slot * TILE + TILE_PAIRS, TILE_PAIRS)
        store(deltas, k * TILE, product_deltas * _slope(firsts, seconds))
        store(deltas, k * TILE + TILE_PAIRS, product_deltas * _slope(seconds, firsts))


@inline
def _add_planned_rows(slab: Memory, deltas: Memory, plan: Memory) -> None:
    rows = peek(plan, 0)
    entry, slots = 0, as_bytes(advance(plan, 1 + rows))
    for rank in range(rows):
        descriptor = peek(plan, 1 + rank)
        at, end = (descriptor & 0x3FF) * TILE, entry + (descriptor >> 10)
        sums = load(slab, at, TILE)
        while True:
            sums += load(deltas, peek(slots, entry) * TILE, TILE) + load(deltas, peek(slots, entry + 1) * TILE, TILE)
            entry += 2
            if entry == end:
                break
        store(slab, at, sums)


BYTE_DELTAS = DeltaSource(np.int32, TILE_L1_WORDS, _transpose_l1_tile, _write_deltas)


def delta_source(l1: L1Pass | None) -> DeltaSource:
    """None stands for a byte L1."""
    return general_l1.delta_source(l1) if l1 else BYTE_DELTAS


def segment_adder(source: DeltaSource) -> Callable[..., None]:
    write_deltas = source.write_deltas

    @inline
    def add_segment(
        slab: Memory, segment: int, lists: ChunkLists, weights: Memory, accumulators: Memory, by_slot: SlotInputs
    ) -> None:
        """Adds one tile of a segment's gradient to a slab. A chunk's deltas never leave the first-level cache."""
        segments, chunks, plans = lists
        deltas = scratch(np.float32, CHUNK_DELTAS)
        fill_with_zeros(deltas, CHUNK * TILE, TILE)  # what fills up a list
        _, first_chunk, chunk_count = read_entry(segments, segment)
        for chunk in range(first_chunk, first_chunk + chunk_count):
            first, count, _ = read_entry(chunks, chunk)
            write_deltas(deltas, first, count, weights, accumulators, by_slot)
            _add_planned_rows(slab, deltas, advance(plans, chunk * PLAN_WORDS))

    return add_segment


def gradient_sources(
    batch: PlannedBatch, l1_seen: Buffer, work: Workspace
) -> tuple[ChunkLists, SlotInputs, Buffer, Buffer]:
    """What a kernel needs to sum FT's gradient."""
    lists = batch.segments[: 4 * batch.counts.segments], batch.chunks, batch.plans
    slot_deltas = work.slot_deltas if batch.topology.has_byte_l1 else work.slot_deltas.view(np.float32)
    return lists, (batch.matrices, slot_deltas, work.slot_units), work.accumulators, l1_seen


def sum_ft_gradient(stream: LaunchStream, batch: PlannedBatch, l1_seen: Buffer, work: Workspace) -> None:
    """Left to `update_ft`, which steps each bucket while its gradient is in the cache."""
