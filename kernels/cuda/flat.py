"""A flat net's table in CUDA: its features from boards, its gradient and its update.

All of the table's 768 rows are in use in every step, and 16 columns of them fit a block's shared memory. So it needs
no plans and no schedule. No launch depends on what a batch holds, which lets a graph replay them.
"""

from numba import cuda

from kernels.buffers import GROUP, Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.bursts import (
    BOARD_WORDS,
    FLIP_RANKS,
    OTHER_FILE,
    OTHER_RANK,
    SIDE_ROWS,
    TARGET_WORD,
    TRANSPOSE,
    WHITE_KING,
)
from kernels.cuda.float_l1 import gated_backward
from kernels.cuda.intrinsics import load2, load4, lowest_bit, shuffle_xor, store
from kernels.cuda.kernel import (
    NOTHING,
    TEAM,
    WARP,
    Kernel,
    add4,
    device_function,
    kernel,
    kernel_factory,
    largest_size,
    pack_shorts,
    quantize,
)
from kernels.cuda.types import F32, U32, F32s, U32s, Words, i32, u32
from kernels.formulas import ONE, f32
from kernels.forward import FEATURE_WORDS
from kernels.launchers import LaunchStream
from kernels.optimizer import forward_weights_writer, load_state, read_step, step4, store_state
from kernels.spec import BUCKET_ROWS, OWN_KING_ROWS, Topology, ceil_div
from kernels.units import FtForm, L1Form

DECODE_THREADS = 256
DECODE_POSITIONS = DECODE_THREADS // TEAM
PADDING = BUCKET_ROWS + 1


@device_function
def _without_lowest(low: int, high: int) -> tuple[int, int]:
    """Clears the lowest bit of a bitboard in two words."""
    return u32(low & (low - 1)), high if low else u32(high & (high - 1))


@device_function
def _turned(square: int, symmetry: int) -> int:
    square = u32(square ^ OTHER_RANK if symmetry & FLIP_RANKS else square)
    return u32(square % 8 * 8 + square // 8 if symmetry & TRANSPOSE else square)


@device_function
def _feature(row: int, is_black: int, flip: int) -> int:
    """From a row as White sees it, whose lowest six bits are the square."""
    if row == PADDING:
        return u32(PADDING)
    return u32(((row + SIDE_ROWS) % BUCKET_ROWS if is_black else row) ^ flip)


@kernel(DECODE_THREADS)
def _decode_boards(
    groups: U32s,
    l1_half_starts: U32s,
    boards: U32s,
    features: U32s,
    perspectives: U32s,
    slots: U32s,
    targets: U32s,
    mirror: U32,
) -> None:
    """A team takes a board, and each of its lanes four pieces. So the team writes a feature list as one piece."""
    rows = cuda.local.array(4, u32)
    thread, block_first = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x * DECODE_POSITIONS)
    output_bucket, first, count, _ = load4(groups, 4 * (block_first // GROUP))
    if block_first % GROUP >= count:
        return
    lane, index = u32(thread % TEAM), u32(block_first % GROUP + thread // TEAM)
    position = u32(first + min(index, u32(count - 1)))
    low, high = load2(boards, position * BOARD_WORDS)
    target, flags = load2(boards, position * BOARD_WORDS + TARGET_WORD)
    codes = u32(boards[u32(position * BOARD_WORDS + 2 + lane // 2)] >> 16 * (lane % 2))
    skipped = u32(0)
    while skipped < 4 * lane:
        low, high = _without_lowest(low, high)
        skipped = u32(skipped + 1)
    kings = u32(0)  # White's square, and Black's a byte higher
    for k in range(4):
        rows[k] = PADDING
        if low | high:
            code = u32(codes >> 4 * k & 15)
            square = _turned(lowest_bit(low) if low else u32(32 + lowest_bit(high)), u32(flags >> 1))
            rows[k] = 64 * (code - 2 * (code >> 3)) + square  # Black's codes begin at 8, and its kinds at 6
            if code & 7 == WHITE_KING:  # of either colour
                kings = u32(kings | square << (code & 8))
            low, high = _without_lowest(low, high)
    for step in range(3):
        kings = u32(kings | shuffle_xor(kings, 1 << step))
    if index >= count:
        return

    for is_black in range(2):
        side = u32(is_black ^ flags & 1)
        slot = u32(
            l1_half_starts[u32(2 * output_bucket + side)] + position - (l1_half_starts[u32(2 * output_bucket)] >> 1)
        )
        is_on_the_right = kings >> 8 * is_black & 4
        flip = u32(OTHER_RANK * is_black | (mirror if is_on_the_right else u32(0)))
        front = pack_shorts(_feature(rows[0], is_black, flip), _feature(rows[1], is_black, flip))
        back = pack_shorts(_feature(rows[2], is_black, flip), _feature(rows[3], is_black, flip))
        store(features, slot * FEATURE_WORDS + 2 * lane, (front, back))
        if lane == 0:
            perspectives[slot], slots[u32(2 * position + side)] = 2 * position + side, slot
    if lane == 0:
        targets[position] = target


def decode_boards(stream: LaunchStream, boards: Buffer, batch: PlannedBatch) -> None:
    """It leaves out `l1_halves`, which no CUDA kernel of a flat net reads."""
    lists = batch.features.view(u32), batch.perspectives, batch.slots, batch.targets.view(u32)
    blocks, mirror = batch.counts.groups * GROUP // DECODE_POSITIONS, OTHER_FILE * batch.topology.ft.is_mirrored
    stream.launch(_decode_boards, blocks, batch.groups, batch.l1_half_starts, boards, *lists, mirror)


SUM_THREADS = 512
SUM_COLUMNS = WARP // 2
BLOCK_SUMS = BUCKET_ROWS * SUM_COLUMNS
WANTED_BLOCKS = 512
FEWEST_POSITIONS, MOST_POSITIONS = 64, 4096  # of a segment. With the most, a delta still has 17 bits and a sign
SUM_LIMIT = f32(1 << 30)
SMALLEST_WEIGHT = f32(1e-6)  # stands in for weights that are all zero


def _segment_positions(topology: Topology, positions: int) -> int:
    """From the shape and not from the card, since it decides how the sums are rounded."""
    for_enough_blocks = positions * (topology.padded_width // SUM_COLUMNS) // WANTED_BLOCKS
    return min(max(for_enough_blocks, FEWEST_POSITIONS), MOST_POSITIONS)


def segments(topology: Topology, positions: int) -> int:
    return ceil_div(positions, _segment_positions(topology, positions))


@device_function
def _places(rows: int) -> int:
    """Where the sums of the two rows in a word lie, in rows of shared memory: their bits 0 and 3 are swapped.

    Bit 3 is the lowest of the rank, which the two perspectives always see the other way round. Now it chooses between
    the lower and the upper 16 banks, so the halves of a warp never meet in one.
    """
    return u32(rows ^ ((rows ^ rows >> 3) & 0x10001) * 9)


@device_function
def _add_to_rows(sums: Words, features: Words, slot: int, column: int, amount: int) -> None:
    word = u32(0)
    while word < FEATURE_WORDS:
        words = load4(features, slot * FEATURE_WORDS + word)
        for k in range(4):
            both = _places(words[k])
            for place in (u32(both & 0xFFFF), u32(both >> 16)):
                if place < BUCKET_ROWS:
                    cuda.atomic.add(sums, u32(place * SUM_COLUMNS + column), amount)
        if words[3] >> 16 == PADDING:
            break
        word = u32(word + 4)


@kernel_factory
def _gradient_kernel(form: L1Form) -> Kernel:
    through_activation, pair_shift = gated_backward(form), int(form.is_paired)
    steepest_slope, bits = f32(form.largest_factor), 8 * form.accumulator_type.itemsize
    in_a_word, mask = 32 // bits, (1 << bits) - 1

    @kernel(SUM_THREADS, resident=2)
    def _sum_flat_gradient(
        l1_half_starts: U32s,
        features: U32s,
        accumulators: U32s,
        weights: F32s,
        l1_deltas: F32s,
        parts: F32s,
        slope_unit: F32,
        positions: U32,
        segment_positions: U32,
        output_buckets: U32,
        width: U32,
    ) -> None:
        """Sums a segment's part of FT's gradient, and of its biases'.

        A block owns 16 columns of all the rows, as int32 in shared memory. A warp takes a position at a time: each
        half one perspective, and each lane one column. The lane computes its delta, and adds it to the rows of its
        perspective's features with atomics. Integer sums are exact in any order, so the result repeats bit for bit.

        Each column has its own scale, at which the sums could not overflow even if every delta were the largest
        that the segment's L1 deltas and the column's weights allow.
        """
        sums = cuda.shared.array(BLOCK_SUMS, i32, alignment=16)
        thread, block, spans = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32(width // SUM_COLUMNS)
        segment, own_column, side = u32(block // spans), u32(thread % SUM_COLUMNS), u32(thread % WARP // SUM_COLUMNS)
        column, neurons = u32(u32(block % spans) * SUM_COLUMNS + own_column), u32(width >> pair_shift)
        first, own_input = u32(segment * segment_positions), u32(side * neurons + (column >> pair_shift))
        end = min(u32(first + segment_positions), positions)
        for k in range(0, BLOCK_SUMS, 4 * SUM_THREADS):
            store(sums, k + 4 * thread, (0, 0, 0, 0))
        largest_weight = SMALLEST_WEIGHT
        for output_bucket in range(output_buckets):
            largest_weight = max(largest_weight, abs(weights[u32(output_bucket * (2 * neurons + 1) + own_input)]))
        largest_weight = max(largest_weight, shuffle_xor(largest_weight, SUM_COLUMNS))
        largest = largest_size(l1_deltas, first, end, thread % WARP) * largest_weight * steepest_slope
        unit = largest * (f32(u32(2 * (end - first))) / SUM_LIMIT)
        scale = ONE / unit
        cuda.syncthreads()

        position = u32(first + thread // WARP)
        for output_bucket in range(output_buckets):
            own_start = l1_half_starts[u32(2 * output_bucket + side)]
            output_bucket_first = u32(l1_half_starts[u32(2 * output_bucket)] >> 1)
            output_bucket_end = min(u32(l1_half_starts[u32(2 * output_bucket + 2)] >> 1), end)
            weight = weights[u32(output_bucket * (2 * neurons + 1) + own_input)]
            while position < output_bucket_end:
                word = accumulators[u32(((2 * position + side) * width + column) // in_a_word)]
                own = u32(word >> bits * (column % in_a_word) & mask)
                partner = u32(word >> bits * (column % in_a_word ^ 1) & mask)
                amount = quantize(through_activation(l1_deltas[position] * weight, own, partner), scale)
                _add_to_rows(sums, features, u32(own_start + position - output_bucket_first), own_column, amount)
                position = u32(position + SUM_THREADS // WARP)
        cuda.syncthreads()

        part = u32(segment * (BUCKET_ROWS + 1) * width + column)
        for first_place in range(0, BUCKET_ROWS, SUM_THREADS // SUM_COLUMNS):
            row = _places(u32(first_place + thread // SUM_COLUMNS))
            parts[u32(part + row * width)] = f32(sums[first_place * SUM_COLUMNS + thread]) * (unit * slope_unit)
        if thread < SUM_COLUMNS:  # every perspective has exactly one own king
            total = i32(0)
            for row in range(OWN_KING_ROWS, OWN_KING_ROWS + 64):
                total = i32(total + sums[row * SUM_COLUMNS + thread])
            parts[u32(part + BUCKET_ROWS * width)] = f32(total) * (unit * slope_unit)

    return _sum_flat_gradient


def sum_flat_gradient(stream: LaunchStream, batch: PlannedBatch, l1_weights: Buffer, work: Workspace) -> None:
    topology, positions = batch.topology, batch.counts.positions
    inputs = batch.l1_half_starts, batch.features.view(u32), work.accumulators.view(u32), l1_weights, work.l1_deltas
    sizes = positions, _segment_positions(topology, positions), topology.output_buckets, topology.padded_width
    blocks = segments(topology, positions) * topology.padded_width // SUM_COLUMNS
    stream.launch(_gradient_kernel(work.l1.form), blocks, *inputs, work.slabs, work.l1.slope_unit, *sizes)


UPDATE_THREADS = 256
UPDATE_WARPS = UPDATE_THREADS // WARP
UPDATE_SPAN = 4 * WARP
UPDATE_SHARES = UPDATE_WARPS * UPDATE_SPAN


@kernel_factory
def _update_kernel(form: FtForm) -> Kernel:
    write_copy = forward_weights_writer(form)

    @kernel(UPDATE_THREADS, resident=4)
    def _update_flat(
        parts: F32s,
        weights: F32s,
        firsts: F32s,
        seconds: F32s,
        slow: F32s,
        forward_weights: U32s,
        weight_step: F32s,
        bias_step: F32s,
        count: U32,
        width: U32,
    ) -> None:
        """A block owns 128 weights. Its warps add up the parts in turn, and then the first takes the step."""
        shares = cuda.shared.array(UPDATE_SHARES, f32, alignment=16)
        thread, size = u32(cuda.threadIdx.x), u32((BUCKET_ROWS + 1) * width)
        at, part, gradient = u32(cuda.blockIdx.x * UPDATE_SPAN + thread % WARP * 4), u32(thread // WARP), NOTHING
        while part < count and at < size:
            gradient, part = add4(gradient, load4(parts, part * size + at)), u32(part + UPDATE_WARPS)
        store(shares, 4 * thread, gradient)
        cuda.syncthreads()

        if thread < WARP and at < size:
            for warp in range(1, UPDATE_WARPS):
                gradient = add4(gradient, load4(shares, warp * UPDATE_SPAN + 4 * thread))
            layer, step = (weights, firsts, seconds, slow), read_step(bias_step if at + width >= size else weight_step)
            state = step4(load_state(layer, at), gradient, step, slow, at)
            store_state(layer, at, state)
            write_copy(forward_weights, at, state[0])

    return _update_flat


def update_flat(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    topology, buffers = batch.topology, (work.slabs, *parameters.stepped, parameters.forward_weights.view(u32))
    blocks = ceil_div(parameters.weights.size, UPDATE_SPAN)
    sizes = segments(topology, batch.capacity), topology.padded_width
    stream.launch(_update_kernel(FtForm.of(topology)), blocks, *buffers, *step.constants[:2], *sizes)
