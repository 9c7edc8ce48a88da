"""Writes Stockfish's binpack: a chain for each game, or for each position that has no move."""

import numpy as np

from cudatrainer.board.bitboards import Board, king_square, pawns, side
from cudatrainer.board.bits import highest_bit, swap_bytes
from cudatrainer.board.moves import BACK_RANKS, Move, State, destinations, takes_en_passant
from cudatrainer.board.piece_list import to_piece_list
from cudatrainer.board.records import KNIGHT
from cudatrainer.dataset.exporters.games import Marks, joined, trace
from cudatrainer.dataset.exporters.positions import half_points
from cudatrainer.dataset.importers.binpack import CASTLING, EN_PASSANT, MAGIC, PROMOTION, STEM_BYTES
from cudatrainer.dataset.importers.entries import Bytes, Entries, Entry, move_number, move_of, state_of, wide
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import lowest_bit, popcount

WHITE_KING_HOME, BLACK_KING_HOME = 4, 60
WHITES_RIGHTS, BLACKS_RIGHTS = 0b0011, 0b1100
LAST_PLY = 0x3FFF


@inline
def _put(data: Bytes, bit: int, value: int, count: int) -> int:
    """Up to 32 bits, the highest first, into zeros. Returns the place after them."""
    word = (value & (1 << count) - 1) << 40 - count - (bit & 7)
    for k in range(5):
        data[(bit >> 3) + k] |= word >> 32 - 8 * k & 255
    return bit + count


@inline
def _put_word(data: Bytes, bit: int, word: int) -> int:
    return _put(data, _put(data, bit, word >> 32, 32), word, 32)


@inline
def _put_choice(data: Bytes, bit: int, index: int, options: int) -> int:
    return _put(data, bit, index, highest_bit(options - 1) + 1)


@inline
def _zigzag(number: int) -> int:
    """Of its low 16 bits."""
    number = number << 48 >> 48
    return number << 1 ^ number >> 63


@inline
def _movers_score(entry: Entry) -> int:
    return -wide(entry.score) if entry.black_to_move else wide(entry.score)


@inline
def _coded(state: State) -> Board:
    """Codes below 12 are twice the type plus the colour. The last four carry the rest of the state."""
    (occupied, ones, twos, fours, black), rooks = state.board, state.castling_rooks
    pushed = (1 << (lowest_bit(state.en_passant) & 63 ^ 8)) * (state.en_passant != 0)
    king = state.black_to_move << king_square(state.board, 1)
    special = pushed | rooks | king
    bit0, bit1 = black & ~special | rooks & ~black | king, ones & ~special | rooks & black | king
    return Board(occupied, bit0, bit1, twos | special, fours | special)


@inline
def _move_word(state: State, move: Move) -> int:
    squares = move.origin << 8 | move.target << 2
    if move.promotion:
        return squares | move.promotion - KNIGHT | PROMOTION << 14
    return squares | (CASTLING if move.castles else EN_PASSANT * takes_en_passant(state, move)) << 14


@inline
def _put_stem(data: Bytes, bit: int, entry: Entry, can_move: bool, continuations: int) -> int:
    state = state_of(entry)
    low_codes, high_codes = to_piece_list(_coded(state))
    for word in (state.board.occupied, swap_bytes(low_codes), swap_bytes(high_codes)):
        bit = _put_word(data, bit, word)
    result = (half_points(entry) - 1) * (1 - 2 * state.black_to_move)
    ply = min(max(2 * move_number(entry) - 2, 0) + state.black_to_move, LAST_PLY)
    move = _move_word(state, move_of(entry)) * can_move
    for field in (move, _zigzag(_movers_score(entry)), _zigzag(result) << 14 | ply, min(state.clock, 0xFFFF)):
        bit = _put(data, bit, field, 16)
    return _put(data, bit, continuations, 16)


@inline
def _put_continuation(data: Bytes, bit: int, entry: Entry, before: Entry) -> int:
    state, move = state_of(entry), move_of(entry)
    own, reach, below = side(state.board, state.black_to_move), destinations(state, move.origin), ~(-1 << move.target)
    rooks = (state.castling_rooks & own) * (move.origin == king_square(state.board, state.black_to_move))
    promotes = pawns(state.board) >> move.origin & (reach & BACK_RANKS != 0)
    plain = popcount(reach) << 2 * promotes
    index = (popcount(reach & below) << 2 * promotes) + promotes * (move.promotion - KNIGHT)
    bit = _put_choice(data, bit, popcount(own & ~(-1 << move.origin)), popcount(own))
    bit = _put_choice(data, bit, plain + popcount(rooks & below) if move.castles else index, plain + popcount(rooks))
    code = _zigzag(_movers_score(entry) + _movers_score(before))
    while code > 15:
        bit, code = _put(data, bit, 16 | code & 15, 5), code >> 4
    return _put(data, bit, code, 5)


@compiled
def _encode(entries: Entries, begins: Marks, can_move: Marks) -> Bytes:
    data, bit, first = np.zeros(4 * len(entries) + STEM_BYTES * begins.sum() + 8, np.uint8), wide(0), 0
    while first < len(entries):
        end = first + 1
        while end < len(entries) and not begins[end]:
            end += 1
        bit = _put_stem(data, bit, entries[first], can_move[first], end - first - 1)
        for index in range(first + 1, end):
            bit = _put_continuation(data, bit, entries[index], entries[index - 1])
        bit, first = bit + 7 & ~7, end
    return data[: bit >> 3]


def _as_standard_chess(entries: Entries) -> Entries:
    """The format has no Chess960. Without those rights such castling is illegal, so its chain ends there."""
    entries = joined([entries])
    kings = entries["ones"] & entries["fours"]
    white, black = (kings & ~entries["black"]) >> WHITE_KING_HOME, (kings & entries["black"]) >> BLACK_KING_HOME
    entries["castling"] &= (WHITES_RIGHTS * (white & 1) | BLACKS_RIGHTS * (black & 1)).astype(np.uint8)
    entries["inner_rooks"] = 0
    return entries


def encode(entries: Entries) -> tuple[bytes, int]:
    """One chunk, and how many positions it has."""
    begins, can_move = trace(entries := _as_standard_chess(entries))
    payload = _encode(entries, begins | ~can_move, can_move).tobytes()
    return MAGIC + len(payload).to_bytes(4, "little") + payload if payload else b"", len(entries)
