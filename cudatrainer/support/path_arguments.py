"""The paths that programs pass to the API."""

import reprlib
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.support import values


def path_argument(name: str, value: object) -> Path:
    try:
        return Path(values.path(value))
    except (ValueError, TypeError):
        raise TrainerError(f"{name}: expected a path, not {reprlib.repr(value)}") from None
