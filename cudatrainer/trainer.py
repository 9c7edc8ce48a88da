"""The iteration loop. It only trains: the tables, the console, the choice of the best net and saving listen to it."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import layout_of, read_any, write_any
from cudatrainer.nets.model import Model
from cudatrainer.runs.agreement import agree_on_start
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.iterations import Iterations, SharedFailure
from cudatrainer.runs.listeners import BestChoice, ConsoleReport, DataWarnings
from cudatrainer.runs.planner import Planner
from cudatrainer.runs.run import Run
from cudatrainer.runs.saver import Saver
from cudatrainer.runs.start import Fresh, Start
from cudatrainer.runs.tables import ProgressTable
from cudatrainer.runs.writer import Writer
from cudatrainer.settings import Settings
from cudatrainer.support.interrupts import deferring_interrupt
from cudatrainer.support.log import log
from cudatrainer.support.outputs import reserve_standard_descriptors
from cudatrainer.support.ranks import ALONE, Ranks
from cudatrainer.training.iteration import Listener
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
        self._stopping = self._has_run = self._is_running = False
        self._lock = threading.RLock()
        reserve_standard_descriptors()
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
        """Frees the device's memory. If another thread is in `run`, that is stopped first."""
        self.stop()
        with self._lock:
            if not self._is_running:  # in a signal handler, the device is still in use
                self._run.close()

    @property
    def positions(self) -> int:
        return self._run.positions

    def stop(self) -> None:
        """Makes `run` finish its iteration, save and return. Safe in a signal handler or another thread."""
        self._stopping = True

    def export_checkpoint(self, path: str | Path, layout: str = "caissa") -> None:
        """Writes the present state in the layout `caissa` or `circle`, or the engine's file as `pnn`."""
        with self._alone():
            if not self._run.is_whole:
                raise TrainerError("the run was interrupted within an iteration, so its state is not whole")
            write_any(Path(path), self._run.checkpoint(), layout)

    def import_checkpoint(self, path: str | Path) -> None:
        """Takes over a checkpoint of either layout, as --resume would. If that fails, nothing has changed."""
        with self._alone():
            self._import(Path(path))

    def _import(self, path: Path) -> None:
        if layout_of(path, self._run.architecture) == "pnn":
            raise TrainerError(f"{path}: a packed net is no checkpoint; start from it with Settings(net=...)")
        seen, planner = self._folder.contents(), Planner(self._folder, self._console)
        self._switch_to(*planner.resume(self._asked.changed(net=None), path, read_any(path), None))
        self._seen = seen

    def _switch_to(self, start: Start, model: Model) -> None:
        run = Run(start, model, self._console, ALONE)
        self._run.close()
        self._run, self._has_run = run, False

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Refuses a call from another thread, or from a signal handler, while the weights may be changing."""
        with ExitStack() as stack:
            if is_locked := self._lock.acquire(blocking=False):
                stack.callback(self._lock.release)
            if not is_locked or self._is_running:
                raise TrainerError("the trainer is busy; call stop(), and wait for run() to return")
            if not self._run.close.alive:
                raise TrainerError("the trainer is closed")
            yield

    def run(self) -> Result:
        """Trains until `iterations`, `stop_at` or `stop()`. Calling it again continues the run.

        Whatever it raises, it has first saved the last whole iteration if it could.
        """
        with self._alone(), deferring_interrupt(self.stop):
            try:
                self._is_running = True
                return self._train()
            finally:
                self._is_running = self._stopping = False

    def _train(self) -> Result:
        if self._has_run and self._folder.file(".ckpt").is_file():
            self._import(self._folder.file(".ckpt"))
        elif self._has_run:
            self._switch_to(*self._plan())
        run, folder = self._run, self._folder
        run.start.check_overwrite()
        limit = self._iteration_limit()
        with run.loader() as loader, self._writer(limit) as writer:
            iterations = self._iterate(loader, writer, limit)
            run.validation.begin()
            val_rmse = run.validation.result().packed
            if writer:
                writer.finish()
        net_file = folder.file(run.architecture.layout.suffix)
        net = run.start.own_source if self._only_reports() else net_file
        self._console.say(f"Final net: {net}, {run.positions:,} positions, validation RMSE {val_rmse:.6f}")
        return Result(run.positions, iterations, val_rmse, net_file, folder.file(".ckpt"))

    def _listeners(self, writer: Writer | None, saver: Saver) -> list[Listener]:
        """Saving comes last, so that a checkpoint covers what the others have made of its iteration."""
        run = self._run
        tables = [ProgressTable(writer.tables.progress, writer.attempt)] if writer else []
        reports = [ConsoleReport(run, self._console), DataWarnings(run)]
        return [BestChoice(run.state, run.settings), *tables, *reports, saver]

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
            writer = Writer(run.start, folder, self._console, run.training_data.validation.features)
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

    def _iterate(self, loader: Loader, writer: Writer | None, limit: int | None) -> int:
        """Returns how many iterations it ran."""
        run, settings = self._run, self._run.settings
        whole_schedule = round(settings.training_length * 1e9)
        goal = whole_schedule if limit is None else run.positions + limit * settings.iteration_size
        saver = Saver(run, writer)
        listeners = self._listeners(writer, saver)
        for listener in listeners:
            listener.begin()
        iterations = Iterations(run, loader, self._console)
        try:
            with self._console.progress(run.positions, goal):
                while iterations.count != limit and not self._must_stop(writer):
                    iteration = iterations.train_one(iterations.count + 1 == limit, saver.is_saved)
                    for listener in listeners:
                        listener.after(iteration)
            for listener in listeners:
                listener.end()
        except BaseException as error:
            if self._ranks.count == 1 or isinstance(error, SharedFailure):
                self._save_what_is_whole(iterations, saver, writer)
            raise
        return iterations.count

    def _must_stop(self, writer: Writer | None) -> bool:
        return any(self._ranks.from_all(self._stopping or (writer is not None and writer.has_failed)))

    def _save_what_is_whole(self, iterations: Iterations, saver: Saver, writer: Writer | None) -> None:
        """After a failure, which stays the error that the caller gets."""
        try:
            iterations.roll_back()
            if self._run.is_whole and iterations.count:
                saver.end()
            if writer:
                writer.finish()
        except Exception as error:
            log.warning(f"while saving after a failure: {error}")
        self._ranks.share(True)  # a rank that ended now would take the leader with it
