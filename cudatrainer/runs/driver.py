"""The iteration loop of one run. It only trains: the tables, the console, the best net and saving listen to it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import Model
from cudatrainer.runs.agreement import agree_on_start
from cudatrainer.runs.console import Console
from cudatrainer.runs.early_best import EarlyBest
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.iterations import Iterations, SharedFailure
from cudatrainer.runs.listeners import BestChoice, ConsoleReport, DataWarnings, StartError
from cudatrainer.runs.loading import layout_at, load_checkpoint
from cudatrainer.runs.neighbours import last_positions
from cudatrainer.runs.planner import Place, Planner
from cudatrainer.runs.run import Run
from cudatrainer.runs.saver import Saver
from cudatrainer.runs.stages import refuse_finished_stage
from cudatrainer.runs.start import Fresh, Start
from cudatrainer.runs.tables import UNRECORDED_ITERATIONS, ProgressTable
from cudatrainer.runs.tensorboard import TensorBoard, summary_writer_type
from cudatrainer.runs.writer import Writer
from cudatrainer.settings import Settings, schedule_positions
from cudatrainer.support.log import log
from cudatrainer.support.ranks import ALONE, Ranks
from cudatrainer.support.values import abbreviated
from cudatrainer.training.iteration import Listener
from cudatrainer.training.loader import Loader
from kernels.spec import ceil_div


class Result(NamedTuple):
    positions: int  # of the whole run; with stages, of the last one that was reached
    iterations: int  # of this call
    val_rmse: float  # of the final packed net
    net: Path
    checkpoint: Path


class Caller(NamedTuple):
    """What whoever drives a run has to say in it."""

    iterations: int | None  # at most
    listeners: Sequence[Listener]
    wants_to_stop: Callable[[], bool]
    has_next_stage: bool  # which will read this one's files by their names


class Driver:
    def __init__(self, asked: Settings, console: Console, ranks: Ranks, place: Place) -> None:
        self._asked, self._folder, self._console, self._ranks = asked, RunFolder(asked.name), console, ranks
        self._place, self._has_run = place, False
        self._trained = 0  # iterations, in all calls
        if asked.tensorboard and ranks.leads:
            summary_writer_type()
        self.run = Run(*agree_on_start(ranks, asked, self._plan), console, ranks)

    def _plan(self) -> tuple[Start, Model]:
        if self._folder.path.exists():
            with self._folder.locked():
                pass  # fail now, not after loading
        self._seen = self._folder.contents()
        start, model = Planner(self._folder, self._console, self._place).plan(self._asked)
        start.check_overwrite()
        if not self._place.stage and not self._asked.overwrite:
            refuse_finished_stage(self._folder)
        return start, model

    def take_over(self, path: Path) -> None:
        if layout_at(path, self.run.architecture) == "pnn":
            raise TrainerError(f"{path}: a packed net is no checkpoint; start from it with Settings(net=...)")
        seen, planner = self._folder.contents(), Planner(self._folder, self._console, self._place)
        checkpoint = load_checkpoint(path, self.run.architecture)
        self._switch_to(*planner.resume(self._asked.changed(net=None), path, checkpoint, None))
        self._seen = seen

    def _switch_to(self, start: Start, model: Model) -> None:
        run = Run(start, model, self._console, ALONE)
        self.run.close()
        self.run, self._has_run = run, False

    @property
    def is_finished(self) -> bool:
        return self.run.settings.stop_at is not None and self.run.positions >= self.run.settings.stop_at

    def train(self, caller: Caller) -> Result:
        if self._has_run and self._folder.file(".ckpt").is_file():
            self.take_over(self._folder.file(".ckpt"))
        elif self._has_run:
            self._switch_to(*self._plan())
        run, folder = self.run, self._folder
        run.start.check_overwrite()
        limit, start_error = self._iteration_limit(caller.iterations), StartError(run)
        caller = caller._replace(iterations=limit, listeners=[start_error, *caller.listeners])
        with run.loader() as loader, self._writer(limit) as writer:
            iterations = self._iterate(loader, writer, caller)
            val_rmse, of_average = run.errors()
            if writer:
                writer.finish()
                writer.held.settle(lambda: caller.has_next_stage and self.is_finished and not caller.wants_to_stop())
        net_file, checkpoint = folder.file(run.architecture.layout.suffix), folder.file(".ckpt")
        average = folder.file(f"-average{net_file.suffix}")
        if writer:
            net_file, checkpoint, average = map(writer.held.file_of, (net_file, checkpoint, average))
        is_behind = self._only_reports() and last_positions(folder.file("-progress.tsv")) > run.positions
        net = run.start.own_source if is_behind or (self._only_reports() and not net_file.exists()) else net_file
        if start_error.rmse is not None:
            self._console.say(f"The run began from a net of validation RMSE {start_error.rmse:.6f}{run.caveat}")
        if run.settings.stop_at is not None and not self.is_finished:
            self._console.say(f"The run ends at {run.settings.stop_at:,} positions; repeat the command to continue it")
        self._console.say(f"Final net: {net}, {run.positions:,} positions, validation RMSE {val_rmse:.6f}{run.caveat}")
        if of_average is not None:
            error = f"validation RMSE {of_average:.6f}{run.caveat}"
            self._console.say(f"Average of {run.network.averaged:,} iterations: {average}, {error}")
        return Result(run.positions, iterations, val_rmse, net_file, checkpoint)

    def _listeners(self, writer: Writer | None, best: EarlyBest, saver: Saver) -> list[Listener]:
        """Saving comes last, so that a checkpoint covers what the others have made of its iteration."""
        run, tables = self.run, list[Listener]()
        if writer:
            tables.append(ProgressTable(writer.tables.progress, writer.attempt, UNRECORDED_ITERATIONS - self._trained))
        if writer and run.settings.tensorboard:
            tables.append(TensorBoard(self._folder, run.positions))
        reports = [ConsoleReport(run, self._console), DataWarnings(run)]
        return [BestChoice(run), best, *tables, *reports, saver]

    @contextmanager
    def _writer(self, limit: int | None) -> Iterator[Writer | None]:
        """Takes the folder, unless this process has nothing to write."""
        run, folder = self.run, self._folder
        if not self._ranks.leads or self._only_reports():
            yield None
            return
        with folder.locked():
            if folder.contents() != self._seen:
                raise TrainerError(f"{folder.path}: another process has changed the folder meanwhile; try again")
            self._has_run = True
            writer = Writer(run.start, folder, self._console, run.training_data.validation)
            if limit != 0 or not run.start.is_saved:
                run.write_settings(folder)
            with writer:
                yield writer

    def _only_reports(self) -> bool:
        """A reached --stopAt may complete the folder's last save, but does not change its recipe or go back."""
        start, stop_at = self.run.start, self.run.settings.stop_at
        is_reached = stop_at is not None and stop_at <= start.positions
        return is_reached and not isinstance(start, Fresh) and start.own_source is not None and not start.is_saved

    def _iteration_limit(self, iterations: int | None) -> int | None:
        settings, positions = self.run.settings, self.run.positions
        if settings.stop_at is None:
            return iterations
        if self.is_finished:
            end = "--stopAt is reached" if self._asked.stop_at == settings.stop_at else "its schedule has ended"
            self._console.say(f"The run is already at {positions:,} positions: {end}")
            if self._asked.stop_at != settings.stop_at:
                self._console.say("To train on, give --resume auto and a longer --trainingLength")
            return 0
        length = schedule_positions(settings)
        if settings.stop_at < length / 10 and settings.lr_schedule != "constant" and not self._trained:
            log.warning(
                f"--stopAt ends the run at {abbreviated(settings.stop_at)} positions, before a tenth of its schedule "
                f"of {abbreviated(length)}, so the rate hardly decays. Set --trainingLength too"
            )
        left = ceil_div(settings.stop_at - positions, settings.iteration_size)
        return left if iterations is None else min(left, iterations)

    def _iterate(self, loader: Loader, writer: Writer | None, caller: Caller) -> int:
        """Returns how many iterations it ran."""
        run, settings, limit = self.run, self.run.settings, caller.iterations
        goal = schedule_positions(settings) if limit is None else run.positions + limit * settings.iteration_size
        best = EarlyBest(run, self._folder, is_asked_for="best_by" in self._asked.given())
        saver = Saver(run, writer, best)
        listeners = [*self._listeners(writer, best, saver), *caller.listeners]
        for listener in listeners:
            listener.begin()
        iterations = Iterations(run, loader, self._console)
        try:
            with self._console.progress(run.positions, goal):
                while iterations.count != limit and not self._must_stop(writer, caller):
                    iteration = iterations.train_one(iterations.count + 1 == limit, saver.is_saved)
                    self._trained += 1
                    for listener in listeners:
                        listener.after(iteration)
            for listener in listeners:
                listener.end()
        except BaseException as error:
            if self._ranks.count == 1 or isinstance(error, SharedFailure):
                self._save_what_is_whole(iterations, saver, writer)
            raise
        finally:
            for listener in listeners:
                listener.close()
        return iterations.count

    def _must_stop(self, writer: Writer | None, caller: Caller) -> bool:
        return any(self._ranks.from_all(caller.wants_to_stop() or (writer is not None and writer.has_failed)))

    def _save_what_is_whole(self, iterations: Iterations, saver: Saver, writer: Writer | None) -> None:
        """After a failure, which stays the error that the caller gets."""
        try:
            iterations.roll_back()
            if self.run.is_whole and iterations.count:
                saver.end()
            if writer:
                writer.finish()
        except Exception as error:
            log.warning(f"while saving after a failure: {error}")
        self._ranks.share(True)  # a rank that ended now would take the leader with it
