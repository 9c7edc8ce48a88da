"""Failures that the user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class TrainerError(Exception):
    """Bad input or a failing machine. The message is one line that names the cause."""


@contextmanager
def file_errors(path: Path, action: str) -> Iterator[None]:
    """Turns an OSError into `PATH: cannot ACTION: reason`."""
    try:
        yield
    except OSError as error:
        raise TrainerError(f"{path}: cannot {action}: {error.strerror or error}") from error


class OverflowingValue(TrainerError):
    """A weight does not fit the engine's file. Its checkpoint is still good."""
