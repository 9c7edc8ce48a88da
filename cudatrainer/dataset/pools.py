"""Windows of any data, which may be in the order of its games.

A pool is some 16 million positions, from ranges all over the files: decoded, filtered, and left in their order. It is
dealt out like cards, a position to each of its windows in turn. So the positions of a game all go to different
windows, and a batch has fewer that are alike than it would have after a shuffle of the pool.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from cudatrainer.board.bits import random_key, uniform
from cudatrainer.board.records import Records
from cudatrainer.dataset.damage import Damage
from cudatrainer.dataset.filters import SkipRules, filter_in_order
from cudatrainer.dataset.importers.entries import PLACEHOLDER
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.order import share_of_pass
from cudatrainer.dataset.ranges import ByteRange, Ranges, games_buffer
from cudatrainer.dataset.selection import select
from cudatrainer.dataset.shuffle import shuffle_in_place
from cudatrainer.dataset.windows import SMALLEST_WINDOW, Window
from cudatrainer.errors import TrainerError
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.simd import load, store
from kernels.spec import ceil_div

POOL_POSITIONS, WINDOW_POSITIONS = 1 << 24, 1 << 16  # before the filters
PIECE_POSITIONS = 1 << 18  # a thread's task
SELECTED_AT_ONCE = 1 << 13  # their records stay in the cache until the skip rules have seen them
# Windows that follow each other take hands that lie this share of a round apart, and so from different games.
GOLDEN_SECTION = (3 - math.sqrt(5)) / 2
LEAST_USED = 0.25  # of a pool. One path that gives little repeats positions rather than waste all the others'
LARGEST_WINDOW = 8 * WINDOW_POSITIONS  # a path with a tiny weight leaves positions out rather than take the memory


class Part(NamedTuple):
    """The data that has one weight."""

    name: object
    ranges: Ranges
    share: float
    pools_a_pass: int


class Piece(NamedTuple):
    records: Records
    examined: int
    damage: list[Damage]
    seconds: float


class Pool(NamedTuple):
    decks: list[tuple[Records, int, int]]  # a piece's records, how many to deal of them, and a key
    examined: int
    damage: list[Damage]
    seconds: float


@compiled
def _deal(records: Records, dealt: int, key: int, hand: int, hands: int, out: Records, at: int) -> int:
    """Adds one hand to `out`. To deal more or fewer than there are, records are repeated or left out evenly."""
    step, phase = len(records) / max(dealt, 1), uniform(key)
    for turn in range((hand + (key >> 32)) % hands, dealt, hands):
        store(out, 4 * at, load(records, 4 * min(int((turn + phase) * step), len(records) - 1), 4))
        at += 1
    return at


def _parts_of(mix: Mix) -> list[Part]:
    data, parts = mix.data, []
    sources = zip(data.paths, data.sources, mix.weights, strict=True) if mix.weights else [(data, data.members, 1.0)]
    for name, files, weight in sources:
        ranges, share = Ranges(files), weight / sum(mix.weights or [1])
        pools = min(math.ceil(ranges.positions / (share * POOL_POSITIONS)), len(ranges) // 2)
        parts.append(Part(name, ranges, share, max(pools, 1)))
    return parts


class PoolWindows:
    def __init__(self, mix: Mix, rules: SkipRules, key: int, threads: int) -> None:
        self._mix, self._rules, self._key, self._parts = mix, rules, key, _parts_of(mix)
        positions = sum(part.ranges.positions // part.pools_a_pass for part in self._parts)
        self._hands = 1 << (max(min(positions, POOL_POSITIONS) - 1, 1) // WINDOW_POSITIONS).bit_length()
        self._own = own = threading.local()
        self._workers = ThreadPoolExecutor(threads, "decoder", lambda: setattr(own, "buffer", games_buffer()))
        self._tasks: dict[int, list[tuple[int, list[ByteRange]]]] = {}  # by pool: each piece's part and ranges
        self._pieces: dict[int, list[Future[Piece]]] = {}
        self._current: tuple[int, Callable[[], Pool]] | None = None

    def passes_before(self, number: int) -> int:
        return number // self._hands // max(part.pools_a_pass for part in self._parts)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def maker(self, number: int) -> Callable[[], Window]:
        pool, place = divmod(number, self._hands)
        if not self._current or self._current[0] != pool:
            self._order(pool, 1.0)
            parts = [part for part, _ in self._tasks.pop(pool)]
            self._current = pool, cache(partial(self._gather, pool, parts, self._pieces.pop(pool)))
        self._order(pool + 1, 2 * place / self._hands)  # by and by, so that a short draw decodes only one pool
        return partial(self._make, number, self._current[1])

    def _order(self, pool: int, share: float) -> None:
        """Has at least this share of a pool's pieces under way."""
        if pool not in self._tasks:
            self._tasks[pool], self._pieces[pool] = [], []
            for index, part in enumerate(self._parts):
                members = share_of_pass(len(part.ranges), part.pools_a_pass, pool, random_key(self._key, index))
                count = min(ceil_div(part.ranges.positions // part.pools_a_pass, PIECE_POSITIONS), len(members))
                self._tasks[pool] += [(index, [part.ranges[k] for k in members[j::count]]) for j in range(count)]
        tasks, pieces = self._tasks[pool], self._pieces[pool]
        for number in range(len(pieces), min(int(share * len(tasks)), len(tasks))):
            pieces.append(self._workers.submit(self._decode, tasks[number][1], random_key(self._key, pool, number)))

    def _decode(self, ranges: list[ByteRange], key: int) -> Piece:
        began, examined, damage, accepted = time.perf_counter(), 0, list[Damage](), [np.empty((0, 4), np.int64)]
        for each in ranges:
            filters, scale = self._mix.filters_of(each.file), self._mix.scales.get(each.file, 1.0)
            side = self._mix.side
            for entries in each.entries(damage, self._own.buffer):
                if side and side.has_games(each.file):
                    entries["drop"][~side.has_entries(entries)] = PLACEHOLDER  # which no filter lets pass
                for first in range(0, len(entries), SELECTED_AT_ONCE):
                    keys = (random_key(key, purpose, len(accepted)) for purpose in ("filters", "rules"))
                    records = select(entries[first : first + SELECTED_AT_ONCE], filters, scale, next(keys))
                    records = filter_in_order(records, self._rules, next(keys))
                    accepted.append(side.of_records(records) if side and not side.has_games(each.file) else records)
                examined += len(entries)
        return Piece(np.concatenate(accepted), examined, damage, time.perf_counter() - began)

    def _gather(self, number: int, parts: list[int], futures: list[Future[Piece]]) -> Pool:
        pieces = [future.result() for future in futures]
        found = np.bincount(parts, [len(piece.records) for piece in pieces], len(self._parts))
        affordable = []  # the size of pool that each large part can fill
        for part, count in zip(self._parts, found, strict=True):
            if part.pools_a_pass > 1:
                affordable.append(count / part.share)
            elif not count and found.any():
                raise TrainerError(f"{part.name}: it has a weight, but the filters and skip rules leave nothing of it")
        size = max(min(affordable, default=found.sum()), LEAST_USED * found.sum())
        if not self._mix.is_released:
            size = min(size, max(self._hands * LARGEST_WINDOW, found.sum()))
        examined, decks = sum(piece.examined for piece in pieces), []
        size *= ceil_div(SMALLEST_WINDOW, max(examined, 1))
        for index, (owner, piece) in enumerate(zip(parts, pieces, strict=True)):
            dealt = round(len(piece.records) * size * self._parts[owner].share / max(found[owner], 1))
            decks.append((piece.records, dealt, random_key(self._key, "deck", number, index)))
        damage = [each for piece in pieces for each in piece.damage]
        return Pool(decks, examined, damage, sum(piece.seconds for piece in pieces))

    def _make(self, number: int, gather: Callable[[], Pool]) -> Window:
        pool, hands = gather(), self._hands
        began, hand = time.perf_counter(), number * (round(GOLDEN_SECTION * hands) | 1) % hands
        records, count = np.empty((sum(dealt // hands + 1 for _, dealt, _ in pool.decks), 4), np.int64), 0
        for deck in pool.decks:
            count = _deal(*deck, hand, hands, records, count)
        shuffle_in_place(records[:count], random_key(self._key, "window", number))
        seconds = time.perf_counter() - began + pool.seconds / hands
        return Window(records[:count], ceil_div(pool.examined, hands), pool.damage, seconds)
