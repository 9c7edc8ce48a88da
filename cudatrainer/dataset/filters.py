"""The skip rules (docs/data.md)."""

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
from kernels.cpu.inlining import inline
from kernels.cpu.simd import load, peek, popcount, scratch, store
from kernels.spec import MAX_PIECES

# The share of positions that --pieceCountTarget aims at, by pieces // 2.
TARGET_SHARES = np.array([0, 0, 1.6, 5.6, 7.6, 9.3, 9.9, 9.9, 9.6, 9.1, 8.6, 8.3, 7.4, 6.3, 4.3, 2.1, 0.5])
LEAST_KEPT = 0.05  # of the records that the other rules leave
KEPT_OF_THE_COMMONEST = 0.025  # by nnue-pytorch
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
    are_on: bool  # those that no option of their own turns on
    decisive: bool
    by_clock: NDArray[np.float64]  # skip probabilities
    by_piece_count: NDArray[np.float64]
    # A `OutputBucketDraw`'s keep chances. They apply last, to what the rules have left.
    keep_by_material: NDArray[np.float64] = np.ones((MAX_PIECES + 1, 2))

    @classmethod
    def of(cls, decisive_skip: bool = False, hmc_skip_from_20: bool = False, are_on: bool = True) -> Self:
        clock = np.arange(128)
        by_clock = (clock - 20) / 80 if hmc_skip_from_20 else np.sqrt(clock / 100) * are_on
        return cls(are_on, decisive_skip, by_clock.clip(0, 1), ((np.arange(MAX_PIECES + 1) - 22) / 30) ** 2 * are_on)

    def keeping(self, keep: NDArray[np.float64]) -> Self:
        """These rules, with the piece count rule replaced by keep probabilities for classes of piece counts."""
        return self._replace(by_piece_count=1 - keep[_classes(keep)])


def _classes(by_class: NDArray[np.float64]) -> NDArray[np.int64]:
    """The class of each piece count. A table has a value for every count, or for every two."""
    return np.arange(MAX_PIECES + 1) * (len(by_class) - 1) // MAX_PIECES


def count_by_pieces(records: Records) -> NDArray[np.int64]:
    return np.bincount(np.bitwise_count(records[:, 0].view(np.uint64)), minlength=MAX_PIECES + 1)


def keep_for_target(by_pieces: NDArray[np.number], shares: NDArray[np.float64] = TARGET_SHARES) -> NDArray[np.float64]:
    """The keep probabilities that turn so many records of each piece count into these shares.

    The scarcest class is kept whole and sets the pace of the others. If that would keep too few records, it falls
    short of its share, and the next scarcest sets the pace.
    """
    classes = _classes(shares)
    counts = np.bincount(classes, by_pieces)
    ratios, keep, rare = shares / np.maximum(counts, 1), np.ones(len(counts)), []
    for scarcest in sorted(np.flatnonzero(counts * shares), key=lambda each: -ratios[each]):
        keep = np.where(counts > 0, np.minimum(ratios / ratios[scarcest], 1), 1.0)
        if keep @ counts >= LEAST_KEPT * counts.sum():
            break
        pieces = " or ".join(map(str, np.flatnonzero(classes == scarcest)))
        rare.append(f"{pieces} pieces ({counts[scarcest] / counts.sum():.3%})")
    if rare:
        option = "--pieceCountTarget" if shares is TARGET_SHARES else "--filters"
        log.warning(f"{option}: too few positions have {', '.join(rare)}, so those fall short of their share")
    return keep


def keep_as_nnue_pytorch(by_pieces: NDArray[np.number], shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """The piece count that most exceeds its share sets the pace. Any that is too scarce for that is kept whole."""
    ratios = shares / np.where(by_pieces > 0, by_pieces, 1)
    pace = ratios[(by_pieces > 0) & (shares > 0)].min(initial=np.inf)
    return np.where(by_pieces > 0, np.minimum(KEPT_OF_THE_COMMONEST * ratios / pace, 1), 1.0)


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
        1.0 * ((size > 2000) & agrees & rules.are_on),
        min(max((size - 400) / 800, 0.0), 0.75) * (rules.decisive & agrees),
        peek(rules.by_clock, position.clock),
        1.0 * ((position.fullmove <= 12) & (pieces > 24) & rules.are_on),
        1.0 * ((pieces <= 3 or (pieces == 4 and _has_bishops_of_one_colour(position))) & rules.are_on),
        1.0 * (_is_bare_king_against_a_major(position) & rules.are_on),
        peek(rules.by_piece_count, pieces),
    )


SKIPPED, KEPT, INVALID = range(3)


@inline
def _verdict(position: Position, rules: SkipRules, chance: float, is_from_a_file: bool) -> int:
    if is_from_a_file and find_fault(position):
        return INVALID
    p = skip_probabilities(position, rules)
    keep = (1 - p[0]) * (1 - p[1]) * (1 - p[2]) * (1 - p[3]) * ((1 - p[4]) * (1 - p[5]) * (1 - p[6]) * (1 - p[7]))
    keep *= peek(rules.keep_by_material, 2 * position.piece_count + min(count_type(position, QUEEN), 1))
    return KEPT if chance < keep else SKIPPED


@compiled
def _filter(records: Records, rules: SkipRules, key: int, are_from_a_file: bool) -> tuple[Records, NDArray[np.int64]]:
    words, verdicts = records.reshape(-1), scratch(np.int64, STRETCH)
    chosen, invalid = np.empty(len(records) + 1, np.uint32), np.empty(len(records), np.int32)
    passed = faults = 0
    for first in range(0, len(records), STRETCH):
        count = min(STRETCH, len(records) - first)
        for k in range(count):  # LLVM vectorizes this, since `verdicts` can overlap nothing
            verdicts[k] = _verdict(
                position_at(words, first + k), rules, uniform(random_bits(key, first + k)), are_from_a_file
            )
        for k in range(count):
            chosen[np.uint64(passed)] = first + k
            passed += verdicts[k] == KEPT
            if verdicts[k] == INVALID:
                invalid[faults] = first + k
                faults += 1
    for k in range(passed if are_from_a_file else 0):
        other = np.uint32((random_bits(key, -1 - k) & 0xFFFFFFFF) * (k + 1) >> 32)
        chosen[k], chosen[other] = chosen[other], chosen[k]
    accepted = np.empty((passed, 4), np.int64)
    for k in range(passed):
        store(accepted, 4 * k, load(words, 4 * peek(chosen, k), 4))
    return accepted, invalid[:faults].astype(np.int64)


def filter_and_shuffle(records: Records, rules: SkipRules, key: int) -> tuple[Records, NDArray[np.int64]]:
    """The records that pass, in random order, and the indices of the invalid ones."""
    return _filter(records, rules, key, True)


def filter_in_order(records: Records, rules: SkipRules, key: int) -> Records:
    """Of records that a reader has made, which are all valid."""
    return _filter(records, rules, key, False)[0]
