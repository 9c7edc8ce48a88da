"""The pieces of a position as bitboards, for compiled code. Every word is an int64, so `>>` copies the sign."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import highest_bit, swap_bytes
from cudatrainer.board.records import BAD_KINGS, BAD_PIECE, TOO_MANY_PIECES, VALID
from kernels.cpu.inlining import inline
from kernels.cpu.simd import lowest_bit, peek, popcount
from kernels.spec import MAX_PIECES


class Board(NamedTuple):
    """One bitboard for each bit of Caissa's piece code, so that recoding and moving need no loop."""

    occupied: int
    ones: int
    twos: int
    fours: int
    black: int


def _reach(steps: list[tuple[int, int]], distance: int = 1) -> NDArray[np.int64]:
    """For each square, the bitboard of those to which up to `distance` repeats of a (file, rank) step lead."""
    table = [0] * 64
    for square in range(64):
        for files, ranks in steps:
            for k in range(1, distance + 1):
                file, rank = square % 8 + k * files, square // 8 + k * ranks
                if 0 <= file < 8 and 0 <= rank < 8:
                    table[square] |= 1 << 8 * rank + file
    return np.array(table, np.uint64).view(np.int64)


_NEAR = [(files, ranks) for files in range(-2, 3) for ranks in range(-2, 3)]
KNIGHT_ATTACKS = _reach([(files, ranks) for files, ranks in _NEAR if abs(files * ranks) == 2])
KING_ATTACKS = _reach([(files, ranks) for files, ranks in _NEAR if max(abs(files), abs(ranks)) == 1])
PAWN_ATTACKS = np.stack([_reach([(-1, ranks), (1, ranks)]) for ranks in (1, -1)])  # [black][square]
FILES, RANKS, DIAGONALS, ANTIDIAGONALS = (
    _reach([(files, ranks), (-files, -ranks)], 7) for files, ranks in ((0, 1), (1, 0), (1, 1), (-1, 1))
)


BISHOP_LINES, ROOK_LINES, NOWHERE = DIAGONALS | ANTIDIAGONALS, FILES | RANKS, np.zeros(64, np.int64)
# By a piece's type and square, where it attacks on an empty board. Pawns are left out.
STEPS = np.stack([NOWHERE, KNIGHT_ATTACKS, NOWHERE, NOWHERE, NOWHERE, KING_ATTACKS, NOWHERE, NOWHERE])
SLIDES = np.stack([NOWHERE, NOWHERE, BISHOP_LINES, ROOK_LINES, BISHOP_LINES | ROOK_LINES, *[NOWHERE] * 3])
LINES = np.stack([FILES, RANKS, DIAGONALS, ANTIDIAGONALS], axis=1)


def _between() -> NDArray[np.int64]:
    """[from][to]: the squares that would block a slider."""
    squares = np.arange(64)
    lines = (LINES[:, None] * (LINES[:, None] >> squares[:, None] & 1)).sum(axis=2)
    return lines & -2 << np.minimum.outer(squares, squares) & ~(-1 << np.maximum.outer(squares, squares))


BETWEEN = _between()


@inline
def queen_attacks(square: int, occupied: int) -> int:
    """Each line reaches from the nearest blocker below the square to the nearest above."""
    higher, lower, attacks = occupied & -1 << square, occupied & ~(-1 << square), 0
    for k in range(4):
        line = peek(LINES, 4 * square + k)
        above = line & higher
        attacks |= line & (above ^ above - 1) & -1 << highest_bit(line & lower | 1)
    return attacks


@inline
def board_fault(board: Board) -> int:
    """An index into a record's FAULTS."""
    kings = board.fours & board.ones
    if popcount(board.occupied) > MAX_PIECES:
        return TOO_MANY_PIECES
    if board.fours & board.twos:
        return BAD_PIECE
    return VALID if popcount(kings) == 2 and popcount(kings & board.black) == 1 else BAD_KINGS


@inline
def side(board: Board, black: int) -> int:
    return board.black if black else board.occupied ^ board.black


@inline
def pawns(board: Board) -> int:
    return board.occupied & ~(board.ones | board.twos | board.fours)


@inline
def king_square(board: Board, black: int) -> int:
    return lowest_bit(board.fours & board.ones & side(board, black))


@inline
def code_at(board: Board, square: int) -> int:
    low = board.ones >> square & 1 | (board.twos >> square & 1) << 1
    return low | (board.fours >> square & 1) << 2 | (board.black >> square & 1) << 3


@inline
def with_piece(board: Board, bit: int, code: int) -> Board:
    """Puts a piece on the empty square of the one-bit mask `bit`."""
    return Board(
        board.occupied | bit,
        board.ones | bit & -(code & 1),
        board.twos | bit & -(code >> 1 & 1),
        board.fours | bit & -(code >> 2 & 1),
        board.black | bit & -(code >> 3 & 1),
    )


@inline
def without(board: Board, squares: int) -> Board:
    keep = ~squares
    return Board(board.occupied & keep, board.ones & keep, board.twos & keep, board.fours & keep, board.black & keep)


@inline
def mirrored(board: Board) -> Board:
    """Flips the ranks and swaps the colours."""
    occupied, white = swap_bytes(board.occupied), swap_bytes(board.occupied ^ board.black)
    return Board(occupied, swap_bytes(board.ones), swap_bytes(board.twos), swap_bytes(board.fours), white)


@inline
def is_in_check(board: Board, black: int) -> bool:
    """For a board that has this side's king."""
    king, (occupied, ones, twos, fours, _) = king_square(board, black), board
    queens, enemies = fours & ~ones, side(board, 1 - black)
    near = peek(PAWN_ATTACKS, 64 * black + king) & pawns(board) | peek(KNIGHT_ATTACKS, king) & ones & ~(twos | fours)
    is_attacked = (near | peek(KING_ATTACKS, king) & fours & ones) & enemies != 0
    aimed = peek(BISHOP_LINES, king) & (twos & ~ones | queens) | peek(ROOK_LINES, king) & (twos & ones | queens)
    aimed &= enemies
    while aimed:  # mostly there is none
        is_attacked |= peek(BETWEEN, 64 * king + lowest_bit(aimed)) & occupied == 0
        aimed &= aimed - 1
    return is_attacked
