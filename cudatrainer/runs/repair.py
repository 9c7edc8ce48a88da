"""Puts a folder's names in order before a run goes on: after a crash in a save, or when the run goes back."""

from contextlib import suppress
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.runs.folder import MILESTONE, RunFolder, milestone_of
from cudatrainer.runs.start import Fresh, Replay, Start
from cudatrainer.runs.state import RunState
from cudatrainer.support.atomic import atomic_link


def _also_name(source: Path, path: Path) -> None:
    if source.exists() and not (path.exists() and source.samefile(path)):
        atomic_link(source, path)


def _rival_metric(path: Path, state: RunState) -> float | None:
    """The metric of a checkpoint that was the best when it was saved, if it can be compared with the run's."""
    with suppress(TrainerError):
        rival = RunState.from_trailer(path, read_summary(path).run or {})
        if rival.is_best and rival.metric_definition == state.metric_definition:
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
    latest = folder.file(".ckpt")
    if isinstance(start, Replay):
        # The replay will replace the latest checkpoint with earlier ones.
        if start.furthest == latest and not any(map(latest.samefile, folder.files(MILESTONE + r"\.ckpt"))):
            atomic_link(latest, folder.snapshot(start.furthest_positions, ".ckpt"))
    elif start.own_source:
        _also_name(start.own_source, latest)
    return _restore_best(folder, start.state, start.net_suffix)
