"""A packed net's dense layers on the host, and how far its integer sums reach before they would wrap."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.accumulators import accumulate
from cudatrainer.nets.model import PackedNet
from kernels.formulas import ACCUMULATOR_ACTIVATIONS, ACTIVATIONS
from kernels.spec import Topology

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
    """[position][side][neuron], from the clamped accumulators. A formula runs in NumPy as it is."""
    activate: Callable[..., Any] = ACCUMULATOR_ACTIVATIONS[topology.activation].forward
    return activate(clamped[..., : topology.neurons], clamped[..., -topology.neurons :]) >> topology.product_shift


def _products(inputs: np.ndarray, weights: np.ndarray) -> NDArray[np.float64]:
    """float64 holds integer sums exactly. `@` would start BLAS's threads, which stall while training has the cores."""
    return np.einsum("pi,oi->po", np.asarray(inputs, np.float64), np.ascontiguousarray(weights.T, np.float64))


def hidden_passes(net: PackedNet, inputs: NDArray[np.int32], variant: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each hidden layer's sums and outputs."""
    topology, values = net.architecture.topology, inputs.astype(np.float64)
    if topology.has_float_head:
        values *= topology.l1_sum_unit
    for layer, hidden in zip(topology.dense_layers, topology.hidden, strict=False):
        (weights, biases), formulas = net.of_layer(layer), ACTIVATIONS[hidden.activation]
        sums: Any = _products(values, weights[variant]) + biases[variant]
        if topology.has_float_head:
            values = np.asarray(formulas.forward(sums))
        else:
            values = np.asarray(formulas.as_engine(sums.astype(np.int64) >> hidden.shift, hidden.one), np.float64)
        yield sums, values


def _integer_sums(net: PackedNet, inputs: NDArray[np.int32], variant: int) -> Iterator[np.ndarray]:
    """All that each dense layer keeps in int32. A float head has only L1's products there."""
    topology, values = net.architecture.topology, inputs
    if topology.has_float_head:
        yield _products(values, net[topology.dense_layers[0].weights.name][variant])
        return
    for sums, values in hidden_passes(net, inputs, variant):  # noqa: B007 (the last layer reads the last values)
        yield sums
    weights, biases = (array[variant] for array in net.of_layer(topology.dense_layers[-1]))
    products = _products(values, weights)
    if topology.hidden:
        yield products + biases
    else:  # a lone layer divides before it adds its bias
        yield np.stack([products, np.trunc(products / topology.l1_divisor) + biases])


def reaches(net: PackedNet, features: NDArray[np.uint16], variants: NDArray[np.uint8]) -> list[Reach]:
    """Of the accumulators, and then of each dense layer that sums in integers."""
    topology = net.architecture.topology
    extremes: dict[tuple[str, str], list[int]] = {}

    def note(layer: str, dtype: str, sums: np.ndarray) -> None:
        extremes.setdefault((layer, dtype), []).extend((int(sums.min()), int(sums.max())))

    for first in range(0, len(variants), CHUNK):
        span = slice(first, first + CHUNK)
        clamped, *by_column = accumulate(net, features[span])
        note(topology.ft.name, "int16", np.stack(by_column))
        for variant in np.unique(variants[span]):
            inputs = l1_inputs(topology, clamped[variants[span] == variant]).reshape(-1, 2 * topology.neurons)
            for dense, sums in zip(topology.dense, _integer_sums(net, inputs, variant), strict=False):
                note(dense.name, "int32", sums)
    return [Reach(*key, min(found), max(found)) for key, found in extremes.items()]


def first_overflow(found: list[Reach]) -> Reach | None:
    """The sums after one that wraps mean nothing."""
    return next((reach for reach in found if reach.headroom < 0), None)
