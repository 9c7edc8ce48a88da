"""Stockfish's 40-byte records, whose position is a Huffman-coded stream that starts at the lowest bit."""

from collections.abc import Iterator

from cudatrainer.board.bitboards import Board, board_fault, with_piece
from cudatrainer.board.moves import Move, State, is_noisy
from cudatrainer.board.records import BAD_KINGS, BAD_PIECE, BAD_RESULT, BLACK, KING, KNIGHT, QUEEN, VALID, Records
from cudatrainer.dataset.importers.entries import (
    BAD_EN_PASSANT,
    BAD_PADDING,
    NOISY_MOVE,
    Bytes,
    Entries,
    Entry,
    is_en_passant_rank,
    move_code,
    result_for_white,
    store,
)
from cudatrainer.dataset.importers.fixed_size import read_records
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline

RECORD_BYTES, STREAM_WORDS = 40, 4
PROMOTION, EN_PASSANT, CASTLING = 1, 2, 3  # kinds of move


@inline
def _bits_from(record: Records, at: int) -> int:
    """The next 64 bits of the stream, which goes on as zeros."""
    word, shift = at >> 6, at & 63
    low = record[word] if word < STREAM_WORDS else 0
    high = record[word + 1] if word + 1 < STREAM_WORDS else 0
    return low >> shift & ~(-2 << 63 - shift) | high << 1 << 63 - shift


@inline
def _decode_record(record: Records, entry: Entry) -> int:
    black, white_king, black_king = record[0] & 1, record[0] >> 1 & 63, record[0] >> 7 & 63
    if white_king == black_king:
        return BAD_KINGS
    board, at = Board(0, 0, 0, 0, 0), 13
    for k in range(64):
        square = k ^ 56
        if square == white_king or square == black_king:  # noqa: SIM109 (a tuple compiles slowly)
            board = with_piece(board, 1 << square, KING + BLACK * (square == black_king))
            continue
        bits = _bits_from(record, at)
        if bits & 1:
            if bits >> 1 & 7 > QUEEN:
                return BAD_PIECE
            board = with_piece(board, 1 << square, bits >> 1 & 15)
        at += 1 + 4 * (bits & 1)
    fault, bits, labels = board_fault(board), _bits_from(record, at), record[4]
    if fault != VALID:
        return fault
    rights, has_target, target, result = bits & 15, bits >> 4 & 1, bits >> 5 & 63, labels << 8 >> 56
    if has_target and not is_en_passant_rank(target, black):
        return BAD_EN_PASSANT
    if abs(result) > 1:
        return BAD_RESULT
    at += 5 + 6 * has_target
    counters = _bits_from(record, at)
    if _bits_from(record, at + 23):
        return BAD_PADDING
    state = State(board, black, 0, has_target << target, counters & 63 | counters >> 16 & 64)
    score, word = (labels << 48 >> 48) * (1 - 2 * black), labels >> 16 & 0xFFFF
    store(entry, state, counters >> 6 & 0xFFFF, score, result_for_white(result, black))
    entry.castling, kind = rights, word >> 14
    move = Move(word >> 6 & 63, word & 63, (KNIGHT + (word >> 12 & 3)) * (kind == PROMOTION), kind == CASTLING)
    entry.move = move_code(move)
    if word and (kind == EN_PASSANT or is_noisy(state, move)):
        entry.drop = NOISY_MOVE
    return VALID


@compiled
def _decode(words: Records, entries: Entries, faults: Bytes) -> None:
    for index in range(len(words)):
        faults[index] = _decode_record(words[index], entries[index])


def read(source: Source, tally: Tally) -> Iterator[Entries]:
    return read_records(source, tally, RECORD_BYTES, _decode)
