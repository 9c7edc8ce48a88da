"""The three tab-separated tables of a run."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cudatrainer.errors import file_errors
from cudatrainer.formats.atomic import atomic_write
from cudatrainer.runs.folder import RunFolder

TEST_FENS = Path(__file__).with_name("test-positions.txt").read_text().splitlines()


class ProgressRow(NamedTuple):
    iteration: int
    positions: int
    elapsed_s: float
    learning_rate: float
    score_weight: float  # the column `lambda`
    train_rmse: float
    val_rmse: float
    val_float_subset_rmse: float
    val_pnn_subset_rmse: float
    train_ms: float
    gpu_ms: float
    loader_ms: float
    validation_ms: float

    def cells(self) -> list[str]:
        formats = ("d", "d", ".3f", ".9g", ".9g", ".8f", ".8f", ".8f", ".8f", ".3f", ".3f", ".3f", ".3f")
        return [format(value, spec) for value, spec in zip(self, formats, strict=True)]


PROGRESS_COLUMNS = [name.replace("score_weight", "lambda") for name in ProgressRow._fields]
WEIGHTS_COLUMNS = ["positions", "layer", *(f"{p}_{s}" for p in "wb" for s in ("min", "max", "avg", "std"))]
TEST_COLUMNS = ["positions", "index", "eval", "fen"]


class Table:
    """Rows in ascending `positions`. Rows that are already there are not written again."""

    def __init__(self, path: Path, columns: Sequence[str], keep_until: int) -> None:
        """Repairs what a crash left: a torn last line, and rows beyond the checkpoint's `keep_until`."""
        self.path = path
        self._last = -1
        with file_errors(path, "read"):
            content = path.read_bytes() if path.exists() else b""
        lines = content.split(b"\n")[:-1]
        kept = lines[:1] if lines and b"positions" in lines[0] else ["\t".join(columns).encode()]
        key = columns.index("positions")
        for line in lines[1:]:
            cells = line.split(b"\t")
            positions = int(cells[key]) if len(cells) > key and cells[key].isdigit() else None
            if positions is None or positions <= keep_until:
                kept.append(line)
                self._last = max(self._last, -1 if positions is None else positions)
        if (repaired := b"\n".join([*kept, b""])) != content:
            with atomic_write(path) as file:
                file.write(repaired)

    def lacks(self, positions: int) -> bool:
        return positions > self._last

    def append(self, positions: int, rows: Iterable[Iterable[object]]) -> None:
        if self.lacks(positions):
            text = "".join("\t".join(map(str, row)) + "\n" for row in rows)
            with file_errors(self.path, "write"), open(self.path, "a", encoding="utf-8") as file:
                file.write(text)
            self._last = positions

    def sync(self) -> None:
        with file_errors(self.path, "write"), open(self.path, "ab") as file:
            os.fsync(file.fileno())


class Tables(NamedTuple):
    progress: Table
    weights: Table
    test_positions: Table

    @classmethod
    def open(cls, folder: RunFolder, keep_until: int) -> "Tables":
        return cls(
            Table(folder.file("-progress.tsv"), PROGRESS_COLUMNS, keep_until),
            Table(folder.file("-weights.tsv"), WEIGHTS_COLUMNS, keep_until),
            Table(folder.file("-test-positions.tsv"), TEST_COLUMNS, keep_until),
        )
