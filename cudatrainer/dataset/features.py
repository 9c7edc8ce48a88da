"""From valid records to what the network is given: feature lists, output buckets and targets."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import random_bits, uniform
from cudatrainer.board.records import (
    DRAW,
    PAWN,
    QUEEN,
    STRETCH,
    UNKNOWN,
    WHITE_WINS,
    Position,
    Records,
    count_type,
    position_at,
)
from cudatrainer.dataset.output_buckets import FEWER, OWN, OutputBucketDraw, output_bucket_draw
from cudatrainer.nets.architecture import Architecture
from cudatrainer.settings import Settings, WinCurve
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.boards import KingPlaces, board_at, king_places, write_features
from kernels.cpu.inlining import inline
from kernels.cpu.simd import load, peek, scratch, store
from kernels.spec import MAX_PIECES

STRETCH_WORDS = 4 * STRETCH


class Boards(NamedTuple):
    """Labelled positions, from which the host makes the features; or for a flat net, the device."""

    words: NDArray[np.int64]  # [position][4], as `kernels.bursts` describes them but without the target
    output_buckets: NDArray[np.uint8]
    targets: NDArray[np.float32]


class Examples(NamedTuple):
    features: NDArray[np.uint16]  # [position][side][MAX_PIECES], the side to move first
    output_buckets: NDArray[np.uint8]
    targets: NDArray[np.float32]  # for the side to move
    board_words: NDArray[np.int64] | None = None  # if the net is flat

    def part(self, span: slice | NDArray[np.intp]) -> "Examples":
        words = None if self.board_words is None else self.board_words[span]
        return Examples(self.features[span], self.output_buckets[span], self.targets[span], words)

    @property
    def boards(self) -> Boards:
        assert self.board_words is not None
        return Boards(self.board_words, self.output_buckets, self.targets)


class Labelling(NamedTuple):
    """How records become examples. The default takes each position as it is."""

    score_weight: float = 1.0  # lambda
    bucket_leak: float = 0.0
    symmetries: bool = False  # turn positions without pawns at random
    key: int = 0
    frozen_variants: tuple[int, ...] = ()  # for records that the skip rules have thinned to match
    lambda_fade: float = Settings.lambda_fade
    win_curve: WinCurve | None = None  # else a score's target is its sigmoid at the architecture's scale


class _Choices(NamedTuple):
    """What compiled code needs of a labelling and an architecture."""

    draw: OutputBucketDraw
    expected_by_score: NDArray[np.float32]  # from -32768 on
    fade_by_move: NDArray[np.float32]
    score_weight: float
    symmetries: bool
    key: int


@functools.lru_cache
def _expected_by_score(ten_to_one: float) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return (1 / (1 + 10.0 ** (-np.arange(-32768, 32768) / ten_to_one))).astype(np.float32)


@functools.lru_cache
def _won_by_score(curve: WinCurve) -> NDArray[np.float32]:
    scores = np.arange(-32768, 32768)
    win, win_or_draw = (np.tanh((scores + shift) / (2 * curve.score_spread)) for shift in (-curve.offset, curve.offset))
    return (0.5 + (win + win_or_draw) / 4).astype(np.float32)


@functools.lru_cache
def _fade_by_move(moves: float) -> NDArray[np.float32]:
    return np.exp(-np.arange(65536) / (moves or np.inf)).round(30).astype(np.float32)


def _choices(architecture: Architecture, labelling: Labelling) -> _Choices:
    draw = output_bucket_draw(architecture.output_bucket_table, labelling.bucket_leak, labelling.frozen_variants)
    curve, fade = labelling.win_curve, _fade_by_move(labelling.lambda_fade)
    expected = _won_by_score(curve) if curve else _expected_by_score(architecture.ten_to_one)
    return _Choices(draw, expected, fade, float(labelling.score_weight), labelling.symmetries, labelling.key)


@inline
def _white_points(result: int) -> float:
    return 1.0 if result == WHITE_WINS else 0.5 if result == DRAW else 0.0


@inline
def _target(position: Position, choices: _Choices) -> float:
    expected, points = peek(choices.expected_by_score, position.score + 32768), _white_points(position.result)
    target = points + choices.score_weight * peek(choices.fade_by_move, position.fullmove) * (expected - points)
    if position.tablebase != UNKNOWN:
        target = _white_points(position.tablebase)
    elif position.result == UNKNOWN:
        target = expected
    return 1 - target if position.black_to_move else target


@inline
def _label(position: Position, bits: int, choices: _Choices) -> tuple[int, int, float]:
    """A position's symmetry, output bucket and target. Other bits of one random number serve each of three choices."""
    chance, symmetry, leak_direction = uniform(bits), (bits >> 32) & 3, FEWER + ((bits >> 35) & 1)
    may_turn = choices.symmetries & (count_type(position, PAWN) == 0)
    material = 2 * position.piece_count + min(count_type(position, QUEEN), 1)
    leaks = chance < peek(choices.draw.leak_chances, material)
    output_bucket = peek(choices.draw.output_buckets, 3 * material + (leak_direction if leaks else OWN))
    return symmetry if may_turn else 0, output_bucket, _target(position, choices)


@compiled
def _make_boards(records: Records, choices: _Choices) -> Boards:
    """LLVM vectorizes the first inner loop, since what it writes can overlap nothing."""
    count, given = len(records), records.reshape(-1)
    words, output_buckets = np.empty((count, 4), np.int64), np.empty(count, np.uint8)
    targets = np.empty(count, np.float32)
    some_words, some_output_buckets = scratch(np.int64, STRETCH_WORDS), scratch(np.uint8, STRETCH)
    some_targets = scratch(np.float32, STRETCH)
    for first in range(0, count, STRETCH):
        length = min(STRETCH, count - first)
        for k in range(length):
            position, bits = position_at(given, first + k), random_bits(choices.key, first + k)
            symmetry, some_output_buckets[k], some_targets[k] = _label(position, bits, choices)
            some_words[4 * k], some_words[4 * k + 1] = position.occupied, position.low_codes
            some_words[4 * k + 2] = position.high_codes
            some_words[4 * k + 3] = (position.black_to_move | symmetry << 1) << 32
        for k in range(length):
            store(words, 4 * (first + k), load(some_words, 4 * k, 4))
            store(output_buckets, first + k, load(some_output_buckets, k, 1))
            store(targets, first + k, load(some_targets, k, 1))
    return Boards(words, output_buckets, targets)


@compiled
def _make_lists(words: NDArray[np.int64], places: KingPlaces) -> NDArray[np.uint16]:
    features = np.empty((len(words), 2, MAX_PIECES), np.int16)
    for index in range(len(words)):
        write_features(features, 2 * index * MAX_PIECES, (2 * index + 1) * MAX_PIECES, board_at(words, index), places)
    return features.view(np.uint16)


def make_boards(records: Records, architecture: Architecture, labelling: Labelling) -> Boards:
    return _make_boards(np.ascontiguousarray(records), _choices(architecture, labelling))


def make_examples(records: Records, architecture: Architecture, labelling: Labelling = Labelling()) -> Examples:  # noqa: B008
    (words, output_buckets, targets), topology = make_boards(records, architecture, labelling), architecture.topology
    return Examples(
        _make_lists(words, king_places(topology.ft)), output_buckets, targets, words if topology.is_flat else None
    )
