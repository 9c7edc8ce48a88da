"""Joins the tables of runs on their keys: to write them side by side, and to check that they agree."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.history import History
from cudatrainer.analysis.sheets import LAYOUTS, Key, Numbers
from cudatrainer.errors import TrainerError
from cudatrainer.support.log import log
from cudatrainer.support.text import printable

COUNTERS = ("iteration", "index")
TIMING_SUFFIXES = ("_s", "_ms")
# A spreadsheet computes a cell that begins with one of these, also behind spaces or within quotes.
FORMULA_SIGNS = ("=", "+", "-", "@", '"')


def _cell(number: float) -> str:
    return "" if math.isnan(number) else repr(number).removesuffix(".0")


def _text_cell(text: str) -> str:
    return printable(f"'{text}" if text.lstrip().startswith(FORMULA_SIGNS) else text)


def joined_lines(runs: Sequence[History], table: str) -> Iterator[str]:
    """A row for each key that any run has, and a column `RUN:COLUMN` for each column of each run."""
    sheets, subject = [run.tables[table] for run in runs], LAYOUTS[table].subject
    keys = sorted(dict.fromkeys(key for sheet in sheets for key in sheet.keys), key=lambda key: key[0])
    columns = {"positions": [str(positions) for positions, _ in keys]}
    if subject:
        columns[subject] = [_text_cell(key[1]) for key in keys]
    rows = [np.array([sheet.rows.get(key, -1) for key in keys], int) for sheet in sheets]
    for name in dict.fromkeys(name for sheet in sheets for name in sheet.columns):
        for run, sheet, places in zip(runs, sheets, rows, strict=True):
            if name in sheet.columns:
                columns[f"{run.label}:{name}"] = list(map(_cell, np.append(sheet[name], np.nan)[places].tolist()))
    return ("\t".join(row) + "\n" for row in (map(_text_cell, columns), *zip(*columns.values(), strict=True)))


class _Mismatch(NamedTuple):
    key: Key
    table: str
    column: str


def _agree(first: Numbers, second: Numbers, column: str, tolerance: float) -> NDArray[np.bool_]:
    # Any absolute allowance would swallow a whole learning rate.
    scale = np.maximum(np.maximum(np.abs(first), np.abs(second)), 0 if column == "learning_rate" else 1)
    with np.errstate(invalid="ignore"):
        is_close = np.isfinite(scale) & (np.abs(first - second) <= tolerance * scale)
    return is_close | (first == second) | (np.isnan(first) & np.isnan(second))


def _begins(number: float, beginning: float) -> bool:
    return not math.isnan(beginning) and _cell(number).startswith(_cell(beginning))


def _shared_cells(first: History, second: History, table: str) -> tuple[list[Key], list[str]]:
    """The keys and the columns that can be checked. What only one run has is reported."""
    one, other = first.tables[table], second.tables[table]
    keys = [key for key in one.keys if key in other.rows]
    names = [n for n in one.columns | other.columns if n not in COUNTERS and not n.endswith(TIMING_SUFFIXES)]
    columns = [name for name in names if name in one.columns and name in other.columns]
    if not keys and (one.keys or other.keys):
        log.warning(f"{table}: {first.label} and {second.label} have no rows in common, so it is not checked")
    if keys and (lone := [name for name in names if name not in columns]):
        log.warning(f"{table}: not checking {printable(', '.join(lone))}, which only one run has")
    counts = np.intersect1d(one.positions, other.positions)
    if lone_rows := sum(np.isin(sheet.positions, counts).sum() - len(keys) for sheet in (one, other)):
        log.warning(f"{table}: not checking {lone_rows} row(s) whose {LAYOUTS[table].subject} only one run has")
    return keys if columns else [], columns


def check_agreement(first: History, second: History, tolerance: float) -> dict[str, int]:
    """Returns how many rows of each table were compared. Raises TrainerError at the earliest difference."""
    counts, mismatches = {}, []
    for table in LAYOUTS:
        keys, columns = _shared_cells(first, second, table)
        counts[table] = len(keys)
        one, other = first.tables[table], second.tables[table]
        rows, other_rows = [one.rows[key] for key in keys], [other.rows[key] for key in keys]
        for column in columns if keys else []:
            agree = _agree(one[column][rows], other[column][other_rows], column, tolerance)
            for cut, whole in ((one, other), (other, one)):
                if cut.unfinished and cut.unfinished[1] == column and (key := cut.unfinished[0]) in whole.rows:
                    agree[keys.index(key)] |= _begins(whole.value(key, column), cut.value(key, column))
            if not agree.all():
                mismatches.append(_Mismatch(keys[agree.argmin()], table, column))
    if mismatches:
        key, table, column = min(mismatches, key=lambda mismatch: mismatch.key[0])
        values = (
            f"{_cell(run.tables[table].value(key, column)) or 'no number'} in {run.label}" for run in (first, second)
        )
        place = printable(f"{column} of {table}" + (f" ({key[1]})" if key[1] else ""))
        raise TrainerError(f"the runs first differ at {key[0]} positions, in column {place}: {', '.join(values)}")
    if not any(counts.values()):
        raise TrainerError(f"{first.label} and {second.label} have no common rows to check")
    return counts
