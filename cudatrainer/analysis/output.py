"""Tables for people to read, and the check that comes before a file is written."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cudatrainer.errors import TrainerError

WIDEST_PADDING = 72  # one long path must not push every other row off the screen


class Section(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]  # the first is the header

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"  {line}" for line in aligned_lines(self.rows))])


def aligned_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [min(max(map(len, column)), WIDEST_PADDING) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shown(number: float, spec: str) -> str:
    return "-" if math.isnan(number) else format(number, spec)


def check_output(path: Path, inputs: Iterable[Path], extensions: Sequence[str] = ()) -> None:
    """Refuses, before any work is done, a file that cannot be written or that would replace an input."""
    if path.is_dir():
        raise TrainerError(f"{path}: the output is a folder; give a file name")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise TrainerError(f"{path}: the output would replace an input")
    if path.exists() and not path.is_file():
        raise TrainerError(f"{path}: the output is not a regular file")
    if extensions and path.suffix.lower() not in extensions:
        raise TrainerError(f"{path}: the output's name must end in {' or '.join(extensions)}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise TrainerError(f"{path}: cannot write: the folder {path.parent} is missing or read-only")
