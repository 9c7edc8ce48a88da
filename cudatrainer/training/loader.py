"""Keeps a ring of pinned batches filled ahead of the network."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np

from cudatrainer.board.bits import random_key
from cudatrainer.board.records import Records
from cudatrainer.dataset.batches import arrange, arrange_boards
from cudatrainer.dataset.features import Labelling, make_boards, make_examples
from cudatrainer.dataset.sampler import Cursor, Sampler
from cudatrainer.device.base import Device, Pinned, PinnedBatch, PinnedBurst
from cudatrainer.nets.architecture import Architecture
from kernels.spec import Topology


def pinned_ring(device: Device, topology: Topology, batch_size: int, threads: int) -> list[Pinned]:
    """A batch or a burst for each loader thread, and a few that wait for the device."""
    kind = PinnedBurst if topology.is_flat else PinnedBatch
    return [kind(device, topology, batch_size) for _ in range(threads + 3)]


class _Order(NamedTuple):
    """For one batch."""

    pieces: list[Records]
    labelling: Labelling


class Loader:
    """Hands out the sampler's records as batches, in order. `labelling(k)` is the k-th batch's, but for its key.

    A flat net gets them in bursts, none of which runs over the end of an iteration.
    """

    def __init__(
        self,
        sampler: Sampler,
        ring: list[Pinned],
        threads: int,
        architecture: Architecture,
        labelling: Callable[[int], Labelling],
        iteration_steps: int,
    ) -> None:
        self.cursor = self._began_at = sampler.cursor  # just after the last batch that was handed out
        self._sampler, self._ring, self._threads = sampler, ring, threads
        self._architecture, self._labelling, self._iteration_steps = architecture, labelling, iteration_steps
        self._pool = ThreadPoolExecutor(threads, "loader")
        self._ahead: deque[tuple[Pinned, Cursor, Future[float]]] = deque()
        self._ordered = 0
        self._filling_seconds = 0.0

    def __enter__(self) -> Self:
        for batch in self._ring:
            self._order(batch)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    @property
    def passes(self) -> int:
        """How often the whole data set has been handed out by this loader."""
        return self._sampler.passes_before(Cursor(self.cursor.window - self._began_at.window))

    @property
    def busy_seconds(self) -> float:
        """How long the work so far would have taken with every thread busy."""
        return (self._filling_seconds + self._sampler.busy_seconds) / self._threads

    def wait(self) -> None:
        """Until the whole ring is filled."""
        wait(filled for _, _, filled in self._ahead)

    @contextmanager
    def next_batch(self) -> Iterator[Pinned]:
        """The batch's upload must be enqueued within the block; afterwards the batch is refilled."""
        batch, self.cursor, filled = self._ahead.popleft()
        self._filling_seconds += filled.result()
        yield batch
        self._order(batch)

    def _next_order(self, batch_size: int) -> _Order:
        key = random_key(self._sampler.key, "batch", *self._sampler.cursor)
        labelling = self._labelling(self._ordered)._replace(key=key)
        self._ordered += 1
        return _Order(self._sampler.take(batch_size), labelling)

    def _order(self, batch: Pinned) -> None:
        if isinstance(batch, PinnedBurst):
            batch.steps = min(len(batch.batches), self._iteration_steps - self._ordered % self._iteration_steps)
            orders = [self._next_order(batch.capacity) for _ in range(batch.steps)]
            filled = self._pool.submit(_fill_burst, batch, orders, self._architecture)
        else:
            filled = self._pool.submit(_fill, batch, self._next_order(batch.capacity), self._architecture)
        self._ahead.append((batch, self._sampler.cursor, filled))


def _fill(batch: PinnedBatch, order: _Order, architecture: Architecture) -> float:
    """Returns the seconds that it took, without the wait for the batch to be free."""
    began = time.perf_counter()
    examples = make_examples(np.concatenate(order.pieces), architecture, order.labelling)
    seconds = time.perf_counter() - began
    batch.uploaded.synchronize()
    began = time.perf_counter()
    arrange(examples, architecture, batch)
    return seconds + time.perf_counter() - began


def _fill_burst(burst: PinnedBurst, orders: list[_Order], architecture: Architecture) -> float:
    burst.uploaded.synchronize()
    began = time.perf_counter()
    for batch, (pieces, labelling) in zip(burst.batches, orders, strict=False):
        records = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        arrange_boards(make_boards(records, architecture, labelling), batch)
    return time.perf_counter() - began
