"""HalfKAv2_hm, the order of FT's rows in Stockfish's files.

It has the same features as any mirrored king map, so the devices need nothing of it. A bucket has 704 rows: the own and
the opponent's pawns, the same for the other pieces, and one plane for both kings. The own king is mirrored to the files
e to h. The kings can share a plane because the opponent's never stands on a square of the own one's bucket.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

from kernels.inputs.listing import KING, TYPES
from kernels.spec import BUCKET_ROWS, Table

PLANES = 2 * KING + 1

C_TEXT = """\
/* The row that a row of the file stands for. One of the kings' plane stands for a row of each king. */
static inline int nnue_row_in_memory(int row, int is_second) {
    int plane = row / 64 % 11, piece = plane < 10 ? plane / 2 + plane % 2 * 6 : is_second ? 11 : 5;
    return row / 704 * 768 + 64 * piece + (row % 64 ^ 7);
}"""


class HalfKAv2Hm:
    bucket_rows, c_text = 64 * PLANES, C_TEXT

    def obstacle(self, ft: Table) -> str | None:
        """Why it cannot hold this table."""
        pairs = (pair for squares in ft.king_squares for pair in itertools.combinations(squares, 2))
        if ft.is_mirrored and all(abs(a // 8 - b // 8) <= 1 and abs(a % 8 - b % 8) <= 1 for a, b in pairs):
            return None
        return "a kingMap of 32 entries would work, with no bucket larger than two by two squares"

    def rows_in_memory(self, ft: Table) -> NDArray[np.int64]:
        """[2][row of the file]: the row that is written there, and another that gets the same values on reading."""
        buckets, planes, squares = np.indices((ft.buckets, PLANES, 64))
        squares ^= 7
        is_own_king = np.array([np.isin(squares[0], own) for own in ft.king_squares])
        enemy = np.where(planes < 2 * KING, planes % 2, np.stack([~is_own_king, is_own_king]))
        return (BUCKET_ROWS * buckets + 64 * (planes // 2 + TYPES * enemy) + squares).reshape(2, -1)
