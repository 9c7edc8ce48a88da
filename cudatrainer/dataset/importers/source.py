"""The bytes of an input file, decompressed on the way."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from cudatrainer.errors import TrainerError, file_errors

PIECE_BYTES = 1 << 19
GZIP_MAGIC = b"\x1f\x8b\x08"
ZSTD_MAGICS = b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"  # a frame; the skippable frame that pzstd starts with
COMPRESSED_SUFFIXES = ".gz", ".zst"
# A decompressor returns all that its input expands to. With these doses that is at most 32 MiB.
GZIP_DOSE, ZSTD_DOSE = 1 << 14, 1 << 10

_begin_gzip_member = functools.partial(zlib.decompressobj, 16 + zlib.MAX_WBITS)


class _Decompressor(Protocol):
    """Of one gzip member or zstd frame."""

    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /) -> bytes: ...


class Source:
    """A window that slides over a file's content. Memory grows only with bytes that are really there."""

    def __init__(self, path: Path, file: BinaryIO, is_plain: bool = False) -> None:
        self.path, self._file = path, file
        self.offset = 0  # in the content
        self.is_cut = False  # the compressed stream stopped short; known once it has been read to the end
        self._window = memoryview(b"")
        self._pieces = self._plain() if is_plain else self._choose_pieces()

    @property
    def file_offset(self) -> int:
        return self._file.tell()

    def peek(self, count: int) -> memoryview:
        """The next `count` bytes; fewer only at the end."""
        if len(self._window) < count:
            pieces: list[bytes | memoryview] = [self._window]
            size = len(self._window)
            with file_errors(self.path, "read"):
                while size < count and (piece := next(self._pieces, None)) is not None:
                    pieces.append(piece)
                    size += len(piece)
            if len(pieces) > 1:
                self._window = memoryview(b"".join(pieces))
        return self._window[:count]

    def skip(self, count: int) -> None:
        """Passes bytes that `peek` has shown."""
        self._window = self._window[count:]
        self.offset += count

    def take(self, count: int) -> memoryview:
        content = self.peek(count)
        self.skip(len(content))
        return content

    def _plain(self) -> Iterator[bytes]:
        return iter(lambda: self._file.read(PIECE_BYTES), b"")

    def _choose_pieces(self) -> Iterator[bytes]:
        head = self._file.read(GZIP_DOSE)
        self._file.seek(0)
        if head.startswith(GZIP_MAGIC):
            # Three bytes are a weak signature: they could be the first ranks of a board.
            if self.path.suffix.lower() == ".gz" or _inflates(head):
                return self._decompressed(_begin_gzip_member, zlib.error, GZIP_DOSE)
        elif head.startswith(ZSTD_MAGICS):
            try:
                import zstandard
            except ImportError:
                raise TrainerError(f"{self.path}: reading zstd needs a package: pip install zstandard") from None
            return self._decompressed(zstandard.ZstdDecompressor().decompressobj, zstandard.ZstdError, ZSTD_DOSE)
        return self._plain()

    def _decompressed(
        self, begin_frame: Callable[[], _Decompressor], failure: type[Exception], dose: int
    ) -> Iterator[bytes]:
        # The libraries' file readers would hide a cut (zstandard), or lose the last bytes before it (gzip, xopen).
        frame: _Decompressor | None = None
        unused = b""
        while packed := unused or self._file.read(dose):
            if frame is None:
                frame = begin_frame()
            try:
                yield frame.decompress(packed)
            except failure as error:
                raise TrainerError(f"{self.path}: cannot decompress: {error}") from None
            unused = b""
            if frame.eof:
                unused, frame = frame.unused_data, None
        self.is_cut = frame is not None


def _inflates(head: bytes) -> bool:
    try:
        return bool(_begin_gzip_member().decompress(head, PIECE_BYTES))
    except zlib.error:
        return False


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    with file_errors(path, "read"):
        file = open(path, "rb")  # noqa: SIM115 (the caller's own errors are not errors of this file)
    with file:
        yield Source(path, file)
