"""Windows of Caissa's records, which are taken to be shuffled already.

Each pass visits all blocks in a keyed permutation. A window is a stretch of that order: read, filtered and shuffled.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from cudatrainer.board.bits import random_key
from cudatrainer.board.records import FAULTS, Records, find_faults
from cudatrainer.dataset.damage import Damage
from cudatrainer.dataset.data_file import BLOCK_RECORDS
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import SkipRules, filter_and_shuffle
from cudatrainer.dataset.order import share_of_pass
from cudatrainer.dataset.splitting import Side
from kernels.spec import ceil_div

WINDOW_BLOCKS = 64
WINDOW_RECORDS = WINDOW_BLOCKS * BLOCK_RECORDS
SMALLEST_WINDOW = 16384  # a set smaller than this is repeated within a window


class Window(NamedTuple):
    accepted: Records
    examined: int
    damage: list[Damage]
    seconds: float


class Windows(Protocol):
    def maker(self, number: int) -> Callable[[], Window]:
        """It is asked in ascending order, by one thread. Any thread may call what it gives."""

    def passes_before(self, number: int) -> int: ...

    def close(self) -> None: ...


class BlockWindows:
    def __init__(self, data: DataSet, rules: SkipRules, key: int, side: Side | None) -> None:
        self._data, self._rules, self._key, self._side = data, rules, key, side
        self._windows_a_pass = ceil_div(data.blocks, WINDOW_BLOCKS)
        self._repeats = ceil_div(SMALLEST_WINDOW, data.records) if self._windows_a_pass == 1 else 1
        self._of_thread = threading.local()

    def maker(self, number: int) -> Callable[[], Window]:
        return partial(self._make, number)

    def passes_before(self, number: int) -> int:
        return number * self._repeats // self._windows_a_pass

    def close(self) -> None:
        """It has no threads of its own."""

    def _make(self, number: int) -> Window:
        began = time.perf_counter()
        blocks = list(map(self._data.block, share_of_pass(self._data.blocks, self._windows_a_pass, number, self._key)))
        starts = np.cumsum([0] + [block.records for block in blocks])
        if not hasattr(self._of_thread, "records"):  # kept, because the system is slow to hand out fresh pages
            self._of_thread.records = np.empty((WINDOW_RECORDS, 4), np.int64)
        records = self._of_thread.records[: starts[-1]]
        for block, start in zip(blocks, starts, strict=False):
            block.read_into(records[start : start + block.records])
        if self._repeats > 1:
            records = np.tile(records, (self._repeats, 1))
        accepted, invalid = filter_and_shuffle(records, self._rules, random_key(self._key, "window", number))
        if self._side:
            accepted = self._side.of_records(accepted)

        damage = []
        bounds = np.searchsorted(invalid, starts)
        for k in np.flatnonzero(np.diff(bounds)):
            index = invalid[bounds[k]]
            fault = FAULTS[find_faults(records[index : index + 1])[0]]
            (file, first, _), count = blocks[k], int(bounds[k + 1] - bounds[k])
            damage.append(Damage(file, first, count, f"record {first + index - starts[k]}", fault))
        return Window(accepted, len(records), damage, time.perf_counter() - began)
