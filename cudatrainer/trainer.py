"""The public face of training. It takes a recipe through its stages; `runs/driver.py` trains each."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.runs.agreement import led
from cudatrainer.runs.console import Console
from cudatrainer.runs.driver import Caller, Driver, Result
from cudatrainer.runs.export import export_run
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.identity import with_absolute_paths
from cudatrainer.runs.planner import Place
from cudatrainer.runs.stages import Entry, check_ahead, entry_of, stages_of
from cudatrainer.settings import Settings
from cudatrainer.support.interrupts import deferring_interrupt
from cudatrainer.support.outputs import reserve_standard_descriptors
from cudatrainer.support.path_arguments import path_argument
from cudatrainer.support.ranks import ALONE, Ranks
from cudatrainer.training.iteration import Iteration, Listener, Record

__all__ = ["Record", "Result", "Trainer"]

Callback = Callable[[Record], object]


class _Recorder(Listener):
    def __init__(self, history: list[Record], stage: int, callback: Callback | None) -> None:
        self._history, self._stage, self._callback = history, stage, callback

    def after(self, iteration: Iteration) -> None:
        self._history.append(Record.of(iteration, self._stage))
        if self._callback:
            self._callback(self._history[-1])


class Trainer:
    """A training run. Creating it checks all input and loads the weights; only `run` writes to the folder."""

    def __init__(self, settings: Settings, *, quiet: bool = False, _ranks: Ranks | None = None) -> None:
        if not isinstance(settings, Settings):
            raise TrainerError(f"Trainer takes Settings, not {settings!r}; for a config, use Settings.from_config")
        self._is_name_relative = not os.path.isabs(settings.name)
        if _ranks is None:  # unlike the command line, a program may change its working folder
            settings, _ranks = with_absolute_paths(settings), ALONE
        self.history: list[Record] = []  # every iteration that this object has trained
        self._ranks, self._console, self._iterations = _ranks, Console(quiet, _ranks), settings.iterations
        self._stages, self._began_in = stages_of(settings), Path.cwd()
        self._around_stages = RunFolder(settings.name) if settings.stages else None
        self._stopping = self._is_running = False
        self._lock = threading.RLock()
        reserve_standard_descriptors()
        entry = _ranks.share(led(_ranks, self._find_entry)) if settings.stages else Entry(0)
        self._stage, self._outdated = max(entry.number, 1), list(entry.outdated)
        self._announce(self._stage)
        own = self._settings_of(self._stage, entry.architecture) if entry.architecture else self._stages[0].settings
        self._driver = Driver(own, self._console, _ranks, Place(entry.number, entry.is_released))
        run = self._driver.run
        if self._outdated and not settings.overwrite:
            raise TrainerError(
                f"{self._outdated[0].path} has begun already, and {own.name} would now be trained before "
                "it. Use another --name, or --overwrite to train the stages from there on again"
            )
        check_ahead(self._stages[self._stage :], run.architecture, is_released=not run.state.terms)

    def _find_entry(self) -> Entry:
        if self._around_stages and self._around_stages.path.exists():
            with self._around_stages.locked():
                pass  # fail now, not after loading
        return entry_of(self._stages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the device's memory. If another thread is in `run`, that is stopped first."""
        self.stop()
        with self._lock:
            if not self._is_running:  # in a signal handler, the device is still in use
                self._driver.run.close()

    @property
    def positions(self) -> int:
        return self._driver.run.positions

    def stop(self) -> None:
        """Makes `run` finish its iteration, save and return. Safe in a callback, a signal handler or another thread."""
        self._stopping = True

    def export_checkpoint(self, path: str | Path, layout: str = "caissa", *, overwrite: bool = False) -> None:
        """Writes the present state in the layout `caissa` or `circle`, or the engine's file as `pnn`."""
        with self._alone():
            if not self._driver.run.is_whole:
                raise TrainerError("the run was interrupted within an iteration, so its state is not whole")
            stages = [stage.settings for stage in self._stages]
            export_run(self._driver.run, stages, path_argument("path", path), layout, overwrite)

    def import_checkpoint(self, path: str | Path) -> None:
        """Takes over a checkpoint of either layout, as --resume would. If that fails, nothing has changed."""
        with self._alone():
            self._driver.take_over(path_argument("path", path))

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Refuses a call from another thread, or from a signal handler, while the weights may be changing."""
        with ExitStack() as stack:
            if is_locked := self._lock.acquire(blocking=False):
                stack.callback(self._lock.release)
            if not is_locked or self._is_running:
                raise TrainerError("the trainer is busy; call stop(), and wait for run() to return")
            if not self._driver.run.close.alive:
                raise TrainerError("the trainer is closed")
            yield

    def run(self, on_iteration: Callback | None = None) -> Result:
        """Trains until `iterations`, `stop_at` or `stop()`. Calling it again continues the run.

        Whatever it raises, it has first saved the last whole iteration if it could.
        """
        if on_iteration is not None and not callable(on_iteration):
            raise TrainerError(f"on_iteration: expected a function, not {on_iteration!r}")
        with self._alone(), deferring_interrupt(self.stop), self._holding_the_stages():
            try:
                self._is_running = True
                return self._train(on_iteration)
            finally:
                self._is_running = self._stopping = False

    @contextmanager
    def _holding_the_stages(self) -> Iterator[None]:
        if not self._around_stages or not self._ranks.leads:
            yield
            return
        with self._around_stages.locked():
            # The last goes first, so that whatever stage is there follows finished ones.
            while self._outdated:
                folder = self._outdated.pop()
                folder.remove(sorted(folder.files(), key=lambda path: path.suffix == ".txt"))
            yield

    def _as_given(self, path: Path) -> Path:
        is_here = self._is_name_relative and Path.cwd() == self._began_in
        return Path(os.path.relpath(path)) if is_here and path.anchor == self._began_in.anchor else path

    def _train(self, callback: Callback | None) -> Result:
        trained = 0
        while True:
            left = None if self._iterations is None else self._iterations - trained
            recorder = _Recorder(self.history, self._stage, callback)
            result = self._driver.train(
                Caller(left, [recorder], lambda: self._stopping, self._stage < len(self._stages))
            )
            trained += result.iterations
            is_spent = trained > 0 and trained == self._iterations
            is_over = self._stage == len(self._stages) or not self._driver.is_finished or is_spent
            if is_over or any(self._ranks.from_all(self._stopping)):
                net, checkpoint = map(self._as_given, (result.net, result.checkpoint))
                return result._replace(iterations=trained, net=net, checkpoint=checkpoint)
            self._begin_next_stage()

    def _settings_of(self, later_stage: int, architecture: Architecture) -> Settings:
        return self._stages[later_stage - 1].after(self._stages[later_stage - 2], architecture)

    def _begin_next_stage(self) -> None:
        settings = self._settings_of(self._stage + 1, self._driver.run.architecture)
        self._driver.run.close()  # a device may have no room for both
        self._announce(self._stage + 1)
        place = Place(self._stage + 1, is_released=not self._driver.run.state.terms)
        self._driver = Driver(settings, self._console, self._ranks, place)
        self._stage += 1

    def _announce(self, stage: int) -> None:
        if len(self._stages) > 1:
            self._console.say(f"Stage {stage} of {len(self._stages)}: {self._stages[stage - 1].settings.name}")
