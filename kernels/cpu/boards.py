"""From a board to its two feature lists. The loader calls this, and so does a flat net's step."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels.bursts import BLACK_KING, FLIP_RANKS, OTHER_FILE, OTHER_RANK, SIDE_ROWS, TRANSPOSE, WHITE_KING
from kernels.cpu.simd import Memory, Vec, inline, load, lowest_bit, peek, popcount, scratch, store, where
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Table

PIECE_NUMBERS = np.arange(MAX_PIECES, dtype=np.int16)


class Board(NamedTuple):
    """As `kernels.bursts` describes it."""

    occupied: int
    low_codes: int  # the first 16 pieces
    high_codes: int
    black_to_move: int
    symmetry: int


class KingPlaces(NamedTuple):
    """By the king's square, as its own side sees the board."""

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
def _turn(square: int, symmetry: int) -> int:
    if symmetry & FLIP_RANKS:
        square ^= OTHER_RANK
    rank, file = square >> 3, square & 7
    return 8 * file + rank if symmetry & TRANSPOSE else square


@inline
def _perspective(rows: Vec, present: Vec, king: int, rank_flip: int, places: KingPlaces) -> Vec:
    """A row's lowest six bits are its square, so flipping the board is one exclusive or on all the rows."""
    king ^= rank_flip
    flip = rank_flip | peek(places.file_flips, king)
    return where(present, (rows ^ flip) + peek(places.first_rows, king), places.padding)


@inline
def write_features(out: Memory, mover_at: int, other_at: int, board: Board, places: KingPlaces) -> None:
    """`out` is of int16."""
    rows, squares = scratch(np.int16, MAX_PIECES), scratch(np.int64, 16)
    numbers = load(PIECE_NUMBERS, 0, MAX_PIECES)
    store(rows, 0, numbers)
    occupied, codes, count = board.occupied, board.low_codes, popcount(board.occupied)
    for k in range(count):
        code, square = codes & 15, lowest_bit(occupied)
        if board.symmetry:
            square = _turn(square, board.symmetry)
        is_black = code >> 3
        kind = code - 2 * is_black  # Black's codes begin at 8, and its kinds at 6
        rows[k] = 64 * kind + square
        squares[code] = square
        occupied &= occupied - 1
        codes = board.high_codes if k == 15 else codes >> 4
    for_white, present = load(rows, 0, MAX_PIECES), numbers < count
    for_black = where(for_white < SIDE_ROWS, for_white + SIDE_ROWS, for_white - SIDE_ROWS)
    white_at = mover_at + board.black_to_move * (other_at - mover_at)
    store(out, white_at, _perspective(for_white, present, squares[WHITE_KING], 0, places))
    store(
        out, mover_at + other_at - white_at, _perspective(for_black, present, squares[BLACK_KING], OTHER_RANK, places)
    )
