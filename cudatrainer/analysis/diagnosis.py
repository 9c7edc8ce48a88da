"""The health of a packed net: from its weights alone, and on positions."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.analysis.net_values import transform
from cudatrainer.analysis.output import Section, shown
from cudatrainer.dataset.features import Examples
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.evals import score_of
from cudatrainer.nets.initialization import dead_neurons
from cudatrainer.nets.model import PackedNet, Stored
from cudatrainer.nets.sparsity import L1_GROUP
from cudatrainer.nets.sums import SUM, Reach, Walk
from kernels.activations import ACTIVATIONS
from kernels.links import Reading
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Tensor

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
    for source, layer in enumerate(net.architecture.dense[:-1]):
        dead = dead_neurons(net.architecture.topology, source, net.tensors)
        rows.append([layer.name, f"{dead.sum()} of {dead.size}", " ".join(map(str, dead.sum(axis=1)))])
    return Section("Dead neurons, which --reviveDeadNeurons would redraw", rows)


def accumulator_bounds(net: PackedNet) -> tuple[int, int]:
    """No position goes beyond these: the bias, and the most extreme piece on each of the 32 most extreme squares.

    Of a listed table, the most extreme rows of as many as a position can have come on top.
    """
    weights, biases = net.of_layer(net.architecture.topology.table_layers[0])
    boards, bounds = weights.reshape(-1, BUCKET_ROWS // SQUARES, SQUARES, weights.shape[2]), []
    for sign, by_square in ((-1, boards.min(axis=1)), (1, boards.max(axis=1))):
        sizes = np.sort((sign * by_square.astype(np.int32)).clip(0), axis=1)[:, -MAX_PIECES:].sum(axis=1)
        for table in net.architecture.listed:
            rows = np.sort(net[f"{table.name} weights"][0], axis=0, kind="stable")[::sign][-table.max_active :]
            sizes += (sign * rows.astype(np.int32)).clip(0).sum(axis=0)
        bounds.append(sign * int((sizes + sign * biases[0].astype(np.int32)).max()))
    return bounds[0], bounds[1]


class _Extremes:
    """The lowest and highest value that each neuron took."""

    def __init__(self, *shape: int) -> None:
        self.lowest, self.highest = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, output_bucket: int, lowest: np.ndarray, highest: np.ndarray, first: int = 0) -> None:
        own = output_bucket, slice(first, first + len(lowest))
        self.lowest[own] = np.minimum(self.lowest[own], lowest)
        self.highest[own] = np.maximum(self.highest[own], highest)

    def add_link(self, output_bucket: int, reading: Reading, values: np.ndarray) -> None:
        """In magnitudes, with the link's largest as 1. A neuron is saturated only if it is so in all its links."""
        link, activation = reading.link, ACTIVATIONS[reading.link.activation]
        full = (
            activation.in_integers(2**31, reading.whole_top, reading.one)
            if reading.rescale
            else activation.forward(2.0**31, reading.top)
        )
        for first in {link.first, link.first + link.gate}:
            self.add(output_bucket, abs(values).min(axis=0) / full, abs(values).max(axis=0) / full, first)

    def counts(self, ceiling: int) -> list[str]:
        """Never active, and always saturated. An output bucket that no position reached does not count."""
        seen = self.lowest <= self.highest
        return [f"{(seen & found).sum()} of {seen.sum()}" for found in (self.highest <= 0, self.lowest >= ceiling)]


class Census:
    """The activations of a net on some positions."""

    def __init__(self, net: PackedNet, examples: Examples) -> None:
        self._topology = topology = net.architecture.topology
        self.positions, layers = len(examples.output_buckets), topology.dense_layers[:-1]
        self.accumulators, self.inputs = _Extremes(1, topology.width), _Extremes(1, topology.neurons)
        self.hidden = [_Extremes(topology.output_buckets, layer.shape[2]) for layer in layers]
        self.active_inputs = self.live_groups = 0
        for chunk in transform(net, examples):
            inputs, is_active = chunk.inputs, chunk.inputs != 0
            self.accumulators.add(0, chunk.lowest, chunk.highest)
            self.inputs.add(0, inputs.min(axis=(0, 1)), inputs.max(axis=(0, 1)))
            self.active_inputs += int(np.count_nonzero(is_active))
            self.live_groups += int(np.count_nonzero(is_active.view(f"u{L1_GROUP}")))
            for output_bucket in np.unique(chunk.output_buckets) if layers else ():
                own = inputs[chunk.output_buckets == output_bucket].reshape(
                    -1, topology.perspectives * topology.neurons
                )
                for reading, values in Walk(net, own, output_bucket).link_values:
                    if reading.link.source < len(layers):
                        self.hidden[reading.link.source].add_link(output_bucket, reading, values)

    @property
    def reach(self) -> tuple[int, int]:
        return int(self.accumulators.lowest.min()), int(self.accumulators.highest.max())

    def sections(self) -> list[Section]:
        topology = self._topology
        neurons = [
            ["layer", "never active", "always saturated"],
            [topology.ft.name, *self.accumulators.counts(topology.whole_top)],
        ]
        if topology.is_paired:
            highest = topology.whole_top**2 >> topology.l1_scales.shift
            neurons.append([f"{topology.ft.name} pairs", *self.inputs.counts(highest)])
        neurons += [
            [dense.name, *extremes.counts(1)] for dense, extremes in zip(topology.dense, self.hidden, strict=False)
        ]
        inputs = topology.perspectives * self.positions * topology.neurons
        sparsity = [
            ["unit", "non-zero"],
            ["inputs", _share(self.active_inputs, inputs)],
            [f"groups of {L1_GROUP}", _share(self.live_groups, inputs // L1_GROUP)],
        ]
        return [Section(f"Neurons on {self.positions:,} positions", neurons), Section("Sparsity of L1", sparsity)]


def headroom_section(accumulator: Reach, ranges: dict[str, tuple[int, int]]) -> Section:
    reaches = {name: accumulator._replace(lowest=low, highest=high) for name, (low, high) in ranges.items()}
    rows = [[name, f"{each.lowest:+}", f"{each.highest:+}", str(each.headroom)] for name, each in reaches.items()]
    return Section("The int16 accumulator", [["over", "min", "max", "headroom"], *rows])


def sum_section(reaches: list[Reach], positions: str) -> Section:
    names = (each.layer if each.kind == SUM else f"{each.layer}'s {each.kind}" for each in reaches)
    rows = [[name, f"{r.lowest:+}", f"{r.highest:+}", str(r.headroom)] for name, r in zip(names, reaches, strict=True)]
    return Section(f"The int32 sums, over {positions}", [["layer", "min", "max", "headroom"], *rows])


def _material(architecture: Architecture, output_bucket: int) -> str:
    counts, queens = zip(*architecture.material_of(output_bucket), strict=True)
    queen = ", a queen" if all(queens) else "" if any(queens) else ", no queen"
    return f"{min(counts)}-{max(counts)}{queen}"


def error_section(raw: NDArray[np.int32], examples: Examples, architecture: Architecture) -> Section:
    squares = np.square(score_of(raw, architecture) - examples.targets)
    output_buckets = range(architecture.topology.output_buckets)
    parts = {
        str(output_bucket): squares[examples.output_buckets == output_bucket] for output_bucket in output_buckets
    } | {"all": squares}
    pieces = [_material(architecture, output_bucket) for output_bucket in output_buckets] + [""]
    rows = [
        [name, span, f"{part.size:,}", shown(np.sqrt(part.mean()) if part.size else np.nan, ".6f")]
        for (name, part), span in zip(parts.items(), pieces, strict=True)
    ]
    title = "RMSE at lambda 1, on the positions that pass the skip rules"
    return Section(title, [["variant", "pieces", "positions", "rmse"], *rows])
