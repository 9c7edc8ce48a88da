"""The update rules on the CPU. FT's gradient is summed here too, so that it never travels to main memory and back."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels import formulas
from kernels.buffers import Batch, Buffer, FtStep, Parameters, PlannedBatch, ScratchSizes, Workspace
from kernels.cpu import simd
from kernels.cpu.backward import (
    SLAB,
    ChunkLists,
    SlotInputs,
    delta_source,
    deltas_form,
    gradient_sources,
    segment_adder,
)
from kernels.cpu.blocks import fill_with_zeros, quantize
from kernels.cpu.inlining import inline
from kernels.cpu.kept import KEPT, Kept, choose_scale, kept_of, kept_tile
from kernels.cpu.operations import vector_formula
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, scratch, store, zeros
from kernels.cpu.tasks import claimed, count_arrival, kernel, kernel_factory
from kernels.dense_update import DenseScales, DenseUpdate
from kernels.formulas import AdamStep, LayerStep
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS, OWN_KING_ROWS, TILE, Topology, ceil_div
from kernels.units import FtForm, L1Form

SHARES = 4  # tasks a tile, each with a share of the buckets
AHEAD = 8  # rows
DENSE_SPAN = 2048
MEAN_SPAN = 1 << 18

Arrays: TypeAlias = tuple[Memory, Memory, Memory, Memory]  # a layer's weights, their two moments, and the slow weights
State: TypeAlias = tuple[Vec, Vec, Vec]  # the first three, of one row in one tile

adamw = vector_formula(formulas.adamw)
look_ahead = vector_formula(formulas.look_ahead)
within_shared_clip = vector_formula(formulas.within_shared_clip)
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


def forward_weights_maker(form: FtForm) -> Callable[[Vec], Vec]:
    """Gives the function that makes of FT's weights what the passes see."""
    scale = form.scale
    return inline((lambda weights: convert(quantize(weights, scale), np.int16)) if form.is_rounded else lambda w: w)


@inline
def catch_up(state: State, steps: Memory, first_missed: int, end: int, step: AdamStep, slow: Memory, at: int) -> State:
    """Takes the steps from `first_missed` to before `end`, in which the row had no gradient."""
    beta1, beta2, gain1, gain2, _, _, _, _, epsilon, clip = step
    for missed in range(first_missed, end):
        rate, unbias2 = peek(steps, 4 * missed), peek(steps, 4 * missed + 1)
        decay, looks_ahead = peek(steps, 4 * missed + 2), peek(steps, 4 * missed + 3)
        earlier = AdamStep(beta1, beta2, gain1, gain2, rate, unbias2, decay, looks_ahead, epsilon, clip)
        state = take_step(state, zeros(np.float32, TILE), earlier, slow, at)
    return state


@inline
def _due_row(due: Memory, rank: int) -> tuple[int, int, int]:
    """Where the row lies in its bucket, how many steps it takes, and where a later one lies that is worth fetching."""
    entry, later = peek(due, rank), peek(due, min(rank + AHEAD, BUCKET_ROWS - 1))
    return (entry & 0x3FF) * TILE, entry >> 10, (later & 0x3FF) * TILE


@inline
def prefetch_row(array: Memory, at: int) -> None:
    prefetch(array, at)
    prefetch(array, at + TILE // 2)


@inline
def _step_bucket(
    layer: Arrays, slab: Memory, share: Memory, due: Memory, steps: Memory, step: AdamStep, steps_since_sync: int
) -> None:
    """Steps a bucket's due rows in one tile. It moves their gradient from `slab` to a share of the factorizer's."""
    for rank in range(BUCKET_ROWS):
        at, steps_due, later = _due_row(due, rank)
        if steps_due == 0:
            break
        for array in layer[:3]:
            prefetch_row(array, later)
        if step.looks_ahead:
            prefetch_row(layer[3], later)
        gradient = load(slab, at, TILE)
        store(slab, at, zeros(np.float32, TILE))
        store(share, at, load(share, at, TILE) + gradient)
        state = catch_up(
            load_state(layer, at), steps, steps_since_sync + 1 - steps_due, steps_since_sync, step, layer[3], at
        )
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
def _update_ft_kernel(form: FtForm, l1_form: L1Form) -> Dispatcher:
    has_factorizer, is_factorized = form.has_factorizer, form.is_factorized
    source, to_copy = delta_source(l1_form), forward_weights_maker(form)
    (weight_type, weight_room, stage_weights, _), add_segment = source, segment_adder(source)

    @inline
    def write_bucket(forward_weights: Memory, weights: Memory, factorizer: Memory, due: Memory) -> None:
        for rank in range(BUCKET_ROWS):
            at, steps_due, later = _due_row(due, rank)
            if steps_due == 0:
                break
            prefetch_row(weights, later)
            weight = load(weights, at, TILE)
            if is_factorized:
                weight += load(factorizer, at, TILE)
            simd.store_past_cache(forward_weights, at, to_copy(weight))

    @inline
    def finish_tile(
        layer: Arrays, forward_weights: Memory, shares: Memory, due: Memory, bias_step: Memory, factorizer_step: Memory
    ) -> None:
        """Steps the factorizer and the biases, and rewrites the due rows' forward weights."""
        inputs = due.size
        factorizer = advance_all(layer, inputs * TILE)
        if is_factorized:
            step_shared_rows(factorizer, shares, read_step(factorizer_step))
        biases = step_biases(advance_all(factorizer, SLAB * has_factorizer), shares, read_step(bias_step))
        store(forward_weights, inputs * TILE, to_copy(biases))
        for first in range(0, inputs, BUCKET_ROWS):
            rows = advance(layer[0], first * TILE)
            write_bucket(advance(forward_weights, first * TILE), rows, factorizer[0], advance(due, first))

    @kernel
    def _update_ft(
        tasks: Memory,
        lists: ChunkLists,
        by_slot: SlotInputs,
        accumulators: Memory,
        l1: Memory,
        layer: Arrays,
        forward_weights: Memory,
        shares: Memory,
        arrivals: Memory,
        kept: Kept,
        due: Memory,
        steps: Memory,
        weight_step: Memory,
        bias_step: Memory,
        factorizer_step: Memory,
        steps_since_sync: int,
        slot_count: int,
    ) -> None:
        """Sums FT's gradient, steps the due rows, the factorizer and the biases, and rewrites the forward weights.

        A task owns a quarter of the buckets in one tile. It sums one bucket's gradient into a slab, which stays in the
        second-level cache, steps that bucket's rows at once, and adds the slab to its share of the factorizer's
        gradient. Whoever ends a tile's last task adds the four shares in a fixed order, steps the factorizer, and
        rewrites the tile's rows while they are still in the last-level cache. Any listed tables get the deltas too.
        """
        tiles, buckets, segments = arrivals.size, due.size // BUCKET_ROWS, lists[0]
        l1_weights, slab = scratch(weight_type, weight_room), scratch(np.float32, SLAB)
        step = read_step(weight_step)
        fill_with_zeros(slab, 0, SLAB)
        for task in claimed(tasks):
            tile, own_share = task // SHARES, advance(shares, task * SLAB)
            tile_layer = advance_all(layer, tile * (layer[0].size // tiles))
            in_tile, own_kept = advance(accumulators, tile * slot_count * TILE), kept_tile(kept, tile, slot_count)
            stage_weights(l1_weights, l1, tile, tiles, by_slot)
            fill_with_zeros(own_share, 0, SLAB)
            for bucket in range(buckets):
                # Dealt along the board's diagonals, so that every share gets some of the popular buckets.
                if (bucket + bucket // SHARES) % SHARES == task % SHARES:
                    for segment in range(segments.size // 4):
                        if peek(segments, 4 * segment + 3) == bucket:
                            add_segment(slab, segment, lists, l1_weights, in_tile, by_slot, own_kept)
                    rows, due_rows = advance_all(tile_layer, bucket * SLAB), advance(due, bucket * BUCKET_ROWS)
                    _step_bucket(rows, slab, own_share, due_rows, steps, step, steps_since_sync)
            if count_arrival(arrivals, tile) == SHARES:
                tile_copy = advance(forward_weights, tile * (forward_weights.size // tiles))
                tile_shares = advance(shares, tile * SHARES * SLAB)
                finish_tile(tile_layer, tile_copy, tile_shares, due, bias_step, factorizer_step)

    return _update_ft


def update_ft(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    topology, tiles, schedule = batch.topology, batch.topology.padded_width // TILE, work.schedule
    targets = parameters.stepped, parameters.forward_weights, work.slabs, np.zeros(tiles, np.int32)
    sources = gradient_sources(batch, l1_weights, work)
    timing = schedule.due, schedule.steps, *as_stored(step.constants), step.steps_since_sync
    chosen = _update_ft_kernel(FtForm.of(topology), deltas_form(work))
    choose_scale(stream, batch, l1_weights, work)
    stream.launch(chosen, tiles * SHARES, *sources, *targets, kept_of(work), *timing, 2 * batch.counts.positions)


def scratch_sizes(topology: Topology, positions: int) -> ScratchSizes:
    kept = (2 * positions + 1) * topology.padded_width * KEPT.itemsize // 4 if topology.has_lists else 0
    return ScratchSizes(SHARES * BUCKET_ROWS * topology.padded_width, kept_deltas=kept, kept_scales=1)


@kernel
def _quantize_ft(tasks: Memory, forward_weights: Memory, quantized: Memory, scale: float) -> None:
    """A task is a tile."""
    size = forward_weights.size // tasks[1]
    for tile in claimed(tasks):
        for at in range(tile * size, (tile + 1) * size, TILE):
            store(quantized, at, convert(quantize(load(forward_weights, at, TILE), scale), np.int16))


def quantize_ft(stream: LaunchStream, topology: Topology, parameters: Parameters) -> None:
    buffers = parameters.forward_weights, parameters.quantized
    stream.launch(_quantize_ft, topology.padded_width // TILE, *buffers, np.float32(topology.ft.weights.scale))


def _dense_stepper(lanes: int) -> Callable[..., None]:
    @inline
    def step_values(buffers: Memory, at: int, index: int, gradients: Memory, step: AdamStep, rounding: Memory) -> None:
        weights, firsts, seconds, slow, quantized, rounded, unrounded, shared = buffers
        scale, unit, has_shared = rounding
        old = load(weights, at, lanes), load(firsts, at, lanes), load(seconds, at, lanes)
        weight, first, second = adamw(old[0], old[1], old[2], load(gradients, 0, lanes), step)
        if step.looks_ahead:
            weight = look_ahead(weight, load(slow, at, lanes))
            store(slow, at, weight)
        if has_shared:
            weight = within_shared_clip(weight, load(shared, index, lanes), load(unrounded, at, lanes), step.clip)
        store(weights, at, weight)
        store(firsts, at, first)
        store(seconds, at, second)
        if has_shared:
            weight += load(shared, index, lanes)
        whole = quantize(weight, scale) if scale else simd.reinterpret(weight, np.int32)
        store(quantized, at, whole)
        store(rounded, at, convert(whole, np.float32) * unit if scale else weight)
        store(unrounded, at, weight)

    return step_values


_step_one, _step_a_tile = _dense_stepper(1), _dense_stepper(TILE)


@kernel
def _update_dense(
    tasks: Memory,
    output_bucket_parts: Memory,
    parts: Memory,
    buffers: Memory,
    steps: Memory,
    scales: DenseScales,
    sizes: Memory,
) -> None:
    """A task is a stretch of one output bucket."""
    span, size, live, first_bias, stride, has_shared = sizes
    weight_step, bias_step, gradients = read_step(steps[0]), read_step(steps[1]), scratch(np.float32, DENSE_SPAN)
    of_weights, of_biases = (scales[0], scales[1], has_shared), (scales[2], scales[3], has_shared)
    for task in claimed(tasks):
        output_bucket, stretch = divmod(task, (size + DENSE_SPAN - 1) // DENSE_SPAN)
        start, end = stretch * DENSE_SPAN, min((stretch + 1) * DENSE_SPAN, size)
        fill_with_zeros(gradients, 0, DENSE_SPAN)
        for part in range(peek(output_bucket_parts, output_bucket), peek(output_bucket_parts, output_bucket + span)):
            for k in range(end - start):
                gradients[k] += peek(parts, part * stride + start + k)
        whole_tiles = max(min(end, live) - start, 0) // TILE * TILE
        for index in range(start, start + whole_tiles, TILE):
            _step_a_tile(
                buffers, output_bucket * size + index, index, advance(gradients, index - start), weight_step, of_weights
            )
        for index in range(start + whole_tiles, end):
            if not live <= index < first_bias:
                step, rounding = (weight_step, of_weights) if index < live else (bias_step, of_biases)
                _step_one(
                    buffers, output_bucket * size + index, index, advance(gradients, index - start), step, rounding
                )


def update_dense(stream: LaunchStream, batch: Batch, update: DenseUpdate, step: LayerStep) -> None:
    buckets = update.buckets
    first_parts = update.counting if update.is_l1 or update.is_psqt else batch.output_bucket_groups
    tasks, sizes = len(buckets) * ceil_div(update.sizes[0], DENSE_SPAN), (update.span, *map(int, update.sizes))
    parts = first_parts[buckets.start :], update.parts
    stream.launch(_update_dense, tasks, *parts, update.buffers, as_stored(step), update.scales, sizes)


@kernel
def _add_to_mean(tasks: Memory, mean: Memory, weights: Memory, share: float) -> None:
    for task in claimed(tasks):
        for at in range(task * MEAN_SPAN, min((task + 1) * MEAN_SPAN, mean.size)):
            store(mean, at, running_mean(load(mean, at, 1), load(weights, at, 1), share))


def add_to_mean(stream: LaunchStream, mean: Buffer, weights: Buffer, share: float) -> None:
    stream.launch(_add_to_mean, ceil_div(mean.size, MEAN_SPAN), mean, weights, np.float32(share))
