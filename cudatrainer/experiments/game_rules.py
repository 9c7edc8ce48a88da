"""What a command line can say about an engine's games. This needs no python-chess, so that --help works without it."""

import re
from typing import NamedTuple

from cudatrainer.support import values

MOST_SECONDS = 1e6


class TimeControl(NamedTuple):
    seconds: float
    increment: float = 0
    moves: int = 0  # after each of so many, the clock gets `seconds` again

    def __str__(self) -> str:
        """As in PGN."""
        return f"{self.moves}/" * bool(self.moves) + f"{self.seconds:g}" + f"+{self.increment:g}" * bool(self.increment)


def time_control(text: object) -> TimeControl:
    found = re.fullmatch(r"(?:([1-9][0-9]{0,3})/)?([0-9]*\.?[0-9]+)(?:\+([0-9]*\.?[0-9]+))?", str(text).strip())
    control = found and TimeControl(float(found[2]), float(found[3] or 0), int(found[1] or 0))
    if not control or not 0 < control.seconds <= MOST_SECONDS or control.increment > MOST_SECONDS:
        raise ValueError("seconds and an increment, such as 8+0.08, or moves in seconds, such as 40/10")
    return control


class Streak(NamedTuple):
    """Scores that last, which end a game."""

    score: int
    plies: int
    from_ply: int = 0

    def __str__(self) -> str:
        return ",".join(map(str, self if self.from_ply else self[:2]))


def streak(text: object) -> Streak | None:
    numbers = values.several(values.integer(0, 100_000))(text)
    if numbers and (len(numbers) not in (2, 3) or not numbers[1]):
        raise ValueError("a score, a number of plies and perhaps a first ply, such as 10,10,70; or none")
    return Streak(*numbers) if numbers else None


class Adjudication(NamedTuple):
    win: Streak | None = None  # at least this score for one side
    draw: Streak | None = None  # at most this for either
    lopsided: int | None = None  # a game that begins with a larger score is not played
