"""Net files that are compressed as a whole: by zstd, or with every value in LEB128. Plain bytes go in and come out."""

import bisect
import io
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers.sizes import WIDTHS, file_size, size_of
from cudatrainer.nets.layout import LEB128, ZSTD
from cudatrainer.support.zipping import zipped

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
Piece = bytes | memoryview


def compressed(path: Path, pieces: Iterable[Piece], method: str | None) -> Iterator[Piece]:
    """A piece that holds a tensor has its type and shape."""
    if method == LEB128:
        from cudatrainer.formats import leb128  # it needs numba, for which no --help should wait

        yield from (leb128.encoded(np.asarray(piece)) for piece in pieces if len(piece))
    elif method == ZSTD:
        with zipped(path, frame := io.BytesIO(), "wb", "zst") as stream:
            stream.writelines(pieces)
        yield frame.getbuffer()
    else:
        yield from pieces


def _value_count(architecture: Architecture) -> int:
    return sum(math.prod(part.shape) for part in architecture.layout.parts(architecture.topology))


def _without_leb128(path: Path, content: bytes, asked: Architecture) -> bytes:
    """Each value has one byte below 128, so those tell the width."""
    from cudatrainer.formats import leb128

    count = int(np.count_nonzero(np.frombuffer(content, np.int8) >= 0))
    place = bisect.bisect_left(WIDTHS, count, key=lambda width: _value_count(asked.with_width(width)))
    found = asked.with_width(WIDTHS[min(place, len(WIDTHS) - 1)])
    if _value_count(found) != count:
        raise TrainerError(
            f"{path}: the net is truncated, damaged or another network: {asked.name} has no net of {count} values "
            f"in LEB128; width {found.width} has {_value_count(found)}"
        )
    tensors = [np.empty(math.prod(part.shape), part.dtype) for part in found.layout.parts(found.topology)]
    try:
        leb128.decode_into(content, tensors)
    except ValueError as error:
        raise TrainerError(f"{path}: the net is damaged, or another network: it {error}") from None
    return b"".join(values.data for values in tensors)


def _at_most(path: Path, stream: BinaryIO, asked: Architecture, bytes_per_byte: int = 1) -> bytes:
    room, content = bytes_per_byte * file_size(asked.with_width(WIDTHS[-1])), io.BytesIO()
    while block := stream.read(1 << 22):
        if content.write(block) and content.tell() > room:
            raise TrainerError(f"{path}: it holds more than any net of {asked.name}")
    return content.getvalue()


def uncompressed(path: Path, file: BinaryIO, asked: Architecture) -> BinaryIO:
    """Engines publish a net in zstd whether or not their build takes it so."""
    if file.read(len(ZSTD_MAGIC)) == ZSTD_MAGIC:
        file.seek(0)
        try:
            file = io.BytesIO(_at_most(path, zipped(path, file, "rb", "zst"), asked))
        except (TrainerError, MemoryError):
            raise
        except Exception as error:  # the library's own kind differs between Pythons
            raise TrainerError(f"{path}: the net is cut short or damaged: {error}") from None
    file.seek(0)
    if asked.layout.compression == LEB128 and size_of(file):
        return io.BytesIO(_without_leb128(path, _at_most(path, file, asked, 2), asked))
    return file
