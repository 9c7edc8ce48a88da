"""Writes viriformat's games, and counts those of a file."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.moves import takes_en_passant
from cudatrainer.board.records import KNIGHT
from cudatrainer.dataset.exporters.games import Marks, trace
from cudatrainer.dataset.exporters.positions import marlin_words
from cudatrainer.dataset.importers.entries import Entries, Entry, move_of, state_of, wide
from cudatrainer.dataset.importers.viriformat import CASTLING, EN_PASSANT, MOVE_BYTES, PROMOTION, START_BYTES
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline

START_WORDS = START_BYTES // MOVE_BYTES


@inline
def _move_word(entry: Entry) -> int:
    move = move_of(entry)
    squares = move.origin | move.target << 6
    if move.promotion:
        return squares | move.promotion - KNIGHT << 12 | PROMOTION << 14
    return squares | (CASTLING if move.castles else EN_PASSANT * takes_en_passant(state_of(entry), move)) << 14


@compiled
def _encode(entries: Entries, begins: Marks) -> NDArray[np.uint32]:
    words, at = np.zeros(len(entries) + (START_WORDS + 1) * begins.sum(), np.uint32), -1
    for index in range(len(entries)):
        entry = entries[index]
        if begins[index]:
            at += 1  # the word of zeros that ends the game before
            for word in marlin_words(entry):
                words[at], words[at + 1], at = word, word >> 32, at + 2
        words[at], at = _move_word(entry) | wide(entry.score) << 16, at + 1
    return words


def encode(entries: Entries) -> tuple[bytes, int]:
    """Whole games, and how many positions they have. One without a legal move is left out."""
    begins, can_move = trace(entries)
    return _encode(entries[can_move], begins[can_move]).tobytes(), int(can_move.sum())


@compiled
def count_games(words: NDArray[np.uint32]) -> tuple[int, int]:
    """The whole games at the start of a file, and their words. A crash may leave zeros after them."""
    games = end = 0
    while end + START_WORDS < len(words) and words[end] | words[end + 1]:
        at = end + START_WORDS
        while at < len(words) and words[at]:
            at += 1
        if at == len(words):
            break
        games, end = games + 1, at + 1
    return games, end
