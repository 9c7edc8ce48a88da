"""The iteration loop."""

import math
import time
from pathlib import Path
from typing import NamedTuple, Self

from cudatrainer import schedule
from cudatrainer.dataset.loader import Loader
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import layout_of, read_any, write_any
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.run import Run
from cudatrainer.runs.saver import Save, Saver
from cudatrainer.runs.start import Planner
from cudatrainer.runs.tables import ProgressRow
from cudatrainer.settings import Settings
from kernels.common import ceil_div

FIRST_RECORDED_ITERATION = 2
ITERATIONS_PER_NET = 50
REPORT_SECONDS = 10


class Result(NamedTuple):
    positions: int  # of the whole run
    iterations: int  # of this call
    val_rmse: float  # of the final packed net
    net: Path
    checkpoint: Path


class Trainer:
    """A training run. Creating it checks all input and loads the weights; only `run` writes to the folder."""

    def __init__(self, settings: Settings, *, quiet: bool = False) -> None:
        self._asked, self._console, self._folder = settings, Console(quiet), RunFolder(settings.name)
        self._stopping = False
        if self._folder.path.exists():
            with self._folder.locked():
                pass  # fail now, not after loading
        self._seen = self._folder.contents()
        start, model = Planner(self._folder, self._console).plan(settings)
        start.check_overwrite()
        self._run, self._has_run = Run(start, model, self._console), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the device's memory."""
        self._run.close()

    @property
    def positions(self) -> int:
        return self._run.positions

    def stop(self) -> None:
        """Makes `run` finish its iteration, save and return. Safe in a signal handler or another thread."""
        self._stopping = True

    def export_checkpoint(self, path: str | Path, layout: str = "caissa") -> None:
        """Writes the present state in the layout `caissa` or `circle`, or its net as `pnn`."""
        write_any(Path(path), self._run.checkpoint(), layout)

    def import_checkpoint(self, path: str | Path) -> None:
        """Takes over a checkpoint of either layout, as --resume would. If that fails, nothing has changed."""
        path = Path(path)
        if layout_of(path) == "pnn":
            raise TrainerError(f"{path}: a packed net is no checkpoint; start from it with Settings(net=...)")
        seen, planner = self._folder.contents(), Planner(self._folder, self._console)
        run = Run(*planner.resume(self._asked.changed(net=None), path, read_any(path), None), self._console)
        self._run.close()
        self._run, self._seen, self._has_run = run, seen, False

    def run(self) -> Result:
        """Trains until `iterations`, `stop_at` or `stop()`. Calling it again continues the run."""
        if self._has_run:
            self.import_checkpoint(self._folder.file(".ckpt"))
        run, folder = self._run, self._folder
        run.start.check_overwrite()
        limit = self._iteration_limit()
        with (
            run.supply.loader(run.ring, run.device.loader_threads, run.positions, Cursor(*run.state.cursor)) as loader,
            folder.locked(),
        ):
            if folder.contents() != self._seen:
                raise TrainerError(f"{folder.path}: another process has changed the folder meanwhile; try again")
            self._has_run = True
            saver = Saver(folder, run.network, run.start, self._console)
            if limit != 0 or not run.start.is_saved:
                run.write_settings(folder)
            with saver:
                iterations, is_saved = self._iterate(loader, saver, limit)
                val_rmse = self._finish(saver, is_saved)
        self._stopping = False
        return Result(run.positions, iterations, val_rmse, folder.file(".pnn"), folder.file(".ckpt"))

    def _iteration_limit(self) -> int | None:
        settings = self._run.settings
        limits = [] if settings.iterations is None else [settings.iterations]
        if settings.stop_at is not None:
            limits.append(max(0, ceil_div(settings.stop_at - self.positions, settings.iteration_size)))
            if limits[-1] == 0:
                self._console.say(f"The run is already at {self.positions:,} positions: --stopAt is reached")
        return min(limits, default=None)

    def _iterate(self, loader: Loader, saver: Saver, limit: int | None) -> tuple[int, bool]:
        """Returns how many iterations it ran, and whether the last one's checkpoint is saved."""
        run, settings = self._run, self._run.settings
        goal = (
            round(settings.training_length * 1e9) if limit is None else run.positions + limit * settings.iteration_size
        )
        began = reported_at = saved_at = time.monotonic()
        iteration, reported, is_saved = 0, 0, run.start.is_saved and not run.start.ahead
        with self._console.progress(run.positions, goal):
            while iteration != limit and not self._stopping:
                row = self._train_iteration(loader, iteration, began)
                saver.check()
                if iteration >= FIRST_RECORDED_ITERATION:
                    saver.tables.progress.append(row.positions, [row.cells()])
                iteration, now = iteration + 1, time.monotonic()
                if iteration in (1, limit) or now - reported_at >= REPORT_SECONDS:
                    sizes = settings.iteration_size, settings.validation_positions
                    self._console.report(row, sizes, (now - reported_at) / (iteration - reported), run.test_evals())
                    reported_at, reported = now, iteration
                run.warn_if_memorising(loader.passes)

                milestone = self._milestone(settings.checkpoint_interval)
                run.state.count_iteration(getattr(row, settings.best_by), ends_interval=milestone is not None)
                is_saved = milestone is not None or now - saved_at >= 60 * settings.save_every
                net_is_due = is_saved or iteration % ITERATIONS_PER_NET == 0
                evals = run.test_evals() if self._milestone(settings.details_interval) else None
                if net_is_due or evals:
                    trailer = run.state.as_trailer() if is_saved else None
                    saver.save(Save(run.positions, net_is_due, trailer, milestone, evals))
                if is_saved:
                    saved_at = now
        return iteration, is_saved

    def _milestone(self, interval: int) -> int | None:
        """The highest multiple of `interval` that the last iteration reached, if any."""
        milestone = self.positions - self.positions % interval
        return milestone if milestone > self.positions - self._run.settings.iteration_size else None

    def _train_iteration(self, loader: Loader, iteration: int, began: float) -> ProgressRow:
        run, settings, state = self._run, self._run.settings, self._run.state
        rate = schedule.learning_rate(settings, run.positions, state.iterations, state.warmup_iterations)
        score_weight = schedule.score_weight(settings, run.positions)
        loader_seconds = loader.busy_seconds

        run.validation.begin()
        for step in range(settings.batches_per_iteration):
            with loader.next_batch() as batch:
                run.network.train(batch, rate)
            self._console.advance(run.positions + step * settings.batch_size)
        errors = run.validation.result()  # while the device works through the last steps
        totals = run.network.finish()

        train_rmse = math.sqrt(totals.squared_error / settings.iteration_size)
        if not math.isfinite(train_rmse + errors.float_subset):
            raise TrainerError(
                f"the loss is NaN or infinite after {run.positions:,} positions; the saved files are left as they were"
            )
        run.positions += settings.iteration_size
        state.cursor = list(loader.cursor)
        return ProgressRow(
            *(iteration, run.positions, time.monotonic() - began, rate, score_weight),
            *(train_rmse, errors.packed, errors.float_subset, errors.packed_subset),
            *(totals.train_ms, totals.device_ms, 1000 * (loader.busy_seconds - loader_seconds), errors.milliseconds),
        )

    def _finish(self, saver: Saver, is_saved: bool) -> float:
        run = self._run
        saver.wait()
        has_details = not any(table.lacks(run.positions) for table in saver.tables[1:])
        trailer = None if is_saved else run.state.as_trailer()
        saver.save(Save(run.positions, net=True, run=trailer, test_evals=None if has_details else run.test_evals()))
        run.validation.begin()
        errors = run.validation.result()
        saver.wait()
        run.report_damage()
        self._console.say(
            f"Final net: {self._folder.file('.pnn')}, {run.positions:,} positions, validation RMSE {errors.packed:.6f}"
        )
        return errors.packed
