"""The filters that are settings (docs/data.md). They see a position as its file has it: with its move, and unscaled."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bitboards import is_in_check
from cudatrainer.board.bits import random_bits, uniform
from cudatrainer.board.records import BLACK_WINS, NOT_A_SCORE, UNKNOWN, WHITE_WINS, Records
from cudatrainer.dataset.filter_presets import Filters
from cudatrainer.dataset.importers.entries import NOISY_MOVE, PLACEHOLDER, Entries, Entry, board_of, move_number, wide
from cudatrainer.dataset.importers.normalise import write_record
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline
from kernels.cpu.simd import popcount

# In the order of `_skip_chances`, and then the two that take longer to judge.
FILTER_NAMES = "placeholder score", "ply", "pieces", "score", "capture or promotion", "random", "in check", "result"

# nnue-pytorch's ramp over the opening, and its model of the result: by ply, the score of a likely win and its spread.
KEPT_IN_THE_OPENING = np.interp(np.arange(21), [0, 6, 10, 18, 20], [0.1, 0.15, 0.25, 0.75, 1])
WINNING_SCORES = np.polyval([-3.68389, 30.07066, -60.52879, 149.53379], np.arange(241) / 64)
SPREADS = 1.5 * np.polyval([-2.01819, 15.85685, -29.83452, 47.59079], np.arange(241) / 64)
STOCKFISH_PAWN = 208


@inline
def _ply(entry: Entry) -> int:
    return max(2 * move_number(entry) - 2, 0) + wide(entry.black_to_move)


@inline
def _chance_of_result(entry: Entry, scale: float) -> float:
    if entry.result == UNKNOWN or entry.tablebase != UNKNOWN:
        return 1.0
    ply = min(_ply(entry), len(SPREADS) - 1)
    score = min(max(100 * entry.score * scale / STOCKFISH_PAWN, -2000.0), 2000.0)
    win = 1 / (1 + np.exp((WINNING_SCORES[ply] - score) / SPREADS[ply]))
    loss = 1 / (1 + np.exp((WINNING_SCORES[ply] + score) / SPREADS[ply]))
    return win if entry.result == WHITE_WINS else loss if entry.result == BLACK_WINS else 1 - win - loss


@inline
def _breaches(entry: Entry, filters: Filters) -> tuple[bool, ...]:
    """Of the filters that leave nothing to chance."""
    ply, pieces, size = _ply(entry), popcount(entry.occupied), abs(wide(entry.score))
    return (
        (size >= NOT_A_SCORE) | (entry.drop == PLACEHOLDER),
        (ply < filters.min_ply) | (ply > filters.max_ply),
        (pieces < filters.min_pieces) | (pieces > filters.max_pieces),
        (size < filters.min_score) | (size > filters.max_score),
        filters.skip_captures & (entry.drop == NOISY_MOVE),
    )


@inline
def _too_early(entry: Entry, filters: Filters) -> float:
    return 1 - KEPT_IN_THE_OPENING[min(_ply(entry), len(KEPT_IN_THE_OPENING) - 1)] if filters.thins_openings else 0.0


@inline
def _skip_chances(entry: Entry, filters: Filters) -> tuple[float, ...]:
    placeholder, ply, pieces, score, capture = _breaches(entry, filters)
    early = 1.0 if ply else _too_early(entry, filters)
    return 1.0 * placeholder, early, 1.0 * pieces, 1.0 * score, 1.0 * capture, filters.random_skip


@inline
def _fails_on_check(entry: Entry, filters: Filters) -> bool:
    return filters.skip_in_check and is_in_check(board_of(entry), wide(entry.black_to_move))


@compiled
def select(entries: Entries, filters: Filters, scale: float, key: int) -> Records:
    """The records of the entries that pass, in their order."""
    records, count = np.empty((len(entries), 4), np.int64), 0
    is_random, chosen = (
        filters.thins_openings or filters.wdl_skip or filters.random_skip > 0,
        np.empty(len(entries) + 1, np.uint32),
    )
    for index in range(len(entries)):  # without a branch on the outcome, which cannot be predicted
        entry = entries[index]
        placeholder, ply, pieces, score, capture = _breaches(entry, filters)
        passes = not placeholder | ply | pieces | score | capture
        if is_random:
            chance, keep = (
                uniform(random_bits(key, index)),
                (1 - _too_early(entry, filters)) * (1 - filters.random_skip),
            )
            if filters.wdl_skip and passes & (chance < keep):
                keep *= _chance_of_result(entry, scale if filters.wdl_after_scaling else 1.0)
            passes &= chance < keep
        chosen[np.uint64(count)] = index
        count += passes
    candidates, count = count, 0
    for index in chosen[:candidates]:
        write_record(entries[index], scale, False, records, np.uint64(count))
        count += not _fails_on_check(entries[index], filters)
    return records[:count]


@compiled
def expect(entries: Entries, filters: Filters, scale: float, skipped: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each entry's chance to pass. Adds to `skipped` what each filter would take of what those before it leave."""
    shares = np.ones(len(entries))
    for index in range(len(entries)):
        entry = entries[index]
        of_result = _chance_of_result(entry, scale if filters.wdl_after_scaling else 1.0) if filters.wdl_skip else 1.0
        slower = 1.0 * _fails_on_check(entry, filters), 1 - of_result
        for rule, chance in enumerate(_skip_chances(entry, filters) + slower):
            skipped[rule] += shares[index] * chance
            shares[index] *= 1 - chance
    return shares
