"""32-bit hashes that are equal for positions which belong together. Checkpoints rely on them, so none may change."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bitboards import Board, pawns, side
from cudatrainer.board.bits import random_bits, swap_bytes
from cudatrainer.board.piece_list import from_piece_list
from cudatrainer.board.records import Records, unpack
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import popcount

FEWEST_PAWNS = 3  # with fewer, the pawns say too little about a position
TELLING_PLY = 24  # by then, games that began alike have parted
SHORTEST_GAMES = 8  # on average. What seem to be shorter games are loose positions


@inline
def _swap_bits(word: int, lower: int, distance: int) -> int:
    """Exchanges the bits of the mask `lower` with those `distance` places above them."""
    different = (word ^ word >> distance) & lower
    return word ^ different ^ different << distance


@inline
def _flip_files(squares: int) -> int:
    squares = _swap_bits(_swap_bits(squares, 0x5555555555555555, 1), 0x3333333333333333, 2)
    return _swap_bits(squares, 0x0F0F0F0F0F0F0F0F, 4)


@inline
def _transpose(squares: int) -> int:
    squares = _swap_bits(_swap_bits(squares, 0x00AA00AA00AA00AA, 7), 0x0000CCCC0000CCCC, 14)
    return _swap_bits(squares, 0x00000000F0F0F0F0, 28)


@inline
def _hash(first: int, second: int) -> int:
    return random_bits(random_bits(first, 1) ^ second, 1)


@inline
def _men(board: Board, black: int) -> int:
    """One side's material as a number. Each kind of piece is one combination of the three bitboards."""
    own = side(board, black)
    minors_and_rooks = popcount(own & board.ones) | popcount(own & board.twos) << 5
    return minors_and_rooks | popcount(own & board.ones & board.twos) << 10 | popcount(own & board.fours) << 15


@inline
def _under_flips(white: int, black: int, white_men: int, black_men: int) -> int:
    """The least hash of the four boards that flipping the files, and the ranks with the colours, can make."""
    least = 0
    for flip in range(2):
        as_it_is = _hash(_hash(white, black), white_men << 32 | black_men)
        swapped = _hash(_hash(swap_bytes(black), swap_bytes(white)), black_men << 32 | white_men)
        least = min(as_it_is, swapped, least) if flip else min(as_it_is, swapped)
        white, black = _flip_files(white), _flip_files(black)
    return least


@inline
def _pawn_key(board: Board) -> int:
    white, black = pawns(board) & ~board.black, pawns(board) & board.black
    by_material = popcount(pawns(board)) < FEWEST_PAWNS
    return _under_flips(white, black, _men(board, 0) * by_material, _men(board, 1) * by_material)


@inline
def _least_flipped(squares: int) -> int:
    flipped = _flip_files(squares)
    return min(squares, swap_bytes(squares), flipped, swap_bytes(flipped))


@inline
def _position_key(board: Board) -> int:
    """Hashes the occupied squares and the material. Training also transposes a board without pawns."""
    squares = _least_flipped(board.occupied)
    if not pawns(board):
        squares = min(squares, _least_flipped(_transpose(board.occupied)))
    return _hash(squares, _men(board, 0) + _men(board, 1))


@compiled
def record_keys(records: Records, by_pawns: bool) -> NDArray[np.uint32]:
    keys = np.empty(len(records), np.uint32)
    for index in range(len(records)):
        position = unpack(records, index)
        board = Board(*from_piece_list(position.occupied, position.low_codes, position.high_codes)[0])
        keys[index] = (_pawn_key(board) if by_pawns else _position_key(board)) & 0xFFFFFFFF
    return keys


def game_starts(occupied: NDArray[np.int64], moves: NDArray[np.integer]) -> NDArray[np.intp]:
    """In positions that are in the order of play, a game begins where pieces appear or the move number falls."""
    pieces = np.bitwise_count(occupied.view(np.uint64))
    begins = np.ones(len(occupied), np.bool_)
    begins[1:] = (pieces[1:] > pieces[:-1]) | (moves[1:] < moves[:-1])
    return np.flatnonzero(begins)


@compiled
def _hash_pairs(firsts: NDArray[np.int64], seconds: NDArray[np.int64]) -> NDArray[np.uint32]:
    keys = np.empty(len(firsts), np.uint32)
    for index in range(len(firsts)):
        keys[index] = _hash(firsts[index], seconds[index]) & 0xFFFFFFFF
    return keys


def game_keys(occupied: NDArray[np.int64], starts: NDArray[np.intp]) -> NDArray[np.uint32]:
    """Each position's is that of its game, which two of its boards decide."""
    lengths = np.diff(starts, append=len(occupied))
    telling = starts + np.minimum(lengths - 1, TELLING_PLY)
    return np.repeat(_hash_pairs(occupied[starts], occupied[telling]), lengths)
