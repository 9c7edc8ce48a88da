"""AdamW on the CPU. FT's gradient is summed here too, so that it never travels to main memory and back."""

import numpy as np

from kernels.common import (
    ADAM_EPSILON,
    BUCKET_ROWS,
    FACTORIZER_CLIP,
    FT,
    FT_SCALE,
    JUST_UNDER_HALF,
    L1,
    OWN_KING_ROWS,
    TILE,
    AdamStep,
    Batch,
    Buffer,
    FtStep,
    LayerSpec,
    Parameters,
    PlannedBatch,
    Stream,
    Workspace,
    ceil_div,
)
from kernels.cpu.backward import MAX_VARIANTS, SLAB, TILE_L1_WORDS, add_bucket, transpose_l1_tile
from kernels.cpu.forward import fill_with_zeros
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
    clamp,
    convert,
    copysign,
    fma,
    inline,
    load,
    magnitude,
    peek,
    prefetch,
    scratch,
    sqrt,
    store,
    store_past_cache,
    where,
    zeros,
)
from kernels.cpu.tasks import claimed, count_arrival, kernel

WEIGHT_CLIP, BIAS_CLIP = FT.weight_clip, FT.bias_clip
# The moments of an unused row decay for ever, and a CPU is many times slower on denormal numbers.
NEGLIGIBLE = 1e-30
SHARES = 4  # tasks a tile, each with a share of the buckets
AHEAD = 8  # rows
DENSE_SPAN = 2048


@inline
def _adamw(weight: Vec, first: Vec, second: Vec, gradient: Vec, step: AdamStep, decay: float, clip: float) -> tuple:
    first = fma(first, step.beta1, gradient * step.gain1)
    second = fma(second, step.beta2, gradient * gradient * step.gain2)
    first = where(magnitude(first) > NEGLIGIBLE, first, 0)
    second = where(second > NEGLIGIBLE, second, 0)
    move = first * step.rate / (sqrt(second * step.unbias2) + ADAM_EPSILON)
    return clamp(weight - fma(weight, decay, move), -clip, clip), first, second


@inline
def _step_row(layer: tuple, at: int, gradient: Vec, step: AdamStep, decay: float, clip: float) -> Vec:
    weights, firsts, seconds = layer
    weight, first, second = _adamw(
        load(weights, at, TILE), load(firsts, at, TILE), load(seconds, at, TILE), gradient, step, decay, clip
    )
    store(weights, at, weight)
    store(firsts, at, first)
    store(seconds, at, second)
    return weight


@inline
def _quantize(weight: Vec, scale: float) -> Vec:
    scaled = weight * scale
    return convert(scaled + copysign(JUST_UNDER_HALF, scaled), np.int32)


@inline
def _catch_up_and_step(layer: tuple, at: int, gradient: Vec, step: AdamStep, missed: Memory, count: int) -> None:
    """`missed` are the constants of the `count` steps before this one, which the row takes without a gradient."""
    weight, first, second = load(layer[0], at, TILE), load(layer[1], at, TILE), load(layer[2], at, TILE)
    for k in range(count):
        earlier = AdamStep(
            step.beta1, step.beta2, step.gain1, step.gain2, missed[4 * k], missed[4 * k + 1], missed[4 * k + 2]
        )
        weight, first, second = _adamw(
            weight, first, second, zeros(np.float32, TILE), earlier, earlier.decay, WEIGHT_CLIP
        )
    weight, first, second = _adamw(weight, first, second, gradient, step, step.decay, WEIGHT_CLIP)
    store(layer[0], at, weight)
    store(layer[1], at, first)
    store(layer[2], at, second)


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
    layer: tuple, slab: Memory, share: Memory, due: Memory, steps: Memory, step: AdamStep, turn: int
) -> None:
    """Steps a bucket's due rows in one tile. It moves their gradient from `slab` to a share of the factorizer's."""
    for rank in range(BUCKET_ROWS):
        at, turns, later = _due_row(due, rank)
        if turns == 0:
            break
        for array in layer:
            _prefetch_row(array, later)
        gradient, missed = load(slab, at, TILE), turns - 1
        store(slab, at, zeros(np.float32, TILE))
        store(share, at, load(share, at, TILE) + gradient)
        _catch_up_and_step(layer, at, gradient, step, advance(steps, 4 * (turn - missed)), missed)


@inline
def _mirror_bucket(mirror: Memory, weights: Memory, factorizer: Memory, due: Memory) -> None:
    for rank in range(BUCKET_ROWS):
        at, turns, later = _due_row(due, rank)
        if turns == 0:
            break
        _prefetch_row(weights, later)
        weight = load(weights, at, TILE) + load(factorizer, at, TILE)
        store_past_cache(mirror, at, convert(_quantize(weight, FT_SCALE), np.int16))


@inline
def _finish_tile(layer: tuple, mirror: Memory, shares: Memory, due: Memory, step: AdamStep) -> None:
    """Steps the factorizer and the biases, and rewrites the mirror of every due row."""
    inputs, bias_gradient = due.size, zeros(np.float32, TILE)
    for row in range(BUCKET_ROWS):
        gradient = load(shares, row * TILE, TILE)
        for share in range(1, SHARES):
            gradient += load(shares, share * SLAB + row * TILE, TILE)
        if OWN_KING_ROWS <= row < OWN_KING_ROWS + 64:  # every perspective has exactly one of these
            bias_gradient += gradient
        _step_row(layer, (inputs + row) * TILE, gradient, step, step.decay, FACTORIZER_CLIP)
    biases = _step_row(layer, (inputs + BUCKET_ROWS) * TILE, bias_gradient, step, 0.0, BIAS_CLIP)
    store(mirror, inputs * TILE, convert(_quantize(biases, FT_SCALE), np.int16))

    factorizer = advance(layer[0], inputs * TILE)
    for first in range(0, inputs, BUCKET_ROWS):
        _mirror_bucket(advance(mirror, first * TILE), advance(layer[0], first * TILE), factorizer, advance(due, first))


@inline
def _advance_all(layer: tuple, at: int) -> tuple:
    return advance(layer[0], at), advance(layer[1], at), advance(layer[2], at)


@kernel
def _update_ft(
    tasks: Memory,
    lists: tuple,
    by_slot: tuple,
    accumulators: Memory,
    l1: Memory,
    layer: tuple,
    mirror: Memory,
    shares: Memory,
    arrivals: Memory,
    due: Memory,
    steps: Memory,
    step: AdamStep,
    turn: int,
    slot_count: int,
) -> None:
    """A task is a quarter of the buckets in one tile. Whoever ends a tile's last task goes on to its factorizer.

    A bucket's gradient stays in the L2 cache until it is used, and the tile's weights in L3 until they are mirrored.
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
                _step_bucket(rows, slab, own_share, due_rows, steps, step, turn)
        if count_arrival(arrivals, tile) == SHARES:
            tile_mirror = advance(mirror, tile * (mirror.size // tiles))
            _finish_tile(tile_layer, tile_mirror, advance(shares, tile * SHARES * SLAB), due, step)


def update_ft(
    stream: Stream, batch: PlannedBatch, layer: Parameters, l1_mirror: Buffer, work: Workspace, step: FtStep
) -> None:
    tiles, counts, schedule = batch.shape.tiles, batch.counts, work.schedule
    assert batch.shape.variants <= MAX_VARIANTS
    lists = batch.segments[: 4 * counts.segments], batch.chunks, batch.plans
    sources = lists, (batch.halves, work.slot_shorts, work.slot_units), work.accumulators, l1_mirror
    targets = layer[:3], layer.mirror, work.gradients.ft, np.zeros(tiles, np.int32)
    timing = schedule.due, schedule.steps, *step
    stream.launch(_update_ft, tiles * SHARES, *sources, *targets, *timing, 2 * counts.positions)


@kernel
def _update_dense(
    tasks: Memory,
    variant_parts: Memory,
    parts: Memory,
    weights: Memory,
    firsts: Memory,
    seconds: Memory,
    mirror: Memory,
    step: AdamStep,
    limits: tuple,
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
            scale, clip, decay = (limits[1], limits[3], 0.0) if is_bias else (limits[0], limits[2], float(step.decay))
            old = load(weights, at, 1), load(firsts, at, 1), load(seconds, at, 1)
            weight, first, second = _adamw(old[0], old[1], old[2], load(gradients, k, 1), step, decay, clip)
            store(weights, at, weight)
            store(firsts, at, first)
            store(seconds, at, second)
            store(mirror, at, _quantize(weight, scale))


def update_dense(
    stream: Stream, batch: Batch, spec: LayerSpec, layer: Parameters, parts: Buffer, step: AdamStep
) -> None:
    variants, rows, outputs = batch.shape.of(spec)
    tasks, limits = variants * ceil_div(rows * outputs, DENSE_SPAN), tuple(map(float, spec[1:]))
    variant_parts = np.arange(variants + 1, dtype=np.uint32) if spec == L1 else batch.variant_groups
    stream.launch(_update_dense, tasks, variant_parts, parts, *layer, step, limits, outputs)
