"""A network as a value: all that must be known to train it, to score with it and to write its file."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Self, TypeAlias

from cudatrainer.errors import TrainerError
from cudatrainer.nets.inputs import Input, PieceSquares
from cudatrainer.nets.layout import Layout
from cudatrainer.nets.rules import broken_rules
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Activation, Dense, Topology

FEWEST_PIECES = 2

VariantTable: TypeAlias = tuple[tuple[int, int], ...]  # [pieces][whether there is a queen]


def by_material(variant_of: Callable[[int, bool], int]) -> VariantTable:
    """Tabulates a rule, which gets the number of pieces, kings included, and whether either side has a queen."""
    counts = (max(pieces, FEWEST_PIECES) for pieces in range(MAX_PIECES + 1))
    return tuple((variant_of(pieces, False), variant_of(pieces, True)) for pieces in counts)


class EvalRule(Enum):
    CAISSA = "caissa"  # rounded, and 19999 once the game looks decided
    TRUNCATE = "truncate"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    pieces: PieceSquares
    more_inputs: tuple[Input, ...] = ()  # their rows are added into the same accumulators
    width: int
    activation: Activation  # of the accumulators
    dense: tuple[Dense, ...]
    variant_table: VariantTable
    is_rounded: bool  # whether the training passes see the weights as the engine will
    eval_scale: float  # the score for an output of 1. It makes targets of scores, and evals of outputs
    eval_rule: EvalRule
    initial_deviations: tuple[float | None, ...]  # of each layer's weights; None stands for sqrt(2 / inputs)
    variants_start_equal: bool
    layout: Layout
    definition: str = field(default="", compare=False, repr=False)  # as JSON, without the width

    @cached_property
    def topology(self) -> Topology:
        """The part that the kernels need."""
        tables = tuple(each.table for each in (self.pieces, *self.more_inputs))
        variants = 1 + max(map(max, self.variant_table))
        return Topology(tables, self.width, self.activation, self.dense, variants, self.is_rounded)

    @property
    def ten_to_one(self) -> float:
        """The score at which the odds of a win are ten to one. Caissa's is exactly 400."""
        return round(self.eval_scale * math.log(10), 9)

    def with_width(self, width: int | None) -> Self:
        """None keeps its own."""
        return replace(self, width=width or self.width)

    def with_factorizer(self, is_on: bool) -> Self:
        factorizer = self.pieces.factorizer and replace(self.pieces.factorizer, is_on=is_on)
        return replace(self, pieces=replace(self.pieces, factorizer=factorizer))

    def material_of(self, variant: int) -> list[tuple[int, bool]]:
        """The piece counts, in ascending order, that choose a variant, each with whether it takes a queen."""
        material = itertools.product(range(FEWEST_PIECES, MAX_PIECES + 1), (False, True))
        return [(pieces, queen) for pieces, queen in material if self.variant_table[pieces][queen] == variant]

    def require_kernels(self) -> None:
        for key, remedy in broken_rules(self.topology):
            raise TrainerError(f"{self.name}: {key}: {remedy}")

    def __str__(self) -> str:
        topology = self.topology
        outputs = "".join(f" -> {dense.outputs}" for dense in self.dense)
        shape = f"({topology.ft.buckets}x{BUCKET_ROWS}{' + threats' * topology.has_threats} -> {self.width})x2{outputs}"
        return f"{self.name}, {shape}, {topology.variants} variant{'s' * (topology.variants > 1)}"
