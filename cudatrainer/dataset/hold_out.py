"""Which of a run's data is kept from training, so that validation can score it. `splitting.py` applies the rule."""

from dataclasses import dataclass
from enum import StrEnum

VALIDATION_FOLDER = "validation"  # within a data folder
KEYS = 1 << 32
FEWEST_POSITIONS = 10_000  # a smaller set has none to spare
MOST_KEYED_BY_PAWNS = 100_000_000  # a net memorises little of a larger set
LARGEST_SHARE, SMALLEST_SHARE, ENOUGH_POSITIONS = 0.03, 0.004, 300_000


def share_of(positions: int) -> float:
    return min(max(ENOUGH_POSITIONS / positions, SMALLEST_SHARE), LARGEST_SHARE)


class Worth(StrEnum):
    """What a validation error is worth, as the settings file spells it."""

    HELD_OUT = "held-out"
    OPTIMISTIC = "optimistic"
    TRAINING = "training"


class Rule(StrEnum):
    NOTHING = "nothing"  # --validationData gives the set, or the data is too small to have one
    FOLDER = "folder"
    PAWNS = "pawns"  # records without games are keyed by their pawns
    POSITIONS = "positions"  # or each by itself


@dataclass(frozen=True)
class HoldOut:
    """A position is held out if its key is below `threshold` and not `common`. Keys come from the content alone."""

    rule: Rule = Rule.NOTHING
    threshold: int = 0
    by_games: bool = False  # in a format that has games, a position has its game's key
    common: tuple[int, ...] = ()
    was_trained_on: bool = False  # by the run that the first weights come from, as far as is known

    @property
    def share(self) -> float:
        return self.threshold / KEYS
