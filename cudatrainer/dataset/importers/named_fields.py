"""Text whose lines have named fields: CSV and its like, JSON lines, and EPD. A line needs only one of its labels."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cudatrainer.dataset.importers.catalogue import Dialect
from cudatrainer.dataset.importers.entries import FAULTS, UNREADABLE_LINE, Entries, mate_score, turn_scores
from cudatrainer.dataset.importers.lines import BOARD, OVERLONG_LINE, PROBE_BYTES, read_blocks, rows_in
from cudatrainer.dataset.importers.one_line import LineParser
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.spaced import SpacedRows, evident_columns, most
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError
from cudatrainer.support.text import text_of_head

SYNONYMS = {
    "fen": "fen fens epd position",
    "score": "score scores eval evaluation cp centipawns score_cp eval_cp",
    "mate": "mate",
    "result": "result results outcome game_result wdl",
}
MEANINGS = {word: name for name, words in SYNONYMS.items() for word in words.split()}
DELIMITERS = "\t;|,"
BLANKS = "", "-", "na", "n/a", "nan", "null", "none"
MATE = re.compile(r"(?P<before>[+-]?)[#M](?P<after>[+-]?)(?P<moves>[0-9]{1,3})(\.0+)?")
STRAY = re.compile(r"[#|\[\]\n]")  # in a field, these would change the layout of its line
EPD_POSITION = re.compile(rf'\s*"?({BOARD}\s*[wb]\s+\S+\s+[-a-h1-8]+)((?:\s+[0-9]+(?![-/.0-9])){{2}})?[\s;,]*')
EPD_OPERATION = re.compile(r'([A-Za-z]\w*+)\s++("[^"]*+"|[^;]*+)\s*+(?:;|$)\s*+')
GAME_RESULT = re.compile(r'"?(1-0|0-1|1/2-1/2)"?[\s;]*')


class Fields(NamedTuple):
    fen: str = ""
    score: str = ""
    mate: str = ""
    result: str = ""


def _as_line(fields: Fields) -> str:
    """As `one_line` reads it."""
    fen, score, mate, result = ("" if text.strip().lower() in BLANKS else text.strip() for text in fields)
    if mate and not (score and mate in ("0", "0.0")):
        score = f"#{mate}"
    if found := MATE.fullmatch(score):
        score = f"{'-' if '-' in found['before'] + found['after'] else ''}{mate_score(int(found['moves']))}"
    if not fen or not (score or result):
        raise ValueError("it has neither a score nor a result" if fen else "it has no FEN")
    if stray := STRAY.search(fen + score + result.removeprefix("[").removesuffix("]")):
        raise ValueError(f"a stray {stray[0]!r}")
    return f"{fen} [{result.strip('[]') or '*'}] {score}"


def _read(source: Source, tally: Tally, dialect: Dialect, split: Callable[[str], Fields | None]) -> Iterator[Entries]:
    """`split` gives None for a line to pass over, and raises ValueError for a bad one."""
    parser = LineParser(tally, dialect.result_codes)
    for first, text in read_blocks(source, tally):
        lines = {}
        for number, line in enumerate(text.split("\n"), first):
            try:
                if line == OVERLONG_LINE:
                    raise ValueError(FAULTS[UNREADABLE_LINE])
                if line.strip(' \t",;|\x1a') and (fields := split(line)):
                    lines[number] = _as_line(fields)
            except (ValueError, csv.Error, RecursionError) as error:
                if not line.lstrip(' \t"').startswith("#"):
                    tally.reject(f"line {number}", str(error)[:160])
        yield parser.parse("\n".join(lines.values()), list(lines))[0]
    parser.close()


def _meaning(name: str) -> str:
    return MEANINGS.get(re.sub(r"[\s-]+", "_", name.strip(' \t"#').lower()), "")


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(delimiter)
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return cells[0].split(delimiter) if len(cells) == 1 else cells  # a spreadsheet may quote the whole line


def header_of(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and each column's meaning, if the line names a FEN and a label."""
    for delimiter in DELIMITERS if "/" not in line[:9] and len(line) < csv.field_size_limit() else "":
        names = list(map(_meaning, _cells(line, delimiter)))
        if "fen" in names and len(set(names) - {""}) > 1:
            return delimiter, names
    return None


def spaced_header_of(line: str) -> list[str] | None:
    """Every word must name another column, or a title such as `FEN and score` would pass for a header."""
    names = list(map(_meaning, line.strip(' \t"#').split()))
    return names if "fen" in names and 1 < len(names) == len(set(names) - {""}) else None


class _Table:
    def __init__(self, tally: Tally, columns: tuple[str, ...] | None, sample: list[str]) -> None:
        self._tally, self._given, self._sample = tally, list(columns or ()), sample
        self._delimiter, self._names = "", self._given
        self._spaced: SpacedRows | None = None

    def _choose_delimiter(self, first_row: str) -> None:
        self._delimiter = next((each for each in DELIMITERS if each in first_row), ",")
        is_delimited = most([row.count(self._delimiter) + 1 >= len(self._names) for row in self._sample])
        if not is_delimited and (spaced := SpacedRows(self._names, self._sample)).fits:
            self._spaced = spaced

    def _take_header(self, delimiter: str, names: list[str]) -> None:
        self._delimiter, self._names, self._spaced = delimiter, self._given or names, None
        for name in Fields._fields:
            if self._names.count(name) > 1:
                raise TrainerError(f"{self._tally.path}: several columns could be the {name}; name them with --columns")

    def split(self, line: str) -> Fields | None:
        if not re.search(BOARD, line):
            if header := header_of(line):
                self._take_header(*header)
            elif (self._spaced or not self._delimiter) and (names := spaced_header_of(line)):
                self._take_header("", names)
            elif self._delimiter:
                raise ValueError("it has no FEN")
            return None  # above the first row, it is a title
        if line.lstrip(' \t"').startswith("#") and self._names[:1] in ([], ["fen"]):
            return None
        self._names = self._names or evident_columns(self._sample)
        if not self._names:
            raise TrainerError(
                f"{self._tally.path}: no header names the columns; give them, as --columns fen,score,result"
            )
        if not self._delimiter:
            self._choose_delimiter(line)
        cells = self._spaced.cells(line) if self._spaced else _cells(line, self._delimiter)
        if len(cells) < len(self._names) - self._names[::-1].index(next(filter(None, self._names[::-1]))):
            raise ValueError(f"it has only {len(cells)} of the columns")
        if "".join(cells[len(self._names) :]).strip():  # as after a decimal comma
            raise ValueError(f"it has over {len(self._names)} columns")
        return Fields(**{name: cell for name, cell in zip(self._names, cells, strict=False) if name in Fields._fields})


def read_csv(source: Source, tally: Tally, dialect: Dialect) -> Iterator[Entries]:
    sample = rows_in(text_of_head(bytes(source.peek(PROBE_BYTES))))
    return _read(source, tally, dialect, _Table(tally, dialect.columns, sample).split)


def _named_fields(values: Mapping[str, object]) -> dict[str, str]:
    named = [(name, value) for key, value in values.items() if (name := _meaning(key)) and value is not None]
    if len(dict(named)) < len(named):
        raise ValueError("two of its keys mean the same")
    return {name: str(value) for name, value in named}


def _split_json(line: str) -> Fields | None:
    if line.strip() in ("[", "]"):
        return None
    values = json.loads(line.strip().removesuffix(","))
    try:
        fields = _named_fields(values)
        if "evals" in values:  # Lichess's: several searches, each with its best line first
            deepest = max(values["evals"], key=lambda search: search.get("depth", 0))
            fields |= _named_fields(deepest["pvs"][0])
    except (AttributeError, TypeError, LookupError):
        raise ValueError("it is not an object with a FEN and its labels") from None
    return Fields(**fields)


def read_jsonl(source: Source, tally: Tally, dialect: Dialect) -> Iterator[Entries]:
    return _read(source, tally, dialect, _split_json)


def _split_epd(line: str) -> Fields | None:
    if line[0] == '"':  # as a spreadsheet quotes it
        line = line.strip().removeprefix('"').removesuffix('"').replace('""', '"')
    if not (position := EPD_POSITION.match(line)):
        if "/" not in line and _meaning(line.split()[0].strip(",;")):  # a header
            return None
        raise ValueError("it does not start with the four fields of a position")
    fen, at, operations = position[1] + (position[2] or ""), position.end(), {}
    if bare := GAME_RESULT.fullmatch(line, at):
        return Fields(fen, result=bare[1])
    while found := EPD_OPERATION.match(line, at):
        operations[found[1].lower()], at = found[2].strip(' \t"'), found.end()
    if line[at:].strip(" \t;\x1a") and line[at] != "#":
        raise ValueError(f"{line[at : at + 20]!r} is no operation")
    if not position[2] and ("hmvc" in operations or "fmvn" in operations):
        fen += f" {operations.get('hmvc', 0)} {operations.get('fmvn', '')}"
    comments = (operations.get(f"c{number}", "") for number in range(9))
    result = operations.get("c9") or next(filter(GAME_RESULT.fullmatch, comments), "")
    return Fields(fen, operations.get("ce", ""), result=result)


def read_epd(source: Source, tally: Tally, dialect: Dialect) -> Iterator[Entries]:
    for entries in _read(source, tally, dialect, _split_epd):
        turn_scores(entries)  # the standard has `ce` for the side to move
        entries["was_movers"] = 1
        yield entries
