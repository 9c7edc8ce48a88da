"""L1 on the CPU where it is not in bytes: with float or wide weights, with wide accumulators, or with one output."""

from collections.abc import Callable

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.buffers import GROUP, Batch, Buffer, Workspace
from kernels.cpu import simd
from kernels.cpu.blocks import BLOCK, STRIP, block_multiplier, fill_with_zeros, strip_row
from kernels.cpu.inlining import inline
from kernels.cpu.l1 import RUN_SLOTS, compiled_for, launch_sum, spread_deltas, sum_kernel
from kernels.cpu.operations import vector_formula
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, scratch, store, zeros
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.launchers import LaunchStream
from kernels.limits import MAX_L1_OUTPUTS
from kernels.spec import TILE
from kernels.units import L1Form, L1Pass

RUN_INPUTS = RUN_SLOTS * TILE
TILE_WEIGHTS = TILE * MAX_L1_OUTPUTS
AHEAD = 32  # slots


def _activation(form: L1Form) -> Callable[[Memory, int, int, int], Vec]:
    """Gives the inputs that one half of a slot's tile makes, unscaled."""
    factor = vector_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor)
    exact, operand = np.int32 if form.shift else np.float32, np.float32 if form.has_float_weights else np.int32
    cut = inline((lambda inputs, shift: inputs >> shift) if form.shift else lambda inputs, shift: inputs)

    @inline
    def activate(accumulators: Memory, slot: int, half: int, shift: int) -> Vec:
        own = convert(load(accumulators, slot * TILE + half * STRIP, STRIP), exact)
        partner = convert(load(accumulators, slot * TILE + (1 - half) * STRIP, STRIP), exact)
        return convert(cut(own * factor(own, partner), shift), operand)

    return activate


@kernel_factory
def _sum_kernel(form: L1Form) -> Dispatcher:
    activate, outputs, rows = _activation(form), form.outputs, BLOCK // form.outputs
    is_fixed_point = form.as_engine and form.has_float_weights
    multiply_add = inline(lambda x, w, sums: sums + convert(x * w, np.int32)) if is_fixed_point else simd.fma
    scaled = inline((lambda weights, unit: weights * unit) if is_fixed_point else lambda weights, unit: weights)
    multiply_block = block_multiplier(outputs, multiply_add)

    @inline
    def add_to_lanes(
        sums: Memory, columns: Memory, half: int, count: int, next_tile: int, l1: Memory, shift: int, unit: float
    ) -> None:
        weights = scaled(load(l1, 0, STRIP), unit)
        for slot in range(count):
            prefetch(columns, next_tile + slot * TILE)
            before = load(sums, slot * STRIP, STRIP)
            store(sums, slot * STRIP, multiply_add(activate(columns, slot, half, shift), weights, before))

    @inline
    def add_to_outputs(
        sums: Memory, columns: Memory, half: int, count: int, next_tile: int, l1: Memory, shift: int, unit: float
    ) -> None:
        inputs, weights = scratch(l1, RUN_INPUTS), scratch(l1, TILE_WEIGHTS)
        for at in range(0, STRIP * outputs, STRIP):
            store(weights, at, scaled(load(l1, at, STRIP), unit))
        for slot in range(count + -count % rows):
            store(inputs, slot * STRIP, activate(columns, min(slot, count - 1), half, shift))
        for slot in range(0, count, rows):
            for k in range(rows):
                prefetch(columns, next_tile + (slot + k) * TILE)
            share = multiply_block(advance(inputs, slot * STRIP), STRIP, 1, weights, STRIP, zeros(sums, BLOCK))
            store(sums, slot * outputs, load(sums, slot * outputs, BLOCK) + share)

    return sum_kernel(form, add_to_lanes if outputs == 1 else add_to_outputs)


def sum_l1(stream: LaunchStream, batch: Batch, l1: L1Pass, accumulators: Buffer, weights: Buffer, sums: Buffer) -> None:
    launch_sum(_sum_kernel(compiled_for(l1.form)), stream, batch, l1, accumulators, weights, sums)


@kernel_factory
def _gradient_kernel(form: L1Form) -> Dispatcher:
    activate, pair_inputs, outputs, rows = _activation(form), form.pair_inputs, form.outputs, BLOCK // form.outputs
    multiply_block = block_multiplier(outputs, simd.fma)

    @inline
    def add_to_lanes(sums: Memory, accumulators: Memory, count: int, deltas: Memory, shift: int) -> None:
        front = back = zeros(np.float32, STRIP)
        for slot in range(count):
            prefetch(accumulators, (slot + AHEAD) * TILE)
            front = simd.fma(activate(accumulators, slot, 0, shift), peek(deltas, slot), front)
            if pair_inputs == 2:
                back = simd.fma(activate(accumulators, slot, 1, shift), peek(deltas, slot), back)
        store(sums, 0, load(sums, 0, STRIP) + front)
        store(sums, STRIP, load(sums, STRIP, STRIP) + back)

    @inline
    def add_to_outputs(sums: Memory, accumulators: Memory, count: int, deltas: Memory, shift: int) -> None:
        inputs, length = scratch(np.float32, RUN_INPUTS), pair_inputs * STRIP
        for slot in range(count):
            prefetch(accumulators, (slot + GROUP) * TILE)
            for half in range(pair_inputs):
                store(inputs, slot * length + half * STRIP, activate(accumulators, slot, half, shift))
        for row in range(0, length, rows):
            share = multiply_block(advance(inputs, row), 1, length, deltas, count, zeros(np.float32, BLOCK))
            store(sums, row * outputs, load(sums, row * outputs, BLOCK) + share)

    add_slots = add_to_lanes if outputs == 1 else add_to_outputs

    @kernel
    def _sum_float_l1_gradient(
        tasks: Memory, buffers: tuple[Memory, ...], output_buckets: int, tiles: int, shift: int, input_unit: float
    ) -> None:
        """A task owns one tile of one L1 half's gradient. It walks through that L1 half's slots in every bucket."""
        l1_half_starts, accumulators, slot_deltas, gradient = buffers
        sums, biases = scratch(np.float32, TILE_WEIGHTS), scratch(np.float64, MAX_L1_OUTPUTS)
        slots, strips = peek(l1_half_starts, l1_half_starts.size - 1), tiles * pair_inputs
        for task in claimed(tasks):
            l1_half, tile = task // tiles, task % tiles
            owns_biases = tile == 0 and l1_half % 2 == 0
            fill_with_zeros(sums, 0, TILE * outputs)
            fill_with_zeros(biases, 0, MAX_L1_OUTPUTS)
            for in_bucket in range(l1_half, l1_half_starts.size - 1, 2 * output_buckets):
                end = peek(l1_half_starts, in_bucket + 1)
                for first in range(peek(l1_half_starts, in_bucket), end, GROUP):
                    count, deltas = min(GROUP, end - first), advance(slot_deltas, first * outputs)
                    add_slots(sums, advance(accumulators, (tile * slots + first) * TILE), count, deltas, shift)
                    for k in range(count * outputs if owns_biases else 0):
                        biases[k % outputs] += peek(deltas, k)
            own = advance(gradient, strip_row(l1_half, tile * pair_inputs, strips) * outputs)
            for k in range(0, pair_inputs * STRIP * outputs, STRIP):
                store(own, k, load(sums, k, STRIP) * input_unit)
            for output in range(outputs if owns_biases else 0):
                gradient[strip_row(l1_half + 1, strips, strips) * outputs + output] = biases[output]

    return _sum_float_l1_gradient


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_weights: Buffer, work: Workspace) -> None:
    """It leaves one part for each output bucket."""
    spread_deltas(stream, batch, work)
    output_buckets, tiles, l1 = batch.topology.output_buckets, batch.topology.padded_width // TILE, work.l1
    buffers = batch.l1_half_starts, work.accumulators, work.slot_deltas.view(np.float32), work.l1_parts
    chosen = _gradient_kernel(compiled_for(l1.form))
    stream.launch(chosen, 2 * output_buckets * tiles, buffers, output_buckets, tiles, l1.form.shift, l1.input_unit)
