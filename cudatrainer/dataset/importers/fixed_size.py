"""The formats that are arrays of 32-byte positions: Caissa's records, bulletformat and marlinformat."""

from collections.abc import Callable, Iterator

import numpy as np

from cudatrainer.board.bitboards import Board, board_fault, king_square
from cudatrainer.board.moves import State
from cudatrainer.board.piece_list import from_piece_list
from cudatrainer.board.records import BAD_PIECE, BAD_RESULT, VALID, Records, find_fault, unpack
from cudatrainer.dataset.importers.entries import (
    BAD_EN_PASSANT,
    ENTRY,
    NO_MOVE_NUMBER,
    RESULT_BY_HALF_POINTS,
    WRONG_KING_SQUARES,
    Bytes,
    Entries,
    is_en_passant_rank,
    store,
    wide,
)
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline

BLOCK_RECORDS = 8192  # the entries of a block stay in the cache
MARLIN_NO_EN_PASSANT = 64


def read_records(source: Source, tally: Tally, size: int, decode: Callable[..., None]) -> Iterator[Entries]:
    """`decode(words, entries, faults)` gives each record of `size` bytes a fault, or else an entry."""
    entries, faults = np.empty(BLOCK_RECORDS, ENTRY), np.empty(BLOCK_RECORDS, np.uint8)
    while content := source.take(BLOCK_RECORDS * size):
        count, first = len(content) // size, (source.offset - len(content)) // size
        decode(np.frombuffer(content, np.int64, count * size // 8).reshape(count, size // 8), entries, faults)
        tally.count(faults[:count], lambda index: f"record {first + index}")  # noqa: B023 (called at once)
        if len(content) % size:
            tally.cut(f"in record {first + count}")
        yield entries[:count][faults[:count] == VALID] if faults[:count].any() else entries[:count]


@compiled
def _decode_caissa(words: Records, entries: Entries, faults: Bytes) -> None:
    for index in range(len(words)):
        position, entry = unpack(words, index), entries[index]
        faults[index] = find_fault(position)
        if faults[index] == VALID:
            board, _ = from_piece_list(position.occupied, position.low_codes, position.high_codes)
            state = State(board, position.black_to_move, 0, 0, position.clock)
            store(entry, state, position.fullmove, position.score, position.result)
            entry.castling, entry.en_passant = words[index, 1] >> 24 & 15, words[index, 1] >> 28 & 15
            entry.tablebase = position.tablebase


@compiled
def _decode_bullet(words: Records, entries: Entries, faults: Bytes) -> None:
    for index in range(len(words)):
        board, is_padded = from_piece_list(words[index, 0], words[index, 1], words[index, 2])
        labels = words[index, 3]
        fault, half_points = board_fault(board) if is_padded else BAD_PIECE, labels >> 16 & 255
        if fault == VALID and half_points > 2:
            fault = BAD_RESULT
        if fault == VALID and labels >> 24 & 0xFFFF != king_square(board, 0) | (king_square(board, 1) ^ 56) << 8:
            fault = WRONG_KING_SQUARES
        faults[index] = fault
        if fault == VALID:
            state, fullmove = State(board, 0, 0, 0, 0), wide(NO_MOVE_NUMBER)
            store(entries[index], state, fullmove, labels << 48 >> 48, RESULT_BY_HALF_POINTS[half_points])


@inline
def unpack_marlin(occupied: int, low_codes: int, high_codes: int, labels: int) -> tuple[int, State, int, int]:
    """The fault, the state, the move number (0 if the writer kept none) and the result."""
    coded, is_padded = from_piece_list(occupied, low_codes, high_codes)
    rooks = coded.fours & coded.twos & ~coded.ones
    board = Board(occupied, coded.ones | rooks, coded.twos, coded.fours ^ rooks, coded.black)
    black, target, half_points = labels >> 7 & 1, labels & 127, labels >> 48 & 255
    fault = board_fault(board) if is_padded else BAD_PIECE
    if fault == VALID and half_points > 2:
        fault = BAD_RESULT
    if fault == VALID and target != MARLIN_NO_EN_PASSANT and not is_en_passant_rank(target, black):
        fault = BAD_EN_PASSANT
    state = State(board, black, rooks, 1 << target if target < 64 else 0, labels >> 8 & 255)
    return fault, state, labels >> 16 & 0xFFFF, RESULT_BY_HALF_POINTS[min(half_points, 2)]


@compiled
def _decode_marlin(words: Records, entries: Entries, faults: Bytes) -> None:
    for index in range(len(words)):
        labels = words[index, 3]
        fault, state, fullmove, result = unpack_marlin(words[index, 0], words[index, 1], words[index, 2], labels)
        faults[index] = fault
        if fault == VALID:
            store(entries[index], state, fullmove if fullmove else NO_MOVE_NUMBER, labels << 16 >> 48, result)


def read_caissa(source: Source, tally: Tally) -> Iterator[Entries]:
    return read_records(source, tally, 32, _decode_caissa)


def read_bullet(source: Source, tally: Tally) -> Iterator[Entries]:
    return read_records(source, tally, 32, _decode_bullet)


def read_marlin(source: Source, tally: Tally) -> Iterator[Entries]:
    return read_records(source, tally, 32, _decode_marlin)
