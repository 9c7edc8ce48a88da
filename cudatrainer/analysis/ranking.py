"""Ranks settings by their validation error over seeds, and says whether the winner's lead exceeds the noise."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cudatrainer.analysis.history import History, count_in
from cudatrainer.analysis.measures import aligned, final_window, mean
from cudatrainer.analysis.output import Section, shown, some_of
from cudatrainer.analysis.setups import saw_other_data, settings_among, validated_alike, worth_of
from cudatrainer.analysis.sheets import Numbers
from cudatrainer.dataset.hold_out import Worth

SIGNIFICANCE = 0.05
# The columns of the results table, and what follows the prefix in the name of each one's net.
NETS = {"val_rmse": "", "average_val_rmse": "-average"}


class Entry(NamedTuple):
    label: str
    errors: Numbers  # by seed
    first_run: int = 0

    @property
    def mean(self) -> float:
        return float(self.errors.mean())

    @property
    def spread(self) -> float:
        return float(self.errors.std(ddof=1)) if len(self.errors) > 1 else math.nan


def final_errors(run: History) -> dict[str, float]:
    """The errors of the run's last nets, under the values of NETS. It has none while it is between two results."""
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
    """The verdict is that of Welch's test, which lets the two settings differ in their spread."""
    lead = f"{winner.label} leads {second.label} by {second.mean - winner.mean:.6f}"
    if min(len(winner.errors), len(second.errors)) < 2:
        return f"{lead}. The noise is unknown: that takes two seeds of each."
    variances, counts = np.array([(each.spread**2 / len(each.errors), len(each.errors)) for each in (winner, second)]).T
    if not (noise := math.sqrt(variances.sum())):
        return f"{lead}. Their seeds do not differ, so the noise is unknown."
    p = t_test((second.mean - winner.mean) / noise, noise**4 / np.sum(variances**2 / (counts - 1)))
    return f"{lead} +- {noise:.6f}, which {'exceeds' if p < SIGNIFICANCE else 'is within'} the noise (p = {p:.2g})."


class Ranking:
    """Only runs that share a validation set stand in one table."""

    def __init__(self, runs: Sequence[History]) -> None:
        self._runs, self._errors, self._title, end = runs, _finished(runs), "Ranking by the final {}", None
        trained = {index: run for index, run in enumerate(runs) if run.progress.keys}
        if len(self._errors) < min(2, len(runs)):
            self._errors = {}
            if window := final_window(list(trained.values())):
                means = map(mean, aligned(list(trained.values()), "val_rmse", window))
                self._errors = {i: {"": m} for i, m in zip(trained, means, strict=True) if math.isfinite(m)}
                self._title, end = f"Ranking by the smoothed {{}} at {window.end:,} positions", window.end
        groups = ([index for index in group if index in self._errors] for group in validated_alike(runs, end))
        self._groups, self._settings = list(filter(None, groups)), settings_among(runs)
        self.entries = [entry for group in self._groups for entry in self._entries(group)]

    def _entries(self, group: list[int]) -> list[Entry]:
        entries, members = [], set(group)
        for label, runs in self._settings:
            for net in NETS.values():
                if ranked := [run for run in runs if run in members and net in self._errors[run]]:
                    errors = np.array([self._errors[run][net] for run in ranked])
                    is_apart = len(ranked) == 1 and len(self._groups) > 1 and not members.issuperset(runs)
                    own = self._runs[ranked[0]].label if is_apart else label  # its other seeds are in other tables
                    entries.append(Entry(own + (" (average)" if net else ""), errors, ranked[0]))
        return sorted(entries, key=lambda entry: entry.mean)

    def _remarks(self, entries: list[Entry], worth: Worth | None) -> Iterator[str]:
        others = [e.label for e in entries if saw_other_data(self._runs[entries[0].first_run], self._runs[e.first_run])]
        if worth == Worth.TRAINING:
            yield "These errors are of training data, so they favour whatever memorises it, and name no winner."
        elif others:
            yield (
                f"The runs saw other data: it changed between {entries[0].label} and {some_of(others)}, so this order "
                "may be that of the data, not of the settings."
            )
        elif len(entries) > 1:
            yield verdict(*entries[:2])
        if worth == Worth.OPTIMISTIC:
            yield "These errors are optimistic, and most so for a net that memorises. Held-out games would tell."

    def _section(self, group: list[int]) -> Section:
        entries, processes = self._entries(group), self._runs[group[0]].processes
        worth = worth_of(processes[-1]) if processes else None
        rows = [["setting", "seeds", "val_rmse", "spread", "behind"]]
        for entry in entries:
            behind = f"{entry.mean - entries[0].mean:+.6f}" if entry is not entries[0] else ""
            rows.append([entry.label, str(len(entry.errors)), f"{entry.mean:.6f}", shown(entry.spread, ".6f"), behind])
        title = self._title.format("error on training data" if worth == Worth.TRAINING else "validation error")
        remarks = list(self._remarks(entries, worth))
        if len(self._groups) > 1:
            title += f", on validation set {self._groups.index(group) + 1} of {len(self._groups)}"
        if group is self._groups[-1]:
            left_out = [run.label for index, run in enumerate(self._runs) if index not in self._errors]
            remarks += ["The validation sets differ, so each table stands by itself."] if len(self._groups) > 1 else []
            remarks += [f"Not ranked, for want of a result: {some_of(left_out)}."] if left_out else []
        return Section(title, rows, remark="\n".join(remarks))

    def sections(self) -> list[Section]:
        return list(map(self._section, self._groups))
