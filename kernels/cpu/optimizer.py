"""The update rules on the CPU. FT's gradient is summed here too, so that it never travels to main memory and back."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels import formulas
from kernels.buffers import TILE, Batch, Buffer, FtStep, Parameters, PlannedBatch, Room, Workspace
from kernels.cpu.backward import SLAB, ChunkLists, SlotInputs, delta_source, gradient_sources, segment_adder
from kernels.cpu.operations import vector_formula
from kernels.cpu.pieces import fill_with_zeros, quantize
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
    convert,
    inline,
    load,
    peek,
    prefetch,
    scratch,
    store,
    store_past_cache,
    zeros,
)
from kernels.cpu.tasks import claimed, count_arrival, kernel, kernel_factory
from kernels.formulas import AdamStep, LayerStep
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS, OWN_KING_ROWS, THREAT_ROWS, Layer, Topology, ceil_div
from kernels.units import FtForm, L1Pass, dense_scales

SHARES = 4  # tasks a tile, each with a share of the buckets
AHEAD = 8  # rows
DENSE_SPAN = 2048
MEAN_SPAN = 1 << 18

Arrays: TypeAlias = tuple[Memory, Memory, Memory, Memory]  # a layer's weights, their two moments, and the slow weights
State: TypeAlias = tuple[Vec, Vec, Vec]  # the first three, of one row in one tile

adamw = vector_formula(formulas.adamw)
look_ahead = vector_formula(formulas.look_ahead)
running_mean = vector_formula(formulas.running_mean)


@inline
def load_state(layer: Arrays, at: int) -> State:
    return load(layer[0], at, TILE), load(layer[1], at, TILE), load(layer[2], at, TILE)


@inline
def store_state(layer: Arrays, at: int, state: State) -> None:
    store(layer[0], at, state[0])
    store(layer[1], at, state[1])
    store(layer[2], at, state[2])


@inline
def take_step(state: State, gradient: Vec, step: AdamStep, slow: Memory, at: int) -> State:
    """The slow weights stay in memory, since only one step in six of one rule needs them."""
    weights, firsts, seconds = adamw(state[0], state[1], state[2], gradient, step)
    if step.looks_ahead:
        weights = look_ahead(weights, load(slow, at, TILE))
        store(slow, at, weights)
    return weights, firsts, seconds


@inline
def read_step(s: Memory) -> AdamStep:
    return AdamStep(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9])


def as_stored(step: LayerStep) -> tuple[np.ndarray, ...]:
    """A burst's steps are arrays already, and stay views of its memory."""
    return tuple(np.asarray(each, np.float32) for each in step)


def as_seen(form: FtForm) -> Callable[[Vec], Vec]:
    """Gives the function that makes of FT's weights what the passes see."""
    scale = form.scale
    return inline((lambda weights: convert(quantize(weights, scale), np.int16)) if form.is_rounded else lambda w: w)


@inline
def catch_up(state: State, steps: Memory, first_turn: int, end: int, step: AdamStep, slow: Memory, at: int) -> State:
    """Takes the steps from `first_turn` to before `end`, in which the row had no gradient."""
    beta1, beta2, gain1, gain2, _, _, _, _, epsilon, clip = step
    for turn in range(first_turn, end):
        rate, unbias2 = peek(steps, 4 * turn), peek(steps, 4 * turn + 1)
        decay, looks_ahead = peek(steps, 4 * turn + 2), peek(steps, 4 * turn + 3)
        earlier = AdamStep(beta1, beta2, gain1, gain2, rate, unbias2, decay, looks_ahead, epsilon, clip)
        state = take_step(state, zeros(np.float32, TILE), earlier, slow, at)
    return state


@inline
def _due_row(due: Memory, rank: int) -> tuple[int, int, int]:
    """Where the row lies in its bucket, how many turns it takes, and where a later one lies that is worth fetching."""
    entry, later = peek(due, rank), peek(due, min(rank + AHEAD, BUCKET_ROWS - 1))
    return (entry & 0x3FF) * TILE, entry >> 10, (later & 0x3FF) * TILE


@inline
def prefetch_row(array: Memory, at: int) -> None:
    prefetch(array, at)
    prefetch(array, at + TILE // 2)


@inline
def _step_bucket(
    layer: Arrays, slab: Memory, share: Memory, due: Memory, steps: Memory, step: AdamStep, turn: int
) -> None:
    """Steps a bucket's due rows in one tile. It moves their gradient from `slab` to a share of the factorizer's."""
    for rank in range(BUCKET_ROWS):
        at, turns, later = _due_row(due, rank)
        if turns == 0:
            break
        for array in layer[:3]:
            prefetch_row(array, later)
        if step.looks_ahead:
            prefetch_row(layer[3], later)
        gradient = load(slab, at, TILE)
        store(slab, at, zeros(np.float32, TILE))
        store(share, at, load(share, at, TILE) + gradient)
        state = catch_up(load_state(layer, at), steps, turn + 1 - turns, turn, step, layer[3], at)
        store_state(layer, at, take_step(state, gradient, step, layer[3], at))


@inline
def advance_all(layer: Arrays, at: int) -> Arrays:
    return advance(layer[0], at), advance(layer[1], at), advance(layer[2], at), advance(layer[3], at)


@inline
def _added_shares(shares: Memory, row: int) -> Vec:
    gradient = load(shares, row * TILE, TILE)
    for share in range(1, SHARES):
        gradient += load(shares, share * SLAB + row * TILE, TILE)
    return gradient


@inline
def step_shared_rows(rows: Arrays, shares: Memory, step: AdamStep) -> None:
    """Steps 768 rows of one tile, whose gradient is the sum of the shares."""
    for row in range(BUCKET_ROWS):
        state = take_step(load_state(rows, row * TILE), _added_shares(shares, row), step, rows[3], row * TILE)
        store_state(rows, row * TILE, state)


@inline
def step_biases(biases: Arrays, shares: Memory, step: AdamStep) -> Vec:
    """Every perspective has exactly one own king, so their gradient is the sum of those rows'. Returns the biases."""
    gradient = zeros(np.float32, TILE)
    for row in range(OWN_KING_ROWS, OWN_KING_ROWS + 64):
        gradient += _added_shares(shares, row)
    state = take_step(load_state(biases, 0), gradient, step, biases[3], 0)
    store_state(biases, 0, state)
    return state[0]


@kernel_factory
def _update_ft_kernel(form: FtForm, l1_pass: L1Pass | None) -> Dispatcher:
    has_factorizer, is_factorized = form.has_factorizer, form.is_factorized
    source, to_seen = delta_source(l1_pass), as_seen(form)
    (weight_type, weight_room, stage_weights, _), add_segment = source, segment_adder(source)

    @inline
    def write_bucket(seen: Memory, weights: Memory, factorizer: Memory, due: Memory) -> None:
        for rank in range(BUCKET_ROWS):
            at, turns, later = _due_row(due, rank)
            if turns == 0:
                break
            prefetch_row(weights, later)
            weight = load(weights, at, TILE)
            if is_factorized:
                weight += load(factorizer, at, TILE)
            store_past_cache(seen, at, to_seen(weight))

    @inline
    def finish_tile(
        layer: Arrays, seen: Memory, shares: Memory, due: Memory, bias_step: Memory, factorizer_step: Memory
    ) -> None:
        """Steps the factorizer and the biases, and rewrites every due row as it is seen."""
        inputs = due.size
        factorizer = advance_all(layer, inputs * TILE)
        if is_factorized:
            step_shared_rows(factorizer, shares, read_step(factorizer_step))
        biases = step_biases(advance_all(factorizer, SLAB * has_factorizer), shares, read_step(bias_step))
        store(seen, inputs * TILE, to_seen(biases))
        for first in range(0, inputs, BUCKET_ROWS):
            rows = advance(layer[0], first * TILE)
            write_bucket(advance(seen, first * TILE), rows, factorizer[0], advance(due, first))

    @kernel
    def _update_ft(
        tasks: Memory,
        lists: ChunkLists,
        by_slot: SlotInputs,
        accumulators: Memory,
        l1: Memory,
        layer: Arrays,
        seen: Memory,
        shares: Memory,
        arrivals: Memory,
        due: Memory,
        steps: Memory,
        weight_step: Memory,
        bias_step: Memory,
        factorizer_step: Memory,
        turn: int,
        slot_count: int,
    ) -> None:
        """Sums FT's gradient, steps the due rows, the factorizer and the biases, and rewrites them as they are seen.

        A task owns a quarter of the buckets in one tile. It sums one bucket's gradient into a slab, which stays in the
        second-level cache, steps that bucket's rows at once, and adds the slab to its share of the factorizer's
        gradient. Whoever ends a tile's last task adds the four shares in a fixed order, steps the factorizer, and
        rewrites the tile's rows while they are still in the last-level cache.
        """
        tiles, buckets, segments = arrivals.size, due.size // BUCKET_ROWS, lists[0]
        l1_weights, slab = scratch(weight_type, weight_room), scratch(np.float32, SLAB)
        step = read_step(weight_step)
        fill_with_zeros(slab, 0, SLAB)
        for task in claimed(tasks):
            tile, own_share = task // SHARES, advance(shares, task * SLAB)
            tile_layer = advance_all(layer, tile * (layer[0].size // tiles))
            in_tile = advance(accumulators, tile * slot_count * TILE)
            stage_weights(l1_weights, l1, tile, tiles * TILE)
            fill_with_zeros(own_share, 0, SLAB)
            for bucket in range(buckets):
                # Dealt along the board's diagonals, so that every share gets some of the popular buckets.
                if (bucket + bucket // SHARES) % SHARES == task % SHARES:
                    for segment in range(segments.size // 4):
                        if peek(segments, 4 * segment + 3) == bucket:
                            add_segment(slab, segment, lists, l1_weights, in_tile, by_slot)
                    rows, due_rows = advance_all(tile_layer, bucket * SLAB), advance(due, bucket * BUCKET_ROWS)
                    _step_bucket(rows, slab, own_share, due_rows, steps, step, turn)
            if count_arrival(arrivals, tile) == SHARES:
                tile_seen = advance(seen, tile * (seen.size // tiles))
                tile_shares = advance(shares, tile * SHARES * SLAB)
                finish_tile(tile_layer, tile_seen, tile_shares, due, bias_step, factorizer_step)

    return _update_ft


def update_ft(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_seen: Buffer, work: Workspace, step: FtStep
) -> None:
    topology, tiles, schedule = batch.topology, batch.topology.width // TILE, work.schedule
    targets = parameters.stepped, parameters.seen, work.gradients.ft, np.zeros(tiles, np.int32)
    sources = gradient_sources(batch, l1_seen, work)
    timing = schedule.due, schedule.steps, *as_stored(step.constants), step.turn
    chosen = _update_ft_kernel(FtForm.of(topology), None if topology.has_byte_l1 else L1Pass.in_training(topology))
    stream.launch(chosen, tiles * SHARES, *sources, *targets, *timing, 2 * batch.counts.positions)


def ft_room(topology: Topology, positions: int) -> Room:
    """There is room for a thread on each tile of TI. That of threads that do not exist is never touched."""
    threats = (THREAT_ROWS + 1) * topology.width if topology.has_threats else 0
    return Room(SHARES * BUCKET_ROWS * topology.width, threat_gradients=threats)


@kernel
def _quantize_ft(tasks: Memory, seen: Memory, quantized: Memory, scale: float) -> None:
    """A task is a tile."""
    size = seen.size // tasks[1]
    for tile in claimed(tasks):
        for at in range(tile * size, (tile + 1) * size, TILE):
            store(quantized, at, convert(quantize(load(seen, at, TILE), scale), np.int16))


def quantize_ft(stream: LaunchStream, topology: Topology, parameters: Parameters) -> None:
    buffers = parameters.seen, parameters.quantized
    stream.launch(_quantize_ft, topology.width // TILE, *buffers, np.float32(topology.ft.weights.scale))


@kernel
def _update_dense(
    tasks: Memory,
    variant_parts: Memory,
    parts: Memory,
    weights: Memory,
    firsts: Memory,
    seconds: Memory,
    slow: Memory,
    quantized: Memory,
    stored_weight_step: Memory,
    stored_bias_step: Memory,
    weight_scale: float,
    bias_scale: float,
    outputs: int,
) -> None:
    variants, weight_step, bias_step = (
        variant_parts.size - 1,
        read_step(stored_weight_step),
        read_step(stored_bias_step),
    )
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
            scale, step = (bias_scale, bias_step) if is_bias else (weight_scale, weight_step)
            old = load(weights, at, 1), load(firsts, at, 1), load(seconds, at, 1)
            weight, first, second = adamw(old[0], old[1], old[2], load(gradients, k, 1), step)
            if step.looks_ahead:
                weight = look_ahead(weight, load(slow, at, 1))
                store(slow, at, weight)
            store(weights, at, weight)
            store(firsts, at, first)
            store(seconds, at, second)
            store(quantized, at, convert(quantize(weight, scale), quantized) if scale else convert(weight, quantized))


def update_dense(
    stream: LaunchStream,
    batch: Batch,
    layer: Layer,
    variants: range,
    parameters: Parameters,
    parts: Buffer,
    step: LayerStep,
) -> None:
    (_, rows, outputs), own = layer.shape, parameters.of_variants(layer, variants)
    # `sum_l1_gradient` leaves a part for each variant, and the head one for each group.
    is_l1 = layer is batch.topology.dense_layers[0]
    variant_parts = np.arange(variants.stop + 1, dtype=np.uint32) if is_l1 else batch.variant_groups
    buffers = variant_parts[variants.start : variants.stop + 1], parts, *own.stepped, own.quantized
    tasks = len(variants) * ceil_div(rows * outputs, DENSE_SPAN)
    stream.launch(_update_dense, tasks, *buffers, *as_stored(step)[:2], *dense_scales(layer), outputs)


@kernel
def _add_to_mean(tasks: Memory, mean: Memory, weights: Memory, share: float) -> None:
    for task in claimed(tasks):
        for at in range(task * MEAN_SPAN, min((task + 1) * MEAN_SPAN, mean.size)):
            store(mean, at, running_mean(load(mean, at, 1), load(weights, at, 1), share))


def add_to_mean(stream: LaunchStream, mean: Buffer, weights: Buffer, share: float) -> None:
    stream.launch(_add_to_mean, ceil_div(mean.size, MEAN_SPAN), mean, weights, np.float32(share))
