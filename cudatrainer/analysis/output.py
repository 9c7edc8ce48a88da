"""Tables for people to read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

WIDEST_PADDING = 72  # one long path must not push every other row off the screen


class Section(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]  # the first is the header

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"  {line}" for line in aligned_lines(self.rows))])


def aligned_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [min(max(map(len, column)), WIDEST_PADDING) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shown(number: float, spec: str) -> str:
    return "-" if math.isnan(number) else format(number, spec)
