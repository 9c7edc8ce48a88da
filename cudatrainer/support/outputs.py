"""What a command may write to."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.support.file_kinds import is_as_named, title_of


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


def check_output(
    path: Path,
    inputs: Iterable[Path],
    extensions: Sequence[str] = (),
    *,
    is_earlier_output: Callable[[Path], bool] = is_as_named,
    overwrite: bool = False,
    needs_folder: bool = True,
) -> None:
    """Guards every output, before any work is done. It never lets one replace an input.

    Without `overwrite`, a file that is there must be empty, or what the same kind of call has written earlier.
    """
    require_replaceable(path)
    for source in inputs if path.exists() else ():
        if source.exists() and path.samefile(source):
            raise TrainerError(f"{path}: the output would replace the input {source}; choose another name")
    if extensions and path.suffix.lower() not in extensions:
        raise TrainerError(f"{path}: the output's name must end in {' or '.join(extensions)}")
    if needs_folder and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise TrainerError(f"{path}: cannot write: the folder {path.parent} is missing or read-only")
    if path.exists() and path.stat().st_size and not overwrite and not is_earlier_output(path):
        raise TrainerError(
            f"{path}: the output would replace {title_of(path)}, which is not an earlier output of this kind; "
            "choose another name, or give --overwrite"
        )
