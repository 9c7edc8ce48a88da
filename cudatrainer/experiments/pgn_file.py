"""The file that gets a match's games. It only ever grows by whole pairs, also while several matches share it."""

import os
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.atomic import append_whole
from cudatrainer.support.platforms import locked_byte

# Two locks are told apart by their byte: one is held for a write, and the other is shared by all matches under way.
WRITING_BYTE, IN_USE_BYTE = 0, 1


class PgnFile:
    """The file is opened at the first pair, so a match that fails to start changes nothing."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._file: FileIO | None = None
        self._held, self.had_games = ExitStack(), False

    def append(self, games: str) -> None:
        with file_errors(self.path, "write"), locked_byte(file := self._file or self._open(), WRITING_BYTE):
            _append_games(file, games.encode())

    def _open(self) -> FileIO:
        self._file = file = self._held.enter_context(FileIO(self.path, "a+"))
        if self._overwrite:
            try:
                with locked_byte(file, IN_USE_BYTE, waits=False):
                    file.truncate(0)
            except BlockingIOError:
                raise TrainerError(
                    f"{self.path}: another match is writing to it; leave out --overwrite, or give another --pgn"
                ) from None
        self._held.enter_context(locked_byte(file, IN_USE_BYTE, is_shared=True))
        self.had_games = file.seek(0, os.SEEK_END) > 0
        return file

    def close(self) -> None:
        self._held.close()


def _append_games(file: FileIO, content: bytes) -> None:
    if size := file.seek(0, os.SEEK_END):  # another program's last game may lack the blank line that must follow it
        file.seek(max(size - 2, 0))
        ending = file.read(2)
        content = b"\n" * (2 - len(ending) + len(ending.rstrip(b"\n"))) + content
    append_whole(file, content)
