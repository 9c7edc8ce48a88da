"""Trains a sweep's runs, one on each device at a time.

Each is an ordinary training command in a process of its own, so it continues after a kill as any run does, and its
failure costs no other run. The sweep itself remembers only which runs have finished.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import yaml

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.experiments.grid import Sweep
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.identity import anchored, as_text, digest
from cudatrainer.runs.recognition import changes_in
from cudatrainer.runs.settings_file import read_settings_files
from cudatrainer.runs.stages import stages_of
from cudatrainer.settings import OPTIONS, Kind, Settings, schedule_positions
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.log import log
from cudatrainer.support.platforms import shield_from_ctrl_c

Command = Callable[[Sequence[str]], int]  # the command line's `main`
CONFIG, LOG, FINISHED = "config.yaml", "log.txt", "finished"


def _by_flags(given: dict[str, object]) -> dict[str, object]:
    def plain(value: object) -> object:
        if isinstance(value, dict):  # a stage
            return _by_flags(value)
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return {
        OPTIONS[name].flag if name in OPTIONS else name: plain(value)
        for name, value in given.items()
        if value is not None
    }


def _mark_of(settings: Settings) -> str:
    """A hash of all that decides the result. Defaults are left out, so that a new option unmarks no run."""
    names = [name for name, option in OPTIONS.items() if option.kind != Kind.PROCESS or name == "stop_at"]
    stages, usual = [anchored(stage.settings) for stage in stages_of(settings)], anchored(Settings())
    if settings.stages:
        stages = [
            each if each.stop_at is not None else each.changed(stop_at=schedule_positions(each)) for each in stages
        ]
    return digest([{n: as_text(getattr(s, n)) for n in names if getattr(s, n) != getattr(usual, n)} for s in stages])


def _is_marked(settings: Settings) -> bool:
    with suppress(OSError):
        return Path(settings.name, FINISHED).read_bytes().strip() == _mark_of(settings).encode()
    return False


def _has_reached_its_end(settings: Settings) -> bool:
    """A run that a signal has stopped also exits without an error."""
    last = stages_of(settings)[-1].settings
    with suppress(TrainerError, LookupError, ValueError):
        end = read_settings_files(folder := RunFolder(last.name))[-1]["stopAt"]  # as the run has settled it
        return read_summary(folder.file(".ckpt")).positions >= int(end)
    return False


def _require_unchanged(settings: Settings) -> None:
    """Before any run's config is written, so that a refusal changes nothing."""
    for number, stage in enumerate([] if settings.overwrite else stages_of(settings)):
        if changes := changes_in(stage.settings, is_later_stage=number > 0):
            raise TrainerError(
                f"{stage.settings.name} has begun with other settings ({'; '.join(changes)}). Give the sweep another "
                "`name`, try the change as a new trial, or remove that run's folder"
            )


def _train(command: Command, folder: Path, device: str, order_to_stop: Connection) -> None:
    def follow_the_sweep(sweep: BaseProcess) -> None:
        """Windows has no signal that one process could send gently to another, so a pipe tells when to stop."""
        with suppress(EOFError, OSError):
            order_to_stop.recv_bytes()
            signal.raise_signal(signal.SIGTERM)
        sweep.join()
        os._exit(1)  # or this run would still hold its folder and its device when the sweep is begun again

    shield_from_ctrl_c()  # it comes through the sweep alone; a second signal would skip the saving
    threading.Thread(target=follow_the_sweep, args=(multiprocessing.parent_process(),), daemon=True).start()
    with open(folder / LOG, "a", 1, "utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        status = command(["trainCudaNetwork", "--config", os.path.abspath(folder / CONFIG), "--device", device])
    raise SystemExit(status)


class _Job(NamedTuple):
    settings: Settings
    device: str
    process: BaseProcess
    orders: Connection

    def stop(self) -> None:
        with suppress(OSError):  # it has ended
            self.orders.send_bytes(b"stop")


class Sweeper:
    def __init__(self, sweep: Sweep, command: Command) -> None:
        self._sweep, self._command, self._console = sweep, command, Console()
        self._jobs: dict[int, _Job] = {}  # by the process's sentinel
        self.finished = list(filter(_is_marked, sweep.runs))
        self.failed: list[Settings] = []
        self.is_stopping = False

    def stop(self) -> None:
        """The runs finish their iterations and save. Safe in a signal handler."""
        if not self.is_stopping:
            self.is_stopping = True
            for job in list(self._jobs.values()):
                job.stop()

    def run(self) -> None:
        waiting, devices = deque(run for run in self._sweep.runs if not _is_marked(run)), deque(self._sweep.devices)
        with RunFolder(self._sweep.folder).locked():
            for settings in waiting:
                _require_unchanged(settings)
            self._console.say(
                f"{self._sweep.folder}: {len(self.finished)} of {len(self._sweep.runs)} runs are finished"
            )
            try:
                while self._jobs or (waiting and not self.is_stopping):
                    if waiting and devices and not self.is_stopping:
                        self._start(waiting.popleft(), devices.popleft())
                        continue
                    for sentinel in self._ended():
                        devices.append((job := self._jobs.pop(sentinel)).device)
                        self._conclude(job)
            finally:
                for job in self._jobs.values():
                    job.stop()
                    job.process.join()

    def _ended(self) -> set[int]:
        with suppress(InterruptedError):  # on Windows, by Ctrl-C
            return self._jobs.keys() & wait(list(self._jobs))
        return set()

    def _start(self, settings: Settings, device: str) -> None:
        folder = Path(settings.name)
        with file_errors(folder, "write"):
            folder.mkdir(exist_ok=True)
        with atomic_write(folder / CONFIG) as file:
            file.write(yaml.safe_dump(_by_flags(settings.given()), sort_keys=False, default_flow_style=None).encode())
        context = multiprocessing.get_context("spawn")
        theirs, ours = context.Pipe(duplex=False)
        with theirs:
            (process := context.Process(target=_train, args=(self._command, folder, device, theirs))).start()
        self._jobs[process.sentinel] = job = _Job(settings, device, process, ours)
        self._console.say(f"Training {folder.name}" + (f" on {device}" if device != "auto" else ""))
        if self.is_stopping:  # the signal came too early to reach it
            job.stop()

    def _conclude(self, job: _Job) -> None:
        job.process.join()
        job.orders.close()
        folder, status = Path(job.settings.name), job.process.exitcode or 0
        if not status and _has_reached_its_end(job.settings):
            with atomic_write(folder / FINISHED) as file:
                file.write(f"{_mark_of(job.settings)}\n".encode())
            self.finished.append(job.settings)
            self._console.say(f"Finished {folder.name} ({len(self.finished)} of {len(self._sweep.runs)})")
        elif not self.is_stopping:
            self.failed.append(job.settings)
            log.warning(f"{folder.name} has not finished: {_cause(status, folder / LOG)}")


def _cause(status: int, log_file: Path) -> str:
    if status <= 0:
        return f"a signal ended it ({signal.strsignal(-status) if status else 'it has saved'})"
    with suppress(OSError, IndexError), open(log_file, encoding="utf-8", errors="replace") as lines:
        return deque(lines, 1)[0].strip().removeprefix("error: ")
    return f"exit status {status}"
