"""Reads one table of a run: from either trainer, while it is being written, or after a trip through a spreadsheet."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.cells import parse_number, significant_digits
from cudatrainer.errors import TrainerError
from cudatrainer.runs.tables import PROGRESS_COLUMNS, RESULTS_COLUMNS, TEST_COLUMNS, WEIGHTS_COLUMNS
from cudatrainer.support.log import log
from cudatrainer.support.text import read_text
from cudatrainer.support.values import MAX_COUNT

Numbers: TypeAlias = NDArray[np.float64]
Key: TypeAlias = tuple[int, str]  # positions, and the layer or FEN

WHOLE_COLUMNS = ("positions", "iteration", "index", "eval")
FEN_FIELDS = 6
MAX_COLUMNS = 256  # with names. Every row takes memory for each
# A spreadsheet's errors, such as #REF!, also begin with the sign.
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]$|N/A$)")


class SheetLayout(NamedTuple):
    columns: Sequence[str]
    subject: str = ""  # the column that tells apart the rows of one position count


LAYOUTS = {
    "progress": SheetLayout(PROGRESS_COLUMNS),
    "weights": SheetLayout(WEIGHTS_COLUMNS, "layer"),
    "test-positions": SheetLayout(TEST_COLUMNS, "fen"),
}
# Caissa's runs and our oldest have no results, so those are read but never joined or checked.
ALL_LAYOUTS = LAYOUTS | {"results": SheetLayout(RESULTS_COLUMNS)}


class Cadence(NamedTuple):
    """A process writes rows only at `start` plus a multiple of `step`."""

    start: int
    step: int


@dataclass
class Sheet:
    """Rows in ascending positions, one for each key. An empty cell is NaN."""

    keys: list[Key] = field(default_factory=list)
    columns: dict[str, Numbers] = field(default_factory=dict)
    unfinished: tuple[Key, str] | None = None  # the file's last cell, if digits of it may be yet to come

    def __post_init__(self) -> None:
        self.positions = np.array([positions for positions, _ in self.keys], np.int64)
        self.rows = {key: row for row, key in enumerate(self.keys)}

    def __getitem__(self, column: str) -> Numbers:
        return self.columns[column] if column in self.columns else np.full(len(self.keys), np.nan)

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(subject for _, subject in self.keys))

    def value(self, key: Key, column: str) -> float:
        return float(self[column][self.rows[key]]) if key in self.rows else math.nan

    def series(self, subject: str, column: str) -> tuple[NDArray[np.int64], Numbers]:
        chosen = np.array([key[1] == subject for key in self.keys], bool)
        return self.positions[chosen], self[column][chosen]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip("# \t\u00a0\ufeff").lower())


def _split_lines(path: Path, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Numbered rows from the header on. The header shows what separates the cells."""
    for first, line in enumerate(lines):
        for delimiter in "\t;,|" if "positions" in line.lower() else "":
            names = [_column_name(cell.strip(' "')) for cell in line.split(delimiter)]
            if "positions" in names and len(names) > 1:
                reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
                try:
                    yield from ((first + reader.line_num, cells) for cells in reader)
                except csv.Error as error:
                    raise TrainerError(f"{path}, line {first + reader.line_num}: {error}") from None
                return
    if any(line.strip() for line in lines):
        raise TrainerError(f"{path}: no header row with a `positions` column and others")


class _Header:
    def __init__(self, path: Path, cells: list[str], layout: SheetLayout) -> None:
        self._path, self._known = path, layout.columns
        names = list(map(_column_name, cells))
        self.width = len(names)
        for name in ("positions", layout.subject, *layout.columns):
            if name and (names.count(name) > 1 or (name in ("positions", layout.subject) and name not in names)):
                raise TrainerError(f"{path}: the header has {names.count(name)} columns named `{name}`; it needs one")
        self.key = names.index("positions")
        self.subject = names.index(layout.subject) if layout.subject else None
        self._shortest = 1 + max(place for place, name in enumerate(names) if name in layout.columns)
        self._places = [place for place, name in enumerate(names) if name and place != self.subject]
        self._whole = [place for place in self._places if names[place] in WHOLE_COLUMNS]
        self.names = [names[place] for place in self._places]

    def fits(self, cells: list[str]) -> bool:
        """A crash leaves a short row, or a long one when the next process appends to it."""
        if len(cells) < self._shortest or any(cell.strip()[:1].isdigit() for cell in cells[self.width :]):
            return False
        has_subject = self.subject is None or cells[self.subject].strip()
        return bool(has_subject and re.search("[0-9]", cells[self.key]))

    def numbers(self, cells: list[str], line: int) -> list[float]:
        with suppress(ValueError, IndexError):
            if not any("." in cells[place] for place in self._whole):
                return [float(cells[place]) for place in self._places]
        texts = [cells[place].strip() if place < len(cells) else "" for place in self._places]
        known = [text for name, text in zip(self.names, texts, strict=True) if name in self._known]
        numbers = []
        for name, text in zip(self.names, texts, strict=True):
            try:
                numbers.append(parse_number(text, known, name in WHOLE_COLUMNS))
            except ValueError:
                if name in self._known:
                    raise TrainerError(f"{self._path}, line {line}: {name} is {text[:40]!r}, not a number") from None
                numbers.append(math.nan)  # someone's notes
        return numbers


class _Row(NamedTuple):
    line: int
    header: _Header
    positions: int
    digits: int  # to which the positions may have been rounded; 0 if they are written in full
    subject: str
    numbers: list[float]
    is_unfinished: bool


def _is_torn(last_cell: str, fen: str | None, earlier_fens: set[str]) -> bool:
    """A last line without a line end may be half written, but some spreadsheets also end a whole one so."""
    if fen is None:
        return not last_cell or last_cell[-1] in "e+-."
    is_cut_short = fen not in earlier_fens and any(earlier.startswith(fen) for earlier in earlier_fens)
    return is_cut_short or len(fen.split()) < FEN_FIELDS


def _read_rows(path: Path, layout: SheetLayout) -> Iterator[_Row]:
    lines = read_text(path).split("\n")
    if len(lines) == 1:  # at most a header, which may be half written
        return
    header, skipped = None, []
    subjects: set[str] = set()
    names: set[str] = set()
    for line, cells in _split_lines(path, lines):
        is_unfinished = line == len(lines)
        if not header or len(cells) <= header.key or not cells[header.key].isdigit():
            if "positions" in map(_column_name, cells):
                header = _Header(path, cells, layout)
                names.update(header.names)
                if max(len(names), len(header.names)) > MAX_COLUMNS:
                    raise TrainerError(f"{path}, line {line}: the table has over {MAX_COLUMNS} columns")
                continue
            if not "".join(cells).strip() or COMMENT.match(cells[0]):
                continue
        assert header
        if not header.fits(cells):
            skipped += [] if is_unfinished else [line]
            continue
        subject = "" if header.subject is None else " ".join(cells[header.subject].replace("\u2013", "-").split())
        if is_unfinished and _is_torn(cells[-1], subject if layout.subject == "fen" else None, subjects):
            continue
        subjects.add(subject)
        numbers = header.numbers(cells, line)
        positions = numbers[header.names.index("positions")]
        if not 0 <= positions <= MAX_COUNT or positions % 1:
            raise TrainerError(f"{path}, line {line}: positions is {cells[header.key][:40]!r}, not a count")
        subject = subject.upper() if layout.subject == "layer" else subject
        digits = significant_digits(cells[header.key])
        yield _Row(line, header, int(positions), digits, subject, numbers, is_unfinished)
    if skipped:
        log.warning(f"{path}: skipping {len(skipped)} row(s) that do not fit the header, first line {skipped[0]}")


def _restore_positions(path: Path, rows: list[_Row], cadences: Sequence[Cadence]) -> Iterator[int]:
    """Excel saves 150000893952 as 1.50001E+11. Only one iteration can end that close to it."""
    digits = max((row.digits for row in rows), default=0)
    for row in rows:
        reach = 10 ** (len(str(row.positions)) - digits) // 2 if row.digits else 0
        if reach < 1:
            yield row.positions
            continue
        start, step = max((cadence for cadence in cadences if cadence.start < row.positions), default=cadences[0])
        first, last = -((start + reach - row.positions) // step), (row.positions + reach - start) // step
        if first != last:
            raise TrainerError(
                f"{path}, line {row.line}: positions is rounded to {row.positions:.{digits}g}, which does not name one "
                f"iteration of {step:,}; save the column with all its digits"
            )
        yield start + first * step


def read_sheet(path: Path, layout: SheetLayout, cadences: Sequence[Cadence]) -> Sheet:
    """If several rows have one key, the last wins."""
    rows = list(_read_rows(path, layout))
    counts = _restore_positions(path, rows, cadences)
    latest = {(positions, row.subject): row for positions, row in zip(counts, rows, strict=True)}
    keys = sorted(latest, key=lambda key: key[0])
    rows = [latest[key] for key in keys]
    columns: dict[str, Numbers] = defaultdict(lambda: np.full(len(rows), np.nan))
    places_under: dict[_Header, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        places_under[row.header].append(place)
    for header, places in places_under.items():
        for name, numbers in zip(header.names, np.array([rows[place].numbers for place in places]).T, strict=True):
            if name != "positions" and (name in layout.columns or not np.isnan(numbers).all()):
                columns[name][places] = numbers
    for name, numbers in columns.items():
        # A spreadsheet that expects decimal commas reads 0.24090 as 24090.
        if name.endswith("_rmse") and (wrong := np.flatnonzero(np.isfinite(numbers) & (numbers > 1))).size:
            raise TrainerError(
                f"{path}, line {rows[wrong[0]].line}: {name} is {numbers[wrong[0]]:g}, but an error is at most 1; "
                "the decimal point may have been lost"
            )
    unfinished = ((key, row.header.names[-1]) for key, row in latest.items() if row.is_unfinished)
    return Sheet(keys, dict(columns), next(unfinished, None))
