"""Writes a run's nets, checkpoints and detail rows, in the background and in an order that a crash cannot spoil.

Tables are synced before the checkpoint that covers them, and nets are named before checkpoints. So whatever
checkpoint a run resumes from, all that belongs before it is there, and all that comes after is made again.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cudatrainer.errors import TrainerError
from cudatrainer.formats.atomic import atomic_link, replacing
from cudatrainer.formats.checkpoint import Checkpoint, write_checkpoint
from cudatrainer.formats.pnn import read_net, write_net
from cudatrainer.model import PackedNet, weight_statistics
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import MILESTONE, RunFolder, milestone_of
from cudatrainer.runs.repair import repair
from cudatrainer.runs.run import Run
from cudatrainer.runs.tables import TEST_FENS, ProgressRow, Tables
from cudatrainer.weights_storage import Snapshot
from kernels.common import SPECS, Layers

FIRST_RECORDED_ITERATION = 2


class Save(NamedTuple):
    """What to write at one point of the run."""

    positions: int
    net: bool = False
    run: dict[str, Any] | None = None  # the trailer, if a checkpoint is due
    milestone: int | None = None
    test_evals: list[int] | None = None  # if detail rows are due

    @property
    def masters(self) -> int:
        """How many of each layer's three float arrays it takes."""
        return 3 if self.run else 1 if self.test_evals else 0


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


class Contributor:
    """A saver that writes nothing. A rank other than the leader has one, which only hands over its shard."""

    def __init__(self, run: Run) -> None:
        self._run, self._start = run, run.start

    def __enter__(self) -> Self:
        if self._start.own_source and not self._start.resumed:
            # The run began from a file that it replaces. That file goes only when the run has a checkpoint.
            self.save(Save(0, net=True, run=self._start.state.as_trailer()))
            self.wait()
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def save(self, save: Save) -> None:
        self._run.snapshot(save.masters)

    def wait(self) -> None:
        pass

    def record(self, row: ProgressRow) -> None:
        pass

    def has_details(self, positions: int) -> bool:
        return False


class Saver(Contributor):
    def __init__(self, run: Run, folder: RunFolder, console: Console) -> None:
        super().__init__(run)
        self._folder, self._console = folder, console
        self._worker = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None
        self._metric_to_beat = repair(folder, run.start)

    def __enter__(self) -> Self:
        """Opens the tables. The settings file, which says whose folder this is, must be there by now."""
        start = self._start
        self._tables = Tables.open(self._folder, start.ahead[1] if start.ahead else start.positions or -1)
        super().__enter__()
        if start.own_source and not start.resumed and start.own_source.stem != self._folder.prefix:
            self._folder.remove([start.own_source])
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def record(self, row: ProgressRow) -> None:
        """Also raises the error of a save that has failed meanwhile."""
        if self._pending and self._pending.done():
            self.wait()
        if row.iteration >= FIRST_RECORDED_ITERATION:
            self._tables.progress.append(row.positions, [row.cells()])

    def has_details(self, positions: int) -> bool:
        self.wait()
        return not any(table.lacks(positions) for table in self._tables[1:])

    def save(self, save: Save) -> None:
        """Returns as soon as the weights are off the device."""
        self.wait()  # one copy in memory at a time
        layers = self._run.snapshot(save.masters)
        assert layers
        self._pending = self._worker.submit(self._write, save, layers)

    def _names(self, save: Save, extension: str) -> list[Path]:
        names = [] if save.milestone is None else [self._folder.snapshot(save.milestone, extension)]
        if names and save.run and save.run["is_best"] and save.run["metric"] <= (self._metric_to_beat or math.inf):
            names.append(self._folder.file(f"-best{extension}"))
        return [*names, self._folder.file(extension)]

    def _has_net(self, save: Save, net: PackedNet) -> bool:
        """A process that trains nothing should need no room on the disk."""
        with suppress(TrainerError):
            if save.positions == self._start.positions and not save.run:
                return all(map(np.array_equal, read_net(self._folder.file(".pnn")), net))
        return False

    def _write(self, save: Save, layers: Layers[Snapshot]) -> None:
        positions = save.positions
        if save.test_evals or save.milestone:
            statistics = weight_statistics(Layers(*(layer.weights() for layer in layers)))
        if save.test_evals:
            cells = ([f"{value:.8g}" for spread in spreads for value in spread] for spreads in statistics)
            self._tables.weights.append(positions, ([positions, s.name, *c] for s, c in zip(SPECS, cells, strict=True)))
            evals = enumerate(zip(save.test_evals, TEST_FENS, strict=True))
            self._tables.test_positions.append(positions, ([positions, index, *row] for index, row in evals))
        # Both files are whole before either gets a name, so that a full disk cannot leave one without the other.
        with ExitStack() as naming:
            if save.run:
                checkpoint_file = naming.enter_context(_named(self._names(save, ".ckpt")))
            if save.net and not self._has_net(save, net := Layers(*(layer.packed() for layer in layers))):
                write_net(naming.enter_context(_named(self._names(save, ".pnn"))), net)
            if save.run:
                for table in self._tables:
                    table.sync()
                model = Layers(*(layer.take_state() for layer in layers))
                write_checkpoint(checkpoint_file, Checkpoint(model, positions, save.run))
        if save.run:
            self._console.say(f"Saved {', '.join(map(str, self._names(save, '.ckpt')))} at {positions:,} positions")
        if save.milestone:
            self._console.weights(statistics)
            self._prune(save.milestone)

    def _prune(self, newest: int) -> None:
        """The latest and the best have names of their own, so they stay."""
        if keep := self._start.settings.keep_checkpoints:
            snapshots = {path: milestone_of(path) or 0 for path in self._folder.files(MILESTONE + r"\.(ckpt|pnn)")}
            old = sorted({milestone for milestone in snapshots.values() if milestone <= newest})[:-keep]
            self._folder.remove([path for path, milestone in snapshots.items() if milestone in old])
