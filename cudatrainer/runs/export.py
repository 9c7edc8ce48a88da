"""Writes a net or a checkpoint to a path that a user names, past the output guard and the check of its sums."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.features import Examples
from cudatrainer.dataset.hold_out import VALIDATION_FOLDER
from cudatrainer.dataset.listing import FOREIGN_SUFFIXES, RECORD_SUFFIXES
from cudatrainer.dataset.shuffle import holds_records
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats import net_files
from cudatrainer.formats.checkpoint import Checkpoint, read_checkpoint
from cudatrainer.formats.circle_model import is_circle_side_file, side_file
from cudatrainer.formats.exchange import MAGICS, NET_LAYOUTS, exported, read_any, require_kind_of_net, write_any
from cudatrainer.formats.net_side_file import has_net_side_file, remove_net_side_file, write_net_and_side_file
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.layout import Container
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import PRESETS, files_of
from cudatrainer.runs.folder import SETTINGS_FILES, RunFolder
from cudatrainer.runs.identity import RESUME_KEYWORDS
from cudatrainer.runs.neighbours import architecture_beside, as_packed, checkpoint_beside, with_neighbours
from cudatrainer.runs.probes import check_sums, probes_among
from cudatrainer.runs.run import Run
from cudatrainer.runs.succession import succeeds
from cudatrainer.settings import Settings
from cudatrainer.support.file_kinds import head_of, title_of
from cudatrainer.support.outputs import check_output
from cudatrainer.support.values import paths


def _is_net(path: Path, architecture: Architecture) -> bool:
    """Any architecture that we can tell counts. Training data may be called .bin too."""
    if net_files.container_of(head_of(path), architecture):
        return True
    known = filter(None, (architecture, architecture_beside(path), *PRESETS.values()))
    fits = any(net_files.may_be_plain_net(path, each) for each in known)
    return (fits or has_net_side_file(path)) and not holds_records(path) and title_of(path) == "a file"


def _is_in_a_run(path: Path) -> bool:
    if not Path(os.path.abspath(path)).parent.name:  # the root has no name that could prefix a run's files
        return False
    folder = RunFolder(path.parent)
    return bool(folder.own_name(path) and folder.files(SETTINGS_FILES) and checkpoint_beside(path).is_file())


def _holds_forerunner(path: Path, heir: Checkpoint) -> bool:
    """A run's own file, such as a snapshot or the end of a stage, must stay at its position."""
    with suppress(TrainerError):
        old = read_any(path)
        return succeeds(heir, old, path) and (heir.positions == old.positions or not _is_in_a_run(path))
    return False


class Output(NamedTuple):
    """A path that the user has named, with all that decides whether it may be written."""

    path: Path
    inputs: Sequence[Path]
    overwrite: bool

    def _guard_side_file(self) -> None:
        def is_ours(side: Path) -> bool:
            return has_net_side_file(self.path) or is_circle_side_file(side)

        check_output(side_file(self.path), self.inputs, is_earlier_output=is_ours, overwrite=self.overwrite)

    def _needs_side_file(self, architecture: Architecture) -> bool:
        beside = architecture_beside(self.path)
        return not net_files.is_told_by_header(architecture) or (
            beside is not None and beside.name != as_packed(architecture).name
        )

    def guard_net(self, architecture: Architecture, source: Checkpoint | None = None) -> None:
        """A run's net is replaced only from that run's checkpoint, since a later stage may have begun from it."""

        def is_earlier_output(path: Path) -> bool:
            if _is_in_a_run(path):
                return source is not None and _holds_forerunner(checkpoint_beside(path), source)
            return _is_net(path, architecture)

        check_output(self.path, self.inputs, is_earlier_output=is_earlier_output, overwrite=self.overwrite)
        if self._needs_side_file(architecture):
            self._guard_side_file()

    def write_net(
        self,
        net: PackedNet,
        source: Checkpoint | None = None,
        probes: Examples | None = None,
        container: Container | None = None,
    ) -> list[Path]:
        """Returns the files that it has written."""
        self.guard_net(net.architecture, source)
        check_sums(net, self.path, probes)
        if self._needs_side_file(net.architecture):
            write_net_and_side_file(self.path, net, container)
            return [self.path, side_file(self.path)]
        net_files.write_net(self.path, net, container)
        remove_net_side_file(self.path)
        return [self.path]

    def write_checkpoint(self, checkpoint: Checkpoint, layout: str, ancestors: Sequence[Path] = ()) -> list[Path]:
        """`ancestors` are the checkpoints of the stages that led to it. An export of one of those may go too."""

        def is_earlier_output(path: Path) -> bool:
            if not head_of(path).startswith(MAGICS[layout]):
                return False
            return _holds_forerunner(path, checkpoint) or (
                not _is_in_a_run(path)
                and any(_holds_forerunner(path, read_checkpoint(each)) for each in ancestors if each.is_file())
            )

        check_output(self.path, self.inputs, is_earlier_output=is_earlier_output, overwrite=self.overwrite)
        if layout == "circle":
            self._guard_side_file()
        write_any(self.path, checkpoint, layout)
        return [self.path, side_file(self.path)] if layout == "circle" else [self.path]


def _data_files(place: Path) -> Iterator[Path]:
    yield place
    for folder, suffixes in ((place, (*RECORD_SUFFIXES, *FOREIGN_SUFFIXES)), (place / VALIDATION_FOLDER, None)):
        if folder.is_dir():
            with file_errors(folder, "list"):
                yield from (path for path in folder.iterdir() if not suffixes or path.suffix.lower() in suffixes)


def _inputs_of(run: Run, stages: Sequence[Settings]) -> Iterator[Path]:
    for data in filter(None, run.start.data):
        yield from data.files
    for settings in (run.settings, *stages):
        for place in (*paths(settings.data), *paths(settings.validation_data)):
            yield from _data_files(Path(place))
    first = stages[0]
    yield from (path for stage in stages for path in (*files_of(stage.arch), *files_of(stage.net_arch)))
    if first.config:
        yield first.config
    if first.net:
        yield from with_neighbours(Path(first.net))
    if first.resume and first.resume not in RESUME_KEYWORDS:
        yield from (Path(first.resume), side_file(Path(first.resume)))


def export_run(run: Run, stages: Sequence[Settings], path: Path, layout: str, overwrite: bool) -> None:
    """The present state of `run`, which is one of the `stages`. Those are the settings as the user has given them."""
    if not isinstance(layout, str) or layout not in (*MAGICS, *NET_LAYOUTS):
        raise TrainerError(f"unknown layout {layout!r}; expected one of {', '.join((*MAGICS, *NET_LAYOUTS))}")
    if not isinstance(overwrite, bool):
        raise TrainerError(f"overwrite: expected True or False, not {overwrite!r}")
    output, checkpoint = Output(path, list(_inputs_of(run, stages)), overwrite), run.checkpoint()
    if layout in NET_LAYOUTS:
        require_kind_of_net(layout, run.architecture)
        probes = probes_among(run.training_data.validation, run.architecture)
        output.write_net(exported(checkpoint.model, path), checkpoint, probes)
    else:
        earlier = itertools.takewhile(lambda stage: stage.name != run.settings.name, stages)
        output.write_checkpoint(checkpoint, layout, [RunFolder(stage.name).file(".ckpt") for stage in earlier])
