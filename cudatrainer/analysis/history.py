"""All that a run's folder tells about the run. Nothing is locked or written, so the run may still be going."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from cudatrainer.analysis.cells import parse_number
from cudatrainer.analysis.sheets import ALL_LAYOUTS, Cadence, Numbers, Sheet, read_sheet
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.runs.folder import SETTINGS_FILES
from cudatrainer.runs.saved_nets import natural_order
from cudatrainer.runs.settings_file import read_settings_file
from cudatrainer.settings import Settings
from cudatrainer.support.log import log
from cudatrainer.support.text import printable

Process: TypeAlias = dict[str, str]  # one settings file

TABLE_EXTENSIONS = (".tsv", ".csv", ".txt")  # the trainer's own first
RUN_FILE = re.compile(rf"(.+?)(-({'|'.join(ALL_LAYOUTS)})\.(tsv|csv|txt)|{SETTINGS_FILES})", re.DOTALL)
SEARCH_DEPTH = 3  # a folder of sweeps, their runs, and the runs' stages


def count_in(process: Process, key: str, default: int = 0) -> int:
    try:
        count = parse_number(process.get(key, ""), is_whole=True)
    except ValueError:
        return default
    return int(count) if math.isfinite(count) and count > 0 else default


@dataclass
class History:
    label: str
    stem: Path  # what its files' names begin with
    files: list[Path]
    processes: list[Process]  # in the order of their starting positions
    tables: dict[str, Sheet]

    @property
    def progress(self) -> Sheet:
        return self.tables["progress"]

    def count_by_row(self, key: str) -> Numbers:
        """A setting as it was at each progress row; NaN where it is not recorded."""
        counts = np.full(len(self.progress.keys), np.nan)
        for process in self.processes:
            counts[self.progress.positions > count_in(process, "startPositions")] = count_in(process, key) or np.nan
        return counts

    def iteration_sizes(self) -> Numbers:
        """The size for each progress row comes from the settings, or else from the spacing of the rows."""
        steps, iterations = np.diff(self.progress.positions), np.nan_to_num(np.diff(self.progress["iteration"]), nan=1)
        spacings = steps[iterations > 0] / iterations[iterations > 0]
        sizes = self.count_by_row("positionsPerIteration")
        return np.where(np.isnan(sizes), np.median(spacings) if spacings.size else np.nan, sizes)


def _is_an_editors_copy(prefix: str, folder: Path) -> bool:
    return prefix.startswith((".", "~")) and prefix != Path(os.path.abspath(folder)).name


def _files_by_prefix(folder: Path) -> dict[str, dict[str, Path]]:
    runs: dict[str, dict[str, Path]] = {}
    with file_errors(folder, "read the run"):
        for file in sorted(folder.iterdir()):
            if (found := RUN_FILE.fullmatch(file.name)) and not _is_an_editors_copy(found[1], folder):
                runs.setdefault(found[1], {})[found[2]] = file
    return runs


def runs_within(folder: Path, depth: int = SEARCH_DEPTH) -> Iterator[Path]:
    """The folder itself if it is a run's, and otherwise those below it."""
    if _files_by_prefix(folder):
        yield folder
    elif depth:
        for each in sorted(folder.iterdir(), key=natural_order):
            if os.path.isdir(each) and not each.name.startswith(".") and os.access(each, os.R_OK | os.X_OK):
                yield from runs_within(each, depth - 1)


def _find_files(path: Path) -> tuple[Path, dict[str, Path]]:
    """The path that names the run, and its files by suffix. A folder that was renamed keeps its old prefix."""
    folder = path.parent if path.is_file() else path
    runs, folder = _files_by_prefix(folder), Path(os.path.abspath(folder))
    if path.is_file():
        if not (named := RUN_FILE.fullmatch(path.name)) or named[1] not in runs:
            raise TrainerError(f"{path}: expected a run's folder, or one of its tables; inspectNet --data scores a net")
        return folder if named[1] == folder.name else folder / named[1], runs[named[1]]
    if not runs:
        raise TrainerError(f"{path}: not a run's folder: no *-progress.tsv or *-settings.txt is in it or below")
    if folder.name not in runs and len(runs) > 1:
        raise TrainerError(f"{path}: it holds several runs ({', '.join(runs)}); give one's -progress.tsv instead")
    return folder, runs.get(folder.name) or next(iter(runs.values()))


def _read_history(label: str, files: dict[str, Path]) -> History:
    processes = [read_settings_file(path) for suffix, path in files.items() if re.fullmatch(SETTINGS_FILES, suffix)]
    # Not by the files' times, which copying a folder changes.
    processes = sorted(filter(None, processes), key=lambda p: (count_in(p, "startPositions"), p.get("started", "")))
    steps = {
        count_in(process, "startPositions"): count_in(process, "positionsPerIteration", Settings().iteration_size)
        for process in processes or [{}]
    }
    cadences, tables = [Cadence(*step) for step in steps.items()], {}
    for name, layout in ALL_LAYOUTS.items():
        paths = [files[suffix] for extension in TABLE_EXTENSIONS if (suffix := f"-{name}{extension}") in files]
        tables[name] = read_sheet(paths[0], layout, cadences) if paths else Sheet()
    if not tables["progress"].keys:
        log.warning(f"{label} has no progress rows")
    suffix, file = next(iter(files.items()))
    return History(label, file.with_name(file.name.removesuffix(suffix)), list(files.values()), processes, tables)


def _labels(paths: Sequence[Path]) -> list[str]:
    """As many trailing parts of each path as tell it from the others."""
    labels: list[str] = []
    for path in paths:
        others = [other for other in paths if other != path]
        depth = 1
        while any(other.parts[-depth:] == path.parts[-depth:] for other in others):
            depth += 1
        name = printable(str(Path(*path.parts[-depth:])))
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        labels.append(next(label for label in itertools.chain([name], numbered) if label not in labels))
    return labels


def read_histories(paths: Sequence[Path]) -> list[History]:
    """Each path is a run's folder, one of its tables, or a folder of runs."""
    found = [_find_files(run) for path in paths for run in (path.is_dir() and list(runs_within(path))) or [path]]
    labels = _labels([name for name, _ in found])
    return [_read_history(label, files) for label, (_, files) in zip(labels, found, strict=True)]
