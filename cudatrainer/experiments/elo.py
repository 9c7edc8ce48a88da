"""The statistics of a match. Its samples are pairs of games, since the two games of one opening resemble each other."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

PAIR_SCORES = np.linspace(0, 1, 5)  # from two losses to two wins
Z_95 = 1.959964
FEWEST_TOO_MANY, MOST_FAULTY_SHARE = 5, 0.05


def elo_of(score: float) -> float:
    return 400 * math.log10(score / (1 - score)) if 0 < score < 1 else math.copysign(math.inf, score - 0.5)


def score_of(elo: float) -> float:
    return 1 / (1 + 10 ** (-elo / 400))


def are_too_many(faults: int, games: int) -> bool:
    return faults >= FEWEST_TOO_MANY and faults > MOST_FAULTY_SHARE * games


@dataclass
class Standing:
    """From the first net's side."""

    games: list[int] = field(default_factory=lambda: [0] * 3)  # by its half points: lost, drawn, won
    pairs: list[int] = field(default_factory=lambda: [0] * 5)
    faults: Counter[tuple[bool, str]] = field(default_factory=Counter)  # by whether the second side made it, and kind

    @property
    def has_too_many_faults(self) -> bool:
        return are_too_many(self.faults.total(), sum(self.games))

    @property
    def is_void(self) -> bool:
        """An engine may forfeit every game because it has not loaded its net."""
        return self.has_too_many_faults or 2 * self.faults.total() >= sum(self.games)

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
