"""The nets and checkpoints of a folder, for a person to choose from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.formats.net_side_file import has_net_side_file
from cudatrainer.nets.containers import NET_SUFFIXES
from cudatrainer.runs.folder import milestone_of
from cudatrainer.runs.neighbours import checkpoint_beside


class ListedModel(NamedTuple):
    path: Path
    positions: int | None
    metric: str


def natural_order(path: Path) -> list[str | float]:
    pieces = re.split(r"([0-9]+(?:\.[0-9]+(?=B))?)", path.name)
    return [float(piece) if index % 2 else piece.lower() for index, piece in enumerate(pieces)]


def describe(path: Path) -> ListedModel:
    """A packed net says nothing of itself, so it takes the facts of the checkpoint that was saved with it."""
    checkpoint = path if path.suffix.lower() == ".ckpt" else path.with_suffix(".ckpt")
    with suppress(TrainerError, OSError, KeyError, TypeError, ValueError):
        is_latest = milestone_of(path) is None and not path.stem.endswith("-best")
        if is_latest and path.stat().st_mtime_ns > checkpoint.stat().st_mtime_ns:
            return ListedModel(path, None, "")  # it is refreshed more often than its checkpoint
        summary = read_summary(checkpoint)
        if summary.run is None or summary.run["metric"] is None:
            return ListedModel(path, summary.positions, "")
        return ListedModel(path, summary.positions, f"{summary.run['settings']['bestBy']} {summary.run['metric']:.6f}")
    return ListedModel(path, milestone_of(path), "")


def _is_model(path: Path) -> bool:
    """Training data may be called .bin too."""
    suffix = path.suffix.lower()
    is_told = suffix == ".bin" and (checkpoint_beside(path).exists() or has_net_side_file(path))
    return path.is_file() and (is_told if suffix == ".bin" else suffix in (*NET_SUFFIXES, ".ckpt"))


def model_files(folder: Path) -> list[Path]:
    with file_errors(folder, "list"):
        return sorted(filter(_is_model, folder.iterdir()), key=natural_order)


def preferred(folder: Path) -> Path:
    """The highest snapshot, else the best, else the latest, else the newest file. A net loads fastest."""
    paths = model_files(folder)
    if not paths:
        raise TrainerError(f"{folder}: no .pnn, .nnue or .ckpt files")

    def rank(path: Path) -> tuple[int, bool, bool, bool, int]:
        milestone, best, latest = (milestone_of(path), path.stem.endswith("-best"), path.stem == folder.resolve().name)
        is_named_net = (milestone is not None or best or latest) and path.suffix in NET_SUFFIXES
        return -1 if milestone is None else milestone, best, latest, is_named_net, path.stat().st_mtime_ns

    return max(paths, key=rank)
