"""AdamW in CUDA. Each kernel also rewrites its layer's mirror, so nothing is quantized in the passes."""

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
    FtStep,
    LayerSpec,
    Parameters,
    PlannedBatch,
    Stream,
    Workspace,
    ceil_div,
)
from kernels.definition import (
    F32,
    NOTHING,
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
from kernels.intrinsics import load4, lowest_bit, multiply_add, multiply_rounded, reciprocal, square_root, store
from kernels.plans import SLABS_SHIFT

EPSILON = f32(ADAM_EPSILON)
SCALE, WEIGHT_CLIP, BIAS_CLIP, SHARED_CLIP = map(f32, (FT.weight_scale, FT.weight_clip, FT.bias_clip, FACTORIZER_CLIP))

THREADS = 256
WARPS = THREADS // WARP
WARP_BUCKETS = 4
SPAN = 4 * WARP  # weights of a slab that one block takes
BLOCK_BIASES = 4 * THREADS
ALL_SHARES = WARPS * SPAN


@device_function
def _adamw(weight: Any, first: Any, second: Any, gradient: Any, step: AdamStep, decay: Any, clip: Any) -> Any:
    """Every rounding is spelt out, so that a step gives the same bits wherever the compiler puts it."""
    first = multiply_add(step.beta1, first, multiply_rounded(step.gain1, gradient))
    second = multiply_add(step.beta2, second, multiply_rounded(multiply_rounded(step.gain2, gradient), gradient))
    inverse_spread = reciprocal(square_root(multiply_rounded(second, step.unbias2)) + EPSILON)
    move = multiply_add(multiply_rounded(step.rate, first), inverse_spread, multiply_rounded(decay, weight))
    return min(max(weight - move, -clip), clip), first, second


@device_function
def _load_state(layer: Any, at: Any) -> Any:
    """Four neighbouring weights, and their two moments."""
    return load4(layer[0], at), load4(layer[1], at), load4(layer[2], at)


@device_function
def _store_state(layer: Any, at: Any, state: Any) -> None:
    for k in range(3):
        store(layer[k], at, state[k])


@device_function
def _step4(state: Any, gradient: Any, step: AdamStep, decay: Any, clip: Any) -> Any:
    weights, firsts, seconds = state
    a = _adamw(weights[0], firsts[0], seconds[0], gradient[0], step, decay, clip)
    b = _adamw(weights[1], firsts[1], seconds[1], gradient[1], step, decay, clip)
    c = _adamw(weights[2], firsts[2], seconds[2], gradient[2], step, decay, clip)
    d = _adamw(weights[3], firsts[3], seconds[3], gradient[3], step, decay, clip)
    return (a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1]), (a[2], b[2], c[2], d[2])


@device_function
def _catch_up(state: Any, steps: Any, turn: Any, end: Any, step: AdamStep) -> Any:
    """Takes the steps from `turn` to before `end`, in which the row had no gradient."""
    while turn != end:
        rate, unbias2, decay, _ = load4(steps, 4 * turn)
        earlier = AdamStep(step.beta1, step.beta2, step.gain1, step.gain2, rate, unbias2, decay)
        state, turn = _step4(state, NOTHING, earlier, decay, WEIGHT_CLIP), u32(turn + 1)
    return state


@device_function
def _row_gradient(slabs: Any, holders: Any, bucket: Any, spills: Any, slab_size: Any, offset: Any) -> Any:
    """Adds up the slabs that have the row. `holders` has a bit for the bucket's own, and one for each spill slab."""
    gradient = load4(slabs, bucket * slab_size + offset) if holders & 1 else NOTHING
    holders = u32(holders >> 1)
    while holders:
        gradient = add4(gradient, load4(slabs, (spills[bucket] + lowest_bit(holders)) * slab_size + offset))
        holders = u32(holders & (holders - 1))
    return gradient


@device_function
def _write_mirror(mirror: Any, at: Any, weights: Any) -> None:
    a, b, c, d = weights
    words = pack_shorts(quantize(a, SCALE), quantize(b, SCALE)), pack_shorts(quantize(c, SCALE), quantize(d, SCALE))
    store(mirror, u32(at) >> 1, words)


@device_function
def _bias_gradient(slabs: Any, segments: Any, segment_count: Any, width: Any, column: Any) -> Any:
    """Of four biases. Every perspective has its own king, so it is the sum of those rows' gradients."""
    gradient = NOTHING
    for segment in range(segment_count):
        slab, _, chunk_count, bucket = load4(segments, 4 * segment)
        if chunk_count:
            king_square = bucket // 4 * 8 + bucket % 4  # on files a to d
            row = slab * BUCKET_ROWS + OWN_KING_ROWS + king_square
            gradient = add4(gradient, load4(slabs, row * width + column))
    return gradient


@kernel(THREADS, resident=3)
def _update_ft(
    segments: U32s,
    spills: U32s,
    due: U32s,
    steps: F32s,
    slabs: F32s,
    weights: F32s,
    firsts: F32s,
    seconds: F32s,
    mirror: U32s,
    step: Step,
    turn: U32,
    segment_count: U32,
    buckets: U32,
    width: U32,
) -> None:
    """A block owns the same 128 weights in every bucket and in the factorizer; a warp owns them in four buckets.

    So the factorizer's gradient is summed on the way, and its new value is at hand for the mirror. Every byte of a
    due row moves once, and of the other rows none. This kernel runs at the speed of memory.

    The first block or two take the biases instead, four a thread. They mostly wait for loads, which the others hide.
    """
    shares = cuda.shared.array(ALL_SHARES, f32, alignment=16)
    factorizer = cuda.shared.array(SPAN, f32, alignment=16)
    updated = cuda.local.array((WARP_BUCKETS, 4), f32)
    orders = cuda.local.array(WARP_BUCKETS, u32)
    layer, thread, slab_size = (weights, firsts, seconds), u32(cuda.threadIdx.x), u32(BUCKET_ROWS * width)
    block, bias_blocks = u32(cuda.blockIdx.x), u32((width + BLOCK_BIASES - 1) // BLOCK_BIASES)
    if block < bias_blocks:
        bias = u32(block * BLOCK_BIASES + 4 * thread)
        if bias < width:
            at, gradient = (buckets + 1) * slab_size + bias, _bias_gradient(slabs, segments, segment_count, width, bias)
            state = _step4(_load_state(layer, at), gradient, step, ZERO, BIAS_CLIP)
            _store_state(layer, at, state)
            _write_mirror(mirror, buckets * slab_size + bias, state[0])
        return

    warp, column, first_weight = thread // WARP, thread % WARP * 4, u32((block - bias_blocks) * SPAN)
    offset = u32(first_weight + column)
    for k in range(WARP_BUCKETS):
        bucket = k * WARPS + warp
        orders[k] = due[u32(bucket * BUCKET_ROWS + u32(offset // width))] if bucket < buckets else 0
    # The first 128 threads own a weight of the factorizer each. Fetched now, it is there when the shares are.
    shared_at, shared_state = u32(buckets * slab_size + first_weight + thread), (ZERO, ZERO, ZERO)
    if thread < SPAN:
        shared_state = weights[shared_at], firsts[shared_at], seconds[shared_at]

    share = NOTHING
    for k in range(WARP_BUCKETS):
        if orders[k]:
            bucket, turns = u32(k * WARPS + warp), u32(orders[k] % (1 << SLABS_SHIFT))
            state = _load_state(layer, bucket * slab_size + offset)
            gradient = _row_gradient(slabs, orders[k] >> SLABS_SHIFT, bucket, spills, slab_size, offset)
            state = _catch_up(state, steps, u32(turn + 1 - turns), turn, step)
            state = _step4(state, gradient, step, step.decay, WEIGHT_CLIP)
            _store_state(layer, bucket * slab_size + offset, state)
            updated[k, 0], updated[k, 1], updated[k, 2], updated[k, 3] = state[0]
            share = add4(share, gradient)
    store(shares, 4 * thread, share)
    cuda.syncthreads()

    if thread < SPAN:
        total = shares[thread]
        for other in range(1, WARPS):
            total += shares[other * SPAN + thread]
        weight, first, second = _adamw(
            shared_state[0], shared_state[1], shared_state[2], total, step, step.decay, SHARED_CLIP
        )
        weights[shared_at], firsts[shared_at], seconds[shared_at], factorizer[thread] = weight, first, second, weight
    cuda.syncthreads()

    for k in range(WARP_BUCKETS):
        if orders[k]:
            own = updated[k, 0], updated[k, 1], updated[k, 2], updated[k, 3]
            _write_mirror(mirror, (k * WARPS + warp) * slab_size + offset, add4(own, load4(factorizer, column)))


def update_ft(
    stream: Stream, batch: PlannedBatch, layer: Parameters, l1_mirror: Buffer, work: Workspace, step: FtStep
) -> None:
    shape = batch.shape
    assert shape.buckets <= WARPS * WARP_BUCKETS
    lists = batch.segments, batch.bucket_spills, work.schedule.due, work.schedule.steps
    values = work.gradients.ft, *layer[:3], layer.mirror.view(u32)
    blocks = ceil_div(shape.width, BLOCK_BIASES) + BUCKET_ROWS * shape.width // SPAN
    stream.launch(_update_ft, blocks, *lists, *values, *step, batch.counts.segments, shape.buckets, shape.width)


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
