"""Which row of TI a threat is, and the listing of a perspective's threats, written once for both devices.

A threat is a piece that attacks another of either colour. Kings are neither attackers nor victims, but they block.
The rows are ordered by the attacker's side, its type, the victim's side, its type, and then the two squares.

A perspective's FT features are its board, already flipped and turned as that side sees it: a feature's place in its
bucket is `64 * kind + square`, with the own PNBRQK as the kinds 0 to 5. So the host sends nothing more for threats.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kernels.spec import BUCKET_ROWS, MAX_PIECES, THREAT_ROWS

i64 = cast(type[int], np.int64)

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(TYPES := 6)
VICTIMS = {
    PAWN: (PAWN, KNIGHT, ROOK),
    KNIGHT: (PAWN, KNIGHT, BISHOP, ROOK, QUEEN),
    BISHOP: (PAWN, KNIGHT, BISHOP, ROOK),
    ROOK: (PAWN, KNIGHT, BISHOP, ROOK),
    QUEEN: (PAWN, KNIGHT, BISHOP, ROOK, QUEEN),
}
# As (files, ranks).
DIAGONALS, LINES = ((1, 1), (1, -1), (-1, 1), (-1, -1)), ((1, 0), (-1, 0), (0, 1), (0, -1))
JUMPS = tuple((f, r) for f in (-2, -1, 1, 2) for r in (-2, -1, 1, 2) if abs(f) != abs(r))
SLIDES = {BISHOP: DIAGONALS, ROOK: LINES, QUEEN: DIAGONALS + LINES}

NO_THREAT = THREAT_ROWS  # also the row of zeros that fills a list up to a multiple of four
LIST_WORDS = 136  # the room for one list, with two entries to a word, and for a look beyond its end

# The parts of the one array of int64 that holds all that a listing looks up.
REACH = 0  # [kind][from] the squares that it attacks on an empty board
PAIRS_BEFORE = REACH + BUCKET_ROWS  # [kind][from] the size of its reach from all lower squares
BETWEEN = PAIRS_BEFORE + BUCKET_ROWS  # [from][to] the squares that would block
FIRST_ROWS = BETWEEN + 64 * 64  # [kind][victim's kind, of 16][whether from < to], or NO_THREAT


def _rays(kind: int, square: int) -> Iterator[list[int]]:
    is_enemy, piece = divmod(kind, TYPES)
    steps, (rank, file) = SLIDES.get(piece, JUMPS if piece == KNIGHT else ()), divmod(square, 8)
    if piece == PAWN and 0 < rank < 7:
        steps = tuple((f, r) for f, r in DIAGONALS if (r < 0) == is_enemy)
    for files, ranks in steps:
        places = ((file + files * k, rank + ranks * k) for k in range(1, 8 if piece in SLIDES else 2))
        yield [8 * r + f for f, r in places if 0 <= f < 8 and 0 <= r < 8]


def _index_tables() -> NDArray[np.int64]:
    reach, between = np.zeros((2 * TYPES, 64), np.uint64), np.zeros((64, 64), np.uint64)
    for kind, square in np.ndindex(reach.shape):
        for ray in _rays(kind, square):
            for distance, target in enumerate(ray):
                reach[kind, square] |= np.uint64(1 << target)
                between[square, target] = sum(1 << each for each in ray[:distance])
    sizes, first_rows, row = np.bitwise_count(reach).astype(np.int64), np.full((2 * TYPES, 16, 2), NO_THREAT), 0
    for side, attacker, victims_side in itertools.product(range(2), VICTIMS, range(2)):
        for victim in VICTIMS[attacker]:
            # Two of a type attack each other, and that counts once. A pawn does not defend its own defender.
            is_mutual = victim == attacker and (victim != PAWN or side != victims_side)
            first_rows[TYPES * side + attacker, TYPES * victims_side + victim] = row, NO_THREAT if is_mutual else row
            row += sizes[attacker].sum()
    assert row == THREAT_ROWS
    parts = reach.view(np.int64), sizes.cumsum(axis=1) - sizes, between.view(np.int64), first_rows
    return np.concatenate(parts, axis=None)


INDEX_TABLES = _index_tables()


def threat_lister(jit: Callable[[Any], Any], popcount: Callable[[int], int]) -> Callable[..., int]:
    """Gives the function for a device that compiles with `jit`. A bitboard, an int64, has a bit for each square."""

    @jit
    def put(words: Any, at: int, count: int, word: int, row: int) -> int:
        """Writes entry `count` of a list. `word` is the last that was written; it returns the new one."""
        word = word & 0xFFFF | row << 16 if count & 1 else row
        words[at + (count >> 1)] = word
        return word

    @jit
    def list_threats(features: Any, first: int, pad: int, tables: Any, words: Any, at: int) -> int:
        """From the features at `first`, into the words from `at` on. Returns the list's length without its filling."""
        bucket_row = i64(features[first]) // BUCKET_ROWS * BUCKET_ROWS
        # The last four are a bitboard for each bit of the squares' kinds, so that a thread needs no array.
        pieces = occupied = ones = twos = fours = eights = i64(0)
        while pieces < MAX_PIECES and features[first + pieces] != pad:
            piece = i64(features[first + pieces]) - bucket_row
            square, pieces = piece & 63, pieces + 1
            occupied |= i64(1) << square
            ones, twos = ones | (piece >> 6 & 1) << square, twos | (piece >> 7 & 1) << square
            fours, eights = fours | (piece >> 8 & 1) << square, eights | (piece >> 9 & 1) << square

        count = word = i64(0)
        for number in range(pieces):
            piece = i64(features[first + number]) - bucket_row
            square, reach = piece & 63, tables[REACH + piece]
            targets = reach & occupied
            while targets:
                below = (targets - 1) & ~targets
                target, targets = i64(popcount(below)), targets & (targets - 1)
                victim = ones >> target & 1 | (twos >> target & 1) << 1
                victim |= (fours >> target & 1) << 2 | (eights >> target & 1) << 3
                first_row = tables[FIRST_ROWS + 32 * (piece >> 6) + 2 * victim + (square < target)]
                row = first_row + tables[PAIRS_BEFORE + piece] + i64(popcount(reach & below))
                # Every candidate is written, and one that does not count is overwritten. That spares a branch.
                word = put(words, at, count, word, row)
                count += (first_row != NO_THREAT) & ((tables[BETWEEN + 64 * square + target] & occupied) == 0)
        for filling in range(count, (count + 3) & ~3):
            word = put(words, at, filling, word, i64(NO_THREAT))
        return count

    return list_threats
