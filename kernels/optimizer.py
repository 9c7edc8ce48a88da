"""The update rules in CUDA. Each kernel also rewrites the copy that the passes read, so they quantize nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numba import cuda

from kernels import formulas
from kernels.buffers import Batch, Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.cuda.intrinsics import float_bits, load4, lowest_bit, store
from kernels.cuda.kernel import (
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
from kernels.cuda.plans import SLABS_SHIFT
from kernels.cuda.types import F32, U32, F32s, Floats, Four, I32s, Scales, Step, U32s, Words, i32, u32
from kernels.dense_update import DenseUpdate
from kernels.formulas import ZERO, AdamStep, LayerStep, f32
from kernels.launchers import LaunchStream
from kernels.limits import MAX_BUCKETS
from kernels.spec import BUCKET_ROWS, Topology, ceil_div
from kernels.units import FtForm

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
within_shared_clip = device_formula(formulas.within_shared_clip)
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
def catch_up(state: State, steps: Floats, missed: int, end: int, step: AdamStep, slow: Floats, at: int) -> State:
    """Takes the steps from `missed` to before `end`, in which the row had no gradient."""
    beta1, beta2, gain1, gain2, _, _, _, _, epsilon, clip = step
    while missed != end:
        rate, unbias2, decay, looks_ahead = load4(steps, 4 * missed)
        earlier = AdamStep(beta1, beta2, gain1, gain2, rate, unbias2, decay, looks_ahead, epsilon, clip)
        state, missed = step4(state, NOTHING, earlier, slow, at), u32(missed + 1)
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


def forward_weights_writer(form: FtForm) -> Callable[[Words, int, Four[float]], None]:
    """Gives the function that writes four of FT's weights as the passes see them."""
    scale = form.scale

    @device_function
    def as_shorts(forward_weights: Words, at: int, weights: Four[float]) -> None:
        a, b, c, d = weights
        words = pack_shorts(quantize(a, scale), quantize(b, scale)), pack_shorts(quantize(c, scale), quantize(d, scale))
        store(forward_weights, u32(at) >> 1, words)

    @device_function
    def as_floats(forward_weights: Words, at: int, weights: Four[float]) -> None:
        a, b, c, d = weights
        store(forward_weights, at, (float_bits(a), float_bits(b), float_bits(c), float_bits(d)))

    return as_shorts if form.is_rounded else as_floats


@device_function
def read_step(s: Floats) -> AdamStep:
    return AdamStep(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9])


@device_function
def _bias_gradient(slabs: Floats, kings: KingRows, width: int, column: int) -> Four[float]:
    """Every perspective has exactly one own king, so four biases' gradient is the sum of those rows' gradients.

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
    is_factorized, factorizer_slabs = form.is_factorized, int(form.has_factorizer)
    write_copy = forward_weights_writer(form)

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
        forward_weights: U32s,
        step: Step,
        bias_step: Step,
        factorizer_step: Step,
        steps_since_sync: U32,
        king_row_count: U32,
        bias_blocks: U32,
        buckets: U32,
        width: U32,
    ) -> None:
        """Steps FT's due rows, its factorizer and its biases, and rewrites the forward weights.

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
                write_copy(forward_weights, buckets * slab_size + bias, state[0])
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
                bucket, steps_due = u32(k * WARPS + warp), u32(orders[k] % (1 << SLABS_SHIFT))
                at = u32(bucket * slab_size + offset)
                state = load_state(layer, at)
                gradient = _row_gradient(slabs, orders[k] >> SLABS_SHIFT, bucket, spills, slab_size, offset)
                state = catch_up(state, steps, u32(steps_since_sync + 1 - steps_due), steps_since_sync, step, slow, at)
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
                write_copy(forward_weights, (k * WARPS + warp) * slab_size + offset, whole)

    return _update_ft


def update_ft(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    ft, width = batch.topology.ft, batch.topology.padded_width
    lists = batch.king_rows, batch.row_entries, batch.bucket_spills, work.schedule.due, work.schedule.steps
    values = work.slabs, *parameters.stepped, parameters.forward_weights.view(u32)
    chosen = _update_ft_kernel(FtForm.of(batch.topology))
    bias_blocks = ceil_div(width, BLOCK_BIASES)
    blocks, sizes = bias_blocks + BUCKET_ROWS * width // SPAN, (bias_blocks, ft.buckets, width)
    stream.launch(
        chosen, blocks, *lists, *values, *step.constants, step.steps_since_sync, batch.counts.king_rows, *sizes
    )


@kernel_factory
def _quantize_kernel(form: FtForm) -> Kernel:
    write_rounded = forward_weights_writer(form._replace(is_rounded=True))

    @kernel(THREADS)
    def _quantize_ft(forward_weights: F32s, quantized: U32s, size: U32) -> None:
        at = u32(4 * (cuda.blockIdx.x * THREADS + cuda.threadIdx.x))
        if at < size:
            write_rounded(quantized, at, load4(forward_weights, at))

    return _quantize_ft


def quantize_ft(stream: LaunchStream, topology: Topology, parameters: Parameters) -> None:
    size, buffers = parameters.forward_weights.size, (parameters.forward_weights, parameters.quantized.view(u32))
    stream.launch(_quantize_kernel(FtForm.of(topology)), ceil_div(size, 4 * THREADS), *buffers, size)


@kernel_factory
def dense_update_kernel(step_is_stored: bool) -> Kernel:
    GivenStep: Any = F32s if step_is_stored else Step
    step_from: Any = read_step if step_is_stored else device_function(lambda step: step)

    @kernel(THREADS)
    def _update_dense(
        output_bucket_groups: U32s,
        parts: F32s,
        weights: F32s,
        firsts: F32s,
        seconds: F32s,
        slow: F32s,
        quantized: I32s,
        rounded: F32s,
        unrounded: F32s,
        shared: F32s,
        weight_step: GivenStep,
        bias_step: GivenStep,
        scales: Scales,
        output_buckets: U32,
        span: U32,
        size: U32,
        live: U32,
        first_bias: U32,
        stride: U32,
        has_shared: U32,
    ) -> None:
        """A thread owns one parameter, and adds up the groups of its output bucket in order."""
        at = u32(cuda.grid(1))
        output_bucket, index = u32(at // size), u32(at % size)
        if output_bucket >= output_buckets or live <= index < first_bias:
            return
        gradient, group = ZERO, output_bucket_groups[output_bucket]
        end = output_bucket_groups[u32(output_bucket + span)]
        while group < end:
            gradient, group = gradient + parts[u32(group * stride + index)], u32(group + 1)
        scale, unit = (
            (scales.weight_scale, scales.weight_unit) if index < live else (scales.bias_scale, scales.bias_unit)
        )
        step = step_from(weight_step) if index < live else step_from(bias_step)
        weight = _step1((weights[at], firsts[at], seconds[at]), gradient, step, (weights, firsts, seconds, slow), at)
        if has_shared:
            weights[at] = weight = within_shared_clip(weight, shared[index], unrounded[at], step.clip)
            weight += shared[index]
        whole = quantize(weight, scale) if scale else i32(float_bits(weight))
        quantized[at], rounded[at], unrounded[at] = whole, f32(whole) * unit if scale else weight, weight

    return _update_dense


def update_dense(stream: LaunchStream, batch: Batch, update: DenseUpdate, step: LayerStep) -> None:
    buckets, first_parts = update.buckets, update.counting if update.is_psqt else batch.output_bucket_groups
    chosen = dense_update_kernel(not isinstance(step.weights, AdamStep))
    blocks = ceil_div(len(buckets) * update.sizes[0], THREADS)
    constants = step.weights, step.biases, update.scales, len(buckets), update.span, *update.sizes
    stream.launch(chosen, blocks, first_parts[buckets.start :], update.parts, *update.buffers, *constants)


@kernel(THREADS)
def _add_to_mean(mean: F32s, weights: F32s, share: F32, size: U32) -> None:
    at = u32(cuda.grid(1))
    if at < size:
        mean[at] = running_mean(mean[at], weights[at], share)


def add_to_mean(stream: LaunchStream, mean: Buffer, weights: Buffer, share: float) -> None:
    stream.launch(_add_to_mean, ceil_div(mean.size, THREADS), mean, weights, share, mean.size)
