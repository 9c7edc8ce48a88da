"""Whether two architectures read a file alike, and whether two sets of weights have one origin."""

import zlib
from collections.abc import Mapping

import numpy as np

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.layout import Part
from cudatrainer.nets.model import PackedNet
from kernels.spec import TILE, Topology

# Training leaves weights far more alike than this. Unrelated ones, or ones in another order, are near 0.
KIN_COSINE = 0.25
COMPARED_VALUES = 1 << 18


def _place_of(part: Part) -> tuple[object, ...]:
    """Orders that differ only along an axis of length 1 are the same."""
    places = np.arange(part.tensor.size, dtype=np.int32).reshape(part.tensor.shape)
    order = zlib.crc32(np.ascontiguousarray(part.taken_from(places)).data)
    return part.tensor.name, part.file_type, order, part.padding, part.field.is_compressed, part.field.joins_block


def _reading_of(architecture: Architecture) -> tuple[object, ...]:
    topology = architecture.with_width(TILE).topology
    tensors, (*parts, last) = topology.packed_tensors, architecture.layout.parts(topology)
    if not architecture.layout.container.tells_kind:  # such a file may end in any padding
        last = last._replace(padding=0)
    return (
        [(tensor.name, tensor.shape, tensor.quantization.dtype, tensor.quantization.scale) for tensor in tensors],
        (architecture.wiring, topology.l1_scales.shift, topology.input_sets),
        (
            architecture.pieces.king_map,
            architecture.output_bucket_table,
            architecture.eval_scale,
            architecture.eval_rule,
        ),
        [_place_of(part) for part in (*parts, last)],
        (architecture.layout.container, architecture.layout.compression),
    )


def read_alike(first: Architecture, second: Architecture) -> bool:
    """Whether a packed net has the same evals under both. Clips, starts and the factorizer count only in training."""
    return _reading_of(first) == _reading_of(second)


def have_one_file(net: PackedNet, other: PackedNet) -> bool:
    """Whether the first one's file could be the other's. It may leave out rows that no position uses."""
    parts = net.architecture.layout.parts(net.architecture.topology)
    pairs = ((part.taken_from(net[part.tensor.name]), part.taken_from(other[part.tensor.name])) for part in parts)
    return all(np.array_equal(*pair) for pair in pairs)


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    rows = slice(None, None, 1 + first.size // COMPARED_VALUES)
    one, other = (array[:, rows].astype(np.float64).ravel() for array in (first, second))
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


def are_kin(topology: Topology, first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    """Whether one may have been trained from the other. Runs that began with the same seed are kin too."""
    names = topology.table_layers[0].weights.name, topology.dense_layers[0].weights.name
    return all(_cosine(first[name], second[name]) > KIN_COSINE for name in names)
