"""Threats: a row for each way in which a piece can attack another, of either colour. Any piece blocks a ray.

The rows are ordered by the attacker's side, its type, the victim's side, its type, and then the two squares. Engines
differ in which victims count for each attacker.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kernels.inputs.listing import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK, TYPES, Board, c_array, i64
from kernels.spec import BUCKET_ROWS, MAX_PIECES

LETTERS, NO_VICTIMS = "PNBRQK", "none"
# As (files, ranks).
DIAGONALS, LINES = ((1, 1), (1, -1), (-1, 1), (-1, -1)), ((1, 0), (-1, 0), (0, 1), (0, -1))
JUMPS = tuple((f, r) for f in (-2, -1, 1, 2) for r in (-2, -1, 1, 2) if abs(f) != abs(r))
STEPS = {KNIGHT: JUMPS, BISHOP: DIAGONALS, ROOK: LINES, QUEEN: DIAGONALS + LINES, KING: DIAGONALS + LINES}
SQUARE_PAIRS = 84, 336, 560, 896, 1456, 420  # that each type of piece can join on an empty board

# The parts of the one array of int64 that holds all that a listing looks up.
REACH = 0  # [kind][from] the squares that it attacks on an empty board
PAIRS_BEFORE = REACH + BUCKET_ROWS  # [kind][from] the size of its reach from all lower squares
BETWEEN = PAIRS_BEFORE + BUCKET_ROWS  # [from][to] the squares that would block
FIRST_ROWS = BETWEEN + 64 * 64  # [kind][victim's kind, of 16][whether from < to], or NO_THREAT
NO_THREAT = -1

C_TEXT = """\
/* By attacker and square: how many squares it reaches on an empty board from all the lower squares. */
{pairs_before}

/* By attacker, victim, and whether the attacker's square is the lower. A threat with -1 does not count. */
{first_rows}

/* 0 if the piece cannot attack that square even on an empty board; else the step that leads there. */
static inline int nnue_step(int piece, int from, int to) {{
    int type = piece % 6, ranks = to / 8 - from / 8, files = to % 8 - from % 8;
    int is_diagonal = abs(ranks) == abs(files), is_straight = !ranks || !files;
    if (type == 0) return from >= 8 && from < 56 && abs(files) == 1 && ranks == (piece ? -1 : 1) ? to - from : 0;
    if (type == 1) return abs(ranks * files) == 2 ? to - from : 0;
    if (type == 5) return abs(ranks) < 2 && abs(files) < 2 ? to - from : 0;
    if (!((is_diagonal && type != 3) || (is_straight && type != 2))) return 0;
    return 8 * ((ranks > 0) - (ranks < 0)) + (files > 0) - (files < 0);
}}

static inline int {function}(const int board[64], int *rows) {{
    int count = 0;
    for (int from = 0; from < 64; from++)
        for (int to = 0, pair = 0; to < 64 && board[from] >= 0; to++) {{
            int step = nnue_step(board[from], from, to), at = from + step, row;
            if (!step) continue;
            while (at != to && board[at] < 0) at += step;
            row = at == to && board[to] >= 0 ? nnue_threat_rows[(board[from] * 12 + board[to]) * 2 + (from < to)] : -1;
            if (row >= 0) rows[count++] = row + nnue_pairs_before[64 * board[from] + from] + pair;
            pair++;
        }}
    return count;
}}"""


def _rays(kind: int, square: int) -> Iterator[list[int]]:
    (is_enemy, piece), (rank, file) = divmod(kind, TYPES), divmod(square, 8)
    captures = tuple((f, r) for f, r in DIAGONALS if (r < 0) == is_enemy and 0 < rank < 7)
    for files, ranks in STEPS.get(piece, captures):
        places = ((file + files * k, rank + ranks * k) for k in range(1, 8 if BISHOP <= piece <= QUEEN else 2))
        yield [8 * r + f for f, r in places if 0 <= f < 8 and 0 <= r < 8]


def _victims(value: object) -> tuple[str, ...]:
    words = [str(word).upper().replace(" ", "") for word in value] if isinstance(value, list) else []
    words = ["" if word == NO_VICTIMS.upper() else word for word in words]
    if len(words) != TYPES or not any(words) or not all(re.fullmatch(r"(?!.*(.).*\1)[PNBRQK]*", w) for w in words):
        raise ValueError(f"the victims of P, N, B, R, Q and K, such as [{', '.join(Threats.victims)}]")
    return tuple(word or NO_VICTIMS for word in words)


@dataclass(frozen=True)
class Threats:
    title: ClassVar = "threats"
    # Each attacker's, in the order of their rows. These are Caissa's.
    victims: tuple[str, ...] = field(
        default=("PNR", "PNBRQ", "PNBR", "PNBR", "PNBRQ", NO_VICTIMS), metadata={"parse": _victims}
    )

    @property
    def _victim_types(self) -> list[list[int]]:
        return [[] if word == NO_VICTIMS else list(map(LETTERS.index, word)) for word in self.victims]

    @property
    def rows(self) -> int:
        return 4 * sum(pairs * len(types) for pairs, types in zip(SQUARE_PAIRS, self._victim_types, strict=True))

    @property
    def max_active(self) -> int:
        """No piece attacks more than eight."""
        return 8 * (MAX_PIECES if self._victim_types[KING] else MAX_PIECES - 2)

    @cached_property
    def index_tables(self) -> NDArray[np.int64]:
        reach, between = np.zeros((2 * TYPES, 64), np.uint64), np.zeros((64, 64), np.uint64)
        for kind, square in np.ndindex(reach.shape):
            for ray in _rays(kind, square) if self.victims[kind % TYPES] != NO_VICTIMS else ():
                reach[kind, square] |= np.uint64(sum(1 << target for target in ray))
                for distance, target in enumerate(ray):
                    between[square, target] = sum(1 << each for each in ray[:distance])
        sizes, first_rows, row = np.bitwise_count(reach).astype(np.int64), np.full((2 * TYPES, 16, 2), NO_THREAT), 0
        for side, attacker, victims_side in itertools.product(range(2), range(TYPES), range(2)):
            for victim in self._victim_types[attacker]:
                # Two of a type attack each other, and that counts once. A pawn does not defend its own defender.
                is_mutual = victim == attacker and (victim != PAWN or side != victims_side)
                first_rows[TYPES * side + attacker, TYPES * victims_side + victim] = (
                    row,
                    NO_THREAT if is_mutual else row,
                )
                row += SQUARE_PAIRS[attacker]
        parts = reach.view(np.int64), sizes.cumsum(axis=1) - sizes, between.view(np.int64), first_rows
        return np.concatenate(parts, axis=None)

    def lister(self, jit: Callable[[Any], Any], popcount: Callable[[int], int], at: int, first_row: int) -> Any:
        @jit
        def append_threats(board: Board, tables: Any, rows: Any, end: int) -> int:
            features, first, pieces, bucket_row, occupied, ones, twos, fours, eights = board
            for number in range(pieces):
                piece = i64(features[first + number]) - bucket_row
                square, reach = piece & 63, tables[at + REACH + piece]
                targets = reach & occupied
                while targets:
                    below = (targets - 1) & ~targets
                    target, targets = i64(popcount(below)), targets & (targets - 1)
                    victim = ones >> target & 1 | (twos >> target & 1) << 1
                    victim |= (fours >> target & 1) << 2 | (eights >> target & 1) << 3
                    row = tables[at + FIRST_ROWS + 32 * (piece >> 6) + 2 * victim + (square < target)]
                    pair = tables[at + PAIRS_BEFORE + piece] + i64(popcount(reach & below))
                    # Every candidate is written, and one that does not count is overwritten. That spares a branch.
                    rows[end] = first_row + max(row, 0) + pair
                    end += (row != NO_THREAT) & ((tables[at + BETWEEN + 64 * square + target] & occupied) == 0)
            return end

        return append_threats

    def c_text(self, function: str) -> str:
        first_rows = self.index_tables[FIRST_ROWS:].reshape(2 * TYPES, -1, 2)[:, : 2 * TYPES].ravel().tolist()
        return C_TEXT.format(
            pairs_before=c_array("nnue_pairs_before", self.index_tables[PAIRS_BEFORE:BETWEEN].tolist(), 16),
            first_rows=c_array("nnue_threat_rows", first_rows, 12),
            function=function,
        )
