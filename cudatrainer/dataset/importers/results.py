"""What the results in a text file mean. 0 is a loss in most files, but a draw in those that code them -1, 0, 1."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import BLACK_WINS, DRAW, UNKNOWN, WHITE_WINS
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError

# The parser leaves a mark of how a result was spelled. That of a number counts in halves, from -9 on.
ZERO_MARK, WITH_FRACTION = 18, 64
WORD_MARKS = {DRAW: 128, WHITE_WINS: 129, BLACK_WINS: 130, UNKNOWN: 131}  # such as 1-0, which no code changes
NONSENSE = 254
USUAL_CODES = 0.0, 0.5, 1.0
FEWEST_TO_EXPECT_A_DRAW = 2000


def _marks_of(number: float) -> list[int]:
    return [ZERO_MARK + int(2 * number) + spelling for spelling in (0, WITH_FRACTION)]


class Results:
    def __init__(self, codes: tuple[float, ...] | None, tally: Tally) -> None:
        self._are_given, self._tally, self._counts = bool(codes), tally, np.zeros(256, np.int64)
        self._meanings = np.full(256, NONSENSE, np.uint8)
        self._meanings[list(WORD_MARKS.values())] = list(WORD_MARKS)
        for code, result in zip(codes or USUAL_CODES, (BLACK_WINS, DRAW, WHITE_WINS), strict=True):
            self._meanings[_marks_of(code)] = result

    @property
    def _draws(self) -> int:
        return int(self._counts[self._meanings == DRAW].sum())

    def of(self, marks: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """A record's codes, or NONSENSE."""
        self._counts += np.bincount(marks, minlength=256)
        for telling, codes in () if self._are_given else ((-1, "-1,0,1"), (2, "0,1,2")):
            plain, with_fraction = self._counts[_marks_of(telling)]
            # Among real draws, or among numbers that are spelled otherwise, it is only a bad line.
            witnesses = self._draws + (0 if with_fraction else self._counts[WITH_FRACTION : 2 * WITH_FRACTION].sum())
            if plain + with_fraction > witnesses:
                raise TrainerError(
                    f"{self._tally.path}: some results are {telling}, so they look coded as {codes.replace(',', '/')}; "
                    f"if those are White's loss, draw and win, give --resultCodes {codes}"
                )
        return self._meanings[marks]

    def close(self) -> None:
        if (
            not self._are_given
            and not self._draws
            and self._counts[: 2 * WITH_FRACTION].sum() >= FEWEST_TO_EXPECT_A_DRAW
        ):
            self._tally.remark("no result is a draw; if 0 or 1 stands for one, give --resultCodes LOSS,DRAW,WIN")
