"""AdamW in CUDA. Each kernel also rewrites its layer's mirror, so nothing is quantized in the passes."""

import math
from typing import Any

from numba import cuda

from kernels.common import (
    ADAM_EPSILON,
    BUCKET_ROWS,
    FACTORIZER_CLIP,
    FT,
    OWN_KING_ROWS,
    AdamStep,
    Batch,
    Buffer,
    LayerSpec,
    Parameters,
    Stream,
    ceil_div,
)
from kernels.definition import (
    F32,
    U32,
    WARP,
    ZERO,
    F32s,
    I32s,
    Step,
    U32s,
    add4,
    device_function,
    f32,
    kernel,
    pack_shorts,
    quantize,
    u32,
)
from kernels.intrinsics import load4, store

EPSILON = f32(ADAM_EPSILON)
SCALE, WEIGHT_CLIP, BIAS_CLIP, SHARED_CLIP = map(f32, (FT.weight_scale, FT.weight_clip, FT.bias_clip, FACTORIZER_CLIP))

THREADS = 256
WARPS = THREADS // WARP
WARP_BUCKETS = 4
SPAN = 4 * WARP  # weights of a slab that one block takes
ALL_SHARES = WARPS * SPAN


@device_function
def _adamw(weight: Any, first: Any, second: Any, gradient: Any, step: AdamStep, decay: Any, clip: Any) -> Any:
    first = step.beta1 * first + step.gain1 * gradient
    second = step.beta2 * second + step.gain2 * gradient * gradient
    move = step.rate * first / (f32(math.sqrt(second * step.unbias2)) + EPSILON)
    return min(max(weight - (move + decay * weight), -clip), clip), first, second


@device_function
def _step4(layer: Any, at: Any, gradient: Any, step: AdamStep, decay: Any, clip: Any) -> Any:
    """Steps four neighbouring weights in place, and returns them."""
    weights, firsts, seconds = load4(layer[0], at), load4(layer[1], at), load4(layer[2], at)
    a = _adamw(weights[0], firsts[0], seconds[0], gradient[0], step, decay, clip)
    b = _adamw(weights[1], firsts[1], seconds[1], gradient[1], step, decay, clip)
    c = _adamw(weights[2], firsts[2], seconds[2], gradient[2], step, decay, clip)
    d = _adamw(weights[3], firsts[3], seconds[3], gradient[3], step, decay, clip)
    for k in range(3):
        store(layer[k], at, (a[k], b[k], c[k], d[k]))
    return a[0], b[0], c[0], d[0]


@device_function
def _write_mirror(mirror: Any, at: Any, weights: Any) -> None:
    a, b, c, d = weights
    words = pack_shorts(quantize(a, SCALE), quantize(b, SCALE)), pack_shorts(quantize(c, SCALE), quantize(d, SCALE))
    store(mirror, u32(at) >> 1, words)


@kernel(THREADS, resident=3)
def _update_ft(
    spills: U32s,
    slabs: F32s,
    weights: F32s,
    firsts: F32s,
    seconds: F32s,
    mirror: U32s,
    step: Step,
    buckets: U32,
    slab_size: U32,
) -> None:
    """A block owns the same 128 weights in every bucket and in the factorizer; a warp owns them in four buckets.

    So the factorizer's gradient is summed on the way, and its new value is at hand for the mirror. Every byte of
    the layer moves once, and this kernel runs at the speed of memory.
    """
    shares = cuda.shared.array(ALL_SHARES, f32, alignment=16)
    factorizer = cuda.shared.array(SPAN, f32, alignment=16)
    updated = cuda.local.array((WARP_BUCKETS, 4), f32)
    layer, thread = (weights, firsts, seconds), u32(cuda.threadIdx.x)
    warp, column = thread // WARP, thread % WARP * 4
    offset = u32(cuda.blockIdx.x) * SPAN + column

    share = ZERO, ZERO, ZERO, ZERO
    for k in range(WARP_BUCKETS):
        bucket = k * WARPS + warp
        if bucket < buckets:
            gradient = load4(slabs, bucket * slab_size + offset)
            spill, end = spills[bucket], spills[bucket + 1]
            while spill < end:
                gradient = add4(gradient, load4(slabs, spill * slab_size + offset))
                spill = u32(spill + 1)
            share = add4(share, gradient)
            stepped = _step4(layer, bucket * slab_size + offset, gradient, step, step.decay, WEIGHT_CLIP)
            updated[k, 0], updated[k, 1], updated[k, 2], updated[k, 3] = stepped
    store(shares, 4 * thread, share)
    cuda.syncthreads()

    if warp == 0:
        for other in range(1, WARPS):
            share = add4(share, load4(shares, other * SPAN + column))
        store(factorizer, column, _step4(layer, buckets * slab_size + offset, share, step, step.decay, SHARED_CLIP))
    cuda.syncthreads()

    for k in range(WARP_BUCKETS):
        bucket = k * WARPS + warp
        if bucket < buckets:
            own = updated[k, 0], updated[k, 1], updated[k, 2], updated[k, 3]
            _write_mirror(mirror, bucket * slab_size + offset, add4(own, load4(factorizer, column)))


@kernel(WARP)
def _update_ft_biases(
    segments: U32s,
    slabs: F32s,
    weights: F32s,
    firsts: F32s,
    seconds: F32s,
    mirror: U32s,
    step: Step,
    segment_count: U32,
    inputs: U32,
    width: U32,
) -> None:
    """A thread owns four biases. Every perspective has its own king, so their gradient is the sum of those rows'."""
    column = 4 * u32(cuda.grid(1))
    if column >= width:
        return
    gradient = ZERO, ZERO, ZERO, ZERO
    for segment in range(segment_count):
        slab, _, _, bucket = load4(segments, 4 * segment)
        row = slab * BUCKET_ROWS + OWN_KING_ROWS + bucket // 4 * 8 + bucket % 4
        gradient = add4(gradient, load4(slabs, row * width + column))
    at = (inputs + BUCKET_ROWS) * width + column
    _write_mirror(
        mirror, inputs * width + column, _step4((weights, firsts, seconds), at, gradient, step, ZERO, BIAS_CLIP)
    )


def update_ft(stream: Stream, batch: Batch, layer: Parameters, slabs: Buffer, step: AdamStep) -> None:
    shape, slab_size = batch.shape, BUCKET_ROWS * batch.shape.width
    assert shape.buckets <= WARPS * WARP_BUCKETS
    common = slabs, *layer[:3], layer.mirror.view(u32), step
    stream.launch(_update_ft, slab_size // SPAN, batch.bucket_spills, *common, shape.buckets, slab_size)
    sizes = batch.counts.segments, shape.inputs, shape.width
    stream.launch(_update_ft_biases, ceil_div(shape.width, 4 * WARP), batch.segments, *common, *sizes)


@kernel(THREADS)
def _update_dense(
    variant_groups: U32s,
    parts: F32s,
    weights: F32s,
    firsts: F32s,
    seconds: F32s,
    mirror: I32s,
    step: Step,
    weight_scale: F32,
    bias_scale: F32,
    weight_clip: F32,
    bias_clip: F32,
    variants: U32,
    size: U32,
    outputs: U32,
) -> None:
    """A thread owns one parameter, and adds up the groups of its variant in order."""
    at = u32(cuda.grid(1))
    variant, index = u32(at // size), u32(at % size)
    if variant >= variants:
        return
    gradient = ZERO
    for group in range(variant_groups[variant], variant_groups[variant + 1]):
        gradient += parts[u32(group * size + index)]
    is_bias = index + outputs >= size
    scale, clip, decay = (bias_scale, bias_clip, ZERO) if is_bias else (weight_scale, weight_clip, step.decay)
    weight, firsts[at], seconds[at] = _adamw(weights[at], firsts[at], seconds[at], gradient, step, decay, clip)
    weights[at], mirror[at] = weight, quantize(weight, scale)


def update_dense(
    stream: Stream, batch: Batch, spec: LayerSpec, layer: Parameters, parts: Buffer, step: AdamStep
) -> None:
    variants, rows, outputs = batch.shape.of(spec)
    sizes, blocks = (variants, rows * outputs, outputs), ceil_div(layer.weights.size, THREADS)
    stream.launch(_update_dense, blocks, batch.variant_groups, parts, *layer, step, *map(f32, spec[1:]), *sizes)
