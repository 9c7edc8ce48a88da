"""From valid records to what the network is given: feature lists, variants and targets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.compile_cache import compiled
from cudatrainer.dataset.bits import lowest_bit, random_bits, uniform
from cudatrainer.dataset.records import (
    BLACK,
    BLACK_WINS,
    DRAW,
    KING,
    PAWN,
    UNKNOWN,
    WHITE_WINS,
    Position,
    Records,
    count_pieces,
    unpack,
)
from kernels.common import BUCKET_ROWS, MAX_PIECES, Shape
from kernels.cpu.simd import Vec, inline, load, scratch, store, where

PADDING, LAST_VARIANT = Shape().padding, Shape().variants - 1
SIDE_ROWS = BUCKET_ROWS // 2
LANES = np.arange(MAX_PIECES, dtype=np.int16)
FLIP_RANKS, MIRROR_DIAGONAL = 1, 2

EXPECTED_BY_SCORE = (1 / (1 + 10.0 ** (-np.arange(-32768, 32768) / 400))).astype(np.float32)
WEIGHT_BY_MOVE = np.exp(-np.arange(65536) / 120).round(30).astype(np.float32)
WHITE_POINTS = np.zeros(256)
WHITE_POINTS[[WHITE_WINS, DRAW, BLACK_WINS]] = 1, 0.5, 0


class Examples(NamedTuple):
    features: NDArray[np.uint16]  # [position][side][MAX_PIECES], the side to move first
    variants: NDArray[np.uint8]
    targets: NDArray[np.float32]  # for the side to move

    def part(self, span: slice | NDArray[np.intp]) -> "Examples":
        return Examples(self.features[span], self.variants[span], self.targets[span])


class Labelling(NamedTuple):
    """How records become examples. The default takes each position as it is."""

    score_weight: float = 1.0  # lambda
    bucket_leak: float = 0.0
    symmetries: bool = False  # turn positions without pawns at random
    key: int = 0


@inline
def _variant(pieces: int) -> int:
    return min(max(pieces - 2, 0) // 4, LAST_VARIANT)


@inline
def _turn(square: int, symmetry: int) -> int:
    square ^= 56 * (symmetry & FLIP_RANKS)
    return square >> 3 | (square & 7) << 3 if symmetry & MIRROR_DIAGONAL else square


@inline
def _perspective(rows: Vec, present: Vec, king: int, flip: int) -> Vec:
    flip |= 7 * (king >> 2 & 1)
    king ^= flip
    return where(present, (rows ^ flip) + BUCKET_ROWS * (king >> 3 << 2 | king & 3), PADDING)


@inline
def _write_features(out: NDArray[np.int16], at: int, position: Position, symmetry: int, lanes: Vec) -> None:
    rows, squares = scratch(np.int16, MAX_PIECES), scratch(np.int64, 16)
    store(rows, 0, lanes)
    occupied, codes = position.occupied, position.low_codes
    for k in range(position.piece_count):
        code, square = codes & 15, lowest_bit(occupied)
        if symmetry:
            square = _turn(square, symmetry)
        rows[k] = 64 * (code - (code >> 3 << 1)) + square
        squares[code] = square
        occupied &= occupied - 1
        codes = position.high_codes if k == 15 else codes >> 4
    for_white, present = load(rows, 0, MAX_PIECES), lanes < position.piece_count
    for_black = where(for_white < SIDE_ROWS, for_white + SIDE_ROWS, for_white - SIDE_ROWS)
    white_at = position.black_to_move * MAX_PIECES
    store(out, at + white_at, _perspective(for_white, present, squares[KING], 0))
    store(out, at + MAX_PIECES - white_at, _perspective(for_black, present, squares[BLACK + KING], 56))


@inline
def _target(position: Position, score_weight: float) -> float:
    expected, points = EXPECTED_BY_SCORE[position.score + 32768], WHITE_POINTS[position.result]
    if position.tablebase != UNKNOWN:
        target = WHITE_POINTS[position.tablebase]
    elif position.result == UNKNOWN:
        target = expected
    else:
        target = points + score_weight * WEIGHT_BY_MOVE[position.fullmove] * (expected - points)
    return 1 - target if position.black_to_move else target


@compiled
def make_examples(records: Records, labelling: Labelling) -> Examples:
    count = len(records)
    features = np.empty(count * 2 * MAX_PIECES, np.int16)
    variants, targets = np.empty(count, np.uint8), np.empty(count, np.float32)
    lanes = load(LANES, 0, MAX_PIECES)
    for index in range(count):
        position, bits = unpack(records, index), random_bits(labelling.key, index)
        may_turn = labelling.symmetries & (count_pieces(position, PAWN, 7) == 0)
        _write_features(features, index * 2 * MAX_PIECES, position, (bits >> 32 & 3) * may_turn, lanes)
        leak = (uniform(bits) < labelling.bucket_leak) * ((bits >> 34 & 2) - 1)
        variants[index] = _variant(position.piece_count + leak)
        targets[index] = _target(position, labelling.score_weight)
    return Examples(features.view(np.uint16).reshape(count, 2, MAX_PIECES), variants, targets)
