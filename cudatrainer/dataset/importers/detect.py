"""Telling a file's format from its first bytes. Only binpack has a signature; the others must prove themselves."""

import itertools
import re
from contextlib import closing
from pathlib import Path

from cudatrainer.dataset.importers.catalogue import CAISSA, FORMATS, Format
from cudatrainer.dataset.importers.lines import BOARD, PROBE_BYTES, rows_in
from cudatrainer.dataset.importers.named_fields import header_of, spaced_header_of
from cudatrainer.dataset.importers.readers import BINARY_READERS
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.spaced import evident_columns
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.dataset.importers.unpacking import compression_of, open_input, sources_in
from cudatrainer.errors import TrainerError
from cudatrainer.support.platforms import join_command
from cudatrainer.support.text import text_of_head

# How a line of each text format starts.
LINE_STARTS = {
    "caissa-text": re.compile(rf'"?{BOARD}[^|\[,;"]*\['),
    "bullet-text": re.compile(rf'"?{BOARD}[^|\[,;"]*\|'),
    "plain": re.compile(rf"(?i:fen)\s+{BOARD}"),
    "pgn": re.compile(r'\[\s*[A-Z]\w+\s*["\u201c].*["\u201d]\s*\]|1\.\s*(?:[a-h][34]|N[acfh]3)\s'),
    "epd": re.compile(
        rf'"?{BOARD}\s*[wb]\s+\S+\s+[-a-h1-8]+(\s+[0-9]+\s+[0-9]+)?[\s;,]++([a-z]\w*\s.*;|c9\s|"?(1-0|0-1|1/2-1/2)[";\s]*$)'
    ),
    "jsonl": re.compile(rf'\{{.*:\s*"{BOARD}'),
}
BINARY = "caissa", "bullet", "marlin", "viri", "bin"
ARCHIVES = {
    b"PK\3\4": "zip",
    b"7z\xbc\xaf": "7z",
    b"\x04\x22\x4d\x18": "lz4",
    b"Rar!\x1a\x07": "rar",
    b"PAR1\x15": "Parquet",
}


class UnknownFormatError(TrainerError):
    pass


def _text_formats(text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    counts = {name: sum(1 for line in lines if start.match(line)) for name, start in LINE_STARTS.items()}
    best = max(counts, key=lambda name: counts[name])  # one reader takes both one-line layouts, so a tie does no harm
    titles = list(itertools.takewhile(lambda line: not re.search(BOARD, line), lines if re.search(BOARD, text) else []))
    header = next(filter(None, map(header_of, titles)), None)
    if header and best not in ("plain", "pgn", "jsonl") and not (counts[best] and _is_usual(best, *header)):
        return ["csv"]
    rows = rows_in(text)
    if 2 * counts[best] < len(rows) and (evident_columns(rows) or any(map(spaced_header_of, titles))):
        return ["csv"]
    return [best] if counts[best] else []


def _is_usual(name: str, delimiter: str, columns: list[str]) -> bool:
    """Whether a header only names what the format has anyway."""
    return name == "caissa-text" or (
        name == "bullet-text" and (delimiter != "|" or list(filter(None, columns)) == ["fen", "score", "result"])
    )


def _binary_formats(path: Path, head: bytes) -> list[str]:
    """Those as which most of the head is valid; or, if it is flawless as some, only those."""
    plausible, flawless = [], []
    for name in BINARY:
        tally = Tally(path, FORMATS[name].unit, is_quiet=True)
        positions = sum(map(len, BINARY_READERS[name](Source(path, [head]), tally)))
        # One position and a stub could be the start of a viriformat game.
        if tally.good > tally.bad and (positions > 1 or not tally.is_cut):
            plausible.append(name)
            if not tally.bad and (len(head) == PROBE_BYTES or not tally.is_cut):
                flawless.append(name)
    return flawless or plausible


def possible_formats(path: Path, head: bytes) -> list[Format]:
    text = text_of_head(head)
    names = ["binpack"] if head.startswith(b"BINP") else _text_formats(text) or _binary_formats(path, head)
    return [FORMATS[name] for name in names]


def detect(source: Source) -> Format | None:
    """None for a source without content."""
    path, head = source.path, bytes(source.peek(PROBE_BYTES))
    text = text_of_head(head)
    if not text.strip():
        return None
    if archives := [name for magic, name in ARCHIVES.items() if head.startswith(magic)]:
        raise UnknownFormatError(
            f"{path}: this is a {archives[0]} file; unpack it first (gz, zst, bz2, xz and tar are read)"
        )
    formats = possible_formats(path, head)
    if len(formats) > 1:
        raise UnknownFormatError(
            f"{path}: this could be {' or '.join(each.name for each in formats)}; say which with --format"
        )
    if not formats and re.search(BOARD, text):
        raise UnknownFormatError(
            f"{path}: the lines hold FENs, but are neither `FEN [result] score` nor `FEN | score | result`, and no "
            "header names their columns; give those, as --columns fen,score,result. Labels are taken as for White"
        )
    if not formats:
        raise UnknownFormatError(
            f"{path}: cannot tell the format, since it starts like no known training data; "
            f"if it is some, name it with --format ({', '.join(FORMATS)})"
        )
    return formats[0]


def conversion_advice(path: Path, to_convert: Path) -> str | None:
    """What to tell someone who gave `path` to a command that cannot read it, if convertData would know it."""
    try:
        with open_input(path) as file, closing(sources_in(path, file)) as sources:
            is_packed = compression_of(file.peek()) is not None
            source = next(sources, None)
            format = detect(source) if source else None
    except TrainerError:
        return None
    is_packed |= source is not None and source.path != path
    if format is None or (format == CAISSA and not is_packed):
        return None
    title = "compressed" if is_packed and not format.is_text else format.title
    output = to_convert.resolve().name.split(".")[0] + "-converted.dat"
    command = join_command(["bin/utils", "convertData", "--out", output, str(to_convert)])
    return f"{path}: this is {title}, which this command cannot read as it is; convert it with: {command}"
