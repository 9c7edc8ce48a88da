"""Text with a position a line: Caissa's `FEN [result] score` and bullet's `FEN | score | result`, both for White.

Every scan here stops at a newline, and the text ends with one, so none can run past the end.
"""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bitboards import Board, board_fault, king_square, with_piece
from cudatrainer.board.fen import LETTERS
from cudatrainer.board.moves import State
from cudatrainer.board.records import BLACK_WINS, DRAW, VALID, WHITE_WINS
from cudatrainer.dataset.importers.entries import (
    BAD_BOARD,
    BAD_CASTLING,
    BAD_COUNTERS,
    BAD_EN_PASSANT,
    BAD_LAYOUT,
    BAD_RESULT_TEXT,
    BAD_SCORE_TEXT,
    BAD_SIDE,
    ENTRY,
    NO_MOVE_NUMBER,
    UNREADABLE_LINE,
    Bytes,
    Entries,
    Entry,
    is_en_passant_rank,
    store,
    wide,
)
from cudatrainer.dataset.importers.lines import read_blocks
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.simd import inline

NEWLINE, SPACE, QUOTE, HASH, PLUS, MINUS, DOT, SLASH, ZERO, OPEN, CLOSE, BAR = b'\n "#+-./0[]|'
LOWER_A, LOWER_B, LOWER_K, LOWER_Q, LOWER_W, LOWER_CASE_BIT = b"abkqw "
NO_NUMBER = -1 << 20


def _table(values: dict[int, int], default: int) -> NDArray[np.int64]:
    return np.array([values.get(byte, default) for byte in range(256)])


IS_BLANK = _table(dict.fromkeys(b' \t\v\f"\x1a', 1), 0)
PIECE_CODES = _table({ord(letter): code for code, letter in enumerate(LETTERS) if letter != "?"}, -1)
SQUARES_TAKEN = _table({ZERO + run: run for run in range(1, 9)}, 0) + (PIECE_CODES >= 0)

_SPELLINGS = {"1": WHITE_WINS, "1-0": WHITE_WINS, "0": BLACK_WINS, "0-1": BLACK_WINS, "1/2": DRAW, "1/2-1/2": DRAW}
_DECIMALS = {"1.0": WHITE_WINS, "0.5": DRAW, "0.0": BLACK_WINS}
_SPELLINGS = _DECIMALS | _SPELLINGS | {".5": DRAW, "0.5-0.5": DRAW, "1,0": WHITE_WINS, "0,5": DRAW, "0,0": BLACK_WINS}
_SPELLINGS |= {text + "0" * zeros: code for text, code in _DECIMALS.items() for zeros in range(1, 6)}
RESULT_WORDS = np.array([int.from_bytes(text.encode(), "big") for text in _SPELLINGS])
RESULT_CODES = np.array(list(_SPELLINGS.values()))


@inline
def _byte(text: Bytes, at: int) -> int:
    return wide(text[at])


@inline
def _past_blanks(text: Bytes, at: int) -> int:
    while IS_BLANK[text[at]]:
        at += 1
    return at


@inline
def _ends_field(byte: int) -> bool:
    return (byte <= SPACE) | (byte == QUOTE) | (byte == OPEN) | (byte == CLOSE) | (byte == BAR)


@inline
def _digits(text: Bytes, at: int) -> tuple[int, int]:
    """A number that saturates, or NO_NUMBER; and the place after it."""
    value, first = 0, at
    while 0 <= _byte(text, at) - ZERO <= 9:
        value, at = min(10 * value + _byte(text, at) - ZERO, 1 << 19), at + 1
    return value if at > first else NO_NUMBER, at


@inline
def _score(text: Bytes, at: int) -> tuple[int, int]:
    sign = _byte(text, at)
    size, at = _digits(text, at + ((sign == MINUS) | (sign == PLUS)))
    if _byte(text, at) == DOT and _byte(text, at + 1) == ZERO:  # any other fraction could mean pawns or thousands
        at += 2 + (_byte(text, at + 2) == ZERO)
    is_valid = 0 <= size <= 32767 + (sign == MINUS) and _ends_field(_byte(text, at))
    return (-size if sign == MINUS else size) if is_valid else NO_NUMBER, _past_blanks(text, at)


@inline
def _result(text: Bytes, at: int) -> tuple[int, int]:
    """A result code, or -1; and the place of the next field."""
    is_bracketed = _byte(text, at) == OPEN
    at = first = _past_blanks(text, at + is_bracketed)
    word = 0
    while not _ends_field(_byte(text, at)):
        word, at = word << 8 | _byte(text, at), at + 1
    length, at = at - first, _past_blanks(text, at)
    if length <= 8 and is_bracketed == (_byte(text, at) == CLOSE):
        for k in range(len(RESULT_WORDS)):
            if RESULT_WORDS[k] == word:
                return RESULT_CODES[k], _past_blanks(text, at + is_bracketed)
    return -1, at


@inline
def _board(text: Bytes, at: int) -> tuple[int, Board, int]:
    board = Board(0, 0, 0, 0, 0)
    for rank in range(7, -1, -1):
        file = 0
        while file < 8 and SQUARES_TAKEN[text[at]]:
            code = PIECE_CODES[text[at]]
            board = with_piece(board, (code >= 0) * (1 << 8 * rank + file), code)
            file, at = file + SQUARES_TAKEN[text[at]], at + 1
        if file != 8 or not (_byte(text, at) == SLASH if rank else IS_BLANK[text[at]] == 1):
            return BAD_BOARD, board, at
        at += 1
    return board_fault(board), board, _past_blanks(text, at)


@inline
def _castling(text: Bytes, at: int, board: Board) -> tuple[int, int]:
    """A record's four bits, or -1. A letter is a side of the board or, in Chess960, a rook's file."""
    rights = 0
    if _byte(text, at) == MINUS:
        return rights, at + 1
    while not _ends_field(_byte(text, at)):
        letter, black = _byte(text, at) | LOWER_CASE_BIT, _byte(text, at) >> 5 & 1
        if letter != LOWER_K and letter != LOWER_Q and not 0 <= letter - LOWER_A < 8:
            return -1, at
        is_long = (letter == LOWER_Q) | (letter - LOWER_A < king_square(board, black) & 7)
        rights, at = rights | 1 << 2 * black + is_long, at + 1
    return rights, at


@inline
def _parse_line(text: Bytes, at: int, entry: Entry) -> tuple[int, int]:
    """The fault, and a place within the line."""
    fault, board, at = _board(text, at)
    if fault != VALID:
        return fault if text[at] else UNREADABLE_LINE, at
    letter = _byte(text, at) | LOWER_CASE_BIT
    if (letter != LOWER_W and letter != LOWER_B) or not _ends_field(_byte(text, at + 1)):
        return BAD_SIDE, at
    black, en_passant = int(letter == LOWER_B), 0
    rights, at = _castling(text, _past_blanks(text, at + 1), board)
    if rights < 0 or not _ends_field(_byte(text, at)):
        return BAD_CASTLING, at
    at = _past_blanks(text, at)
    file = (_byte(text, at) | LOWER_CASE_BIT) - LOWER_A
    if 0 <= file < 8 and is_en_passant_rank(8 * (_byte(text, at + 1) - ZERO - 1), black):
        en_passant, at = 1 << 40 - 24 * black + file, at + 2
    elif _byte(text, at) == MINUS:
        at += 1
    if not _ends_field(_byte(text, at)):
        return BAD_EN_PASSANT, at
    clock, at = _digits(text, _past_blanks(text, at))
    fullmove, at = _digits(text, _past_blanks(text, at))
    at = _past_blanks(text, at)
    if _byte(text, at) == OPEN:
        result, at = _result(text, at)
        score, at = _score(text, at)
    elif _byte(text, at) == BAR:
        score, at = _score(text, _past_blanks(text, at + 1))
        if _byte(text, at) != BAR:
            return BAD_SCORE_TEXT if score == NO_NUMBER else BAD_LAYOUT, at
        result, at = _result(text, _past_blanks(text, at + 1))
        at = _past_blanks(text, at + (_byte(text, at) == BAR))
    else:
        return BAD_COUNTERS if fullmove == NO_NUMBER and _byte(text, at) != NEWLINE else BAD_LAYOUT, at
    if result < 0 or score == NO_NUMBER:
        return BAD_RESULT_TEXT if result < 0 else BAD_SCORE_TEXT, at
    store(entry, State(board, black, 0, en_passant, max(clock, 0)), max(fullmove, NO_MOVE_NUMBER), score, result)
    entry.castling = rights
    return VALID if _byte(text, at) == NEWLINE or _byte(text, at) == HASH else BAD_LAYOUT, at


@compiled
def _parse(text: Bytes, entries: Entries, faults: Bytes, lines: NDArray[np.int32]) -> tuple[int, int]:
    at = count = filled = wide(0)
    for line in range(len(lines)):
        at = _past_blanks(text, at)
        if _byte(text, at) != NEWLINE and _byte(text, at) != HASH:
            fault, at = _parse_line(text, at, entries[count])
            faults[filled], lines[filled] = fault, line
            count, filled = count + (fault == VALID), filled + 1
        while _byte(text, at) != NEWLINE:
            at += 1
        at += 1
    return count, filled


def parse_lines(text: str) -> tuple[Entries, Bytes, NDArray[np.int32]]:
    """The entries of the valid lines. Then, for each line that is not blank or a comment, its fault and its index."""
    content = np.frombuffer((text + "\n").encode("ascii", "replace"), np.uint8)
    most = np.count_nonzero(content == NEWLINE)
    entries, faults, lines = np.empty(most, ENTRY), np.empty(most, np.uint8), np.empty(most, np.int32)
    count, filled = _parse(content, entries, faults, lines)
    return entries[:count], faults[:filled], lines[:filled]


def read(source: Source, tally: Tally) -> Iterator[Entries]:
    for first, text in read_blocks(source, tally):
        entries, faults, lines = parse_lines(text)
        if first == 1 and len(faults) and re.fullmatch("[^/\0]*", text.split("\n", lines[0] + 1)[lines[0]]):
            faults, lines = faults[1:], lines[1:]  # a header
        tally.count(faults, lambda index: f"line {first + lines[index]}")  # noqa: B023 (called at once)
        if re.search(r"\| *[01]\Z", text[-20:]) and not re.search(r"\| *[01]\n", text):
            tally.remark(f"line {first + lines[-1]} has no line end, and its result may be cut short; check it")
        yield entries
