"""What the CPU works out from the batches alone, beside the forward pass: the chunks' plans and the rows that are due.

Word 0 of a plan is the number of rows that the chunk uses. A word a row follows, `row | length << 10`, longest list
first, which makes the branch that ends a list predictable. Then come the lists in the same order: a byte for each slot,
ascending, filled up to an even length with CHUNK.
"""

import numpy as np

from kernels.buffers import CHUNK, PLAN_WORDS, FtStep, PlannedBatch, Workspace
from kernels.cpu import simd
from kernels.cpu.blocks import fill_with_zeros, read_entry
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, advance, convert, load, peek, scratch, store, zeros
from kernels.cpu.tasks import claimed, kernel
from kernels.formulas import CHANGING
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS, MAX_PIECES

CHUNK_ENTRIES = CHUNK * MAX_PIECES
LENGTH_CLASSES = CHUNK // 2 + 1


@inline
def _place_lists(plan: Memory, plan_bytes: Memory, lengths: Memory, next_byte: Memory) -> None:
    """A counting sort of the rows by the length of their lists. Sets `next_byte` to the start of each list."""
    class_rank, class_byte = scratch(np.int64, LENGTH_CLASSES), scratch(np.int64, LENGTH_CLASSES)
    for twos in range(LENGTH_CLASSES):
        class_rank[twos] = 0
    for row in range(BUCKET_ROWS):
        class_rank[(lengths[row] + 1) // 2] += 1
    plan[0] = rows = BUCKET_ROWS - class_rank[0]
    rank, byte = 1, 4 * (1 + rows)
    for twos in range(LENGTH_CLASSES - 1, 0, -1):
        members = class_rank[twos]
        class_rank[twos], class_byte[twos] = rank, byte
        rank, byte = rank + members, byte + 2 * twos * members

    for row in range(BUCKET_ROWS):
        twos = (lengths[row] + 1) // 2
        if twos:
            plan[class_rank[twos]], next_byte[row] = row | 2 * twos << 10, class_byte[twos]
            class_rank[twos] += 1
            class_byte[twos] += 2 * twos
            plan_bytes[class_byte[twos] - 1] = CHUNK


@inline
def _unpadded(features: Memory, count: int, first_row: int, pad: int, entries: Memory) -> int:
    """Lists a chunk's entries as `row | slot << 16`, with no branch to mispredict. Returns their number."""
    length = 0
    for slot in range(count):
        own = convert(load(features, slot * MAX_PIECES, MAX_PIECES), np.int32)
        store(entries, length, own - first_row + (slot << 16))
        length += simd.total(simd.where(own < pad, zeros(np.int32, MAX_PIECES) + 1, 0))
    return length


@kernel
def _plan_segments(
    tasks: Memory,
    segments: Memory,
    chunks: Memory,
    features: Memory,
    plans: Memory,
    plan_bytes: Memory,
    row_entries: Memory,
    pad: int,
) -> None:
    """A task is one segment."""
    lengths, next_byte = scratch(np.int64, BUCKET_ROWS), scratch(np.int64, BUCKET_ROWS)
    rows_and_slots = scratch(np.int32, CHUNK_ENTRIES)
    for segment in claimed(tasks):
        slab, first_chunk, chunk_count = read_entry(segments, segment)
        first_row, totals = peek(segments, 4 * segment + 3) * BUCKET_ROWS, advance(row_entries, slab * BUCKET_ROWS)
        fill_with_zeros(totals, 0, BUCKET_ROWS)
        for chunk in range(first_chunk, first_chunk + chunk_count):
            first, count, _ = read_entry(chunks, chunk)
            entries, lists = advance(features, first * MAX_PIECES), advance(plan_bytes, 4 * chunk * PLAN_WORDS)
            fill_with_zeros(lengths, 0, BUCKET_ROWS)
            length = _unpadded(entries, count, first_row, pad, rows_and_slots)
            for entry in range(length):
                lengths[rows_and_slots[entry] & 0xFFFF] += 1
            for row in range(BUCKET_ROWS):
                totals[row] += lengths[row]

            _place_lists(advance(plans, chunk * PLAN_WORDS), lists, lengths, next_byte)
            for entry in range(length):
                row, slot = rows_and_slots[entry] & 0xFFFF, rows_and_slots[entry] >> 16
                lists[next_byte[row]] = slot
                next_byte[row] += 1


def prepare_ft_gradient(stream: LaunchStream, batch: PlannedBatch) -> None:
    inputs = batch.segments, batch.chunks, batch.features
    outputs = batch.plans, batch.plans.view(np.uint8), batch.row_entries
    stream.launch(_plan_segments, batch.counts.segments, *inputs, *outputs, batch.topology.ft.padding)


@inline
def _is_used(spills: Memory, row_entries: Memory, bucket: int, row: int) -> bool:
    entries = peek(row_entries, bucket * BUCKET_ROWS + row)
    for slab in range(peek(spills, bucket), peek(spills, bucket + 1)):
        entries += peek(row_entries, slab * BUCKET_ROWS + row)
    return entries > 0


@inline
def begin_schedule(schedule: Memory, changing: Memory, steps_since_sync: int) -> None:
    """Notes this step for the rows of a table that wait."""
    store(schedule.steps, 4 * steps_since_sync, load(changing, 0, 4))
    for row in range(schedule.due.size):
        schedule.due[row] = 0
    for row in range(0 if steps_since_sync else schedule.due.size):
        schedule.steps_applied[row] = 0


@inline
def claim_steps(schedule: Memory, row: int, steps_since_sync: int) -> int:
    """Returns how many steps a due row takes now."""
    taken, schedule.steps_applied[row] = peek(schedule.steps_applied, row), steps_since_sync + 1
    return steps_since_sync + 1 - taken


@kernel
def _schedule_rows(
    tasks: Memory, usage: Memory, schedule: Memory, changing: Memory, steps_since_sync: int, is_last: bool
) -> None:
    """There is one task. It lists each bucket's due rows as `row | steps << 10`, and fills up with zeros."""
    spills, row_entries, next_spills, next_row_entries = usage
    for _ in claimed(tasks):
        begin_schedule(schedule, changing, steps_since_sync)
        for bucket in range(spills.size - 1):
            first = end = bucket * BUCKET_ROWS
            for row in range(BUCKET_ROWS):
                has_gradient = _is_used(spills, row_entries, bucket, row)
                if has_gradient or is_last or _is_used(next_spills, next_row_entries, bucket, row):
                    schedule.due[end] = row | claim_steps(schedule, first + row, steps_since_sync) << 10
                    end += 1


def schedule_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    usage, changing = batch.usage + (following or batch).usage, np.array(step.constants.weights[CHANGING], np.float32)
    stream.launch(_schedule_rows, 1, usage, work.schedule, changing, step.steps_since_sync, following is None)
