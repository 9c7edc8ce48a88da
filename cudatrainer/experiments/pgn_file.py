"""The file that gets a match's games. It only ever grows by whole pairs, also while several matches share it."""

import fcntl
import os
from io import FileIO
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.atomic import append_whole

# Two locks are told apart by their byte: one is held for a write, and the other is shared by all matches under way.
WRITING_BYTE, IN_USE_BYTE = 0, 1


class PgnFile:
    """The file is opened at the first pair, so a match that fails to start changes nothing."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._file: FileIO | None = None
        self.had_games = False

    def append(self, games: str) -> None:
        with file_errors(self.path, "write"):
            file = self._file or self._open()
            fcntl.lockf(file, fcntl.LOCK_EX, 1, WRITING_BYTE)
            try:
                _append_games(file, games.encode())
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, WRITING_BYTE)

    def _open(self) -> FileIO:
        self._file = file = FileIO(self.path, "a+")
        if self._overwrite:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, IN_USE_BYTE)
            except (BlockingIOError, PermissionError):
                raise TrainerError(
                    f"{self.path}: another match is writing to it; leave out --overwrite, or give another --pgn"
                ) from None
            file.truncate(0)
        fcntl.lockf(file, fcntl.LOCK_SH, 1, IN_USE_BYTE)
        self.had_games = file.seek(0, os.SEEK_END) > 0
        return file

    def close(self) -> None:
        if self._file:
            self._file.close()


def _append_games(file: FileIO, content: bytes) -> None:
    size = file.seek(0, os.SEEK_END)
    if size:  # another program's last game may lack the blank line that must follow it
        ending = os.pread(file.fileno(), 2, max(size - 2, 0))
        content = b"\n" * (2 - len(ending) + len(ending.rstrip(b"\n"))) + content
    append_whole(file, content)
