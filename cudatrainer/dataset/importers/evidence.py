"""Whether a file's labels are for the side that we take them for.

Scores, results and material mostly favour the same side. If one of the labels is the mover's where it should be
White's, or the other way round, it agrees with the others for White to move and contradicts them for Black.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bitboards import Board, pawns
from cudatrainer.board.records import BLACK_WINS, NOT_A_SCORE, WHITE_WINS
from cudatrainer.dataset.importers.entries import Entries, board_of, wide
from cudatrainer.errors import TrainerError
from cudatrainer.support.compile_cache import compiled
from cudatrainer.support.log import log
from kernels.cpu.inlining import inline
from kernels.cpu.simd import popcount

PAIRS = SCORE_AND_RESULT, SCORE_AND_MATERIAL, RESULT_AND_MATERIAL = range(3)
CLEAR_MATERIAL = 2  # pawns
MOST_OF_A_BLOCK = 2048
SURE = 3  # standard deviations
FEWEST_OF_SEVERAL_GAMES = 500  # a single game may be won against all its scores


@inline
def _material(board: Board, side: int) -> int:
    minors, rooks = (board.ones ^ board.twos) & ~board.fours, board.ones & board.twos
    queens = board.fours & ~board.ones
    return (
        popcount(pawns(board) & side)
        + 3 * popcount(minors & side)
        + 5 * popcount(rooks & side)
        + 9 * popcount(queens & side)
    )


@compiled
def _count(entries: Entries, stride: int, counts: NDArray[np.int64]) -> None:
    for index in range(0, len(entries), stride):
        entry = entries[index]
        board, black = board_of(entry), wide(entry.black_to_move)
        lead = _material(board, ~board.black) - _material(board, board.black)
        score, material = wide(entry.score) * (abs(entry.score) < NOT_A_SCORE), lead * (abs(lead) >= CLEAR_MATERIAL)
        result = wide(entry.result == WHITE_WINS) - wide(entry.result == BLACK_WINS)
        for pair, product in enumerate((score * result, score * material, result * material)):
            counts[pair, black, wide(product > 0)] += product != 0


class Votes(NamedTuple):
    against: int
    agreeing: int

    @property
    def share(self) -> float:
        return self.agreeing / max(sum(self), 1)

    @property
    def verdict(self) -> int:
        """1 if they clearly agree, -1 if they clearly contradict, and otherwise 0."""
        lead = self.agreeing - self.against
        is_clear = abs(lead) >= max(SURE * math.sqrt(sum(self)), 0.2 * sum(self), 1)
        return int(np.sign(lead)) * is_clear


class Evidence:
    def __init__(self) -> None:
        self.counts = np.zeros((len(PAIRS), 2, 2), np.int64)  # [pair][Black to move][they agree]

    def add(self, entries: Entries) -> None:
        _count(entries, len(entries) // MOST_OF_A_BLOCK | 1, self.counts)  # an odd stride meets both colours

    def votes(self, pair: int = SCORE_AND_RESULT) -> list[Votes]:
        """With White to move, and with Black."""
        return [Votes(*row) for row in self.counts[pair].tolist()]

    def _shares(self, pair: int) -> str:
        white, black = self.votes(pair)
        return f"{white.share:.0%} of the time with White to move, and {black.share:.0%} with Black"

    def _is_turned(self, pair: int) -> bool:
        return [votes.verdict for votes in self.votes(pair)] == [1, -1]

    def require_consistent(self, place: object, remedy: str = "give") -> None:
        scores, results, both = map(self._is_turned, (SCORE_AND_MATERIAL, RESULT_AND_MATERIAL, SCORE_AND_RESULT))
        if both or scores or results:
            options = ["--scoresFor"] * (scores or not results) + ["--resultsFor"] * results
            pair = SCORE_AND_RESULT if both else SCORE_AND_MATERIAL if scores else RESULT_AND_MATERIAL
            subject = "scores and results" if both else f"{'scores' if scores else 'results'} and material"
            raise TrainerError(
                f"{place}: {subject} agree {self._shares(pair)}, so the labels are for another side than they were "
                f"read for; {remedy} {' and '.join(f'{option} white|mover' for option in options)}"
            )
        pooled = Votes(*self.counts[SCORE_AND_RESULT].sum(axis=0).tolist())
        if pooled.verdict < 0 and sum(pooled) >= FEWEST_OF_SEVERAL_GAMES:
            raise TrainerError(
                f"{place}: scores and results agree only {pooled.share:.0%} of the time; check whose they are, and "
                f"{remedy} --scoresFor, --resultsFor or --resultCodes"
            )

    def warn_if_doubtful(self, place: object) -> None:
        """Warns of too few games to be sure, or of a file that mixes both views."""
        white, black = self.votes()
        spread = math.sqrt(1 / max(sum(white), 1) + 1 / max(sum(black), 1)) / 2
        is_lopsided = min(sum(white), sum(black)) and abs(white.share - black.share) > max(0.15, 4 * spread)
        if is_lopsided or white.verdict == black.verdict == -1:
            log.warning(f"{place}: scores and results agree {self._shares(SCORE_AND_RESULT)}; check --scoresFor")
