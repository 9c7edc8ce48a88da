"""What goes on inside a packed net. The devices' kernels clamp and discard just the values that a diagnosis needs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Examples
from cudatrainer.nets.accumulators import accumulate
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.sums import CHUNK, l1_inputs


class Transformed(NamedTuple):
    """What FT makes of some positions."""

    output_buckets: NDArray[np.uint8]
    inputs: NDArray[np.int32]  # of L1, as [position][side][neuron]
    lowest: NDArray[np.int32]  # [column] of the accumulators, before they wrap or are clamped
    highest: NDArray[np.int32]


def transform(net: PackedNet, examples: Examples) -> Iterator[Transformed]:
    """In chunks, so that memory does not grow with the positions."""
    for first in range(0, len(examples.output_buckets), CHUNK):
        span = slice(first, first + CHUNK)
        clamped, *extremes = accumulate(net, examples.features[span])
        yield Transformed(examples.output_buckets[span], l1_inputs(net.architecture.topology, clamped), *extremes)
