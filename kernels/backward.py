"""The backward pass in CUDA. There are no float atomics: every sum has one owner and a fixed order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from kernels import flat, general_l1, heads
from kernels.buffers import (
    CHUNK,
    CHUNK_MATRICES,
    GROUP,
    PLAN_WORDS,
    Batch,
    Buffer,
    LayerBuffers,
    PlannedBatch,
    Room,
    Workspace,
    max_slabs,
)
from kernels.cuda_types import U32, F32s, Floats, Four, GivenLoss, I32s, T, U8s, U32s, Words, i32, u32
from kernels.definition import (
    NOTHING,
    TEAM,
    WARP,
    Kernel,
    add4,
    byte,
    device_formula,
    device_function,
    kernel,
    kernel_factory,
    pack_bytes,
    pack_shorts,
    quantize,
)
from kernels.formulas import ACTIVATIONS, ZERO, Loss, error_and_delta, f32
from kernels.general_l1 import deltas_unit
from kernels.intrinsics import (
    add_float16s,
    bits_float,
    dot4_signed,
    float_bits,
    high_float16,
    load1_at_byte,
    load2,
    load4,
    load4_shared_row,
    low_float16,
    pack_float16s,
    shuffle_xor,
    store,
)
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, L2_SIZE, L2_WEIGHTS, L3_SIZE
from kernels.plans import (
    COLD_LISTS,
    FIRST_VISIT,
    GRADIENT_THREADS,
    HOT_LISTS,
    NEVER,
    ROUNDS,
    TEAMS,
    hot_rank,
    ranked_row,
)
from kernels.spec import BUCKET_ROWS, BYTE_ONE, Hidden, Topology, ceil_div
from kernels.units import MAX_SHORT, PRODUCT_UNIT, TINY, Units, trains_on_floats, units_of

# The head keeps a line of these values for each position, and sums them over the group.
H1_AT = 0
L2_DELTAS_AT = H1_AT + L1_OUTPUTS
L3_GRADIENT_AT = L2_DELTAS_AT + L2_OUTPUTS
LOSS_AT = L3_GRADIENT_AT + L3_SIZE
LINE = LOSS_AT + 2  # odd, so that the lanes' lines start in different banks
DELTA_WORDS = L1_OUTPUTS // 2


@device_function
def _store_for_slots(
    deltas: Floats, slots: tuple[int, int], slot_count: int, shorts: Words, slot_units: Floats, units: Units
) -> None:
    """L1's deltas as 16 int16 and their unit, in three planes by slot, for the FT gradient's dp2a.

    Each position has its own unit, so its largest delta keeps 15 bits.
    """
    words = cuda.local.array(DELTA_WORDS, u32)
    largest = TINY
    for k in range(L1_OUTPUTS):
        largest = max(largest, abs(deltas[k]))
    scale = MAX_SHORT / largest
    for k in range(DELTA_WORDS):
        words[k] = pack_shorts(quantize(deltas[2 * k], scale), quantize(deltas[2 * k + 1], scale))
    for slot in slots:
        store(shorts, 4 * slot, (words[0], words[1], words[2], words[3]))
        store(shorts, 4 * (slot_count + slot), (words[4], words[5], words[6], words[7]))
        slot_units[slot] = units.accumulator_delta / scale


@kernel_factory
def _head_kernel(units: Units, hidden: tuple[Hidden, ...], has_floats: bool) -> Kernel:
    Weights: Any = F32s if has_floats else I32s
    activate_l1, activate_l2 = (device_formula(ACTIVATIONS[each.activation].forward) for each in hidden)
    l1_backward, l2_backward = (device_formula(ACTIVATIONS[each.activation].backward) for each in hidden)
    through_loss = device_formula(error_and_delta)

    @device_function
    def through_head(line: Floats, target: float, loss: Loss, w2: Floats, w3: Floats, l1_deltas: Floats) -> None:
        """One position, from h1 to the loss and back. Fills the rest of its line, and `l1_deltas`."""
        z2, h2 = cuda.local.array(L2_OUTPUTS, f32), cuda.local.array(L2_OUTPUTS, f32)
        for output in range(L2_OUTPUTS):
            z2[output] = w2[L2_WEIGHTS + output]
        for k in range(L1_OUTPUTS):
            h1 = line[H1_AT + k]
            for output in range(L2_OUTPUTS):
                z2[output] += h1 * w2[k * L2_OUTPUTS + output]
        logit = w3[L2_OUTPUTS]
        for output in range(L2_OUTPUTS):
            h2[output] = activate_l2(z2[output])
            logit += h2[output] * w3[output]
        error, delta = through_loss(logit, target, loss)

        line[LOSS_AT], line[L3_GRADIENT_AT + L2_OUTPUTS] = error, delta
        for output in range(L2_OUTPUTS):
            line[L3_GRADIENT_AT + output] = h2[output] * delta
            line[L2_DELTAS_AT + output] = l2_backward(delta * w3[output], h2[output])
        for k in range(L1_OUTPUTS):
            l1_deltas[k] = ZERO
        for output in range(L2_OUTPUTS):
            for k in range(L1_OUTPUTS):
                l1_deltas[k] += line[L2_DELTAS_AT + output] * w2[k * L2_OUTPUTS + output]
        for k in range(L1_OUTPUTS):
            l1_deltas[k] = l1_backward(l1_deltas[k], line[H1_AT + k])

    @kernel(GROUP, resident=2)
    def _backpropagate_head(
        groups: U32s,
        slots: U32s,
        targets: F32s,
        sums: F32s,
        l1: Weights,
        l2: Weights,
        l3: Weights,
        l1_deltas: F32s,
        slot_shorts: U32s,
        slot_units: F32s,
        losses: F32s,
        l2_parts: F32s,
        l3_parts: F32s,
        loss: GivenLoss,
        inputs: U32,
        slot_count: U32,
    ) -> None:
        """Takes a group from L1's sums through L2 and L3 to the loss, and back to L1's deltas.

        A block takes a group, and stages its variant's weights in shared memory. First each thread owns one position,
        and leaves what the gradients need in that position's line. Then each thread owns four of L2's weight gradients
        and one other sum, and walks down the lines in order, so that no sum depends on timing.
        """
        w2 = cuda.shared.array(L2_SIZE, f32, alignment=16)
        w3 = cuda.shared.array(L3_SIZE, f32, alignment=16)
        lines = cuda.shared.array((GROUP, LINE), f32)
        deltas = cuda.local.array(L1_OUTPUTS, f32)
        thread, group = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
        variant, first, count, _ = load4(groups, 4 * group)
        for k in range(thread, L2_SIZE, GROUP):
            w2[k] = f32(l2[variant * L2_SIZE + k]) * (units.l2_weight if k < L2_WEIGHTS else units.l2_bias)
        if thread < L3_SIZE:
            w3[thread] = f32(l3[variant * L3_SIZE + thread]) * (
                units.l3_weight if thread < L2_OUTPUTS else units.l3_bias
            )
        cuda.syncthreads()

        if thread < count:
            position = u32(first + thread)
            for output in range(0, L1_OUTPUTS, 4):
                biases = load4(l1, (variant * (inputs + 1) + inputs) * L1_OUTPUTS + output)
                totals = load4(sums, position * L1_OUTPUTS + output)
                for k in range(4):
                    z1 = totals[k] * units.l1_sum + f32(biases[k]) * units.l1_bias
                    lines[thread, H1_AT + output + k] = activate_l1(z1)
            through_head(lines[thread], targets[position], loss, w2, w3, deltas)
            for k in range(0, L1_OUTPUTS, 4):
                store(l1_deltas, position * L1_OUTPUTS + k, (deltas[k], deltas[k + 1], deltas[k + 2], deltas[k + 3]))
            _store_for_slots(deltas, load2(slots, 2 * position), slot_count, slot_shorts, slot_units, units)
        cuda.syncthreads()

        output, row = thread % L2_OUTPUTS, thread // L2_OUTPUTS * 4
        column = L2_DELTAS_AT + min(thread, u32(LOSS_AT - L2_DELTAS_AT))
        a = b = c = d = total = ZERO
        for k in range(count):
            delta = lines[k, L2_DELTAS_AT + output]
            a, b = a + lines[k, H1_AT + row] * delta, b + lines[k, H1_AT + row + 1] * delta
            c, d = c + lines[k, H1_AT + row + 2] * delta, d + lines[k, H1_AT + row + 3] * delta
            total += lines[k, column]
        for k, weight_gradient in enumerate((a, b, c, d)):
            l2_parts[group * L2_SIZE + (row + k) * L2_OUTPUTS + output] = weight_gradient
        if column < L3_GRADIENT_AT:
            l2_parts[group * L2_SIZE + L2_WEIGHTS + thread] = total
        elif column < LOSS_AT:
            l3_parts[group * L3_SIZE + column - L3_GRADIENT_AT] = total
        elif thread == LOSS_AT - L2_DELTAS_AT:
            losses[group] += total

    return _backpropagate_head


def backpropagate_head(stream: LaunchStream, batch: Batch, seen: LayerBuffers, work: Workspace, loss: Loss) -> None:
    topology = batch.topology
    if len(topology.dense) == 1:
        return heads.backpropagate_one_layer(stream, batch, seen, work, loss)
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *seen.dense
    outputs = work.l1_deltas, work.slot_deltas.view(u32), work.slot_units, work.losses, *work.gradients.dense[1:]
    chosen = _head_kernel(units_of(topology), topology.hidden, trains_on_floats(topology))
    sizes = 2 * topology.neurons, 2 * batch.counts.positions
    stream.launch(chosen, batch.counts.groups, *inputs, *outputs, loss, *sizes)


L1_THREADS = 128
L1_SPAN = 4 * L1_THREADS  # inputs a block
GROUP_DELTAS = GROUP * L1_OUTPUTS
THREAD_SUMS = 4 * L1_OUTPUTS


@device_function
def _product(word: int, pair: int) -> float:
    return f32(i32(byte(word, 2 * pair) * byte(word, 2 * pair + 1)))


@device_function
def _store_in_sectors(parts: Floats, at: int, sums: Floats, is_odd: int, is_wanted: bool) -> None:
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
def _sum_l1_gradient(groups: U32s, accumulators: U32s, l1_deltas: F32s, parts: F32s, width: U32) -> None:
    """Sums a group's part of L1's gradient: each input times each of the 16 deltas, over the group's positions.

    A block takes 512 inputs of a group, and stages the group's deltas in shared memory. A thread owns four inputs,
    and keeps their 64 sums in registers while it walks through the positions. So 8 bytes from global memory feed 64
    multiply-adds, and no thread needs another's sum. `update_dense` adds up the groups' parts in order.
    """
    deltas = cuda.shared.array(GROUP_DELTAS, f32, alignment=16)
    sums = cuda.local.array(THREAD_SUMS, f32)
    thread, block, spans = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32((width + L1_SPAN - 1) // L1_SPAN)
    group, row = u32(block // spans), u32(u32(block % spans) * L1_SPAN + 4 * thread)
    _, first, count, _ = load4(groups, 4 * group)
    for k in range(4 * thread, count * L1_OUTPUTS, 4 * L1_THREADS):
        store(deltas, k, load4(l1_deltas, first * L1_OUTPUTS + k))
    cuda.syncthreads()

    if row < 4 * L1_OUTPUTS:  # the first 16 threads of a group's first block also sum the biases' gradient
        bias_gradient = ZERO
        for position in range(count):
            bias_gradient += deltas[position * L1_OUTPUTS + thread]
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
        # Fetched one position ahead, so that the multiply-adds hide the wait.
        following = load2(accumulators, (first + min(u32(position + 1), u32(count - 1))) * (width >> 1) + word)
        x = _product(low, 0), _product(low, 1), _product(high, 0), _product(high, 1)
        for output in range(0, L1_OUTPUTS, 4):
            four = load4(deltas, position * L1_OUTPUTS + output)
            for i in range(4):
                for k in range(4):
                    sums[i * L1_OUTPUTS + output + k] += x[i] * four[k]
        position = u32(position + 1)
    _store_in_sectors(parts, (group * (width + 1) + row) * L1_OUTPUTS, sums, thread & 1, row < width)


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_seen: Buffer, work: Workspace) -> None:
    if not batch.topology.has_byte_l1:
        return general_l1.sum_l1_gradient(stream, batch, l1_seen, work)
    width = batch.topology.width
    buffers = batch.groups, work.accumulators.view(u32), work.l1_deltas, work.gradients.dense[0]
    stream.launch(_sum_l1_gradient, batch.counts.groups * ceil_div(width, L1_SPAN), *buffers, width)


# A block of the FT gradient owns a span of 32 pairs. In shared memory a slot's deltas are a word a pair, in this order:
#
#   lane of the team that reads them   0            1            ...  7
#   pairs                              0 1 16 17    2 3 18 19    ...  14 15 30 31
#
# So a lane has four columns in the span's front half and four in its back half, and in a slab, where the sums are
# float32, a team moves each half as one whole line. Lanes 0 to 3 are a slot's part 0, and lanes 4 to 7 its part 1.
SPAN = 8 * TEAM  # columns
SPAN_PAIRS = SPAN // 2
DELTA_STRIDE = SPAN_PAIRS + 4  # words; so that eight lanes, writing to four slots, use all the banks
CHUNK_DELTAS = (CHUNK + 1) * DELTA_STRIDE
MATRIX_WORDS = SPAN_PAIRS * L1_OUTPUTS // 4
CHUNK_WEIGHTS = CHUNK_MATRICES * MATRIX_WORDS
# An accumulator delta is 16 products of an int16 and an int8, times a byte: below 2**34 of its slot's unit. So if a
# float16's 1 stands for 2**20 of the segment's largest unit, no sum of four overflows, and 28 binary orders lie below.
UNITS_IN_ONE = f32(1 << 20)


class SlotInputs(NamedTuple):
    """What the head has left for each slot."""

    matrices: Words
    shorts: Words
    units: Floats
    slot_count: int
    float16_unit: float


class ChunkDeltas(NamedTuple):
    """A chunk's accumulator deltas in shared memory, as one lane of a team reads them."""

    words: Words
    slot_bytes: int
    lane: int


class LaneColumns(NamedTuple):
    """The eight columns of a slab that one lane writes."""

    slabs: Floats
    first: int
    width: int
    float16_unit: float
    has_back: bool


# A slot's 16 deltas at L1, as two times four words of int16, and what 1 is worth in them.
L1Deltas: TypeAlias = tuple[Four[int], Four[int], float]
FrontAndBack: TypeAlias = tuple[Four[T], Four[T]]


@device_function
def largest_unit(slot_units: Floats, first: int, end: int, room: Words, thread: int) -> float:
    """Of the slots `first` to `end`. The whole block must call it, and `room` is in use until the next barrier."""
    largest, slot = ZERO, u32(first + thread)
    while slot < end:
        largest, slot = max(largest, slot_units[slot]), u32(slot + GRADIENT_THREADS)
    for step in range(5):
        largest = max(largest, shuffle_xor(largest, 1 << step))
    if thread % WARP == 0:
        room[thread // WARP] = float_bits(largest)
    cuda.syncthreads()
    for warp in range(GRADIENT_THREADS // WARP):
        largest = max(largest, bits_float(room[warp]))
    return largest


@device_function
def stage_weights(
    weights: Words, l1: Words, matrices: Words, chunk: tuple[int, int], pair: int, width: int, thread: int
) -> None:
    """Packs the span's L1 weights as bytes, for the matrices that a chunk has.

    The order is [matrix][front or back][pair of eight][part][output], so a slot's two threads read different banks.
    """
    first_matrix, last_matrix = matrices[chunk[0]], matrices[u32(chunk[0] + chunk[1] - 1)]
    word = thread
    while word < u32(last_matrix + 1 - first_matrix) * MATRIX_WORDS:
        matrix, place = u32(first_matrix + word // MATRIX_WORDS), u32(word % MATRIX_WORDS // 4)
        own_pair = min(u32(pair + place // 16 * 16 + place % 2 * 8 + place % 16 // 2), u32((width >> 1) - 1))
        row = (matrix >> 1) * (width + 1) + (matrix & 1) * (width >> 1) + own_pair
        a, b, c, d = load4(l1, row * L1_OUTPUTS + word % 4 * 4)
        weights[word] = pack_bytes(a, b, c, d)
        word = u32(word + GRADIENT_THREADS)


@device_function
def fetch_pairs(accumulators: Words, perspective: int, column: int, width: int, has_back: bool) -> FrontAndBack[int]:
    """Eight pairs from `column` on, and the eight that lie half a span further."""
    at = perspective * (width >> 2) + (column >> 2)
    return load4(accumulators, at), load4(accumulators, at + (SPAN // 8 if has_back else 0))


@device_function
def _pair_deltas(l1_deltas: L1Deltas, weights: Four[int], first: int, second: int) -> int:
    """The deltas of one pair's two accumulators, `first` and `second`, as two float16.

    The slope of their product is the other one's value, or zero where an accumulator is clamped.
    """
    low, high, unit = l1_deltas
    total = dot4_signed(low[2], low[3], weights[1], dot4_signed(low[0], low[1], weights[0], 0))
    total = dot4_signed(high[2], high[3], weights[3], dot4_signed(high[0], high[1], weights[2], total))
    delta = f32(total) * unit
    first_is_open, second_is_open = u32(first - 1) < BYTE_ONE - 1, u32(second - 1) < BYTE_ONE - 1
    return pack_float16s(delta * f32(second) if first_is_open else ZERO, delta * f32(first) if second_is_open else ZERO)


@device_function
def _word_deltas(l1_deltas: L1Deltas, weights: Words, at: int, word: int) -> tuple[int, int]:
    """Of the two pairs in one word of accumulators."""
    even = _pair_deltas(l1_deltas, load4(weights, at), byte(word, 0), byte(word, 1))
    return even, _pair_deltas(l1_deltas, load4(weights, at + 8), byte(word, 2), byte(word, 3))


@device_function
def _lane_deltas(l1_deltas: L1Deltas, weights: Words, at: int, front: int, back: int) -> Four[int]:
    """What one lane will read: two pairs of the front half, and two of the back half."""
    return _word_deltas(l1_deltas, weights, at, front) + _word_deltas(l1_deltas, weights, at + MATRIX_WORDS // 2, back)


@device_function
def write_deltas(
    deltas: Words, first: int, index: int, part: int, pairs: FrontAndBack[int], by_slot: SlotInputs, weights: Words
) -> None:
    """One of the two parts of a slot's deltas: what four lanes will read. NVVM would leave a loop this long rolled."""
    matrices, slot_shorts, slot_units, slot_count, float16_unit = by_slot
    slot, at, (front, back) = u32(first + index), index * DELTA_STRIDE + 16 * part, pairs
    low, high = load4(slot_shorts, 4 * slot), load4(slot_shorts, 4 * (slot_count + slot))
    l1_deltas = low, high, slot_units[slot] / float16_unit
    weights_at = u32(u32(matrices[slot] - matrices[first]) * MATRIX_WORDS + 4 * part)
    store(deltas, at, _lane_deltas(l1_deltas, weights, weights_at, front[0], back[0]))
    store(deltas, at + 4, _lane_deltas(l1_deltas, weights, weights_at + 16, front[1], back[1]))
    store(deltas, at + 8, _lane_deltas(l1_deltas, weights, weights_at + 32, front[2], back[2]))
    store(deltas, at + 12, _lane_deltas(l1_deltas, weights, weights_at + 48, front[3], back[3]))


@device_function
def _scaled(word: int, factor: float) -> int:
    return pack_float16s(low_float16(word) * factor, high_float16(word) * factor)


@device_function
def copy_deltas(
    deltas: Words,
    chunk: tuple[int, int],
    perspectives: Words,
    given: Words,
    by_slot: SlotInputs,
    column: int,
    width: int,
    thread: int,
) -> None:
    """Takes the deltas that `general_l1.py` has left to the segment's unit. A lane copies those that it will read."""
    (first, count), lane, index = chunk, u32(thread % TEAM), u32(thread // TEAM)
    to_back = SPAN // 4 if column + SPAN <= width else 0
    for _ in range(CHUNK // TEAMS):  # each round's loads are independent of the others', so their waits overlap
        slot = u32(first + min(index, u32(count - 1)))
        at, factor = perspectives[slot] * (width >> 1) + (column >> 1) + 2 * lane, deltas_unit(by_slot.units[slot])
        (a, b), (c, d), factor = load2(given, at), load2(given, at + to_back), factor / by_slot.float16_unit
        words = _scaled(a, factor), _scaled(b, factor), _scaled(c, factor), _scaled(d, factor)
        store(deltas, index * DELTA_STRIDE + 4 * lane, words)
        index = u32(index + TEAMS)


@device_function
def _add_list(sums: Floats, plan: Words, descriptor: int, source: ChunkDeltas) -> None:
    """Adds a list's deltas to a lane's eight sums: each quad in float16, and the quads in float32."""
    deltas, slot_bytes, lane = source
    at = u32(4 * (descriptor & 0xFFF))
    end = u32(at + 4 * (descriptor >> 12 & 0x3F))
    while at != end:
        quad = load1_at_byte(plan, at)
        # The shift chooses which of the quad's four slot numbers is multiplied into an address.
        a = load4_shared_row(deltas, quad, slot_bytes, 16 * lane)
        b = load4_shared_row(deltas, quad, slot_bytes << 8, 16 * lane)
        c = load4_shared_row(deltas, quad, slot_bytes << 16, 16 * lane)
        d = load4_shared_row(deltas, quad, slot_bytes << 24, 16 * lane)
        for k in range(4):
            both = add_float16s(add_float16s(a[k], b[k]), add_float16s(c[k], d[k]))
            sums[2 * k] += low_float16(both)
            sums[2 * k + 1] += high_float16(both)
        at = u32(at + 4)


@device_function
def _store_sums(
    slabs: Floats, at: int, sums: Floats, float16_unit: float, before: FrontAndBack[float], has_back: bool
) -> None:
    """Writes a lane's eight sums, plus the front and the back that were there `before`."""
    for k in range(8):
        sums[k] *= float16_unit
    store(slabs, at, add4(before[0], (sums[0], sums[1], sums[2], sums[3])))
    if has_back:
        store(slabs, at + SPAN // 2, add4(before[1], (sums[4], sums[5], sums[6], sums[7])))


@device_function
def _add_cold_rows(slab: LaneColumns, plan: Words, source: ChunkDeltas, thread: int) -> None:
    """A team owns a row at a time, and adds to it in the slab."""
    slabs, lane_at, width, float16_unit, has_back = slab
    sums = cuda.local.array(8, f32)
    rank = u32(thread // TEAM)
    while rank < plan[0]:
        descriptor = plan[u32(COLD_LISTS + rank)]
        at = lane_at + (descriptor >> 18 & 0x3FF) * width
        front = back = NOTHING
        if descriptor < FIRST_VISIT:  # asked for now and needed at the end, so that the list hides some of the wait
            front, back = load4(slabs, at), load4(slabs, at + (SPAN // 2 if has_back else 0))
        for k in range(8):
            sums[k] = ZERO
        _add_list(sums, plan, descriptor, source)
        _store_sums(slabs, at, sums, float16_unit, (front, back), has_back)
        rank = u32(rank + TEAMS)


@device_function
def _store_hot_rows(slab: LaneColumns, hot: NDArray[np.float32], rankings: Words, first_rank: int, thread: int) -> None:
    """First the four teams of a warp add up their parts of the row that they split."""
    slabs, lane_at, width, float16_unit, has_back = slab
    for k in range(8):
        for distance in (TEAM, 2 * TEAM):
            hot[0, k] += shuffle_xor(hot[0, k], distance)
    for number in range(ROUNDS):
        row, first_slot = ranked_row(rankings[u32(first_rank + hot_rank(number, thread // TEAM))])
        if first_slot != NEVER and (number > 0 or thread % WARP < TEAM):
            _store_sums(slabs, lane_at + row * width, hot[number], float16_unit, (NOTHING, NOTHING), has_back)


def float16_unit_rule(has_byte_l1: bool) -> Callable[[float], float]:
    """From the largest unit of some slots to what 1 is worth in their deltas."""
    return device_function(lambda largest: UNITS_IN_ONE * largest) if has_byte_l1 else deltas_unit


@kernel_factory
def _ft_gradient_kernel(has_byte_l1: bool) -> Kernel:
    """Without a byte L1, `accumulators` holds their deltas, and L1's weights and deltas are not read."""
    segment_unit = float16_unit_rule(has_byte_l1)

    @kernel(GRADIENT_THREADS, resident=2)
    def _sum_ft_gradient(
        segments: U32s,
        chunks: U32s,
        perspectives: U32s,
        matrices: U8s,
        rankings: U32s,
        plans: U32s,
        accumulators: U32s,
        slot_shorts: U32s,
        slot_units: F32s,
        l1: I32s,
        slabs: F32s,
        width: U32,
        slot_count: U32,
        slot_bytes: U32,  # 4 * DELTA_STRIDE. From sm_90 on, ptxas would reload a constant in the innermost loop
    ) -> None:
        """Sums FT's gradient: a row's is the sum of the accumulator deltas of all the slots that have its feature.

        Scattering each delta to its 30 rows would take float atomics, which are slow and never add in the same order.
        So the work is turned round: a chunk's plan lists the slots of each row, and one owner gathers them.

        A block owns 64 columns of one segment's slab, and takes the segment's chunks in order. For each chunk:

        1. Two threads compute each slot's deltas into shared memory, so a batch's deltas never reach global memory.
        2. Each team owns one row at a time, with eight columns to a lane, and adds up the slots on that row's list.

        Shared memory's bandwidth bounds the second part, so the deltas are float16; unlike int16, that loses no more
        when there are outliers. The hot rows, which have nine entries in ten, stay in their teams' registers until the
        segment ends. The cold ones are added to the slab after each chunk.
        """
        deltas = cuda.shared.array(CHUNK_DELTAS, u32, alignment=16)
        plan = cuda.shared.array(PLAN_WORDS, u32, alignment=16)
        weights = cuda.shared.array(CHUNK_WEIGHTS, u32, alignment=16)
        hot = cuda.local.array((ROUNDS, 8), f32)
        thread, block, spans = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32((width + SPAN - 1) // SPAN)
        column = u32(u32(block % spans) * SPAN)
        has_back = column + SPAN <= width  # a width that is an odd multiple of 32 ends in half a span
        slab_number, chunk, chunk_count, _ = load4(segments, 4 * u32(block // spans))
        if chunk_count == 0:
            return
        end = u32(chunk + chunk_count)
        current, last = load2(chunks, 4 * chunk), load2(chunks, 4 * (end - 1))
        if has_byte_l1:
            stage_weights(weights, l1, matrices, current, column >> 1, width, thread)
        float16_unit = segment_unit(largest_unit(slot_units, current[0], u32(last[0] + last[1]), plan, thread))
        lane_at = u32(slab_number * BUCKET_ROWS * width + column + thread % TEAM * 4)
        slab = LaneColumns(slabs, lane_at, width, float16_unit, has_back)
        by_slot = SlotInputs(matrices, slot_shorts, slot_units, slot_count, float16_unit)
        # A thread computes one of two parts of an early and of a late slot, so that two lanes read one whole sector.
        part, early, late = u32(thread % 2), u32(thread // 2), u32((thread + GRADIENT_THREADS) // 2)
        source = ChunkDeltas(deltas, slot_bytes, thread % TEAM)
        if thread < SPAN_PAIRS:
            deltas[CHUNK * DELTA_STRIDE + thread] = 0  # what fills up a list
        for number in range(ROUNDS):
            for k in range(8):
                hot[number, k] = ZERO

        while chunk < end:
            first, count = current
            words = plans[u32(chunk * PLAN_WORDS + 1)]
            if has_byte_l1:  # asked for before the barrier, which hides the wait
                early_perspective = perspectives[u32(first + min(early, u32(count - 1)))]
                late_perspective = perspectives[u32(first + min(late, u32(count - 1)))]
                early_pairs = fetch_pairs(accumulators, early_perspective, column + 16 * part, width, has_back)
                late_pairs = fetch_pairs(accumulators, late_perspective, column + 16 * part, width, has_back)
            cuda.syncthreads()

            word = u32(4 * thread)
            while word < words:
                store(plan, word, load4(plans, chunk * PLAN_WORDS + word))
                word = u32(word + 4 * GRADIENT_THREADS)
            if has_byte_l1:
                if early < count:
                    write_deltas(deltas, first, early, part, early_pairs, by_slot, weights)
                if late < count:
                    write_deltas(deltas, first, late, part, late_pairs, by_slot, weights)
            else:
                copy_deltas(deltas, current, perspectives, accumulators, by_slot, column, width, thread)
            cuda.syncthreads()

            chunk = u32(chunk + 1)
            if chunk < end:
                current = load2(chunks, 4 * chunk)
                if has_byte_l1:
                    stage_weights(weights, l1, matrices, current, column >> 1, width, thread)
            for number in range(ROUNDS):
                _add_list(hot[number], plan, plan[HOT_LISTS + number * TEAMS + thread // TEAM], source)
            _add_cold_rows(slab, plan, source, thread)
        _store_hot_rows(slab, hot, rankings, slab_number * BUCKET_ROWS, thread)

    return _sum_ft_gradient


def sum_ft_gradient(stream: LaunchStream, batch: PlannedBatch, l1_seen: Buffer, work: Workspace) -> None:
    width, counts = batch.topology.width, batch.counts
    lists = batch.segments, batch.chunks, batch.perspectives, batch.matrices, batch.rankings, batch.plans
    source = work.accumulators if work.accumulator_deltas is None else work.accumulator_deltas
    values = source.view(u32), work.slot_deltas.view(u32), work.slot_units, l1_seen.view(i32), work.gradients.ft
    chosen, blocks = _ft_gradient_kernel(batch.topology.has_byte_l1), counts.segments * ceil_div(width, SPAN)
    stream.launch(chosen, blocks, *lists, *values, width, 2 * counts.positions, 4 * DELTA_STRIDE)


def ft_room(topology: Topology, positions: int) -> Room:
    if topology.is_flat:
        return Room(flat.segments(topology, positions) * math.prod(topology.table_layers[0].shape))
    deltas = 0 if topology.has_byte_l1 else positions * topology.width
    kept = ceil_div(topology.width, SPAN) * 2 * positions * SPAN_PAIRS if topology.has_threats else 0
    return Room(max_slabs(topology) * BUCKET_ROWS * topology.width, deltas, kept)
