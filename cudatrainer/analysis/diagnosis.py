"""The health of a packed net: from its weights alone, and on positions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.activations import L1_GROUP, hidden_outputs, transform
from cudatrainer.analysis.output import Section, shown
from cudatrainer.dataset.features import Examples
from cudatrainer.initialization import dead_neurons
from cudatrainer.model import PackedNet, score_of, shape_of_packed
from kernels.common import BUCKET_ROWS, FT_SCALE, HIDDEN_MAX, MAX_PIECES, SPECS

INT16 = np.iinfo(np.int16)
SQUARES = 64


def _share(count: int, total: int) -> str:
    return "<0.01%" if 0 < count < total / 20000 else f"{count / total:.2%}"


def _spread(name: str, integers: NDArray[Any], scale: float, clip: float) -> list[str]:
    limit = round(clip * scale)
    clipped = np.count_nonzero(integers >= limit) + np.count_nonzero(integers <= -limit)
    zeros = integers.size - np.count_nonzero(integers)
    ends = (f"{int(end) / scale:+.4f}" for end in (integers.min(), integers.max()))
    shares = (_share(int(count), integers.size) for count in (clipped, zeros))
    return [name, f"{integers.size:,}", *ends, f"{clip:.4g}", *shares]


def weight_section(net: PackedNet) -> Section:
    rows = [["layer", "count", "min", "max", "clip", "at clip", "at zero"]]
    for spec, layer in zip(SPECS, net, strict=True):
        rows.append(_spread(f"{spec.name} weights", layer[:, :-1], spec.weight_scale, spec.weight_clip))
        rows.append(_spread(f"{spec.name} biases", layer[:, -1], spec.bias_scale, spec.bias_clip))
    return Section("Weights, as the engine loads them", rows)


def dead_section(net: PackedNet) -> Section:
    rows = [["layer", "dead", "by variant"]]
    for name, dead in (("L1", dead_neurons(net.l1, net.l2)), ("L2", dead_neurons(net.l2, net.l3))):
        rows.append([name, f"{dead.sum()} of {dead.size}", " ".join(map(str, dead.sum(axis=1)))])
    return Section("Dead neurons, which --reviveDeadNeurons would redraw", rows)


def accumulator_bounds(net: PackedNet) -> tuple[int, int]:
    """No position goes beyond these: the bias, and the most extreme piece on each of the 32 most extreme squares."""
    table, bounds = net.ft[0], []
    boards = table[:-1].reshape(-1, BUCKET_ROWS // SQUARES, SQUARES, table.shape[1])
    for sign, by_square in ((-1, boards.min(axis=1)), (1, boards.max(axis=1))):
        sizes = np.sort((sign * by_square.astype(np.int32)).clip(0), axis=1)[:, -MAX_PIECES:].sum(axis=1)
        bounds.append(sign * int((sizes + sign * table[-1].astype(np.int32)).max()))
    return bounds[0], bounds[1]


class _Extremes:
    """The lowest and highest value that each neuron took."""

    def __init__(self, *shape: int) -> None:
        self.lowest, self.highest = np.full(shape, 2**40), np.full(shape, -(2**40))

    def add(self, variant: int, lowest: NDArray[Any], highest: NDArray[Any]) -> None:
        self.lowest[variant] = np.minimum(self.lowest[variant], lowest)
        self.highest[variant] = np.maximum(self.highest[variant], highest)

    def counts(self, ceiling: int) -> list[str]:
        """Never active, and always saturated. A variant that no position reached does not count."""
        seen = self.lowest <= self.highest
        return [f"{(seen & found).sum()} of {seen.sum()}" for found in (self.highest <= 0, self.lowest >= ceiling)]


class Census:
    """The activations of a net on some positions."""

    def __init__(self, net: PackedNet, examples: Examples) -> None:
        shape = shape_of_packed(net)
        self.positions, self._pairs = len(examples.variants), shape.pairs
        self.accumulators, self.products = _Extremes(1, shape.width), _Extremes(1, shape.pairs)
        self.hidden = [_Extremes(shape.variants, layer.shape[2]) for layer in (net.l1, net.l2)]
        self.active_inputs = self.live_groups = 0
        for chunk in transform(net, examples):
            products = chunk.products
            self.accumulators.add(0, chunk.lowest, chunk.highest)
            self.products.add(0, products.min(axis=(0, 1)), products.max(axis=(0, 1)))
            self.active_inputs += int(np.count_nonzero(products))
            self.live_groups += int(np.count_nonzero(products.view(f"u{L1_GROUP}")))
            for variant in np.unique(chunk.variants):
                values = products[chunk.variants == variant].reshape(-1, shape.width)
                for layer, extremes in zip((net.l1, net.l2), self.hidden, strict=True):
                    values = hidden_outputs(values, layer[variant])
                    extremes.add(variant, values.min(axis=0), values.max(axis=0))

    @property
    def reach(self) -> tuple[int, int]:
        return int(self.accumulators.lowest.min()), int(self.accumulators.highest.max())

    def sections(self) -> list[Section]:
        neurons = [
            ["layer", "never active", "always saturated"],
            ["FT", *self.accumulators.counts(FT_SCALE)],
            ["FT pairs", *self.products.counts(HIDDEN_MAX)],
            *([name, *each.counts(HIDDEN_MAX)] for name, each in zip(("L1", "L2"), self.hidden, strict=True)),
        ]
        inputs = 2 * self.positions * self._pairs
        sparsity = [
            ["unit", "non-zero"],
            ["inputs", _share(self.active_inputs, inputs)],
            [f"groups of {L1_GROUP}", _share(self.live_groups, inputs // L1_GROUP)],
        ]
        return [Section(f"Neurons on {self.positions:,} positions", neurons), Section("Sparsity of L1", sparsity)]


def headroom(lowest: int, highest: int) -> int:
    """Negative if the accumulator wraps."""
    return min(lowest - INT16.min, INT16.max - highest)


def headroom_section(reaches: dict[str, tuple[int, int]]) -> Section:
    rows = [[name, f"{low:+}", f"{high:+}", str(headroom(low, high))] for name, (low, high) in reaches.items()]
    return Section("The int16 accumulator", [["over", "min", "max", "headroom"], *rows])


def error_section(raw: NDArray[np.int32], examples: Examples, variants: int) -> Section:
    squares = np.square(score_of(raw) - examples.targets)
    parts = {str(variant): squares[examples.variants == variant] for variant in range(variants)} | {"all": squares}
    pieces = [f"{2 + 4 * variant}-{min(5 + 4 * variant, MAX_PIECES)}" for variant in range(variants)] + [""]
    rows = [
        [name, span, f"{part.size:,}", shown(np.sqrt(part.mean()) if part.size else np.nan, ".6f")]
        for (name, part), span in zip(parts.items(), pieces, strict=True)
    ]
    title = "RMSE at lambda 1, on the positions that pass the skip rules"
    return Section(title, [["variant", "pieces", "positions", "rmse"], *rows])
