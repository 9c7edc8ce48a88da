"""The generalized SPRT on pairs of games, which Michel Van den Bergh worked out for fishtest.

Each hypothesis stands for the likeliest distribution of a pair's five outcomes that has its Elo. Normalized Elo is the
lead in the mean score over a game's standard deviation, so a test takes as many games however drawish they are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.experiments.elo import PAIR_SCORES, score_of

ERROR = 0.05  # the chance of accepting either hypothesis when the other holds
BOUND = math.log((1 - ERROR) / ERROR)
NORMALIZED, LOGISTIC = MODELS = "normalized", "logistic"
NORMALIZED_PER_DEVIATION = 800 / math.log(10) / math.sqrt(2)  # of a pair
UNSEEN = 1e-3  # pairs; an outcome that has not occurred is still possible
TANGENTS, REFINEMENTS, NEWTON_STEPS = 63, 3, 100

Shares = NDArray[np.float64]


def _nearest_with_mean_zero(shares: Shares, values: Shares) -> Shares:
    """For each row of values. The likeliest is `shares / (1 + x * values)`, for the one x at which its mean is zero."""
    low, high = -1 / values.max(-1, keepdims=True), -1 / values.min(-1, keepdims=True)
    x = np.zeros_like(low)
    for _ in range(NEWTON_STEPS):
        terms = values / (1 + x * values)
        mean = (terms @ shares)[..., None]
        if (is_found := np.abs(mean) < 1e-9).all():
            break
        low, high = np.where(mean > 0, x, low), np.where(mean > 0, high, x)
        newton = x + mean / (terms**2 @ shares)[..., None]
        x = np.where(is_found, x, np.where((low < newton) & (newton < high), newton, (low + high) / 2))
    return shares / (1 + x * values)


def _with_normalized_elo(shares: Shares, elo: float) -> Shares:
    """The distributions of this Elo lie on a curved surface, so this searches among its tangents, by their deviation.

    Seen from the surface's hollow side, the nearest point is on the nearest tangent. From the other, on the farthest.
    Following the slope instead would diverge in a one-sided match.
    """
    lead = elo / NORMALIZED_PER_DEVIATION
    least, most = max(abs(lead) / 4 / (1 + lead**2), 1e-4), 0.5 / math.hypot(1, lead)  # that five outcomes allow
    for _ in range(REFINEMENTS):
        deviations = np.geomspace(least, most, TANGENTS + 2)
        tried = deviations[1:-1, None]
        offsets = (PAIR_SCORES - 0.5) / tried - lead
        values = offsets + lead * (1 - offsets**2) / 2
        found = _nearest_with_mean_zero(shares, values)
        best = int(np.argmax(np.sign(lead * values @ shares) * (np.log(shares / found) @ shares)))
        least, most = deviations[best], deviations[best + 2]
    return found[best]


class Sprt(NamedTuple):
    elo0: float
    elo1: float
    model: str = NORMALIZED

    def _likeliest(self, shares: Shares, elo: float) -> Shares:
        if self.model == LOGISTIC:
            return _nearest_with_mean_zero(shares, PAIR_SCORES - score_of(elo))
        return _with_normalized_elo(shares, elo)

    def log_likelihood_ratio(self, pairs: Sequence[int]) -> float:
        counts = np.maximum(pairs, UNSEEN)
        lower, higher = (self._likeliest(counts / counts.sum(), elo) for elo in (self.elo0, self.elo1))
        return float(counts @ np.log(higher / lower))

    def accepted(self, pairs: Sequence[int]) -> int | None:
        """0 or 1 for the hypothesis that it has settled on, if it has."""
        ratio = self.log_likelihood_ratio(pairs)
        return int(ratio > 0) if abs(ratio) >= BOUND else None
