"""The orders of FT's rows in files that keep one plane of 64 rows for both kings, and so 704 rows a bucket.

The features are those of any mirrored king map, so the devices need nothing of this. The kings can share a plane
because the opponent's never stands on a square of the own one's bucket.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernels.inputs.listing import KING, LETTERS, TYPES
from kernels.spec import BUCKET_ROWS, Table

C_TEXT = """\
/* The row that a row of the file stands for. One of the kings' plane stands for a row of each king. */
static inline int nnue_row_in_memory(int row, int is_second) {{
    static const int pieces[11] = {{{kinds}}};
    int piece = pieces[row / 64 % 11];
    return row / 704 * 768 + 64 * (piece == 5 && is_second ? 11 : piece) + (row % 64 ^ {flip});
}}"""


@dataclass(frozen=True)
class MergedKings:
    planes: str  # a bucket's, with the own pieces in capitals. K is that of both kings
    flip: int = 0  # 7 if the own king is mirrored to the files e to h

    @property
    def _kinds(self) -> list[int]:
        return [(LETTERS + LETTERS.lower()).index(letter) for letter in self.planes]

    @property
    def c_text(self) -> str:
        return C_TEXT.format(kinds=", ".join(map(str, self._kinds)), flip=self.flip)

    def obstacle(self, ft: Table) -> str | None:
        """Why it cannot hold this table."""
        pairs = (pair for squares in ft.king_squares for pair in itertools.combinations(squares, 2))
        if ft.is_mirrored and all(abs(a // 8 - b // 8) <= 1 and abs(a % 8 - b % 8) <= 1 for a, b in pairs):
            return None
        return "a kingMap of 32 entries would work, with no bucket larger than two by two squares"

    def rows_in_memory(self, ft: Table) -> NDArray[np.int64]:
        """[2][row of the file]: the row that is written there, and another that gets the same values on reading."""
        buckets, planes, squares = np.indices((ft.buckets, len(self.planes), 64))
        kinds, squares = np.take(self._kinds, planes), squares ^ self.flip
        is_own_king = np.array([np.isin(squares[0], own) for own in ft.king_squares])
        is_enemy_king = (kinds == KING) & np.stack([~is_own_king, is_own_king])
        return (BUCKET_ROWS * buckets + 64 * (kinds + TYPES * is_enemy_king) + squares).reshape(2, -1)
