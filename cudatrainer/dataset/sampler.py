"""An endless stream of accepted records, fixed by the seed.

Each pass visits all blocks in a keyed permutation. A window is a stretch of that order: read, filtered and
shuffled. It depends on nothing but its number, so any thread may make it, and a place in the stream is just
a window and an offset.
"""

import threading
import time
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from cudatrainer.board.bits import random_bits, random_key
from cudatrainer.board.records import FAULTS, Records, find_faults
from cudatrainer.dataset.data_file import BLOCK_RECORDS, Block, DataFile
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import SkipRules, filter_and_shuffle
from cudatrainer.errors import TrainerError
from cudatrainer.support.compile_cache import compiled
from cudatrainer.support.log import log
from kernels.spec import ceil_div

WINDOW_BLOCKS = 64
WINDOW_RECORDS = WINDOW_BLOCKS * BLOCK_RECORDS
SMALLEST_WINDOW = 16384  # a set smaller than this is repeated within a window
# Rather than hang, give up on data of which so many windows in a row yield less than this share.
BARREN_WINDOWS, BARREN_SHARE = 16, 1e-4


class Cursor(NamedTuple):
    window: int = 0
    offset: int = 0


class Damage(NamedTuple):
    """The invalid records of one block."""

    block: Block
    records: int
    first: int
    fault: str


class Window(NamedTuple):
    accepted: Records
    examined: int
    damage: list[Damage]
    seconds: float


class DamageReport:
    """Counts each invalid record once, however often it is read, and warns once for each file."""

    def __init__(self) -> None:
        self._seen: set[Block] = set()
        self.by_file: Counter[Path] = Counter()
        self._by_reading: Counter[DataFile] = Counter()  # one path may be given twice

    def add(self, damage: Damage) -> None:
        file, path = damage.block.file, damage.block.path
        if damage.block not in self._seen:
            if path not in self.by_file:
                log.warning(f"{path}: skipping invalid records, such as record {damage.first} ({damage.fault})")
            self._seen.add(damage.block)
            self.by_file[path] += damage.records
            self._by_reading[file] += damage.records
            if 2 * self._by_reading[file] > file.records:
                raise file.mostly_invalid(
                    self._by_reading[file], file.records, f"record {damage.first}: {damage.fault}"
                )


@compiled
def permute(index: int, count: int, key: int) -> int:
    """A keyed permutation of range(count): a Feistel network, repeated until it lands within the range."""
    bits = 1
    while 1 << 2 * bits < count:
        bits += 1
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for stage in range(6):
            left, right = right, left ^ (random_bits(key, 8 * right + stage) & mask)
        index = left << bits | right
        if index < count:
            return index


class Sampler:
    def __init__(
        self,
        data: DataSet,
        rules: SkipRules,
        key: int,
        damage: DamageReport,
        threads: int = 1,
        cursor: Cursor = Cursor(),  # noqa: B008 (immutable)
    ) -> None:
        self.data, self.key, self.cursor = data, key, cursor
        self.busy_seconds = 0.0
        self._rules, self._damage, self._threads = rules, damage, threads
        self._windows_a_pass = ceil_div(data.blocks, WINDOW_BLOCKS)
        self._repeats = ceil_div(SMALLEST_WINDOW, data.records) if self._windows_a_pass == 1 else 1
        self._pool = ThreadPoolExecutor(threads, "sampler")
        self._of_thread = threading.local()
        self._ahead: deque[Future[Window]] = deque()
        self._current: Records | None = None
        self._recent: deque[tuple[int, int]] = deque(maxlen=BARREN_WINDOWS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def passes_before(self, cursor: Cursor) -> int:
        return cursor.window * self._repeats // self._windows_a_pass

    def take(self, count: int) -> list[Records]:
        """The next `count` records, in pieces, so that a worker can do the copying."""
        pieces = []
        while count:
            if self._current is None:
                self._current = self._next_window()
            window, offset = self.cursor
            pieces.append(self._current[offset : offset + count])
            count -= len(pieces[-1])
            self.cursor = Cursor(window, offset + len(pieces[-1]))
            if self.cursor.offset >= len(self._current):
                self.cursor, self._current = Cursor(window + 1), None
        return pieces

    def _next_window(self) -> Records:
        while len(self._ahead) <= self._threads:
            self._ahead.append(self._pool.submit(self._make_window, self.cursor.window + len(self._ahead)))
        window = self._ahead.popleft().result()
        self.busy_seconds += window.seconds
        for damage in window.damage:
            self._damage.add(damage)
        self._recent.append((len(window.accepted), window.examined))
        accepted, examined = map(sum, zip(*self._recent, strict=True))
        if len(self._recent) == BARREN_WINDOWS and accepted < BARREN_SHARE * examined:
            share = f"all but {accepted} of {examined:,} sampled" if accepted else "all the"
            rules = "the skip rules" + " and --frozenVariants" * bool(self._rules.keep_by_material.min() < 1)
            raise TrainerError(f"{self.data}: {rules} reject {share} positions")
        return window.accepted

    def _make_window(self, number: int) -> Window:
        began = time.perf_counter()
        lap, place = divmod(number, self._windows_a_pass)
        first, end = (k * self.data.blocks // self._windows_a_pass for k in (place, place + 1))
        order = random_key(self.key, "pass", lap)
        blocks = [self.data.block(permute(k, self.data.blocks, order)) for k in range(first, end)]
        starts = np.cumsum([0] + [block.records for block in blocks])
        if not hasattr(self._of_thread, "records"):  # kept, because the system is slow to hand out fresh pages
            self._of_thread.records = np.empty((WINDOW_RECORDS, 4), np.int64)
        records = self._of_thread.records[: starts[-1]]
        for block, start in zip(blocks, starts, strict=False):
            block.read_into(records[start : start + block.records])
        if self._repeats > 1:
            records = np.tile(records, (self._repeats, 1))
        accepted, invalid = filter_and_shuffle(records, self._rules, random_key(self.key, "window", number))

        damage = []
        bounds = np.searchsorted(invalid, starts)
        for k in np.flatnonzero(np.diff(bounds)):
            index = invalid[bounds[k]]
            fault = FAULTS[find_faults(records[index : index + 1])[0]]
            count = int(bounds[k + 1] - bounds[k])
            damage.append(Damage(blocks[k], count, int(blocks[k].first + index - starts[k]), fault))
        return Window(accepted, len(records), damage, time.perf_counter() - began)
