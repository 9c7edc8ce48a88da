"""Caissa's 32-byte training record (docs/formats.md), as a NumPy type and as compiled accessors."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, peek, popcount
from kernels.spec import MAX_PIECES

RECORD = np.dtype(
    [
        ("occupied", "<u8"),
        ("fullmove", "<u2"),
        ("side_and_clock", "u1"),
        ("castling_and_en_passant", "u1"),
        ("pieces", "u1", 16),
        ("score", "<i2"),
        ("result", "u1"),
        ("tablebase", "u1"),
    ]
)
# Compiled code reads records as [record][4] little-endian words.
Records: TypeAlias = NDArray[np.int64]

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(6)
BLACK = 8  # added to a piece's type in its code
DRAW, WHITE_WINS, BLACK_WINS, UNKNOWN = 0, 1, 2, 255
NOT_A_SCORE = 32000

# Indexed by the result of `find_fault`.
FAULTS = ("", "over 32 pieces", "a bad piece code", "not one king a side", "a bad result code")
VALID, TOO_MANY_PIECES, BAD_PIECE, BAD_KINGS, BAD_RESULT = range(len(FAULTS))
STRETCH = 256  # the records that a vectorized loop takes at a time
LOW_BITS = 0x1111111111111111  # of each code


def as_words(records: np.ndarray) -> Records:
    return records.view(np.int64).reshape(-1, 4)


def as_fields(records: Records) -> NDArray[np.void]:
    return records.reshape(-1).view(RECORD)


class Position(NamedTuple):
    occupied: int
    piece_count: int
    low_codes: int  # the first 16 pieces, 4 bits each
    high_codes: int
    black_to_move: int
    clock: int
    fullmove: int
    score: int
    result: int
    tablebase: int


@inline
def unpack(records: Records, index: int) -> Position:
    return _position(records[index, 0], records[index, 1], records[index, 2], records[index, 3])


@inline
def position_at(words: Memory, index: int) -> Position:
    """From records as one row of words. The stride is then a constant, as a loop needs to be vectorized."""
    at = 4 * index
    return _position(peek(words, at), peek(words, at + 1), peek(words, at + 2), peek(words, at + 3))


@inline
def _position(occupied: int, a: int, b: int, c: int) -> Position:
    """The fields of RECORD after the first lie across the other three words."""
    low_codes = ((a >> 32) & 0xFFFFFFFF) | (b << 32)
    high_codes = ((b >> 32) & 0xFFFFFFFF) | (c << 32)
    fullmove, side, clock = a & 0xFFFF, (a >> 16) & 1, (a >> 17) & 127
    score = (c << 16) >> 48  # with its sign
    result, tablebase = (c >> 48) & 255, (c >> 56) & 255
    return Position(
        occupied, popcount(occupied), low_codes, high_codes, side, clock, fullmove, score, result, tablebase
    )


@inline
def _first_codes(count: int) -> int:
    """A mask of the first `count` 4-bit codes of a word."""
    half = 2 * min(max(count, 0), 16)
    return (1 << half << half) - 1


@inline
def _matches(codes: int, code: int, bits: int) -> int:
    different = (codes ^ code * LOW_BITS) & bits * LOW_BITS
    different |= different >> 1
    return ~(different | different >> 2) & LOW_BITS


@inline
def count_pieces(position: Position, code: int, bits: int) -> int:
    """How many pieces have a code that equals `code` in `bits`."""
    low = _matches(position.low_codes, code, bits) & _first_codes(position.piece_count)
    high = _matches(position.high_codes, code, bits) & _first_codes(position.piece_count - 16)
    return popcount(low | high << 1)


@inline
def count_type(position: Position, piece_type: int) -> int:
    """Counts the pieces of both colours."""
    return count_pieces(position, piece_type, BLACK - 1)


@inline
def _is_result(code: int) -> bool:
    return (code <= BLACK_WINS) | (code == UNKNOWN)


@inline
def find_fault(position: Position) -> int:
    """An index into FAULTS."""
    count = position.piece_count
    if count > MAX_PIECES:
        return TOO_MANY_PIECES
    spare = position.low_codes & ~_first_codes(count) | position.high_codes & ~_first_codes(count - 16)
    if spare or count_pieces(position, 6, 6):
        return BAD_PIECE
    if count_pieces(position, KING, 15) != 1 or count_pieces(position, BLACK + KING, 15) != 1:
        return BAD_KINGS
    return VALID if _is_result(position.result) and _is_result(position.tablebase) else BAD_RESULT


@compiled
def find_faults(records: Records) -> NDArray[np.uint8]:
    faults = np.empty(len(records), np.uint8)
    for index in range(len(records)):
        faults[index] = find_fault(unpack(records, index))
    return faults
