"""The names of a run that cannot be replaced for now, since on Windows another program has their files open."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.runs.folder import RunFolder
from cudatrainer.support.atomic import atomic_copy
from cudatrainer.support.log import log
from cudatrainer.support.platforms import is_in_use


def _pending(name: Path) -> Path:
    return name.with_stem(f"{name.stem}-pending")


class HeldNames:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._stand_ins: dict[Path, Path] = {}

    def file_of(self, name: Path) -> Path:
        """Where the content is that belongs under this name."""
        return self._stand_ins.get(name, name)

    def _takes(self, name: Path, write: Callable[[Path], object]) -> bool:
        try:
            write(name)
        except TrainerError as error:
            if not is_in_use(error):
                raise
            return False
        self._stand_ins.pop(name, None)
        self._folder.prune([_pending(name)])
        return True

    def write(self, name: Path, write: Callable[[Path], object], stand_in: Path | None = None) -> Path:
        """Returns the name that it has used."""
        if not self._takes(name, write):
            write(stand_in := stand_in or _pending(name))
            if name not in self._stand_ins:
                log.warning(f"{name}: another program holds it open, so it is saved as {stand_in.name} for now")
            self._stand_ins[name] = stand_in
        return self.file_of(name)

    def settle(self, waits: Callable[[], bool]) -> None:
        """Gives each file its own name, if that has become free or while `waits` says so."""
        has_waited = False
        while True:
            for name, stand_in in list(self._stand_ins.items()):
                self._takes(name, functools.partial(atomic_copy, stand_in))
            if not self._stand_ins or not waits():
                return
            if not has_waited:
                log.warning(f"the next stage waits until {', '.join(map(str, self._stand_ins))} is closed")
            has_waited = True
            time.sleep(1)
