"""The health of a packed net: from its weights alone, and on positions."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.activations import L1_GROUP, transform
from cudatrainer.analysis.output import Section, shown
from cudatrainer.dataset.features import Examples
from cudatrainer.nets.accumulators import headroom
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.evals import score_of
from cudatrainer.nets.initialization import dead_neurons, hidden_layers
from cudatrainer.nets.model import PackedNet, Stored
from cudatrainer.nets.sums import Reach, hidden_passes
from kernels.spec import BUCKET_ROWS, MAX_PIECES, MAX_THREATS, Tensor

INT16 = np.iinfo(np.int16)
SQUARES = 64


def _share(count: int, total: int) -> str:
    return "<0.01%" if 0 < count < total / 20000 else f"{count / total:.2%}"


def _weight_row(tensor: Tensor, integers: Stored) -> list[str]:
    scale, clip = tensor.quantization.scale, tensor.quantization.clip
    limit = np.float32(clip) if tensor.quantization.is_float else round(clip * scale)
    clipped = np.count_nonzero(integers >= limit) + np.count_nonzero(integers <= -limit)
    zeros = integers.size - np.count_nonzero(integers)
    ends = (f"{float(end) / scale:+.4f}" for end in (integers.min(), integers.max()))
    shares = (_share(int(count), integers.size) for count in (clipped, zeros))
    return [tensor.name, f"{integers.size:,}", *ends, f"{clip:.4g}", *shares]


def weight_section(net: PackedNet) -> Section:
    rows = [["layer", "count", "min", "max", "clip", "at clip", "at zero"]]
    rows += [_weight_row(tensor, net[tensor.name]) for tensor in net.architecture.topology.packed_tensors]
    return Section("Weights, as the engine loads them", rows)


def dead_section(net: PackedNet) -> Section:
    rows = [["layer", "dead", "by variant"]]
    for layer, following in hidden_layers(net.architecture.topology):
        weights, biases = net.of_layer(layer)
        dead = dead_neurons(weights, biases, net[following.weights.name])
        rows.append([layer.name, f"{dead.sum()} of {dead.size}", " ".join(map(str, dead.sum(axis=1)))])
    return Section("Dead neurons, which --reviveDeadNeurons would redraw", rows)


def accumulator_bounds(net: PackedNet) -> tuple[int, int]:
    """No position goes beyond these: the bias, and the most extreme piece on each of the 32 most extreme squares.

    With threats, the most extreme rows of as many as a position can have come on top.
    """
    weights, biases = net.of_layer(net.architecture.topology.table_layers[0])
    boards, bounds = weights.reshape(-1, BUCKET_ROWS // SQUARES, SQUARES, weights.shape[2]), []
    for sign, by_square in ((-1, boards.min(axis=1)), (1, boards.max(axis=1))):
        sizes = np.sort((sign * by_square.astype(np.int32)).clip(0), axis=1)[:, -MAX_PIECES:].sum(axis=1)
        for layer in net.architecture.topology.table_layers[1:]:
            rows = np.sort(net[layer.weights.name][0], axis=0, kind="stable")[::sign][-MAX_THREATS:]
            sizes += (sign * rows.astype(np.int32)).clip(0).sum(axis=0)
        bounds.append(sign * int((sizes + sign * biases[0].astype(np.int32)).max()))
    return bounds[0], bounds[1]


class _Extremes:
    """The lowest and highest value that each neuron took."""

    def __init__(self, *shape: int) -> None:
        self.lowest, self.highest = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, variant: int, lowest: np.ndarray, highest: np.ndarray) -> None:
        self.lowest[variant] = np.minimum(self.lowest[variant], lowest)
        self.highest[variant] = np.maximum(self.highest[variant], highest)

    def counts(self, ceiling: int) -> list[str]:
        """Never active, and always saturated. A variant that no position reached does not count."""
        seen = self.lowest <= self.highest
        return [f"{(seen & found).sum()} of {seen.sum()}" for found in (self.highest <= 0, self.lowest >= ceiling)]


class Census:
    """The activations of a net on some positions."""

    def __init__(self, net: PackedNet, examples: Examples) -> None:
        self._topology = topology = net.architecture.topology
        self.positions, layers = len(examples.variants), topology.dense_layers[:-1]
        self.accumulators, self.inputs = _Extremes(1, topology.width), _Extremes(1, topology.neurons)
        self.hidden = [_Extremes(topology.variants, layer.shape[2]) for layer in layers]
        self.active_inputs = self.live_groups = 0
        for chunk in transform(net, examples):
            inputs, is_active = chunk.inputs, chunk.inputs != 0
            self.accumulators.add(0, chunk.lowest, chunk.highest)
            self.inputs.add(0, inputs.min(axis=(0, 1)), inputs.max(axis=(0, 1)))
            self.active_inputs += int(np.count_nonzero(is_active))
            self.live_groups += int(np.count_nonzero(is_active.view(f"u{L1_GROUP}")))
            for variant in np.unique(chunk.variants) if layers else ():
                own = inputs[chunk.variants == variant].reshape(-1, 2 * topology.neurons)
                for (_, values), extremes in zip(hidden_passes(net, own, variant), self.hidden, strict=True):
                    extremes.add(variant, values.min(axis=0), values.max(axis=0))

    @property
    def reach(self) -> tuple[int, int]:
        return int(self.accumulators.lowest.min()), int(self.accumulators.highest.max())

    def sections(self) -> list[Section]:
        topology = self._topology
        layers = zip(topology.dense, topology.hidden, self.hidden, strict=False)
        neurons = [
            ["layer", "never active", "always saturated"],
            [topology.ft.name, *self.accumulators.counts(round(topology.ft.weights.scale))],
        ]
        if topology.is_paired:
            highest = round(topology.activation_scale) >> topology.product_shift
            neurons.append([f"{topology.ft.name} pairs", *self.inputs.counts(highest)])
        for dense, hidden, extremes in layers:
            neurons.append([dense.name, *extremes.counts(1 if topology.has_float_head else hidden.one)])
        inputs = 2 * self.positions * topology.neurons
        sparsity = [
            ["unit", "non-zero"],
            ["inputs", _share(self.active_inputs, inputs)],
            [f"groups of {L1_GROUP}", _share(self.live_groups, inputs // L1_GROUP)],
        ]
        return [Section(f"Neurons on {self.positions:,} positions", neurons), Section("Sparsity of L1", sparsity)]


def headroom_section(reaches: dict[str, tuple[int, int]]) -> Section:
    rows = [[name, f"{low:+}", f"{high:+}", str(headroom(low, high))] for name, (low, high) in reaches.items()]
    return Section("The int16 accumulator", [["over", "min", "max", "headroom"], *rows])


def sum_section(reaches: list[Reach], positions: str) -> Section:
    rows = [[each.layer, f"{each.lowest:+}", f"{each.highest:+}", str(each.headroom)] for each in reaches]
    return Section(f"The int32 sums, over {positions}", [["layer", "min", "max", "headroom"], *rows])


def _material(architecture: Architecture, variant: int) -> str:
    counts, queens = zip(*architecture.material_of(variant), strict=True)
    queen = ", a queen" if all(queens) else "" if any(queens) else ", no queen"
    return f"{min(counts)}-{max(counts)}{queen}"


def error_section(raw: NDArray[np.int32], examples: Examples, architecture: Architecture) -> Section:
    squares, variants = np.square(score_of(raw, architecture) - examples.targets), range(architecture.topology.variants)
    parts = {str(variant): squares[examples.variants == variant] for variant in variants} | {"all": squares}
    pieces = [_material(architecture, variant) for variant in variants] + [""]
    rows = [
        [name, span, f"{part.size:,}", shown(np.sqrt(part.mean()) if part.size else np.nan, ".6f")]
        for (name, part), span in zip(parts.items(), pieces, strict=True)
    ]
    title = "RMSE at lambda 1, on the positions that pass the skip rules"
    return Section(title, [["variant", "pieces", "positions", "rmse"], *rows])
