"""Threats: a row for each way in which a piece can attack another, of either colour. Any piece blocks a ray.

Engines differ in which victims count for each attacker, in whether two pieces of a type that attack each other count
once or twice, and in the order of the rows:

by-victim   the attacker's side, its type, the victim's side, its type, the attacker's square, the victim's
by-square   the attacker's type, its side, its square, the victim's type, its side, its square
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kernels.inputs.listing import BISHOP, KING, KNIGHT, LETTERS, PAWN, QUEEN, ROOK, TYPES, Board, c_array, i64
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Toolkit

NO_VICTIMS = "none"
BY_VICTIM, BY_SQUARE, ONCE, TWICE = "by-victim", "by-square", "once", "twice"
# As (files, ranks).
DIAGONALS, LINES = ((1, 1), (1, -1), (-1, 1), (-1, -1)), ((1, 0), (-1, 0), (0, 1), (0, -1))
JUMPS = tuple((f, r) for f in (-2, -1, 1, 2) for r in (-2, -1, 1, 2) if abs(f) != abs(r))
STEPS = {KNIGHT: JUMPS, BISHOP: DIAGONALS, ROOK: LINES, QUEEN: DIAGONALS + LINES, KING: DIAGONALS + LINES}
SQUARE_PAIRS = 84, 336, 560, 896, 1456, 420  # that each type of piece can join on an empty board

# The parts of the one array of int64 that holds all that a listing looks up.
REACH = 0  # [kind][from] the squares that it attacks on an empty board
SQUARE_ROWS = REACH + BUCKET_ROWS  # [kind][from] what the attacker's square adds to the row
BETWEEN = SQUARE_ROWS + BUCKET_ROWS  # [from][to] the squares that would block
# [kind][victim's kind, of 16][whether from < to] what the victim adds, or NO_THREAT. By square, that is in reaches.
VICTIM_ROWS = BETWEEN + 64 * 64
NO_THREAT = -1

C_TEXT = """\
/* By attacker and square: what that adds to a threat's row, and the unit of what the victim adds. */
{square_rows}
{victim_units}

/* By attacker, victim, and whether the attacker's square is the lower. A threat with -1 does not count. */
{victim_rows}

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
            int step = nnue_step(board[from], from, to), at = from + step, piece = 64 * board[from] + from, row;
            if (!step) continue;
            while (at != to && board[at] < 0) at += step;
            row = at == to && board[to] >= 0 ? nnue_victim_rows[(board[from] * 12 + board[to]) * 2 + (from < to)] : -1;
            if (row >= 0) rows[count++] = nnue_square_rows[piece] + row * nnue_victim_units[piece] + pair;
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


def _one_of(*words: str) -> Any:
    def parse(value: object) -> str:
        if str(value).lower() not in words:
            raise ValueError(" or ".join(words))
        return str(value).lower()

    return field(default=words[0], metadata={"parse": parse})


@dataclass(frozen=True)
class Threats:
    title: ClassVar = "threats"
    # Each attacker's, in the order of their rows. These are Caissa's.
    victims: tuple[str, ...] = field(
        default=("PNR", "PNBRQ", "PNBR", "PNBR", "PNBRQ", NO_VICTIMS), metadata={"parse": _victims}
    )
    order: str = _one_of(BY_VICTIM, BY_SQUARE)
    mutual: str = _one_of(ONCE, TWICE)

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
        sizes = np.bitwise_count(reach).astype(np.int64)
        parts = reach.view(np.int64), self._square_rows(sizes), between.view(np.int64), self._victim_rows()
        return np.concatenate(parts, axis=None)

    def _square_rows(self, reach_sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.order == BY_VICTIM:
            return reach_sizes.cumsum(axis=1) - reach_sizes
        victims = np.array([2 * len(types) for types in self._victim_types])
        counts = (reach_sizes.reshape(2, TYPES, 64) * victims[:, None]).swapaxes(0, 1)
        return (counts.cumsum().reshape(counts.shape) - counts).swapaxes(0, 1)

    def _victim_rows(self) -> NDArray[np.int64]:
        added, row = np.full((2 * TYPES, 16, 2), NO_THREAT), 0
        for side, attacker, victims_side in itertools.product(range(2), range(TYPES), range(2)):
            for place, victim in enumerate(self._victim_types[attacker]):
                own = row if self.order == BY_VICTIM else 2 * place + victims_side
                # A pawn does not defend its own defender.
                is_mutual = victim == attacker and (victim != PAWN or side != victims_side)
                from_below = NO_THREAT if is_mutual and self.mutual == ONCE else own
                added[TYPES * side + attacker, TYPES * victims_side + victim] = own, from_below
                row += SQUARE_PAIRS[attacker]
        return added

    def lister(self, device: Toolkit, at: int, first_row: int) -> Any:
        jit, popcount, _ = device
        is_by_square = self.order == BY_SQUARE

        @jit
        def append_threats(board: Board, tables: Any, rows: Any, end: int) -> int:
            features, first, pieces, bucket_row, occupied, ones, twos, fours, eights = board
            for number in range(pieces):
                piece = i64(features[first + number]) - bucket_row
                square, reach = piece & 63, tables[at + REACH + piece]
                unit = i64(popcount(reach)) if is_by_square else 1
                targets = reach & occupied
                while targets:
                    below = (targets - 1) & ~targets
                    target, targets = i64(popcount(below)), targets & (targets - 1)
                    victim = ones >> target & 1 | (twos >> target & 1) << 1
                    victim |= (fours >> target & 1) << 2 | (eights >> target & 1) << 3
                    row = tables[at + VICTIM_ROWS + 32 * (piece >> 6) + 2 * victim + (square < target)]
                    pair = tables[at + SQUARE_ROWS + piece] + i64(popcount(reach & below))
                    # Every candidate is written, and one that does not count is overwritten. That spares a branch.
                    rows[end] = first_row + max(row, 0) * unit + pair
                    end += (row != NO_THREAT) & ((tables[at + BETWEEN + 64 * square + target] & occupied) == 0)
            return end

        return append_threats

    def c_text(self, function: str) -> str:
        reach, tables = self.index_tables[:SQUARE_ROWS].view(np.uint64), self.index_tables
        units = np.bitwise_count(reach) if self.order == BY_SQUARE else np.ones_like(reach)
        return C_TEXT.format(
            square_rows=c_array("nnue_square_rows", tables[SQUARE_ROWS:BETWEEN].tolist(), 16),
            victim_units=c_array("nnue_victim_units", units.tolist(), 32),
            victim_rows=c_array("nnue_victim_rows", self._victim_rows()[:, : 2 * TYPES].ravel().tolist(), 12),
            function=function,
        )
