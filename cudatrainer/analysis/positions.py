"""Distinct positions from all over a data set. The trainer's sampler will not do: it repeats a small set."""

import numpy as np

from cudatrainer.board.records import FAULTS, Records, as_fields, find_faults
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.sampler import Damage, DamageReport
from cudatrainer.errors import TrainerError

SEED = 0


def _distinct(records: Records) -> Records:
    """The first record of each board and side to move, which is all that the net sees."""
    fields = as_fields(records)
    parts = fields["occupied"].copy().view(np.uint8).reshape(-1, 8), fields["pieces"], fields["side_and_clock"] & 1
    boards = np.column_stack(parts)
    return records[np.sort(np.unique(boards.view(f"V{boards.shape[1]}"), return_index=True)[1])]


def draw_positions(data: DataSet, most: int) -> Records:
    """Valid records in a random order that is the same every time; `most` of them, or all that there are."""
    random, damage = np.random.default_rng(SEED), DamageReport()
    pieces: list[Records] = []
    count = 0
    for index in random.permutation(data.blocks):
        block = data.block(int(index))
        records = block.read()
        faults = find_faults(records)
        if (invalid := np.flatnonzero(faults)).size:
            damage.add(Damage(block, len(invalid), block.first + int(invalid[0]), FAULTS[faults[invalid[0]]]))
        pieces.append(records[faults == 0])
        count += len(pieces[-1])
        if count >= 1.25 * most:  # some will be repeats
            pieces = [_distinct(np.concatenate(pieces))]
            count = len(pieces[0])
            if count >= most:
                break
    if not count:
        raise TrainerError(f"{data}: the data holds no valid records")
    records = _distinct(np.concatenate(pieces))
    return records[random.permutation(len(records))[:most]]
