"""Stockfish's binpack: chunks of chains, each a whole position and a bit stream of the moves that follow."""

import re
from collections.abc import Iterator

import numpy as np

from cudatrainer.board.bitboards import Board, board_fault, king_square, pawns, side
from cudatrainer.board.bits import highest_bit, swap_bytes
from cudatrainer.board.moves import BACK_RANKS, Move, State, can_reach, destinations, is_noisy, play
from cudatrainer.board.piece_list import from_piece_list, nth_square
from cudatrainer.board.records import BAD_PIECE, BAD_RESULT, KNIGHT, VALID
from cudatrainer.dataset.importers.entries import (
    BAD_CASTLING,
    BAD_EN_PASSANT,
    BAD_PADDING,
    BAD_SCORE,
    ENTRY,
    FAULTS,
    ILLEGAL_MOVE,
    NOISY_MOVE,
    UNFINISHED,
    Bytes,
    Entries,
    is_en_passant_rank,
    move_code,
    result_for_white,
    store,
    wide,
    word_at,
)
from cudatrainer.dataset.importers.source import NO_END, Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import lowest_bit, popcount

MAGIC = b"BINP"
HEADER_BYTES, STEM_BYTES = 8, 34
LOOK_BACK = 1
MAX_CHUNK_BYTES = 100 << 20
LONGEST_CHAIN = SEARCH_BYTES = 1 << 16
BUFFER_ENTRIES = 1 << 20  # holds a usual chunk; a larger one is decoded twice, first only to check it
PROMOTION, CASTLING, EN_PASSANT = 1, 2, 3  # kinds of move
MORE_FOLLOW = 0b10000_10000_10000_10000
WHITE_CORNERS, RANK_FIVE = 0x81, 0xFF << 32


@inline
def _unzigzag(code: int) -> int:
    return (code >> 1) ^ -(code & 1)


@inline
def _decode_stem(data: Bytes, at: int) -> tuple[int, State]:
    coded, is_padded = from_piece_list(swap_bytes(word_at(data, at)), word_at(data, at + 8), word_at(data, at + 16))
    # Codes below 12 are twice the type plus the colour. The last four carry the rest of the state.
    occupied, bit0, bit1, bit2, bit3 = coded
    special = bit2 & bit3
    pushed, rooks, black_king = special & ~(bit0 | bit1), special & (bit0 ^ bit1), special & bit0 & bit1
    blacks = bit0 & ~special | bit1 & special | pushed & RANK_FIVE
    board = Board(occupied, bit1 | rooks, bit2 & ~special | rooks, bit3 & ~special | black_king, blacks)
    black, target = popcount(black_king) & 1, lowest_bit(pushed) & 63 ^ 8
    fault = board_fault(board) if is_padded else BAD_PIECE
    if fault == VALID and pushed and (popcount(pushed) > 1 or not is_en_passant_rank(target, black)):
        fault = BAD_EN_PASSANT
    if fault == VALID and (rooks & ~blacks | swap_bytes(rooks & blacks)) & ~WHITE_CORNERS:
        fault = BAD_CASTLING
    clock = swap_bytes(word_at(data, at + 24)) & 0xFFFF
    return fault, State(board, black, rooks, 1 << target if pushed else 0, clock)


@inline
def _bits_at(data: Bytes, bit: int) -> int:
    """At least 57, from the word's top down. That is more than a move and its score take. The stream ends in zeros."""
    at, word = bit >> 3, 0
    if at + 8 <= len(data):
        word = word_at(data, at)
    else:
        for k in range(len(data) - at):
            word |= wide(data[at + k]) << 8 * k
    return swap_bytes(word) << (bit & 7)


@inline
def _first_bits(word: int, count: int) -> int:
    """Up to 32."""
    return word >> 32 >> 32 - count & (1 << count) - 1


@inline
def _read_choice(word: int, options: int) -> tuple[int, int]:
    """With how many bits it takes."""
    count = highest_bit(max(options, 1) - 1) + 1
    return _first_bits(word, count), count


@inline
def _read_move(word: int, state: State) -> tuple[Move, int]:
    """A choice beyond the options gives a move from a1 to a1."""
    own, no_move = side(state.board, state.black_to_move), Move(0, 0, 0, False)
    index, used = _read_choice(word, popcount(own))
    origin = nth_square(own, index)
    if origin == 64:
        return no_move, used
    reach = destinations(state, origin)
    rooks = (state.castling_rooks & own) * (origin == king_square(state.board, state.black_to_move))
    promotes = pawns(state.board) >> origin & (reach & BACK_RANKS != 0)
    plain = popcount(reach) << 2 * promotes
    index, more = _read_choice(word << used, plain + popcount(rooks))
    castles = index >= plain
    target = nth_square(rooks, index - plain) if castles else nth_square(reach, index >> 2 * promotes)
    return no_move if target == 64 else Move(origin, target, promotes * (KNIGHT + (index & 3)), castles), used + more


@inline
def _read_score_change(word: int) -> tuple[int, bool, int]:
    """With whether it ends within 16 bits. Each group has a bit for "more follow", and then the next lowest four."""
    groups = _first_bits(word, wide(20))
    lasts = ~groups & MORE_FOLLOW
    unused = highest_bit(lasts | 16) - 4
    groups = groups >> unused << unused
    code = groups >> 15 & 15 | groups >> 6 & 0xF0 | groups << 3 & 0xF00 | groups << 12 & 0xF000
    return _unzigzag(code), lasts != 0, 20 - unused


@inline
def _decode_chain(data: Bytes, at: int, entries: Entries, count: int) -> tuple[int, int, int]:
    """The fault, and the new `at` and `count`."""
    if at + STEM_BYTES > len(data):
        return UNFINISHED, at, count
    fault, state = _decode_stem(data, at)
    labels, continuations = swap_bytes(word_at(data, at + 24)), swap_bytes(word_at(data, at + 26)) & 0xFFFF
    if fault != VALID or labels >> 30 & 3 == 3:
        return fault if fault != VALID else BAD_RESULT, at, count
    word, score, ply = labels >> 48 & 0xFFFF, _unzigzag(labels >> 32 & 0xFFFF), labels >> 16 & 0x3FFF
    result, kind = result_for_white(_unzigzag(labels >> 30 & 3), state.black_to_move), word >> 14
    move = Move(word >> 8 & 63, word >> 2 & 63, (KNIGHT + (word & 3)) * (kind == PROMOTION), kind == CASTLING)
    bit, is_in_reach = 8 * (at + STEM_BYTES), can_reach(state, move)
    for k in range(continuations + 1):
        if k:
            word = _bits_at(data, bit)
            move, used = _read_move(word, state)
            change, fits, more = _read_score_change(word << used)
            bit, is_in_reach = bit + used + more, move.origin != move.target
            if bit > 8 * len(data) or not fits:
                return UNFINISHED if bit > 8 * len(data) else BAD_SCORE, at, count
            score = change - score << 48 >> 48
        entry = entries[np.uint64(count + k)]
        store(entry, state, (ply + k >> 1) + 1, score * (1 - 2 * state.black_to_move), result)
        entry.move = move_code(move)
        entry.drop = NOISY_MOVE * (move.origin != move.target and is_noisy(state, move))
        if continuations:  # a lone position need not have a move
            state, is_legal = play(state, move, is_in_reach)
            if not is_legal:
                return ILLEGAL_MOVE, at, count
    padding = _first_bits(_bits_at(data, bit), -bit & 7)
    return BAD_PADDING if padding else VALID, bit + 7 >> 3, count + continuations + 1


@compiled
def _decode_chains(data: Bytes, at: int, entries: Entries) -> tuple[int, int, int]:
    """Goes on while any chain would fit. Gives the fault that stopped it, the new `at` and the number of entries."""
    count = wide(0)
    while at < len(data) and count + LONGEST_CHAIN <= len(entries):
        fault, end, total = _decode_chain(data, at, entries, count)
        if fault != VALID:
            return fault, at, count
        at, count = end, total
    return VALID, at, count


def _decode_chunk(data: Bytes, entries: Entries) -> Iterator[tuple[int, int]]:
    """Fills `entries` as often as it takes, giving the fault and the number of entries each time."""
    fault, at = VALID, 0
    while fault == VALID and at < len(data):
        fault, at, count = _decode_chains(data, at, entries)
        yield fault, count


@compiled
def _has_valid_stem(data: Bytes) -> bool:
    return len(data) < STEM_BYTES or _decode_stem(data, 0)[0] == VALID


def _is_at_a_chunk(source: Source) -> bool:
    """Or at the end. The signature alone also occurs by chance, once in 4 GB."""
    head = source.peek(HEADER_BYTES + STEM_BYTES)
    size = int.from_bytes(head[len(MAGIC) : HEADER_BYTES], "little")
    has_header = MAGIC.startswith(head[: len(MAGIC)]) and size <= MAX_CHUNK_BYTES
    return has_header and (not size or _has_valid_stem(np.frombuffer(head[HEADER_BYTES:], np.uint8)))


def _find_signature(source: Source, end: int) -> None:
    while not (found := re.search(MAGIC, data := source.peek(SEARCH_BYTES))) and len(data) == SEARCH_BYTES:
        source.skip(SEARCH_BYTES - len(MAGIC))
        if source.offset >= end:
            return
    source.skip(found.start() if found else len(data))


def _pass_bad_chunk(source: Source, end: int) -> None:
    """Looks for the next signature, since the chunk's size may be what is wrong."""
    source.take(1)
    _find_signature(source, end)


def find_next(source: Source, end: int) -> None:
    """Goes to the first chunk that begins at least LOOK_BACK bytes on, or at least to `end`."""
    _pass_bad_chunk(source, end)
    while source.offset < end and not _is_at_a_chunk(source):
        _pass_bad_chunk(source, end)


def read(source: Source, tally: Tally, end: int = NO_END, buffer: Entries | None = None) -> Iterator[Entries]:
    """The chunks that begin before `end`. Who reads few at a time should bring a buffer, since new memory is slow."""
    entries = np.empty(BUFFER_ENTRIES, ENTRY) if buffer is None else buffer
    while source.offset < end and (header := bytes(source.peek(HEADER_BYTES))):
        place, size = f"byte {source.offset}", int.from_bytes(header[len(MAGIC) :], "little")
        if not MAGIC.startswith(header[: len(MAGIC)]) or size > MAX_CHUNK_BYTES:
            too_large = f"it is over {MAX_CHUNK_BYTES >> 20} MiB"
            tally.reject(place, too_large if header.startswith(MAGIC) else "it does not start with BINP")
            _pass_bad_chunk(source, end)
            continue
        chunk = source.peek(HEADER_BYTES + size)
        data, is_cut = np.frombuffer(chunk[HEADER_BYTES:], np.uint8), len(chunk) < HEADER_BYTES + size
        # Damage shows only some way after its place, so no part of a bad chunk can be trusted.
        fills = list(_decode_chunk(data, entries))
        fault = fills[-1][0] if fills else VALID
        if fault != VALID and not (is_cut and fault == UNFINISHED):
            tally.reject(place, FAULTS[fault])
            _pass_bad_chunk(source, end)
            continue
        for _, count in fills if len(fills) <= 1 else _decode_chunk(data, entries):
            yield entries[:count]
        tally.good += 1
        if is_cut:
            tally.cut(f"in the chunk at {place}")
        source.skip(len(chunk))
        if source.offset >= end and not _is_at_a_chunk(source):  # whoever reads on from `end` will not find it
            tally.reject(f"byte {source.offset}", "its start is damaged")
