"""The listed tables' gradient and update in CUDA. The batch's deltas are kept, and each row's owner gathers from them.

A row's entries come in any order, but its sum does not depend on that: each term is rounded to a whole number of the
row's own unit, and whole numbers add up alike in any order.
"""

from typing import NamedTuple

from numba import cuda

from kernels.buffers import (
    MAX_STEPS_SINCE_SYNC,
    SCHEDULE_FLOATS,
    Buffer,
    FtStep,
    Parameters,
    PlannedBatch,
    Workspace,
)
from kernels.cuda import intrinsics
from kernels.cuda.deltas import (
    CHUNK_DELTAS,
    CHUNK_WEIGHTS,
    DELTA_STRIDE,
    SPAN,
    SPAN_PAIRS,
    SlotInputs,
    delta_source,
    largest_unit,
    slot_inputs,
)
from kernels.cuda.intrinsics import (
    bits_float,
    float_bits,
    high_float16,
    load2,
    load4,
    low_float16,
    multiply_add,
    shuffle_xor,
    store,
)
from kernels.cuda.kernel import (
    NOTHING,
    TEAM,
    WARP,
    Kernel,
    device_function,
    kernel,
    kernel_factory,
    largest_in_warp,
    pack_bytes,
    quantize,
)
from kernels.cuda.listed import CROWD, CROWDED_ROWS, TABLE_SHIFT, in_fours
from kernels.cuda.plans import GRADIENT_THREADS, TEAMS, WARP_TEAMS
from kernels.cuda.types import F32, U32, F32s, Floats, Four, I32s, Step, U8s, U32s, Words, i32, u32
from kernels.formulas import ZERO, AdamStep, f32
from kernels.inputs.listing import i64
from kernels.launchers import LaunchStream
from kernels.optimizer import Arrays, State, catch_up, load_state, step4, store_state
from kernels.spec import ceil_div
from kernels.units import TINY, L1Form

THREADS = 256
WARPS = THREADS // WARP
BAND = 4 * WARP  # the columns of a row that one warp owns
WARP_SUMS = WARPS * BAND
CROWDED_BLOCKS = 256  # of each band
FLOAT16_SIZE, FLOAT16_INFINITY = 0x7FFF, 0x7C00  # a NaN's bits are larger still

# Within 2**22 of this, floats are whole numbers, and the low bits tell which. So a multiply-add into it also rounds.
ROUNDER, ROUNDER_BITS = f32(1.5 * 2**23), 0x4B400000
LARGEST_TERM, LARGEST_SUM = f32(1e6), f32(2e9)  # four terms stay under 2**22, and a warp's sum under 2**31


@kernel_factory
def _keep_deltas_kernel(form: L1Form | None) -> Kernel:
    (stage_weights, _, write_chunk, chunk_unit), has_byte_l1 = delta_source(form), form is not None

    @kernel(GRADIENT_THREADS, resident=2)
    def _keep_deltas(
        chunks: U32s,
        perspectives: U32s,
        l1_halves: U8s,
        accumulators: U32s,
        slot_shorts: U32s,
        slot_units: F32s,
        l1: I32s,
        kept: U32s,
        scales: U32s,
        width: U32,
        slot_count: U32,
        penalty: F32,
    ) -> None:
        """A block computes one span of a chunk's deltas. Then a team writes each slot's line, and notes its largest.

        `sum_ft_gradient` has the same deltas in shared memory, but no register to spare for copying them out.
        """
        deltas = cuda.shared.array(CHUNK_DELTAS, u32, alignment=16)
        weights = cuda.shared.array(CHUNK_WEIGHTS, u32, alignment=16)
        room = cuda.shared.array(WARPS, u32)
        thread, block, spans = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32((width + SPAN - 1) // SPAN)
        span, chunk = u32(block % spans), load2(chunks, 4 * u32(block // spans))
        (first, count), column = chunk, u32(span * SPAN)
        if has_byte_l1:
            stage_weights(weights, l1, l1_halves, chunk, column >> 1, width, thread)
        unit = chunk_unit(largest_unit(slot_units, first, u32(first + count), room, thread))
        by_slot = SlotInputs(perspectives, accumulators, l1_halves, slot_shorts, slot_units, slot_count, unit, penalty)
        write_chunk(deltas, chunk, by_slot, weights, column, width, thread)
        cuda.syncthreads()

        lane, index = u32(thread % TEAM), u32(thread // TEAM)
        while index - index % WARP_TEAMS < count:  # whole warps go on, for the shuffles
            four, largest = load4(deltas, min(index, u32(count - 1)) * DELTA_STRIDE + 4 * lane), u32(0)
            for word in four:  # by their bits, since a NaN loses against any float
                largest = max(largest, u32(word & FLOAT16_SIZE), u32(word >> 16 & FLOAT16_SIZE))
            for step in range(3):
                largest = max(largest, shuffle_xor(largest, 1 << step))
            slot = u32(first + index)
            if index < count:
                store(kept, (span * slot_count + slot) * SPAN_PAIRS + 4 * lane, four)
                if lane == 0:
                    size = unit * low_float16(min(largest, u32(FLOAT16_INFINITY)))
                    intrinsics.raise_to(scales, 2 * slot + 1, float_bits(size))
                    if span == 0:
                        scales[u32(2 * slot)] = float_bits(unit)
            index = u32(index + TEAMS)

    return _keep_deltas


def keep_deltas(stream: LaunchStream, batch: PlannedBatch, l1_weights: Buffer, work: Workspace) -> None:
    assert work.listed
    width, lists = batch.topology.padded_width, (batch.chunks, batch.perspectives, batch.l1_halves)
    buffers = *lists, *slot_inputs(work, l1_weights), work.listed.deltas, work.listed.scales.view(u32)
    chosen, blocks = _keep_deltas_kernel(work.l1.form.if_bytes), batch.counts.chunks * ceil_div(width, SPAN)
    stream.launch(chosen, blocks, *buffers, width, 2 * batch.counts.positions, work.l1.penalty_slope)


@kernel(THREADS, resident=4)
def _weigh_entries(
    entries: U32s, row_ends: U32s, due: U32s, scales: F32s, sorted_slots: U32s, factors: F32s, units: F32s, rows: U32
) -> None:
    """A warp takes a row. It chooses the row's unit, and gives each entry the factor that brings its deltas to that.

    The row's largest delta keeps 20 bits, or fewer if a warp has over 2,000 terms to add.
    """
    row, lane = u32(u32(cuda.grid(1)) // WARP), u32(cuda.threadIdx.x) % WARP
    if row >= rows or not due[row]:
        return
    count, end = entries[row], row_ends[row]
    first = u32(end - count)
    largest, entry = TINY, u32(first + lane)
    while entry < end:
        largest, entry = max(largest, scales[u32(2 * sorted_slots[entry] + 1)]), u32(entry + WARP)
    terms = u32(count // WARPS + 8) if count > CROWD else u32(CROWD)
    unit = largest_in_warp(largest) / min(LARGEST_TERM, LARGEST_SUM / f32(terms))
    if lane == 0:
        units[row] = unit
    entry = u32(first + lane)
    while entry < end:
        # With its last bit set, no term lies halfway between two whole numbers, where the sum so far would decide.
        factors[entry] = bits_float(float_bits(scales[u32(2 * sorted_slots[entry])] / unit) | 1)
        entry = u32(entry + WARP)
    if entry < first + in_fours(count):
        sorted_slots[entry], factors[entry] = sorted_slots[first], ZERO


class Lane(NamedTuple):
    """Where one lane finds its four columns of any entry."""

    sorted_slots: Words
    factors: Floats
    deltas: Words
    first_word: int  # in slot 0


@device_function
def _add_four_entries(sums: Four[int], lane: Lane, slots: Four[int], factors: Four[float]) -> Four[int]:
    """A NaN is lost here, but it has made the row's unit infinite."""
    a = b = c = d = ROUNDER
    for k in range(4):
        low, high = load2(lane.deltas, slots[k] * SPAN_PAIRS + lane.first_word)
        a, b = multiply_add(low_float16(low), factors[k], a), multiply_add(high_float16(low), factors[k], b)
        c, d = multiply_add(low_float16(high), factors[k], c), multiply_add(high_float16(high), factors[k], d)
    return _plus(sums[0], a), _plus(sums[1], b), _plus(sums[2], c), _plus(sums[3], d)


@device_function
def _plus(total: int, rounded: float) -> int:
    return i32(total + float_bits(rounded) - ROUNDER_BITS)


@device_function
def _sum_entries(lane: Lane, entry: int, end: int) -> Four[int]:
    sums = i32(0), i32(0), i32(0), i32(0)
    while entry < end:
        sums = _add_four_entries(sums, lane, load4(lane.sorted_slots, entry), load4(lane.factors, entry))
        entry = u32(entry + 4)
    return sums


@device_function
def _eight_slots(lane: Lane, entry: int, last: int) -> tuple[Four[int], Four[int]]:
    """Beyond the row's end, its last four come again."""
    return load4(lane.sorted_slots, min(entry, last)), load4(lane.sorted_slots, min(u32(entry + 4), last))


@device_function
def _sum_crowded_entries(lane: Lane, entry: int, end: int) -> Four[int]:
    """A warp's share, eight at a time. Their slots are fetched a round ahead, so a round waits only for the deltas."""
    sums, last = (i32(0), i32(0), i32(0), i32(0)), u32(in_fours(end) - 4)
    following = _eight_slots(lane, entry, last)
    while entry < end:
        (front, back), later = following, u32(entry + 8 * WARPS)
        following = _eight_slots(lane, later, last)
        back_factors = load4(lane.factors, entry + 4) if entry < last else NOTHING
        sums = _add_four_entries(
            _add_four_entries(sums, lane, front, load4(lane.factors, entry)), lane, back, back_factors
        )
        entry = later
    return sums


class Update(NamedTuple):
    layer: Arrays
    quantized: Words
    steps: Floats
    step: AdamStep  # only the part that all tables share counts
    steps_since_sync: int
    scale: float


@device_function
def _step_columns(update: Update, state: State, at: int, sums: Four[int], unit: float, due: int) -> None:
    layer, quantized, steps, (beta1, beta2, gain1, gain2, _, _, _, _, epsilon, _), steps_since_sync, scale = update
    gradient = f32(sums[0]) * unit, f32(sums[1]) * unit, f32(sums[2]) * unit, f32(sums[3]) * unit
    first = u32((due >> TABLE_SHIFT) * (SCHEDULE_FLOATS // 4))
    now, clip = u32(first + steps_since_sync), steps[u32(4 * (first + MAX_STEPS_SINCE_SYNC))]
    rate, unbias2, decay, looks_ahead = load4(steps, 4 * now)
    step = AdamStep(beta1, beta2, gain1, gain2, rate, unbias2, decay, looks_ahead, epsilon, clip)
    state = catch_up(state, steps, u32(now + 1 - due % (1 << TABLE_SHIFT)), now, step, layer[3], at)
    state = step4(state, gradient, step, layer[3], at)
    store_state(layer, at, state)
    a, b, c, d = state[0]
    quantized[u32(at >> 2)] = pack_bytes(quantize(a, scale), quantize(b, scale), quantize(c, scale), quantize(d, scale))


@kernel(THREADS, resident=4)
def _update_threats(
    entries: U32s,
    row_ends: U32s,
    sorted_slots: U32s,
    factors: F32s,
    units: F32s,
    crowded: U32s,
    taken: U32s,
    deltas: U32s,
    weights: F32s,
    firsts: F32s,
    seconds: F32s,
    slow: F32s,
    quantized: U32s,
    due: U32s,
    steps: F32s,
    step: Step,
    steps_since_sync: U32,
    scale: F32,
    width: U32,
    rows: U32,
    slots: U32,
    band_blocks: U32,
) -> None:
    """Gathers the gradient of each due row and steps the row at once, so the gradient never reaches memory.

    The blocks go through the columns a band at a time, whose deltas then stay in L2. A warp owns one row, which mostly
    has a handful of entries, and a lane four of its columns, so no lane needs another's sum. A band's first blocks take
    its crowded rows instead, and share each among their warps.
    """
    warp_sums = cuda.shared.array(WARP_SUMS, i32, alignment=16)
    thread, block = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
    band, number, warp = u32(block // band_blocks), u32(block % band_blocks), u32(thread // WARP)
    column = u32(band * BAND + thread % WARP * 4)
    has_columns = column < width  # other lanes stay for the barriers, at some valid address
    column, layer = column if has_columns else u32(band * BAND), (weights, firsts, seconds, slow)
    update = Update(layer, quantized, steps, step, steps_since_sync, scale)
    # A line has its words in the order that is drawn above SPAN in deltas.py.
    in_line = u32(column % (SPAN // 2) + column % SPAN // (SPAN // 2) * 2)
    lane = Lane(sorted_slots, factors, deltas, u32(u32(column // SPAN) * slots * SPAN_PAIRS + in_line))

    if number >= CROWDED_BLOCKS:
        row = u32((number - CROWDED_BLOCKS) * WARPS + warp)
        if row < rows and has_columns:
            steps_due, count, end, at = due[row], entries[row], row_ends[row], u32(row * width + column)
            if steps_due and count <= CROWD:
                state = load_state(layer, at)  # asked for now, so that the gathering hides the wait
                _step_columns(update, state, at, _sum_entries(lane, u32(end - count), end), units[row], steps_due)
        return

    while number < taken[CROWDED_ROWS]:
        row = crowded[number]
        end, at = row_ends[row], u32(row * width + column)
        store(warp_sums, 4 * thread, _sum_crowded_entries(lane, u32(end - entries[row] + 8 * warp), end))
        cuda.syncthreads()
        totals = i64(0), i64(0), i64(0), i64(0)
        if warp == 0:
            for other in range(WARPS):
                a, b, c, d = load4(warp_sums, other * BAND + 4 * thread)
                totals = totals[0] + a, totals[1] + b, totals[2] + c, totals[3] + d
        cuda.syncthreads()
        if warp == 0 and has_columns:
            _step_columns(update, load_state(layer, at), at, totals, units[row], due[row])
        number = u32(number + CROWDED_BLOCKS)


def update_threats(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    own, topology, rows = work.listed, batch.topology, batch.topology.listed_starts[-1]
    assert own
    by_row, weighed = (batch.listed_entries, own.row_ends), (own.sorted_slots, own.factors, own.row_units)
    stream.launch(_weigh_entries, ceil_div(rows, WARPS), *by_row, own.schedule.due, own.scales, *weighed, rows)
    values = own.crowded, own.taken, own.deltas, *parameters.stepped, parameters.quantized.view(u32)
    timing = own.schedule.due, own.schedule.steps, step.constants.weights, step.steps_since_sync
    band_blocks = CROWDED_BLOCKS + ceil_div(rows, WARPS)
    blocks = ceil_div(topology.padded_width, BAND) * band_blocks
    sizes = topology.ft.weights.scale, topology.padded_width, rows, 2 * batch.counts.positions, band_blocks
    stream.launch(_update_threats, blocks, *by_row, *weighed, *values, *timing, *sizes)
