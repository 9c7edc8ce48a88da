"""The accumulator deltas in global memory, for TI's rows to gather.

`sum_ft_gradient` has the same deltas in shared memory, but no register to spare for copying them out.
"""

from numba import cuda

from kernels.backward import (
    CHUNK_DELTAS,
    CHUNK_WEIGHTS,
    DELTA_STRIDE,
    SPAN,
    SPAN_PAIRS,
    SlotInputs,
    copy_deltas,
    fetch_pairs,
    float16_unit_rule,
    largest_unit,
    stage_weights,
    write_deltas,
)
from kernels.buffers import Buffer, PlannedBatch, Workspace
from kernels.cuda_types import U32, F32s, I32s, U8s, U32s, i32, u32
from kernels.definition import TEAM, Kernel, kernel, kernel_factory
from kernels.formulas import ZERO
from kernels.intrinsics import high_float16, load2, load4, low_float16, shuffle_xor, store
from kernels.launchers import LaunchStream
from kernels.plans import GRADIENT_THREADS, TEAMS, WARP_TEAMS, WARPS
from kernels.spec import ceil_div


@kernel_factory
def _keep_deltas_kernel(has_byte_l1: bool) -> Kernel:
    chunk_unit = float16_unit_rule(has_byte_l1)

    @kernel(GRADIENT_THREADS, resident=2)
    def _keep_deltas(
        chunks: U32s,
        perspectives: U32s,
        matrices: U8s,
        accumulators: U32s,
        slot_shorts: U32s,
        slot_units: F32s,
        l1: I32s,
        kept: U32s,
        scales: F32s,
        width: U32,
        slot_count: U32,
    ) -> None:
        """A block computes one span of a chunk's deltas. Then a team writes each slot's line, and finds its largest."""
        deltas = cuda.shared.array(CHUNK_DELTAS, u32, alignment=16)
        weights = cuda.shared.array(CHUNK_WEIGHTS, u32, alignment=16)
        room = cuda.shared.array(WARPS, u32)
        thread, block, spans = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32((width + SPAN - 1) // SPAN)
        span, chunk = u32(block % spans), load2(chunks, 4 * u32(block // spans))
        (first, count), column = chunk, u32(span * SPAN)
        if has_byte_l1:
            stage_weights(weights, l1, matrices, chunk, column >> 1, width, thread)
        unit = chunk_unit(largest_unit(slot_units, first, u32(first + count), room, thread))
        by_slot = SlotInputs(matrices, slot_shorts, slot_units, slot_count, unit)
        if has_byte_l1:
            part, index = u32(thread % 2), u32(thread // 2)
            while index < count:
                perspective = perspectives[u32(first + index)]
                pairs = fetch_pairs(accumulators, perspective, column + 16 * part, width, column + SPAN <= width)
                write_deltas(deltas, first, index, part, pairs, by_slot, weights)
                index = u32(index + GRADIENT_THREADS // 2)
        else:
            copy_deltas(deltas, chunk, perspectives, accumulators, by_slot, column, width, thread)
        cuda.syncthreads()

        lane, index = u32(thread % TEAM), u32(thread // TEAM)
        while index - index % WARP_TEAMS < count:  # whole warps go on, for the shuffles
            four, largest = load4(deltas, min(index, u32(count - 1)) * DELTA_STRIDE + 4 * lane), ZERO
            for word in four:
                largest = max(largest, abs(low_float16(word)), abs(high_float16(word)))
            for step in range(3):
                largest = max(largest, shuffle_xor(largest, 1 << step))
            place = u32(span * slot_count + first + index)
            if index < count:
                store(kept, place * SPAN_PAIRS + 4 * lane, four)
                if lane == 0:
                    store(scales, 2 * place, (unit, unit * largest))
            index = u32(index + TEAMS)

    return _keep_deltas


def keep_deltas(stream: LaunchStream, batch: PlannedBatch, l1_seen: Buffer, work: Workspace) -> None:
    assert work.threats
    width, lists = batch.topology.width, (batch.chunks, batch.perspectives, batch.matrices)
    source = work.accumulators if work.accumulator_deltas is None else work.accumulator_deltas
    inputs = source.view(u32), work.slot_deltas.view(u32), work.slot_units, l1_seen.view(i32)
    chosen, blocks = _keep_deltas_kernel(batch.topology.has_byte_l1), batch.counts.chunks * ceil_div(width, SPAN)
    stream.launch(
        chosen, blocks, *lists, *inputs, work.threats.deltas, work.threats.scales, width, 2 * batch.counts.positions
    )
