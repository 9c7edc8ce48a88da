"""What the plots show, apart from how it is drawn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.history import History
from cudatrainer.analysis.lineage import head_starts
from cudatrainer.analysis.measures import TASKS, quantization_gap, speeds
from cudatrainer.analysis.sheets import Numbers, Sheet
from cudatrainer.runs.tables import TEST_FENS, TEST_LABELS
from cudatrainer.support.text import printable

MOST_POINTS = 400  # about a panel's width in pixels
NOISY_POINTS = 50  # for figures that jump from row to row
AT_THE_ONLY_ROW = "at each run's only row; a smaller --detailsInterval gives curves"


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
    subjects: Sequence[str] = ()  # if given, a curve is bars from `low` to `high`, and its positions index these


class Group(NamedTuple):
    title: str
    panels: list[Panel]
    columns: int
    height: float = 2.0  # of a panel, in inches
    caption: str = "over positions trained"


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
    """The curves of each layer or FEN."""
    curves: dict[str, list[Curve]] = {}
    for index, run in enumerate(runs):
        for subject in run.tables[table].subjects:
            for column in columns:
                for curve in thinned(index, *run.tables[table].series(subject, column)):
                    curves.setdefault(printable(subject), []).append(curve._replace(is_secondary=column[:2] == "b_"))
    return curves


def _has_no_course(runs: Sequence[History], table: str) -> bool:
    """A run that is shorter than its --detailsInterval writes only one row for each layer or FEN."""
    return all(len(np.unique(run.tables[table].positions)) <= 1 for run in runs)


def _bars(title: str, spans: Sequence[dict[str, tuple[float, float]]]) -> Panel:
    """Takes for each run the two ends of each subject's bar."""
    subjects = list(dict.fromkeys(name for each in spans for name, ends in each.items() if np.isfinite(ends).all()))
    curves = []
    for run, each in enumerate(spans):
        if rows := [(place, *each[name]) for place, name in enumerate(subjects) if name in each]:
            places, low, high = np.array(rows, float).T
            curves.append(Curve(run, places, high, low, high))
    return Panel(title, curves, subjects=list(map(printable, subjects)))


def _weight_bars(runs: Sequence[History]) -> Group:
    def spans(sheet: Sheet, low: str | None, high: str) -> dict[str, tuple[float, float]]:
        return {
            f"{key[1]} {kind}": (
                sheet.value(key, f"{kind[0]}_{low}") if low else 0,
                sheet.value(key, f"{kind[0]}_{high}"),
            )
            for key in sheet.keys
            for kind in ("weights", "biases")
        }

    sheets = [run.tables["weights"] for run in runs]
    ranges = _bars("From the smallest to the largest", [spans(sheet, "min", "max") for sheet in sheets])
    deviations = _bars("Standard deviation", [spans(sheet, None, "std") for sheet in sheets])
    return Group("Weights", [ranges, deviations], 2, caption=AT_THE_ONLY_ROW)


def _test_bars(runs: Sequence[History]) -> Group:
    names, sheets = dict(zip(TEST_FENS, TEST_LABELS, strict=True)), (run.tables["test-positions"] for run in runs)
    evals = [{names.get(key[1], key[1]): (0.0, sheet.value(key, "eval")) for key in sheet.keys} for sheet in sheets]
    return Group("Test position evals", [_bars("Eval", evals)], 1, 2.4, AT_THE_ONLY_ROW)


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
    if _has_no_course(runs, "weights"):
        return _weight_bars(runs)
    ranges = _details(runs, "weights", ("w_min", "w_max", "b_min", "b_max"))
    deviations = _details(runs, "weights", ("w_std", "b_std"))
    panels = [Panel(f"{layer}: smallest and largest", curves) for layer, curves in ranges.items()]
    panels += [Panel(f"{layer}: standard deviation", curves) for layer, curves in deviations.items()]
    return Group("Weights (biases dotted)", panels, 4, 1.5)


def _tests(runs: Sequence[History]) -> Group:
    if _has_no_course(runs, "test-positions"):
        return _test_bars(runs)
    evals = _details(runs, "test-positions", ("eval",))
    return Group("Test position evals", [Panel(" ".join(fen.split()[:2]), c) for fen, c in evals.items()], 4, 1.1)


GROUPS = {"errors": _errors, "schedules": _schedules, "speed": _speed, "weights": _weights, "tests": _tests}


def _end_to_end(panel: Panel, starts: Sequence[int]) -> Panel:
    if panel.subjects:
        return panel._replace(curves=sorted(panel.curves, key=lambda curve: starts[curve.run]))
    return panel._replace(curves=[c._replace(positions=c.positions + starts[c.run]) for c in panel.curves])


def make_groups(runs: Sequence[History], names: Sequence[str]) -> list[Group]:
    """Those that have anything to show. A later stage is drawn from where the one before it ends."""
    groups, starts = (GROUPS[name](runs) for name in dict.fromkeys(names)), head_starts(runs)
    return [
        group._replace(panels=[_end_to_end(panel, starts) for panel in group.panels])
        for group in groups
        if any(panel.curves for panel in group.panels)
    ]
