"""A flat net's table on the CPU: its features from boards, its gradient and its update.

The slots are cut into even segments once. From there on a batch is planned and summed like one king bucket.
"""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import Buffer, FtStep, Parameters, PlannedBatch, Workspace
from kernels.bursts import BOARD_WORDS, TARGET_WORD
from kernels.cpu import plans
from kernels.cpu.backward import (
    SLAB,
    ChunkLists,
    SlotInputs,
    delta_source,
    deltas_form,
    gradient_sources,
    segment_adder,
)
from kernels.cpu.blocks import fill_with_zeros, read_entry
from kernels.cpu.boards import KingPlaces, board_at, king_places, write_features
from kernels.cpu.kept import NOT_KEPT, kept_tile
from kernels.cpu.optimizer import (
    SHARES,
    Arrays,
    advance_all,
    forward_weights_maker,
    read_step,
    step_biases,
    step_shared_rows,
)
from kernels.cpu.simd import Memory, advance, load, peek, scratch, store
from kernels.cpu.tasks import claimed, count_arrival, kernel, kernel_factory
from kernels.launchers import LaunchStream
from kernels.spec import MAX_PIECES, TILE
from kernels.units import FtForm, L1Form


@kernel
def _decode_boards(
    tasks: Memory,
    groups: Memory,
    l1_half_starts: Memory,
    boards: Memory,
    board_floats: Memory,
    lists: tuple[Memory, ...],
    targets: Memory,
    places: KingPlaces,
) -> None:
    """A task is a group."""
    features, perspectives, l1_halves, slots = lists
    for group in claimed(tasks):
        output_bucket, first, count = read_entry(groups, group)
        output_bucket_first = peek(l1_half_starts, 2 * output_bucket) // 2
        to_mover, to_other = output_bucket_first, peek(l1_half_starts, 2 * output_bucket + 1) - output_bucket_first
        for position in range(first, first + count):
            board = board_at(boards, position)
            own_slots = position + to_mover, position + to_other
            write_features(features, own_slots[0] * MAX_PIECES, own_slots[1] * MAX_PIECES, board, places)
            for side in range(2):
                slot = own_slots[side]
                perspectives[slot], l1_halves[slot] = 2 * position + side, 2 * output_bucket + side
                slots[2 * position + side] = slot
            targets[position] = peek(board_floats, position * BOARD_WORDS + TARGET_WORD)


def decode_boards(stream: LaunchStream, boards: Buffer, batch: PlannedBatch) -> None:
    inputs = batch.groups, batch.l1_half_starts, boards.view(np.int64), boards.view(np.float32)
    lists = batch.features.view(np.int16), batch.perspectives, batch.l1_halves, batch.slots
    stream.launch(_decode_boards, batch.counts.groups, *inputs, lists, batch.targets, king_places(batch.topology.ft))


def sum_flat_gradient(stream: LaunchStream, batch: PlannedBatch, l1_weights: Buffer, work: Workspace) -> None:
    """It only makes the plans. `update_flat` steps each tile while its gradient is in the cache."""
    plans.prepare_ft_gradient(stream, batch)


@kernel_factory
def _update_kernel(form: FtForm, l1_form: L1Form) -> Dispatcher:
    to_copy, source = forward_weights_maker(form), delta_source(l1_form)
    (weight_type, weight_room, stage_weights, _), add_segment = source, segment_adder(source)

    @kernel
    def _update_flat(
        tasks: Memory,
        lists: ChunkLists,
        by_slot: SlotInputs,
        accumulators: Memory,
        l1: Memory,
        layer: Arrays,
        forward_weights: Memory,
        shares: Memory,
        arrivals: Memory,
        weight_step: Memory,
        bias_step: Memory,
        slot_count: int,
    ) -> None:
        """A task sums a quarter of the segments in one tile. Whoever ends a tile's last task steps that tile."""
        tiles, l1_weights = arrivals.size, scratch(weight_type, weight_room)
        for task in claimed(tasks):
            tile, own_share = task // SHARES, advance(shares, task * SLAB)
            in_tile = advance(accumulators, tile * slot_count * TILE)
            stage_weights(l1_weights, l1, tile, tiles, by_slot)
            fill_with_zeros(own_share, 0, SLAB)
            for segment in range(task % SHARES, lists[0].size // 4, SHARES):
                add_segment(own_share, segment, lists, l1_weights, in_tile, by_slot, kept_tile(NOT_KEPT, 0, 0))
            if count_arrival(arrivals, tile) == SHARES:
                rows, tile_shares = advance_all(layer, tile * (SLAB + TILE)), advance(shares, tile * SHARES * SLAB)
                step_shared_rows(rows, tile_shares, read_step(weight_step))
                step_biases(advance_all(rows, SLAB), tile_shares, read_step(bias_step))
                tile_copy = advance(forward_weights, tile * (forward_weights.size // tiles))
                for at in range(0, SLAB + TILE, TILE):
                    store(tile_copy, at, to_copy(load(rows[0], at, TILE)))

    return _update_flat


def update_flat(
    stream: LaunchStream, batch: PlannedBatch, parameters: Parameters, l1_weights: Buffer, work: Workspace, step: FtStep
) -> None:
    topology, tiles = batch.topology, batch.topology.padded_width // TILE
    sources = gradient_sources(batch, l1_weights, work)
    targets = parameters.stepped, parameters.forward_weights, work.slabs, np.zeros(tiles, np.int32)
    chosen = _update_kernel(FtForm.of(topology), deltas_form(work))
    stream.launch(chosen, tiles * SHARES, *sources, *targets, *step.constants[:2], 2 * batch.counts.positions)
