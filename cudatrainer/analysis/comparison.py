"""The report that sets runs side by side. Differences are taken from the first run."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from cudatrainer.analysis import measures
from cudatrainer.analysis.history import History
from cudatrainer.analysis.measures import Window, final_window, mean, median, standard_error
from cudatrainer.analysis.output import Section, shown, some_of
from cudatrainer.analysis.ranking import Ranking
from cudatrainer.analysis.setups import INCIDENTAL, setting_rows, settings_among, validated_alike, validation_warnings
from cudatrainer.analysis.sheets import Numbers
from cudatrainer.runs.tables import TEST_FENS, TEST_LABELS, WEIGHTS_COLUMNS
from cudatrainer.support.text import printable
from cudatrainer.support.values import abbreviated

MOVED_POSITIONS = 5
LAMBDA_SLACK = 0.01
SIDE_BY_SIDE = 4  # runs at most
LOSS_KEYS = "lambdaFade", "loss", "winCurve"  # they change what train_rmse measures
LABELS = dict(zip(TEST_FENS, TEST_LABELS, strict=True))


class Comparison:
    def __init__(self, runs: Sequence[History]) -> None:
        self._runs = runs
        self._trained = [run for run in runs if run.progress.keys]
        self._window = final_window(self._trained)

    def _validation_warnings(self) -> list[str]:
        return list(validation_warnings(self._runs, self._window.end if self._window else None))

    def warnings(self) -> Iterator[str]:
        if self._trained and not self._window:
            yield "the runs have no stretch of positions in common, so each is shown at its own end"
        yield from self._validation_warnings()
        rows, unlike = [row for row in setting_rows(self._trained) if row.key in LOSS_KEYS], dict[str, list[str]]()
        lambdas = [mean(run.progress["lambda"][self._rows(run)]) for run in self._trained]
        for index, run in enumerate(self._trained):
            causes = [row.key for row in rows if row.differs and row.courses[index] != row.courses[0]]
            if abs(lambdas[index] - lambdas[0]) > LAMBDA_SLACK:
                causes.append(f"lambda {lambdas[0]:.3g} and {lambdas[index]:.3g}")
            if causes:
                unlike.setdefault(", ".join(causes), []).append(run.label)
        for cause, labels in unlike.items():
            yield (
                f"{self._trained[0].label} and {some_of(labels)} train on different targets ({cause}): "
                "their training errors are not comparable"
            )

    def ranking(self) -> list[Section]:
        return Ranking(self._runs).sections()

    def settings(self) -> Section:
        rows = [row for row in setting_rows(self._runs) if row.differs]
        if len(self._runs) <= SIDE_BY_SIDE:
            title, header = "Settings that differ", ["setting", *(run.label for run in self._runs)]
            cells = [[row.key, *row.values] for row in rows]
        else:
            title, header = "Settings that differ from the usual", ["runs", "setting", "value", "usual"]
            usual = [(r, r.courses.index(Counter(r.courses).most_common(1)[0][0])) for r in rows]
            cells = [
                [label, row.key, row.values[first], row.values[common]]
                for label, (first, *_) in settings_among(self._runs)
                for row, common in usual
                if row.key not in INCIDENTAL and row.courses[first] != row.courses[common]
            ]
        return Section(title, [header, *cells]) if cells else Section("No recorded setting differs", [])

    def headlines(self) -> list[Section]:
        return [self._errors(column) for column in ("val_rmse", "train_rmse")] if self._trained else []

    def details(self, with_weights: bool) -> list[Section]:
        sections = [self._gaps(), self._speeds(), *([self._weights()] if with_weights else []), self._test_positions()]
        return [section for section in sections if len(section.rows) > 1]

    def _own_window(self, run: History) -> Window:
        window = self._window or final_window([run])
        assert window
        return window

    def _rows(self, run: History) -> slice:
        return self._own_window(run).rows(run)

    def _errors(self, column: str) -> Section:
        subject = "Validation error" if column == "val_rmse" else "Training error"
        groups = validated_alike(self._trained, self._window.end if self._window else None)
        like_the_first = (
            next(group for group in groups if 0 in group) if column == "val_rmse" else range(len(self._trained))
        )
        if self._window:
            values = list(measures.aligned(self._trained, column, self._window))
            first = np.concatenate([run.progress.positions[self._rows(run)] for run in self._trained]).min()
            title = f"{subject} at {self._window.end:,} positions (mean from {first:,} on)"
        else:
            values = [run.progress[column][self._rows(run)] for run in self._trained]
            title = f"{subject} at the end of each run, smoothed"
        rows = [["run", "trained", column, "difference"]]
        for index, run in enumerate(self._trained):
            difference = _difference(values[index] - values[0]) if index and self._window else ""
            difference = difference if index in like_the_first else "on another set"
            rows.append([run.label, f"{run.progress.positions[-1]:,}", shown(mean(values[index]), ".6f"), difference])
        return Section(title, rows)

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
        return Section(f"Weights {_where(points)}", rows, keys=2)

    def _test_positions(self) -> Section:
        points = self._matching_points("test-positions")
        evals = {}
        for fen in points[0][0].tables["test-positions"].subjects if len(points) > 1 else []:
            values = [run.tables["test-positions"].value((positions, fen), "eval") for run, positions in points]
            if np.isfinite(values).all():
                evals[fen] = values
        moved = sorted(evals, key=lambda fen: -np.ptp(evals[fen]))[:MOVED_POSITIONS]
        rows = [[run.label, *(f"{evals[fen][index]:+.0f}" for fen in moved)] for index, (run, _) in enumerate(points)]
        rows.append(["spread", *(f"{np.ptp(evals[fen]):.0f}" for fen in moved)])
        header = ["run", *(LABELS.get(fen, printable(fen)) for fen in moved)]
        return Section(f"Test positions that moved most, {_where(points)}", [header, *rows] if moved else [])


def _difference(values: Numbers) -> str:
    difference, noise = mean(values), standard_error(values)
    if math.isnan(noise):
        return "-" if math.isnan(difference) else f"{difference:+.6f} (noise unknown)"
    return f"{difference:+.6f} +- {noise:.6f}" + (" (within noise)" if 0 < abs(difference) < 2 * noise else "")


def _where(points: Sequence[tuple[History, int]]) -> str:
    if len({positions for _, positions in points}) == 1:
        return f"at {points[0][1]:,} positions"
    if len(points) > SIDE_BY_SIDE:
        return f"at {min(at for _, at in points):,} to {max(at for _, at in points):,} positions"
    return f"at {', '.join(f'{positions:,} ({run.label})' for run, positions in points)} positions"
