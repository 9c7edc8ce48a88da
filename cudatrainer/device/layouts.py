"""Translates between a layer's named tensors and the one buffer in which a device stacks their padded rows."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cudatrainer.nets.model import FloatArray, FloatTensors, PackedNet, Stored, dequantized, folded_pieces
from kernels.buffers import FtOrder
from kernels.spec import Layer, Tensor, Topology

Shape = tuple[int, ...]


class LayerLayout:
    """That of one layer, or of all the listed tables, which the kernels take as one."""

    def __init__(self, topology: Topology, layers: Sequence[Layer], ft_order: FtOrder | None) -> None:
        """`ft_order` is None for a small layer."""
        self.topology, self.layers, self._ft_order, self._width = topology, layers, ft_order, layers[0].padded[1]
        self.is_table, self.is_ft = ft_order is not None, layers[0] is topology.layers[0]
        self.tensors = [tensor for layer in layers for tensor in layer.tensors]
        self._packed_tensors = [tensor for layer in layers for tensor in layer.packed_tensors]
        self.float_size = self.quantized_size = sum(layer.padded_size for layer in layers)
        self.quantized_type = np.dtype(np.int32)
        if self.is_table:
            table, padding = (
                (topology.ft, topology.ft.padding) if self.is_ft else (topology.tables[1], topology.listed_starts[-1])
            )
            self.quantized_size, self.quantized_type = (padding + 1) * self._width, np.dtype(table.dtype)

    def _shapes(self, tensor: Tensor) -> tuple[Shape, Shape]:
        """Its own and the padded one, with the accumulator's neurons on an axis by themselves."""
        topology, (output_buckets, rows, outputs) = self.topology, tensor.shape
        neurons, padded = topology.neurons, topology.padded_neurons
        if tensor.neuron_axis == 2:
            others = output_buckets, rows, outputs // neurons
            return (*others, neurons), (*others, padded)
        if tensor.neuron_axis == 1:
            return (output_buckets, rows // neurons, neurons, outputs), (output_buckets, 2, padded, self._width)
        return tensor.shape, (output_buckets, rows, self._width)

    def _places(self, stack: np.ndarray, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        width = self._width
        if order := self._ft_order:
            order = order.of_listed_bytes if stack.dtype == np.int8 else order
            rows = order.rows_of(stack, width, self.topology.is_paired)[np.newaxis]
        else:
            rows = stack.reshape(self.layers[0].shape[0], -1, width)
        for tensor in tensors:
            count = math.prod(self._shapes(tensor)[1][1:]) // width
            yield tensor, rows[:, :count]
            rows = rows[:, count:]

    def _padded(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        """The array may have only some of a table's rows."""
        own, padded = self._shapes(tensor)
        if own == padded:
            return array
        spare = [(0, wanted - size) for size, wanted in zip(own, padded, strict=True)]
        return np.pad(array.reshape(own[0], -1, *own[2:]), spare)

    def _unpadded(self, tensor: Tensor, place: np.ndarray) -> np.ndarray:
        own, padded = self._shapes(tensor)
        return place.reshape(padded)[tuple(map(slice, own))].reshape(tensor.shape)

    def _filled(self, stack: np.ndarray, tensors: Sequence[Tensor], arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        for tensor, place in self._places(stack, tensors):
            place[...] = self._padded(tensor, arrays[tensor.name]).reshape(place.shape)
        return stack

    def stack_floats(self, arrays: FloatTensors) -> FloatArray:
        return self._filled(np.empty(self.float_size, np.float32), self.tensors, arrays)

    def stack_quantized(self, net: PackedNet) -> Stored:
        tensors = self._packed_tensors
        arrays = {t.name: net[t.name].view(np.int32) if t.quantization.is_float else net[t.name] for t in tensors}
        return self._filled(np.zeros(self.quantized_size, self.quantized_type), tensors, arrays)

    def stack_rounded(self, net: PackedNet) -> FloatArray:
        arrays = {each.name: dequantized(net[each.name], each.quantization) for each in self._packed_tensors}
        return self._filled(np.zeros(self.quantized_size, np.float32), self._packed_tensors, arrays)

    def stack_folded(self, weights: FloatTensors) -> FloatArray:
        """As the quantized copy, but in unrounded floats."""
        stack = np.zeros(self.quantized_size, np.float32)
        places = dict(self._places(stack, self._packed_tensors))
        for tensor, rows, values in folded_pieces(self.topology, weights, self.layers):
            places[tensor][:, rows] = self._padded(tensor, values).reshape(places[tensor][:, rows].shape)
        return stack

    def unstack_floats(self, stack: FloatArray) -> FloatTensors:
        return {t.name: self._unpadded(t, place) for t, place in self._places(stack, self.tensors)}

    def unstack_quantized(self, stack: Stored) -> dict[str, Stored]:
        arrays = {t: self._unpadded(t, place) for t, place in self._places(stack, self._packed_tensors)}
        return {t.name: array.view(np.float32) if t.quantization.is_float else array for t, array in arrays.items()}


def layer_layouts(topology: Topology, ft_order: FtOrder) -> list[LayerLayout]:
    tables = filter(None, (topology.table_layers[:1], topology.table_layers[1:]))
    small = (LayerLayout(topology, [layer], None) for layer in topology.small_layers)
    return [*(LayerLayout(topology, layers, ft_order) for layers in tables), *small]
