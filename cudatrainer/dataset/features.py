"""From valid records to what the network is given: feature lists, variants and targets."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import lowest_bit, random_bits, uniform
from cudatrainer.board.records import (
    BLACK,
    BLACK_WINS,
    DRAW,
    KING,
    PAWN,
    QUEEN,
    UNKNOWN,
    WHITE_WINS,
    Position,
    Records,
    count_type,
    unpack,
)
from cudatrainer.dataset.variants import FEWER, OWN, VariantDraw, variant_draw
from cudatrainer.nets.architecture import Architecture
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.simd import Vec, inline, load, peek, scratch, store, where
from kernels.spec import BUCKET_ROWS, MAX_PIECES

SIDE_ROWS = BUCKET_ROWS // 2
LANES = np.arange(MAX_PIECES, dtype=np.int16)
FLIP_RANKS, TRANSPOSE = 1, 2  # the bits of a symmetry
OTHER_RANK, OTHER_FILE = 56, 7  # an exclusive or with one of these flips a square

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
    frozen_variants: tuple[int, ...] = ()  # for records that the skip rules have thinned to match


class _Encoding(NamedTuple):
    """What compiled code needs of an architecture. The king's square is as its own side sees the board."""

    file_flips: NDArray[np.int64]  # by the king's square
    first_rows: NDArray[np.int64]  # of the bucket, by the king's square
    padding: int
    expected_by_score: NDArray[np.float32]  # from -32768 on


@functools.lru_cache
def _encoding(architecture: Architecture) -> _Encoding:
    ft, squares = architecture.topology.ft, np.arange(64)
    file_flips = np.where(architecture.pieces.is_mirrored & (squares % 8 >= 4), OTHER_FILE, 0)
    buckets = np.zeros(64, np.int64)
    for bucket, king_squares in enumerate(ft.king_squares):
        buckets[list(king_squares)] = bucket
    expected = 1 / (1 + 10.0 ** (-np.arange(-32768, 32768) / architecture.ten_to_one))
    return _Encoding(file_flips, BUCKET_ROWS * buckets[squares ^ file_flips], ft.padding, expected.astype(np.float32))


@inline
def _turn(square: int, symmetry: int) -> int:
    if symmetry & FLIP_RANKS:
        square ^= OTHER_RANK
    rank, file = square >> 3, square & 7
    return 8 * file + rank if symmetry & TRANSPOSE else square


@inline
def _perspective(rows: Vec, present: Vec, king: int, rank_flip: int, encoding: _Encoding) -> Vec:
    """A row's lowest six bits are its square, so flipping the board is one exclusive or on all the rows."""
    king ^= rank_flip
    flip = rank_flip | peek(encoding.file_flips, king)
    return where(present, (rows ^ flip) + peek(encoding.first_rows, king), encoding.padding)


@inline
def _write_features(
    out: NDArray[np.int16], at: int, position: Position, symmetry: int, lanes: Vec, encoding: _Encoding
) -> None:
    rows, squares = scratch(np.int16, MAX_PIECES), scratch(np.int64, 16)
    store(rows, 0, lanes)
    occupied, codes = position.occupied, position.low_codes
    for k in range(position.piece_count):
        code, square = codes & 15, lowest_bit(occupied)
        if symmetry:
            square = _turn(square, symmetry)
        is_black = code >> 3
        kind = code - 2 * is_black  # Black's codes begin at 8, and its kinds at 6
        rows[k] = 64 * kind + square
        squares[code] = square
        occupied &= occupied - 1
        codes = position.high_codes if k == 15 else codes >> 4
    for_white, present = load(rows, 0, MAX_PIECES), lanes < position.piece_count
    for_black = where(for_white < SIDE_ROWS, for_white + SIDE_ROWS, for_white - SIDE_ROWS)
    white_at = position.black_to_move * MAX_PIECES
    store(out, at + white_at, _perspective(for_white, present, squares[KING], 0, encoding))
    store(
        out, at + MAX_PIECES - white_at, _perspective(for_black, present, squares[BLACK + KING], OTHER_RANK, encoding)
    )


@inline
def _target(position: Position, score_weight: float, encoding: _Encoding) -> float:
    expected, points = peek(encoding.expected_by_score, position.score + 32768), WHITE_POINTS[position.result]
    if position.tablebase != UNKNOWN:
        target = WHITE_POINTS[position.tablebase]
    elif position.result == UNKNOWN:
        target = expected
    else:
        target = points + score_weight * WEIGHT_BY_MOVE[position.fullmove] * (expected - points)
    return 1 - target if position.black_to_move else target


@compiled
def _make_examples(
    records: Records, encoding: _Encoding, draw: VariantDraw, score_weight: float, symmetries: bool, key: int
) -> Examples:
    count = len(records)
    features = np.empty(count * 2 * MAX_PIECES, np.int16)
    variants, targets = np.empty(count, np.uint8), np.empty(count, np.float32)
    lanes = load(LANES, 0, MAX_PIECES)
    for index in range(count):
        position, bits = unpack(records, index), random_bits(key, index)
        # One random number serves three choices, with other bits for each.
        chance, symmetry, leak_direction = uniform(bits), (bits >> 32) & 3, FEWER + ((bits >> 35) & 1)
        may_turn = symmetries & (count_type(position, PAWN) == 0)
        _write_features(features, index * 2 * MAX_PIECES, position, symmetry if may_turn else 0, lanes, encoding)
        pieces, has_queen = position.piece_count, min(count_type(position, QUEEN), 1)
        leaks = chance < draw.leak_chances[pieces, has_queen]
        variants[index] = draw.variants[pieces, has_queen, leak_direction if leaks else OWN]
        targets[index] = _target(position, score_weight, encoding)
    return Examples(features.view(np.uint16).reshape(count, 2, MAX_PIECES), variants, targets)


def make_examples(records: Records, architecture: Architecture, labelling: Labelling = Labelling()) -> Examples:  # noqa: B008
    draw = variant_draw(architecture.variant_table, labelling.bucket_leak, labelling.frozen_variants)
    choices = float(labelling.score_weight), labelling.symmetries, labelling.key
    return _make_examples(records, _encoding(architecture), draw, *choices)
