"""Where an engine's file keeps each tensor. One description serves for reading, for writing and for the size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernels.buffers import Number
from kernels.spec import Tensor, Topology


@dataclass(frozen=True)
class Field:
    """A tensor, in the type of its quantization, as [variant][input / run][output][input in the run].

    So a run of 1 is [input][output], and a run of all the inputs, which None stands for, is [output][input].
    """

    tensor: str
    run: int | None = 1


class Part(NamedTuple):
    """A stretch of the file: some variants of one tensor, and the padding after them."""

    tensor: Tensor
    variants: slice
    shape: tuple[int, int, int, int]  # as stored
    padding: int = 0

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.tensor.quantization.dtype).newbyteorder("<")

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize + self.padding

    def within(self, whole: NDArray[Number]) -> NDArray[Number]:
        """This part of the whole tensor's array, as a view in the order of the file."""
        variants, runs, outputs, run = self.shape
        return whole[self.variants].reshape(variants, runs, run, outputs).swapaxes(2, 3)


@dataclass(frozen=True)
class Layout:
    """What follows the header: the `shared` fields, and then those of each variant in turn. Each lot is padded."""

    version: int | None  # in a .pnn's header; None for a file that has no header
    shared: tuple[Field, ...]
    per_variant: tuple[Field, ...] = ()
    alignment: int = 64

    def parts(self, topology: Topology) -> Iterator[Part]:
        yield from self._padded(topology, self.shared, slice(None))
        for variant in range(topology.variants) if self.per_variant else ():
            yield from self._padded(topology, self.per_variant, slice(variant, variant + 1))

    def _padded(self, topology: Topology, fields: Sequence[Field], variants: slice) -> list[Part]:
        tensors, parts = {tensor.name: tensor for tensor in topology.packed_tensors}, []
        for each in fields:
            all_variants, inputs, outputs = tensors[each.tensor].shape
            count, run = len(range(all_variants)[variants]), each.run or inputs
            parts.append(Part(tensors[each.tensor], variants, (count, inputs // run, outputs, run)))
        padding = -sum(part.bytes for part in parts) % self.alignment
        return [*parts[:-1], parts[-1]._replace(padding=padding)]
