"""The update rules in CUDA. Each kernel also rewrites the copy that the passes read, so they quantize nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numba import cuda

from kernels import formulas
from kernels.buffers import Batch, Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.cuda_types import F32, U32, F32s, Floats, Four, I32s, Step, U32s, Words, u32
from kernels.definition import (
    NOTHING,
    WARP,
    Kernel,
    add4,
    device_formula,
    device_function,
    kernel,
    kernel_factory,
    pack_shorts,
    quantize,
)
from kernels.formulas import ZERO, AdamStep, LayerStep, f32
from kernels.intrinsics import float_bits, load4, lowest_bit, store
from kernels.launchers import LaunchStream
from kernels.limits import MAX_BUCKETS
from kernels.plans import SLABS_SHIFT
from kernels.spec import BUCKET_ROWS, Layer, Topology, ceil_div
from kernels.units import FtForm, dense_scales

THREADS = 256
WARPS = THREADS // WARP
WARP_BUCKETS = MAX_BUCKETS // WARPS
SPAN = 4 * WARP  # weights of a slab that one block takes
BLOCK_BIASES = 4 * THREADS
ALL_SHARES = WARPS * SPAN

Arrays: TypeAlias = tuple[Floats, Floats, Floats, Floats]  # a layer's weights, their two moments, and the slow weights
State: TypeAlias = tuple[Four[float], Four[float], Four[float]]  # the first three, of four neighbouring weights

adamw = device_formula(formulas.adamw)
look_ahead = device_formula(formulas.look_ahead)
running_mean = device_formula(formulas.running_mean)


class KingRows(NamedTuple):
    rows: Words
    row_count: int
    row_entries: Words


@device_function
def load_state(layer: Arrays, at: int) -> State:
    return load4(layer[0], at), load4(layer[1], at), load4(layer[2], at)


@device_function
def store_state(layer: Arrays, at: int, state: State) -> None:
    for k in range(3):
        store(layer[k], at, state[k])


@device_function
def _step1(state: tuple[float, float, float], gradient: float, step: AdamStep, layer: Arrays, at: int) -> float:
    """Steps one weight, which was loaded from `at`. It stores the state, and returns the weight."""
    weight, first, second = adamw(state[0], state[1], state[2], gradient, step)
    if step.looks_ahead:
        layer[3][at] = weight = look_ahead(weight, layer[3][at])
    layer[0][at], layer[1][at], layer[2][at] = weight, first, second
    return weight


@device_function
def step4(state: State, gradient: Four[float], step: AdamStep, slow: Floats, at: int) -> State:
    """The slow weights stay in memory, since only one step in six of one rule needs them."""
    weights, firsts, seconds = state
    a = adamw(weights[0], firsts[0], seconds[0], gradient[0], step)
    b = adamw(weights[1], firsts[1], seconds[1], gradient[1], step)
    c = adamw(weights[2], firsts[2], seconds[2], gradient[2], step)
    d = adamw(weights[3], firsts[3], seconds[3], gradient[3], step)
    weights = a[0], b[0], c[0], d[0]
    if step.looks_ahead:
        s = load4(slow, at)
        weights = look_ahead(a[0], s[0]), look_ahead(b[0], s[1]), look_ahead(c[0], s[2]), look_ahead(d[0], s[3])
        store(slow, at, weights)
    return weights, (a[1], b[1], c[1], d[1]), (a[2], b[2], c[2], d[2])


@device_function
def catch_up(state: State, steps: Floats, turn: int, end: int, step: AdamStep, slow: Floats, at: int) -> State:
    """Takes the steps from `turn` to before `end`, in which the row had no gradient."""
    beta1, beta2, gain1, gain2, _, _, _, _, epsilon, clip = step
    while turn != end:
        rate, unbias2, decay, looks_ahead = load4(steps, 4 * turn)
        earlier = AdamStep(beta1, beta2, gain1, gain2, rate, unbias2, decay, looks_ahead, epsilon, clip)
        state, turn = step4(state, NOTHING, earlier, slow, at), u32(turn + 1)
    return state


@device_function
def _row_gradient(slabs: Floats, holders: int, bucket: int, spills: Words, slab_size: int, offset: int) -> Four[float]:
    """Adds up the slabs that have the row. `holders` has a bit for the bucket's own, and one for each spill slab."""
    gradient = load4(slabs, bucket * slab_size + offset) if holders & 1 else NOTHING
    holders = u32(holders >> 1)
    while holders:
        gradient = add4(gradient, load4(slabs, (spills[bucket] + lowest_bit(holders)) * slab_size + offset))
        holders = u32(holders & (holders - 1))
    return gradient


def seen_writer(form: FtForm) -> Callable[[Words, int, Four[float]], None]:
    """Gives the function that writes four of FT's weights as the passes see them."""
    scale = form.scale

    @device_function
    def as_shorts(seen: Words, at: int, weights: Four[float]) -> None:
        a, b, c, d = weights
        words = pack_shorts(quantize(a, scale), quantize(b, scale)), pack_shorts(quantize(c, scale), quantize(d, scale))
        store(seen, u32(at) >> 1, words)

    @device_function
    def as_floats(seen: Words, at: int, weights: Four[float]) -> None:
        a, b, c, d = weights
        store(seen, at, (float_bits(a), float_bits(b), float_bits(c), float_bits(d)))

    return as_shorts if form.is_rounded else as_floats


@device_function
def read_step(s: Floats) -> AdamStep:
    return AdamStep(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9])


@device_function
def _bias_gradient(slabs: Floats, kings: KingRows, width: int, column: int) -> Four[float]:
    """Of four biases. Every perspective has exactly one own king, so it is the sum of those rows' gradients.

    If several king squares share a bucket, a segment may not use each. A row that no slot used was never written.
    """
    gradient, k = NOTHING, u32(0)
    while k < kings.row_count:
        row, k = kings.rows[k], u32(k + 1)
        if kings.row_entries[row]:
            gradient = add4(gradient, load4(slabs, row * width + column))
    return gradient


@kernel_factory
def _update_ft_kernel(form: FtForm) -> Kernel:
    is_factorized, factorizer_slabs, write_seen = form.is_factorized, int(form.has_factorizer), seen_writer(form)

    @kernel(THREADS, resident=3)
    def _update_ft(
        king_rows: U32s,
        row_entries: U32s,
        spills: U32s,
        due: U32s,
        steps: F32s,
        slabs: F32s,
        weights: F32s,
        firsts: F32s,
        seconds: F32s,
        slow: F32s,
        seen: U32s,
        step: Step,
        bias_step: Step,
        factorizer_step: Step,
        turn: U32,
        king_row_count: U32,
        bias_blocks: U32,
        buckets: U32,
        width: U32,
    ) -> None:
        """Steps FT's due rows, its factorizer and its biases, and rewrites them as they are seen.

        A block owns the same 128 weights in every bucket and in the factorizer. A warp owns them in four buckets,
        with four weights to a lane. The factorizer's gradient is the sum of the buckets', so the block has it on the
        way, and the factorizer's new value is at hand when the sum of the two is quantized. Every byte of a due row
        moves once, and of the other rows none, so this kernel runs at the speed of memory.

        The first block or two take the biases instead, four a thread. They mostly wait for loads, which the others
        hide.
        """
        shares = cuda.shared.array(ALL_SHARES, f32, alignment=16)
        factorizer = cuda.shared.array(SPAN, f32, alignment=16)
        updated = cuda.local.array((WARP_BUCKETS, 4), f32)
        orders = cuda.local.array(WARP_BUCKETS, u32)
        layer, slab_size = (weights, firsts, seconds, slow), u32(BUCKET_ROWS * width)
        thread, block = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
        if block < bias_blocks:
            bias = u32(block * BLOCK_BIASES + 4 * thread)
            if bias < width:
                at = (buckets + factorizer_slabs) * slab_size + bias
                kings = KingRows(king_rows, king_row_count, row_entries)
                gradient = _bias_gradient(slabs, kings, width, bias)
                state = step4(load_state(layer, at), gradient, bias_step, slow, at)
                store_state(layer, at, state)
                write_seen(seen, buckets * slab_size + bias, state[0])
            return

        warp, column, first_weight = thread // WARP, thread % WARP * 4, u32((block - bias_blocks) * SPAN)
        offset = u32(first_weight + column)
        for k in range(WARP_BUCKETS):
            bucket = k * WARPS + warp
            orders[k] = due[u32(bucket * BUCKET_ROWS + u32(offset // width))] if bucket < buckets else 0
        # The first 128 threads own a weight of the factorizer each. Fetched now, it is there when the shares are.
        shared_at, weight, first, second = u32(buckets * slab_size + first_weight + thread), ZERO, ZERO, ZERO
        if is_factorized and thread < SPAN:
            weight, first, second = weights[shared_at], firsts[shared_at], seconds[shared_at]

        share = NOTHING
        for k in range(WARP_BUCKETS):
            if orders[k]:
                bucket, turns = u32(k * WARPS + warp), u32(orders[k] % (1 << SLABS_SHIFT))
                at = u32(bucket * slab_size + offset)
                state = load_state(layer, at)
                gradient = _row_gradient(slabs, orders[k] >> SLABS_SHIFT, bucket, spills, slab_size, offset)
                state = catch_up(state, steps, u32(turn + 1 - turns), turn, step, slow, at)
                state = step4(state, gradient, step, slow, at)
                store_state(layer, at, state)
                updated[k, 0], updated[k, 1], updated[k, 2], updated[k, 3] = state[0]
                share = add4(share, gradient)

        if is_factorized:
            store(shares, 4 * thread, share)
            cuda.syncthreads()
            if thread < SPAN:
                total = shares[thread]
                for other in range(1, WARPS):
                    total += shares[other * SPAN + thread]
                factorizer[thread] = _step1((weight, first, second), total, factorizer_step, layer, shared_at)
            cuda.syncthreads()

        for k in range(WARP_BUCKETS):
            if orders[k]:
                whole = updated[k, 0], updated[k, 1], updated[k, 2], updated[k, 3]
                if is_factorized:
                    whole = add4(whole, load4(factorizer, column))
                write_seen(seen, (k * WARPS + warp) * slab_size + offset, whole)

    return _update_ft


def update_ft(
    stream: LaunchStream,
    batch: PlannedBatch,
    parameters: Parameters,
    l1_seen: Buffer,
    work: Workspace,
    step: FtStep,
) -> None:
    ft, width = batch.topology.ft, batch.topology.width
    lists = batch.king_rows, batch.row_entries, batch.bucket_spills, work.schedule.due, work.schedule.steps
    values = work.gradients.ft, *parameters.stepped, parameters.seen.view(u32)
    chosen = _update_ft_kernel(FtForm.of(batch.topology))
    bias_blocks = ceil_div(width, BLOCK_BIASES)
    blocks, sizes = bias_blocks + BUCKET_ROWS * width // SPAN, (bias_blocks, ft.buckets, width)
    stream.launch(chosen, blocks, *lists, *values, *step.constants, step.turn, batch.counts.king_rows, *sizes)


@kernel_factory
def _quantize_kernel(form: FtForm) -> Kernel:
    write_rounded = seen_writer(form._replace(is_rounded=True))

    @kernel(THREADS)
    def _quantize_ft(seen: F32s, quantized: U32s, size: U32) -> None:
        at = u32(4 * (cuda.blockIdx.x * THREADS + cuda.threadIdx.x))
        if at < size:
            write_rounded(quantized, at, load4(seen, at))

    return _quantize_ft


def quantize_ft(stream: LaunchStream, topology: Topology, parameters: Parameters) -> None:
    size, buffers = parameters.seen.size, (parameters.seen, parameters.quantized.view(u32))
    stream.launch(_quantize_kernel(FtForm.of(topology)), ceil_div(size, 4 * THREADS), *buffers, size)


@kernel_factory
def dense_update_kernel(has_float_head: bool, step_is_stored: bool) -> Kernel:
    Quantized: Any = F32s if has_float_head else I32s
    GivenStep: Any = F32s if step_is_stored else Step
    step_from: Any = read_step if step_is_stored else device_function(lambda step: step)

    @kernel(THREADS)
    def _update_dense(
        variant_groups: U32s,
        parts: F32s,
        weights: F32s,
        firsts: F32s,
        seconds: F32s,
        slow: F32s,
        quantized: Quantized,
        weight_step: GivenStep,
        bias_step: GivenStep,
        weight_scale: F32,
        bias_scale: F32,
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
        scale, step = (bias_scale, step_from(bias_step)) if is_bias else (weight_scale, step_from(weight_step))
        weight = _step1((weights[at], firsts[at], seconds[at]), gradient, step, (weights, firsts, seconds, slow), at)
        if has_float_head and scale == ZERO:
            quantized[at] = weight
        else:
            quantized[at] = quantize(weight, scale)

    return _update_dense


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
    buffers = batch.variant_groups[variants.start :], parts, *own.stepped, own.quantized
    blocks, sizes = ceil_div(len(variants) * rows * outputs, THREADS), (len(variants), rows * outputs, outputs)
    chosen = dense_update_kernel(batch.topology.has_float_head, not isinstance(step.weights, AdamStep))
    stream.launch(chosen, blocks, *buffers, step.weights, step.biases, *dense_scales(layer), *sizes)


@kernel(THREADS)
def _add_to_mean(mean: F32s, weights: F32s, share: F32, size: U32) -> None:
    at = u32(cuda.grid(1))
    if at < size:
        mean[at] = running_mean(mean[at], weights[at], share)


def add_to_mean(stream: LaunchStream, mean: Buffer, weights: Buffer, share: float) -> None:
    stream.launch(_add_to_mean, ceil_div(mean.size, THREADS), mean, weights, share, mean.size)
