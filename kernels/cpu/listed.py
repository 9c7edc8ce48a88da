"""The listed tables on the CPU, such as that of threats: the lists, the gradient and the update."""

import itertools
from typing import NamedTuple

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import (
    CHUNK,
    Batch,
    Buffer,
    FtStep,
    Lists,
    Parameters,
    PlannedBatch,
    RowSchedule,
    Workspace,
)
from kernels.cpu import simd
from kernels.cpu.backward import CHUNK_DELTAS, SlotInputs, delta_source, deltas_form, gradient_sources
from kernels.cpu.blocks import quantize
from kernels.cpu.inlining import inline
from kernels.cpu.kept import Kept, choose_scale, fetched_tile, gathered, keep, kept_of, kept_tile
from kernels.cpu.lists import ListInputs, list_inputs, list_of
from kernels.cpu.optimizer import (
    Arrays,
    advance_all,
    catch_up,
    load_state,
    prefetch_row,
    read_step,
    store_state,
    take_step,
)
from kernels.cpu.plans import begin_schedule, claim_steps
from kernels.cpu.simd import Memory, advance, convert, load, peek, prefetch, scratch, store
from kernels.cpu.tasks import claimed, fetch_and_add, kernel, kernel_factory
from kernels.formulas import CHANGING, ONE
from kernels.inputs.listing import lister
from kernels.launchers import LaunchStream
from kernels.spec import MAX_PIECES, TILE, InputSet, Toolkit, Topology, ceil_div
from kernels.units import L1Form

RUN = 128  # slots
ROWS_AHEAD = 12
ROW_SHIFT = 8  # a due row's word has its number above its steps


@kernel_factory
def _list_kernel(sets: tuple[InputSet, ...], room: int) -> Dispatcher:
    write_list, run_room = lister(sets, Toolkit(inline, simd.popcount, fetch_and_add)), RUN * room

    @kernel
    def _list_threats(
        tasks: Memory, features: Memory, tables: Memory, lists: ListInputs, taken: Memory, pad: int
    ) -> None:
        """A task lists a run of slots, and then claims just the room that they need. The rest is never touched."""
        own, (rows, starts, lengths) = scratch(np.uint32, run_room), lists
        for run in claimed(tasks):
            first, end, size = run * RUN, min((run + 1) * RUN, features.size // MAX_PIECES), 0
            for slot in range(first, end):
                length = write_list(advance(features, 0), slot * MAX_PIECES, pad, advance(tables, 0), own, size)
                starts[slot], lengths[slot] = size, length
                size += (length + 3) & ~3
            place = fetch_and_add(taken, 0, size)
            for entry in range(0, size, 4):
                store(rows, place + entry, load(own, entry, 4))
            for slot in range(first, end):
                starts[slot] += place

    return _list_threats


def list_rows(stream: LaunchStream, topology: Topology, features: Buffer, index_tables: Buffer, lists: Lists) -> None:
    chosen, tasks = _list_kernel(topology.input_sets, topology.list_room), ceil_div(features.size, RUN * MAX_PIECES)
    stream.launch(chosen, tasks, features, index_tables, tuple(lists), np.zeros(1, np.int32), topology.ft.padding)


def list_threats(stream: LaunchStream, batch: Batch, index_tables: Buffer) -> None:
    assert batch.lists
    list_rows(
        stream, batch.topology, batch.features[: 2 * batch.counts.positions * MAX_PIECES], index_tables, batch.lists
    )


@kernel
def _count_threats(tasks: Memory, lists: ListInputs, counts: Memory, slots: int) -> None:
    """There is one task."""
    for _ in claimed(tasks):
        for row in range(counts.size):
            counts[row] = 0
        for slot in range(slots):
            entries, length = list_of(lists, slot)
            for entry in range(length):
                counts[peek(entries, entry)] += 1


def count_threats(stream: LaunchStream, batch: PlannedBatch) -> None:
    stream.launch(_count_threats, 1, list_inputs(batch), batch.listed_entries, 2 * batch.counts.positions)


@kernel
def _schedule_threat_rows(
    tasks: Memory, usage: Memory, schedule: Memory, changing: Memory, steps_since_sync: int, is_last: bool
) -> None:
    """There is one task. It lists one table's due rows, and then zeros."""
    entries, next_entries = usage
    for _ in claimed(tasks):
        begin_schedule(schedule, changing, steps_since_sync)
        end = 0
        for row in range(entries.size):
            if peek(entries, row) | peek(next_entries, row) | is_last:
                steps_due = claim_steps(schedule, row, steps_since_sync)
                schedule.due[end] = row << ROW_SHIFT | steps_due
                end += 1


@kernel
def _sort_threats(
    tasks: Memory, lists: ListInputs, counts: Memory, row_ends: Memory, sorted_slots: Memory, slots: int
) -> None:
    """There is one task. A row's slots ascend, and are filled up with the one after the last, whose deltas are 0."""
    for _ in claimed(tasks):
        end, filling = 0, convert(simd.spread(slots, 4), np.uint32)
        for row in range(counts.size):
            row_ends[row], count = end, peek(counts, row)
            store(sorted_slots, end + count, filling)
            end += (count + 3) & ~3
        for slot in range(slots):
            entries, length = list_of(lists, slot)
            for entry in range(length):
                cursor = advance(row_ends, peek(entries, entry))
                advance(sorted_slots, peek(cursor, 0))[0] = slot
                cursor[0] += 1


def _trained_tables(topology: Topology, step: FtStep) -> list[tuple[int, slice]]:
    """The number and the rows of each."""
    spans = itertools.starmap(slice, itertools.pairwise(topology.listed_starts))
    return [(table, rows) for table, rows in enumerate(spans) if table not in step.frozen]


def schedule_threat_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    own = work.listed
    assert own
    for table, rows in _trained_tables(batch.topology, step):
        usage = batch.listed_entries[rows], (following or batch).listed_entries[rows]
        timing = np.array(step.tables[table].weights[CHANGING], np.float32), step.steps_since_sync, following is None
        stream.launch(_schedule_threat_rows, 1, usage, own.schedule.of_table(table, rows), *timing)
    by_row = batch.listed_entries, own.row_ends, own.sorted_slots
    stream.launch(_sort_threats, 1, list_inputs(batch), *by_row, 2 * batch.counts.positions)


@kernel_factory
def _keep_deltas_kernel(l1_form: L1Form) -> Dispatcher:
    weight_type, weight_room, stage_weights, write_deltas = delta_source(l1_form)

    @kernel
    def _keep_deltas(
        tasks: Memory, by_slot: SlotInputs, accumulators: Memory, l1: Memory, kept: Kept, slots: int
    ) -> None:
        """A task is a tile."""
        l1_weights, deltas = scratch(weight_type, weight_room), scratch(np.float32, CHUNK_DELTAS)
        for tile in claimed(tasks):
            in_tile = advance(accumulators, tile * slots * TILE)
            stage_weights(l1_weights, l1, tile, tasks[1], by_slot)
            for first in range(0, slots, CHUNK):
                write_deltas(deltas, first, min(CHUNK, slots - first), l1_weights, in_tile, by_slot)
                keep(kept_tile(kept, tile, slots), first, min(CHUNK, slots - first), deltas)

    return _keep_deltas


def keep_deltas(stream: LaunchStream, batch: PlannedBatch, l1_weights: Buffer, work: Workspace) -> None:
    """Only beside a frozen FT. Otherwise `update_ft` has kept them."""
    if not work.feeds_ft:
        (_, *sources), tiles = gradient_sources(batch, l1_weights, work), batch.topology.padded_width // TILE
        choose_scale(stream, batch, l1_weights, work)
        stream.launch(
            _keep_deltas_kernel(deltas_form(work)), tiles, *sources, kept_of(work), 2 * batch.counts.positions
        )


class TableRows(NamedTuple):
    """One table's share of the sorted entries and of the schedule, with its step."""

    first: int
    entry_ends: Memory
    entry_counts: Memory
    schedule: RowSchedule
    step: Memory


@inline
def _step_rows(
    layer: Arrays,
    copy: tuple[Memory, int, float],
    kept: tuple[Memory, float],
    sorted_slots: Memory,
    table: TableRows,
    now: int,
) -> None:
    """Gathers each due row's gradient in one tile, and steps the row at once."""
    (quantized, width, scale), (lines, kept_scale), due, step = copy, kept, table.schedule.due, read_step(table.step)
    for rank in range(due.size):
        word, later = peek(due, rank), peek(due, min(rank + ROWS_AHEAD, due.size - 1)) >> ROW_SHIFT
        if word == 0:
            break
        for array in layer[:3]:
            prefetch_row(array, later * TILE)
        if step.looks_ahead:
            prefetch_row(layer[3], later * TILE)
        prefetch(quantized, later * width)
        row, steps_due = word >> ROW_SHIFT, word & (1 << ROW_SHIFT) - 1
        at, end = row * TILE, peek(table.entry_ends, row)
        gradient = gathered(lines, sorted_slots, end - peek(table.entry_counts, row), end) * (ONE / kept_scale)
        state = catch_up(load_state(layer, at), table.schedule.steps, now + 1 - steps_due, now, step, layer[3], at)
        state = take_step(state, gradient, step, layer[3], at)
        store_state(layer, at, state)
        store(quantized, row * width, convert(quantize(state[0], scale), np.int8))


@kernel
def _update_threats(
    tasks: Memory,
    kept: Kept,
    sorted_slots: Memory,
    tables: tuple[TableRows, ...],
    layer: Arrays,
    quantized: Memory,
    steps_since_sync: int,
    scale: float,
    slots: int,
) -> None:
    """A task is a tile. All the tables take it in turn, so that its deltas are fetched from memory only once."""
    tiles = tasks[1]
    for tile in claimed(tasks):
        own_kept = fetched_tile(kept, tile, slots)
        for table in tables:
            rows = advance_all(layer, tile * (layer[0].size // tiles) + table.first * TILE)
            copy = advance(quantized, (table.first * tiles + tile) * TILE), tiles * TILE, scale
            _step_rows(rows, copy, own_kept, sorted_slots, table, steps_since_sync)


def update_threats(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    own, topology = work.listed, batch.topology
    assert own
    tables = tuple(
        TableRows(
            rows.start,
            own.row_ends[rows],
            batch.listed_entries[rows],
            own.schedule.of_table(table, rows),
            np.array(step.tables[table].weights, np.float32),
        )
        for table, rows in _trained_tables(topology, step)
    )
    buffers = kept_of(work), own.sorted_slots, tables, parameters.stepped, parameters.quantized
    sizes = step.steps_since_sync, np.float32(topology.ft.weights.scale), 2 * batch.counts.positions
    stream.launch(_update_threats, topology.padded_width // TILE, *buffers, *sizes)
