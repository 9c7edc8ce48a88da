import tracemalloc
from collections import Counter

import numpy as np
import pytest

from cudatrainer.dataset.shuffle import Shuffle, shuffled


def numbered(count, block):
    for first in range(0, count, block):
        yield np.arange(first, min(first + block, count))[:, None] * 4 + np.arange(4)


def order(count, seed, capacity, folder):
    blocks = shuffled(numbered(count, 77), Shuffle(seed, 32 * capacity), folder)
    records = np.concatenate([block.copy() for block in blocks])
    assert (records == records[:, :1] + np.arange(4)).all()
    return records[:, 0] // 4


@pytest.mark.parametrize("capacity", [7, 500, 999, 1000, 1001])
def test_every_record_comes_out_once_in_an_order_that_the_seed_fixes(tmp_path, capacity):
    first, again, other = (order(1000, seed, capacity, tmp_path).tolist() for seed in (1, 1, 2))
    assert sorted(first) == list(range(1000))
    assert first == again != other
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("capacity", [2, 4])
def test_all_orders_are_equally_likely(tmp_path, capacity):
    counts = Counter(tuple(order(4, seed, capacity, tmp_path)) for seed in range(720))
    assert len(counts) == 24
    assert sum((count - 30) ** 2 / 30 for count in counts.values()) < 49.7  # chi-squared, 23 degrees, p = 0.001


def test_where_a_record_lands_does_not_depend_on_where_it_was(tmp_path):
    counts = np.histogram2d(np.arange(100_000), order(100_000, 1, 3000, tmp_path), 20)[0]
    assert ((counts - 250) ** 2 / 250).sum() < 449.8  # chi-squared, 361 degrees, p = 0.001


def test_memory_stays_near_the_limit(tmp_path):
    order(10, 1, 4, tmp_path)  # compiles
    tracemalloc.start()
    try:
        count = sum(map(len, shuffled(numbered(1 << 20, 1024), Shuffle(1, 2 << 20), tmp_path)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 1 << 20 and peak < 2.5 * 2**20
