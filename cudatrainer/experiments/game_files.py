"""The files of generateData. They only ever grow by whole games, in the order of the games' numbers.

So a file tells by its length which games it has, and is the same however often its command was interrupted. A game
that ends before an earlier one waits as a file of its own, in a hidden folder that also holds the settings.
"""

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Self

import numpy as np

from cudatrainer.board.bits import random_key
from cudatrainer.dataset.exporters.viriformat import count_games
from cudatrainer.dataset.held_games import validation_file
from cudatrainer.dataset.importers.viriformat import MOVE_BYTES, WINDOW_BYTES
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.atomic import append_whole, atomic_write
from cudatrainer.support.platforms import locked_folder


def _whole_games(path: Path) -> int:
    """How many a file has. What a crash has left of another is cut off."""
    size = path.stat().st_size if path.exists() else 0
    words = np.memmap(path, np.uint32, "r", shape=size // MOVE_BYTES) if size >= MOVE_BYTES else np.empty(0, np.uint32)
    games, end = count_games(np.asarray(words))
    if words[end + WINDOW_BYTES // MOVE_BYTES :].any():
        raise TrainerError(
            f"{path}: it is damaged at byte {end * MOVE_BYTES}; go on in another file, with another --seed"
        )
    del words
    if size > end * MOVE_BYTES:
        os.truncate(path, end * MOVE_BYTES)
    return games


class _GameFile:
    def __init__(self, path: Path, numbers: Iterator[int], waiting: Path) -> None:
        """`numbers` are those of all the games that belong in it."""
        self.path, self._waiting = path, waiting
        self.games = _whole_games(path)
        self._numbers = itertools.islice(numbers, self.games, None)
        self.next = next(self._numbers)
        self._take_in_waiting()

    def _append(self, game: bytes) -> None:
        with file_errors(self.path, "write"):
            self.path.parent.mkdir(exist_ok=True)
            with FileIO(self.path, "a") as file:
                append_whole(file, game)
        self.games, self.next = self.games + 1, next(self._numbers)

    def _take_in_waiting(self) -> None:
        while (path := self._waiting / str(self.next)).exists():
            self._append(path.read_bytes())
            path.unlink()

    def add(self, number: int, game: bytes) -> None:
        if number == self.next:
            self._append(game)
            return self._take_in_waiting()
        with atomic_write(self._waiting / str(number)) as file:
            file.write(game)


class GameFiles(ExitStack):
    def __init__(self, path: Path, settings: Mapping[str, object], seed: int, held_share: float) -> None:
        """`settings` are all that decides a game, by their flags."""
        super().__init__()
        self._path, self._settings, self._seed, self._held_share = (
            path,
            json.loads(json.dumps(settings)),
            seed,
            held_share,
        )
        self._folder = path.with_name(f".{path.name}.state")
        self.paths = [path, *([validation_file(path)] if held_share else [])]

    def _is_held(self, number: int) -> bool:
        return random_key(self._seed, "held", number) % 2**32 < self._held_share * 2**32

    def require_own(self) -> None:
        """Any games that are there must be this command's."""
        if not (taken := [path for path in (self._path, validation_file(self._path)) if path.exists()]):
            return
        advice = "Choose another --out, or give --overwrite"
        try:
            recorded = json.loads((self._folder / "settings.json").read_bytes())
        except (OSError, ValueError):
            raise TrainerError(f"{taken[0]}: it exists, and generateData has no record of it. {advice}") from None
        if differing := [flag for flag, value in self._settings.items() if recorded.get(flag) != value]:
            raise TrainerError(f"{taken[0]}: its games were played with another {', '.join(differing)}. {advice}")

    def open(self, overwrite: bool) -> Self:
        with file_errors(self._path, "write"):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                self.enter_context(locked_folder(self._folder))
            except BlockingIOError:
                raise TrainerError(f"{self._path}: another generateData is writing to it") from None
            for path in (self._path, validation_file(self._path)) if overwrite else ():
                path.unlink(missing_ok=True)
            self.require_own()
            waiting = self._folder / "waiting"
            if not any(path.exists() for path in self.paths):
                shutil.rmtree(waiting, ignore_errors=True)
                with atomic_write(self._folder / "settings.json") as file:
                    file.write(json.dumps(self._settings, indent=1).encode())
                self._path.touch()
            waiting.mkdir(exist_ok=True)
            numbers = itertools.filterfalse(self._is_held, itertools.count()), filter(self._is_held, itertools.count())
            self.files = [_GameFile(path, own, waiting) for path, own in zip(self.paths, numbers, strict=False)]
        return self

    def missing(self, games: int) -> Iterator[int]:
        """The numbers of those that have yet to be played."""
        waiting, firsts = set(os.listdir(self._folder / "waiting")), [file.next for file in self.files]
        return (n for n in range(min(firsts), games) if n >= firsts[self._is_held(n)] and str(n) not in waiting)

    def add(self, number: int, game: bytes) -> None:
        self.files[self._is_held(number)].add(number, game)
