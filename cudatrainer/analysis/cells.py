"""Numbers as the trainers write them, and as a spreadsheet of any locale saves them again."""

import math
import re
from collections.abc import Iterable

BLANKS = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none", "nan(ind)", "-nan(ind)"}
MAX_NUMBER_LENGTH = 400  # any float64, written without an exponent
_SPELLINGS = str.maketrans({"\u2212": "-"} | dict.fromkeys("'\u2019 \u00a0\u202f\u2009"))
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])([0-9]{2,3}\1)*[0-9]{3}")
_SCIENTIFIC = re.compile(r"([0-9][.,]?[0-9]*)[eE]\+?[0-9]+")


def _decimal_mark(cell: str) -> str:
    """The mark that this cell proves to be the decimal one, if any."""
    last = max(cell.rfind("."), cell.rfind(","))
    return "" if last < 0 or _GROUPED.fullmatch(cell) else cell[last]


def parse_number(cell: str, neighbours: Iterable[str] = (), is_whole: bool = False) -> float:
    """NaN for an empty cell; ValueError for text. The other numbers of its row decide what `1,234` means."""
    cell = cell.translate(_SPELLINGS)
    if len(cell) > MAX_NUMBER_LENGTH:
        raise ValueError("too long for a number")
    if cell.lower() in BLANKS:
        return math.nan
    if cell.endswith("%"):
        return parse_number(cell[:-1], neighbours) / 100
    if cell.startswith("(") and cell.endswith(")"):
        return -parse_number(cell[1:-1], neighbours, is_whole)
    mark = _decimal_mark(cell)
    if _AMBIGUOUS.fullmatch(cell):
        proofs = (_decimal_mark(other.translate(_SPELLINGS)) for other in neighbours)
        mark = next(filter(None, proofs), "" if is_whole else cell[-4])
    whole, _, fraction = cell.rpartition(mark) if mark and mark in cell else (cell, "", "")
    if _GROUPED.fullmatch(whole):
        whole = whole.replace(",", "").replace(".", "")
    return float(f"{whole}.{fraction}" if fraction else whole)


def significant_digits(cell: str) -> int:
    """Counts the digits of a number in scientific notation, and gives 0 for any other."""
    found = _SCIENTIFIC.fullmatch(cell.strip())
    return sum(map(str.isdigit, found[1])) if found else 0
