"""Figures that are derived from the progress rows: smoothed errors, their noise, and speeds."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudatrainer.analysis.history import History
from cudatrainer.analysis.sheets import Numbers

WINDOW_SHARE = 0.02
FEW_ROWS, ENOUGH_ROWS = 3, 10
TASKS = {"training": "train_ms", "loading": "loader_ms", "validation": "validation_ms"}
# How many iterations before its row's `positions` a column was measured.
LAGS = {"train_rmse": 0.5, "val_rmse": 1.0}


class Window(NamedTuple):
    """The positions above `after`, up to and including `end`."""

    after: int
    end: int

    def rows(self, run: History) -> slice:
        return slice(*np.searchsorted(run.progress.positions, self, side="right"))


def final_window(runs: Sequence[History]) -> Window | None:
    """The stretch that ends at the last point that all runs have reached. None if they do not overlap."""
    counts = [run.progress.positions for run in runs]
    if not counts or not all(map(len, counts)):
        return None
    first, last = max(int(each[0]) for each in counts), min(int(each[-1]) for each in counts)
    if first > last:
        return None

    def ending_at(end: int) -> Window:
        # A short run needs a larger share for a noise estimate, but its early rows would hide where it ended.
        reached = [each[each <= end] for each in counts]
        starts = [int(each[-np.clip(len(each) // 5, FEW_ROWS, ENOUGH_ROWS) :][0]) for each in reached]
        return Window(max(first, min(end - int(WINDOW_SHARE * (end - first)), *starts)) - 1, end)

    # Iterations of different sizes may end together rarely or never.
    window, shared = ending_at(last), functools.reduce(np.intersect1d, counts)
    return ending_at(int(shared[-1])) if shared.size and shared[-1] > window.after else window


def mean(values: Numbers) -> float:
    present = values[np.isfinite(values)]
    return float(present.mean()) if present.size else math.nan


def median(values: Numbers) -> float:
    present = values[np.isfinite(values)]
    return float(np.median(present)) if present.size else math.nan


def standard_error(values: Numbers) -> float:
    """Neighbouring iterations resemble each other, so they count as fewer independent samples of the mean."""
    values = values[np.isfinite(values)]
    if len(values) < 3:
        return math.nan
    centred = values - values.mean()
    if not centred.any():
        return 0.0
    correlation = max(float(centred[1:] @ centred[:-1] / (centred @ centred)), 0.0)
    independent = max(len(values) * (1 - correlation) / (1 + correlation), 1.0)
    return float(values.std(ddof=1)) / math.sqrt(independent)


def aligned(runs: Sequence[History], column: str, window: Window) -> Numbers:
    """[run][row]: the column at the rows of the run that has the fewest in the window. The others are interpolated."""
    places = [run.progress.positions - LAGS[column] * np.nan_to_num(run.iteration_sizes()) for run in runs]
    grids = [place[window.rows(run)] for run, place in zip(runs, places, strict=True)]
    grid = min((grid for grid in grids if grid.size), key=len)
    values = np.array(
        [np.interp(grid, at, run.progress[column], np.nan, np.nan) for run, at in zip(runs, places, strict=True)]
    )
    # A row that one run lacks must not count for the others, or the trend would pass for a difference.
    present = np.isfinite(values)
    return values[:, present[present.any(axis=1)].all(axis=0)]


def quantization_gap(run: History) -> Numbers:
    return run.progress["val_pnn_subset_rmse"] - run.progress["val_float_subset_rmse"]


def speeds(run: History) -> dict[str, Numbers]:
    """Positions a second by progress row: overall, and of each task on its own."""
    progress, sizes = run.progress, run.iteration_sizes()
    seconds = np.diff(progress["elapsed_s"], prepend=np.nan)
    seconds[np.diff(progress["iteration"], prepend=np.nan) <= 0] = np.nan  # a new process restarted the clock
    work = {"overall": (np.diff(progress.positions, prepend=0), seconds)}
    scored = np.fmin(run.count_by_row("validationScored"), run.count_by_row("validationPositions"))
    for task, column in TASKS.items():
        work[task] = scored if task == "validation" else sizes, progress[column] / 1000
    return {task: count / np.where(time > 0, time, np.nan) for task, (count, time) in work.items()}


def limiting_task(run: History, rows: slice) -> str | None:
    """The tasks overlap, so the longest sets the pace."""
    times = {task: median(run.progress[column][rows]) for task, column in TASKS.items()}
    return max((task for task in times if times[task] > 0), key=times.__getitem__, default=None)
