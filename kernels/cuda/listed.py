"""The listed tables in CUDA, such as that of threats: the lists, and their sorting by row.

FT's plans would not pay here, since a chunk uses such a row only about twice. So all of a batch's entries are sorted
by row, and `listed_gradient.py` gathers. Integer atomics sort them, so a row's order differs from run to run.
"""

import itertools

from numba import cuda

from kernels.buffers import (
    MAX_STEPS_SINCE_SYNC,
    Batch,
    Buffer,
    FtStep,
    PlannedBatch,
    Workspace,
)
from kernels.cuda import intrinsics
from kernels.cuda.kernel import (
    TEAM,
    Kernel,
    device_function,
    kernel,
    kernel_factory,
)
from kernels.cuda.plans import claim_steps
from kernels.cuda.types import U32, F32s, I64s, Step, U16s, U32s, u32
from kernels.inputs.listing import i64, lister
from kernels.launchers import LaunchStream
from kernels.spec import MAX_PIECES, InputSet, Toolkit, ceil_div

SLOT_THREADS = 128
THREADS = 256
CROWD = 256  # entries; a row with more is crowded
TABLE_SHIFT = 8  # a row's word in `RowSchedule.due` has its table's number above its steps
PLACES, CROWDED_ROWS = range(2)  # the counters in `taken`


@device_function
def in_fours(entries: int) -> int:
    """The room that a row's entries take among the sorted ones."""
    return u32(u32(entries + 3) >> 2 << 2)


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
        row_cursors[row] = intrinsics.fetch_and_add(taken, PLACES, in_fours(count)) if count else u32(0)
        if count > CROWD and not is_frozen:
            crowded[intrinsics.fetch_and_add(taken, CROWDED_ROWS, 1)] = first_row + row


def schedule_threat_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    own = work.listed
    assert own
    stream.zero(own.taken)
    stream.zero(own.scales)  # `keep_deltas` only raises the largest
    for table, (first, end) in enumerate(itertools.pairwise(batch.topology.listed_starts)):
        by_row = (each[first:end] for each in (batch.listed_entries, (following or batch).listed_entries, own.row_ends))
        buffers = *by_row, *own.schedule.of_table(table, slice(first, end)), own.crowded, own.taken
        timing = step.tables[table].weights, step.steps_since_sync, following is None, table in step.frozen
        stream.launch(
            _schedule_threat_rows, ceil_div(end - first, THREADS), *buffers, *timing, table, first, end - first
        )
    _tally(stream, batch, own.row_ends, own.sorted_slots)
