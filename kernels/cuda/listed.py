"""The listed tables in CUDA, such as that of threats: the lists, their sorting by row, the gradient and the update.

FT's plans would not pay here, since a chunk uses such a row only about twice. So the batch's accumulator deltas
are kept in global memory, all its entries are sorted by row, and each row's owner gathers.

Integer atomics sort the entries, so their order within a row differs from run to run. The sum does not: each term is
rounded to a whole number of the row's own unit, and integers add up alike in any order.
"""

import itertools
from typing import NamedTuple

from numba import cuda

from kernels.buffers import (
    MAX_STEPS_SINCE_SYNC,
    SCHEDULE_FLOATS,
    Batch,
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
from kernels.cuda.intrinsics import float_bits, high_float16, load2, load4, low_float16, shuffle_xor, store
from kernels.cuda.kernel import (
    TEAM,
    WARP,
    Kernel,
    device_function,
    fold_across_lanes,
    kernel,
    kernel_factory,
    largest_in_warp,
    pack_bytes,
    quantize,
)
from kernels.cuda.plans import GRADIENT_THREADS, TEAMS, WARP_TEAMS, claim_steps
from kernels.cuda.types import F32, U32, F32s, Floats, Four, I32s, I64s, Step, U8s, U16s, U32s, Words, i32, u32
from kernels.formulas import ZERO, AdamStep, f32
from kernels.inputs.listing import i64, lister
from kernels.launchers import LaunchStream
from kernels.optimizer import Arrays, State, catch_up, load_state, step4, store_state
from kernels.spec import MAX_PIECES, InputSet, Toolkit, ceil_div
from kernels.units import TINY, L1Form

SLOT_THREADS = 128
THREADS = 256
WARPS = THREADS // WARP
CROWD = 256  # entries; a row with more is crowded
CROWDED_BLOCKS = 256  # of each span
TABLE_SHIFT = 8  # a row's word in `RowSchedule.due` has its table's number above its steps
WARP_SUMS = WARPS * SPAN

# Adding this to a float of magnitude below 2**22 leaves the nearest integer in the low bits.
ROUNDER, ROUNDER_BITS = f32(1.5 * 2**23), 0x4B400000
LARGEST_TERM, LARGEST_SUM = f32(4e6), f32(2e9)  # just under 2**22, and under 2**31
FLOAT16_SIZE, FLOAT16_INFINITY = 0x7FFF, 0x7C00  # a NaN's bits are larger still
PLACES, CROWDED_ROWS = range(2)  # the counters in `taken`


@kernel_factory
def _list_kernel(sets: tuple[InputSet, ...]) -> Kernel:
    popcount = device_function(lambda word: cuda.popc(word))
    write_list = lister(sets, Toolkit(device_function, popcount, intrinsics.fetch_and_add))

    @kernel(SLOT_THREADS, resident=4)
    def _list_threats(
        features: U16s, tables: I64s, rows: U32s, starts: U32s, lengths: U32s, slots: U32, pad: U32, room: U32
    ) -> None:
        """A thread takes a slot. Neighbouring slots have about as many pieces, so a warp's lanes end together."""
        slot = i64(cuda.grid(1))
        if slot < slots:
            starts[slot] = start = slot * i64(room)
            lengths[slot] = write_list(features, slot * MAX_PIECES, pad, tables, rows, start)

    return _list_threats


def list_threats(stream: LaunchStream, batch: Batch, index_tables: Buffer) -> None:
    assert batch.lists
    topology, slots, buffers = batch.topology, 2 * batch.counts.positions, (batch.features, index_tables, *batch.lists)
    sizes = slots, topology.ft.padding, topology.list_room
    stream.launch(_list_kernel(topology.input_sets), ceil_div(slots, SLOT_THREADS), *buffers, *sizes)


@kernel(THREADS, resident=4)
def _tally_threats(
    rows: U32s, starts: U32s, lengths: U32s, counters: U32s, sorted_slots: U32s, slots: U32, sorts: U32
) -> None:
    """A team takes a slot, and raises the counter of each of its rows. If those began at the rows' starts, it sorts."""
    slot = u32(u32(cuda.grid(1)) // TEAM)
    if slot >= slots:
        return
    entry, end = u32(starts[slot] + u32(cuda.threadIdx.x) % TEAM), u32(starts[slot] + lengths[slot])
    while entry < end:
        place = intrinsics.fetch_and_add(counters, rows[entry], 1)
        if sorts:
            sorted_slots[place] = slot
        entry = u32(entry + TEAM)


def _tally(stream: LaunchStream, batch: Batch, counters: Buffer, sorted_slots: Buffer | None) -> None:
    assert batch.lists
    slots, sorts = 2 * batch.counts.positions, sorted_slots is not None
    targets = counters, counters if sorted_slots is None else sorted_slots  # counting leaves the second alone
    stream.launch(_tally_threats, ceil_div(slots * TEAM, THREADS), *batch.lists, *targets, slots, sorts)


def count_threats(stream: LaunchStream, batch: PlannedBatch) -> None:
    stream.zero(batch.listed_entries)
    _tally(stream, batch, batch.listed_entries, None)


@kernel(THREADS, resident=4)
def _schedule_threat_rows(
    entries: U32s,
    next_entries: U32s,
    row_cursors: U32s,
    steps_applied: U32s,
    due: U32s,
    steps: F32s,
    crowded: U32s,
    taken: U32s,
    step: Step,
    steps_since_sync: U32,
    is_last: U32,
    is_frozen: U32,
    table: U32,
    first_row: U32,
    rows: U32,
) -> None:
    """A thread takes a row of one table, and claims a place for its entries. Any will do, so it needs no scan.

    The row's cursor is left at the start of that place, and the sorting moves it to the end.
    """
    row = u32(cuda.grid(1))
    if row == 0:
        steps[4 * MAX_STEPS_SINCE_SYNC] = step.clip
    if row < rows:
        count = entries[row]
        steps_due = claim_steps(steps_applied, steps, step, steps_since_sync, row, count | is_last | next_entries[row])
        due[row] = steps_due | table << TABLE_SHIFT if steps_due and not is_frozen else 0
        row_cursors[row] = intrinsics.fetch_and_add(taken, PLACES, count) if count else u32(0)
        if count > CROWD and not is_frozen:
            crowded[intrinsics.fetch_and_add(taken, CROWDED_ROWS, 1)] = first_row + row


def schedule_threat_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    own = work.listed
    assert own
    stream.zero(own.taken)
    for table, (first, end) in enumerate(itertools.pairwise(batch.topology.listed_starts)):
        by_row = (each[first:end] for each in (batch.listed_entries, (following or batch).listed_entries, own.row_ends))
        buffers = *by_row, *own.schedule.of_table(table, slice(first, end)), own.crowded, own.taken
        timing = step.tables[table].weights, step.steps_since_sync, following is None, table in step.frozen
        stream.launch(
            _schedule_threat_rows, ceil_div(end - first, THREADS), *buffers, *timing, table, first, end - first
        )
    _tally(stream, batch, own.row_ends, own.sorted_slots)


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
        scales: F32s,
        width: U32,
        slot_count: U32,
        penalty: F32,
    ) -> None:
        """A block computes one span of a chunk's deltas. Then a team writes each slot's line, and finds its largest.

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
            place = u32(span * slot_count + first + index)
            if index < count:
                store(kept, place * SPAN_PAIRS + 4 * lane, four)
                if lane == 0:
                    store(scales, 2 * place, (unit, unit * low_float16(min(largest, u32(FLOAT16_INFINITY)))))
            index = u32(index + TEAMS)

    return _keep_deltas


def keep_deltas(stream: LaunchStream, batch: PlannedBatch, l1_weights: Buffer, work: Workspace) -> None:
    assert work.listed
    width, lists = batch.topology.padded_width, (batch.chunks, batch.perspectives, batch.l1_halves)
    buffers = *lists, *slot_inputs(work, l1_weights), work.listed.deltas, work.listed.scales
    chosen, blocks = _keep_deltas_kernel(work.l1.form.if_bytes), batch.counts.chunks * ceil_div(width, SPAN)
    stream.launch(chosen, blocks, *buffers, width, 2 * batch.counts.positions, work.l1.penalty_slope)


class Row(NamedTuple):
    """One span of one row's gradient: the sum of these slots' deltas."""

    sorted_slots: Words
    end: int
    entries: int
    deltas: Words
    scales: Floats  # for each line of deltas: what a float16's 1 is worth, and the largest delta
    first_place: int  # of the span, in those two


class Update(NamedTuple):
    layer: Arrays
    quantized: Words
    steps: Floats
    step: AdamStep  # only the part that all tables share counts
    steps_since_sync: int
    scale: float


@device_function
def _largest_delta(row: Row, thread: int, threads: int) -> float:
    """Among the entries that this warp has, if `threads` share them."""
    largest, entry = TINY, u32(row.end - row.entries + thread)
    while entry < row.end:
        largest = max(largest, row.scales[u32(2 * (row.first_place + row.sorted_slots[entry]) + 1)])
        entry = u32(entry + threads)
    return largest_in_warp(largest)


@device_function
def _row_unit(largest: float, terms: int) -> float:
    """What 1 is worth in a row's sums. Its largest delta keeps 22 bits, or fewer if a warp adds over 500 terms."""
    return largest / min(LARGEST_TERM, LARGEST_SUM / f32(terms))


@device_function
def _whole(value: float, factor: float) -> int:
    """The product, rounded. A NaN is lost here, but it has made the row's unit infinite."""
    return i32(float_bits(intrinsics.multiply_add(value, factor, ROUNDER)) - ROUNDER_BITS)


@device_function
def _sum_entries(row: Row, unit: float, thread: int, threads: int) -> Four[int]:
    """The sums of this warp's entries. Each team reads a slot's line at a time.

    By the order that is drawn above SPAN in deltas.py, lane k < 16 ends with the four columns from 4k on.
    """
    sums, lane, per_unit = cuda.local.array(8, i32), u32(thread % WARP), f32(1) / unit
    for k in range(8):
        sums[k] = 0
    entry, teams = u32(row.end - row.entries + thread // TEAM), u32(threads // TEAM)
    while entry < row.end:
        for later in range(2):  # two lines are under way at once. One beyond the end counts as zeros
            own = u32(entry + later * teams)
            place = u32(row.first_place + row.sorted_slots[min(own, u32(row.end - 1))])
            factor = row.scales[u32(2 * place)] * (per_unit if own < row.end else ZERO)
            four = load4(row.deltas, place * SPAN_PAIRS + lane % TEAM * 4)
            for k in range(4):
                sums[2 * k] += _whole(low_float16(four[k]), factor)
                sums[2 * k + 1] += _whole(high_float16(four[k]), factor)
        entry = u32(entry + 2 * teams)
    fold_across_lanes(sums, 4, lane, TEAM)
    for k in range(4):
        sums[k] += shuffle_xor(sums[k], 2 * TEAM)
    return sums[0], sums[1], sums[2], sums[3]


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
    crowded: U32s,
    taken: U32s,
    deltas: U32s,
    scales: F32s,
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
    span_blocks: U32,
) -> None:
    """Gathers the gradient of each due row and steps the row at once, so the gradient never reaches memory.

    The blocks go through the columns a span at a time, whose deltas then stay in L2. A span's first blocks share its
    crowded rows. In the others each warp owns one row, which mostly has a handful of entries.
    """
    largests = cuda.shared.array(WARPS, f32)
    warp_sums = cuda.shared.array(WARP_SUMS, i32, alignment=16)
    thread, block = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
    span, number = u32(block // span_blocks), u32(block % span_blocks)
    warp, lane, first_place = u32(thread // WARP), u32(thread % WARP), u32(span * slots)
    column = u32(span * SPAN + 4 * lane)
    # A width may end in half a span. Lanes without columns stay for the shuffles, at some valid address.
    has_columns = (lane < 2 * TEAM) & (column < width)
    column, layer = column if has_columns else u32(span * SPAN), (weights, firsts, seconds, slow)
    update = Update(layer, quantized, steps, step, steps_since_sync, scale)

    if number >= CROWDED_BLOCKS:
        own = u32((number - CROWDED_BLOCKS) * WARPS + warp)
        if own >= rows:
            return
        row, steps_due = Row(sorted_slots, row_ends[own], entries[own], deltas, scales, first_place), due[own]
        if steps_due and row.entries <= CROWD:
            state = load_state(layer, own * width + column)  # asked for now, so that the gathering hides the wait
            unit = _row_unit(_largest_delta(row, lane, WARP), CROWD)
            sums = _sum_entries(row, unit, lane, WARP)
            if has_columns:
                _step_columns(update, state, u32(own * width + column), sums, unit, steps_due)
        return

    while number < taken[CROWDED_ROWS]:
        own = crowded[number]
        row = Row(sorted_slots, row_ends[own], entries[own], deltas, scales, first_place)
        largest = _largest_delta(row, thread, THREADS)
        if lane == 0:
            largests[warp] = largest
        cuda.syncthreads()
        for other in range(WARPS):
            largest = max(largest, largests[other])
        unit = _row_unit(largest, u32(row.entries // WARPS + WARP // TEAM))
        sums = _sum_entries(row, unit, thread, THREADS)
        if lane < 2 * TEAM:
            store(warp_sums, warp * SPAN + 4 * lane, sums)
        cuda.syncthreads()
        if warp == 0 and has_columns:
            totals = i64(0), i64(0), i64(0), i64(0)
            for other in range(WARPS):
                a, b, c, d = load4(warp_sums, other * SPAN + 4 * lane)
                totals = totals[0] + a, totals[1] + b, totals[2] + c, totals[3] + d
            at = u32(own * width + column)
            _step_columns(update, load_state(layer, at), at, totals, unit, due[own])
        number = u32(number + CROWDED_BLOCKS)


def update_threats(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    own = work.listed
    assert own
    topology, lists = batch.topology, (batch.listed_entries, own.row_ends, own.sorted_slots, own.crowded, own.taken)
    values = own.deltas, own.scales, *parameters.stepped, parameters.quantized.view(u32)
    timing = own.schedule.due, own.schedule.steps, step.constants.weights, step.steps_since_sync
    rows = topology.listed_starts[-1]
    span_blocks = CROWDED_BLOCKS + ceil_div(rows, WARPS)
    blocks = ceil_div(topology.padded_width, SPAN) * span_blocks
    sizes = topology.ft.weights.scale, topology.padded_width, rows, 2 * batch.counts.positions, span_blocks
    stream.launch(_update_threats, blocks, *lists, *values, *timing, *sizes)
