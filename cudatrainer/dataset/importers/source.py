"""A window that slides over an input's content."""

from collections.abc import Iterable
from pathlib import Path

from cudatrainer.errors import file_errors

PIECE_BYTES = 1 << 19
NO_END = 1 << 62


class Source:
    """Memory grows only with bytes that are really there. `pieces` raises EOFError if its stream stops short."""

    def __init__(self, path: Path, pieces: Iterable[bytes | memoryview], offset: int = 0) -> None:
        self.path, self._pieces = path, iter(pieces)
        self.offset = offset  # in the content
        self.is_cut = False  # known once it has been read to the end
        self._window = memoryview(b"")

    def peek(self, count: int) -> memoryview:
        """The next `count` bytes; fewer only at the end."""
        if len(self._window) < count:
            pieces: list[bytes | memoryview] = [self._window] if self._window else []
            size = len(self._window)
            try:
                with file_errors(self.path, "read"):
                    while size < count and (piece := next(self._pieces, None)) is not None:
                        pieces.append(piece)
                        size += len(piece)
            except EOFError:
                self.is_cut = True
            if size > len(self._window):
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

    def read(self, count: int) -> bytes:
        """As a file's, for tarfile."""
        return bytes(self.take(count))
