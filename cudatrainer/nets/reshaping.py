"""One net from another: with some of its neurons or their order changed, or with more output buckets or inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.growth import Growth, output_bucket_sources, table_factor
from cudatrainer.nets.model import Model, PackedNet
from kernels.spec import Tensor

Net = TypeVar("Net", Model, PackedNet)


def _by_neuron(array: np.ndarray, axis: int, neurons: int) -> np.ndarray:
    """Splits an axis into [which column of the pair, or which side][neuron]."""
    return array.reshape(*array.shape[:axis], -1, neurons, *array.shape[axis + 1 :])


def _flattened(array: np.ndarray, axis: int) -> np.ndarray:
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])


def take_neurons(net: Net, chosen: NDArray[np.int64]) -> Net:
    """The net that has these of the accumulator's neurons, in this order."""
    neurons = net.architecture.topology.neurons

    def take(tensor: Tensor, array: np.ndarray) -> np.ndarray:
        if (axis := tensor.neuron_axis) is None:
            return array
        return _flattened(_by_neuron(array, axis, neurons).take(chosen, axis + 1), axis)

    return net.changed(net.architecture.with_width(net.architecture.width * len(chosen) // neurons), take)


def join_neurons(tensor: Tensor, arrays: Sequence[np.ndarray], neurons: int) -> np.ndarray:
    """One tensor of the net that has all the neurons of several, each of which has `neurons`."""
    if (axis := tensor.neuron_axis) is None:
        return arrays[0]
    return _flattened(np.concatenate([_by_neuron(array, axis, neurons) for array in arrays], axis + 1), axis)


def _function_of(architecture: Architecture) -> tuple[object, ...]:
    """What decides the evals of given floats, but for the output buckets and the listed tables."""
    shapes = [
        (tensor.name, tensor.shape[1:]) for tensor in replace(architecture, listed=(), psqt=None).topology.tensors
    ]
    return architecture.pieces.king_map, shapes, bool(architecture.psqt), architecture.wiring, architecture.eval_scale


def have_same_layers(first: Architecture, second: Architecture) -> bool:
    return _function_of(first) == _function_of(second.with_width(first.width))


def _packing_of(architecture: Architecture, with_ft: bool) -> list[tuple[str, float]]:
    layers = replace(architecture, listed=()).topology.layers[not with_ft :]  # a listed table's follows from FT's
    return [(tensor.quantization.dtype, tensor.quantization.scale) for each in layers for tensor in each.packed_tensors]


def upgraded(net: Net, preset: Architecture) -> Net:
    """The same net with its output buckets split, with inputs added, or stored otherwise. It may raise ValueError."""
    old = net.architecture
    new = preset.with_width(old.width).with_factorizer(old.topology.ft.is_factorized)
    if not have_same_layers(old, new):
        raise ValueError("their layers differ")
    for sources in (sorted(each) for each in output_bucket_sources(old, new) if len(each) > 1):
        raise ValueError(f"its output buckets {sources[0]} and {sources[1]} would have to become one")
    growth, keeps_scale = Growth(old, new), table_factor(old, new) == 1
    if isinstance(net, PackedNet) and _packing_of(old, keeps_scale) != _packing_of(new, keeps_scale):
        raise ValueError("their types or scales differ, which takes the checkpoint and not the packed net")
    return net.changed(new, growth.placed)
