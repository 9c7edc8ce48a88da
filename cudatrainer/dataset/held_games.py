"""Takes whole games out of a conversion, for the validation folder beside its output."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from cudatrainer.board.records import RECORD, Records, as_fields, as_words
from cudatrainer.dataset.hold_out import KEYS, VALIDATION_FOLDER
from cudatrainer.dataset.keys import SHORTEST_GAMES, game_keys, game_starts
from cudatrainer.errors import TrainerError, file_errors

LONGEST_GAME = 1 << 16
JUDGED_POSITIONS = 100_000  # so many show whether an input is in the order of its games
PROBED_POSITIONS = 4096
READ_BYTES = RECORD.itemsize << 16


def validation_file(output: Path) -> Path:
    return output.parent / VALIDATION_FOLDER / output.name


def apart_from_held_games(blocks: Iterable[Records], output: Path) -> Iterator[Records]:
    """For a conversion without --holdOut. It must not bring back the games that an earlier one has held out."""
    held = validation_file(output)
    with file_errors(held, "read"):
        content = (
            np.fromfile(held, np.uint8, PROBED_POSITIONS * RECORD.itemsize) if held.is_file() else np.empty(0, np.uint8)
        )
    missing = boards = np.unique(as_words(content[: len(content) - len(content) % RECORD.itemsize])[:, 0])
    for records in blocks:
        missing = missing[~np.isin(missing, records[:, 0])] if len(missing) else missing
        yield records
    if 10 * len(missing) < len(boards):
        raise TrainerError(
            f"{output}: it would have the games that {held} holds out, and a run would then be scored on what it has "
            "seen. Give --holdOut again, or remove that file"
        )


class HeldGames:
    """A game's content decides, so a conversion of more games holds the same ones out again."""

    def __init__(self, share: float, spill: IO[bytes]) -> None:
        self._share, self._spill = share, spill
        self.positions = 0  # that are held out
        self._seen = self._games = 0

    def _split(self, records: Records) -> Records:
        occupied = np.ascontiguousarray(records[:, 0])
        starts = game_starts(occupied, as_fields(records)["fullmove"])
        is_held = game_keys(occupied, starts) < self._share * KEYS
        self._spill.write(records[is_held].tobytes())
        self.positions += int(is_held.sum())
        self._seen, self._games = self._seen + len(records), self._games + len(starts)
        return records[~is_held]

    def _require_games(self, place: object) -> None:
        if self._seen < SHORTEST_GAMES * self._games:
            raise TrainerError(
                f"{place}: --holdOut needs positions in the order of their games, and these are shuffled. Convert "
                f"other games into the folder {VALIDATION_FOLDER} instead"
            )

    def rest_of(self, blocks: Iterable[Records], place: object) -> Iterator[Records]:
        """Yields the records of one input that are not held out. The last game of a block may go on in the next."""
        unfinished = np.empty((0, 4), np.int64)
        for block in filter(len, blocks):
            records = np.concatenate([unfinished, block])
            last = game_starts(np.ascontiguousarray(records[:, 0]), as_fields(records)["fullmove"])[-1]
            whole, unfinished = np.split(records, [last if len(records) - last < LONGEST_GAME else len(records)])
            yield self._split(whole)
            if self._seen >= JUDGED_POSITIONS:
                self._require_games(place)
        yield self._split(unfinished)

    def require_both_sides(self, place: object) -> None:
        self._require_games(place)
        if self.positions in (0, self._seen):
            amount = "none" if not self.positions else "all"
            raise TrainerError(f"{place}: --holdOut {self._share:g} would take {amount} of its {self._games:,} games")

    def blocks(self) -> Iterator[Records]:
        self._spill.seek(0)
        while content := self._spill.read(READ_BYTES):
            yield as_words(np.frombuffer(content, np.uint8))
