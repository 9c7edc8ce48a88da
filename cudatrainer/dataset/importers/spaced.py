"""Tables whose cells are separated by spaces, as the fields of their FEN are too."""

import re
from collections.abc import Sequence

from cudatrainer.dataset.importers.lines import BOARD

SPACE = " "
FEN_FIELDS, FEN_FIELDS_WITHOUT_COUNTERS = 6, 4
POSITION = re.compile(rf"{BOARD}[wb] \S+ \S+", re.IGNORECASE)
LABEL = re.compile(r"\[?([+-]?[#M]?[+-]?[0-9]+([.,][0-9]+)?|1-0|0-1|1/2(-1/2)?|\*)\]?")
RESULT = re.compile(r"\[?([+-]?[012]([.,]0+)?|0[.,]50*|1-0|0-1|1/2(-1/2)?|\*)\]?")
RESULT_SHARE = 0.9  # of a column's cells, if it holds the results; the rest may be damaged


def words_of(line: str) -> list[str]:
    """Leaves out quotes and a comment. A mate such as #3 is no comment."""
    return re.split(r"\s#(?![+-]?[0-9])", line.replace('"', " "))[0].split()


def most(facts: Sequence[bool]) -> bool:
    return 2 * sum(facts) > len(facts)


class SpacedRows:
    """Splits the rows of one file. The FEN takes the words that the other columns leave."""

    def __init__(self, names: Sequence[str], sample: Sequence[str]) -> None:
        self._first, self._others = names.index("fen"), len(names) - 1
        sizes = [len(words_of(row)) - self._others for row in sample]
        self.fits = most([size in (FEN_FIELDS, FEN_FIELDS_WITHOUT_COUNTERS) for size in sizes])
        self._lacks_counters = most([size == FEN_FIELDS_WITHOUT_COUNTERS for size in sizes])

    def cells(self, line: str) -> list[str]:
        words, first = words_of(line), self._first
        size = len(words) - self._others
        # Among whole FENs, a short one before a number is rather a row that has lost its labels.
        may_be_short = self._lacks_counters or not "".join(words[first + FEN_FIELDS_WITHOUT_COUNTERS :][:2]).isdigit()
        if size != FEN_FIELDS and not (size == FEN_FIELDS_WITHOUT_COUNTERS and may_be_short):
            raise ValueError(f"its {len(words)} words are not a FEN and {self._others} other column(s)")
        return [*words[:first], SPACE.join(words[first : first + size]), *words[first + size :]]


def _labels(row: str) -> list[str]:
    """The last two words, if the row is a FEN and two labels. Tabs between all three make it an ordinary table."""
    words = words_of(row)
    is_sized = len(words) - 2 in (FEN_FIELDS, FEN_FIELDS_WITHOUT_COUNTERS)
    is_labelled = is_sized and POSITION.match(SPACE.join(words)) and all(map(LABEL.fullmatch, words[-2:]))
    return words[-2:] if is_labelled and row.strip().count("\t") != 2 else []


def evident_columns(sample: Sequence[str]) -> list[str]:
    """Those of rows with a FEN, a score and a result, if their values tell which label is which. Otherwise none."""
    rows = [row for row in sample if _labels(row)]
    could_be_bare_fens = most([len(words := words_of(r)) == FEN_FIELDS and "".join(words[-2:]).isdigit() for r in rows])
    if 2 * len(rows) <= len(sample) or could_be_bare_fens:
        return []
    are_results = [
        sum(bool(RESULT.fullmatch(cell)) for cell in column) >= RESULT_SHARE * len(rows)
        for column in zip(*map(_labels, rows), strict=True)
    ]
    return ["fen", *("result" if each else "score" for each in are_results)] if sum(are_results) == 1 else []
