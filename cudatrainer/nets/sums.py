"""A packed net's dense layers on the host, and how far its integer sums reach before they would wrap."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.accumulators import accumulate
from cudatrainer.nets.model import PackedNet, dequantized
from kernels.activations import ACCUMULATOR_ACTIVATIONS, ACTIVATIONS
from kernels.formulas import rescaled, whole_product_of
from kernels.links import Reading
from kernels.spec import Topology
from kernels.units import in_the_engine

CHUNK = 512  # positions; memory does not grow with their number
ACCUMULATOR, SUM, FOUR_PRODUCTS = "int16 accumulator", "int32 sum", "sum of four products"
TYPE_LIMITS = {ACCUMULATOR: (-(2**15), 2**15 - 1), SUM: (-(2**31), 2**31 - 1)}
# Four products are of two pairs of neighbouring inputs. In L1 those lie a vector apart, and later a word.
VECTOR_BYTES, WORD_BYTES = (16, 32, 64), (4,)


class Reach(NamedTuple):
    """The lowest and the highest of some sums, as they are before the engine wraps them."""

    layer: str
    kind: str
    limits: tuple[int, int]
    lowest: int
    highest: int

    @property
    def headroom(self) -> int:
        return min(self.lowest - self.limits[0], self.limits[1] - self.highest)

    @property
    def overflow(self) -> str:
        """What to say if the headroom is negative."""
        extreme = self.highest if self.highest > self.limits[1] else self.lowest
        if self.kind in TYPE_LIMITS:
            return f"{self.layer}'s {self.kind} overflows and wraps: it reaches {extreme:,}"
        return f"{self.layer}'s {self.kind} passes the engine's limit of {self.limits[1]:,}: it reaches {extreme:,}"


def l1_inputs(topology: Topology, clamped: NDArray[np.int32]) -> NDArray[np.int32]:
    """[position][perspective][neuron], from the clamped accumulators. A formula runs in NumPy as it is."""
    factor: Callable[..., Any] = ACCUMULATOR_ACTIVATIONS[topology.activation].factor
    read = clamped[:, : topology.perspectives]
    own, partner = read[..., : topology.neurons], read[..., -topology.neurons :]
    return own * factor(own, partner) >> topology.l1_scales.shift


def _products(inputs: np.ndarray, weights: np.ndarray) -> NDArray[np.float64]:
    """float64 holds integer sums exactly. `@` would start BLAS's threads, which stall while training has the cores."""
    return np.einsum("pi,oi->po", np.asarray(inputs, np.float64), np.ascontiguousarray(weights.T, np.float64))


class Walk:
    """One output bucket's dense layers on some inputs. Its integers are exact and do not wrap; its floats are close."""

    def __init__(self, net: PackedNet, inputs: NDArray[np.int32], output_bucket: int) -> None:
        self._topology = topology = net.architecture.topology
        self.sums = list[Any]()  # of each layer, in its own kind of number
        self.whole_sums = list[tuple[str, np.ndarray]]()  # all that the engine keeps in int32, by layer
        self.inputs = [inputs]  # of each layer
        self.link_values = list[tuple[Reading, np.ndarray]]()
        layers = zip(topology.dense, topology.dense_layers, topology.sum_scales, strict=True)
        for number, (dense, layer, scale) in enumerate(layers):
            stored = [array[output_bucket] for array in net.of_layer(layer)]
            weights, biases = stored if scale else map(dequantized, stored, (dense.weights, dense.biases))
            self.inputs += [self._inputs(number - 1, dense.inputs)] if number else []
            products = _products(self.inputs[-1], weights) if number else self._l1(stored[0], inputs)
            self.sums.append((products.astype(np.int64) if scale else products) + biases)
            if scale:
                self.whole_sums.append((dense.name, self.sums[-1]))
        output = self._inputs(-1, 1)
        if topology.input_scales[-1]:
            self.whole_sums.append((topology.dense[-1].name, output))

    def _l1(self, weights: np.ndarray, inputs: NDArray[np.int32]) -> Any:
        topology, (_, unit, rescale, _) = self._topology, self._topology.l1_scales
        products = _products(inputs, weights) * (in_the_engine(topology).input_unit if weights.dtype.kind == "f" else 1)
        self.whole_sums.append((topology.dense[0].name, products))
        return rescaled(products.astype(np.int64), *rescale) if rescale else products * unit  # type: ignore[arg-type]

    def _inputs(self, reader: int, count: int) -> np.ndarray:
        scale = self._topology.input_scales[reader]
        inputs = np.zeros((len(self.sums[0]), count), np.int64 if scale else np.float64)
        for reading in self._topology.readings[reader]:
            link = reading.link
            self.link_values.append((reading, self._activated(reading, scale)))
            inputs[:, link.place : link.place + link.length] += link.sign * self.link_values[-1][1]
        return inputs

    def _activated(self, reading: Reading, scale: float | None) -> Any:
        link, activation = reading.link, ACTIVATIONS[reading.link.activation]
        sums, source_scale = self.sums[link.source], self._topology.sum_scales[link.source]
        if not scale:
            sums = sums / (source_scale or 1)
        elif not source_scale:
            sums = np.rint(sums * scale).astype(np.int64)
        z, gate = (sums[:, first : first + link.length] for first in (link.first, link.first + link.gate))
        if not reading.rescale:
            return activation.forward(z, reading.top) * (gate if link.gate else 1)
        z, gate = (rescaled(each, *reading.rescale) for each in (z * z if activation.squares_first else z, gate))
        values = activation.in_integers(z, reading.whole_top, reading.one)
        return whole_product_of(values, gate, reading.one) if link.gate else values


def _four_products(inputs: np.ndarray, weights: np.ndarray, distances: tuple[int, ...]) -> Iterator[np.ndarray]:
    spare = -len(weights) % (2 * max(distances))
    inputs, weights = np.pad(inputs.astype(np.int32), [(0, 0), (0, spare)]), np.pad(weights, [(0, spare), (0, 0)])
    pairs = inputs[:, ::2, None] * weights[::2] + inputs[:, 1::2, None] * weights[1::2]
    for distance in distances:
        halves = pairs.reshape(len(pairs), -1, 2, distance // 2 * weights.shape[1])
        yield halves[:, :, 0] + halves[:, :, 1]


def _limited_sums(net: PackedNet, walk: Walk, output_bucket: int) -> Iterator[tuple[str, str, int, np.ndarray]]:
    """Those that the architecture's `limits` are about, each with its layer, its kind and its limit."""
    topology, limits = net.architecture.topology, net.architecture.limits
    for link in topology.output:
        if limits.skip and link.source < len(topology.dense) - 1 and topology.sum_scales[link.source]:
            yield (
                topology.dense[link.source].name,
                "skip to the output",
                limits.skip,
                walk.sums[link.source][:, link.first],
            )
    for number, (dense, inputs) in enumerate(zip(topology.dense, walk.inputs, strict=True)):
        if limits.four_products and dense.outputs > 1 and not dense.has_floats:
            weights = net[f"{dense.name} weights"][output_bucket]
            for sums in _four_products(inputs, weights, WORD_BYTES if number else VECTOR_BYTES):
                yield dense.name, FOUR_PRODUCTS, limits.four_products, sums


def reaches(net: PackedNet, features: NDArray[np.uint16], output_buckets: NDArray[np.uint8]) -> list[Reach]:
    """How far the accumulators reach, then each dense layer that sums in integers, and then what else has a limit."""
    topology, most = net.architecture.topology, net.architecture.limits.accumulator
    extremes: dict[tuple[str, str, tuple[int, int]], list[int]] = {}

    def note(layer: str, kind: str, limit: int | None, sums: np.ndarray) -> None:
        limits = (-limit, limit) if limit else TYPE_LIMITS[kind]
        extremes.setdefault((layer, kind, limits), []).extend((int(sums.min()), int(sums.max())))

    for first in range(0, len(output_buckets), CHUNK):
        span = slice(first, first + CHUNK)
        clamped, *by_column = accumulate(net, features[span])
        note(topology.ft.name, "accumulator" if most else ACCUMULATOR, most, np.stack(by_column))
        for output_bucket in np.unique(output_buckets[span]):
            inputs = l1_inputs(topology, clamped[output_buckets[span] == output_bucket])
            walk = Walk(net, inputs.reshape(len(inputs), -1), output_bucket)
            for layer, sums in walk.whole_sums:
                note(layer, SUM, None, sums)
            for limited in _limited_sums(net, walk, output_bucket):
                note(*limited)
    return [Reach(*key, min(found), max(found)) for key, found in extremes.items()]


def first_overflow(found: list[Reach]) -> Reach | None:
    """The sums after one that wraps mean nothing. Four products come last, since most builds have no such limit."""
    return min((each for each in found if each.headroom < 0), key=lambda each: each.kind == FOUR_PRODUCTS, default=None)
