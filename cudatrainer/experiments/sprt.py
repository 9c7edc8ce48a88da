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
REFINEMENTS, NEWTON_STEPS = 20, 100

Shares = NDArray[np.float64]


def _nearest_with_mean_zero(shares: Shares, values: Shares) -> Shares:
    """The likeliest one is `shares / (1 + x * values)`, for the one x at which its mean is zero."""
    low, high, x = -1 / values.max(), -1 / values.min(), 0.0
    for _ in range(NEWTON_STEPS):
        terms = values / (1 + x * values)
        mean = shares @ terms
        low, high = (x, high) if mean > 0 else (low, x)
        if abs(mean) < 1e-12:
            break
        newton = float(x + mean / (shares @ terms**2))
        x = newton if low < newton < high else (low + high) / 2
    return shares / (1 + x * values)


def _with_normalized_elo(shares: Shares, elo: float) -> Shares:
    """The deviation depends on the distribution, so each round takes the tangent at the last one's."""
    lead, found = elo / NORMALIZED_PER_DEVIATION, np.full(len(shares), 1 / len(shares))
    for _ in range(REFINEMENTS):
        squares = (PAIR_SCORES - found @ PAIR_SCORES) ** 2
        deviation, before = math.sqrt(found @ squares), found
        found = _nearest_with_mean_zero(shares, PAIR_SCORES - 0.5 - lead * (deviation + squares / deviation) / 2)
        if np.abs(found - before).max() < 1e-9:
            break
    return found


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
