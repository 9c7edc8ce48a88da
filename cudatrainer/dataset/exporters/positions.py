"""The formats of single positions. Each becomes four words, so that it can be shuffled as Caissa's records are."""

import numpy as np

from cudatrainer.board.bitboards import Board, code_at, king_square, mirrored, side
from cudatrainer.board.bits import highest_bit
from cudatrainer.board.fen import LETTERS
from cudatrainer.board.piece_list import to_piece_list
from cudatrainer.board.records import BLACK_WINS, WHITE_WINS, Records
from cudatrainer.dataset.importers.entries import Bytes, Entries, Entry, board_of, move_number, state_of, wide
from cudatrainer.dataset.importers.fixed_size import MARLIN_NO_EN_PASSANT, unpack_marlin
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import lowest_bit

LONGEST_LINE = 128
PIECES = np.frombuffer(LETTERS.encode(), np.uint8)
ENDINGS = np.frombuffer(b" | 0.5\n | 1.0\n | 0.0\n", np.uint8).reshape(3, -1)  # by a record's result
SPACE, MINUS, ZERO, SLASH, BAR, LOWER_A, LOWER_B, LOWER_W, UPPER_A, UPPER_K, UPPER_Q = b" -0/|abwAKQ"


@inline
def half_points(entry: Entry) -> int:
    """White's."""
    return 1 + (entry.result == WHITE_WINS) - (entry.result == BLACK_WINS)


@inline
def marlin_words(entry: Entry) -> tuple[int, int, int, int]:
    (occupied, ones, twos, fours, black), turn, rooks, en_passant, clock = state_of(entry)
    low_codes, high_codes = to_piece_list(Board(occupied, ones ^ rooks, twos, fours | rooks, black))
    labels = (lowest_bit(en_passant) if en_passant else MARLIN_NO_EN_PASSANT) | turn << 7 | min(clock, 255) << 8
    labels |= move_number(entry) << 16 | (wide(entry.score) & 0xFFFF) << 32 | half_points(entry) << 48
    return occupied, low_codes, high_codes, labels


@compiled
def as_marlin(entries: Entries) -> Records:
    words = np.empty((len(entries), 4), np.int64)
    for index in range(len(entries)):
        words[index, 0], words[index, 1], words[index, 2], words[index, 3] = marlin_words(entries[index])
    return words


@compiled
def as_bullet(entries: Entries) -> Records:
    words = np.empty((len(entries), 4), np.int64)
    for index in range(len(entries)):
        entry = entries[index]
        board, score, points = board_of(entry), wide(entry.score), half_points(entry)
        if entry.black_to_move:
            board, score, points = mirrored(board), -score, 2 - points
        words[index, 0], (words[index, 1], words[index, 2]) = board.occupied, to_piece_list(board)
        kings = king_square(board, 0) | (king_square(board, 1) ^ 56) << 8
        words[index, 3] = score & 0xFFFF | points << 16 | kings << 24
    return words


@inline
def _put(text: Bytes, at: int, letter: int) -> int:
    text[at] = letter
    return at + 1


@inline
def _put_number(text: Bytes, at: int, number: int) -> int:
    """After a space."""
    at, place = _put(text, at, SPACE), 1
    at = _put(text, at, MINUS) if number < 0 else at
    while 10 * place <= abs(number):
        place *= 10
    while place:
        at, place = _put(text, at, ZERO + abs(number) // place % 10), place // 10
    return at


@inline
def _put_board(text: Bytes, at: int, board: Board) -> int:
    for rank in range(7, -1, -1):
        empty = 0
        for square in range(8 * rank, 8 * rank + 8):
            if board.occupied >> square & 1:
                at = _put(text, at, ZERO + empty) if empty else at
                at, empty = _put(text, at, PIECES[code_at(board, square)]), 0
            else:
                empty += 1
        at = _put(text, at, ZERO + empty) if empty else at
        at = _put(text, at, SLASH if rank else SPACE)
    return at


@inline
def _put_castling(text: Bytes, at: int, board: Board, rooks: int) -> int:
    """A rook outside the corners goes by its file, as Chess960 has it."""
    for black in range(2):
        own = rooks & side(board, black)
        while own:
            file = highest_bit(own) & 7
            letter = UPPER_K if file == 7 else UPPER_Q if file == 0 else UPPER_A + file
            at, own = _put(text, at, letter + black * (LOWER_A - UPPER_A)), own ^ 1 << highest_bit(own)
    return at if rooks else _put(text, at, MINUS)


@compiled
def marlin_as_text(words: Records) -> Bytes:
    """Lines of `FEN | score | result`."""
    text, at = np.empty(len(words) * LONGEST_LINE, np.uint8), wide(0)
    for index in range(len(words)):
        labels = words[index, 3]
        _, state, fullmove, result = unpack_marlin(words[index, 0], words[index, 1], words[index, 2], labels)
        at = _put(text, _put_board(text, at, state.board), LOWER_B if state.black_to_move else LOWER_W)
        at = _put(text, _put_castling(text, _put(text, at, SPACE), state.board, state.castling_rooks), SPACE)
        if state.en_passant:
            target = lowest_bit(state.en_passant)
            at = _put(text, _put(text, at, LOWER_A + target % 8), ZERO + 1 + target // 8)
        else:
            at = _put(text, at, MINUS)
        at = _put_number(text, _put_number(text, at, state.clock), fullmove)
        at = _put_number(text, _put(text, _put(text, at, SPACE), BAR), labels << 16 >> 48)
        for letter in ENDINGS[result]:
            at = _put(text, at, letter)
    return text[:at]
