"""Inputs that symbolic links make appear twice, such as `latest` beside the folder that it points to."""

import os
from pathlib import Path


class Aliases:
    def __init__(self) -> None:
        self._first_names: dict[str, str] = {}

    def earlier_name(self, path: Path) -> str | None:
        """Another name under which this file or folder has come before. Giving one name twice is taken as meant."""
        name = os.path.abspath(path)
        first = self._first_names.setdefault(os.path.realpath(path), name)
        return None if first == name else first
