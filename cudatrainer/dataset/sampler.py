"""An endless stream of accepted records, fixed by the seed.

It comes in windows. Each depends on nothing but its number, so any thread may make it, and a place in the stream is
just a window and an offset. `windows.py` makes them of Caissa's records, and `pools.py` of any data.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from cudatrainer.board.records import Records
from cudatrainer.dataset.damage import DamageReport
from cudatrainer.dataset.filters import SkipRules
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.windows import BlockWindows, Window, Windows
from cudatrainer.errors import TrainerError

# Rather than hang, give up on data of which so many windows in a row yield less than this share.
BARREN_WINDOWS, BARREN_SHARE = 16, 1e-4


class Cursor(NamedTuple):
    window: int = 0
    offset: int = 0


def _windows_of(mix: Mix, rules: SkipRules, key: int, threads: int) -> Windows:
    if not mix.needs_pools:
        return BlockWindows(mix.data, rules, key, mix.side)
    from cudatrainer.dataset.pools import PoolWindows  # a run on Caissa's records needs no importer

    return PoolWindows(mix, rules, key, threads)


class Sampler:
    def __init__(
        self,
        mix: Mix,
        rules: SkipRules,
        key: int,
        damage: DamageReport,
        threads: int = 1,
        cursor: Cursor = Cursor(),  # noqa: B008 (immutable)
    ) -> None:
        self.key, self.cursor = key, cursor
        self.busy_seconds = 0.0
        self._data, self._rules, self._damage, self._threads = mix.data, rules, damage, threads
        self._windows = _windows_of(mix, rules, key, threads)
        self._workers = ThreadPoolExecutor(threads, "sampler")
        self._ahead: deque[Future[Window]] = deque()
        self._current: Records | None = None
        self._recent: deque[tuple[int, int]] = deque(maxlen=BARREN_WINDOWS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._windows.close()
        self._workers.shutdown(cancel_futures=True)

    def passes_before(self, cursor: Cursor) -> int:
        return self._windows.passes_before(cursor.window)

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

    def take_once(self, most: int) -> list[Records]:
        """Up to `most` records from the start, but no more than the first pass has."""
        pieces = []
        while most > 0 and not self.passes_before(self.cursor):
            pieces.append(self._made_window().accepted[:most])
            most, self.cursor = most - len(pieces[-1]), Cursor(self.cursor.window + 1)
        return pieces

    def _made_window(self) -> Window:
        while len(self._ahead) <= self._threads:
            self._ahead.append(self._workers.submit(self._windows.maker(self.cursor.window + len(self._ahead))))
        window = self._ahead.popleft().result()
        self.busy_seconds += window.seconds
        for damage in window.damage:
            self._damage.add(damage)
        return window

    def _next_window(self) -> Records:
        window = self._made_window()
        self._recent.append((len(window.accepted), window.examined))
        accepted, examined = map(sum, zip(*self._recent, strict=True))
        if len(self._recent) == BARREN_WINDOWS and accepted < BARREN_SHARE * examined:
            share = f"all but {accepted} of {examined:,} sampled" if accepted else "all the"
            rules = "the skip rules" + (" and --frozenVariants" if self._rules.keep_by_material.min() < 1 else "")
            raise TrainerError(f"{self._data}: {rules} reject {share} positions")
        return window.accepted
