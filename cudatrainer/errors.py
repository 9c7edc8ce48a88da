"""Failures that the user can act on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LONGEST_WORD, LONGEST_MESSAGE = 500, 3000  # in characters


def _without_middle(text: str, most: int) -> str:
    kept = most // 3
    return text if len(text) <= most else f"{text[:kept]}[...]{text[-kept:]}"


def shortened(message: str) -> str:
    """Cuts the middle out of a huge path or value. The words around it name the cause, so they stay."""
    words_cut = re.sub(r"\S+", lambda word: _without_middle(word[0], LONGEST_WORD), message)
    return _without_middle(words_cut, LONGEST_MESSAGE)


class TrainerError(Exception):
    """Bad input or a failing machine. The message is one line that names the cause."""

    def __str__(self) -> str:
        return shortened(super().__str__())


@contextmanager
def file_errors(path: Path, action: str) -> Iterator[None]:
    """Turns an OSError into `PATH: cannot ACTION: reason`."""
    try:
        yield
    except OSError as error:
        raise TrainerError(f"{path}: cannot {action}: {error.strerror or error}") from error


class OverflowingValue(TrainerError):
    """A weight does not fit the engine's file. Its checkpoint is still good."""
