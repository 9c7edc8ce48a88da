"""The way from L1's deltas to the tables' gradients on the CPU. The updates call it, a tile at a time."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.buffers import CHUNK, PLAN_WORDS, Buffer, PlannedBatch, Workspace
from kernels.cpu import simd
from kernels.cpu.blocks import STRIP, fill_with_zeros, read_entry, strip_row
from kernels.cpu.inlining import inline
from kernels.cpu.kept import keep
from kernels.cpu.l1 import compiled_for
from kernels.cpu.operations import vector_formula
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, scratch, store, zeros
from kernels.limits import MAX_OUTPUT_BUCKETS
from kernels.spec import BUCKET_ROWS, TILE
from kernels.units import L1Form

CHUNK_DELTAS = (CHUNK + 1) * TILE
SLAB = BUCKET_ROWS * TILE

ChunkLists: TypeAlias = tuple[Memory, Memory, Memory]  # segments, chunks and plans
# By slot: its L1 half, L1's deltas, and any unit of those. Then the accumulators' top, the unit of float weights,
# and what the sparsity penalty adds to the delta of each of L1's inputs.
SlotInputs: TypeAlias = tuple[Memory, Memory, Memory, int, float, float]


class DeltaSource(NamedTuple):
    """How a table's gradient gets the accumulator deltas of one tile."""

    weight_type: type[np.number]
    weight_room: int
    stage_weights: Callable[[Memory, Memory, int, int, SlotInputs], None]  # from L1's, for one of so many tiles
    write_deltas: Callable[..., None]  # of a chunk


def deltas_form(work: Workspace) -> L1Form:
    return compiled_for(work.l1.form)._replace(shift=0)


def delta_source(form: L1Form) -> DeltaSource:
    factor, pair_inputs = vector_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor), form.pair_inputs
    outputs = form.outputs
    words = outputs // 2 if form.is_bytes else outputs  # of one slot's deltas, and of one input's weights
    strip_words = words * STRIP

    @inline
    def two_bytes(l1: Memory, at: int, word: int, unit: float) -> int:
        return peek(l1, at + 2 * word) & 0xFFFF | peek(l1, at + 2 * word + 1) << 16

    staged = two_bytes if form.is_bytes else inline(lambda l1, at, word, unit: peek(l1, at + word) * unit)

    @inline
    def stage_weights(weights: Memory, l1: Memory, tile: int, tiles: int, by_slot: SlotInputs) -> None:
        """Fills weights[L1 half][half][word][input]."""
        for l1_half in range(2 * l1.size // (strip_row(2, 0, tiles * pair_inputs) * outputs)):
            for row in range(pair_inputs * STRIP):
                at = (strip_row(l1_half, tile * pair_inputs, tiles * pair_inputs) + row) * outputs
                first = (l1_half * pair_inputs + row // STRIP) * strip_words + row % STRIP
                for word in range(words):
                    weights[first + word * STRIP] = staged(l1, at, word, by_slot[4])

    @inline
    def from_shorts(weights: Memory, deltas: Memory, units: Memory, slot: int, penalty: Vec) -> Vec:
        sums = zeros(np.int32, STRIP)
        for word in range(words):
            sums += simd.dot_pairs(load(weights, word * STRIP, STRIP), deltas[word])
        return simd.fma(convert(sums, np.float32), peek(units, slot), penalty)

    @inline
    def from_floats(weights: Memory, deltas: Memory, units: Memory, slot: int, penalty: Vec) -> Vec:
        sums = penalty
        for word in range(words):
            sums = simd.fma(load(weights, word * STRIP, STRIP), peek(deltas, word), sums)
        return sums

    at_inputs = from_shorts if form.is_bytes else from_floats

    @inline
    def slope(own: Vec, partner: Vec, top: int) -> Vec:
        is_open = own - 1 < top - 1  # 0 < own < top, in wrapping integers
        return convert(simd.where(is_open, factor(own, partner), 0), np.float32)

    @inline
    def write_deltas(
        deltas: Memory, first: int, count: int, weights: Memory, columns: Memory, by_slot: SlotInputs
    ) -> None:
        l1_halves, slot_deltas, units, top, _, _ = by_slot
        penalty = simd.spread(by_slot[5], STRIP)
        for k in range(count):
            slot = first + k
            prefetch(columns, (slot + CHUNK) * TILE)
            own_weights = advance(weights, peek(l1_halves, slot) * pair_inputs * strip_words)
            own_deltas = advance(slot_deltas, slot * words)
            front = at_inputs(own_weights, own_deltas, units, slot, penalty)
            back_weights = advance(own_weights, strip_words)
            back = front if pair_inputs == 1 else at_inputs(back_weights, own_deltas, units, slot, penalty)
            firsts, seconds = load(columns, slot * TILE, STRIP), load(columns, slot * TILE + STRIP, STRIP)
            store(deltas, k * TILE, front * slope(firsts, seconds, top))
            store(deltas, k * TILE + STRIP, back * slope(seconds, firsts, top))

    weight_type = np.int32 if form.is_bytes else np.float32
    return DeltaSource(weight_type, 2 * MAX_OUTPUT_BUCKETS * pair_inputs * strip_words, stage_weights, write_deltas)


@inline
def _add_planned_rows(slab: Memory, deltas: Memory, plan: Memory) -> None:
    rows = peek(plan, 0)
    entry, slots = 0, simd.as_bytes(advance(plan, 1 + rows))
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


def segment_adder(source: DeltaSource) -> Callable[..., None]:
    write_deltas = source.write_deltas

    @inline
    def add_segment(
        slab: Memory,
        segment: int,
        lists: ChunkLists,
        weights: Memory,
        accumulators: Memory,
        by_slot: SlotInputs,
        kept: tuple[Memory, float],
    ) -> None:
        """Adds one tile of a segment's gradient to a slab. A chunk's deltas never leave the first-level cache."""
        segments, chunks, plans = lists
        deltas = scratch(np.float32, CHUNK_DELTAS)
        fill_with_zeros(deltas, CHUNK * TILE, TILE)  # what fills up a list
        _, first_chunk, chunk_count = read_entry(segments, segment)
        for chunk in range(first_chunk, first_chunk + chunk_count):
            first, count, _ = read_entry(chunks, chunk)
            write_deltas(deltas, first, count, weights, accumulators, by_slot)
            keep(kept, first, count, deltas)
            _add_planned_rows(slab, deltas, advance(plans, chunk * PLAN_WORDS))

    return add_segment


def gradient_sources(
    batch: PlannedBatch, l1_weights: Buffer, work: Workspace
) -> tuple[ChunkLists, SlotInputs, Buffer, Buffer]:
    """What a kernel needs to sum a table's gradient."""
    lists, l1 = (batch.segments[: 4 * batch.counts.segments], batch.chunks, batch.plans), work.l1
    slot_deltas = work.slot_deltas.view(l1_weights.dtype)
    by_slot = batch.l1_halves, slot_deltas, work.slot_units, l1.form.top, l1.slope_unit, l1.penalty_slope
    return lists, by_slot, work.accumulators, l1_weights
