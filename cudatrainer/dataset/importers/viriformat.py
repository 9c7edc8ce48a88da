"""viriformat: each game is a marlinformat position, its moves with their scores, and four zero bytes."""

from collections.abc import Iterator

import numpy as np

from cudatrainer.board.moves import Move, State, can_reach, is_noisy, play
from cudatrainer.board.records import KNIGHT, VALID
from cudatrainer.dataset.importers.entries import (
    ENTRY,
    FAULTS,
    ILLEGAL_MOVE,
    NOISY_MOVE,
    UNFINISHED,
    Bytes,
    Entries,
    move_code,
    store,
    typical_move_number,
    wide,
    word_at,
)
from cudatrainer.dataset.importers.fixed_size import unpack_marlin
from cudatrainer.dataset.importers.source import NO_END, Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import popcount

START_BYTES, MOVE_BYTES = 32, 4
LOOK_BACK = MOVE_BYTES  # a game is found by the end of the one before it
MAX_MOVES = 65536
WINDOW_BYTES = START_BYTES + MOVE_BYTES * (MAX_MOVES + 1)  # the longest game
EN_PASSANT, CASTLING, PROMOTION = 1, 2, 3  # kinds of move


@inline
def _start(data: Bytes, at: int) -> tuple[int, State, int, int]:
    return unpack_marlin(word_at(data, at), word_at(data, at + 8), word_at(data, at + 16), word_at(data, at + 24))


@inline
def _decode_game(data: Bytes, at: int, entries: Entries, count: int) -> tuple[int, int, int]:
    """The fault, and the new `at` and `count`."""
    if at + START_BYTES > len(data):
        return UNFINISHED, at, count
    fault, state, fullmove, result = _start(data, at)
    if fault != VALID:
        return fault, at, count
    fullmove = fullmove if fullmove else typical_move_number(popcount(state.board.occupied))
    for place in range(at + START_BYTES, len(data) - MOVE_BYTES + 1, MOVE_BYTES):
        both = word_at(data, place - 4) >> 32
        if both == 0:
            return VALID, place + MOVE_BYTES, count
        kind = both >> 14 & 3
        move = Move(both & 63, both >> 6 & 63, (KNIGHT + (both >> 12 & 3)) * (kind == PROMOTION), kind == CASTLING)
        entry = entries[np.uint64(count)]
        store(entry, state, fullmove, both >> 16, result)
        entry.move, entry.drop = move_code(move), NOISY_MOVE * is_noisy(state, move)
        count += 1
        fullmove += state.black_to_move
        state, is_legal = play(state, move, can_reach(state, move))
        if not is_legal:
            return ILLEGAL_MOVE, at, count
    return UNFINISHED, at, count


@compiled
def _decode_games(data: Bytes, end: int, entries: Entries) -> tuple[int, int, int, int]:
    """Goes on up to the first game that is not whole and good. Gives its fault, and the bytes, entries and games."""
    at = count = games = wide(0)
    while at < min(len(data), end):
        fault, following, total = _decode_game(data, at, entries, count)
        if fault != VALID:
            return fault, at, count, games
        at, count, games = following, total, games + 1
    return VALID, at, count, games


@compiled
def _find_next_game(data: Bytes) -> int:
    """The first place after four zero bytes that holds a valid start; -1 if there is none."""
    for at in range(MOVE_BYTES, len(data) - START_BYTES + 1):
        if word_at(data, at - MOVE_BYTES) & 0xFFFFFFFF == 0 and _start(data, at)[0] == VALID:
            return at
    return -1


def _window(source: Source) -> Bytes:
    return np.frombuffer(source.peek(WINDOW_BYTES), np.uint8)


def _is_at_a_game(source: Source) -> bool:
    """Or at the end."""
    head = bytes(source.peek(START_BYTES))
    return len(head) < START_BYTES or _find_next_game(np.frombuffer(bytes(MOVE_BYTES) + head, np.uint8)) >= 0


def find_next(source: Source, end: int) -> None:
    """Goes to the first game that begins at least LOOK_BACK bytes on, or at least to `end`."""
    while (start := _find_next_game(data := _window(source))) < 0 and len(data) == WINDOW_BYTES:
        source.skip(WINDOW_BYTES - START_BYTES - MOVE_BYTES)
        if source.offset >= end:
            return
    source.skip(len(data) if start < 0 else start)


def read(source: Source, tally: Tally, end: int = NO_END, buffer: Entries | None = None) -> Iterator[Entries]:
    """The games that begin before `end`."""
    entries = np.empty(WINDOW_BYTES // MOVE_BYTES, ENTRY) if buffer is None else buffer
    while source.offset < end and len(data := _window(source)):
        fault, used, count, games = _decode_games(data, end - source.offset, entries)
        source.skip(used)
        tally.good += games
        yield entries[:count]
        if fault == UNFINISHED and len(data) < WINDOW_BYTES:
            tally.cut(f"in the game at byte {source.offset}")
            return
        if fault != VALID and not (fault == UNFINISHED and used):
            tally.reject(f"byte {source.offset}", f"over {MAX_MOVES} plies" if fault == UNFINISHED else FAULTS[fault])
            find_next(source, end)
        elif source.offset >= end and not _is_at_a_game(source):  # whoever reads on from `end` will not find it
            tally.reject(f"byte {source.offset}", "its start is damaged")
