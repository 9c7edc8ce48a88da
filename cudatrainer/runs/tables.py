"""The tab-separated tables of a run."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.runs.folder import RunFolder
from cudatrainer.support.atomic import append_whole, atomic_copy, atomic_write
from cudatrainer.support.log import log
from cudatrainer.support.outputs import require_replaceable
from cudatrainer.support.platforms import is_in_use
from cudatrainer.training.iteration import Iteration, Listener, Record

TEST_FENS = Path(__file__).with_name("test-positions.txt").read_text().splitlines()
# An endgame goes by its material, White's first.
TEST_LABELS = (
    *("start", "king-walk", "middlegame", "BNNvB", "PvPPP", "PPvPP", "PvPP", "RPvQPP", "RPPvQP-a", "RPPvQP-b"),
    *("QPvRPP", "BPvRPP", "RvRNP", "NNNvNN", "RPvRP", "PPvPPPP", "QvQPP", "QvQQ", "closed-a", "closed-b"),
)
UNRECORDED_ITERATIONS = 2  # the first of a process, as in Caissa: their times include the start

PROGRESS_COLUMNS = [name.removesuffix("_") for name in Record._fields if name != "stage"]
CELL_FORMATS = {"_rmse": ".8f", "_s": ".3f", "_ms": ".3f", "learning_rate": ".9g", "lambda": ".9g", "": "d"}
PROGRESS_FORMATS = [next(spec for end, spec in CELL_FORMATS.items() if name.endswith(end)) for name in PROGRESS_COLUMNS]
RESULTS_COLUMNS = ["positions", "val_rmse", "average_val_rmse"]
SPARSITY_COLUMNS = ["positions", "zero_inputs", "zero_groups", "mean_input"]
WEIGHTS_COLUMNS = ["positions", "layer", *(f"{p}_{s}" for p in "wb" for s in ("min", "max", "avg", "std"))]
TEST_COLUMNS = ["positions", "index", "eval", "fen"]


def _replace(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _append(path: Path, content: bytes) -> None:
    with FileIO(path, "a") as file:
        append_whole(file, content)


def _sync(path: Path) -> None:
    with FileIO(path, "a") as file:
        os.fsync(file.fileno())


class TsvFile:
    """Rows in ascending `positions`. Rows that are already there are not written again."""

    def __init__(self, path: Path, columns: Sequence[str], keep_until: int) -> None:
        """Repairs what a crash left: a torn last line, and rows beyond the checkpoint's `keep_until`."""
        self.path = path
        self._last, self._lock = -1, threading.Lock()  # the writer syncs while the run appends
        # On Windows, a spreadsheet lets nobody write to a file that it shows. Until it is closed, this is the table.
        self._stand_in = path.with_name(f".{path.name}.held")
        with file_errors(path, "read"):
            require_replaceable(path)
            self._take_name_back()  # a finished run has no further row to write
            content = self._file.read_bytes() if self._file.exists() else b""
        lines = content.split(b"\n")[:-1]
        kept = lines[:1] if lines and b"positions" in lines[0] else ["\t".join(columns).encode()]
        key = columns.index("positions")
        for line in lines[1:]:
            cells = line.split(b"\t")
            positions = int(cells[key]) if len(cells) > key and cells[key].isdigit() and len(cells[key]) < 20 else None
            if positions is None or positions <= keep_until:
                kept.append(line)
                self._last = max(self._last, -1 if positions is None else positions)
        if (repaired := b"\n".join([*kept, b""])) != content:
            self._write(lambda path: _replace(path, repaired))

    @property
    def _file(self) -> Path:
        return self._stand_in if self._stand_in.exists() else self.path

    def _take_name_back(self) -> None:
        if self._stand_in.exists():
            with suppress(PermissionError):
                self._stand_in.replace(self.path)

    def _write(self, write: Callable[[Path], None]) -> None:
        with self._lock, file_errors(self.path, "write"):
            self._take_name_back()
            try:
                write(self._file)
            except (OSError, TrainerError) as error:
                if not is_in_use(error):
                    raise
                atomic_copy(self.path, self._stand_in)
                log.warning(f"{self.path}: another program holds it open. It gets its rows once that is closed")
                write(self._stand_in)

    def lacks(self, positions: int) -> bool:
        return positions > self._last

    def append(self, positions: int, rows: Iterable[Iterable[object]]) -> None:
        if self.lacks(positions):
            text = "".join("\t".join(map(str, row)) + "\n" for row in rows)
            self._write(lambda path: _append(path, text.encode()))
            self._last = positions

    def sync(self) -> None:
        self._write(_sync)


class Tables(NamedTuple):
    progress: TsvFile
    weights: TsvFile
    test_positions: TsvFile
    results: TsvFile
    sparsity: TsvFile | None

    @classmethod
    def open(cls, folder: RunFolder, keep_until: int, with_sparsity: bool) -> "Tables":
        sparsity = folder.file("-sparsity.tsv")
        return cls(
            TsvFile(folder.file("-progress.tsv"), PROGRESS_COLUMNS, keep_until),
            TsvFile(folder.file("-weights.tsv"), WEIGHTS_COLUMNS, keep_until),
            TsvFile(folder.file("-test-positions.tsv"), TEST_COLUMNS, keep_until),
            TsvFile(folder.file("-results.tsv"), RESULTS_COLUMNS, keep_until),
            TsvFile(sparsity, SPARSITY_COLUMNS, keep_until) if with_sparsity or sparsity.exists() else None,
        )


class ProgressTable(Listener):
    def __init__(self, table: TsvFile, attempt: Callable[[], AbstractContextManager[None]], first: int) -> None:
        self._table, self._attempt, self._first = table, attempt, first

    def after(self, iteration: Iteration) -> None:
        if iteration.number >= self._first:
            with self._attempt():
                self._table.append(iteration.positions, [map(format, Record.of(iteration), PROGRESS_FORMATS)])
