"""Small text files, as people save them."""

import codecs
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors

MAX_BYTES = 1 << 28
# What word processors put in, and the byte order marks that joining files leaves in the middle.
RESPELLINGS = {"\ufeff": "", "\u200b": "", "\xa0": " ", "\u2212": "-", "\u2013": "-", "\xbd": "1/2"}


def likely_encodings(head: bytes) -> list[str]:
    """What a text that starts with these bytes may be in, the likeliest first."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf-32"]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if head[:2].count(0) == 1:
        return ["utf-16-be" if head[0] == 0 else "utf-16-le"]
    return ["utf-8-sig", "cp1252"]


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
    for encoding in likely_encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise TrainerError(f"{path}: not a text file")
