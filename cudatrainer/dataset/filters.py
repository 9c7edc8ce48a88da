"""The skip rules (docs/training.md)."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import random_bits, uniform
from cudatrainer.board.records import (
    BISHOP,
    BLACK,
    BLACK_WINS,
    NOT_A_SCORE,
    QUEEN,
    ROOK,
    STRETCH,
    WHITE_WINS,
    Position,
    Records,
    count_pieces,
    count_type,
    find_fault,
    position_at,
)
from cudatrainer.support.compile_cache import compiled
from cudatrainer.support.log import log
from kernels.cpu.simd import inline, load, peek, popcount, scratch, store
from kernels.spec import MAX_PIECES

# The share of positions that --pieceCountTarget aims at, by pieces // 2.
TARGET_SHARES = np.array([0, 0, 1.6, 5.6, 7.6, 9.3, 9.9, 9.9, 9.6, 9.1, 8.6, 8.3, 7.4, 6.3, 4.3, 2.1, 0.5])
LEAST_KEPT = 0.05  # of the records that the other rules leave
LIGHT_SQUARES = 0x55AA55AA55AA55AA
# In the order of `skip_probabilities`.
RULE_NAMES = (
    "not a score",
    "above 2000 and agrees",
    "decisive",
    "halfmove clock",
    "opening",
    "dead draw",
    "bare king",
    "piece count",
)


class SkipRules(NamedTuple):
    decisive: bool
    by_clock: NDArray[np.float64]  # skip probabilities
    by_piece_count: NDArray[np.float64]
    # A `VariantDraw`'s keep chances. They apply last, to what the rules have left.
    keep_by_material: NDArray[np.float64] = np.ones((MAX_PIECES + 1, 2))

    @classmethod
    def of(cls, decisive_skip: bool = False, hmc_skip_from_20: bool = False) -> Self:
        clock = np.arange(128)
        by_clock = (clock - 20) / 80 if hmc_skip_from_20 else np.sqrt(clock / 100)
        return cls(decisive_skip, by_clock.clip(0, 1), ((np.arange(MAX_PIECES + 1) - 22) / 30) ** 2)

    def keeping(self, keep: NDArray[np.float64]) -> Self:
        """These rules, with the piece count rule replaced by keep probabilities for pieces // 2."""
        return self._replace(by_piece_count=1 - keep[np.arange(MAX_PIECES + 1) // 2])


def keep_for_target(records: Records) -> NDArray[np.float64]:
    """The keep probabilities that turn these records' piece counts into TARGET_SHARES."""
    counts = np.bincount(np.bitwise_count(records[:, 0].view(np.uint64)) // 2, minlength=len(TARGET_SHARES))
    return keep_for_counts(counts)


def keep_for_counts(counts: NDArray[np.number]) -> NDArray[np.float64]:
    """The same, from how many records there are by pieces // 2.

    The scarcest class is kept whole and sets the pace of the others. If that would keep too few records, it falls
    short of its share, and the next scarcest sets the pace.
    """
    ratios, keep, rare = TARGET_SHARES / np.maximum(counts, 1), np.ones(len(counts)), []
    for scarcest in sorted(np.flatnonzero(counts * TARGET_SHARES), key=lambda each: -ratios[each]):
        keep = np.where(counts > 0, np.minimum(ratios / ratios[scarcest], 1), 1.0)
        if keep @ counts >= LEAST_KEPT * counts.sum():
            break
        rare.append(f"{2 * scarcest} or {2 * scarcest + 1} pieces ({counts[scarcest] / counts.sum():.3%})")
    if rare:
        log.warning(f"--pieceCountTarget: too few positions have {', '.join(rare)}, so those fall short of their share")
    return keep


@inline
def _has_bishops_of_one_colour(position: Position) -> bool:
    if count_pieces(position, BISHOP, 15) != 1 or count_pieces(position, BLACK + BISHOP, 15) != 1:
        return False
    squares, bishops = position.occupied, 0
    for k in range(4):
        bishops |= squares & -squares if (position.low_codes >> 4 * k) & 7 == BISHOP else 0
        squares &= squares - 1
    return popcount(bishops & LIGHT_SQUARES) != 1


@inline
def _is_bare_king_against_a_major(position: Position) -> bool:
    black = count_pieces(position, BLACK, BLACK)
    if black != 1 and position.piece_count - black != 1:
        return False
    return count_type(position, ROOK) + count_type(position, QUEEN) > 0


@inline
def skip_probabilities(position: Position, rules: SkipRules) -> tuple[float, ...]:
    """Each rule's chance to skip a valid record, in the order in which they apply."""
    score, pieces, size = position.score, position.piece_count, abs(position.score)
    agrees = (score > 0) & (position.result == WHITE_WINS) | (score < 0) & (position.result == BLACK_WINS)
    return (
        1.0 * (size >= NOT_A_SCORE),
        1.0 * ((size > 2000) & agrees),
        min(max((size - 400) / 800, 0.0), 0.75) * (rules.decisive & agrees),
        peek(rules.by_clock, position.clock),
        1.0 * ((position.fullmove <= 12) & (pieces > 24)),
        1.0 * (pieces <= 3 or (pieces == 4 and _has_bishops_of_one_colour(position))),
        1.0 * _is_bare_king_against_a_major(position),
        peek(rules.by_piece_count, pieces),
    )


SKIPPED, KEPT, INVALID = range(3)


@inline
def _verdict(position: Position, rules: SkipRules, chance: float) -> int:
    if find_fault(position):
        return INVALID
    p = skip_probabilities(position, rules)
    keep = (1 - p[0]) * (1 - p[1]) * (1 - p[2]) * (1 - p[3]) * ((1 - p[4]) * (1 - p[5]) * (1 - p[6]) * (1 - p[7]))
    keep *= peek(rules.keep_by_material, 2 * position.piece_count + min(count_type(position, QUEEN), 1))
    return KEPT if chance < keep else SKIPPED


@compiled
def filter_and_shuffle(records: Records, rules: SkipRules, key: int) -> tuple[Records, NDArray[np.int64]]:
    """The records that pass, in random order, and the indices of the invalid ones."""
    words, verdicts = records.reshape(-1), scratch(np.int64, STRETCH)
    chosen, invalid = np.empty(len(records) + 1, np.uint32), np.empty(len(records), np.int32)
    passed = faults = 0
    for first in range(0, len(records), STRETCH):
        count = min(STRETCH, len(records) - first)
        for k in range(count):  # LLVM vectorizes this, since `verdicts` can overlap nothing
            verdicts[k] = _verdict(position_at(words, first + k), rules, uniform(random_bits(key, first + k)))
        for k in range(count):
            chosen[np.uint64(passed)] = first + k
            passed += verdicts[k] == KEPT
            if verdicts[k] == INVALID:
                invalid[faults] = first + k
                faults += 1
    for k in range(passed):
        other = np.uint32((random_bits(key, -1 - k) & 0xFFFFFFFF) * (k + 1) >> 32)
        chosen[k], chosen[other] = chosen[other], chosen[k]
    shuffled = np.empty((passed, 4), np.int64)
    for k in range(passed):
        store(shuffled, 4 * k, load(words, 4 * peek(chosen, k), 4))
    return shuffled, invalid[:faults].astype(np.int64)
