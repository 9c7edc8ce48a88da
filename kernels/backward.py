"""The backward pass in CUDA. There are no float atomics: every sum has one owner and a fixed order."""

from typing import NamedTuple

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from kernels.buffers import CHUNK, GROUP, PLAN_WORDS, Batch, Buffer, PlannedBatch, ScratchSizes, Workspace, max_slabs
from kernels.cuda import flat, intrinsics
from kernels.cuda.deltas import (
    CHUNK_DELTAS,
    CHUNK_WEIGHTS,
    DELTA_STRIDE,
    SPAN,
    SPAN_PAIRS,
    FrontAndBack,
    SlotInputs,
    delta_source,
    fetch_pairs,
    largest_unit,
    slot_inputs,
    slot_rounder,
)
from kernels.cuda.intrinsics import high_float16, load2, load4, low_float16, shuffle_xor, store
from kernels.cuda.kernel import NOTHING, TEAM, WARP, Kernel, add4, device_function, kernel, kernel_factory
from kernels.cuda.plans import (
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
from kernels.cuda.types import F32, U32, F32s, Floats, I32s, U8s, U32s, Words, u32
from kernels.formulas import ZERO, f32
from kernels.forward import byte_inputs
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS, Topology, ceil_div
from kernels.units import L1Form, in_training

L1_SPAN = 4 * GROUP  # inputs a block
PLANE_OUTPUTS = 16
THREAD_SUMS = 4 * PLANE_OUTPUTS


@kernel_factory
def _l1_gradient_kernel(form: L1Form) -> Kernel:
    input_of, outputs, is_paired = byte_inputs(form), form.outputs, form.is_paired
    planes, group_deltas = outputs // PLANE_OUTPUTS, GROUP * outputs
    round_for_slots = slot_rounder(outputs)

    @device_function
    def fetch(accumulators: Words, first: int) -> tuple[int, int]:
        """The one or two words that make four inputs."""
        return load2(accumulators, first >> 1) if is_paired else (accumulators[u32(first >> 2)], u32(0))

    @device_function
    def store_in_sectors(parts: Floats, at: int, sums: Floats, unit: float, is_odd: int, is_wanted: bool) -> None:
        """Two neighbouring lanes write the even one's sums and then the odd one's, a whole 32-byte sector at a time."""
        even, odd = cuda.local.array(4, f32), cuda.local.array(4, f32)
        at = u32(at - (4 * outputs - 4 if is_odd else 0))
        for k in range(0, THREAD_SUMS, 8):
            for i in range(4):
                low, high = sums[k + i] * unit, sums[k + 4 + i] * unit
                received = shuffle_xor(low if is_odd else high, 1)
                even[i], odd[i] = (received, high) if is_odd else (low, received)
            if is_wanted:
                place = at + k // PLANE_OUTPUTS * outputs + k % PLANE_OUTPUTS
                store(parts, place, (even[0], even[1], even[2], even[3]))
                store(parts, place + 4 * outputs, (odd[0], odd[1], odd[2], odd[3]))

    @kernel(GROUP, resident=4)
    def _sum_l1_gradient(
        groups: U32s,
        slots: U32s,
        accumulators: U32s,
        l1_deltas: F32s,
        parts: F32s,
        slot_shorts: U32s,
        slot_units: F32s,
        input_unit: F32,
        slope_unit: F32,
        penalty: F32,
        rows: U32,
        slot_count: U32,
    ) -> None:
        """Sums a group's part of L1's gradient: each input times each delta, over the group's positions.

        A block takes 512 inputs and 16 outputs of a group, and stages the group's deltas in shared memory. A thread
        owns four inputs, and keeps their 64 sums in registers while it walks through the positions. So 8 bytes from
        global memory feed 64 multiply-adds, and no thread needs another's sum. `update_dense` adds up the parts in
        order.
        """
        deltas, sums = cuda.shared.array(group_deltas, f32, alignment=16), cuda.local.array(THREAD_SUMS, f32)
        thread, block = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x // planes)
        spans = u32((rows + L1_SPAN - 1) // L1_SPAN)
        group, row = u32(block // spans), u32(u32(block % spans) * L1_SPAN + 4 * thread)
        first_output = u32(cuda.blockIdx.x % planes * PLANE_OUTPUTS)
        _, first, count, _ = load4(groups, 4 * group)
        for k in range(4 * thread, count * outputs, 4 * GROUP):
            store(deltas, k, load4(l1_deltas, first * outputs + k))
        cuda.syncthreads()

        if row < L1_SPAN and first_output == 0:  # a group's first block has two more jobs
            if thread < count and slot_count:  # frozen tables need no deltas
                own = load2(slots, 2 * (first + thread))
                round_for_slots(
                    deltas, thread * outputs, own, slot_count, slot_shorts, slot_units, (slope_unit, penalty)
                )
            if thread < outputs:
                bias_gradient = ZERO
                for position in range(count):
                    bias_gradient += deltas[position * outputs + thread]
                parts[(group * (rows + 1) + rows) * outputs + thread] = bias_gradient
        if row >= rows + thread % WARP * 4:  # only whole warps may leave before the shuffles
            return
        for k in range(THREAD_SUMS):
            sums[k] = ZERO
        own_row, position = min(row, u32(rows - 4)), u32(0)
        following = fetch(accumulators, u32(first * rows + own_row))
        while position < count:
            low, high = following
            # Fetched one position ahead, so that the multiply-adds hide the wait.
            following = fetch(accumulators, u32((first + min(u32(position + 1), u32(count - 1))) * rows + own_row))
            back = (input_of(high, 0), input_of(high, 1)) if is_paired else (input_of(low, 2), input_of(low, 3))
            x = f32(input_of(low, 0)), f32(input_of(low, 1)), f32(back[0]), f32(back[1])
            for output in range(0, PLANE_OUTPUTS, 4):
                four = load4(deltas, position * outputs + first_output + output)
                for i in range(4):
                    for k in range(4):
                        sums[i * PLANE_OUTPUTS + output + k] += x[i] * four[k]
            position = u32(position + 1)
        at = (group * (rows + 1) + row) * outputs + first_output
        store_in_sectors(parts, at, sums, input_unit, thread & 1, row < rows)

    return _sum_l1_gradient


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_weights: Buffer, work: Workspace) -> None:
    l1, rows = work.l1, 2 * batch.topology.padded_neurons
    inputs = batch.groups, batch.slots, work.accumulators.view(u32), work.l1_deltas
    outputs = work.l1_parts, work.slot_deltas.view(u32), work.slot_units
    blocks = batch.counts.groups * ceil_div(rows, L1_SPAN) * l1.form.outputs // PLANE_OUTPUTS
    constants = l1.input_unit, l1.slope_unit, l1.penalty, rows, 2 * batch.counts.positions * work.feeds_tables
    stream.launch(_l1_gradient_kernel(l1.form), blocks, *inputs, *outputs, *constants)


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


@device_function
def _add_list(sums: Floats, plan: Words, descriptor: int, source: ChunkDeltas) -> None:
    """Adds a list's deltas to a lane's eight sums: each quad in float16, and the quads in float32."""
    deltas, slot_bytes, lane = source
    at = u32(4 * (descriptor & 0xFFF))
    end = u32(at + 4 * (descriptor >> 12 & 0x3F))
    while at != end:
        quad = intrinsics.load1_at_byte(plan, at)
        # The shift chooses which of the quad's four slot numbers is multiplied into an address.
        a = intrinsics.load4_shared_row(deltas, quad, slot_bytes, 16 * lane)
        b = intrinsics.load4_shared_row(deltas, quad, slot_bytes << 8, 16 * lane)
        c = intrinsics.load4_shared_row(deltas, quad, slot_bytes << 16, 16 * lane)
        d = intrinsics.load4_shared_row(deltas, quad, slot_bytes << 24, 16 * lane)
        for k in range(4):
            both = intrinsics.add_float16s(intrinsics.add_float16s(a[k], b[k]), intrinsics.add_float16s(c[k], d[k]))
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


@kernel_factory
def _ft_gradient_kernel(form: L1Form | None) -> Kernel:
    """None stands for any L1 in floats. Then `accumulators` holds their deltas, and L1's own are not read."""
    (stage_weights, write_deltas, write_chunk, segment_unit), has_byte_l1 = delta_source(form), form is not None
    fetches_ahead = form is not None and form.planes == 1  # a wider L1 leaves no registers for that
    resident = 1 if form and form.planes > 2 else 2  # and the widest needs more than half of an SM's

    @kernel(GRADIENT_THREADS, resident)
    def _sum_ft_gradient(
        segments: U32s,
        chunks: U32s,
        perspectives: U32s,
        l1_halves: U8s,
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
        penalty: F32,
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
            stage_weights(weights, l1, l1_halves, current, column >> 1, width, thread)
        float16_unit = segment_unit(largest_unit(slot_units, current[0], u32(last[0] + last[1]), plan, thread))
        lane_at = u32(slab_number * BUCKET_ROWS * width + column + thread % TEAM * 4)
        slab = LaneColumns(slabs, lane_at, width, float16_unit, has_back)
        by_slot = SlotInputs(
            perspectives, accumulators, l1_halves, slot_shorts, slot_units, slot_count, float16_unit, penalty
        )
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
            if fetches_ahead:  # asked for before the barrier, which hides the wait
                early_perspective = perspectives[u32(first + min(early, u32(count - 1)))]
                late_perspective = perspectives[u32(first + min(late, u32(count - 1)))]
                early_pairs = fetch_pairs(accumulators, early_perspective, column + 16 * part, width, has_back)
                late_pairs = fetch_pairs(accumulators, late_perspective, column + 16 * part, width, has_back)
            cuda.syncthreads()

            word = u32(4 * thread)
            while word < words:
                store(plan, word, load4(plans, chunk * PLAN_WORDS + word))
                word = u32(word + 4 * GRADIENT_THREADS)
            if fetches_ahead:
                if early < count:
                    write_deltas(deltas, first, early, part, early_pairs, by_slot, weights)
                if late < count:
                    write_deltas(deltas, first, late, part, late_pairs, by_slot, weights)
            else:
                write_chunk(deltas, current, by_slot, weights, column, width, thread)
            cuda.syncthreads()

            chunk = u32(chunk + 1)
            if chunk < end:
                current = load2(chunks, 4 * chunk)
                if has_byte_l1:
                    stage_weights(weights, l1, l1_halves, current, column >> 1, width, thread)
            for number in range(ROUNDS):
                _add_list(hot[number], plan, plan[HOT_LISTS + number * TEAMS + thread // TEAM], source)
            _add_cold_rows(slab, plan, source, thread)
        _store_hot_rows(slab, hot, rankings, slab_number * BUCKET_ROWS, thread)

    return _sum_ft_gradient


def sum_ft_gradient(stream: LaunchStream, batch: PlannedBatch, l1_weights: Buffer, work: Workspace) -> None:
    width, counts = batch.topology.padded_width, batch.counts
    lists = batch.segments, batch.chunks, batch.perspectives, batch.l1_halves, batch.rankings, batch.plans
    chosen, blocks = _ft_gradient_kernel(work.l1.form.if_bytes), counts.segments * ceil_div(width, SPAN)
    sizes = width, 2 * counts.positions, 4 * DELTA_STRIDE
    stream.launch(chosen, blocks, *lists, *slot_inputs(work, l1_weights), work.slabs, *sizes, work.l1.penalty_slope)


def scratch_sizes(topology: Topology, positions: int) -> ScratchSizes:
    if topology.is_flat:
        return ScratchSizes(flat.segments(topology, positions) * topology.layers[0].padded_size)
    width = topology.padded_width
    deltas = 0 if in_training(topology).form.is_bytes else positions * width
    kept = ceil_div(width, SPAN) * 2 * positions * SPAN_PAIRS if topology.has_lists else 0
    return ScratchSizes(max_slabs(topology) * BUCKET_ROWS * width, deltas, kept, 4 * positions)
