"""The iteration loop."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from cudatrainer import schedule
from cudatrainer.dataset.loader import Loader
from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import layout_of, read_any, write_any
from cudatrainer.model import Model
from cudatrainer.ranks import ALONE, Ranks
from cudatrainer.ranks.agreement import agree_on_start
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.run import Run
from cudatrainer.runs.saver import Contributor, Save, Saver
from cudatrainer.runs.start import Planner, Start
from cudatrainer.runs.tables import ProgressRow
from cudatrainer.settings import Settings
from kernels.common import ceil_div

NET_SECONDS = 60  # by time, not by iterations: a fast card would write terabytes a day
REPORT_SECONDS = 10


class Result(NamedTuple):
    positions: int  # of the whole run
    iterations: int  # of this call
    val_rmse: float  # of the final packed net
    net: Path
    checkpoint: Path


class Trainer:
    """A training run. Creating it checks all input and loads the weights; only `run` writes to the folder."""

    def __init__(self, settings: Settings, *, quiet: bool = False, _ranks: Ranks = ALONE) -> None:
        self._asked, self._folder, self._ranks = settings, RunFolder(settings.name), _ranks
        self._console = Console(quiet, _ranks)
        self._stopping = self._has_run = self._is_mid_iteration = False
        self._run = Run(*agree_on_start(_ranks, settings, self._plan), self._console, _ranks)

    def _plan(self) -> tuple[Start, Model]:
        if self._folder.path.exists():
            with self._folder.locked():
                pass  # fail now, not after loading
        self._seen = self._folder.contents()
        start, model = Planner(self._folder, self._console).plan(self._asked)
        start.check_overwrite()
        return start, model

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
        self._require_open()
        if self._is_mid_iteration:
            raise TrainerError("the run was interrupted within an iteration, so its state is not whole")
        write_any(Path(path), self._run.checkpoint(), layout)

    def import_checkpoint(self, path: str | Path) -> None:
        """Takes over a checkpoint of either layout, as --resume would. If that fails, nothing has changed."""
        path = Path(path)
        if layout_of(path) == "pnn":
            raise TrainerError(f"{path}: a packed net is no checkpoint; start from it with Settings(net=...)")
        seen, planner = self._folder.contents(), Planner(self._folder, self._console)
        self._switch_to(*planner.resume(self._asked.changed(net=None), path, read_any(path), None))
        self._seen = seen

    def _switch_to(self, start: Start, model: Model) -> None:
        self._require_open()
        run = Run(start, model, self._console, ALONE)
        self._run.close()
        self._run, self._has_run, self._is_mid_iteration = run, False, False

    def _require_open(self) -> None:
        if not self._run.close.alive:
            raise TrainerError("the trainer is closed")

    def run(self) -> Result:
        """Trains until `iterations`, `stop_at` or `stop()`. Calling it again continues the run."""
        self._require_open()
        if self._has_run and self._folder.file(".ckpt").exists():
            self.import_checkpoint(self._folder.file(".ckpt"))
        elif self._has_run:
            self._switch_to(*self._plan())
        run, folder = self._run, self._folder
        run.start.check_overwrite()
        limit = self._iteration_limit()
        with run.loader() as loader, self._saver(limit) as saver:
            iterations, is_saved = self._iterate(loader, saver, limit)
            val_rmse = self._finish(saver, is_saved)
        self._stopping = False
        return Result(run.positions, iterations, val_rmse, folder.file(".pnn"), folder.file(".ckpt"))

    @contextmanager
    def _saver(self, limit: int | None) -> Iterator[Contributor]:
        run, folder = self._run, self._folder
        with ExitStack() as stack:
            saver = Contributor(run)
            if self._ranks.leads and not self._only_reports():
                stack.enter_context(folder.locked())
                if folder.contents() != self._seen:
                    raise TrainerError(f"{folder.path}: another process has changed the folder meanwhile; try again")
                self._has_run = True
                saver = Saver(run, folder, self._console)
                if limit != 0 or not run.start.is_saved:
                    run.write_settings(folder)
            yield stack.enter_context(saver)

    def _only_reports(self) -> bool:
        """A reached --stopAt may complete the folder's last save, but does not change its recipe or go back."""
        start, stop_at = self._run.start, self._run.settings.stop_at
        is_reached = stop_at is not None and stop_at <= start.positions
        return is_reached and start.resumed and bool(start.own_source) and not (start.is_saved and not start.ahead)

    def _iteration_limit(self) -> int | None:
        settings = self._run.settings
        limits = [] if settings.iterations is None else [settings.iterations]
        if settings.stop_at is not None:
            limits.append(max(0, ceil_div(settings.stop_at - self.positions, settings.iteration_size)))
            if limits[-1] == 0:
                self._console.say(f"The run is already at {self.positions:,} positions: --stopAt is reached")
        return min(limits, default=None)

    def _iterate(self, loader: Loader, saver: Contributor, limit: int | None) -> tuple[int, bool]:
        """Returns how many iterations it ran, and whether the last one's checkpoint is saved."""
        run, settings = self._run, self._run.settings
        goal = (
            round(settings.training_length * 1e9) if limit is None else run.positions + limit * settings.iteration_size
        )
        began, reported_at, saved_at, net_saved_at = time.monotonic(), 0.0, 0.0, 0.0
        iteration, reported, is_saved = 0, 0, run.start.is_saved and not run.start.ahead
        with self._console.progress(run.positions, goal):
            while iteration != limit and not any(self._ranks.from_all(self._stopping)):
                row = self._train_iteration(loader, iteration, began)
                saver.record(row)
                # All ranks go by the leader's clock, since reports and saves need them all.
                iteration, now = iteration + 1, self._ranks.share(row.elapsed_s)
                if iteration in (1, limit) or now - reported_at >= REPORT_SECONDS:
                    sizes = settings.iteration_size, settings.validation_positions
                    self._console.report(row, sizes, (now - reported_at) / (iteration - reported), run.test_evals())
                    reported_at, reported = now, iteration
                run.warn_if_memorising(loader.passes)

                milestone = self._milestone(settings.checkpoint_interval)
                run.state.count_iteration(getattr(row, settings.best_by), ends_interval=milestone is not None)
                is_saved = milestone is not None or now - saved_at >= 60 * settings.save_every
                net_is_due = is_saved or now - net_saved_at >= NET_SECONDS
                evals = run.test_evals() if self._milestone(settings.details_interval) else None
                if net_is_due or evals:
                    trailer = run.state.as_trailer() if is_saved else None
                    saver.save(Save(run.positions, net_is_due, trailer, milestone, evals))
                if net_is_due:
                    net_saved_at = now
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

        self._is_mid_iteration = True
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
        run.check_replicas()
        run.positions += settings.iteration_size
        state.cursor, self._is_mid_iteration = list(loader.cursor), False
        return ProgressRow(
            *(iteration, run.positions, time.monotonic() - began, rate, score_weight),
            *(train_rmse, errors.packed, errors.float_subset, errors.packed_subset),
            *(totals.train_ms, totals.device_ms, 1000 * (loader.busy_seconds - loader_seconds), errors.milliseconds),
        )

    def _finish(self, saver: Contributor, is_saved: bool) -> float:
        run = self._run
        has_details = self._ranks.share(saver.has_details(run.positions))
        trailer = None if is_saved else run.state.as_trailer()
        net_is_due = not is_saved or run.positions == run.start.positions  # an earlier process may have gone further
        saver.save(Save(run.positions, net_is_due, trailer, test_evals=None if has_details else run.test_evals()))
        run.validation.begin()
        errors = run.validation.result()
        saver.wait()
        run.report_damage()
        net = run.start.own_source if self._only_reports() else self._folder.file(".pnn")
        self._console.say(f"Final net: {net}, {run.positions:,} positions, validation RMSE {errors.packed:.6f}")
        return errors.packed
