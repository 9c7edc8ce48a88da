"""From entries to records, by the rules of Caissa's writers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bitboards import is_in_check, mirrored
from cudatrainer.board.fen import NO_EN_PASSANT
from cudatrainer.board.piece_list import to_piece_list
from cudatrainer.board.records import BLACK_WINS, DRAW, NOT_A_SCORE, WHITE_WINS, Records
from cudatrainer.dataset.importers.entries import (
    FEW_PIECES,
    IN_CHECK,
    KEPT,
    NO_MOVE_NUMBER,
    NO_RESULT,
    PLACEHOLDER,
    Entries,
    Entry,
    board_of,
    castling_rights,
    move_number,
    typical_move_number,
    wide,
)
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import popcount

FEWEST_PIECES = 4
WHITES_HALF = 0xFFFFFFFF
CLEAR_ADVANTAGE = 100  # in Stockfish's units
MOST_SQUARES_A_MOVE = 4


class Treatment(NamedTuple):
    keep_all: bool = False
    score_scale: float = 1.0
    estimate_move_numbers: bool = False


@inline
def _for_the_other_side(result: int) -> int:
    return result ^ (WHITE_WINS ^ BLACK_WINS) * (DRAW < result <= BLACK_WINS)


@inline
def _scaled(score: int, scale: float) -> int:
    """What is a score stays one, and what is not stays as it is."""
    size = abs(score)
    size = min(size, 32767) if size >= NOT_A_SCORE else int(min(size * scale + 0.5, NOT_A_SCORE - 1.0))
    return -size if score < 0 else size


@inline
def write_record(entry: Entry, scale: float, estimates_move_number: bool, records: Records, index: int) -> None:
    board, score = board_of(entry), wide(entry.score)
    own_rooks = board.ones & board.twos & (board.black ^ WHITES_HALF)
    castling, file = wide(entry.castling) & castling_rights(own_rooks), wide(entry.en_passant)
    result, tablebase = wide(entry.result), wide(entry.tablebase)
    if entry.black_to_move:
        board, score, castling, file = mirrored(board), -score, castling >> 2 | (castling & 3) << 2, NO_EN_PASSANT
        result, tablebase = _for_the_other_side(result), _for_the_other_side(tablebase)
    fullmove = typical_move_number(popcount(board.occupied)) if estimates_move_number else move_number(entry)
    state = fullmove | min(wide(entry.clock), 127) << 17 | castling << 24 | file << 28
    labels = _scaled(score, scale) & 0xFFFF | result << 16 | tablebase << 24
    low_codes, high_codes = to_piece_list(board)
    records[index, 0] = board.occupied
    records[index, 1] = state | low_codes << 32
    records[index, 2] = low_codes >> 32 & 0xFFFFFFFF | high_codes << 32
    records[index, 3] = high_codes >> 32 & 0xFFFFFFFF | labels << 32


@inline
def _first_rule(entry: Entry) -> int:
    """That drops it."""
    rule = wide(entry.drop)
    if abs(entry.score) >= NOT_A_SCORE and rule != NO_RESULT:
        return PLACEHOLDER
    if rule != KEPT:
        return rule
    is_check = is_in_check(board_of(entry), wide(entry.black_to_move))
    return IN_CHECK if is_check else FEW_PIECES * (popcount(entry.occupied) < FEWEST_PIECES)


@compiled
def rules_of(entries: Entries) -> NDArray[np.uint8]:
    rules = np.empty(len(entries), np.uint8)
    for index in range(len(entries)):
        rules[index] = _first_rule(entries[index])
    return rules


@compiled
def checks_among(entries: Entries) -> NDArray[np.bool_]:
    checks = np.empty(len(entries), np.bool_)
    for index in range(len(entries)):
        checks[index] = is_in_check(board_of(entries[index]), wide(entries[index].black_to_move))
    return checks


@compiled
def _treat_in_place(entries: Entries, treatment: Treatment) -> None:
    for index in range(len(entries)):
        entry = entries[index]
        entry.score = _scaled(wide(entry.score), treatment.score_scale)
        if treatment.estimate_move_numbers:
            entry.fullmove = NO_MOVE_NUMBER


def treated(entries: Entries, treatment: Treatment) -> Entries:
    """Those that are kept, for a format that does not turn the board."""
    kept = entries.copy() if treatment.keep_all else entries[rules_of(entries) == KEPT]
    _treat_in_place(kept, treatment)
    return kept


@compiled
def _normalise(entries: Entries, treatment: Treatment, records: Records, by_rule: NDArray[np.int64]) -> int:
    count = 0
    for index in range(len(entries)):
        entry = entries[index]
        rule = KEPT if treatment.keep_all else _first_rule(entry)
        by_rule[rule] += 1
        if rule == KEPT:
            write_record(entry, treatment.score_scale, treatment.estimate_move_numbers, records, count)
            count += 1
    return count


def normalise(entries: Entries, treatment: Treatment, by_rule: NDArray[np.int64]) -> Records:
    """The records that are kept, all with White to move. Adds each entry to its rule's count."""
    records = np.empty((len(entries), 4), np.int64)
    return records[: _normalise(entries, treatment, records, by_rule)]


@compiled
def _mark_zeros(entries: Entries, before: NDArray[np.int64]) -> None:
    occupied, black, result, real_size = before[0], before[1], before[2], before[3]
    for index in range(len(entries)):
        entry = entries[index]
        # bin and plain do not say where a game ends, and may be shuffled.
        is_a_move_away = popcount(entry.occupied ^ occupied) <= MOST_SQUARES_A_MOVE and entry.black_to_move != black
        if not is_a_move_away or entry.result != result:
            real_size = 0
        occupied, black, result = entry.occupied, wide(entry.black_to_move), wide(entry.result)
        if entry.score == 0 and result != DRAW and real_size > CLEAR_ADVANTAGE:
            entry.drop = PLACEHOLDER
        elif abs(entry.score) <= NOT_A_SCORE:
            real_size = wide(abs(entry.score))
    before[0], before[1], before[2], before[3] = occupied, black, result, real_size


def marking_zero_placeholders(blocks: Iterable[Entries]) -> Iterator[Entries]:
    """Some Stockfish data has 0 for "no score". It shows as a 0 after a clear advantage in a decisive game."""
    before = np.zeros(4, np.int64)
    for entries in blocks:
        _mark_zeros(entries, before)
        yield entries
