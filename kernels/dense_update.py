"""The update of a small layer, as both devices' `update_dense` take it. Its gradient comes in parts, which they add."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from kernels.buffers import Buffer, DenseCopies, Parameters, Workspace
from kernels.formulas import f32
from kernels.spec import Layer, Topology


class DenseScales(NamedTuple):
    """A scale of 0 stands for a float tensor, which is not rounded."""

    weight_scale: float
    weight_unit: float
    bias_scale: float
    bias_unit: float


class DenseUpdate:
    """It takes some of a layer's buckets. A factorizer counts as one bucket, which has the parts of them all."""

    def __init__(
        self,
        topology: Topology,
        layer: Layer,
        buckets: range,
        layers: Mapping[str, Parameters],
        copies: DenseCopies,
        work: Workspace,
        counting: Buffer,
    ) -> None:
        """`counting` holds the numbers from 0 on, up to the most buckets."""
        owner = next(each for each in topology.small_layers if each.name == (layer.shared_by or layer.name))
        size, (rows, outputs), shared = math.prod(layer.padded), layer.padded, topology.factorizer_of(layer)
        self.buckets, self.span = buckets, owner.shape[0] if layer.shared_by else 1
        # The head and CUDA's L1 leave a part for each group, and the others one for each bucket.
        self.is_l1, self.is_psqt, self.counting = owner is topology.dense_layers[0], not owner.biases, counting
        first_bias = live = size if self.is_psqt else size - outputs
        if self.is_psqt:
            self.parts = work.psqt_gradient[topology.small_starts[owner.name] - topology.psqt_span.start :]
            stride = size
        elif self.is_l1:
            # With one perspective, the kernels still sum the other's gradient. Its weights must stay zero.
            self.parts, stride, live = work.l1_parts, size, (rows - 1) * outputs * topology.perspectives // 2
        else:
            first_part = topology.part_starts[topology.dense_layers.index(owner) - 1]
            self.parts, stride = work.head_parts[first_part:], topology.part_starts[-1]
        self.sizes = size, live, first_bias, stride, shared is not None

        own = slice(buckets.start * size, buckets.stop * size)
        self.buffers = (
            *(buffer[own] for buffer in layers[layer.name].stepped),
            *(buffer[topology.small_starts[layer.name] :][own] for buffer in copies),
            layers[(shared or layer).name].weights,
        )
        tensors = layer.weights, layer.biases or layer.weights
        scales = (0 if each.quantization.is_float else each.quantization.scale for each in tensors)
        self.scales = DenseScales(*(f32(each) for scale in scales for each in (scale, scale and 1 / scale)))
