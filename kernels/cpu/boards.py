"""From a board to its two feature lists. The loader calls this, and so does a flat net's step."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels.bursts import FLIP_RANKS, OTHER_FILE, OTHER_RANK, SIDE_ROWS, TRANSPOSE, WHITE_KING
from kernels.cpu import simd
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, Vec, convert, load, peek, scratch, store, zeros
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Table

PIECE_NUMBERS = np.arange(MAX_PIECES, dtype=np.int16)
# For each occupancy of a rank, the occupied files and then the others.
FILES = np.array([sorted(range(8), key=lambda file: ~rank >> file & 1) for rank in range(256)], np.uint8).ravel()
SQUARES_ROOM = MAX_PIECES + 8


class Board(NamedTuple):
    """As `kernels.bursts` describes it."""

    occupied: int
    low_codes: int  # the first 16 pieces
    high_codes: int
    black_to_move: int
    symmetry: int


@inline
def board_at(words: Memory, index: int) -> Board:
    """From boards that are four int64 each."""
    at, flags = 4 * index, peek(words, 4 * index + 3) >> 32
    return Board(peek(words, at), peek(words, at + 1), peek(words, at + 2), flags & 1, flags >> 1)


class KingPlaces(NamedTuple):
    """These tables have an entry for each square of the king, as its own side sees the board."""

    file_flips: NDArray[np.int64]
    first_rows: NDArray[np.int64]  # of the bucket
    padding: int


@functools.cache
def king_places(ft: Table) -> KingPlaces:
    squares, buckets = np.arange(64), np.zeros(64, np.int64)
    file_flips = np.where(ft.is_mirrored & (squares % 8 >= 4), OTHER_FILE, 0)
    for bucket, king_squares in enumerate(ft.king_squares):
        buckets[list(king_squares)] = bucket
    return KingPlaces(file_flips, BUCKET_ROWS * buckets[squares ^ file_flips], ft.padding)


@inline
def _squares(occupied: int) -> Vec:
    """The pieces' squares in ascending order, and then arbitrary lanes. It takes a rank at a time, without a branch."""
    squares, count = scratch(np.uint8, SQUARES_ROOM), 0
    store(squares, 0, zeros(np.uint8, MAX_PIECES))
    for rank in range(8):
        files = occupied >> 8 * rank & 255
        store(squares, count, load(FILES, 8 * files, 8) + 8 * rank)
        count += simd.popcount(files)
    return convert(load(squares, 0, MAX_PIECES), np.int16)


@inline
def _codes(board: Board) -> Vec:
    words = scratch(np.int64, 2)
    words[0], words[1] = board.low_codes, board.high_codes
    pairs = simd.reinterpret(load(words, 0, 2), np.uint8)
    return convert(simd.interleave(pairs & 15, pairs >> 4), np.int16)


@inline
def _turned(squares: Vec, symmetry: int) -> Vec:
    squares = squares ^ (symmetry & FLIP_RANKS) * OTHER_RANK
    return (squares & 7) << 3 | squares >> 3 if symmetry & TRANSPOSE else squares


@inline
def _perspective(rows: Vec, present: Vec, king: int, rank_flip: int, places: KingPlaces) -> Vec:
    """A row's lowest six bits are its square, so flipping the board is one exclusive or on all the rows."""
    king ^= rank_flip
    flip = rank_flip | peek(places.file_flips, king)
    return simd.where(present, (rows ^ flip) + peek(places.first_rows, king), places.padding)


@inline
def write_features(out: Memory, mover_at: int, other_at: int, board: Board, places: KingPlaces) -> None:
    """`out` is of int16."""
    squares, codes = _turned(_squares(board.occupied), board.symmetry), _codes(board)
    present = load(PIECE_NUMBERS, 0, MAX_PIECES) < simd.popcount(board.occupied)
    # White's king is in the low byte of this sum, and Black's in the high one.
    kings = simd.total(simd.where((codes & 7 ^ WHITE_KING) < 1, squares << (codes & 8), 0))
    for_white = (codes - (codes >> 3) * 2) * 64 + squares  # Black's codes begin at 8, and its kinds at 6
    for_black = simd.where(for_white < SIDE_ROWS, for_white + SIDE_ROWS, for_white - SIDE_ROWS)
    white_at = mover_at + board.black_to_move * (other_at - mover_at)
    store(out, white_at, _perspective(for_white, present, kings & 63, 0, places))
    store(out, mover_at + other_at - white_at, _perspective(for_black, present, kings >> 8, OTHER_RANK, places))
