"""A flat net's batches. Its step is so short that the host could neither make its features nor launch it in time.

So the host sends boards, a burst of batches in one copy, with all else that changes from step to step. The launches
of a burst are then always the same, and a device can replay them.

A board is these words:

0, 1     a bit for each occupied square
2 to 5   four bits for each piece, by ascending square: 0 to 5 for PNBRQK, and 8 more for Black's
6        the target, as float32
7        1 if Black is to move, plus twice the symmetry by which the board is turned
"""

import copy
from collections.abc import Callable
from typing import Generic

import numpy as np
from numpy.typing import DTypeLike

from kernels.buffers import B, PlannedBatch, lay_out, max_groups
from kernels.formulas import STEP_FLOATS, LayerStep
from kernels.spec import BUCKET_ROWS, Topology

BOARD_WORDS = 8
TARGET_WORD = 6
BURST_POSITIONS = 1 << 19
MAX_BURST_STEPS = 64
LAYER_TENSORS = len(LayerStep._fields)

WHITE_KING = 5
FLIP_RANKS, TRANSPOSE = 1, 2  # the bits of a symmetry
OTHER_RANK, OTHER_FILE = 56, 7  # an exclusive or with one of these flips a square
SIDE_ROWS = BUCKET_ROWS // 2


def burst_steps(batch_size: int) -> int:
    return min(max(BURST_POSITIONS // batch_size, 1), MAX_BURST_STEPS)


class BoardBatch(Generic[B]):
    """One step of a burst. Its boards are sorted by output bucket, and its tables are those of a `Batch`."""

    boards: B
    groups: B  # as many as there can be; the spare ones have no positions
    output_bucket_groups: B
    l1_half_starts: B
    constants: B  # [FT, L1][tensor] an AdamStep

    def __init__(self, views: dict[str, B]) -> None:
        vars(self).update(views)
        steps = [self.constants[first : first + STEP_FLOATS] for first in range(0, self.constants.size, STEP_FLOATS)]
        self.ft_step, self.l1_step = LayerStep(*steps[:LAYER_TENSORS]), LayerStep(*steps[LAYER_TENSORS:])

    def with_lists_of(self, lists: PlannedBatch) -> PlannedBatch:
        """The batch that this step's kernels get, once the boards have been decoded into it."""
        batch = copy.copy(lists)
        batch.groups, batch.output_bucket_groups = self.groups, self.output_bucket_groups
        batch.l1_half_starts = self.l1_half_starts
        return batch


class Burst(Generic[B]):
    def __init__(self, topology: Topology, capacity: int, allocate: Callable[[int, DTypeLike], B]) -> None:
        """`capacity` is the positions of one batch."""
        parts = {
            "boards": (np.uint32, BOARD_WORDS * capacity),
            "groups": (np.uint32, 4 * max_groups(topology, capacity)),
            "output_bucket_groups": (np.uint32, topology.output_buckets + 1),
            "l1_half_starts": (np.uint32, 2 * topology.output_buckets + 1),
            "constants": (np.float32, 2 * LAYER_TENSORS * STEP_FLOATS),
        }
        spans, self.step_bytes = lay_out(parts)
        self.capacity, steps = capacity, burst_steps(capacity)
        self.memory = allocate(steps * self.step_bytes, np.uint8)
        blocks = (self.memory[step * self.step_bytes : (step + 1) * self.step_bytes] for step in range(steps))
        self.batches = [
            BoardBatch({name: block[spans[name]].view(dtype) for name, (dtype, _) in parts.items()}) for block in blocks
        ]
