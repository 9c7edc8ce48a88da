"""Text, as people save it."""

import re
from pathlib import Path

import charset_normalizer

from cudatrainer.errors import TrainerError, file_errors

MAX_BYTES = 1 << 28
HEAD_BYTES = 4096  # enough to tell an encoding by
# What word processors put in, and the byte order marks that joining files leaves in the middle.
RESPELLINGS = {"\ufeff": "", "\u200b": "", "\xa0": " ", "\u2212": "-", "\u2013": "-", "\xbd": "1/2"}
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
MOST_CHAOS = 2  # the library's default suits prose, and takes FENs and short configs for noise


def encoding_of(content: bytes) -> str | None:
    """UTF-8 wins wherever it fits, since text in another encoding hardly ever does."""
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=ENCODINGS, threshold=MOST_CHAOS, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    return best.encoding if best else None


def encoding_from_head(head: bytes) -> str:
    """Of a file too large to look at whole. The head is cut after an ASCII byte, so that it ends in a whole letter."""
    whole_letters = re.match(rb"(?s)(?:(?:....)*...[\x00-\x7f])?", head)
    return encoding_of(whole_letters[0] if whole_letters else b"") or "utf_8"


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def respelled(text: str) -> str:
    """For text about chess, where none of these characters can be meant."""
    if not text.isascii():
        for fancy, plain in RESPELLINGS.items():
            text = text.replace(fancy, plain)
    return text


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16 or Windows-1252, with any kind of line end, into text with \\n."""
    with file_errors(path, "read"), open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TrainerError(f"{path}: too large for a text file of this kind (over {MAX_BYTES >> 20} MB)")
    encoding = encoding_of(content)
    if encoding is None or "\0" in (text := content.decode(encoding)):
        raise TrainerError(f"{path}: not a text file")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
