"""What a file is, by its first bytes. Names can mislead, and an output must not replace a file of another kind."""

import re
from pathlib import Path

from cudatrainer.errors import file_errors
from cudatrainer.support.text import text_of_head

HEAD_BYTES = 1 << 16
# The binary kinds, by their magic. `formats/` defines these files.
NET_MAGICS = b"NNSC", b"\x20\x2f\xf3\x7a", b"\xfa\x8a\x44\x6a"
MAGIC_TITLES = {b"PKCC": "a checkpoint", b"\xad\x01\x01": "a circle checkpoint"} | dict.fromkeys(
    NET_MAGICS, "a packed net"
)
PGN_START = r'(?m)^\s*(\[\s*\w+\s*".*"\s*\]|1\.\s*[a-hN])'
C_HEADER_START = r"\A/\*.*\n \* Written by cudatrainer's exportInference"
# How the text of each kind begins, by the suffix of its name. A page counts only if it is a report of ours.
STARTS = {
    ".png": r"\A.PNG\r\n",
    ".svg": r"\A(<\?xml[^>]*>\s*)?(<!DOCTYPE svg|<svg)",
    ".html": r"(?s)\A<!DOCTYPE html>.*<h1>Training runs</h1>",
    ".h": C_HEADER_START,
    ".hpp": C_HEADER_START,
    ".pgn": PGN_START,
}


def head_of(path: Path) -> bytes:
    """Empty for what is not a regular file, since opening a FIFO would hang."""
    if not path.is_file():
        return b""
    with file_errors(path, "read"), open(path, "rb") as file:
        return file.read(HEAD_BYTES)


def starts_as(path: Path, pattern: str) -> bool:
    return bool(re.search(pattern, text_of_head(head_of(path))))


def _binary_title(path: Path) -> str | None:
    head = head_of(path)
    return next((title for magic, title in MAGIC_TITLES.items() if head.startswith(magic)), None)


def is_as_named(path: Path) -> bool:
    """Whether the file holds what its suffix promises. False for a suffix that promises nothing."""
    pattern = STARTS.get(path.suffix.lower())
    return pattern is not None and not _binary_title(path) and starts_as(path, pattern)


def title_of(path: Path) -> str:
    return _binary_title(path) or ("a PGN" if starts_as(path, PGN_START) else "a file")
