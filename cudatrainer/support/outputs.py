"""The check that comes before a command writes a file."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cudatrainer.errors import TrainerError


def check_output(path: Path, inputs: Iterable[Path], extensions: Sequence[str] = (), needs_folder: bool = True) -> None:
    """Refuses, before any work is done, a file that cannot be written or that would replace an input."""
    if path.is_dir():
        raise TrainerError(f"{path}: the output is a folder; give a file name")
    if path.exists():
        for source in inputs:
            if source.exists() and path.samefile(source):
                raise TrainerError(f"{path}: the output would replace the input {source}; choose another name")
        if not path.is_file():
            raise TrainerError(f"{path}: the output is not a regular file")
    if extensions and path.suffix.lower() not in extensions:
        raise TrainerError(f"{path}: the output's name must end in {' or '.join(extensions)}")
    if needs_folder and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise TrainerError(f"{path}: cannot write: the folder {path.parent} is missing or read-only")
