"""Files that appear whole or not at all, also after a crash or a power cut."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from cudatrainer.errors import file_errors
from cudatrainer.support.outputs import require_replaceable
from cudatrainer.support.platforms import replace_durably

TEMPORARY_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary name, whose file becomes `path` if the block succeeds."""
    with file_errors(path, "write"):
        require_replaceable(path)
        temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
        try:
            temporary.unlink(missing_ok=True)  # an earlier version may have left a link to a good file
            yield temporary
            replace_durably(temporary, path)
        finally:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with replacing(path) as temporary, open(temporary, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def append_whole(file: FileIO, content: bytes) -> None:
    """A full disk leaves none of it."""
    size = file.seek(0, os.SEEK_END)
    try:
        while content:
            content = content[file.write(content) :]
    except BaseException:
        file.truncate(size)
        raise


def atomic_copy(source: Path, path: Path) -> None:
    """Never a hard link: a user who then copies a file onto one name would overwrite the other too."""
    with replacing(path) as temporary:
        shutil.copyfile(source, temporary)
        with open(temporary, "r+b") as copy:
            os.fsync(copy.fileno())
        with suppress(OSError):
            os.utime(temporary, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))
