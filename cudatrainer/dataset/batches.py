"""Sorts examples into the order that the kernels want (the vocabulary is in `kernels.buffers`)."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Boards, Examples
from cudatrainer.nets.architecture import Architecture
from cudatrainer.support.compile_cache import compiled
from kernels.buffers import CHUNK, GROUP, SPILL_SLABS, Batch, Counts, chunk_l1_halves, max_groups
from kernels.bursts import BOARD_WORDS, TARGET_WORD, BoardBatch
from kernels.cpu.simd import Memory, load, peek, prefetch, store
from kernels.spec import BUCKET_ROWS, MAX_PIECES, OWN_KING_ROWS

Array: TypeAlias = np.ndarray


class _Geometry(NamedTuple):
    """What compiled code needs of an architecture."""

    padding: int
    short_lengths: NDArray[np.int64]  # by output bucket; a list that is longer takes the kernels one more round of four
    has_king: NDArray[np.bool_]  # [bucket][square]
    chunk_l1_halves: int


@functools.lru_cache
def _geometry(architecture: Architecture) -> _Geometry:
    topology = architecture.topology
    fewest = np.array([architecture.material_of(each)[0][0] for each in range(topology.output_buckets)])
    has_king = np.array([np.isin(np.arange(64), squares) for squares in topology.ft.king_squares])
    short_lengths = np.minimum(fewest + -fewest % 4, MAX_PIECES - 1)
    return _Geometry(topology.ft.padding, short_lengths, has_king, chunk_l1_halves(topology))


@compiled
def _count_and_place(keys: Array, places: Array, starts: Array) -> None:
    for index in range(len(keys)):
        starts[peek(keys, index) + 2] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    for index in range(len(keys)):  # this moves each class's start to that of the next
        places[index] = starts[peek(keys, index) + 1]
        starts[peek(keys, index) + 1] += 1


def _rank(keys: NDArray[np.uint16], classes: int) -> tuple[Array, Array]:
    """A stable counting sort: each item's place, and where each class starts."""
    places, starts = np.empty(len(keys), np.uint32), np.zeros(classes + 2, np.int64)
    _count_and_place(keys, places, starts)
    return places, starts[:-1]


@compiled
def _cut_groups(starts: Array, groups: Array, output_bucket_groups: Array) -> None:
    group = 0
    for output_bucket in range(len(starts) - 1):
        output_bucket_groups[output_bucket] = group
        for first in range(starts[output_bucket], starts[output_bucket + 1], GROUP):
            count = min(GROUP, starts[output_bucket + 1] - first)
            groups[4 * group], groups[4 * group + 1], groups[4 * group + 2] = output_bucket, first, count
            group += 1
    output_bucket_groups[len(starts) - 1] = group


def _sort_positions(output_buckets: Array, batch: Batch[Array] | BoardBatch[Array]) -> tuple[Array, Array]:
    """Returns each example's position, and where each output bucket starts."""
    positions, starts = _rank(output_buckets.astype(np.uint16), len(batch.output_bucket_groups) - 1)
    batch.groups[:] = 0
    _cut_groups(starts, batch.groups, batch.output_bucket_groups)
    return positions, starts


@compiled
def _place_targets(own_targets: Array, positions: Array, targets: Array) -> None:
    for index, position in enumerate(positions):
        targets[position] = own_targets[index]


@compiled
def _perspective_keys(given: Array, own_output_buckets: Array, geometry: _Geometry, keys: Array) -> None:
    output_buckets = len(geometry.short_lengths)
    for index in range(len(keys)):
        at, output_bucket = index * MAX_PIECES, peek(own_output_buckets, index >> 1)
        is_long = peek(given, at + peek(geometry.short_lengths, output_bucket)) != geometry.padding
        bucket, l1_half = peek(given, at) // BUCKET_ROWS, 2 * output_bucket + (index & 1)
        keys[index] = 2 * (bucket * 2 * output_buckets + l1_half) + is_long


@compiled
def _place_perspectives(given: Array, output_buckets: Array, positions: Array, places: Array, lists: Memory) -> None:
    features, perspectives, l1_halves, slots = lists
    for index in range(len(places)):
        slot, perspective = peek(places, index), 2 * peek(positions, index >> 1) + (index & 1)
        prefetch(features, peek(places, min(index + 16, len(places) - 1)) * MAX_PIECES)
        store(features, slot * MAX_PIECES, load(given, index * MAX_PIECES, MAX_PIECES))
        perspectives[slot], slots[perspective] = perspective, slot
        l1_halves[slot] = 2 * peek(output_buckets, index >> 1) + (index & 1)


def _sort_perspectives(examples: Examples, positions: Array, geometry: _Geometry, batch: Batch[Array]) -> Array:
    """Returns where each L1 half of each bucket starts. Within one, neighbours mostly share a list length."""
    given, keys = examples.features.reshape(-1), np.empty(2 * len(positions), np.uint16)
    _perspective_keys(given, examples.output_buckets, geometry, keys)
    places, starts = _rank(keys, 2 * (len(batch.l1_half_starts) - 1))
    lists = batch.features, batch.perspectives, batch.l1_halves, batch.slots
    _place_perspectives(given, examples.output_buckets, positions, places, lists)
    return starts[::2].copy()


@compiled
def _cut_chunks(starts: Array, l1_halves: Array, chunks: Array, first_chunks: Array, most: int) -> None:
    """Cuts each bucket, whose L1 halves begin at `starts`, into chunks with up to `most` of those."""
    chunk, halves = 0, (len(starts) - 1) // (len(first_chunks) - 1)
    for bucket in range(len(first_chunks) - 1):
        first = starts[bucket * halves]
        while first < starts[(bucket + 1) * halves]:
            end = min(first + CHUNK, starts[bucket * halves + min(peek(l1_halves, first) + most, halves)])
            chunks[4 * chunk], chunks[4 * chunk + 1] = first, end - first
            chunk, first = chunk + 1, end
        first_chunks[bucket + 1] = chunk


@compiled
def _cut_segments(first_chunks: Array, chunks: Array, segments: Array, spills: Array) -> int:
    """Cuts popular buckets into even segments, so that no owner has much more to do than another."""
    slab, at, longest = len(spills) - 1, 0, -(-first_chunks[-1] // SPILL_SLABS)
    for bucket in range(len(spills) - 1):
        spills[bucket], first_chunk = slab, first_chunks[bucket]
        count = first_chunks[bucket + 1] - first_chunk
        pieces = -(-count // longest) if count else 1
        for piece in range(pieces):
            begin, end = first_chunk + count * piece // pieces, first_chunk + count * (piece + 1) // pieces
            segments[at] = slab + piece - 1 if piece else bucket
            segments[at + 1], segments[at + 2], segments[at + 3] = begin, end - begin, bucket
            for chunk in range(begin, end):
                chunks[4 * chunk + 2] = segments[at]
            at += 4
        slab += pieces - 1
    spills[-1] = slab
    return at // 4


def _cut_buckets(starts: Array, batch: Batch[Array], most_halves: int) -> tuple[int, int]:
    """Returns how many chunks and segments it has made."""
    first_chunks = np.zeros(len(batch.bucket_spills), np.int64)
    _cut_chunks(starts, batch.l1_halves, batch.chunks, first_chunks, most_halves)
    count = _cut_segments(first_chunks, batch.chunks, batch.segments, batch.bucket_spills)
    segments = batch.segments.reshape(-1, 4)[:count]
    segments[:] = segments[np.argsort(~segments[:, 2], kind="stable")]  # the longest first
    return int(first_chunks[-1]), count


@compiled
def _list_king_rows(segments: Array, has_king: Array, king_rows: Array) -> int:
    count = 0
    for at in range(0, len(segments), 4):
        slab, chunk_count, bucket = segments[at], segments[at + 2], segments[at + 3]
        for square in range(64):
            if chunk_count and has_king[bucket, square]:
                king_rows[count] = slab * BUCKET_ROWS + OWN_KING_ROWS + square
                count += 1
    return count


def arrange(examples: Examples, architecture: Architecture, batch: Batch[Array]) -> NDArray[np.uint32]:
    """Fills a host batch with at least one example. Returns the position that each of them got."""
    geometry = _geometry(architecture)
    assert 0 < len(examples.targets) <= batch.capacity
    positions, _ = _sort_positions(examples.output_buckets, batch)
    _place_targets(examples.targets, positions, batch.targets)
    batch.l1_half_starts[:] = starts = _sort_perspectives(examples, positions, geometry, batch)
    chunks, segments = _cut_buckets(starts, batch, geometry.chunk_l1_halves)
    king_rows = _list_king_rows(batch.segments[: 4 * segments], geometry.has_king, batch.king_rows)
    batch.counts = Counts(len(positions), int(batch.output_bucket_groups[-1]), chunks, segments, king_rows)
    return positions


@compiled
def _place_boards(boards: Boards, positions: Array, words: Array, floats: Array) -> None:
    given = boards.words.reshape(-1)
    for index in range(len(positions)):
        position = peek(positions, index)
        store(words, 4 * position, load(given, 4 * index, 4))
        store(floats, position * BOARD_WORDS + TARGET_WORD, load(boards.targets, index, 1))


def arrange_boards(boards: Boards, batch: BoardBatch[Array]) -> None:
    """Fills a step of a host burst. The positions are in the order that `arrange` would give them."""
    assert len(boards.targets) * BOARD_WORDS == batch.boards.size
    positions, starts = _sort_positions(boards.output_buckets, batch)
    _place_boards(boards, positions, batch.boards.view(np.int64), batch.boards.view(np.float32))
    batch.l1_half_starts[::2], batch.l1_half_starts[1::2] = 2 * starts, starts[:-1] + starts[1:]


def cut_evenly(batch: Batch[Array]) -> None:
    """Gives a flat net's host batch the chunks, segments and counts that serve whatever boards it will get."""
    starts = np.array([0, 2 * batch.capacity])
    batch.l1_halves[:] = 0
    chunks, segments = _cut_buckets(starts, batch, 1)
    batch.counts = Counts(batch.capacity, max_groups(batch.topology, batch.capacity), chunks, segments, 0)
