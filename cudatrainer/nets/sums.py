"""A packed net's dense layers on the host, and how far its integer sums reach before they would wrap."""

from collections.abc import Callable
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


class Reach(NamedTuple):
    """The lowest and the highest of one layer's sums, as they are before the engine's type wraps them."""

    layer: str
    dtype: str
    lowest: int
    highest: int

    @property
    def headroom(self) -> int:
        limits = np.iinfo(self.dtype)
        return min(self.lowest - limits.min, limits.max - self.highest)

    @property
    def overflow(self) -> str:
        """What to say if the headroom is negative."""
        extreme = self.highest if self.highest > np.iinfo(self.dtype).max else self.lowest
        kind = "accumulator" if self.dtype == "int16" else "sum"
        return f"{self.layer}'s {self.dtype} {kind} overflows and wraps: it reaches {extreme:,}"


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
        self.link_values = list[tuple[Reading, np.ndarray]]()
        layers = zip(topology.dense, topology.dense_layers, topology.sum_scales, strict=True)
        for number, (dense, layer, scale) in enumerate(layers):
            stored = [array[output_bucket] for array in net.of_layer(layer)]
            weights, biases = stored if scale else map(dequantized, stored, (dense.weights, dense.biases))
            products = (
                _products(self._inputs(number - 1, dense.inputs), weights) if number else self._l1(stored[0], inputs)
            )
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


def reaches(net: PackedNet, features: NDArray[np.uint16], output_buckets: NDArray[np.uint8]) -> list[Reach]:
    """How far the accumulators reach, and then each dense layer that sums in integers."""
    topology = net.architecture.topology
    extremes: dict[tuple[str, str], list[int]] = {}

    def note(layer: str, dtype: str, sums: np.ndarray) -> None:
        extremes.setdefault((layer, dtype), []).extend((int(sums.min()), int(sums.max())))

    for first in range(0, len(output_buckets), CHUNK):
        span = slice(first, first + CHUNK)
        clamped, *by_column = accumulate(net, features[span])
        note(topology.ft.name, "int16", np.stack(by_column))
        for output_bucket in np.unique(output_buckets[span]):
            inputs = l1_inputs(topology, clamped[output_buckets[span] == output_bucket])
            for layer, sums in Walk(net, inputs.reshape(len(inputs), -1), output_bucket).whole_sums:
                note(layer, "int32", sums)
    return [Reach(*key, min(found), max(found)) for key, found in extremes.items()]


def first_overflow(found: list[Reach]) -> Reach | None:
    """The sums after one that wraps mean nothing."""
    return next((reach for reach in found if reach.headroom < 0), None)
