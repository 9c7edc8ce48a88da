"""Tables for people to read."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from cudatrainer.support.text import COLUMNS, wrapped

WIDEST_PADDING = 72  # one long path must not push every other row off the screen
GAP = "  "
NAMED = 3


class Section(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]  # the first is the header
    keys: int = 1  # how many of the first columns name a row
    remark: str = ""

    def __str__(self) -> str:
        """A table that is too wide goes on below, with its keys again."""
        blocks = (aligned_lines([[row[column] for column in block] for row in self.rows]) for block in self._blocks())
        lines = (GAP + line for block in blocks for line in block)
        return "\n".join([wrapped(self.title), *lines, *map(wrapped, self.remark.splitlines())])

    def _blocks(self) -> Iterator[list[int]]:
        widths, keys = _widths(self.rows), list(range(self.keys))
        block = keys
        for column in range(self.keys, len(widths)):
            if block != keys and sum(len(GAP) + widths[each] for each in (*block, column)) > COLUMNS:
                yield block
                block = keys
            block = [*block, column]
        yield block


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [min(max(map(cell_len, column)), WIDEST_PADDING) for column in zip(*rows, strict=True)]


def aligned_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = _widths(rows)
    return [GAP.join(map(set_cell_size, row, map(max, widths, map(cell_len, row)))).rstrip() for row in rows]


def shown(number: float, spec: str) -> str:
    return "-" if math.isnan(number) else format(number, spec)


def some_of(labels: Sequence[str]) -> str:
    return ", ".join(labels) if len(labels) <= NAMED else f"{labels[0]} (and {len(labels) - 1} more)"
