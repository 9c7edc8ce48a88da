"""Text of any size, as people save it, in blocks of whole lines."""

import codecs
import io
import json
import re
from collections.abc import Iterator

from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.text import respelled

BOARD = r"(?:[1-8PNBRQKpnbrqk]{1,8}/){7}[1-8PNBRQKpnbrqk]{1,8}\s"
PROBE_BYTES = 1 << 16
MAX_LINE = 1 << 20
BLOCK_BYTES = 1 << 19  # below MAX_LINE, so that only a line which spans blocks can be too long
OVERLONG_LINE = "\0"


def rows_in(text: str) -> list[str]:
    """The lines that hold a board and are not commented out."""
    return [line for line in text.splitlines() if re.search(BOARD, line) and not line.lstrip(' \t"').startswith("#")]


def read_blocks(source: Source, tally: Tally) -> Iterator[tuple[int, str]]:
    """The number of a block's first line, and its text. Only the file's last line can lack its \\n."""
    encoding = json.detect_encoding(bytes(source.peek(4)))
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
    number, unfinished, is_overlong, is_last = 1, "", False, False
    while not is_last:
        content = bytes(source.take(BLOCK_BYTES))
        is_last = len(content) < BLOCK_BYTES
        text = unfinished + respelled(decoder.decode(content, is_last))
        first_end = text.find("\n") if "\n" in text else len(text)
        if is_overlong or first_end > MAX_LINE:
            text, is_overlong = OVERLONG_LINE + text[first_end:], first_end == len(text)
        end = len(text) if is_last and not source.is_cut else text.rfind("\n") + 1
        block, unfinished = text[:end], text[end:]
        if block:
            yield number, block
        number += block.count("\n")
    if source.is_cut:
        tally.cut(f"in line {number}")
