"""What a command may write to."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cudatrainer.errors import TrainerError


def reserve_standard_descriptors() -> None:
    """If stdout or stderr is closed, the next file would get its number, and with it whatever is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def require_replaceable(path: Path) -> None:
    """An output replaces only a regular file, or a link to one. /dev/stdout is a link into /proc."""
    if path.is_dir():
        raise TrainerError(f"{path}: the output is a folder, not a file")
    if (path.exists() and not path.is_file()) or (path.is_symlink() and os.readlink(path).startswith("/proc/")):
        raise TrainerError(f"{path}: the output is not a regular file")


def check_output(path: Path, inputs: Iterable[Path], extensions: Sequence[str] = (), needs_folder: bool = True) -> None:
    """Refuses, before any work is done, a file that cannot be written or that would replace an input."""
    require_replaceable(path)
    if path.exists():
        for source in inputs:
            if source.exists() and path.samefile(source):
                raise TrainerError(f"{path}: the output would replace the input {source}; choose another name")
    if extensions and path.suffix.lower() not in extensions:
        raise TrainerError(f"{path}: the output's name must end in {' or '.join(extensions)}")
    if needs_folder and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise TrainerError(f"{path}: cannot write: the folder {path.parent} is missing or read-only")
