"""A header that an architecture file spells out, such as `[text CBNF, u16 1 14, u16 width, name 48]`."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudatrainer.support import values

WIDTH, OWN_NAME = "width", b"cudatrainer"
INTEGER_BYTES = {"u8": 1, "u16": 2, "u32": 4, "u64": 8}
MOST_ENTRIES = 64
EXAMPLE = f"up to {MOST_ENTRIES} entries such as `text CBNF`, `u8 0 0x1F`, `u16 width` or `name 48`"


class Stretch(NamedTuple):
    entry: str
    content: bytes
    is_name: bool = False  # a byte for its length, and then its room. Each net may have its own


def _number(word: str, size: int) -> str:
    if word.lower() == WIDTH and size > 1:
        return WIDTH
    if not re.fullmatch(r"0x[0-9a-f]{1,16}|[0-9]{1,20}", word.lower()):
        raise ValueError(f"numbers, or in 16 bits or more `{WIDTH}` (it has `{word}`)")
    return str(values.integer(0, 256**size - 1)(int(word, 16 if "x" in word.lower() else 10)))


def _spelled(entry: str) -> str:
    kind, _, rest = entry.strip().partition(" ")
    kind, rest = kind.lower(), rest.strip()
    if kind == "text" and rest:
        return f"text {rest}"
    if kind == "name":
        return f"name {values.integer(1, 255)(rest)}"
    if kind not in INTEGER_BYTES or not rest:
        raise ValueError(EXAMPLE)
    return " ".join([kind, *(_number(word, INTEGER_BYTES[kind]) for word in rest.split())])


def spelled_entries(entries: Sequence[str]) -> list[str]:
    """It raises ValueError with what it expected."""
    if not 0 < len(entries) <= MOST_ENTRIES:
        raise ValueError(EXAMPLE)
    return list(map(_spelled, entries))


def stretches(entries: Sequence[str], width: int, name: bytes | None = None) -> Iterator[Stretch]:
    for entry in entries:
        kind, _, rest = entry.partition(" ")
        if kind == "text":
            yield Stretch(entry, rest.encode())
        elif kind == "name":
            text = (OWN_NAME if name is None else name)[: int(rest)]
            yield Stretch(entry, bytes([len(text)]) + text.ljust(int(rest), b"\0"), is_name=True)
        else:
            numbers = (width if word == WIDTH else int(word) for word in rest.split())
            yield Stretch(entry, b"".join(each.to_bytes(INTEGER_BYTES[kind], "little") for each in numbers))
