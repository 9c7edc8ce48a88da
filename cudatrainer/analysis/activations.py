"""What goes on inside a packed net. The devices' kernels clamp and discard just the values that a diagnosis needs."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Examples
from cudatrainer.nets.accumulators import accumulate
from cudatrainer.nets.model import PackedNet
from kernels.formulas import ACCUMULATOR_ACTIVATIONS, ACTIVATIONS

CHUNK = 512
L1_GROUP = 4  # the engine skips this many aligned inputs at once if all are zero


class Transformed(NamedTuple):
    """What FT makes of some positions."""

    variants: NDArray[np.uint8]
    inputs: NDArray[np.int32]  # of L1, as [position][side][neuron]
    lowest: NDArray[np.int32]  # [column] of the accumulators, before they wrap or are clamped
    highest: NDArray[np.int32]


def transform(net: PackedNet, examples: Examples) -> Iterator[Transformed]:
    """In chunks, so that memory does not grow with the positions. A formula runs in NumPy as it is."""
    topology = net.architecture.topology
    activate: Callable[..., Any] = ACCUMULATOR_ACTIVATIONS[topology.activation].forward
    for first in range(0, len(examples.variants), CHUNK):
        span = slice(first, first + CHUNK)
        clamped, *extremes = accumulate(net, examples.features[span])
        inputs = activate(clamped[..., : topology.neurons], clamped[..., -topology.neurons :]) >> topology.product_shift
        yield Transformed(examples.variants[span], inputs, *extremes)


def hidden_outputs(net: PackedNet, inputs: NDArray[np.int32], variant: int) -> Iterator[np.ndarray]:
    """Of each hidden layer in turn. float64 holds integer sums exactly, and multiplies far faster than integers."""
    topology, values = net.architecture.topology, inputs.astype(np.float64)
    if topology.has_float_head:
        values *= topology.l1_sum_unit
    for layer, hidden in zip(topology.dense_layers, topology.hidden, strict=False):
        (weights, biases), formulas = net.of_layer(layer), ACTIVATIONS[hidden.activation]
        sums: Any = values @ weights[variant].astype(np.float64) + biases[variant]
        if topology.has_float_head:
            values = np.asarray(formulas.forward(sums))
        else:
            values = np.asarray(formulas.as_engine(sums.astype(np.int64) >> hidden.shift, hidden.one), np.float64)
        yield values
