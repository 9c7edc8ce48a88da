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
    With `variants_inside`, the variant comes second instead.
    """

    tensor: str
    run: int | None = 1
    variants_inside: bool = False


class Part(NamedTuple):
    """A stretch of the file: some variants of one tensor, and the padding after them."""

    tensor: Tensor
    variants: slice
    shape: tuple[int, int, int, int]  # variants, runs, outputs, and inputs in a run
    variants_inside: bool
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
        by_variant = whole[self.variants].reshape(variants, runs, run, outputs).swapaxes(2, 3)
        return by_variant.swapaxes(0, 1) if self.variants_inside else by_variant


@dataclass(frozen=True)
class Layout:
    """What follows the header: the `shared` fields, and then those of each variant in turn. Each lot is padded."""

    version: int | None  # in a .pnn's header; None for a file that has no header
    shared: tuple[Field, ...]
    per_variant: tuple[Field, ...] = ()
    alignment: int = 64
    padding: bytes = b"\0"  # repeated

    @property
    def suffix(self) -> str:
        return ".bin" if self.version is None else ".pnn"

    def parts(self, topology: Topology) -> Iterator[Part]:
        yield from self._padded(topology, self.shared, slice(None))
        for variant in range(topology.variants) if self.per_variant else ():
            yield from self._padded(topology, self.per_variant, slice(variant, variant + 1))

    def _padded(self, topology: Topology, fields: Sequence[Field], variants: slice) -> list[Part]:
        tensors, parts = {tensor.name: tensor for tensor in topology.packed_tensors}, []
        for each in fields:
            all_variants, inputs, outputs = tensors[each.tensor].shape
            count, run = len(range(all_variants)[variants]), each.run or inputs
            shape = count, inputs // run, outputs, run
            parts.append(Part(tensors[each.tensor], variants, shape, each.variants_inside))
        padding = -sum(part.bytes for part in parts) % self.alignment
        return [*parts[:-1], parts[-1]._replace(padding=padding)]
