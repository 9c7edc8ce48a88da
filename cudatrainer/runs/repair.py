"""Puts a folder's names in order before a run goes on: after a crash in a save, or when the run goes back."""

import filecmp
from contextlib import suppress
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.runs.folder import MILESTONE, RunFolder, milestone_of
from cudatrainer.runs.start import Fresh, Replay, Start
from cudatrainer.runs.state import RunState
from cudatrainer.support.atomic import atomic_copy
from cudatrainer.support.log import log


def _is_copy(source: Path, path: Path) -> bool:
    with file_errors(path, "read"):
        filecmp.clear_cache()  # it would trust a file's size and time
        return path.exists() and (source.samefile(path) or filecmp.cmp(source, path, shallow=False))


def _also_name(source: Path, path: Path) -> None:
    if source.exists() and not _is_copy(source, path):
        atomic_copy(source, path)


def _separate_links(folder: RunFolder) -> None:
    """The first release made a snapshot, the latest and the best hard links to one file."""
    inodes = set()
    for path in filter(Path.is_file, folder.files()):
        if (status := path.lstat()).st_nlink > 1 and status.st_ino in inodes:
            try:
                atomic_copy(path, path)
            except TrainerError as error:
                log.warning(f"{error}; it stays a hard link to another file of the run, so do not copy onto either")
        inodes.add(status.st_ino)


def _rival_metric(path: Path, state: RunState) -> float | None:
    """The metric of a checkpoint that was the best when it was saved, if it can be compared with the run's."""
    with suppress(TrainerError):
        rival = RunState.from_trailer(path, read_summary(path).run or {})
        if rival.is_best and rival.measures_like(state):
            return rival.metric
    return None


def _restore_best(folder: RunFolder, state: RunState, net_suffix: str) -> float | None:
    best = folder.file("-best.ckpt")
    # The best's own name comes first, so that it stays in a tie.
    paths = [best, *(path for path in folder.summaries() if milestone_of(path) is not None)]
    metrics = {path: metric for path in paths if (metric := _rival_metric(path, state)) is not None}
    if not metrics:
        state.best_metric = None  # that snapshot is not in this folder
        return None
    winner = min(metrics, key=metrics.__getitem__)
    for extension in (net_suffix, ".ckpt"):
        _also_name(winner.with_suffix(extension), best.with_suffix(extension))
    return metrics[winner]


def repair(folder: RunFolder, start: Start) -> float | None:
    """Returns the metric of the folder's best snapshot. A replay may have a better one ahead of it."""
    folder.remove_unfinished()
    if start.replaces:
        folder.remove([path for path in start.replaces.files if path != start.own_source])
    if isinstance(start, Fresh):
        return None
    _separate_links(folder)
    latest = folder.file(".ckpt")
    if isinstance(start, Replay):
        # The replay will replace the latest checkpoint with earlier ones.
        if start.furthest == latest and not any(_is_copy(latest, p) for p in folder.files(MILESTONE + r"\.ckpt")):
            atomic_copy(latest, folder.snapshot(start.furthest_positions, ".ckpt"))
    elif start.own_source:
        _also_name(start.own_source, latest)
    return _restore_best(folder, start.state, start.net_suffix)
