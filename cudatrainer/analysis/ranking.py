"""Ranks settings by their validation error over seeds, and says whether the winner's lead exceeds the noise."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudatrainer.analysis.history import History, count_in
from cudatrainer.analysis.measures import aligned, final_window, mean
from cudatrainer.analysis.output import Section, shown, some_of
from cudatrainer.analysis.setups import settings_among
from cudatrainer.analysis.sheets import Numbers

SIGNIFICANCE = 0.05
# The columns of the results table, and what follows the prefix in the name of each one's net.
NETS = {"val_rmse": "", "average_val_rmse": "-average"}


class Entry(NamedTuple):
    label: str
    errors: Numbers  # by seed

    @property
    def mean(self) -> float:
        return float(self.errors.mean())

    @property
    def spread(self) -> float:
        return float(self.errors.std(ddof=1)) if len(self.errors) > 1 else math.nan


def final_errors(run: History) -> dict[str, float]:
    """Of the nets that the run wrote last, by the values of NETS. Empty while it is between two results."""
    results, trained = run.tables["results"], max(run.progress.positions, default=0)
    if not results.keys or results.positions[-1] < trained:
        return {}
    return {net: error for column, net in NETS.items() if math.isfinite(error := float(results[column][-1]))}


def _finished(runs: Sequence[History]) -> dict[int, dict[str, float]]:
    """The final errors of the runs that have reached their --stopAt, or of all if all ended at one point."""
    ends = {index: int(run.tables["results"].positions[-1]) for index, run in enumerate(runs) if final_errors(run)}
    if len(ends) < len(runs) or len(set(ends.values())) > 1:
        goals = [count_in(run.processes[-1], "stopAt") if run.processes else 0 for run in runs]
        ends = {index: end for index, end in ends.items() if 0 < goals[index] <= end}
    return {index: final_errors(runs[index]) for index in ends}


def t_test(t: float, freedom: float) -> float:
    """The two-sided p of Student's t. With t = sqrt(freedom) tan(angle), the density is a power of the cosine."""

    def area_from(start: float) -> float:
        angles = np.linspace(start, math.pi / 2, 2001)
        return float(np.trapezoid(np.abs(np.cos(angles)) ** (freedom - 1), angles))

    return area_from(math.atan(abs(t) / math.sqrt(freedom))) / area_from(0)


def verdict(winner: Entry, second: Entry) -> str:
    """By Welch's test, which lets the two settings differ in their spread."""
    lead = f"{winner.label} leads {second.label} by {second.mean - winner.mean:.6f}"
    if min(len(winner.errors), len(second.errors)) < 2:
        return f"{lead}. The noise is unknown: that takes two seeds of each."
    variances, counts = np.array([(each.spread**2 / len(each.errors), len(each.errors)) for each in (winner, second)]).T
    if not (noise := math.sqrt(variances.sum())):
        return f"{lead}. Their seeds do not differ, so the noise is unknown."
    p = t_test((second.mean - winner.mean) / noise, noise**4 / np.sum(variances**2 / (counts - 1)))
    return f"{lead} +- {noise:.6f}, which {'exceeds' if p < SIGNIFICANCE else 'is within'} the noise (p = {p:.2g})."


class Ranking:
    def __init__(self, runs: Sequence[History]) -> None:
        self._runs, self._errors, self._title = runs, _finished(runs), "Ranking by the final validation error"
        trained = {index: run for index, run in enumerate(runs) if run.progress.keys}
        if len(self._errors) < min(2, len(runs)):
            self._errors = {}
            if window := final_window(list(trained.values())):
                means = map(mean, aligned(list(trained.values()), "val_rmse", window))
                self._errors = {i: {"": m} for i, m in zip(trained, means, strict=True) if math.isfinite(m)}
                self._title = f"Ranking by the smoothed validation error at {window.end:,} positions"
        self.entries = sorted(self._entries(), key=lambda entry: entry.mean)

    def _entries(self) -> Iterator[Entry]:
        for label, runs in settings_among(self._runs):
            for net in NETS.values():
                if errors := [self._errors[run][net] for run in runs if net in self._errors.get(run, {})]:
                    yield Entry(label + " (average)" * bool(net), np.array(errors))

    def sections(self, is_comparable: bool = True) -> list[Section]:
        if not self.entries:
            return []
        rows, best = [["setting", "seeds", "val_rmse", "spread", "behind"]], self.entries[0].mean
        for entry in self.entries:
            behind = f"{entry.mean - best:+.6f}" if entry is not self.entries[0] else ""
            rows.append([entry.label, str(len(entry.errors)), f"{entry.mean:.6f}", shown(entry.spread, ".6f"), behind])
        remarks = [verdict(*self.entries[:2])] if len(self.entries) > 1 else []
        if not is_comparable:
            remarks = ["The validation sets differ, so this order may say nothing about the nets."]
        if left_out := [run.label for index, run in enumerate(self._runs) if index not in self._errors]:
            remarks.append(f"Not ranked, for want of a result: {some_of(left_out)}.")
        return [Section(self._title, rows, remark="\n".join(remarks))]
