"""Distinct positions from all over a data set. The trainer's sampler will not do: it repeats a small set."""

from collections.abc import Iterator

import numpy as np

from cudatrainer.board.records import FAULTS, Records, as_fields, find_faults
from cudatrainer.dataset.calibration import sample_of
from cudatrainer.dataset.damage import Damage, DamageReport
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.importers.source import NO_END
from cudatrainer.errors import TrainerError

SEED = 0


def _distinct(records: Records) -> Records:
    """The first record of each board and side to move, which is all that the net sees."""
    fields = as_fields(records)
    parts = fields["occupied"].copy().view(np.uint8).reshape(-1, 8), fields["pieces"], fields["side_and_clock"] & 1
    boards = np.column_stack(parts)
    return records[np.sort(np.unique(boards.view(f"V{boards.shape[1]}"), return_index=True)[1])]


def _valid_blocks(data: DataSet, random: np.random.Generator) -> Iterator[Records]:
    damage = DamageReport()
    for index in random.permutation(data.blocks):
        file, first, _ = block = data.block(int(index))
        faults = find_faults(records := block.read())
        if (invalid := np.flatnonzero(faults)).size:
            damage.add(Damage(file, first, len(invalid), f"record {first + invalid[0]}", FAULTS[faults[invalid[0]]]))
        yield records[faults == 0]


def draw_positions(data: DataSet, most: int) -> Records:
    """Valid records in a random order that is the same every time; `most` of them, or all that there are."""
    random, count = np.random.default_rng(SEED), 0
    pieces: list[Records] = []
    for records in (
        _valid_blocks(data, random) if data.has_only_records else sample_of(data.members, str(data), 1.0, NO_END)
    ):
        pieces.append(records)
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
