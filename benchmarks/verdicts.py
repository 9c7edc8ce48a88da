"""The table in which the benchmarks hold their figures against the targets."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Row(NamedTuple):
    subject: str
    rounds: Sequence[float]  # the figure is their median
    target: float | None
    style: str = "{:.2f}x"
    details: str = ""
    is_upper_limit: bool = False

    @property
    def cells(self) -> list[str]:
        figure, shown = statistics.median(self.rounds), self.style.format
        spread = f"{shown(min(self.rounds))} to {shown(max(self.rounds))}" if len(self.rounds) > 1 else ""
        verdict = ""
        if self.target is not None:
            is_met = figure <= self.target if self.is_upper_limit else figure >= self.target
            verdict = f"{shown(self.target)}, {'met' if is_met else 'missed'}"
        return [self.subject, shown(figure), spread, verdict, self.details]


def print_table(headings: str, rows: Iterable[Sequence[str]]) -> None:
    """In Markdown. Each row appears as soon as it has been measured."""
    print(f"| {headings.replace('|', ' | ')} |\n{'| --- ' * (headings.count('|') + 1)}|")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def print_rows(rows: Iterable[Row]) -> None:
    print_table("what|measured|rounds|target|details", (row.cells for row in rows))
