"""Threats on the CPU: the lists, and TI's gradient and update."""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import CHUNK, Batch, Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.cpu.backward import CHUNK_DELTAS, SlotInputs, delta_source, deltas_form, gradient_sources
from kernels.cpu.blocks import fill_with_zeros, quantize
from kernels.cpu.inlining import inline
from kernels.cpu.lists import AHEAD, ThreatInputs, list_of, threat_inputs, write_list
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
from kernels.cpu.simd import Memory, advance, convert, load, peek, prefetch, scratch, store, zeros
from kernels.cpu.tasks import claimed, count_arrival, fetch_and_add, kernel, kernel_factory
from kernels.formulas import CHANGING, AdamStep
from kernels.inputs.threats import LIST_WORDS
from kernels.launchers import LaunchStream
from kernels.spec import MAX_PIECES, THREAT_ROWS, TILE, ceil_div
from kernels.units import L1Form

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
    stream.launch(_count_threats, 1, threat_inputs(batch), batch.threat_entries, 2 * batch.counts.positions)


@kernel
def _schedule_threat_rows(
    tasks: Memory,
    entries: Memory,
    next_entries: Memory,
    schedule: Memory,
    changing: Memory,
    steps_since_sync: int,
    is_last: bool,
) -> None:
    """There is one task. It lists the due rows as `row | steps << 16 | has a gradient << 24`, and then zeros."""
    for _ in claimed(tasks):
        begin_schedule(schedule, changing, steps_since_sync)
        end = 0
        for row in range(THREAT_ROWS):
            if peek(entries, row) | peek(next_entries, row) | is_last:
                schedule.due[end] = (
                    row | claim_steps(schedule, row, steps_since_sync) << 16 | (peek(entries, row) > 0) << 24
                )
                end += 1


def schedule_threat_rows(
    stream: LaunchStream, batch: PlannedBatch, following: PlannedBatch | None, work: Workspace, step: FtStep
) -> None:
    assert work.threats
    usage = batch.threat_entries, (following or batch).threat_entries
    changing = np.array(step.constants.weights[CHANGING], np.float32)
    stream.launch(
        _schedule_threat_rows, 1, *usage, work.threats.schedule, changing, step.steps_since_sync, following is None
    )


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
    steps_since_sync: int,
    scale: float,
) -> None:
    """Steps the due rows of one tile, and leaves `gradient` at zero."""
    for rank in range(THREAT_ROWS):
        entry, later = peek(due, rank), (peek(due, min(rank + ROWS_AHEAD, THREAT_ROWS - 1)) & 0xFFFF) * TILE
        if entry == 0:
            break
        for array in (layer[0], layer[1], layer[2], gradient):
            prefetch_row(array, later)
        if step.looks_ahead:
            prefetch_row(layer[3], later)
        prefetch(quantized, later // TILE * width)
        at, steps_due, own = (entry & 0xFFFF) * TILE, entry >> 16 & 0xFF, zeros(np.float32, TILE)
        if entry >> 24:
            own = load(gradient, at, TILE)
            store(gradient, at, zeros(np.float32, TILE))
        state = catch_up(
            load_state(layer, at), steps, steps_since_sync + 1 - steps_due, steps_since_sync, step, layer[3], at
        )
        state = take_step(state, own, step, layer[3], at)
        store_state(layer, at, state)
        store(quantized, at // TILE * width, convert(quantize(state[0], scale), np.int8))


@kernel_factory
def _update_threats_kernel(l1_form: L1Form) -> Dispatcher:
    weight_type, weight_room, stage_weights, write_deltas = delta_source(l1_form)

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
        steps_since_sync: int,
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
            stage_weights(l1_weights, l1, tile, tiles, by_slot)
            for first in range(0, slots, CHUNK):
                write_deltas(deltas, first, min(CHUNK, slots - first), l1_weights, in_tile, by_slot)
                _scatter(gradient, deltas, threats, first, min(CHUNK, slots - first))
            rows, forward_weights = advance_all(layer, tile * THREAT_ROWS * TILE), advance(quantized, tile * TILE)
            _step_rows(
                rows,
                forward_weights,
                tiles * TILE,
                gradient,
                due,
                steps,
                read_step(stored_step),
                steps_since_sync,
                scale,
            )

    return _update_threats


def update_threats(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    assert work.threats
    topology, schedule = batch.topology, work.threats.schedule
    threats, (_, *sources) = threat_inputs(batch), gradient_sources(batch, l1_weights, work)
    targets = parameters.stepped, parameters.quantized, work.threats.gradients, np.zeros(1, np.int32)
    timing = schedule.due, schedule.steps, np.array(step.constants.weights, np.float32), step.steps_since_sync
    chosen = _update_threats_kernel(deltas_form(work))
    sizes = np.float32(topology.ft.weights.scale), 2 * batch.counts.positions
    stream.launch(chosen, topology.padded_width // TILE, threats, *sources, *targets, *timing, *sizes)
