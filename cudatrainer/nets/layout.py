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
    """A tensor, as [output bucket][input / run][output][input in the run].

    So a run of 1 is [input][output], and a run of all the inputs, which None stands for, is [output][input].
    With `output_buckets_inside`, the output bucket comes second instead.
    """

    tensor: str
    run: int | None = 1
    output_buckets_inside: bool = False
    file_type: str | None = None  # if the file holds it in another type than that of its quantization


class Part(NamedTuple):
    """A stretch of the file: some output buckets of one tensor, and the padding after them."""

    tensor: Tensor
    output_buckets: slice
    shape: tuple[int, int, int, int]  # output buckets, runs, outputs, and inputs in a run
    output_buckets_inside: bool
    file_type: str
    padding: int = 0

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.file_type).newbyteorder("<")

    @property
    def is_rounded_on_loading(self) -> bool:
        """Whether the file has floats, and the engine makes its integers of them."""
        return self.file_type == "float32" and not self.tensor.quantization.is_float

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize + self.padding

    def within(self, whole: NDArray[Number]) -> NDArray[Number]:
        """This part of the whole tensor's array, as a view in the order of the file."""
        output_buckets, runs, outputs, run = self.shape
        by_output_bucket = whole[self.output_buckets].reshape(output_buckets, runs, run, outputs).swapaxes(2, 3)
        return by_output_bucket.swapaxes(0, 1) if self.output_buckets_inside else by_output_bucket


@dataclass(frozen=True)
class Layout:
    """What follows the header: the `shared` fields, and then each output bucket's in turn. Each lot is padded."""

    version: int | None  # in a .pnn's header; None for a file that has no header
    shared: tuple[Field, ...]
    per_output_bucket: tuple[Field, ...] = ()
    alignment: int = 64
    padding: bytes = b"\0"  # repeated

    @property
    def suffix(self) -> str:
        return ".bin" if self.version is None else ".pnn"

    def parts(self, topology: Topology) -> Iterator[Part]:
        yield from self._padded(topology, self.shared, slice(None))
        for output_bucket in range(topology.output_buckets) if self.per_output_bucket else ():
            yield from self._padded(topology, self.per_output_bucket, slice(output_bucket, output_bucket + 1))

    def _padded(self, topology: Topology, fields: Sequence[Field], output_buckets: slice) -> list[Part]:
        tensors, parts = {tensor.name: tensor for tensor in topology.packed_tensors}, []
        for each in fields:
            all_output_buckets, inputs, outputs = tensors[each.tensor].shape
            count, run = len(range(all_output_buckets)[output_buckets]), each.run or inputs
            shape, tensor = (count, inputs // run, outputs, run), tensors[each.tensor]
            parts.append(
                Part(
                    tensor,
                    output_buckets,
                    shape,
                    each.output_buckets_inside,
                    each.file_type or tensor.quantization.dtype,
                )
            )
        padding = -sum(part.bytes for part in parts) % self.alignment
        return [*parts[:-1], parts[-1]._replace(padding=padding)]
