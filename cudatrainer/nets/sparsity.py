"""How sparse L1's inputs are in a packed net, which decides how fast the engine's L1 is."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.accumulators import accumulate
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.sums import l1_inputs

L1_GROUP = 4  # the engine skips this many aligned inputs at once if all are zero


class Sparsity(NamedTuple):
    zero_inputs: float  # their share
    zero_groups: float
    mean_input: float  # what the sparsity penalty counts

    @classmethod
    def of(cls, net: PackedNet, features: NDArray[np.uint16]) -> Self:
        topology = net.architecture.topology
        inputs = l1_inputs(topology, accumulate(net, features)[0])
        unit = topology.l1_scales.gain * 2**topology.l1_scales.shift / topology.activation_scale
        zero_groups = ~inputs.reshape(-1, L1_GROUP).any(axis=1)
        return cls(float(np.mean(inputs == 0)), float(zero_groups.mean()), float(inputs.mean() * unit))

    def __str__(self) -> str:
        shares = f"{self.zero_inputs:.1%} of L1's inputs are zero, and {self.zero_groups:.1%} of their fours"
        return f"Sparsity: {shares}; mean {self.mean_input:.4f}"
