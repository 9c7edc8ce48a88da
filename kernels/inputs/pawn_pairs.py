"""Pawn pairs: a row for every two pawns, of any colours, that stand on one file or on neighbouring files.

A pawn's number is its square less 8, plus 48 if it is the opponent's. The pawns i < j have the row j (j - 1) / 2 + i.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kernels.inputs.listing import Board, i64
from kernels.spec import Toolkit

SQUARES = 48  # on which a pawn can stand
A_FILE = sum(1 << square for square in range(0, SQUARES, 8))
ALL_SQUARES = (1 << SQUARES) - 1

C_TEXT = """\
static inline int {function}(const int board[64], int *rows) {{
    int count = 0;
    for (int j = 0; j < 96; j++)
        for (int i = 0; i < j && board[8 + j % 48] == j / 48 * 6; i++)
            if (board[8 + i % 48] == i / 48 * 6 && abs(i % 8 - j % 8) <= 1) rows[count++] = j * (j - 1) / 2 + i;
    return count;
}}"""


@dataclass(frozen=True)
class PawnPairs:
    title: ClassVar = "pawn pairs"
    rows: ClassVar = SQUARES * (2 * SQUARES - 1)
    max_active: ClassVar = 5 * 15 + 4 * 36  # of 30 pawns that fill five files

    @property
    def index_tables(self) -> NDArray[np.int64]:
        """For each file, the squares on it and beside it."""
        return np.array([sum(A_FILE << near for near in range(8) if abs(near - file) <= 1) for file in range(8)])

    def lister(self, device: Toolkit, at: int, first_row: int) -> Any:
        jit, popcount, _ = device

        @jit
        def append_partners(partners: int, first_pair: int, rows: Any, end: int) -> int:
            while partners:
                rows[end], end = first_pair + i64(popcount((partners - 1) & ~partners)), end + 1
                partners &= partners - 1
            return end

        @jit
        def append_pairs(board: Board, tables: Any, rows: Any, end: int) -> int:
            """These bitboards begin on the second rank."""
            own = (board.occupied & ~(board.ones | board.twos | board.fours | board.eights)) >> 8 & ALL_SQUARES
            enemy = (board.twos & board.fours & ~board.ones) >> 8 & ALL_SQUARES
            left = own | enemy
            while left:
                below = (left - 1) & ~left
                square, left = i64(popcount(below)), left & (left - 1)
                is_enemy, near = enemy >> square & 1, tables[at + (square & 7)]
                number = square + SQUARES * is_enemy
                first_pair = first_row + (number * (number - 1) >> 1)
                end = append_partners(own & near & (below | -is_enemy), first_pair, rows, end)
                end = append_partners(enemy & near & below & -is_enemy, first_pair + SQUARES, rows, end)
            return end

        return append_pairs

    def c_text(self, function: str) -> str:
        return C_TEXT.format(function=function)
