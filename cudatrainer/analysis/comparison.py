"""The report that sets runs side by side. Differences are taken from the first run."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cudatrainer.analysis import measures
from cudatrainer.analysis.history import History
from cudatrainer.analysis.measures import Window, final_window, mean, median, standard_error
from cudatrainer.analysis.output import Section, shown
from cudatrainer.analysis.setups import setting_rows, validation_warnings
from cudatrainer.analysis.sheets import Numbers
from cudatrainer.runs.tables import WEIGHTS_COLUMNS
from cudatrainer.support.text import printable
from cudatrainer.support.values import abbreviated

MOVED_POSITIONS = 5
LAMBDA_SLACK = 0.01


class Comparison:
    def __init__(self, runs: Sequence[History]) -> None:
        self._runs = runs
        self._trained = [run for run in runs if run.progress.keys]
        self._window = final_window(self._trained)

    def warnings(self) -> Iterator[str]:
        if self._trained and not self._window:
            yield "the runs have no stretch of positions in common, so each is shown at its own end"
        yield from validation_warnings(self._runs, self._window.end if self._window else None)
        lambdas = [mean(run.progress["lambda"][self._rows(run)]) for run in self._trained]
        for run, value in zip(self._trained[1:], lambdas[1:], strict=True):
            if abs(value - lambdas[0]) > LAMBDA_SLACK:
                yield (
                    f"{self._trained[0].label} and {run.label} train on different targets (lambda {lambdas[0]:.3g} "
                    f"and {value:.3g}): their training errors are not comparable"
                )

    def settings(self) -> Section:
        rows = [[row.key, *row.values] for row in setting_rows(self._runs) if row.differs]
        if not rows:
            return Section("No recorded setting differs", [])
        return Section("Settings that differ", [["setting", *(run.label for run in self._runs)], *rows])

    def headlines(self) -> list[Section]:
        return [self._errors()] if self._trained else []

    def details(self) -> list[Section]:
        sections = [self._gaps(), self._speeds(), self._weights(), self._test_positions()]
        return [section for section in sections if len(section.rows) > 1]

    def _own_window(self, run: History) -> Window:
        window = self._window or final_window([run])
        assert window
        return window

    def _rows(self, run: History) -> slice:
        return self._own_window(run).rows(run)

    def _errors(self) -> Section:
        rows = [[run.label, f"{run.progress.positions[-1]:,}"] for run in self._trained]
        for column in measures.LAGS:
            if self._window:
                values = list(measures.aligned(self._trained, column, self._window))
            else:
                values = [run.progress[column][self._rows(run)] for run in self._trained]
            for index, row in enumerate(rows):
                row.append(shown(mean(values[index]), ".6f"))
                row.append(_difference(values[index] - values[0]) if index and self._window else "")
        title = "Errors at the end of each run, smoothed"
        if self._window:
            first = np.concatenate([run.progress.positions[self._rows(run)] for run in self._trained]).min()
            title = f"Errors at {self._window.end:,} positions (mean from {first:,} on)"
        return Section(title, [["run", "trained", "train_rmse", "difference", "val_rmse", "difference"], *rows])

    def _gaps(self) -> Section:
        rows = [["run", "float", "packed", "gap"]]
        for run in self._trained:
            span = self._rows(run)
            errors = (mean(run.progress[f"val_{net}_subset_rmse"][span]) for net in ("float", "pnn"))
            gap = _difference(measures.quantization_gap(run)[span])
            rows.append([run.label, *(shown(error, ".6f") for error in errors), gap])
        return Section("Quantization gap on the validation subset", rows)

    def _speeds(self) -> Section:
        rows = [["run", "overall", *measures.TASKS, "limited by"]]
        for run in self._trained:
            span = self._rows(run)
            rates = [median(rate[span]) for rate in measures.speeds(run).values()]
            cells = ["-" if math.isnan(rate) else abbreviated(rate) for rate in rates]
            rows.append([run.label, *cells, measures.limiting_task(run, span) or "-"])
        return Section("Speed in positions a second (median)", rows)

    def _matching_points(self, table: str) -> list[tuple[History, int]]:
        """The last rows that lie within an iteration of each other; failing that, those nearest the shortest's end."""
        runs = [run for run in self._runs if run.tables[table].keys]
        if not runs:
            return []
        counts = [np.unique(run.tables[table].positions) for run in runs]
        slack = np.nanmax([1, *(median(run.iteration_sizes()) for run in runs)])
        candidates = [
            [int(each[np.abs(each - target).argmin()]) for each in counts]
            for target in min(counts, key=lambda each: each[-1])[::-1]
        ]
        points = next((points for points in candidates if max(points) - min(points) < slack), candidates[0])
        return list(zip(runs, points, strict=True))

    def _weights(self) -> Section:
        points, columns = self._matching_points("weights"), WEIGHTS_COLUMNS[2:]
        rows = [["layer", "run", *columns]]
        for layer in dict.fromkeys(layer for run, _ in points for layer in run.tables["weights"].subjects):
            for run, positions in points:
                values = (run.tables["weights"].value((positions, layer), column) for column in columns)
                rows.append([printable(layer), run.label, *(shown(value, "+.4f") for value in values)])
        return Section(f"Weights {_where(points)}", rows)

    def _test_positions(self) -> Section:
        points = self._matching_points("test-positions")
        evals = {}
        for fen in points[0][0].tables["test-positions"].subjects if len(points) > 1 else []:
            values = [run.tables["test-positions"].value((positions, fen), "eval") for run, positions in points]
            if np.isfinite(values).all():
                evals[fen] = values
        moved = sorted(evals, key=lambda fen: -np.ptp(evals[fen]))[:MOVED_POSITIONS]
        rows = [[*(f"{v:+.0f}" for v in evals[fen]), f"{np.ptp(evals[fen]):.0f}", printable(fen)] for fen in moved]
        header = [*(run.label for run, _ in points), "spread", "fen"]
        return Section(f"Test positions that moved most, {_where(points)}", [header, *rows])


def _difference(values: Numbers) -> str:
    difference, noise = mean(values), standard_error(values)
    if math.isnan(noise):
        return "-" if math.isnan(difference) else f"{difference:+.6f} (noise unknown)"
    return f"{difference:+.6f} +- {noise:.6f}" + " (within noise)" * (0 < abs(difference) < 2 * noise)


def _where(points: Sequence[tuple[History, int]]) -> str:
    if len({positions for _, positions in points}) == 1:
        return f"at {points[0][1]:,} positions"
    return f"at {', '.join(f'{positions:,} ({run.label})' for run, positions in points)} positions"
