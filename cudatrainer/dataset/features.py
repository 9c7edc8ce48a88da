"""From valid records to what the network is given: feature lists, variants and targets."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import random_bits, uniform
from cudatrainer.board.records import (
    BLACK_WINS,
    DRAW,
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
from kernels.cpu.boards import Board, KingPlaces, king_places, write_features
from kernels.cpu.simd import inline, peek
from kernels.spec import MAX_PIECES

WEIGHT_BY_MOVE = np.exp(-np.arange(65536) / 120).round(30).astype(np.float32)
WHITE_POINTS = np.zeros(256)
WHITE_POINTS[[WHITE_WINS, DRAW, BLACK_WINS]] = 1, 0.5, 0


class Boards(NamedTuple):
    """Positions for a flat net, whose features the device makes."""

    words: NDArray[np.int64]  # [position][4], as `kernels.bursts` describes them but without the target
    variants: NDArray[np.uint8]
    targets: NDArray[np.float32]


class Examples(NamedTuple):
    features: NDArray[np.uint16]  # [position][side][MAX_PIECES], the side to move first
    variants: NDArray[np.uint8]
    targets: NDArray[np.float32]  # for the side to move
    board_words: NDArray[np.int64] | None = None  # if the net is flat

    def part(self, span: slice | NDArray[np.intp]) -> "Examples":
        words = None if self.board_words is None else self.board_words[span]
        return Examples(self.features[span], self.variants[span], self.targets[span], words)

    @property
    def boards(self) -> Boards:
        assert self.board_words is not None
        return Boards(self.board_words, self.variants, self.targets)


class Labelling(NamedTuple):
    """How records become examples. The default takes each position as it is."""

    score_weight: float = 1.0  # lambda
    bucket_leak: float = 0.0
    symmetries: bool = False  # turn positions without pawns at random
    key: int = 0
    frozen_variants: tuple[int, ...] = ()  # for records that the skip rules have thinned to match


class _Choices(NamedTuple):
    """What compiled code needs of a labelling and an architecture."""

    draw: VariantDraw
    expected_by_score: NDArray[np.float32]  # from -32768 on
    score_weight: float
    symmetries: bool
    key: int


@functools.lru_cache
def _expected_by_score(ten_to_one: float) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return (1 / (1 + 10.0 ** (-np.arange(-32768, 32768) / ten_to_one))).astype(np.float32)


def _choices(architecture: Architecture, labelling: Labelling) -> _Choices:
    draw = variant_draw(architecture.variant_table, labelling.bucket_leak, labelling.frozen_variants)
    expected = _expected_by_score(architecture.ten_to_one)
    return _Choices(draw, expected, float(labelling.score_weight), labelling.symmetries, labelling.key)


@inline
def _target(position: Position, choices: _Choices) -> float:
    expected, points = peek(choices.expected_by_score, position.score + 32768), WHITE_POINTS[position.result]
    if position.tablebase != UNKNOWN:
        target = WHITE_POINTS[position.tablebase]
    elif position.result == UNKNOWN:
        target = expected
    else:
        target = points + choices.score_weight * WEIGHT_BY_MOVE[position.fullmove] * (expected - points)
    return 1 - target if position.black_to_move else target


@inline
def _labelled(records: Records, index: int, choices: _Choices) -> tuple[Board, int, float]:
    """A record's board, its variant and its target."""
    position, bits = unpack(records, index), random_bits(choices.key, index)
    # One random number serves three choices, with other bits for each.
    chance, symmetry, leak_direction = uniform(bits), (bits >> 32) & 3, FEWER + ((bits >> 35) & 1)
    may_turn = choices.symmetries & (count_type(position, PAWN) == 0)
    pieces, has_queen = position.piece_count, min(count_type(position, QUEEN), 1)
    leaks = chance < choices.draw.leak_chances[pieces, has_queen]
    variant = choices.draw.variants[pieces, has_queen, leak_direction if leaks else OWN]
    turn = symmetry if may_turn else 0
    board = Board(position.occupied, position.low_codes, position.high_codes, position.black_to_move, turn)
    return board, variant, _target(position, choices)


@compiled
def _make_lists(records: Records, choices: _Choices, places: KingPlaces) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count = len(records)
    features = np.empty(count * 2 * MAX_PIECES, np.int16)
    variants, targets = np.empty(count, np.uint8), np.empty(count, np.float32)
    for index in range(count):
        board, variants[index], targets[index] = _labelled(records, index, choices)
        write_features(features, 2 * index * MAX_PIECES, (2 * index + 1) * MAX_PIECES, board, places)
    return features.view(np.uint16).reshape(count, 2, MAX_PIECES), variants, targets


@compiled
def _make_boards(records: Records, choices: _Choices) -> Boards:
    count = len(records)
    words, variants, targets = np.empty((count, 4), np.int64), np.empty(count, np.uint8), np.empty(count, np.float32)
    for index in range(count):
        board, variants[index], targets[index] = _labelled(records, index, choices)
        words[index, 0], words[index, 1], words[index, 2] = board.occupied, board.low_codes, board.high_codes
        words[index, 3] = (board.black_to_move | board.symmetry << 1) << 32
    return Boards(words, variants, targets)


def make_boards(records: Records, architecture: Architecture, labelling: Labelling) -> Boards:
    return _make_boards(records, _choices(architecture, labelling))


def make_examples(records: Records, architecture: Architecture, labelling: Labelling = Labelling()) -> Examples:  # noqa: B008
    choices, topology = _choices(architecture, labelling), architecture.topology
    words = _make_boards(records, choices).words if topology.is_flat else None
    return Examples(*_make_lists(records, choices, king_places(topology.ft)), words)
