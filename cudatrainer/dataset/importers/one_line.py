"""Text with a position a line: Caissa's `FEN [result] score` and bullet's `FEN | score | result`, both for White.

The readers of the other text formats respell their positions as such lines.
Every scan here stops at a newline, and the text ends with one, so none can run past the end.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bitboards import Board, board_fault, with_piece
from cudatrainer.board.fen import LETTERS
from cudatrainer.board.moves import State
from cudatrainer.board.records import BLACK_WINS, DRAW, UNKNOWN, VALID, WHITE_WINS
from cudatrainer.dataset.importers.catalogue import Dialect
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
    MISSING_SCORE,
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
from cudatrainer.dataset.importers.results import NONSENSE, WITH_FRACTION, WORD_MARKS, ZERO_MARK, Results
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline

NEWLINE, SPACE, QUOTE, HASH, PLUS, COMMA, MINUS, DOT, SLASH, ZERO, OPEN, CLOSE, BAR = b'\n "#+,-./0[]|'
LOWER_A, LOWER_B, LOWER_H, LOWER_K, LOWER_Q, LOWER_W, LOWER_CASE_BIT = b"abhkqw "
NO_NUMBER, NO_SCORE = -1 << 20, 1 << 20
HEADER = re.compile(r"(?:[ \t]*+(?:#.*)?\n)*+[^/\0\n]*+(?:\n|\Z)")  # after any blank lines and comments
MOST_THOUSANDS = 32  # in a score
# No score is this large if its point marks thousands, so in a file that has one, 1.000 is 1.
PROOF_OF_DECIMALS = re.compile(r"(?<![0-9.])(3[3-9]|[4-9][0-9]|[1-9][0-9]{2,4})\.000(?![0-9])")


def _table(values: dict[int, int], default: int) -> NDArray[np.int64]:
    return np.array([values.get(byte, default) for byte in range(256)])


IS_BLANK = _table(dict.fromkeys(b' \t\v\f"\x1a', 1), 0)
PIECE_CODES = _table({ord(letter): code for code, letter in enumerate(LETTERS) if letter != "?"}, -1)
SQUARES_TAKEN = _table({ZERO + run: run for run in range(1, 9)}, 0) + (PIECE_CODES >= 0)

_WORDS = {"1-0": WHITE_WINS, "0-1": BLACK_WINS, "1/2": DRAW, "1/2-1/2": DRAW, ".5": DRAW, "0.5-0.5": DRAW, "*": UNKNOWN}
RESULT_WORDS = np.array([int.from_bytes(text.encode(), "big") for text in _WORDS])
MARKS_OF_WORDS = np.array([WORD_MARKS[result] for result in _WORDS.values()])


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
def _past_zeros(text: Bytes, at: int) -> int:
    while _byte(text, at) == ZERO:
        at += 1
    return at


@inline
def _score(text: Bytes, at: int, has_decimals: bool) -> tuple[int, int]:
    """Any fraction but zeros could mean pawns, and three zeros could mean thousands."""
    sign = _byte(text, at)
    size, at = _digits(text, at + ((sign == MINUS) | (sign == PLUS)))
    if _byte(text, at) == DOT and _byte(text, at + 1) == ZERO:
        end = _past_zeros(text, at + 1)
        at = at if end - at == 4 and 0 < size <= MOST_THOUSANDS and not has_decimals else end
    is_valid = 0 <= size <= 32767 + (sign == MINUS) and _ends_field(_byte(text, at))
    return (-size if sign == MINUS else size) if is_valid else NO_NUMBER, _past_blanks(text, at)


@inline
def _mark_of_number(text: Bytes, at: int) -> int:
    """The number is a digit, with or without a sign and a fraction of a half or nothing."""
    sign = _byte(text, at)
    size, at = _digits(text, at + ((sign == MINUS) | (sign == PLUS)))
    halves, spelling = 2 * size, 0
    if _byte(text, at) == DOT or _byte(text, at) == COMMA:
        has_half = _byte(text, at + 1) == ZERO + 5
        halves, spelling, at = halves + has_half, WITH_FRACTION, _past_zeros(text, at + 1 + has_half)
    is_valid = 0 <= halves <= ZERO_MARK and _ends_field(_byte(text, at))
    return ZERO_MARK + (-halves if sign == MINUS else halves) + spelling if is_valid else NONSENSE


@inline
def _result(text: Bytes, at: int) -> tuple[int, int]:
    """A mark for `Results`, and the place of the next field."""
    is_bracketed = _byte(text, at) == OPEN
    at = first = _past_blanks(text, at + is_bracketed)
    word, mark = 0, _mark_of_number(text, at)
    while not _ends_field(_byte(text, at)):
        word, at = word << 8 | _byte(text, at), at + 1
    if mark == NONSENSE and at - first <= 8:
        for k in range(len(RESULT_WORDS)):
            mark = MARKS_OF_WORDS[k] if RESULT_WORDS[k] == word else mark
    at = _past_blanks(text, at)
    if is_bracketed != (_byte(text, at) == CLOSE):
        return NONSENSE, at
    return mark, _past_blanks(text, at + is_bracketed)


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
def _castling(text: Bytes, at: int) -> tuple[int, int]:
    """A record's four bits, or -1. A letter is a side of the board or, in Chess960, a file: only a and h count."""
    rights = 0
    if _byte(text, at) == MINUS:
        return rights, at + 1
    while not _ends_field(_byte(text, at)):
        letter, black = _byte(text, at) | LOWER_CASE_BIT, _byte(text, at) >> 5 & 1
        if letter != LOWER_K and letter != LOWER_Q and not 0 <= letter - LOWER_A < 8:
            return -1, at
        is_short, is_long = (letter == LOWER_K) | (letter == LOWER_H), (letter == LOWER_Q) | (letter == LOWER_A)
        rights, at = rights | (is_short + 2 * is_long) << 2 * black, at + 1
    return rights, at


@inline
def _parse_line(text: Bytes, at: int, entry: Entry, has_decimals: bool) -> tuple[int, int]:
    """The fault, and a place within the line. The entry's result is only a mark, and its score may be NO_SCORE."""
    fault, board, at = _board(text, at)
    if fault != VALID:
        return fault if text[at] else UNREADABLE_LINE, at
    letter = _byte(text, at) | LOWER_CASE_BIT
    if (letter != LOWER_W and letter != LOWER_B) or not _ends_field(_byte(text, at + 1)):
        return BAD_SIDE, at
    black, en_passant = int(letter == LOWER_B), 0
    rights, at = _castling(text, _past_blanks(text, at + 1))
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
        is_last = _byte(text, at) == NEWLINE or _byte(text, at) == HASH
        score, at = (NO_SCORE, at) if is_last else _score(text, at, has_decimals)
    elif _byte(text, at) == BAR:
        score, at = _score(text, _past_blanks(text, at + 1), has_decimals)
        if _byte(text, at) != BAR:
            return BAD_SCORE_TEXT if score == NO_NUMBER else BAD_LAYOUT, at
        result, at = _result(text, _past_blanks(text, at + 1))
        at = _past_blanks(text, at + (_byte(text, at) == BAR))
    else:
        return BAD_COUNTERS if fullmove == NO_NUMBER and _byte(text, at) != NEWLINE else BAD_LAYOUT, at
    if result == NONSENSE or score == NO_NUMBER:
        return BAD_RESULT_TEXT if result == NONSENSE else BAD_SCORE_TEXT, at
    store(entry, State(board, black, 0, en_passant, max(clock, 0)), max(fullmove, NO_MOVE_NUMBER), score, result)
    entry.castling = rights
    return VALID if _byte(text, at) == NEWLINE or _byte(text, at) == HASH else BAD_LAYOUT, at


@compiled
def _parse(
    text: Bytes, entries: Entries, faults: Bytes, lines: NDArray[np.int32], has_decimals: bool
) -> tuple[int, int]:
    at = count = filled = wide(0)
    for line in range(len(lines)):
        at = _past_blanks(text, at)
        if _byte(text, at) != NEWLINE and _byte(text, at) != HASH:
            fault, at = _parse_line(text, at, entries[count], has_decimals)
            faults[filled], lines[filled] = fault, line
            count, filled = count + (fault == VALID), filled + 1
        while _byte(text, at) != NEWLINE:
            at += 1
        at += 1
    return count, filled


class LineParser:
    """Parses the lines of one file, block by block, and keeps its tally."""

    def __init__(
        self, tally: Tally, result_codes: tuple[float, ...] | None = None, needs_scores: bool | None = False
    ) -> None:
        """If `needs_scores` is None, most lines of the first block decide."""
        self._tally, self._results, self._needs_scores = tally, Results(result_codes, tally), needs_scores
        self._has_decimals = False

    def parse(self, text: str, numbers: Sequence[int]) -> tuple[Entries, NDArray[np.int32]]:
        """The entries of the good lines, and their indices. `numbers` are what to call the lines in a warning."""
        content = np.frombuffer((text + "\n").encode("ascii", "replace"), np.uint8)
        most = np.count_nonzero(content == NEWLINE)
        entries, faults, lines = np.empty(most, ENTRY), np.empty(most, np.uint8), np.empty(most, np.int32)
        self._has_decimals |= not self._tally.good and bool(PROOF_OF_DECIMALS.search(text))
        count, filled = _parse(content, entries, faults, lines, self._has_decimals)
        entries, faults, lines = entries[:count], faults[:filled], lines[:filled]
        faults[faults == VALID] = late_faults = self._settle_labels(entries)
        self._tally.count(faults, lambda index: f"line {numbers[lines[index]]}")
        return entries[late_faults == VALID] if late_faults.any() else entries, lines[faults == VALID]

    def _settle_labels(self, entries: Entries) -> Bytes:
        entries["result"] = results = self._results.of(entries["result"])
        lacks_score = entries["score"] == NO_SCORE
        if self._needs_scores is None and len(entries):
            self._needs_scores = 2 * int(lacks_score.sum()) <= len(entries)
        # A tablebase's result is the whole target, whatever lambda is.
        entries["score"][lacks_score], entries["tablebase"][lacks_score] = 0, results[lacks_score]
        entries["lacks_score"] = lacks_score
        is_nonsense = (results == NONSENSE) | lacks_score & (results == UNKNOWN)
        faults = np.where(is_nonsense, BAD_RESULT_TEXT, MISSING_SCORE * (lacks_score & bool(self._needs_scores)))
        return faults.astype(np.uint8)

    def close(self) -> None:
        self._results.close()


def read(source: Source, tally: Tally, dialect: Dialect) -> Iterator[Entries]:
    parser = LineParser(tally, dialect.result_codes, needs_scores=None)
    for first, text in read_blocks(source, tally):
        if first == 1 and (header := HEADER.match(text)):
            first, text = first + header[0].count("\n"), text[header.end() :]
        entries, lines = parser.parse(text, range(first, first + len(text) + 1))
        if len(lines) and re.search(r"\| *[01]\Z", text[-20:]) and not re.search(r"\| *[01]\n", text):
            tally.remark(f"line {first + lines[-1]} has no line end, and its result may be cut short; check it")
        yield entries
    parser.close()
