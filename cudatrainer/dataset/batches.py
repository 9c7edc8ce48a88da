"""Sorts examples into the order that the kernels want (the vocabulary is in `kernels.buffers`)."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Boards, Examples
from cudatrainer.nets.architecture import Architecture
from cudatrainer.support.compile_cache import compiled
from kernels.buffers import CHUNK, CHUNK_MATRICES, GROUP, SPILL_SLABS, Batch, Counts, max_groups
from kernels.bursts import BOARD_WORDS, TARGET_WORD, BoardBatch
from kernels.cpu.simd import load, peek, prefetch, store
from kernels.spec import BUCKET_ROWS, MAX_PIECES, OWN_KING_ROWS

Array: TypeAlias = np.ndarray


class _Geometry(NamedTuple):
    """What compiled code needs of an architecture."""

    padding: int
    short_lengths: NDArray[np.int64]  # by variant; a list that is longer takes the kernels one more round of four
    has_king: NDArray[np.bool_]  # [bucket][square]


@functools.lru_cache
def _geometry(architecture: Architecture) -> _Geometry:
    topology = architecture.topology
    fewest = np.array([architecture.material_of(variant)[0][0] for variant in range(topology.variants)])
    has_king = np.array([np.isin(np.arange(64), squares) for squares in topology.ft.king_squares])
    return _Geometry(topology.ft.padding, np.minimum(fewest + -fewest % 4, MAX_PIECES - 1), has_king)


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
def _sort_positions(own_variants: Array, groups: Array, variant_groups: Array) -> tuple[Array, Array]:
    """Returns each example's position, and where each variant starts."""
    variants = len(variant_groups) - 1
    positions, starts = _rank(own_variants, variants)
    group = 0
    for variant in range(variants):
        variant_groups[variant] = group
        for first in range(starts[variant], starts[variant + 1], GROUP):
            count = min(GROUP, starts[variant + 1] - first)
            groups[4 * group], groups[4 * group + 1], groups[4 * group + 2] = variant, first, count
            group += 1
    variant_groups[variants] = group
    groups[4 * group :] = 0
    return positions, starts


@compiled
def _place_targets(own_targets: Array, positions: Array, targets: Array) -> None:
    for index, position in enumerate(positions):
        targets[position] = own_targets[index]


@compiled
def _sort_perspectives(
    given: Array, own_variants: Array, positions: Array, geometry: _Geometry, lists: tuple[Array, ...]
) -> Array:
    """Returns where each matrix of each bucket starts. Within a matrix, neighbours mostly share a list length."""
    buckets, variants = len(geometry.has_king), len(geometry.short_lengths)
    features, perspectives, matrices, slots = lists
    keys = np.empty(2 * len(positions), np.uint16)
    for index in range(len(keys)):
        at, variant = index * MAX_PIECES, peek(own_variants, index >> 1)
        is_long = peek(given, at + peek(geometry.short_lengths, variant)) != geometry.padding
        bucket, matrix = peek(given, at) // BUCKET_ROWS, 2 * variant + (index & 1)
        keys[index] = 2 * (bucket * 2 * variants + matrix) + is_long
    places, starts = _rank(keys, 4 * buckets * variants)
    for index in range(len(keys)):
        slot, perspective = peek(places, index), 2 * peek(positions, index >> 1) + (index & 1)
        prefetch(features, peek(places, min(index + 16, len(keys) - 1)) * MAX_PIECES)
        store(features, slot * MAX_PIECES, load(given, index * MAX_PIECES, MAX_PIECES))
        perspectives[slot], slots[perspective] = perspective, slot
    for key in range(len(starts) - 1):
        matrices[starts[key] : starts[key + 1]] = key % (4 * variants) // 2
    return starts[::2].copy()


@compiled
def _cut_chunks(starts: Array, matrices: Array, chunks: Array, chunk: int) -> int:
    """Cuts one bucket, whose matrices begin at `starts`, into chunks from number `chunk` on. Returns the next."""
    first = starts[0]
    while first < starts[-1]:
        end = min(first + CHUNK, starts[min(matrices[first] + CHUNK_MATRICES, len(starts) - 1)])
        chunks[4 * chunk], chunks[4 * chunk + 1] = first, end - first
        chunk, first = chunk + 1, end
    return chunk


@compiled
def _cut_buckets(starts: Array, matrices: Array, chunks: Array, segments: Array, spills: Array) -> tuple[int, int]:
    """Cuts popular buckets into even segments, so that no owner has much more to do than another."""
    buckets = len(spills) - 1
    bucket_matrices = (len(starts) - 1) // buckets
    first_chunks = np.zeros(buckets + 1, np.int64)
    for bucket in range(buckets):
        own_starts = starts[bucket * bucket_matrices : (bucket + 1) * bucket_matrices + 1]
        first_chunks[bucket + 1] = _cut_chunks(own_starts, matrices, chunks, first_chunks[bucket])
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
    positions, _ = _sort_positions(examples.variants, batch.groups, batch.variant_groups)
    _place_targets(examples.targets, positions, batch.targets)
    lists = batch.features, batch.perspectives, batch.matrices, batch.slots
    starts = _sort_perspectives(examples.features.reshape(-1), examples.variants, positions, geometry, lists)
    batch.matrix_starts[:] = starts
    chunks, segments = _cut_buckets(starts, batch.matrices, batch.chunks, batch.segments, batch.bucket_spills)
    king_rows = _list_king_rows(batch.segments[: 4 * segments], geometry.has_king, batch.king_rows)
    batch.counts = Counts(len(positions), int(batch.variant_groups[-1]), chunks, segments, king_rows)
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
    positions, starts = _sort_positions(boards.variants, batch.groups, batch.variant_groups)
    _place_boards(boards, positions, batch.boards.view(np.int64), batch.boards.view(np.float32))
    batch.matrix_starts[::2], batch.matrix_starts[1::2] = 2 * starts, starts[:-1] + starts[1:]


def cut_evenly(batch: Batch[Array]) -> None:
    """Gives a flat net's host batch the chunks, segments and counts that serve whatever boards it will get."""
    starts = np.array([0, 2 * batch.capacity])
    batch.matrices[:] = 0
    chunks, segments = _cut_buckets(starts, batch.matrices, batch.chunks, batch.segments, batch.bucket_spills)
    batch.counts = Counts(batch.capacity, max_groups(batch.topology, batch.capacity), chunks, segments, 0)
