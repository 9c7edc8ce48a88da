"""Threats on the CPU: the lists, and TI's gradient and update."""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import CHUNK, TILE, Batch, Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.cpu.backward import CHUNK_DELTAS, SlotInputs, delta_source, gradient_sources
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
from kernels.cpu.pieces import fill_with_zeros, quantize
from kernels.cpu.simd import Memory, advance, convert, inline, load, peek, prefetch, scratch, store, zeros
from kernels.cpu.tasks import claimed, count_arrival, fetch_and_add, kernel, kernel_factory
from kernels.cpu.threat_lists import AHEAD, ThreatInputs, list_of, threat_inputs, write_list
from kernels.formulas import CHANGING, AdamStep
from kernels.launchers import LaunchStream
from kernels.spec import MAX_PIECES, THREAT_ROWS, ceil_div
from kernels.threat_index import LIST_WORDS
from kernels.units import L1Pass

RUN = 224  # slots
RUN_WORDS = RUN * LIST_WORDS
ROWS_AHEAD = 12
TILE_GRADIENT = (THREAT_ROWS + 1) * TILE  # with the filling's row


@kernel
def _list_threats(
    tasks: Memory,
    features: Memory,
    tables: Memory,
    words: Memory,
    starts: Memory,
    lengths: Memory,
    taken: Memory,
    slots: int,
    pad: int,
) -> None:
    """A task lists a run of slots, and then claims just the room that they need. The rest is never touched."""
    own = scratch(np.uint32, RUN_WORDS)
    for run in claimed(tasks):
        first, end, size = run * RUN, min((run + 1) * RUN, slots), 0
        for slot in range(first, end):
            length = write_list(advance(features, 0), slot * MAX_PIECES, pad, advance(tables, 0), own, size)
            starts[slot], lengths[slot] = size, length
            size += (length + 3) // 4 * 2
        place = fetch_and_add(taken, 0, size)
        for word in range(size):
            words[place + word] = own[word]
        for slot in range(first, end):
            starts[slot] += place


def list_threats(stream: LaunchStream, batch: Batch, index_tables: Buffer) -> None:
    assert batch.threats
    slots, buffers = 2 * batch.counts.positions, (batch.features, index_tables, *batch.threats, np.zeros(1, np.int32))
    stream.launch(_list_threats, ceil_div(slots, RUN), *buffers, slots, batch.topology.ft.padding)


@kernel
def _count_threats(tasks: Memory, threats: ThreatInputs, counts: Memory, slots: int) -> None:
    """There is one task."""
    for _ in claimed(tasks):
        fill_with_zeros(counts, 0, THREAT_ROWS)
        for slot in range(slots):
            entries, length = list_of(threats, slot)
            for entry in range(length):
                counts[peek(entries, entry)] += 1


def count_threats(stream: LaunchStream, batch: PlannedBatch) -> None:
    threats, counts = threat_inputs(batch, batch.threat_entries, batch.threat_entries)
    stream.launch(_count_threats, 1, threats, counts, 2 * batch.counts.positions)


@kernel
def _schedule_threat_rows(
    tasks: Memory,
    entries: Memory,
    next_entries: Memory,
    turns_taken: Memory,
    due: Memory,
    steps: Memory,
    changing: Memory,
    turn: int,
    is_last: bool,
) -> None:
    """There is one task. It lists the due rows as `row | turns << 16 | has a gradient << 24`, and then zeros."""
    for _ in claimed(tasks):
        store(steps, 4 * turn, load(changing, 0, 4))
        fill_with_zeros(due, 0, THREAT_ROWS)
        if turn == 0:
            fill_with_zeros(turns_taken, 0, THREAT_ROWS)
        end = 0
        for row in range(THREAT_ROWS):
            if peek(entries, row) | peek(next_entries, row) | is_last:
                due[end] = row | (turn + 1 - peek(turns_taken, row)) << 16 | (peek(entries, row) > 0) << 24
                turns_taken[row], end = turn + 1, end + 1


def schedule_threat_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    assert work.threats
    usage = batch.threat_entries, (following or batch).threat_entries
    changing = np.array(step.constants.weights[CHANGING], np.float32)
    stream.launch(_schedule_threat_rows, 1, *usage, *work.threats.schedule, changing, step.turn, following is None)


@inline
def _scatter(gradient: Memory, deltas: Memory, threats: ThreatInputs, first: int, count: int) -> None:
    for k in range(count):
        (entries, length), delta = list_of(threats, first + k), load(deltas, k * TILE, TILE)
        for entry in range(length):
            prefetch_row(gradient, peek(entries, entry + AHEAD) * TILE)
            at = peek(entries, entry) * TILE
            store(gradient, at, load(gradient, at, TILE) + delta)


@inline
def _step_rows(
    layer: Arrays,
    quantized: Memory,
    width: int,
    gradient: Memory,
    due: Memory,
    steps: Memory,
    step: AdamStep,
    turn: int,
    scale: float,
) -> None:
    """Of one tile. It leaves `gradient` at zero."""
    for rank in range(THREAT_ROWS):
        entry, later = peek(due, rank), (peek(due, min(rank + ROWS_AHEAD, THREAT_ROWS - 1)) & 0xFFFF) * TILE
        if entry == 0:
            break
        for array in (layer[0], layer[1], layer[2], gradient):
            prefetch_row(array, later)
        if step.looks_ahead:
            prefetch_row(layer[3], later)
        prefetch(quantized, later // TILE * width)
        at, turns, own = (entry & 0xFFFF) * TILE, entry >> 16 & 0xFF, zeros(np.float32, TILE)
        if entry >> 24:
            own = load(gradient, at, TILE)
            store(gradient, at, zeros(np.float32, TILE))
        state = catch_up(load_state(layer, at), steps, turn + 1 - turns, turn, step, layer[3], at)
        state = take_step(state, own, step, layer[3], at)
        store_state(layer, at, state)
        store(quantized, at // TILE * width, convert(quantize(state[0], scale), np.int8))


@kernel_factory
def _update_threats_kernel(l1_pass: L1Pass | None) -> Dispatcher:
    weight_type, weight_room, stage_weights, write_deltas = delta_source(l1_pass)

    @kernel
    def _update_threats(
        tasks: Memory,
        threats: ThreatInputs,
        by_slot: SlotInputs,
        accumulators: Memory,
        l1: Memory,
        layer: Arrays,
        quantized: Memory,
        gradients: Memory,
        threads: Memory,
        due: Memory,
        steps: Memory,
        stored_step: Memory,
        turn: int,
        scale: float,
        slots: int,
    ) -> None:
        """A task is a tile. It adds each slot's deltas to the slot's rows, in the slots' order, and steps the due rows.

        Each thread sums into one buffer for all its tiles, so the gradient stays in the caches.
        """
        tiles, gradient = tasks[1], advance(gradients, (count_arrival(threads, 0) - 1) * TILE_GRADIENT)
        l1_weights, deltas = scratch(weight_type, weight_room), scratch(np.float32, CHUNK_DELTAS)
        for tile in claimed(tasks):
            in_tile = advance(accumulators, tile * slots * TILE)
            stage_weights(l1_weights, l1, tile, tiles * TILE)
            for first in range(0, slots, CHUNK):
                write_deltas(deltas, first, min(CHUNK, slots - first), l1_weights, in_tile, by_slot)
                _scatter(gradient, deltas, threats, first, min(CHUNK, slots - first))
            rows, seen = advance_all(layer, tile * THREAT_ROWS * TILE), advance(quantized, tile * TILE)
            _step_rows(rows, seen, tiles * TILE, gradient, due, steps, read_step(stored_step), turn, scale)

    return _update_threats


def update_threats(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_seen: Buffer, work: Workspace, step: FtStep
) -> None:
    assert work.threats
    topology, schedule = batch.topology, work.threats.schedule
    (threats, quantized), (_, *sources) = (
        threat_inputs(batch, parameters.quantized, l1_seen),
        gradient_sources(batch, l1_seen, work),
    )
    targets = parameters.stepped, quantized, work.threats.gradients, np.zeros(1, np.int32)
    timing = schedule.due, schedule.steps, np.array(step.constants.weights, np.float32), step.turn
    chosen = _update_threats_kernel(None if topology.has_byte_l1 else L1Pass.in_training(topology))
    sizes = np.float32(topology.ft.weights.scale), 2 * batch.counts.positions
    stream.launch(chosen, topology.width // TILE, threats, *sources, *targets, *timing, *sizes)
