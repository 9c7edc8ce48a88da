"""The iteration loop. It only trains: the tables, the console, the choice of the best net and saving listen to it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import layout_of, read_any, write_any
from cudatrainer.nets.model import Model
from cudatrainer.runs.agreement import agree_on_start
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.listeners import BestChoice, ConsoleReport, DataWarnings
from cudatrainer.runs.planner import Planner
from cudatrainer.runs.run import Run
from cudatrainer.runs.saver import Saver
from cudatrainer.runs.start import Fresh, Start
from cudatrainer.runs.tables import ProgressTable
from cudatrainer.runs.writer import Writer
from cudatrainer.settings import Settings
from cudatrainer.support.ranks import ALONE, Ranks
from cudatrainer.training import schedule
from cudatrainer.training.iteration import Iteration, Listener
from cudatrainer.training.loader import Loader
from kernels.spec import ceil_div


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
        """Writes the present state in the layout `caissa` or `circle`, or the engine's file as `pnn`."""
        self._require_open()
        if self._is_mid_iteration:
            raise TrainerError("the run was interrupted within an iteration, so its state is not whole")
        write_any(Path(path), self._run.checkpoint(), layout)

    def import_checkpoint(self, path: str | Path) -> None:
        """Takes over a checkpoint of either layout, as --resume would. If that fails, nothing has changed."""
        path = Path(path)
        if layout_of(path, self._run.architecture) == "pnn":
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
        with run.loader() as loader, self._writer(limit) as writer:
            iterations = self._iterate(loader, self._listeners(writer), limit)
            run.validation.begin()
            val_rmse = run.validation.result().packed
            if writer:
                writer.finish()
        net_file = folder.file(run.architecture.layout.suffix)
        net = run.start.own_source if self._only_reports() else net_file
        self._console.say(f"Final net: {net}, {run.positions:,} positions, validation RMSE {val_rmse:.6f}")
        self._stopping = False
        return Result(run.positions, iterations, val_rmse, net_file, folder.file(".ckpt"))

    def _listeners(self, writer: Writer | None) -> list[Listener]:
        """Saving comes last, so that a checkpoint covers what the others have made of its iteration."""
        run = self._run
        tables = [ProgressTable(writer.tables.progress)] if writer else []
        reports = [ConsoleReport(run, self._console), DataWarnings(run)]
        return [*tables, *reports, BestChoice(run.state, run.settings), Saver(run, writer)]

    @contextmanager
    def _writer(self, limit: int | None) -> Iterator[Writer | None]:
        """Takes the folder, unless this process has nothing to write."""
        run, folder = self._run, self._folder
        if not self._ranks.leads or self._only_reports():
            yield None
            return
        with folder.locked():
            if folder.contents() != self._seen:
                raise TrainerError(f"{folder.path}: another process has changed the folder meanwhile; try again")
            self._has_run = True
            writer = Writer(run.start, folder, self._console)
            if limit != 0 or not run.start.is_saved:
                run.write_settings(folder)
            with writer:
                yield writer

    def _only_reports(self) -> bool:
        """A reached --stopAt may complete the folder's last save, but does not change its recipe or go back."""
        start, stop_at = self._run.start, self._run.settings.stop_at
        is_reached = stop_at is not None and stop_at <= start.positions
        return is_reached and not isinstance(start, Fresh) and start.own_source is not None and not start.is_saved

    def _iteration_limit(self) -> int | None:
        settings = self._run.settings
        limits = [] if settings.iterations is None else [settings.iterations]
        if settings.stop_at is not None:
            limits.append(max(0, ceil_div(settings.stop_at - self.positions, settings.iteration_size)))
            if limits[-1] == 0:
                self._console.say(f"The run is already at {self.positions:,} positions: --stopAt is reached")
        return min(limits, default=None)

    def _iterate(self, loader: Loader, listeners: list[Listener], limit: int | None) -> int:
        """Returns how many iterations it ran."""
        run, settings = self._run, self._run.settings
        whole_schedule = round(settings.training_length * 1e9)
        goal = whole_schedule if limit is None else run.positions + limit * settings.iteration_size
        for listener in listeners:
            listener.begin()
        began, count = time.monotonic(), 0
        with self._console.progress(run.positions, goal):
            while count != limit and not any(self._ranks.from_all(self._stopping)):
                iteration = self._train_iteration(loader, count, count + 1 == limit, began)
                for listener in listeners:
                    listener.after(iteration)
                count += 1
        for listener in listeners:
            listener.end()
        return count

    def _train_iteration(self, loader: Loader, number: int, is_last: bool, began: float) -> Iteration:
        run, settings, state = self._run, self._run.settings, self._run.state
        rate = schedule.learning_rate(settings, run.positions, state.iterations, state.warmup_iterations)
        score_weight = schedule.score_weight(settings, run.positions)
        loader_seconds = loader.busy_seconds

        self._is_mid_iteration = True
        run.validation.begin()
        step = 0
        while step < settings.batches_per_iteration:
            self._console.advance(run.positions + step * settings.batch_size)
            with loader.next_batch() as batch:
                run.network.train(batch, rate)
                step += batch.steps
        errors = run.validation.result()  # while the device works through the last steps
        totals = run.network.finish()

        train_rmse = math.sqrt(totals.squared_error / settings.iteration_size)
        if not math.isfinite(train_rmse + errors.float_subset):
            raise TrainerError(
                f"the loss is NaN or infinite after {run.positions:,} positions; the saved files are left as they were"
            )
        run.check_replicas()
        run.positions += settings.iteration_size
        state.iterations += 1
        state.cursor, self._is_mid_iteration = list(loader.cursor), False
        return Iteration(
            number=number,
            is_last=is_last,
            size=settings.iteration_size,
            positions=run.positions,
            elapsed_s=self._ranks.share(time.monotonic() - began),
            learning_rate=rate,
            score_weight=score_weight,
            train_rmse=train_rmse,
            validation=errors,
            train_ms=totals.train_ms,
            device_ms=totals.device_ms,
            loader_ms=1000 * (loader.busy_seconds - loader_seconds),
            passes=loader.passes,
        )
