"""What a run prints: a live bar on a terminal, plain lines in a log. Warnings go to stderr."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TextIO, cast

from rich.console import Console as RichConsole
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cudatrainer.model import Spread
from cudatrainer.ranks import ALONE, Ranks
from cudatrainer.runs.tables import ProgressRow
from cudatrainer.values import abbreviated
from kernels.common import SPECS, Layers


class _Forgiving:
    """A stream that never fails. A closed pipe, a lost terminal or a full log disk must not end days of training."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        pass


class Console:
    def __init__(self, quiet: bool = False, ranks: Ranks = ALONE) -> None:
        self._quiet, self._warns = quiet or not ranks.leads, ranks.leads
        self._may_draw = ranks.count == 1  # Open MPI gives its ranks terminals even when it writes to a log
        self._bar: Progress | None = None
        self._goal, self._time_left = 1, "time left unknown"

    def say(self, text: str) -> None:
        if not self._quiet:
            _Forgiving(sys.stdout).write(f"{text}\n")

    def warn(self, text: str) -> None:
        if self._warns:
            _Forgiving(sys.stderr).write(f"warning: {text}\n")

    @contextmanager
    def progress(self, positions: int, goal: int) -> Iterator[None]:
        self._goal = max(goal, 1)
        if self._quiet or not (self._may_draw and sys.stdout.isatty()):
            yield
            return
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        terminal = RichConsole(file=cast(TextIO, _Forgiving(sys.stdout)), soft_wrap=True)
        with Progress(*columns, console=terminal, transient=True, redirect_stderr=sys.stderr.isatty()) as self._bar:
            self._bar.add_task("", total=self._goal)
            self.advance(positions)
            yield
        self._bar = None

    def advance(self, positions: int) -> None:
        if self._bar:
            text = f"{abbreviated(positions)} of {abbreviated(self._goal)} positions, {self._time_left}"
            self._bar.update(self._bar.task_ids[0], completed=positions, description=text)

    def report(self, row: ProgressRow, sizes: tuple[int, int], seconds: float, test_evals: Sequence[int]) -> None:
        """`sizes` are the positions of an iteration and of validation; `seconds` is a recent iteration's time."""
        size, validation_size = sizes
        left = timedelta(seconds=round(max(self._goal - row.positions, 0) * seconds / size))
        self._time_left = f"{left} left"
        tasks = {
            "training": (size, row.train_ms),
            "loading": (size, row.loader_ms),
            "validation": (validation_size, row.validation_ms),
        }
        rates = ", ".join(f"{task} {abbreviated(1000 * n / max(ms, 1e-3))}" for task, (n, ms) in tasks.items())
        self.say(
            f"Iteration {row.iteration}: {abbreviated(row.positions)} of {abbreviated(self._goal)} positions "
            f"({min(row.positions / self._goal, 1):.1%}), {self._time_left}\n"
            f"  rate {row.learning_rate:.3g}, lambda {row.score_weight:.3f}, train RMSE {row.train_rmse:.5f}, "
            f"validation {row.val_rmse:.5f} (subset: float {row.val_float_subset_rmse:.5f}, "
            f"packed {row.val_pnn_subset_rmse:.5f})\n"
            f"  positions/s: {abbreviated(size / seconds)} overall; {rates}; "
            f"limited by {max(tasks, key=lambda task: tasks[task][1])}\n"
            f"  test positions: {' '.join(map(str, test_evals))}"
        )

    def weights(self, statistics: Layers[tuple[Spread, Spread]]) -> None:
        for spec, spreads in zip(SPECS, statistics, strict=True):
            weights, biases = ("{:8.4f} to {:7.4f}, mean {:7.4f}, sd {:6.4f}".format(*s) for s in spreads)
            self.say(f"  {spec.name} weights {weights}; biases {biases}")
