"""A network as a value: all that must be known to train it, to score with it and to write its file."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

from cudatrainer.errors import TrainerError
from cudatrainer.nets.inputs import PieceSquares
from cudatrainer.nets.layout import Layout
from cudatrainer.nets.rules import broken_rules
from cudatrainer.support.text import plural
from kernels.links import Link
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Dense, Quantization, Table, Topology

FEWEST_PIECES = 2
SCALE_STEPS = 1 << 14  # a float32 eval scale in the hundreds has no finer ones

OutputBucketTable: TypeAlias = tuple[tuple[int, int], ...]  # [pieces][whether there is a queen]


def by_material(output_bucket_of: Callable[[int, bool], int]) -> OutputBucketTable:
    """Tabulates a rule, which gets the number of pieces, kings included, and whether either side has a queen."""
    counts = (max(pieces, FEWEST_PIECES) for pieces in range(MAX_PIECES + 1))
    return tuple((output_bucket_of(pieces, False), output_bucket_of(pieces, True)) for pieces in counts)


class EvalRule(Enum):
    CAISSA = "caissa"  # rounded, and 19999 once the game looks decided
    TRUNCATE = "truncate"
    FRACTIONAL = "fractional"  # the same, but the engine's eval scale need not be a whole number


class Limits(NamedTuple):
    """The largest magnitudes that the engine computes rightly, where those are lower than its types allow."""

    accumulator: int | None = None
    skip: int | None = None  # of a sum that the output reads past the last layer
    four_products: int | None = None  # of inputs and weights, which only some builds add up in 16 bits


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    pieces: PieceSquares
    listed: tuple[Table, ...] = ()  # their rows are added into the same accumulators
    psqt: Quantization | None = None
    width: int
    activation: str  # of the accumulators
    top: float = 1  # of their clamp
    perspectives: int = 2
    shift: int = 0  # of L1's inputs
    dense: tuple[Dense, ...]
    output: tuple[Link, ...]
    output_bucket_table: OutputBucketTable
    is_rounded: bool  # whether the training passes see the weights as the engine will
    eval_scale: float  # the score for an output of 1. It makes targets of scores, and evals of outputs
    eval_rule: EvalRule
    initial_deviations: tuple[float | None, ...]  # of each layer's weights; None stands for sqrt(2 / inputs)
    output_buckets_start_equal: bool
    layout: Layout
    limits: Limits = Limits()
    definition: str = field(default="", compare=False, repr=False)  # as JSON, without the width

    @cached_property
    def topology(self) -> Topology:
        """The part that the kernels need."""
        output_buckets = 1 + max(map(max, self.output_bucket_table))
        layers = (self.pieces.table, *self.listed), self.width, self.activation, self.dense, self.output
        return Topology(*layers, output_buckets, self.is_rounded, self.perspectives, self.shift, self.top, self.psqt)

    @property
    def ten_to_one(self) -> float:
        """The score at which the odds of a win are ten to one. Caissa's is exactly 400."""
        return round(self.eval_scale * math.log(10), 9)

    @property
    def eval_ratio(self) -> tuple[int, int]:
        """The engine multiplies its raw output by the first, and divides by the second."""
        steps = SCALE_STEPS if self.eval_rule is EvalRule.FRACTIONAL else 1
        return round(self.eval_scale * steps), round(self.topology.output_scale) * steps

    @property
    def wiring(self) -> tuple[object, ...]:
        """What decides the evals of given floats, besides the tensors' shapes and the choice of their rows."""
        return self.activation, self.top, self.output, [(dense.links, dense.top) for dense in self.dense]

    def with_width(self, width: int | None) -> Self:
        """None keeps its own."""
        return replace(self, width=width or self.width)

    def with_factorizer(self, is_on: bool) -> Self:
        factorizer = self.pieces.factorizer and replace(self.pieces.factorizer, is_on=is_on)
        return replace(self, pieces=replace(self.pieces, factorizer=factorizer))

    def with_rounding(self, is_on: bool | None) -> Self:
        """As a run's steps see it, while its files keep the architecture's own. None changes nothing."""
        return self if is_on in (None, self.is_rounded) else replace(self, is_rounded=bool(is_on))

    def material_of(self, output_bucket: int) -> list[tuple[int, bool]]:
        """The piece counts, in ascending order, that choose an output bucket, each with whether it takes a queen."""
        material = itertools.product(range(FEWEST_PIECES, MAX_PIECES + 1), (False, True))
        return [
            (pieces, queen) for pieces, queen in material if self.output_bucket_table[pieces][queen] == output_bucket
        ]

    def require_kernels(self) -> None:
        for key, remedy in broken_rules(self.topology, self.layout):
            raise TrainerError(f"{self.name}: {key}: {remedy}")

    def __str__(self) -> str:
        topology, buckets = self.topology, self.topology.output_buckets
        outputs = "".join(f" -> {dense.outputs}" for dense in self.dense)
        inputs = " + ".join([f"{topology.ft.buckets}x{BUCKET_ROWS}", *(each.title for each in topology.input_sets)])
        shape = f"({inputs} -> {self.width})x{self.perspectives}{outputs}{' + PSQT' if self.psqt else ''}"
        return f"{self.name}, {shape}, {buckets} {plural('output bucket', buckets)}"
