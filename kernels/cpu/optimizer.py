"""AdamW on the CPU. FT's gradient is summed here too, so that it never travels to main memory and back."""

from typing import TypeAlias

import numpy as np

from kernels import formulas
from kernels.buffers import TILE, Batch, Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.cpu.backward import SLAB, TILE_L1_WORDS, ChunkLists, SlotInputs, add_bucket, transpose_l1_tile
from kernels.cpu.forward import fill_with_zeros
from kernels.cpu.operations import vector_formula
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
    convert,
    copysign,
    inline,
    load,
    peek,
    prefetch,
    scratch,
    store,
    store_past_cache,
    zeros,
)
from kernels.cpu.tasks import claimed, count_arrival, kernel
from kernels.formulas import JUST_UNDER_HALF, AdamStep
from kernels.launchers import LaunchStream
from kernels.limits import ACCUMULATOR_ONE
from kernels.spec import BUCKET_ROWS, OWN_KING_ROWS, Layer, ceil_div
from kernels.units import DenseRanges, FtClips

SHARES = 4  # tasks a tile, each with a share of the buckets
AHEAD = 8  # rows
DENSE_SPAN = 2048

Arrays: TypeAlias = tuple[Memory, Memory, Memory]  # a layer's weights, and their two moments
State: TypeAlias = tuple[Vec, Vec, Vec]  # the same of one row in one tile

adamw = vector_formula(formulas.adamw)


@inline
def _load_state(layer: Arrays, at: int) -> State:
    return load(layer[0], at, TILE), load(layer[1], at, TILE), load(layer[2], at, TILE)


@inline
def _store_state(layer: Arrays, at: int, state: State) -> None:
    store(layer[0], at, state[0])
    store(layer[1], at, state[1])
    store(layer[2], at, state[2])


@inline
def _step(state: State, gradient: Vec, step: AdamStep, decay: float, clip: float) -> State:
    return adamw(state[0], state[1], state[2], gradient, step, decay, clip)


@inline
def _quantize(weight: Vec, scale: float) -> Vec:
    scaled = weight * scale
    return convert(scaled + copysign(JUST_UNDER_HALF, scaled), np.int32)


@inline
def _catch_up(state: State, steps: Memory, first_turn: int, end: int, step: AdamStep, clip: float) -> State:
    """Takes the steps from `first_turn` to before `end`, in which the row had no gradient."""
    for turn in range(first_turn, end):
        rate, unbias2, decay = peek(steps, 4 * turn), peek(steps, 4 * turn + 1), peek(steps, 4 * turn + 2)
        earlier = AdamStep(step.beta1, step.beta2, step.gain1, step.gain2, rate, unbias2, decay)
        state = _step(state, zeros(np.float32, TILE), earlier, decay, clip)
    return state


@inline
def _due_row(due: Memory, rank: int) -> tuple[int, int, int]:
    """Where the row lies in its bucket, how many turns it takes, and where a later one lies that is worth fetching."""
    entry, later = peek(due, rank), peek(due, min(rank + AHEAD, BUCKET_ROWS - 1))
    return (entry & 0x3FF) * TILE, entry >> 10, (later & 0x3FF) * TILE


@inline
def _prefetch_row(array: Memory, at: int) -> None:
    prefetch(array, at)
    prefetch(array, at + TILE // 2)


@inline
def _step_bucket(
    layer: Arrays, slab: Memory, share: Memory, due: Memory, steps: Memory, step: AdamStep, turn: int, clip: float
) -> None:
    """Steps a bucket's due rows in one tile. It moves their gradient from `slab` to a share of the factorizer's."""
    for rank in range(BUCKET_ROWS):
        at, turns, later = _due_row(due, rank)
        if turns == 0:
            break
        for array in layer:
            _prefetch_row(array, later)
        gradient = load(slab, at, TILE)
        store(slab, at, zeros(np.float32, TILE))
        store(share, at, load(share, at, TILE) + gradient)
        state = _catch_up(_load_state(layer, at), steps, turn + 1 - turns, turn, step, clip)
        _store_state(layer, at, _step(state, gradient, step, step.decay, clip))


@inline
def _quantize_bucket(quantized: Memory, weights: Memory, factorizer: Memory, due: Memory, is_factorized: bool) -> None:
    for rank in range(BUCKET_ROWS):
        at, turns, later = _due_row(due, rank)
        if turns == 0:
            break
        _prefetch_row(weights, later)
        weight = load(weights, at, TILE)
        if is_factorized:
            weight += load(factorizer, at, TILE)
        store_past_cache(quantized, at, convert(_quantize(weight, ACCUMULATOR_ONE), np.int16))


@inline
def _finish_tile(layer: Arrays, quantized: Memory, shares: Memory, due: Memory, step: AdamStep, clips: FtClips) -> None:
    """Steps the factorizer and the biases, and rewrites the quantized copy of every due row."""
    inputs, bias_gradient = due.size, zeros(np.float32, TILE)
    for row in range(BUCKET_ROWS):
        gradient = load(shares, row * TILE, TILE)
        for share in range(1, SHARES):
            gradient += load(shares, share * SLAB + row * TILE, TILE)
        if OWN_KING_ROWS <= row < OWN_KING_ROWS + 64:  # every perspective has exactly one of these
            bias_gradient += gradient
        if clips.is_factorized:
            at = (inputs + row) * TILE
            _store_state(layer, at, _step(_load_state(layer, at), gradient, step, step.decay, clips.factorizer))
    at = (inputs + BUCKET_ROWS) * TILE
    biases = _step(_load_state(layer, at), bias_gradient, step, np.float32(0), clips.biases)
    _store_state(layer, at, biases)
    store(quantized, inputs * TILE, convert(_quantize(biases[0], ACCUMULATOR_ONE), np.int16))

    factorizer = advance(layer[0], inputs * TILE)
    for first in range(0, inputs, BUCKET_ROWS):
        rows = advance(layer[0], first * TILE)
        _quantize_bucket(advance(quantized, first * TILE), rows, factorizer, advance(due, first), clips.is_factorized)


@inline
def _advance_all(layer: Arrays, at: int) -> Arrays:
    return advance(layer[0], at), advance(layer[1], at), advance(layer[2], at)


@kernel
def _update_ft(
    tasks: Memory,
    lists: ChunkLists,
    by_slot: SlotInputs,
    accumulators: Memory,
    l1: Memory,
    layer: Arrays,
    quantized: Memory,
    shares: Memory,
    arrivals: Memory,
    due: Memory,
    steps: Memory,
    step: AdamStep,
    turn: int,
    slot_count: int,
    clips: FtClips,
) -> None:
    """Sums FT's gradient, steps the due rows, the factorizer and the biases, and rewrites their quantized copy.

    A task owns a quarter of the buckets in one tile. It sums one bucket's gradient into a slab, which stays in the
    second-level cache, steps that bucket's rows at once, and adds the slab to its share of the factorizer's gradient.
    Whoever ends a tile's last task adds the four shares in a fixed order, steps the factorizer, and quantizes the
    tile's rows while they are still in the last-level cache.
    """
    tiles, buckets = arrivals.size, due.size // BUCKET_ROWS
    l1_weights, slab = scratch(np.int32, TILE_L1_WORDS), scratch(np.float32, SLAB)
    fill_with_zeros(slab, 0, SLAB)
    for task in claimed(tasks):
        tile, own_share = task // SHARES, advance(shares, task * SLAB)
        tile_layer = _advance_all(layer, tile * (layer[0].size // tiles))
        transpose_l1_tile(l1_weights, l1, tile, tiles * TILE)
        fill_with_zeros(own_share, 0, SLAB)
        for bucket in range(buckets):
            # Dealt along the board's diagonals, so that every share gets some of the popular buckets.
            if (bucket + bucket // SHARES) % SHARES == task % SHARES:
                add_bucket(slab, bucket, lists, l1_weights, advance(accumulators, tile * slot_count * TILE), by_slot)
                rows, due_rows = _advance_all(tile_layer, bucket * SLAB), advance(due, bucket * BUCKET_ROWS)
                _step_bucket(rows, slab, own_share, due_rows, steps, step, turn, clips.weights)
        if count_arrival(arrivals, tile) == SHARES:
            tile_quantized = advance(quantized, tile * (quantized.size // tiles))
            _finish_tile(tile_layer, tile_quantized, advance(shares, tile * SHARES * SLAB), due, step, clips)


def update_ft(
    stream: LaunchStream,
    batch: PlannedBatch,
    parameters: Parameters,
    l1_quantized: Buffer,
    work: Workspace,
    step: FtStep,
) -> None:
    tiles, counts, schedule = batch.topology.width // TILE, batch.counts, work.schedule
    lists = batch.segments[: 4 * counts.segments], batch.chunks, batch.plans
    sources = lists, (batch.matrices, work.slot_shorts, work.slot_units), work.accumulators, l1_quantized
    targets = parameters.floats, parameters.quantized, work.gradients.ft, np.zeros(tiles, np.int32)
    timing = schedule.due, schedule.steps, *step
    stream.launch(
        _update_ft, tiles * SHARES, *sources, *targets, *timing, 2 * counts.positions, FtClips.of(batch.topology.ft)
    )


@kernel
def _update_dense(
    tasks: Memory,
    variant_parts: Memory,
    parts: Memory,
    weights: Memory,
    firsts: Memory,
    seconds: Memory,
    quantized: Memory,
    step: AdamStep,
    limits: DenseRanges,
    outputs: int,
) -> None:
    variants = variant_parts.size - 1
    size, spans = weights.size // variants, tasks[1] // variants
    gradients = scratch(np.float32, DENSE_SPAN)
    for task in claimed(tasks):
        variant, start = task // spans, task % spans * DENSE_SPAN
        count = min(DENSE_SPAN, size - start)
        fill_with_zeros(gradients, 0, DENSE_SPAN)
        for part in range(peek(variant_parts, variant), peek(variant_parts, variant + 1)):
            for k in range(count):
                gradients[k] += peek(parts, part * size + start + k)
        for k in range(count):
            at, is_bias = variant * size + start + k, start + k >= size - outputs
            scale, clip = (
                (limits.bias_scale, limits.bias_clip) if is_bias else (limits.weight_scale, limits.weight_clip)
            )
            decay = np.float32(0) if is_bias else step.decay
            old = load(weights, at, 1), load(firsts, at, 1), load(seconds, at, 1)
            weight, first, second = _step(old, load(gradients, k, 1), step, decay, clip)
            store(weights, at, weight)
            store(firsts, at, first)
            store(seconds, at, second)
            store(quantized, at, _quantize(weight, scale))


def update_dense(
    stream: LaunchStream,
    batch: Batch,
    layer: Layer,
    variants: range,
    parameters: Parameters,
    parts: Buffer,
    step: AdamStep,
) -> None:
    _, rows, outputs = layer.shape
    # `sum_l1_gradient` leaves a part for each variant, and the head one for each group.
    is_l1 = layer is batch.topology.dense_layers[0]
    variant_parts = np.arange(variants.stop + 1, dtype=np.uint32) if is_l1 else batch.variant_groups
    buffers = variant_parts[variants.start : variants.stop + 1], parts, *parameters.of_variants(layer, variants)
    tasks = len(variants) * ceil_div(rows * outputs, DENSE_SPAN)
    stream.launch(_update_dense, tasks, *buffers, step, DenseRanges.of(layer), outputs)
