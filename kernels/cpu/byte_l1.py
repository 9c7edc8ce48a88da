"""L1 on the CPU where the accumulators and the weights are bytes.

Its three large products run on int16 with `dot_pairs`, at twice the rate of floats. L1's deltas are rounded for that,
each time with a unit that is shared by few values, so that an outlier costs the others little.
"""

from collections.abc import Callable

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.buffers import GROUP, Batch, Buffer, Workspace
from kernels.cpu import simd
from kernels.cpu.blocks import BLOCK, STRIP, TILE_SPAN, block_multiplier, fill_with_zeros, strip_row, tile_span
from kernels.cpu.inlining import inline
from kernels.cpu.l1 import RUN_SLOTS, compiled_for, launch_sum, spread_deltas, sum_kernel
from kernels.cpu.operations import vector_formula
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, scratch, store, zeros
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.launchers import LaunchStream
from kernels.spec import TILE, ceil_div
from kernels.units import TINY, L1Form, L1Pass

STRIP_WORDS = STRIP // 2  # a slot's inputs in one strip, as words of two int16
# An input is a uint16 and `dot_pairs` takes int16, so inputs are stored less this, and the sums make up for it.
OFFSET = 1 << 15
RUN = 64  # slots whose share of the gradient is summed in int32
# A run's rounded deltas of one sign add up to about this. Times the largest input, that still fits int32.
RUN_TOTAL = np.float32(32000)

# The sums may wrap on the way, but not in the end.
_dot_add = inline(lambda left, right, sums: sums + simd.dot_pairs(left, right))


@inline
def _pack_shorts(low: Vec, high: Vec) -> Vec:
    return low & 0xFFFF | high << 16


def _offset_inputs(form: L1Form) -> Callable[[Memory, int, int, int], Vec]:
    factor = vector_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor)

    @inline
    def offset_inputs(accumulators: Memory, slot: int, half: int, shift: int) -> Vec:
        own = convert(load(accumulators, slot * TILE + half * STRIP, STRIP), np.uint16)
        partner = convert(load(accumulators, slot * TILE + (1 - half) * STRIP, STRIP), np.uint16)
        return (own * factor(own, partner) >> shift) ^ OFFSET

    return offset_inputs


@kernel_factory
def _sum_kernel(form: L1Form) -> Dispatcher:
    inputs_of, outputs, rows = _offset_inputs(form), form.outputs, BLOCK // form.outputs
    dot_block, weight_room = block_multiplier(outputs, _dot_add), STRIP_WORDS * outputs
    input_room = RUN_SLOTS * STRIP_WORDS

    @inline
    def add_strip(
        sums: Memory, accumulators: Memory, half: int, count: int, next_tile: int, l1: Memory, shift: int, _: float
    ) -> None:
        """A strip's share of the sums is exact."""
        weights, inputs = scratch(np.int32, weight_room), scratch(np.int32, input_room)
        column_sums = zeros(np.int32, outputs)
        for k in range(STRIP_WORDS):
            even, odd = load(l1, 2 * k * outputs, outputs), load(l1, (2 * k + 1) * outputs, outputs)
            store(weights, k * outputs, _pack_shorts(even, odd))
            column_sums += even + odd
        for slot in range(count + -count % rows):
            shorts = inputs_of(accumulators, min(slot, count - 1), half, shift)
            store(inputs, slot * STRIP_WORDS, simd.reinterpret(shorts, np.int32))
        for slot in range(0, count, rows):
            for k in range(0, rows, 2):
                prefetch(accumulators, next_tile + (slot + k) * TILE)
            own, before = advance(inputs, slot * STRIP_WORDS), load(sums, slot * outputs, BLOCK)
            share = dot_block(own, STRIP_WORDS, 1, weights, STRIP_WORDS, simd.repeat(column_sums * OFFSET, rows))
            store(sums, slot * outputs, before + convert(share, before))

    return sum_kernel(form, add_strip)


def sum_l1(stream: LaunchStream, batch: Batch, l1: L1Pass, accumulators: Buffer, weights: Buffer, sums: Buffer) -> None:
    launch_sum(_sum_kernel(compiled_for(l1.form)), stream, batch, l1, accumulators, weights, sums)


@kernel_factory
def _gradient_kernel(form: L1Form) -> Dispatcher:
    inputs_of, outputs, pair_inputs, rows = _offset_inputs(form), form.outputs, form.pair_inputs, BLOCK // form.outputs
    dot_block, group_deltas, run_inputs = block_multiplier(outputs, _dot_add), GROUP * outputs, RUN // 2 * STRIP

    @inline
    def round_run(deltas: Memory, shorts: Memory) -> tuple[Vec, Vec]:
        """Fills shorts[two slots][output]. Returns each output's unit, and the sum of its rounded deltas."""
        positive = negative = zeros(np.float32, outputs)
        for slot in range(RUN):
            delta = load(deltas, slot * outputs, outputs)
            positive, negative = positive + simd.larger(delta, 0), negative + simd.larger(0 - delta, 0)
        scales, sums = RUN_TOTAL / simd.larger(simd.larger(positive, negative), TINY), zeros(np.int32, outputs)
        for k in range(RUN // 2):
            even = simd.rounded(load(deltas, 2 * k * outputs, outputs) * scales)
            odd = simd.rounded(load(deltas, (2 * k + 1) * outputs, outputs) * scales)
            store(shorts, k * outputs, _pack_shorts(even, odd))
            sums += even + odd
        return 1 / scales, sums

    @inline
    def add_run(
        gradient: Memory, accumulators: Memory, count: int, place: tuple[int, ...], deltas: tuple[Memory, ...]
    ) -> None:
        """Adds up to RUN slots to one strip of an L1 half's gradient."""
        (half, shift, next_tile), (shorts, unit, offset_sums) = place, deltas
        inputs = scratch(np.int32, run_inputs)  # [two slots][input]
        for slot in range(0, count, 2):
            even = inputs_of(accumulators, slot, half, shift)
            odd = inputs_of(accumulators, min(slot + 1, count - 1), half, shift)
            store(inputs, slot // 2 * STRIP, simd.reinterpret(simd.interleave(even, odd), np.int32))
        for row in range(0, STRIP, rows):
            for slot in range(row * RUN // STRIP, (row + rows) * RUN // STRIP, 2):
                prefetch(accumulators, next_tile + slot * TILE)
            exact = dot_block(advance(inputs, row), 1, STRIP, shorts, (count + 1) // 2, simd.repeat(offset_sums, rows))
            before = load(gradient, row * outputs, BLOCK)
            store(gradient, row * outputs, simd.fma(convert(exact, np.float32), simd.repeat(unit, rows), before))

    @kernel
    def _sum_l1_gradient(
        tasks: Memory, buffers: tuple[Memory, ...], output_buckets: int, tiles: int, shift: int, input_unit: float
    ) -> None:
        """A task owns a few tiles of one L1 half's gradient. It walks through that L1 half's slots in every bucket."""
        l1_half_starts, perspectives, accumulators, l1_deltas, gradient = buffers
        deltas, shorts = scratch(np.float32, group_deltas), scratch(np.int32, group_deltas)
        units, offset_sums = scratch(np.float32, group_deltas), scratch(np.int32, group_deltas)
        tile_size, strips = peek(l1_half_starts, l1_half_starts.size - 1) * TILE, tiles * pair_inputs
        for task in claimed(tasks):
            l1_half, first_tile, end_tile = tile_span(task, tiles)
            own_rows, biases = (end_tile - first_tile) * pair_inputs * STRIP, zeros(np.float32, outputs)
            first_row = strip_row(l1_half, first_tile * pair_inputs, strips)
            fill_with_zeros(gradient, first_row * outputs, own_rows * outputs)
            for in_bucket in range(l1_half, l1_half_starts.size - 1, 2 * output_buckets):
                end = peek(l1_half_starts, in_bucket + 1)
                for first in range(peek(l1_half_starts, in_bucket), end, GROUP):
                    count = min(GROUP, end - first)
                    for k in range(count):
                        delta = load(l1_deltas, peek(perspectives, first + k) // 2 * outputs, outputs)
                        store(deltas, k * outputs, delta)
                        biases += delta
                    fill_with_zeros(deltas, count * outputs, -count % RUN * outputs)
                    for run in range(0, count, RUN):
                        unit, sums = round_run(advance(deltas, run * outputs), advance(shorts, run * outputs))
                        store(units, run, unit * input_unit)
                        store(offset_sums, run, sums * OFFSET)

                    for strip in range(first_tile * pair_inputs, end_tile * pair_inputs):
                        tile, own = strip // pair_inputs, advance(gradient, strip_row(l1_half, strip, strips) * outputs)
                        next_tile = tile_size if tile + 1 < end_tile else (first_tile - tile) * tile_size + GROUP * TILE
                        for run in range(0, count, RUN):
                            in_tile = advance(accumulators, tile * tile_size + (first + run) * TILE)
                            own_shorts = advance(shorts, run * outputs)
                            given = own_shorts, load(units, run, outputs), load(offset_sums, run, outputs)
                            add_run(own, in_tile, min(RUN, count - run), (strip % pair_inputs, shift, next_tile), given)
            if first_tile == 0 and l1_half % 2 == 0:
                store(gradient, strip_row(l1_half + 1, strips, strips) * outputs, biases)

    return _sum_l1_gradient


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_weights: Buffer, work: Workspace) -> None:
    """It leaves one part for each output bucket."""
    if work.feeds_tables:
        spread_deltas(stream, batch, work)
    output_buckets, tiles, l1 = batch.topology.output_buckets, batch.topology.padded_width // TILE, work.l1
    buffers = batch.l1_half_starts, batch.perspectives, work.accumulators, work.l1_deltas, work.l1_parts
    chosen, tasks = _gradient_kernel(compiled_for(l1.form)), 2 * output_buckets * ceil_div(tiles, TILE_SPAN)
    stream.launch(chosen, tasks, buffers, output_buckets, tiles, l1.form.shift, l1.input_unit)
