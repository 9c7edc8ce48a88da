"""Writes a run's nets, checkpoints and detail rows, in the background and in an order that a crash cannot spoil.

Tables are synced before the checkpoint that covers them, and nets are named before checkpoints. So whatever
checkpoint a run resumes from, all that belongs before it is there, and all that comes after is made again.

A file that cannot be written does not keep the others from being tried. The first failure is kept: the trainer stops
when it sees one, saves once more, and only then raises it.
"""

import functools
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from cudatrainer.dataset.features import Examples
from cudatrainer.errors import OverflowingValue, TrainerError
from cudatrainer.formats.checkpoint import Checkpoint, writing_checkpoint
from cudatrainer.formats.exchange import exported
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.likeness import have_one_file
from cudatrainer.nets.model import AVERAGE, Model, PackedNet, can_overflow, check_fits
from cudatrainer.nets.sparsity import Sparsity
from cudatrainer.nets.summaries import LayerSummary, summarise
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.held_names import HeldNames
from cudatrainer.runs.probes import check_sums, probes_among
from cudatrainer.runs.repair import repair
from cudatrainer.runs.space import Space
from cudatrainer.runs.start import Start
from cudatrainer.runs.state import RunState
from cudatrainer.runs.tables import TEST_FENS, Tables
from cudatrainer.settings import architecture_of
from cudatrainer.support.atomic import atomic_copy
from cudatrainer.support.log import log, only_reporting
from cudatrainer.training.validation import Errors
from cudatrainer.weights_storage import Extent, HostCopy
from kernels.spec import Topology


class Details(NamedTuple):
    """What only the device can tell for the tables' occasional rows."""

    test_evals: list[int]
    errors: Errors


class Save(NamedTuple):
    """What to write at one point of the run."""

    positions: int
    net: bool = False
    state: RunState | None = None  # a copy, if a checkpoint is due
    milestone: int | None = None
    details: Details | None = None

    def extent(self, topology: Topology) -> Extent:
        needs_weights = self.details or can_overflow(topology)
        return Extent.WHOLE_MODEL if self.state else Extent.WEIGHTS if needs_weights else Extent.PACKED_NET


class Writer:
    def __init__(self, start: Start, folder: RunFolder, console: Console, validation: Examples) -> None:
        """Each net is checked on the first positions of `validation`."""
        self._start, self._folder, self._console, self._space = start, folder, console, Space(start, folder)
        self._probes = probes_among(validation, architecture_of(start.settings))
        self._worker = ThreadPoolExecutor(1, "writer")
        self._pending: Future[None] | None = None
        self._overflows: dict[Path, OverflowingValue] = {}  # of the last net that was due under each name
        self._failures: list[Exception] = []
        self.held = HeldNames(folder)
        self._incomplete: Save | None = None
        self._has_warned = False  # of sums that only some builds of the engine get wrong
        self._is_saved = False  # whether the last checkpoint that was due is there, under some name
        self._metric_to_beat = repair(folder, start)

    def __enter__(self) -> Self:
        """Opens the tables. The settings file, which says whose folder this is, must be there by now."""
        has_penalty = self._start.settings.sparsity_penalty is not None
        self.tables = Tables.open(self._folder, self._start.tables_hold_until, has_penalty)
        with only_reporting():
            self._space.warn_if_short(self._start.positions)
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures.append(error)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()
        self._pending = None

    def incomplete_save(self) -> Save | None:
        """The last save, if any of its files is missing."""
        self.wait()
        return self._incomplete

    def finish(self) -> None:
        """Waits for the last save. A run goes on past a net that overflows, but fails if it ends with one."""
        self.wait()
        for failure in self._failures:
            if not isinstance(failure, TrainerError):
                raise failure
            raise TrainerError(f"{failure}{'. The checkpoint is saved' * self._is_saved}") from failure
        if self._overflows:
            overflow = self._overflows[min(self._overflows, key=lambda path: len(path.name))]  # the latest net's first
            raise TrainerError(
                f"{overflow}. The checkpoint is saved, and convertCheckpoint --arch can export it in other scales"
            )

    def has_details(self, positions: int) -> bool:
        self.wait()
        return not self.tables.weights.lacks(positions) and not self.tables.test_positions.lacks(positions)

    def submit(self, save: Save, copy: HostCopy) -> None:
        self.wait()
        self._pending = self._worker.submit(self._write, save, copy)

    def submit_best(self, copy: HostCopy) -> None:
        self.wait()
        self._pending = self._worker.submit(self._write_best, copy)

    def remove_source(self, source: Path) -> None:
        """The file that the run began from, if that was another run's. It goes only once this run has a checkpoint."""
        self.wait()
        if self._is_saved and source.stem != self._folder.prefix:
            self._folder.remove([source])

    def _names(self, save: Save, extension: str) -> list[Path]:
        names = [] if save.milestone is None else [self._folder.snapshot(save.milestone, extension)]
        state, to_beat = save.state, self._metric_to_beat or math.inf
        if names and state and state.is_best and state.metric is not None and state.metric <= to_beat:
            names.append(self._folder.file(f"-best{extension}"))
        return [*names, self._folder.file(extension)]

    @contextmanager
    def _unless_overflowing(self, suffix: str) -> Iterator[Path]:
        """Gives a net's path. If the block finds that the net overflows its types or its sums, the run goes on."""
        path = self._folder.file(suffix + self._start.net_suffix)
        earlier = self._overflows.pop(path, None)
        try:
            yield path
        except OverflowingValue as error:
            self._overflows[path] = error
            if not earlier:
                log.warning(f"{error}. The run goes on, and writes this net again once it fits")

    def _checked_net(self, copy: HostCopy, path: Path) -> PackedNet:
        if can_overflow(copy.architecture.topology):
            check_fits(copy.architecture.topology, copy.weights(), path)
        return self._checked(copy.packed(), path)

    def _checked(self, net: PackedNet, path: Path) -> PackedNet:
        self._has_warned = check_sums(net, path, self._probes, self._has_warned)
        return net

    def _has_net(self, save: Save, net: PackedNet) -> bool:
        """A process that trains nothing should need no room on the disk."""
        with suppress(TrainerError):
            if save.positions == self._start.positions and not save.state:
                saved = read_net(self._folder.file(self._start.net_suffix), net.architecture)
                return saved.architecture.width == net.architecture.width and have_one_file(saved, net)
        return False

    def _write_as(self, names: list[Path], write: Callable[[Path], object], stand_in: Path | None = None) -> list[Path]:
        """Writes the first of the names that works, and copies that to the others. Returns those that worked."""
        written: list[Path] = []
        for name in names:
            with self.attempt():
                if written:
                    written.append(self.held.write(name, functools.partial(atomic_copy, written[0])))
                else:
                    written.append(self.held.write(name, write, stand_in))
        return written

    def _report_sparsity(self, positions: int, sparsity: Sparsity) -> None:
        self._console.say(str(sparsity))
        if self.tables.sparsity:
            self.tables.sparsity.append(positions, [[positions, *(f"{share:.6f}" for share in sparsity)]])

    def _write_details(self, positions: int, details: Details, summaries: list[LayerSummary]) -> None:
        errors = ("" if error is None else f"{error:.8f}" for error in details.errors)
        self.tables.results.append(positions, [[positions, *errors]])
        rows = ([positions, name, *(f"{value:.8g}" for value in (*w, *b))] for name, w, b in summaries)
        self.tables.weights.append(positions, rows)
        evals = enumerate(zip(details.test_evals, TEST_FENS, strict=True))
        self.tables.test_positions.append(positions, ([positions, index, *row] for index, row in evals))

    def _write_net(self, save: Save, copy: HostCopy) -> None:
        if save.net:
            with self._unless_overflowing("") as path:
                if not self._has_net(save, net := self._checked_net(copy, path)):
                    for name in self._write_as(self._names(save, path.suffix), lambda name: write_net(name, net)):
                        self._overflows.pop(name, None)  # a snapshot takes the place of an early best

    def _write_best(self, copy: HostCopy) -> None:
        with self.attempt(), self._unless_overflowing("-best") as path:
            self.held.write(path, functools.partial(write_net, net=self._checked_net(copy, path)))

    def _write_average(self, model: Model) -> None:
        if AVERAGE in model.extras:
            with self.attempt(), self._unless_overflowing("-average") as path:
                net = self._checked(exported(model.average(), path), path)
                self.held.write(path, functools.partial(write_net, net=net))

    def _write_checkpoint(self, save: Save, copy: HostCopy, state: RunState) -> None:
        checkpoint = Checkpoint(copy.take_model(), save.positions, state.as_trailer())

        def write(name: Path) -> None:
            """On a disk that is nearly full, the checkpoint has the first claim. The net still gets its name first."""
            with writing_checkpoint(name, checkpoint) as file:
                self._write_net(save, copy)
                self._write_average(checkpoint.model)
                os.utime(file.name)  # a net that is newer than its checkpoint counts as a later one

        with self.attempt():
            for table in filter(None, self.tables):
                table.sync()
        if save.milestone:
            with self.attempt():
                self._space.make_room(save.milestone)
        names = self._names(save, ".ckpt")
        by_positions = self._folder.snapshot(save.positions, ".ckpt")  # which a resume finds
        written = self._write_as(names, write, by_positions)
        if not written and save.milestone is None:  # something may be in the way of just that name
            written = self._write_as([by_positions], write)
        self._is_saved = bool(written)
        if written:
            self._console.say(f"Saved {', '.join(map(str, written))} at {save.positions:,} positions")
        if save.milestone and names[0] in written:
            self._space.prune(save.milestone)

    def _write(self, save: Save, copy: HostCopy) -> None:
        failures, summaries = len(self._failures), []
        with self.attempt():
            if save.details or save.milestone:
                summaries = summarise(copy.architecture.topology, copy.weights())
            if save.details and len(copy.architecture.dense) > 1:
                self._report_sparsity(save.positions, Sparsity.of(copy.packed(), self._probes.features))
            if save.details:
                self._write_details(save.positions, save.details, summaries)
        with self.attempt():
            if save.state:
                self._write_checkpoint(save, copy, save.state)
            else:
                self._write_net(save, copy)
        self._incomplete = save if len(self._failures) > failures else None
        with only_reporting():
            self._console.weights(summaries if save.milestone else [])
            self._space.warn_if_short(save.positions)
