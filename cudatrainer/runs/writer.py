"""Writes a run's nets, checkpoints and detail rows, in the background and in an order that a crash cannot spoil.

Tables are synced before the checkpoint that covers them, and nets are named before checkpoints. So whatever
checkpoint a run resumes from, all that belongs before it is there, and all that comes after is made again.
"""

import math
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from cudatrainer.errors import OverflowingValue, TrainerError
from cudatrainer.formats.checkpoint import Checkpoint, write_checkpoint
from cudatrainer.formats.pnn import read_net, write_net
from cudatrainer.nets.model import PackedNet, can_overflow, check_fits
from cudatrainer.nets.summaries import summarise
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import MILESTONE, RunFolder, milestone_of
from cudatrainer.runs.repair import repair
from cudatrainer.runs.start import Start
from cudatrainer.runs.state import RunState
from cudatrainer.runs.tables import TEST_FENS, Tables
from cudatrainer.support.atomic import atomic_link, replacing
from cudatrainer.support.log import log
from cudatrainer.weights_storage import Extent, HostCopy
from kernels.spec import Topology


class Save(NamedTuple):
    """What to write at one point of the run."""

    positions: int
    net: bool = False
    state: RunState | None = None  # a copy, if a checkpoint is due
    milestone: int | None = None
    test_evals: list[int] | None = None  # if detail rows are due

    def extent(self, topology: Topology) -> Extent:
        needs_weights = self.test_evals or can_overflow(topology)
        return Extent.WHOLE_MODEL if self.state else Extent.WEIGHTS if needs_weights else Extent.PACKED_NET


@contextmanager
def _named(names: list[Path]) -> Iterator[Path]:
    """A temporary name, whose file gets all of `names` in order."""
    with replacing(names[-1]) as temporary:
        try:
            yield temporary
        except TrainerError as error:
            raise TrainerError(str(error).replace(str(temporary), str(names[-1]))) from error
        for name in names[:-1]:
            atomic_link(temporary, name)


class Writer:
    def __init__(self, start: Start, folder: RunFolder, console: Console) -> None:
        self._start, self._folder, self._console = start, folder, console
        self._worker = ThreadPoolExecutor(1, "writer")
        self._pending: Future[None] | None = None
        self._overflow: OverflowingValue | None = None  # of the last net that was due
        self._metric_to_beat = repair(folder, start)

    def __enter__(self) -> Self:
        """Opens the tables. The settings file, which says whose folder this is, must be there by now."""
        self.tables = Tables.open(self._folder, self._start.tables_hold_until)
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def finish(self) -> None:
        """Waits for the last save. A run goes on past a net that cannot be packed, but fails if it ends with one."""
        self.wait()
        if self._overflow:
            raise TrainerError(f"{self._overflow}. The checkpoint is saved, and convertCheckpoint --arch can export it")

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def has_details(self, positions: int) -> bool:
        self.wait()
        return not self.tables.weights.lacks(positions) and not self.tables.test_positions.lacks(positions)

    def submit(self, save: Save, copy: HostCopy) -> None:
        self.wait()
        self._pending = self._worker.submit(self._write, save, copy)

    def remove_source(self, source: Path) -> None:
        """The file that the run began from, if that was another run's. It goes only once this run has a checkpoint."""
        self.wait()
        if source.stem != self._folder.prefix:
            self._folder.remove([source])

    def _names(self, save: Save, extension: str) -> list[Path]:
        names = [] if save.milestone is None else [self._folder.snapshot(save.milestone, extension)]
        state, to_beat = save.state, self._metric_to_beat or math.inf
        if names and state and state.is_best and state.metric is not None and state.metric <= to_beat:
            names.append(self._folder.file(f"-best{extension}"))
        return [*names, self._folder.file(extension)]

    def _fits(self, copy: HostCopy) -> bool:
        topology, earlier, self._overflow = copy.architecture.topology, self._overflow, None
        try:
            if can_overflow(topology):
                check_fits(topology, copy.weights(), self._folder.file(self._start.net_suffix))
        except OverflowingValue as error:
            self._overflow = error
            if not earlier:
                log.warning(f"{error}. Until it fits, only checkpoints are written")
        return not self._overflow

    def _has_net(self, save: Save, net: PackedNet) -> bool:
        """A process that trains nothing should need no room on the disk."""
        with suppress(TrainerError):
            if save.positions == self._start.positions and not save.state:
                saved = read_net(self._folder.file(self._start.net_suffix), net.architecture)
                return all(np.array_equal(saved[name], integers) for name, integers in net.tensors.items())
        return False

    def _write(self, save: Save, copy: HostCopy) -> None:
        positions = save.positions
        if save.test_evals or save.milestone:
            summaries = summarise(copy.architecture.topology, copy.weights())
        if save.test_evals:
            rows = ([positions, name, *(f"{value:.8g}" for value in (*w, *b))] for name, w, b in summaries)
            self.tables.weights.append(positions, rows)
            evals = enumerate(zip(save.test_evals, TEST_FENS, strict=True))
            self.tables.test_positions.append(positions, ([positions, index, *row] for index, row in evals))
        # Both files are whole before either gets a name, so that a full disk cannot leave one without the other.
        with ExitStack() as naming:
            if save.state:
                checkpoint_file = naming.enter_context(_named(self._names(save, ".ckpt")))
            if save.net and self._fits(copy) and not self._has_net(save, net := copy.packed()):
                write_net(naming.enter_context(_named(self._names(save, self._start.net_suffix))), net)
            if save.state:
                for table in self.tables:
                    table.sync()
                write_checkpoint(checkpoint_file, Checkpoint(copy.take_model(), positions, save.state.as_trailer()))
        if save.state:
            self._console.say(f"Saved {', '.join(map(str, self._names(save, '.ckpt')))} at {positions:,} positions")
        if save.milestone:
            self._console.weights(summaries)
            self._prune(save.milestone)

    def _prune(self, newest: int) -> None:
        """The latest and the best have names of their own, so they stay."""
        if keep := self._start.settings.keep_checkpoints:
            paths = self._folder.files(rf"{MILESTONE}(\.ckpt|{re.escape(self._start.net_suffix)})")
            snapshots = {path: milestone_of(path) or 0 for path in paths}
            old = sorted({milestone for milestone in snapshots.values() if milestone <= newest})[:-keep]
            self._folder.remove([path for path, milestone in snapshots.items() if milestone in old])
