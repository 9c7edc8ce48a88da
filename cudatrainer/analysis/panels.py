"""What the plots show, apart from how it is drawn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.history import History
from cudatrainer.analysis.measures import TASKS, quantization_gap, speeds
from cudatrainer.analysis.sheets import Numbers
from cudatrainer.support.text import printable

MOST_POINTS = 400  # about a panel's width in pixels
NOISY_POINTS = 50  # for figures that jump from row to row


class Curve(NamedTuple):
    run: int
    positions: Numbers
    values: Numbers
    low: Numbers  # of the rows that each point stands for
    high: Numbers
    is_secondary: bool = False


class Panel(NamedTuple):
    title: str
    curves: list[Curve]
    zooms: bool = False  # on the leaders' ends, which the first iterations or a failed run would flatten
    is_logarithmic: bool = False
    is_rate: bool = False
    coincides: bool = False  # runs often have the very same curve


class Group(NamedTuple):
    title: str
    panels: list[Panel]
    columns: int
    height: float = 2.0  # of a panel, in inches


def thinned(run: int, positions: NDArray[np.int64], values: Numbers, points: int = MOST_POINTS) -> list[Curve]:
    """No curve if there are no values. Many rows become their mean and range, so that a spike stays visible."""
    present = np.isfinite(values)
    positions, values = positions[present], values[present]
    if not len(values):
        return []
    starts = np.linspace(0, len(values), min(len(values), points), endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(values))
    x, y = (np.add.reduceat(each.astype(np.float64), starts) / sizes for each in (positions, values))
    return [Curve(run, x, y, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))]


def _over_progress(runs: Sequence[History], values: Callable[[History], Numbers], points: int) -> list[Curve]:
    return [c for index, run in enumerate(runs) for c in thinned(index, run.progress.positions, values(run), points)]


def _column(runs: Sequence[History], column: str) -> list[Curve]:
    return _over_progress(runs, lambda run: run.progress[column], MOST_POINTS)


def _details(runs: Sequence[History], table: str, columns: Sequence[str]) -> dict[str, list[Curve]]:
    """By layer or FEN."""
    curves: dict[str, list[Curve]] = {}
    for index, run in enumerate(runs):
        for subject in run.tables[table].subjects:
            for column in columns:
                for curve in thinned(index, *run.tables[table].series(subject, column)):
                    curves.setdefault(printable(subject), []).append(curve._replace(is_secondary=column[:2] == "b_"))
    return curves


def _errors(runs: Sequence[History]) -> Group:
    panels = [
        Panel("Training RMSE", _column(runs, "train_rmse"), is_logarithmic=True),
        Panel("Validation RMSE", _column(runs, "val_rmse"), is_logarithmic=True),
        Panel("Validation RMSE of the leaders", _column(runs, "val_rmse"), zooms=True),
    ]
    return Group("Errors", panels, 3, 2.8)


def _schedules(runs: Sequence[History]) -> Group:
    panels = [
        Panel("Learning rate", _column(runs, "learning_rate"), is_logarithmic=True, coincides=True),
        Panel("Lambda", _column(runs, "lambda"), coincides=True),
        Panel("Quantization gap: packed minus float RMSE", _over_progress(runs, quantization_gap, NOISY_POINTS)),
    ]
    return Group("Schedules and quantization", panels, 3)


def _speed(runs: Sequence[History]) -> Group:
    def panel(task: str) -> Panel:
        return Panel(task.capitalize(), _over_progress(runs, lambda run: speeds(run)[task], NOISY_POINTS), is_rate=True)

    return Group("Speed in positions a second", list(map(panel, ("overall", *TASKS))), 4, 1.7)


def _weights(runs: Sequence[History]) -> Group:
    ranges = _details(runs, "weights", ("w_min", "w_max", "b_min", "b_max"))
    deviations = _details(runs, "weights", ("w_std", "b_std"))
    panels = [Panel(f"{layer}: smallest and largest", curves) for layer, curves in ranges.items()]
    panels += [Panel(f"{layer}: standard deviation", curves) for layer, curves in deviations.items()]
    return Group("Weights (biases dotted)", panels, 4, 1.5)


def _tests(runs: Sequence[History]) -> Group:
    evals = _details(runs, "test-positions", ("eval",))
    return Group("Test position evals", [Panel(" ".join(fen.split()[:2]), c) for fen, c in evals.items()], 4, 1.1)


GROUPS = {"errors": _errors, "schedules": _schedules, "speed": _speed, "weights": _weights, "tests": _tests}


def make_groups(runs: Sequence[History], names: Sequence[str]) -> list[Group]:
    """Those that have anything to show."""
    groups = (GROUPS[name](runs) for name in dict.fromkeys(names))
    return [group for group in groups if any(panel.curves for panel in group.panels)]
