"""L1 on the CPU, for any activation, for 1 or 16 outputs, and for rounded or unrounded weights.

Caissa's own L1 multiplies bytes, and has its kernels in `forward.py` and `backward.py`. A tile of the accumulators has
two halves of 16 columns. They are 32 inputs of L1, or 16 if the halves are paired.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import CHUNK, GROUP, TILE, TILE_PAIRS, Batch, Buffer, Workspace
from kernels.cpu.operations import vector_formula
from kernels.cpu.pieces import BLOCK, BLOCK_ROWS, fill_with_zeros, multiply_block, read_entry
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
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
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.formulas import ACCUMULATOR_ACTIVATIONS
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, MAX_VARIANTS
from kernels.units import L1Pass

LANES = TILE_PAIRS
RUN_SUMS = (CHUNK + BLOCK_ROWS) * LANES
RUN_INPUTS = (CHUNK + BLOCK_ROWS) * TILE
TILE_WEIGHTS = TILE * L1_OUTPUTS


def _halves(l1: L1Pass) -> int:
    """How many vectors of inputs a tile makes."""
    return 1 if l1.is_paired else 2


def _activation(l1: L1Pass) -> Callable[[Memory, int, int], Vec]:
    """Gives the inputs that one half of a slot's tile makes, unscaled."""
    forward, shift = vector_formula(ACCUMULATOR_ACTIVATIONS[l1.activation].forward), l1.shift
    number = np.int32 if l1.as_engine else np.float32

    @inline
    def activate(accumulators: Memory, slot: int, half: int) -> Vec:
        own = convert(load(accumulators, slot * TILE + half * LANES, LANES), number)
        return forward(own, convert(load(accumulators, slot * TILE + (1 - half) * LANES, LANES), number))

    return inline(lambda accumulators, slot, half: activate(accumulators, slot, half) >> shift) if shift else activate


@inline
def _tile_at(matrix: int, tile: int, tiles: int, halves: int, outputs: int) -> int:
    """Where the [input][output] weights begin that one matrix has in one tile."""
    neurons = tiles * halves * LANES
    return (matrix // 2 * (2 * neurons + 1) + matrix % 2 * neurons + tile * halves * LANES) * outputs


@kernel_factory
def _sum_kernel(l1: L1Pass) -> Dispatcher:
    activate, halves, outputs = _activation(l1), _halves(l1), l1.outputs
    number, unit = (np.int32, np.int32(1)) if l1.as_engine else (np.float32, np.float32(l1.input_unit * l1.weight_unit))

    @inline
    def add_to_lanes(sums: Memory, accumulators: Memory, count: int, next_tile: int, weights: Memory) -> None:
        """With one output, each lane sums its own columns."""
        for slot in range(count):
            prefetch(accumulators, next_tile + slot * TILE)
            own = load(sums, slot * LANES, LANES)
            for half in range(halves):
                own = fma(activate(accumulators, slot, half), load(weights, half * LANES, LANES), own)
            store(sums, slot * LANES, own)

    @inline
    def add_to_outputs(sums: Memory, accumulators: Memory, count: int, next_tile: int, weights: Memory) -> None:
        inputs, depth = scratch(number, RUN_INPUTS), halves * LANES
        for slot in range(count + -count % BLOCK_ROWS):
            for half in range(halves):
                store(inputs, slot * depth + half * LANES, activate(accumulators, min(slot, count - 1), half))
        for slot in range(0, count, BLOCK_ROWS):
            for k in range(BLOCK_ROWS):
                prefetch(accumulators, next_tile + (slot + k) * TILE)
            share = multiply_block(advance(inputs, slot * depth), depth, 1, weights, depth)
            store(sums, slot * LANES, load(sums, slot * LANES, BLOCK) + share)

    @inline
    def write_lanes(out: Memory, position: int, sums: Vec, side: int) -> None:
        out[position] = total(sums) + out[position] if side else total(sums)

    @inline
    def write_outputs(out: Memory, position: int, sums: Vec, side: int) -> None:
        store(out, position * outputs, load(out, position * outputs, LANES) + sums if side else sums)

    add_tile, write = (add_to_lanes, write_lanes) if outputs == 1 else (add_to_outputs, write_outputs)

    @kernel
    def _sum_general_l1(
        tasks: Memory,
        chunks: Memory,
        matrices: Memory,
        perspectives: Memory,
        accumulators: Memory,
        l1_weights: Memory,
        out: Memory,
        side: int,
        slots: int,
        tiles: int,
    ) -> None:
        """A task is one side's slots in a chunk. Those of one matrix share their weights, and lie side by side."""
        sums, weights = scratch(number, RUN_SUMS), scratch(number, TILE_WEIGHTS)
        for chunk in claimed(tasks):
            end, count, _ = read_entry(chunks, chunk)
            chunk_end = end + count
            while end < chunk_end:
                first, matrix = end, peek(matrices, end)
                while end < chunk_end and peek(matrices, end) == matrix:
                    end += 1
                if matrix % 2 != side:
                    continue
                fill_with_zeros(sums, 0, (end - first + BLOCK_ROWS) * LANES)
                for tile in range(tiles):
                    at = _tile_at(matrix, tile, tiles, halves, outputs)
                    for k in range(0, halves * LANES * outputs, LANES):
                        store(weights, k, convert(load(l1_weights, at + k, LANES), number))
                    in_tile = advance(accumulators, (tile * slots + first) * TILE)
                    add_tile(sums, in_tile, end - first, slots * TILE, weights)
                for slot in range(first, end):
                    write(out, peek(perspectives, slot) // 2, load(sums, (slot - first) * LANES, LANES) * unit, side)

    return _sum_general_l1


def sum_l1(stream: LaunchStream, batch: Batch, l1: L1Pass, accumulators: Buffer, weights: Buffer, sums: Buffer) -> None:
    lists = batch.chunks, batch.matrices, batch.perspectives
    buffers = accumulators.view(l1.accumulator_type), weights, sums
    sizes = 2 * batch.counts.positions, batch.topology.width // TILE
    for side in range(2):  # the second adds to what the first has written
        stream.launch(_sum_kernel(l1), batch.counts.chunks, *lists, *buffers, side, *sizes)


AHEAD = 32  # slots


@kernel_factory
def _gradient_kernel(l1: L1Pass) -> Dispatcher:
    activate, halves, outputs, unit = _activation(l1), _halves(l1), l1.outputs, l1.input_unit

    @inline
    def add_to_lanes(sums: Memory, accumulators: Memory, count: int, deltas: Memory) -> None:
        front = back = zeros(np.float32, LANES)
        for slot in range(count):
            prefetch(accumulators, (slot + AHEAD) * TILE)
            front = fma(activate(accumulators, slot, 0), peek(deltas, slot), front)
            if halves == 2:
                back = fma(activate(accumulators, slot, 1), peek(deltas, slot), back)
        store(sums, 0, load(sums, 0, LANES) + front)
        store(sums, LANES, load(sums, LANES, LANES) + back)

    @inline
    def add_to_outputs(sums: Memory, accumulators: Memory, count: int, deltas: Memory) -> None:
        inputs, length = scratch(np.float32, RUN_INPUTS), halves * LANES
        for slot in range(count):
            prefetch(accumulators, (slot + GROUP) * TILE)
            for half in range(halves):
                store(inputs, slot * length + half * LANES, activate(accumulators, slot, half))
        for row in range(0, length, BLOCK_ROWS):
            share = multiply_block(advance(inputs, row), 1, length, deltas, count)
            store(sums, row * outputs, load(sums, row * outputs, BLOCK) + share)

    add_slots = add_to_lanes if outputs == 1 else add_to_outputs

    @kernel
    def _sum_general_l1_gradient(
        tasks: Memory,
        matrix_starts: Memory,
        accumulators: Memory,
        slot_deltas: Memory,
        gradient: Memory,
        variants: int,
        tiles: int,
    ) -> None:
        """A task owns one tile of one matrix's gradient. It walks through that matrix's slots in every bucket."""
        sums, slots = scratch(np.float32, TILE_WEIGHTS), peek(matrix_starts, matrix_starts.size - 1)
        biases = scratch(np.float64, L1_OUTPUTS)
        for task in claimed(tasks):
            matrix, tile = task // tiles, task % tiles
            owns_biases = tile == 0 and matrix % 2 == 0
            fill_with_zeros(sums, 0, TILE_WEIGHTS)
            fill_with_zeros(biases, 0, L1_OUTPUTS)
            for in_bucket in range(matrix, matrix_starts.size - 1, 2 * variants):
                end = peek(matrix_starts, in_bucket + 1)
                for first in range(peek(matrix_starts, in_bucket), end, GROUP):
                    count, deltas = min(GROUP, end - first), advance(slot_deltas, first * outputs)
                    add_slots(sums, advance(accumulators, (tile * slots + first) * TILE), count, deltas)
                    for k in range(count * outputs if owns_biases else 0):
                        biases[k % outputs] += peek(deltas, k)
            at = _tile_at(matrix, tile, tiles, halves, outputs)
            for k in range(0, halves * LANES * outputs, LANES):
                store(gradient, at + k, load(sums, k, LANES) * unit)
            for output in range(outputs if owns_biases else 0):
                gradient[_tile_at(matrix + 1, tiles, tiles, halves, outputs) + output] = biases[output]

    return _sum_general_l1_gradient


def sum_l1_gradient(stream: LaunchStream, batch: Batch, work: Workspace) -> None:
    topology, tiles = batch.topology, batch.topology.width // TILE
    buffers = batch.matrix_starts, work.accumulators, work.slot_deltas.view(np.float32), work.gradients.dense[0]
    chosen = _gradient_kernel(L1Pass.in_training(topology))
    stream.launch(chosen, 2 * topology.variants * tiles, *buffers, topology.variants, tiles)


class DeltaSource(NamedTuple):
    """How FT's gradient gets the accumulator deltas of one tile."""

    weight_type: type[np.number]
    weight_room: int
    stage_weights: Callable[[Memory, Memory, int, int], None]  # from L1's, for a tile of a net of some width
    write_deltas: Callable[..., None]  # of a chunk


def delta_source(l1: L1Pass) -> DeltaSource:
    backward = vector_formula(ACCUMULATOR_ACTIVATIONS[l1.activation].backward)
    halves, outputs, one, unit = _halves(l1), l1.outputs, l1.one, l1.slope_unit
    half_weights = outputs * LANES

    @inline
    def stage_weights(weights: Memory, l1_weights: Memory, tile: int, width: int) -> None:
        """Fills weights[matrix][half][output][input]."""
        tiles = width // TILE
        for matrix in range(2 * l1_weights.size // _tile_at(2, 0, tiles, halves, outputs)):
            at = _tile_at(matrix, tile, tiles, halves, outputs)
            for row in range(halves * LANES):
                first = (matrix * halves + row // LANES) * half_weights + row % LANES
                for output in range(outputs):
                    weights[first + output * LANES] = np.float32(peek(l1_weights, at + row * outputs + output)) * unit

    @inline
    def at_inputs(weights: Memory, deltas: Memory) -> Vec:
        sums = load(weights, 0, LANES) * peek(deltas, 0)
        for output in range(1, outputs):
            sums = fma(load(weights, output * LANES, LANES), peek(deltas, output), sums)
        return sums

    @inline
    def through_activation(delta: Vec, own: Vec, partner: Vec) -> Vec:
        is_open = own - 1 < one - 1  # 0 < own < one, in wrapping integers
        return where(is_open, backward(delta, convert(own, np.float32), convert(partner, np.float32)), 0)

    @inline
    def write_deltas(
        deltas: Memory, first: int, count: int, weights: Memory, accumulators: Memory, by_slot: tuple[Memory, ...]
    ) -> None:
        matrices, slot_deltas, _ = by_slot
        for k in range(count):
            slot = first + k
            prefetch(accumulators, (slot + CHUNK) * TILE)
            own_weights = advance(weights, peek(matrices, slot) * halves * half_weights)
            own_deltas = advance(slot_deltas, slot * outputs)
            front = at_inputs(own_weights, own_deltas)
            back = front if halves == 1 else at_inputs(advance(own_weights, half_weights), own_deltas)
            firsts, seconds = load(accumulators, slot * TILE, LANES), load(accumulators, slot * TILE + LANES, LANES)
            store(deltas, k * TILE, through_activation(front, firsts, seconds))
            store(deltas, k * TILE + LANES, through_activation(back, seconds, firsts))

    return DeltaSource(np.float32, 2 * MAX_VARIANTS * halves * half_weights, stage_weights, write_deltas)
