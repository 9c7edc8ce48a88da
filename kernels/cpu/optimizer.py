"""AdamW on the CPU. The FT pass is bound by memory, so it touches every byte once."""

import numpy as np

from kernels.common import (
    ADAM_EPSILON,
    BUCKET_ROWS,
    FACTORIZER_CLIP,
    FT,
    FT_SCALE,
    JUST_UNDER_HALF,
    OWN_KING_ROWS,
    TILE,
    AdamStep,
    Batch,
    Buffer,
    LayerSpec,
    Parameters,
    Stream,
    ceil_div,
)
from kernels.cpu.backward import SLAB
from kernels.cpu.forward import fill_with_zeros
from kernels.cpu.simd import (
    Memory,
    Vec,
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
    where,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel

WEIGHT_CLIP, BIAS_CLIP = FT.weight_clip, FT.bias_clip
# The moments of an unused row decay for ever, and a CPU is many times slower on denormal numbers.
NEGLIGIBLE = 1e-30
BANDS = 4  # tasks a tile: the gradients of a band of rows stay in L2 between their two uses
BAND = SLAB // BANDS
AHEAD = 512  # floats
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


@kernel
def _update_ft(
    tasks: Memory,
    spills: Memory,
    slabs: Memory,
    weights: Memory,
    firsts: Memory,
    seconds: Memory,
    mirror: Memory,
    step: AdamStep,
) -> None:
    """A task is a band of the 768 rows in one tile: first in the factorizer, then in every bucket."""
    layer, buckets, tiles = (weights, firsts, seconds), spills.size - 1, tasks[1] // BANDS
    factorizer = scratch(np.float32, BAND)
    for task in claimed(tasks):
        tile, band = task // BANDS, task % BANDS * BAND
        masters, gradients = tile * (weights.size // tiles) + band, tile * (slabs.size // tiles) + band
        mirrored = tile * (mirror.size // tiles) + band

        fill_with_zeros(factorizer, 0, BAND)
        for slab in range(peek(spills, buckets)):
            for k in range(0, BAND, TILE):
                store(factorizer, k, load(factorizer, k, TILE) + load(slabs, gradients + slab * SLAB + k, TILE))
        for k in range(0, BAND, TILE):
            at, gradient = masters + buckets * SLAB + k, load(factorizer, k, TILE)
            store(factorizer, k, _step_row(layer, at, gradient, step, step.decay, FACTORIZER_CLIP))

        for bucket in range(buckets):
            for k in range(0, BAND, TILE):
                at = masters + bucket * SLAB + k
                ahead = at + AHEAD + (SLAB - BAND if k + AHEAD >= BAND else 0)
                for line in range(0, TILE, 16):
                    prefetch(weights, ahead + line)
                    prefetch(firsts, ahead + line)
                    prefetch(seconds, ahead + line)
                prefetch(mirror, ahead - masters + mirrored)
                gradient = load(slabs, gradients + bucket * SLAB + k, TILE)
                for slab in range(peek(spills, bucket), peek(spills, bucket + 1)):
                    gradient += load(slabs, gradients + slab * SLAB + k, TILE)
                weight = _step_row(layer, at, gradient, step, step.decay, WEIGHT_CLIP) + load(factorizer, k, TILE)
                store(mirror, mirrored + bucket * SLAB + k, convert(_quantize(weight, FT_SCALE), np.int16))


@kernel
def _update_ft_biases(
    tasks: Memory,
    segments: Memory,
    slabs: Memory,
    weights: Memory,
    firsts: Memory,
    seconds: Memory,
    mirror: Memory,
    step: AdamStep,
    segment_count: int,
) -> None:
    """Every perspective has its own king, so the biases' gradient is the sum of those rows'."""
    tiles = tasks[1]
    for tile in claimed(tasks):
        gradient = zeros(np.float32, TILE)
        for segment in range(segment_count):
            slab, bucket = peek(segments, 4 * segment), peek(segments, 4 * segment + 3)
            row = slab * BUCKET_ROWS + OWN_KING_ROWS + bucket // 4 * 8 + bucket % 4
            gradient += load(slabs, tile * (slabs.size // tiles) + row * TILE, TILE)
        at = (tile + 1) * (weights.size // tiles) - TILE
        bias = _step_row((weights, firsts, seconds), at, gradient, step, 0.0, BIAS_CLIP)
        store(mirror, (tile + 1) * (mirror.size // tiles) - 2 * TILE, convert(_quantize(bias, FT_SCALE), np.int16))


def update_ft(stream: Stream, batch: Batch, layer: Parameters, slabs: Buffer, step: AdamStep) -> None:
    tiles = batch.shape.tiles
    stream.launch(_update_ft, tiles * BANDS, batch.bucket_spills, slabs, *layer, step)
    stream.launch(_update_ft_biases, tiles, batch.segments, slabs, *layer, step, batch.counts.segments)


@kernel
def _update_dense(
    tasks: Memory,
    variant_groups: Memory,
    parts: Memory,
    weights: Memory,
    firsts: Memory,
    seconds: Memory,
    mirror: Memory,
    step: AdamStep,
    limits: tuple,
    outputs: int,
) -> None:
    variants = variant_groups.size - 1
    size, spans = weights.size // variants, tasks[1] // variants
    gradients = scratch(np.float32, DENSE_SPAN)
    for task in claimed(tasks):
        variant, start = task // spans, task % spans * DENSE_SPAN
        count = min(DENSE_SPAN, size - start)
        fill_with_zeros(gradients, 0, DENSE_SPAN)
        for group in range(peek(variant_groups, variant), peek(variant_groups, variant + 1)):
            for k in range(count):
                gradients[k] += peek(parts, group * size + start + k)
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
    stream.launch(_update_dense, tasks, batch.variant_groups, parts, *layer, step, limits, outputs)
