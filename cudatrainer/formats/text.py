"""Small text files, as people save them."""

import codecs
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors

MAX_BYTES = 1 << 28


def read_text(path: Path) -> str:
    """Reads UTF-8, UTF-16 or Windows-1252, with any kind of line end, into text with \\n."""
    with file_errors(path, "read"), open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TrainerError(f"{path}: too large for a text file of this kind (over {MAX_BYTES >> 20} MB)")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in content[:2]:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise TrainerError(f"{path}: not a text file")
