"""Sorts examples into the order that the kernels want (the vocabulary is in `kernels.common`)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudatrainer.compile_cache import compiled
from cudatrainer.dataset.features import Examples
from kernels.common import BUCKET_ROWS, CHUNK, CHUNK_HALVES, GROUP, MAX_PIECES, SPILL_SLABS, Batch, Counts
from kernels.cpu.simd import load, peek, prefetch, store

Array = NDArray[Any]


@compiled
def _rank(keys: Array, classes: int) -> tuple[Array, Array]:
    """A stable counting sort: each item's place, and where each class starts."""
    starts = np.zeros(classes + 1, np.int64)
    for key in keys:
        starts[key + 1] += 1
    starts = np.cumsum(starts)
    places, following = np.empty(len(keys), np.uint32), starts.copy()
    for index, key in enumerate(keys):
        places[index] = following[key]
        following[key] += 1
    return places, starts


@compiled
def _sort_positions(examples: Examples, targets: Array, groups: Array, variant_groups: Array) -> Array:
    variants = len(variant_groups) - 1
    positions, starts = _rank(examples.variants, variants)
    for index, position in enumerate(positions):
        targets[position] = examples.targets[index]
    group = 0
    for variant in range(variants):
        variant_groups[variant] = group
        for first in range(starts[variant], starts[variant + 1], GROUP):
            count = min(GROUP, starts[variant + 1] - first)
            groups[4 * group], groups[4 * group + 1], groups[4 * group + 2] = variant, first, count
            group += 1
    variant_groups[variants] = group
    return positions


@compiled
def _sort_perspectives(examples: Examples, positions: Array, sizes: tuple, lists: tuple) -> Array:
    """Returns where each half of each bucket starts. Within a half, neighbours mostly share a list length."""
    buckets, variants, padding = sizes
    features, perspectives, halves, slots = lists
    given = examples.features.reshape(-1)
    keys = np.empty(2 * len(positions), np.uint16)
    for index in range(len(keys)):
        at, variant = index * MAX_PIECES, peek(examples.variants, index >> 1)
        is_long = peek(given, at + min(4 * variant + 4, MAX_PIECES - 1)) != padding
        keys[index] = 4 * (peek(given, at) // BUCKET_ROWS * variants + variant) + 2 * (index & 1) + is_long
    places, starts = _rank(keys, 4 * buckets * variants)
    for index in range(len(keys)):
        slot, perspective = peek(places, index), 2 * peek(positions, index >> 1) + (index & 1)
        prefetch(features, peek(places, min(index + 16, len(keys) - 1)) * MAX_PIECES)
        store(features, slot * MAX_PIECES, load(given, index * MAX_PIECES, MAX_PIECES))
        perspectives[slot], slots[perspective] = perspective, slot
    for key in range(len(starts) - 1):
        halves[starts[key] : starts[key + 1]] = key % (4 * variants) // 2
    return starts[::2].copy()


@compiled
def _cut_chunks(starts: Array, halves: Array, chunks: Array, chunk: int) -> int:
    """Cuts one bucket, whose halves begin at `starts`, into chunks from number `chunk` on. Returns the next number."""
    first = starts[0]
    while first < starts[-1]:
        end = min(first + CHUNK, starts[min(halves[first] + CHUNK_HALVES, len(starts) - 1)])
        chunks[4 * chunk], chunks[4 * chunk + 1] = first, end - first
        chunk, first = chunk + 1, end
    return chunk


@compiled
def _cut_buckets(starts: Array, halves: Array, chunks: Array, segments: Array, spills: Array) -> tuple[int, int]:
    """Cuts popular buckets into even segments, so that no owner has much more to do than another."""
    buckets = len(spills) - 1
    bucket_halves = len(starts) // buckets
    first_chunks = np.zeros(buckets + 1, np.int64)
    for bucket in range(buckets):
        own_starts = starts[bucket * bucket_halves : (bucket + 1) * bucket_halves + 1]
        first_chunks[bucket + 1] = _cut_chunks(own_starts, halves, chunks, first_chunks[bucket])
    longest = -(-first_chunks[buckets] // SPILL_SLABS)
    found = []
    slab = buckets
    for bucket in range(buckets):
        spills[bucket], first_chunk = slab, first_chunks[bucket]
        count = first_chunks[bucket + 1] - first_chunk
        pieces = max(1, -(-count // longest))
        for piece in range(pieces):
            begin, end = first_chunk + count * piece // pieces, first_chunk + count * (piece + 1) // pieces
            found.append((slab + piece - 1 if piece else bucket, begin, end - begin, bucket))
            chunks[4 * begin + 2 : 4 * end : 4] = found[-1][0]
        slab += pieces - 1
    spills[buckets] = slab
    shortfalls = np.empty(len(found), np.int64)
    for index in range(len(found)):
        shortfalls[index] = longest - found[index][2]
    for index, place in enumerate(_rank(shortfalls, longest + 1)[0]):
        for field in range(4):
            segments[4 * place + field] = found[index][field]
    return first_chunks[buckets], len(found)


def arrange(examples: Examples, batch: Batch[Array]) -> NDArray[np.uint32]:
    """Fills a host batch with at least one example. Returns the position that each of them got."""
    shape = batch.shape
    assert 0 < len(examples.targets) <= batch.capacity
    positions = _sort_positions(examples, batch.targets, batch.groups, batch.variant_groups)
    lists = batch.features, batch.perspectives, batch.halves, batch.slots
    starts = _sort_perspectives(examples, positions, (shape.buckets, shape.variants, shape.padding), lists)
    batch.half_starts[:] = starts
    chunks, segments = _cut_buckets(starts, batch.halves, batch.chunks, batch.segments, batch.bucket_spills)
    batch.counts = Counts(len(positions), int(batch.variant_groups[-1]), chunks, segments)
    return positions
