"""The checkpoint layout of Samsung ONE's onert, schema 1: unnamed float32 tensors, Adam's moments, two counters."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.nets.model import FloatArray

MAGIC = b"\xad\x01"
SCHEMA = 1
HEADER = struct.Struct("<2sBxIIII")  # magic, schema, m offset, v offset, footer offset, slots
FOOTER = struct.Struct("<II")  # step, epoch
MAX_COUNTER = 2**32 - 1
MAX_SLOTS = 1 << 16


class Circle(NamedTuple):
    """Flat tensors by slot. A slot without data is empty, and a file without optimizer state has no moments."""

    weights: list[FloatArray]
    moments: tuple[list[FloatArray], list[FloatArray]] | None
    step: int
    epoch: int


def encode(circle: Circle) -> Iterator[bytes | memoryview]:
    """The file, piece by piece, as onert writes it."""
    sections, slots = [circle.weights, *(circle.moments or ())], len(circle.weights)
    sizes = (4 * slots + sum(tensor.nbytes for tensor in section) for section in sections)
    starts = list(itertools.accumulate(sizes, initial=HEADER.size))
    yield HEADER.pack(MAGIC, SCHEMA, starts[1], starts[2] if circle.moments else 0, starts[-1], slots)
    for start, section in zip(starts, sections, strict=False):
        offsets = itertools.accumulate((tensor.nbytes for tensor in section[:-1]), initial=start + 4 * slots)
        yield struct.pack(f"<{slots}I", *offsets)
        yield from (np.ascontiguousarray(tensor, "<f4").data for tensor in section)
    yield FOOTER.pack(circle.step, circle.epoch)


def _section(content: bytes, start: int, end: int, slots: int) -> list[FloatArray]:
    """No length is stored: a buffer runs up to the next higher offset, and offset 0 means no data."""
    if not HEADER.size <= start <= end - 4 * slots:
        raise ValueError("a section has no room for its table")
    offsets = struct.unpack_from(f"<{slots}I", content, start)
    used = sorted((offset, slot) for slot, offset in enumerate(offsets) if offset)
    tensors = [np.empty(0, np.float32)] * slots
    for (offset, slot), (following, _) in itertools.pairwise([*used, (end, -1)]):
        if not start + 4 * slots <= offset <= following <= end or (following - offset) % 4:
            raise ValueError(f"slot {slot} does not hold whole floats inside its section")
        tensors[slot] = np.frombuffer(content, "<f4", (following - offset) // 4, offset)
    return tensors


def _decode(content: bytes) -> Circle:
    if len(content) < HEADER.size + FOOTER.size:
        raise ValueError(f"it has only {len(content)} bytes")
    _, schema, first, second, footer, slots = HEADER.unpack_from(content)
    if schema != SCHEMA:
        raise ValueError(f"schema {schema} is unsupported")
    if footer + FOOTER.size != len(content):
        raise ValueError(f"it has {len(content)} bytes and its header says {footer + FOOTER.size}")
    if slots > MAX_SLOTS or max(first, second) > footer:
        raise ValueError("its header is out of range")
    # For "no optimizer state", onert points m at the footer and onert-micro at 0.
    if second == 0 and first in (0, footer):
        return Circle(_section(content, HEADER.size, footer, slots), None, *FOOTER.unpack_from(content, footer))
    bounds = itertools.pairwise((HEADER.size, first, second, footer))
    weights, firsts, seconds = (_section(content, start, end, slots) for start, end in bounds)
    if any(m.size != v.size or m.size not in (0, w.size) for w, m, v in zip(weights, firsts, seconds, strict=True)):
        raise ValueError("its moments do not match its weights")
    return Circle(weights, (firsts, seconds), *FOOTER.unpack_from(content, footer))


def read_circle(path: Path) -> tuple[Circle, bytes]:
    """The tensors, which are read-only views, and the bytes that they view."""
    with file_errors(path, "read the checkpoint"):
        if path.stat().st_size > MAX_COUNTER + FOOTER.size:
            raise TrainerError(f"{path}: too large for a circle checkpoint")
        content = path.read_bytes()
    if not content.startswith(MAGIC):
        raise TrainerError(f"{path}: not a circle checkpoint")
    try:
        return _decode(content), content
    except ValueError as error:
        raise TrainerError(f"{path}: the circle checkpoint is truncated or damaged: {error}") from None
