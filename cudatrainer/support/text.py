"""Text, as people save it.

`json.detect_encoding` tells UTF-8, UTF-16 and UTF-32 apart by the first four bytes. A detector that weighs the whole
text, such as charset-normalizer, takes some valid UTF-8 for Windows-1252, and so would change a path in a config.
"""

import difflib
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from json import detect_encoding
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors

MAX_BYTES = 1 << 28
COLUMNS = 80
# What word processors put in, and the byte order marks that joining files leaves in the middle.
RESPELLINGS = {"\ufeff": "", "\u200b": "", "\xa0": " ", "\u2212": "-", "\u2013": "-", "\xbd": "1/2"}


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def wrapped(line: str) -> str:
    """For a terminal. It breaks only at spaces, so a long path stays whole."""
    if len(line) <= COLUMNS:
        return line
    return textwrap.fill(line, COLUMNS, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def flowed(lead: str, items: Iterable[str]) -> str:
    """A list with commas, on as many lines as it takes. No item is broken."""
    return wrapped(lead + ", ".join(item.replace(" ", "\0") for item in items)).replace("\0", " ")


def suggestion(mistyped: str, names: Iterable[str]) -> str:
    """The end of an error message, if one of the names is close."""

    def plain(name: str) -> str:
        return name.lower().replace("-", "").replace("_", "")

    known = {plain(name): name for name in names}
    return "".join(f"; did you mean {known[close]}?" for close in difflib.get_close_matches(plain(mistyped), known, 1))


def respelled(text: str) -> str:
    """For text about chess, where none of these characters can be meant."""
    if not text.isascii():
        for fancy, plain in RESPELLINGS.items():
            text = text.replace(fancy, plain)
    return text


def text_of_head(head: bytes) -> str:
    """A file's first bytes, which may end within a letter or be no text at all."""
    return respelled(head.decode(detect_encoding(head), "replace"))


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    with file_errors(path, "read"), open(path, "rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise TrainerError(f"{path}: too large for a text file of this kind (over {max_bytes:,} bytes)")
    return decoded(content, path)


def decoded(content: bytes, path: Path) -> str:
    """Turns UTF-8, UTF-16 or Windows-1252, with any kind of line end, into text with \\n."""
    for encoding in (detect_encoding(content), "cp1252"):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := content.decode(encoding)):
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise TrainerError(f"{path}: not a text file")
