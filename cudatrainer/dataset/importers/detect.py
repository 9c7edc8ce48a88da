"""Telling a file's format from its first bytes. Only binpack has a signature; the others must prove themselves."""

import io
import json
import re
import shlex
from pathlib import Path

from cudatrainer.dataset.importers.catalogue import FORMATS, Format
from cudatrainer.dataset.importers.readers import READERS
from cudatrainer.dataset.importers.source import COMPRESSED_SUFFIXES, Source, open_source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError
from cudatrainer.support.text import respelled

PROBE_BYTES = 1 << 16
_BOARD = r"(?:[1-8PNBRQKpnbrqk]{1,8}/){7}[1-8PNBRQKpnbrqk]{1,8}\s"
# How a line of each text format starts.
LINE_STARTS = {
    "caissa-text": re.compile(rf'"?{_BOARD}[^|\[]*\['),
    "bullet-text": re.compile(rf'"?{_BOARD}[^|\[]*\|'),
    "plain": re.compile(rf"(?i:fen)\s+{_BOARD}"),
    "pgn": re.compile(r'\[\s*[A-Z]\w+\s*["\u201c].*["\u201d]\s*\]|1\.\s*(?:[a-h][34]|N[acfh]3)\s'),
}
BINARY = "caissa", "bullet", "marlin", "viri", "bin"
ARCHIVES = {b"PK\3\4": "zip", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"7z\xbc\xaf": "7z", b"\x04\x22\x4d\x18": "lz4"}
TAR_MAGIC, TAR_MAGIC_AT = b"ustar", 257


class UnknownFormatError(TrainerError):
    pass


def _text_formats(text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    counts = {name: sum(1 for line in lines if start.match(line)) for name, start in LINE_STARTS.items()}
    # One reader takes both one-line layouts, so there is no doubt between them.
    return [max(counts, key=lambda name: counts[name])] if any(counts.values()) else []


def _binary_formats(path: Path, head: bytes) -> list[str]:
    """Those as which most of the head is valid; or, if it is flawless as some, only those."""
    plausible, flawless = [], []
    for name in BINARY:
        tally = Tally(path, FORMATS[name].unit, is_quiet=True)
        positions = sum(map(len, READERS[name](Source(path, io.BytesIO(head), is_plain=True), tally)))
        # One position and a stub could be the start of a viriformat game.
        if tally.good > tally.bad and (positions > 1 or not tally.is_cut):
            plausible.append(name)
            if not tally.bad and (len(head) == PROBE_BYTES or not tally.is_cut):
                flawless.append(name)
    return flawless or plausible


def detect(path: Path) -> Format | None:
    """None for a file without content."""
    with open_source(path) as source:
        head = bytes(source.peek(PROBE_BYTES))
    text = respelled(head.decode(json.detect_encoding(head), "replace"))
    if not text.strip():
        return None
    archives = [name for magic, name in ARCHIVES.items() if head.startswith(magic)]
    if archives := archives + ["tar"] * head.startswith(TAR_MAGIC, TAR_MAGIC_AT):
        raise UnknownFormatError(f"{path}: this is a {archives[0]} archive; unpack it first (.gz and .zst are read)")
    names = ["binpack"] if head.startswith(b"BINP") else _text_formats(text) or _binary_formats(path, head)
    if len(names) > 1:
        raise UnknownFormatError(f"{path}: this could be {' or '.join(names)}; say which with --format")
    if not names and re.search(_BOARD, text):
        # Another layout would not say which column is the score, whose it is, or how results are coded.
        raise UnknownFormatError(
            f"{path}: the lines hold FENs, but are neither `FEN [result] score` nor `FEN | score | result`; "
            "rewrite them as one of these, with the score and the result for White"
        )
    if not names:
        raise UnknownFormatError(
            f"{path}: cannot tell the format, since it starts like no known training data; "
            f"if it is some, name it with --format ({', '.join(FORMATS)})"
        )
    return FORMATS[names[0]]


def conversion_advice(path: Path, to_convert: Path) -> str | None:
    """What to tell someone who gave the trainer `path`, if convertData would know it."""
    try:
        format = detect(path)
    except TrainerError:
        return None
    if format is None or (format.name == "caissa" and path.suffix.lower() not in COMPRESSED_SUFFIXES):
        return None
    title = "compressed" if format.name == "caissa" else format.title
    output = to_convert.resolve().name.split(".")[0] + "-converted.dat"
    command = f"bin/utils convertData --out {shlex.quote(output)} {shlex.quote(str(to_convert))}"
    return f"{path}: this is {title}, not Caissa's plain 32-byte training records; convert it with: {command}"
