"""The factor that makes a data set's scores predict its results on Caissa's curve."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import DRAW, NOT_A_SCORE, UNKNOWN, WHITE_WINS, Records, as_fields

SCORES = np.arange(-32768, 32768)
LOWEST_SCALE, HIGHEST_SCALE = 0.01, 100.0
FEWEST_POSITIONS = 100
SEARCH_ROUNDS, SEARCH_POINTS = 5, 33


class Outcomes:
    """For each score, the positions with a known result and White's points in them."""

    def __init__(self) -> None:
        self._positions, self._points = np.zeros(len(SCORES)), np.zeros(len(SCORES))

    def add(self, records: Records) -> None:
        fields = as_fields(records)
        known = fields["result"] != UNKNOWN
        places = fields["score"][known].astype(np.intp) - SCORES[0]
        np.add.at(self._positions, places, 1.0)
        results = fields["result"][known]
        np.add.at(self._points, places, (results == WHITE_WINS) + 0.5 * (results == DRAW))

    def fit_scale(self) -> float | None:
        """Least squares, like the trainer's loss, to four digits. None if the data does not settle it."""
        used = (self._positions > 0) & (abs(SCORES) < NOT_A_SCORE)
        scores, positions = SCORES[used], self._positions[used]
        if positions.sum() < FEWEST_POSITIONS:
            return None
        means = self._points[used] / positions

        def errors(scales: NDArray[np.float64]) -> NDArray[np.float64]:
            expected = 0.5 + 0.5 * np.tanh(np.outer(scales, scores) * np.log(10) / 800)  # the curve, without overflow
            return ((expected - means) ** 2 * positions).sum(axis=1)

        low, high = LOWEST_SCALE, HIGHEST_SCALE
        for _ in range(SEARCH_ROUNDS):
            scales = np.geomspace(low, high, SEARCH_POINTS)
            best = int(errors(scales).argmin())
            low, high = scales[max(best - 1, 0)], scales[min(best + 1, SEARCH_POINTS - 1)]
        fitted, *at_the_ends = errors(np.array([scales[best], LOWEST_SCALE, HIGHEST_SCALE]))
        return float(f"{scales[best]:.4g}") if fitted < min(at_the_ends) - 1e-9 * positions.sum() else None
