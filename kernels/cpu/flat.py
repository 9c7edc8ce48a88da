"""A flat net's table on the CPU: its features from boards, its gradient and its update.

The slots are cut into even segments once. From there on a batch is planned and summed like one king bucket.
"""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import TILE, Buffer, Parameters, PlannedBatch, Workspace
from kernels.bursts import BOARD_WORDS, TARGET_WORD
from kernels.cpu import plans
from kernels.cpu.backward import SLAB, ChunkLists, SlotInputs, delta_source, gradient_sources, segment_adder
from kernels.cpu.boards import KingPlaces, board_at, king_places, write_features
from kernels.cpu.optimizer import SHARES, Arrays, advance_all, as_seen, read_step, step_biases, step_shared_rows
from kernels.cpu.pieces import fill_with_zeros, read_entry
from kernels.cpu.simd import Memory, advance, load, peek, scratch, store
from kernels.cpu.tasks import claimed, count_arrival, kernel, kernel_factory
from kernels.formulas import LayerStep
from kernels.launchers import LaunchStream
from kernels.spec import MAX_PIECES
from kernels.units import FtForm, L1Pass


@kernel
def _decode_boards(
    tasks: Memory,
    groups: Memory,
    matrix_starts: Memory,
    boards: Memory,
    board_floats: Memory,
    lists: tuple[Memory, ...],
    targets: Memory,
    places: KingPlaces,
) -> None:
    """A task is a group."""
    features, perspectives, matrices, slots = lists
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        variant_first = peek(matrix_starts, 2 * variant) // 2
        to_mover, to_other = variant_first, peek(matrix_starts, 2 * variant + 1) - variant_first
        for position in range(first, first + count):
            board = board_at(boards, position)
            own_slots = position + to_mover, position + to_other
            write_features(features, own_slots[0] * MAX_PIECES, own_slots[1] * MAX_PIECES, board, places)
            for side in range(2):
                slot = own_slots[side]
                perspectives[slot], matrices[slot] = 2 * position + side, 2 * variant + side
                slots[2 * position + side] = slot
            targets[position] = peek(board_floats, position * BOARD_WORDS + TARGET_WORD)


def decode_boards(stream: LaunchStream, boards: Buffer, batch: PlannedBatch) -> None:
    inputs = batch.groups, batch.matrix_starts, boards.view(np.int64), boards.view(np.float32)
    lists = batch.features.view(np.int16), batch.perspectives, batch.matrices, batch.slots
    stream.launch(_decode_boards, batch.counts.groups, *inputs, lists, batch.targets, king_places(batch.topology.ft))


def sum_flat_gradient(stream: LaunchStream, batch: PlannedBatch, l1_seen: Buffer, work: Workspace) -> None:
    """It only makes the plans. `update_flat` steps each tile while its gradient is in the cache."""
    plans.prepare_ft_gradient(stream, batch)


@kernel_factory
def _update_kernel(form: FtForm, l1_pass: L1Pass) -> Dispatcher:
    to_seen, source = as_seen(form), delta_source(l1_pass)
    (weight_type, weight_room, stage_weights, _), add_segment = source, segment_adder(source)

    @kernel
    def _update_flat(
        tasks: Memory,
        lists: ChunkLists,
        by_slot: SlotInputs,
        accumulators: Memory,
        l1: Memory,
        layer: Arrays,
        seen: Memory,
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
            stage_weights(l1_weights, l1, tile, tiles * TILE)
            fill_with_zeros(own_share, 0, SLAB)
            for segment in range(task % SHARES, lists[0].size // 4, SHARES):
                add_segment(own_share, segment, lists, l1_weights, in_tile, by_slot)
            if count_arrival(arrivals, tile) == SHARES:
                rows, tile_shares = advance_all(layer, tile * (SLAB + TILE)), advance(shares, tile * SHARES * SLAB)
                step_shared_rows(rows, tile_shares, read_step(weight_step))
                step_biases(advance_all(rows, SLAB), tile_shares, read_step(bias_step))
                for at in range(0, SLAB + TILE, TILE):
                    store(seen, tile * (seen.size // tiles) + at, to_seen(load(rows[0], at, TILE)))

    return _update_flat


def update_flat(
    stream: LaunchStream,
    batch: PlannedBatch,
    parameters: Parameters,
    l1_seen: Buffer,
    work: Workspace,
    step: LayerStep[Buffer],
) -> None:
    topology, tiles, sources = batch.topology, batch.topology.width // TILE, gradient_sources(batch, l1_seen, work)
    targets = parameters.stepped, parameters.seen, work.gradients.ft, np.zeros(tiles, np.int32)
    chosen = _update_kernel(FtForm.of(topology), L1Pass.in_training(topology))
    stream.launch(chosen, tiles * SHARES, *sources, *targets, step.weights, step.biases, 2 * batch.counts.positions)
