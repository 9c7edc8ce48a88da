"""The factor that makes a data set's scores predict its results, on the curve that makes a run's targets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import DRAW, NOT_A_SCORE, UNKNOWN, WHITE_WINS, Records, as_fields
from cudatrainer.support.log import log

SCORES = np.arange(-32768, 32768)
IS_A_SCORE = abs(SCORES) < NOT_A_SCORE
LOWEST_SCALE, HIGHEST_SCALE = 0.01, 100.0
FEWEST_POSITIONS = 100
# Caissa's own games fit 1.1. The positions of a game share its result, so it takes a hundred games to tell.
TOLERATED_RATIO, FEWEST_TO_WARN = 1.3, 10_000
CANNOT_FIT = (
    "cannot fit a score scale: there are too few results, or the scores do not predict them; give --scoreScale a number"
)
SEARCH_ROUNDS, SEARCH_POINTS = 5, 33


class Curve(NamedTuple):
    """The expected result of a score x is the mean of the two `sigmoid((x +- offset) / spread)`."""

    spread: float
    offset: float = 0.0

    def expected(self, scores: np.ndarray) -> NDArray[np.float64]:
        if not self.offset:
            return 0.5 + 0.5 * np.tanh(scores / (2 * self.spread))
        return (
            Curve(self.spread).expected(scores - self.offset) + Curve(self.spread).expected(scores + self.offset)
        ) / 2


CAISSAS_CURVE = Curve(400 / np.log(10))
STOCKFISHS_CURVE = Curve(380, 270)  # on which nnue-pytorch makes targets of its scores


class Outcomes:
    """For each score, the positions with a known result and White's points in them."""

    def __init__(self, curve: Curve = CAISSAS_CURVE) -> None:
        self._curve = curve
        self._positions, self._points, self._squares = np.zeros((3, len(SCORES)))

    def add(self, records: Records) -> None:
        fields = as_fields(records)
        lacks_score = (fields["score"] == 0) & (fields["tablebase"] != UNKNOWN)
        known = (fields["result"] != UNKNOWN) & ~lacks_score
        places = fields["score"][known].astype(np.intp) - SCORES[0]
        results = fields["result"][known]
        points = (results == WHITE_WINS) + 0.5 * (results == DRAW)
        np.add.at(self._positions, places, 1.0)
        np.add.at(self._points, places, points)
        np.add.at(self._squares, places, points**2)

    def rmse(self) -> float | None:
        """The error with which the scores predict the results."""
        expected = self._curve.expected(SCORES)
        errors = self._squares + expected * (expected * self._positions - 2 * self._points)
        count = self._positions[IS_A_SCORE].sum()
        return float(np.sqrt(max(errors[IS_A_SCORE].sum(), 0) / count)) if count else None

    def warn_if_misscaled(self, place: object, applied: float) -> None:
        """The scores are those that `applied` has made. Only Caissa's curve is meant to predict the results."""
        can_tell = np.allclose(self._curve, CAISSAS_CURVE) and self._positions.sum() >= FEWEST_TO_WARN
        fitted = self.fit_scale() if can_tell else None
        if fitted and not 1 / TOLERATED_RATIO <= fitted <= TOLERATED_RATIO:
            log.warning(
                f"{place}: the results fit a score scale of {applied * fitted:.3g}, not {applied:g}, so the scores "
                "seem to be in other units than Caissa's; for its nets, give --scoreScale auto, or that number"
            )

    def fit_scale(self) -> float | None:
        """Least squares, like the trainer's loss, to four digits. None if the data does not settle it."""
        used = (self._positions > 0) & IS_A_SCORE
        scores, positions = SCORES[used], self._positions[used]
        if positions.sum() < FEWEST_POSITIONS:
            return None
        means = self._points[used] / positions

        def errors(scales: NDArray[np.float64]) -> NDArray[np.float64]:
            return ((self._curve.expected(np.outer(scales, scores)) - means) ** 2 * positions).sum(axis=1)

        low, high = LOWEST_SCALE, HIGHEST_SCALE
        for _ in range(SEARCH_ROUNDS):
            scales = np.geomspace(low, high, SEARCH_POINTS)
            best = int(errors(scales).argmin())
            low, high = scales[max(best - 1, 0)], scales[min(best + 1, SEARCH_POINTS - 1)]
        fitted, *at_the_ends = errors(np.array([scales[best], LOWEST_SCALE, HIGHEST_SCALE]))
        return float(f"{scales[best]:.4g}") if fitted < min(at_the_ends) - 1e-9 * positions.sum() else None
