"""Which topologies have kernels. Each limit comes from a register, a word or a block of shared memory that is full."""

import math
from collections.abc import Iterator

import numpy as np

from kernels.formulas import ACTIVATIONS
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Activation, Quantization, Topology

ACCUMULATOR_ONE = 255  # accumulators are kept clamped, as bytes
L1_OUTPUTS = 16
L2_OUTPUTS = 32
L2_WEIGHTS = L1_OUTPUTS * L2_OUTPUTS
L2_SIZE = L2_WEIGHTS + L2_OUTPUTS  # of one variant, with the biases
L3_SIZE = L2_OUTPUTS + 1
WIDTH_MULTIPLE = 32
MAX_WIDTH = 8192
MAX_BUCKETS = 32  # a block of CUDA's `update_ft` has eight warps, with four buckets each
MAX_VARIANTS = 16  # the CPU's `update_ft` keeps a tile of every variant's L1 weights on its stack


def _fits(quantization: Quantization, dtype: type[np.signedinteger]) -> bool:
    return round(quantization.clip * quantization.scale) <= np.iinfo(dtype).max


def unmet_needs(topology: Topology) -> Iterator[str]:
    """What the kernels need and the topology lacks."""
    ft, dense = topology.ft, topology.dense
    # A plan numbers a bucket's rows in 10 bits, and a feature list is one 64-byte line.
    if len(topology.tables) > 1 or ft.rows != ft.buckets * BUCKET_ROWS or ft.max_active != MAX_PIECES:
        yield f"one table, with {BUCKET_ROWS} rows a king bucket and {MAX_PIECES} active features at most"
    if ft.buckets > MAX_BUCKETS:
        yield f"at most {MAX_BUCKETS} king buckets"
    if not ft.factorizer:
        yield "the rows of a factorizer, which may be off"
    if not ft.biases or {(each.dtype, each.scale) for each in (ft.weights, ft.biases)} != {("int16", ACCUMULATOR_ONE)}:
        yield f"{ft.name} weights and biases of int16, at scale {ACCUMULATOR_ONE}"
    if topology.width % WIDTH_MULTIPLE or not 0 < topology.width <= MAX_WIDTH:
        yield f"a width that is a multiple of {WIDTH_MULTIPLE}, up to {MAX_WIDTH}"
    if topology.activation is not Activation.PAIRWISE:
        yield f"{Activation.PAIRWISE.value} after the accumulators"
    if topology.variants > MAX_VARIANTS:
        yield f"at most {MAX_VARIANTS} variants"
    if [layer.outputs for layer in dense] != [L1_OUTPUTS, L2_OUTPUTS, 1] or dense[-1].activation is not Activation.NONE:
        yield f"dense layers of {L1_OUTPUTS}, {L2_OUTPUTS} and 1 outputs, the last without an activation"
    if not _fits(dense[0].weights, np.int8):
        yield f"{dense[0].name} weights that fit int8"
    if any(np.dtype(tensor.quantization.dtype).kind != "i" for tensor in topology.tensors):
        yield "integers in every tensor of the engine's file"
    for layer in dense[:-1]:
        if layer.activation not in ACTIVATIONS:
            yield f"{' or '.join(known.value for known in ACTIVATIONS)} after {layer.name}"
        if not math.log2(layer.weights.scale).is_integer():
            yield f"a power of two as the scale of {layer.name} weights, since the engine divides by shifting"
