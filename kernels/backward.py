"""The backward pass in CUDA. There are no float atomics: every sum has one owner and a fixed order."""

import functools
import math
from typing import Any

from numba import cuda

from kernels.common import (
    BUCKET_ROWS,
    FT_ERROR_UNIT,
    FT_SCALE,
    GROUP,
    L1_BIAS_UNIT,
    L1_OUTPUTS,
    L1_SUM_UNIT,
    L2_BIAS_UNIT,
    L2_OUTPUTS,
    L2_SIZE,
    L2_WEIGHT_UNIT,
    L2_WEIGHTS,
    L3_BIAS_UNIT,
    L3_SIZE,
    L3_WEIGHT_UNIT,
    PRODUCT_UNIT,
    TILE,
    TILE_PAIRS,
    Batch,
    Buffer,
    Layers,
    Shape,
    Stream,
    Workspace,
    ceil_div,
)
from kernels.definition import (
    ONE,
    U32,
    WARP,
    ZERO,
    F32s,
    I32s,
    Kernel,
    U8s,
    U32s,
    add4,
    byte,
    crelu,
    device_function,
    f32,
    i32,
    kernel,
    pack_bytes,
    pack_shorts,
    quantize,
    u32,
)
from kernels.forward import FEATURE_WORDS, TEAM
from kernels.intrinsics import dot4_signed, dot_bytes, load2, load4, load4_at_byte, lowest_bit, shuffle_xor, store

# The head keeps a line of these values for each position, and sums them over the group.
H1_AT = 0
L2_ERRORS_AT = H1_AT + L1_OUTPUTS
L3_GRADIENT_AT = L2_ERRORS_AT + L2_OUTPUTS
LOSS_AT = L3_GRADIENT_AT + L3_SIZE
LINE = LOSS_AT + 2  # odd, so that the lanes' lines start in different banks
ERROR_WORDS = L1_OUTPUTS // 2
MAX_SHORT = f32(32767)


@device_function
def _through_crelu(error: Any, value: Any) -> Any:
    return error if (value > ZERO) & (value < ONE) else ZERO


@device_function
def _store_for_slots(errors: Any, slots: Any, slot_count: Any, shorts: Any, units: Any) -> None:
    """L1's errors as 16 int16 and their unit, in three planes by slot, for the FT gradient's dp2a.

    Each position has its own unit, so its largest error keeps 15 bits.
    """
    words = cuda.local.array(ERROR_WORDS, u32)
    largest = f32(1e-30)
    for k in range(L1_OUTPUTS):
        largest = max(largest, abs(errors[k]))
    scale = MAX_SHORT / largest
    for k in range(ERROR_WORDS):
        words[k] = pack_shorts(quantize(errors[2 * k], scale), quantize(errors[2 * k + 1], scale))
    for slot in slots:
        store(shorts, 4 * slot, (words[0], words[1], words[2], words[3]))
        store(shorts, 4 * (slot_count + slot), (words[4], words[5], words[6], words[7]))
        units[slot] = FT_ERROR_UNIT / scale


@device_function
def _through_head(line: Any, target: Any, w2: Any, w3: Any, l1_errors: Any) -> None:
    """One position, from h1 to the loss and back. Fills the rest of its line, and `l1_errors`."""
    z2 = cuda.local.array(L2_OUTPUTS, f32)
    for output in range(L2_OUTPUTS):
        z2[output] = w2[L2_WEIGHTS + output]
    for k in range(L1_OUTPUTS):
        h1 = line[H1_AT + k]
        for output in range(L2_OUTPUTS):
            z2[output] += h1 * w2[k * L2_OUTPUTS + output]
    logit = w3[L2_OUTPUTS]
    for output in range(L2_OUTPUTS):
        logit += crelu(z2[output]) * w3[output]
    score = ONE / (ONE + f32(math.exp(-logit)))
    miss = score - target
    error = f32(2) * miss * score * (ONE - score)

    line[LOSS_AT], line[L3_GRADIENT_AT + L2_OUTPUTS] = miss * miss, error
    for output in range(L2_OUTPUTS):
        line[L3_GRADIENT_AT + output] = crelu(z2[output]) * error
        line[L2_ERRORS_AT + output] = _through_crelu(error * w3[output], z2[output])
    for k in range(L1_OUTPUTS):
        l1_errors[k] = ZERO
    for output in range(L2_OUTPUTS):
        for k in range(L1_OUTPUTS):
            l1_errors[k] += line[L2_ERRORS_AT + output] * w2[k * L2_OUTPUTS + output]
    for k in range(L1_OUTPUTS):
        l1_errors[k] = _through_crelu(l1_errors[k], line[H1_AT + k])


@kernel(GROUP, resident=2)
def _backpropagate_head(
    groups: U32s,
    slots: U32s,
    targets: F32s,
    sums: F32s,
    l1: I32s,
    l2: I32s,
    l3: I32s,
    l1_errors: F32s,
    slot_shorts: U32s,
    slot_units: F32s,
    losses: F32s,
    l2_parts: F32s,
    l3_parts: F32s,
    width: U32,
    slot_count: U32,
) -> None:
    """A block takes a group. First a thread owns a position, and then a few of the group's gradient sums."""
    w2 = cuda.shared.array(L2_SIZE, f32, alignment=16)
    w3 = cuda.shared.array(L3_SIZE, f32, alignment=16)
    lines = cuda.shared.array((GROUP, LINE), f32)
    errors = cuda.local.array(L1_OUTPUTS, f32)
    thread, group = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
    variant, first, count, _ = load4(groups, 4 * group)
    for k in range(thread, L2_SIZE, GROUP):
        w2[k] = f32(l2[variant * L2_SIZE + k]) * (L2_WEIGHT_UNIT if k < L2_WEIGHTS else L2_BIAS_UNIT)
    if thread < L3_SIZE:
        w3[thread] = f32(l3[variant * L3_SIZE + thread]) * (L3_WEIGHT_UNIT if thread < L2_OUTPUTS else L3_BIAS_UNIT)
    cuda.syncthreads()

    if thread < count:
        position = u32(first + thread)
        for output in range(0, L1_OUTPUTS, 4):
            biases = load4(l1, (variant * (width + 1) + width) * L1_OUTPUTS + output)
            totals = load4(sums, position * L1_OUTPUTS + output)
            for k in range(4):
                lines[thread, H1_AT + output + k] = crelu(totals[k] * L1_SUM_UNIT + f32(biases[k]) * L1_BIAS_UNIT)
        _through_head(lines[thread], targets[position], w2, w3, errors)
        for k in range(0, L1_OUTPUTS, 4):
            store(l1_errors, position * L1_OUTPUTS + k, (errors[k], errors[k + 1], errors[k + 2], errors[k + 3]))
        _store_for_slots(errors, load2(slots, 2 * position), slot_count, slot_shorts, slot_units)
    cuda.syncthreads()

    output, row = thread % L2_OUTPUTS, thread // L2_OUTPUTS * 4
    column = L2_ERRORS_AT + min(thread, u32(LOSS_AT - L2_ERRORS_AT))
    a = b = c = d = total = ZERO
    for k in range(count):
        error = lines[k, L2_ERRORS_AT + output]
        a, b = a + lines[k, H1_AT + row] * error, b + lines[k, H1_AT + row + 1] * error
        c, d = c + lines[k, H1_AT + row + 2] * error, d + lines[k, H1_AT + row + 3] * error
        total += lines[k, column]
    for k, weight_gradient in enumerate((a, b, c, d)):
        l2_parts[group * L2_SIZE + (row + k) * L2_OUTPUTS + output] = weight_gradient
    if column < L3_GRADIENT_AT:
        l2_parts[group * L2_SIZE + L2_WEIGHTS + thread] = total
    elif column < LOSS_AT:
        l3_parts[group * L3_SIZE + column - L3_GRADIENT_AT] = total
    elif thread == LOSS_AT - L2_ERRORS_AT:
        losses[group] += total


def _slot_planes(batch: Batch, work: Workspace) -> tuple[Buffer, Buffer]:
    words = batch.counts.positions * L1_OUTPUTS
    return work.slot_errors.view(u32), work.slot_errors[words:]


def backpropagate_head(stream: Stream, batch: Batch, mirrors: Layers[Buffer], work: Workspace) -> None:
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *mirrors[1:]
    outputs = work.l1_errors, *_slot_planes(batch, work), work.losses, *work.gradients[2:]
    sizes = batch.shape.width, 2 * batch.counts.positions
    stream.launch(_backpropagate_head, batch.counts.groups, *inputs, *outputs, *sizes)


L1_THREADS = 128
L1_SPAN = 4 * L1_THREADS  # inputs a block
GROUP_ERRORS = GROUP * L1_OUTPUTS
THREAD_SUMS = 4 * L1_OUTPUTS


@device_function
def _product(word: Any, pair: int) -> Any:
    return f32(i32(byte(word, 2 * pair) * byte(word, 2 * pair + 1)))


@device_function
def _store_in_sectors(parts: Any, at: Any, sums: Any, is_odd: Any, is_wanted: Any) -> None:
    """Two neighbouring lanes write the even one's sums and then the odd one's, a whole 32-byte sector at a time."""
    even, odd = cuda.local.array(4, f32), cuda.local.array(4, f32)
    at = u32(at - (THREAD_SUMS - 4 if is_odd else 0))
    for k in range(0, THREAD_SUMS, 8):
        for i in range(4):
            low, high = sums[k + i] * PRODUCT_UNIT, sums[k + 4 + i] * PRODUCT_UNIT
            received = shuffle_xor(low if is_odd else high, 1)
            even[i], odd[i] = (received, high) if is_odd else (low, received)
        if is_wanted:
            store(parts, at + k, (even[0], even[1], even[2], even[3]))
            store(parts, at + k + THREAD_SUMS, (odd[0], odd[1], odd[2], odd[3]))


@kernel(L1_THREADS, resident=4)
def _sum_l1_gradient(groups: U32s, accumulators: U32s, l1_errors: F32s, parts: F32s, width: U32) -> None:
    """A block takes 512 inputs of a group. A thread owns four inputs' 64 sums, and walks through the positions."""
    errors = cuda.shared.array(GROUP_ERRORS, f32, alignment=16)
    sums = cuda.local.array(THREAD_SUMS, f32)
    thread, block, spans = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32((width + L1_SPAN - 1) // L1_SPAN)
    group, row = u32(block // spans), u32(u32(block % spans) * L1_SPAN + 4 * thread)
    _, first, count, _ = load4(groups, 4 * group)
    for k in range(4 * thread, count * L1_OUTPUTS, 4 * L1_THREADS):
        store(errors, k, load4(l1_errors, first * L1_OUTPUTS + k))
    cuda.syncthreads()

    if row < 4 * L1_OUTPUTS:
        bias_gradient = ZERO
        for position in range(count):
            bias_gradient += errors[position * L1_OUTPUTS + thread]
        parts[(group * (width + 1) + width) * L1_OUTPUTS + thread] = bias_gradient
    if row >= width + thread % WARP * 4:  # only whole warps may leave before the shuffles
        return
    for k in range(THREAD_SUMS):
        sums[k] = ZERO
    word = min(row, u32(width - 4)) >> 1
    following = load2(accumulators, first * (width >> 1) + word)
    position = u32(0)
    while position < count:
        low, high = following
        # Fetched a turn ahead, so that the multiply-adds hide the wait.
        following = load2(accumulators, (first + min(u32(position + 1), u32(count - 1))) * (width >> 1) + word)
        x = _product(low, 0), _product(low, 1), _product(high, 0), _product(high, 1)
        for output in range(0, L1_OUTPUTS, 4):
            four = load4(errors, position * L1_OUTPUTS + output)
            for i in range(4):
                for k in range(4):
                    sums[i * L1_OUTPUTS + output + k] += x[i] * four[k]
        position = u32(position + 1)
    _store_in_sectors(parts, (group * (width + 1) + row) * L1_OUTPUTS, sums, thread & 1, row < width)


def sum_l1_gradient(stream: Stream, batch: Batch, work: Workspace) -> None:
    width = batch.shape.width
    buffers = batch.groups, work.accumulators.view(u32), work.l1_errors, work.gradients.l1
    stream.launch(_sum_l1_gradient, batch.counts.groups * ceil_div(width, L1_SPAN), *buffers, width)


FT_THREADS = 256
MASK_WORDS = Shape().chunk // WARP
ALL_MASKS = BUCKET_ROWS * MASK_WORDS
LENGTH_CLASSES = Shape().chunk // 4 + 1


@device_function
def _write_list(plans: Any, at: Any, masks: Any, row: Any, no_slot: Any) -> None:
    """The numbers of a row's set bits, four to a word."""
    quad, filled = u32(0), u32(0)
    for word in range(MASK_WORDS):
        bits = masks[row * MASK_WORDS + word]
        while bits:
            quad = u32(quad >> 8 | u32(word * WARP + lowest_bit(bits)) << 24)
            bits, filled = u32(bits & (bits - 1)), u32(filled + 1)
            if filled % 4 == 0:
                plans[u32(at + filled // 4 - 1)] = quad
    if filled % 4:
        for _ in range(4 - filled % 4):
            quad = u32(quad >> 8 | no_slot << 24)
        plans[u32(at + filled // 4)] = quad


@kernel(FT_THREADS, resident=2)
def _plan_chunks(chunks: U32s, features: U32s, plans: U32s, plan_words: U32, no_slot: U32, pad: U32) -> None:
    """A block transposes a chunk through a bit matrix. Then each thread owns three of its rows.

    An integer atomic orders the rows of one length. That order decides only which team sums a row, not its sum.
    """
    masks = cuda.shared.array(ALL_MASKS, u32)
    members = cuda.shared.array(LENGTH_CLASSES, u32)
    lengths = cuda.shared.array(BUCKET_ROWS, u32)
    places = cuda.shared.array(BUCKET_ROWS, u32)
    thread, plan = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x * plan_words)
    first, count = load2(chunks, 2 * cuda.blockIdx.x)
    for k in range(thread, ALL_MASKS, FT_THREADS):
        masks[k] = 0
    if thread < LENGTH_CLASSES:
        members[thread] = 0
    cuda.syncthreads()

    for k in range(thread, count * FEATURE_WORDS, FT_THREADS):
        slot, word = u32(k) // FEATURE_WORDS, features[u32(first * FEATURE_WORDS + k)]
        for feature in (u32(word & 0xFFFF), u32(word >> 16)):
            if feature != pad:
                cuda.atomic.or_(masks, feature % BUCKET_ROWS * MASK_WORDS + slot // WARP, u32(1 << slot % WARP))
    cuda.syncthreads()

    for row in range(thread, BUCKET_ROWS, FT_THREADS):
        entries = 0
        for word in range(MASK_WORDS):
            entries += cuda.popc(masks[row * MASK_WORDS + word])
        lengths[row] = (entries + 3) >> 2
        places[row] = cuda.atomic.add(members, lengths[row], 1)
    cuda.syncthreads()

    rows = u32(BUCKET_ROWS - members[0])
    for row in range(thread, BUCKET_ROWS, FT_THREADS):
        quads = lengths[row]
        rank, word = places[row], u32(1 + rows + places[row] * quads)
        for longer in range(1, LENGTH_CLASSES):
            if longer > quads:
                rank, word = u32(rank + members[longer]), u32(word + members[longer] * longer)
        if quads:
            plans[u32(plan + 1 + rank)] = row | quads << 10 | word << 16
            _write_list(plans, plan + word, masks, row, no_slot)
            if rank == rows - 1:
                # The plan is read 16 bytes at a time.
                words = u32((word + quads + 3) // 4 * 4)
                for spare in range(word + quads, words):
                    plans[u32(plan + spare)] = 0
                plans[plan] = rows | words << 16


def prepare_ft_gradient(stream: Stream, batch: Batch, work: Workspace) -> None:
    shape = batch.shape
    stream.zero(work.gradients.ft[: batch.counts.segments * BUCKET_ROWS * shape.width])
    buffers = batch.chunks, batch.features.view(u32), work.plans
    stream.launch(_plan_chunks, batch.counts.chunks, *buffers, shape.plan_words, shape.chunk, shape.padding)


ERROR_STRIDE = TILE + 4  # so that eight lanes, writing to eight slots, use all the banks
HALF_WORDS = TILE_PAIRS * L1_OUTPUTS // 4


@device_function
def _pair_errors(low: Any, high: Any, unit: Any, weights: Any, at: Any, first: Any, second: Any) -> Any:
    """The errors of one pair's two accumulators, `first` and `second`, from L1's errors in `low` and `high`."""
    w = load4(weights, at)
    total = dot4_signed(low[2], low[3], w[1], dot4_signed(low[0], low[1], w[0], 0))
    total = dot4_signed(high[2], high[3], w[3], dot4_signed(high[0], high[1], w[2], total))
    error = f32(total) * unit
    first_is_open, second_is_open = u32(first - 1) < FT_SCALE - 1, u32(second - 1) < FT_SCALE - 1
    return error * f32(second) if first_is_open else ZERO, error * f32(first) if second_is_open else ZERO


@device_function
def _write_errors(errors: Any, at: Any, words: Any, low: Any, high: Any, unit: Any, weights: Any, half_at: Any) -> None:
    """Eight pairs of one slot."""
    for k in range(4):
        word = words[k]
        even = _pair_errors(low, high, unit, weights, half_at + 8 * k, byte(word, 0), byte(word, 1))
        odd = _pair_errors(low, high, unit, weights, half_at + 8 * k + 4, byte(word, 2), byte(word, 3))
        store(errors, at + 4 * k, even + odd)


@device_function
def _add_planned_rows(slabs: Any, at: Any, width: Any, plan: Any, errors: Any, thread: Any, is_first: Any) -> None:
    """A team owns a row at a time, and a lane four of its columns. A warp's rows are about equally long."""
    column, rank, rows = thread % TEAM * 4, u32(thread // TEAM), u32(plan[0] & 0xFFFF)
    while rank < rows:
        descriptor = plan[rank + 1]
        row_at, word = at + (descriptor & 0x3FF) * width + column, u32(descriptor >> 16)
        end = u32(word + (descriptor >> 10 & 0x3F))
        before = sums = ZERO, ZERO, ZERO, ZERO
        if not is_first:
            before = load4(slabs, row_at)  # not needed until the end, so the loop hides the wait
        while True:
            quad = plan[word]
            for k in range(4):  # one dp4a picks a slot number and makes it an address
                sums = add4(sums, load4_at_byte(errors, dot_bytes(quad, 4 * ERROR_STRIDE << 8 * k, 4 * column)))
            word = u32(word + 1)
            if word == end:
                break
        store(slabs, row_at, add4(before, sums))
        rank = u32(rank + FT_THREADS // TEAM)


@functools.cache
def _sum_ft_gradient_kernel(variants: int) -> Kernel:
    chunk_size, plan_words = Shape(variants=variants).chunk, Shape(variants=variants).plan_words
    error_count, weight_words = (chunk_size + 1) * ERROR_STRIDE, 2 * variants * HALF_WORDS

    @kernel(FT_THREADS, resident=4, variant=f"_{variants}")
    def _sum_ft_gradient(
        segments: U32s,
        chunks: U32s,
        perspectives: U32s,
        halves: U8s,
        plans: U32s,
        accumulators: U32s,
        slot_shorts: U32s,
        slot_units: F32s,
        l1: I32s,
        slabs: F32s,
        width: U32,
        slot_count: U32,
    ) -> None:
        """A block owns one tile of one segment's slab, and takes the chunks in order.

        For each chunk, a thread first computes one slot's accumulator errors into shared memory; then teams sum
        them row by row. The errors, 400 MB a batch, never reach global memory.
        """
        errors = cuda.shared.array(error_count, f32, alignment=16)
        plan = cuda.shared.array(plan_words, u32, alignment=16)
        weights = cuda.shared.array(weight_words, u32, alignment=16)  # [half][pair][output], as bytes
        thread, block, tiles = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32(width // TILE)
        tile = u32(block % tiles)
        slab, first_chunk, chunk_count, _ = load4(segments, 4 * u32(block // tiles))
        if chunk_count == 0:
            return
        for k in range(thread, weight_words, FT_THREADS):
            half = u32(k) // HALF_WORDS
            row = (half >> 1) * (width + 1) + (half & 1) * (width >> 1) + tile * TILE_PAIRS
            a, b, c, d = load4(l1, row * L1_OUTPUTS + 4 * (u32(k) % HALF_WORDS))
            weights[k] = pack_bytes(a, b, c, d)
        if thread < TILE:
            errors[chunk_size * ERROR_STRIDE + thread] = ZERO  # what fills up a list

        chunk, end = first_chunk, u32(first_chunk + chunk_count)
        while chunk < end:
            first, count = load2(chunks, 2 * chunk)
            words = u32(plans[u32(chunk * plan_words)] >> 16)
            cuda.syncthreads()
            for k in range(4 * thread, words, 4 * FT_THREADS):
                store(plan, k, load4(plans, chunk * plan_words + k))
            if thread < count:
                slot = u32(first + thread)
                at = perspectives[slot] * (width >> 2) + tile * (TILE // 4)
                front, back = load4(accumulators, at), load4(accumulators, at + 4)
                low, high = load4(slot_shorts, 4 * slot), load4(slot_shorts, 4 * (slot_count + slot))
                unit, half_at = slot_units[slot], halves[slot] * HALF_WORDS
                _write_errors(errors, thread * ERROR_STRIDE, front, low, high, unit, weights, half_at)
                _write_errors(
                    errors, thread * ERROR_STRIDE + TILE // 2, back, low, high, unit, weights, half_at + HALF_WORDS // 2
                )
            cuda.syncthreads()
            tile_at = slab * BUCKET_ROWS * width + tile * TILE
            _add_planned_rows(slabs, tile_at, width, plan, errors, thread, chunk == first_chunk)
            chunk = u32(chunk + 1)

    return _sum_ft_gradient


def sum_ft_gradient(stream: Stream, batch: Batch, l1_mirror: Buffer, work: Workspace) -> None:
    shape = batch.shape
    lists = batch.segments, batch.chunks, batch.perspectives, batch.halves, work.plans
    values = work.accumulators.view(u32), *_slot_planes(batch, work), l1_mirror, work.gradients.ft
    sizes = shape.width, 2 * batch.counts.positions
    stream.launch(_sum_ft_gradient_kernel(shape.variants), batch.counts.segments * shape.tiles, *lists, *values, *sizes)
