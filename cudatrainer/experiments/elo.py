"""The statistics of a match. Its samples are pairs of games, since the two games of one opening resemble each other."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

PAIR_SCORES = np.linspace(0, 1, 5)  # from two losses to two wins
Z_95 = 1.959964
SPRT_ERROR = 0.05  # the chance of accepting either hypothesis when the other holds
SPRT_BOUND = math.log((1 - SPRT_ERROR) / SPRT_ERROR)


class Hypotheses(NamedTuple):
    elo0: float
    elo1: float


def elo_of(score: float) -> float:
    return 400 * math.log10(score / (1 - score)) if 0 < score < 1 else math.copysign(math.inf, score - 0.5)


def score_of(elo: float) -> float:
    return 1 / (1 + 10 ** (-elo / 400))


@dataclass
class Standing:
    """From the first net's side."""

    games: list[int] = field(default_factory=lambda: [0] * 3)  # by its half points: lost, drawn, won
    pairs: list[int] = field(default_factory=lambda: [0] * 5)

    def add(self, *half_points: int) -> None:
        for each in half_points:
            self.games[each] += 1
        self.pairs[sum(half_points)] += 1

    @property
    def score(self) -> float:
        return float(np.average(PAIR_SCORES, weights=self.pairs))

    @property
    def _variance(self) -> float:
        """One imagined pair, spread over all outcomes, keeps a few equal pairs from making `score` look certain."""
        weights = np.add(self.pairs, 1 / len(self.pairs))
        return float(np.average((PAIR_SCORES - self.score) ** 2, weights=weights)) / sum(self.pairs)

    def interval(self) -> tuple[float, float]:
        margin = Z_95 * math.sqrt(self._variance)
        return elo_of(self.score - margin), elo_of(self.score + margin)

    def log_likelihood_ratio(self, hypotheses: Hypotheses) -> float:
        """Weighs elo1 against elo0, with the score taken as normally distributed."""
        low, high = map(score_of, hypotheses)
        return ((self.score - low) ** 2 - (self.score - high) ** 2) / (2 * self._variance)

    def accepted(self, hypotheses: Hypotheses) -> float | None:
        """The Elo of the hypothesis that the SPRT has settled on, if it has."""
        ratio = self.log_likelihood_ratio(hypotheses)
        return hypotheses.elo1 if ratio >= SPRT_BOUND else hypotheses.elo0 if ratio <= -SPRT_BOUND else None
