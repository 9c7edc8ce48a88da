"""The entry: a labelled position as a reader found it, before any rule has changed or dropped it."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board import records
from cudatrainer.board.bitboards import Board
from cudatrainer.board.bits import int64
from cudatrainer.board.fen import NO_EN_PASSANT
from cudatrainer.board.moves import Move, State, en_passant_at
from cudatrainer.board.records import BLACK_WINS, DRAW, NOT_A_SCORE, UNKNOWN, WHITE_WINS
from kernels.cpu.inlining import inline
from kernels.cpu.simd import lowest_bit, popcount

ENTRY = np.dtype(
    [
        *((name, "i8") for name in Board._fields),
        ("score", "i4"),  # for White
        ("fullmove", "i4"),
        ("clock", "i4"),
        ("black_to_move", "u1"),
        ("castling", "u1"),  # this and the next three as in a record
        ("en_passant", "u1"),
        ("result", "u1"),
        ("tablebase", "u1"),
        ("was_movers", "u1"),  # the score was given for the mover, in a format that does not always give it so
        ("drop", "u1"),  # a rule that only the reader can see, or KEPT
        ("lacks_score", "u1"),  # then that is 0, and the result stands as the tablebase's too
        ("move", "u2"),  # as `move_code` packs it; 0 for none
        ("inner_rooks", "u2"),  # Chess960's other castling rooks: a bit for each file, and Black's in the high byte
    ],
    align=True,
)
Entries: TypeAlias = np.ndarray  # of ENTRY
Entry: TypeAlias = Any  # one of them; in compiled code its fields are attributes
Bytes: TypeAlias = NDArray[np.uint8]
# Widens a field or a constant, or numba would mix signs and compile a helper once more for each type.
wide = int64

NO_MOVE_NUMBER = -1
RESULT_BY_HALF_POINTS = np.array([BLACK_WINS, DRAW, WHITE_WINS])  # White's

# Why a position is dropped; the first that applies counts.
RULES = ("", "no game result", "placeholder score", "capture or promotion", "in check", "fewer than 4 pieces")
KEPT, NO_RESULT, PLACEHOLDER, NOISY_MOVE, IN_CHECK, FEW_PIECES = range(len(RULES))

# Why input is bad. The first five are those of a record.
FAULTS = (
    *records.FAULTS,
    "a bad board",
    "a bad side to move",
    "bad castling rights",
    "a bad en passant square",
    "bad move counters",
    "a bad score",
    "an illegal move",
    "stray bits in its padding",
    "king squares that contradict the board",
    "neither `FEN [result] score` nor `FEN | score | result`",
    "a result that is not 1.0, 0.5, 0.0 or another spelling of them, or one of --resultCodes",
    "a score that is not a whole number within 16 bits",
    "a result and no score, where the other lines have both",
    "not text, or over 1 MiB long",
    "it ends within a game",
)
(
    BAD_BOARD,
    BAD_SIDE,
    BAD_CASTLING,
    BAD_EN_PASSANT,
    BAD_COUNTERS,
    BAD_SCORE,
    ILLEGAL_MOVE,
    BAD_PADDING,
    WRONG_KING_SQUARES,
    BAD_LAYOUT,
    BAD_RESULT_TEXT,
    BAD_SCORE_TEXT,
    MISSING_SCORE,
    UNREADABLE_LINE,
    UNFINISHED,
) = range(len(records.FAULTS), len(FAULTS))


@inline
def is_en_passant_rank(square: int, black_to_move: int) -> bool:
    return square >> 3 == 5 - 3 * black_to_move


@inline
def typical_move_number(pieces: int) -> int:
    """Near the median of Caissa's self-play, and past the moves that the skip rules take for the opening."""
    return max(13, 70 - 2 * pieces)


@inline
def move_number(entry: Entry) -> int:
    is_known = entry.fullmove != NO_MOVE_NUMBER
    return min(wide(entry.fullmove), 0xFFFF) if is_known else typical_move_number(popcount(entry.occupied))


@inline
def result_for_white(movers_result: int, black_to_move: int) -> int:
    """Converts a game result of -1, 0 or 1 to a record's code."""
    return RESULT_BY_HALF_POINTS[1 + (-movers_result if black_to_move else movers_result)]


@inline
def board_of(entry: Entry) -> Board:
    return Board(entry.occupied, entry.ones, entry.twos, entry.fours, entry.black)


@inline
def castling_rights(rooks: int) -> int:
    """A record's four bits. They mean the rooks in the corners, so Chess960's others have none."""
    return rooks >> 7 & 1 | (rooks & 1) << 1 | (rooks >> 63 & 1) << 2 | (rooks >> 56 & 1) << 3


@inline
def inner_rooks(rooks: int) -> int:
    return rooks & 0x7E | rooks >> 48 & 0x7E00


@inline
def move_code(move: Move) -> int:
    return move.origin | move.target << 6 | move.promotion << 12 | move.castles << 15


@inline
def move_of(entry: Entry) -> Move:
    code = wide(entry.move)
    return Move(code & 63, code >> 6 & 63, code >> 12 & 7, code >> 15 != 0)


@inline
def state_of(entry: Entry) -> State:
    """With only those castling rights that have their rook and king, and en passant only if it can be played."""
    board, black, rights, inner = (
        board_of(entry),
        wide(entry.black_to_move),
        wide(entry.castling),
        wide(entry.inner_rooks),
    )
    kings, rooks = board.ones & board.fours, board.ones & board.twos
    white_rooks = ((rights & 1) << 7 | rights >> 1 & 1 | inner & 0xFF) & rooks & ~board.black
    black_rooks = (((rights & 4) << 5 | rights >> 3 & 1 | inner >> 8) << 56) & rooks & board.black
    rooks = white_rooks * (kings & ~board.black & 0xFF != 0) | black_rooks * ((kings & board.black) >> 56 != 0)
    passed = wide(entry.en_passant) + 40 - 24 * black
    en_passant = en_passant_at(board, black, passed) if entry.en_passant < 8 else 0
    return State(board, black, rooks, en_passant, wide(entry.clock))


@inline
def store(entry: Entry, state: State, fullmove: int, score: int, result: int) -> None:
    """Fills an entry from a valid state, with White's score and a record's result code."""
    entry.occupied, entry.ones, entry.twos, entry.fours, entry.black = state.board
    entry.black_to_move, entry.clock, entry.fullmove = state.black_to_move, state.clock, fullmove
    rooks = state.castling_rooks
    entry.castling, entry.inner_rooks, entry.move, entry.lacks_score = castling_rights(rooks), inner_rooks(rooks), 0, 0
    entry.en_passant = lowest_bit(state.en_passant) & 7 if state.en_passant else NO_EN_PASSANT
    entry.score, entry.result, entry.tablebase, entry.was_movers, entry.drop = score, result, UNKNOWN, 0, KEPT


@inline
def word_at(data: Bytes, at: int) -> int:
    """Eight bytes, little-endian. The caller has checked that they exist."""
    word = 0
    for k in range(8):
        word |= wide(data[np.uint64(at) + np.uint64(k)]) << 8 * k  # with unsigned indices this becomes one load
    return word


def mate_score(moves: int) -> int:
    """The score of a mate in so many moves, for the side that gives it."""
    return NOT_A_SCORE - 2 * min(max(moves, 1), 500) + 1


def turn_scores(entries: Entries, chosen: NDArray[np.bool_] | bool = True) -> None:
    """From the mover's view to White's, or back."""
    entries["score"][chosen & (entries["black_to_move"] == 1)] *= -1


def turn_results(entries: Entries) -> None:
    for name in ("result", "tablebase"):
        is_decisive = (entries[name] == WHITE_WINS) | (entries[name] == BLACK_WINS)
        entries[name][is_decisive & (entries["black_to_move"] == 1)] ^= WHITE_WINS ^ BLACK_WINS
