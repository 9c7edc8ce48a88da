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
def _skip_chances(entry: Entry, filters: Filters) -> tuple[float, ...]:
    ply, pieces, size = _ply(entry), popcount(entry.occupied), abs(wide(entry.score))
    early = 1 - KEPT_IN_THE_OPENING[min(ply, len(KEPT_IN_THE_OPENING) - 1)] if filters.thins_openings else 0.0
    return (
        1.0 * ((size >= NOT_A_SCORE) | (entry.drop == PLACEHOLDER)),
        1.0 if (ply < filters.min_ply) | (ply > filters.max_ply) else early,
        1.0 * ((pieces < filters.min_pieces) | (pieces > filters.max_pieces)),
        1.0 * ((size < filters.min_score) | (size > filters.max_score)),
        1.0 * (filters.skip_captures & (entry.drop == NOISY_MOVE)),
        filters.random_skip,
    )


@inline
def _fails_on_check(entry: Entry, filters: Filters) -> bool:
    return filters.skip_in_check and is_in_check(board_of(entry), wide(entry.black_to_move))


@compiled
def select(entries: Entries, filters: Filters, scale: float, key: int) -> Records:
    """The records of the entries that pass, in their order."""
    records, count = np.empty((len(entries), 4), np.int64), 0
    for index in range(len(entries)):
        entry, chance = entries[index], uniform(random_bits(key, index))
        p = _skip_chances(entry, filters)
        keep = (1 - p[0]) * (1 - p[1]) * (1 - p[2]) * ((1 - p[3]) * (1 - p[4]) * (1 - p[5]))
        if filters.wdl_skip and chance < keep:
            keep *= _chance_of_result(entry, scale if filters.wdl_after_scaling else 1.0)
        if chance < keep and not _fails_on_check(entry, filters):
            write_record(entry, scale, False, records, count)
            count += 1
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
