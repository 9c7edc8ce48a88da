"""Where an engine's file keeps each tensor. One description serves for reading, for writing and for the size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.support.yaml_text import Section
from kernels.buffers import Number
from kernels.inputs import ROW_ORDERS
from kernels.spec import Tensor, Topology

if TYPE_CHECKING:
    from cudatrainer.nets.architecture import Architecture

LEB128, ZSTD = "leb128", "zstd"
LEB128_MAGIC = b"COMPRESSED_LEB128"  # of a block


class Found(NamedTuple):
    """What a file's header has told."""

    architecture: "Architecture"
    container: "Container"  # the file's own, which may be an older version than the architecture's
    description: bytes | None = None


class Container(ABC):
    """A kind of net file: all that it has besides the tensors. `containers/` has the kinds, as frozen dataclasses."""

    suffix: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()  # under `file`, besides `header`
    tells_kind: ClassVar = True  # by its first bytes, to a reader that has no architecture
    tells_width: ClassVar = False  # otherwise the file's size must, so it can have no compressed blocks

    @classmethod
    @abstractmethod
    def described(cls, header: object, file: Section) -> Self | None:
        """The container of an architecture file that has this `header`, if it is of this kind."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    def checks_padding(self) -> bool:
        return False

    @abstractmethod
    def begins(self, head: bytes) -> bool:
        """Whether a file with these first four bytes is of this kind."""

    @abstractmethod
    def identify(
        self, path: Path, file: BinaryIO, asked: "Architecture | None", presets: Sequence["Architecture"]
    ) -> Found:
        """Reads the header. `asked` counts if it fits, and otherwise a preset."""

    @abstractmethod
    def header(self, topology: Topology, description: bytes | None = None) -> bytes: ...

    def bucket_header(self, topology: Topology) -> bytes:
        """What comes before each output bucket's own tensors."""
        return b""

    @abstractmethod
    def c_header_reader(self, topology: Topology) -> Iterator[str]:
        """The statements with which the C header's loader checks and passes the file's header."""


def c_expectation(content: bytes) -> str:
    return 'NNUE_EXPECT("{}");'.format("".join(f"\\{byte:03o}" for byte in content))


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
    row_order: str | None = None  # of FT's rows, if they are not in the trainer's
    input_multiple: int = 1  # the inputs are filled up to this with zeros
    is_compressed: bool = False  # as a block of LEB128
    joins_block: bool = False  # whether that is the block of the field before it


class Part(NamedTuple):
    """A stretch of the file: some output buckets of one tensor, and the padding after them."""

    tensor: Tensor
    field: Field
    output_buckets: slice
    shape: tuple[int, int, int, int]  # output buckets, runs, outputs, and inputs in a run
    rows_in_memory: NDArray[np.int64] | None  # of its row order
    padding: int = 0

    @property
    def file_type(self) -> str:
        return self.field.file_type or self.tensor.quantization.dtype

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.file_type).newbyteorder("<")

    @property
    def is_rounded_on_loading(self) -> bool:
        """Whether the file has floats, and the engine makes its integers of them."""
        return self.file_type == "float32" and not self.tensor.quantization.is_float

    @property
    def bytes(self) -> int:
        """Before any compression."""
        return math.prod(self.shape) * self.dtype.itemsize + self.padding

    def _own(self, whole: NDArray[Number]) -> NDArray[Number]:
        """The king buckets of PSQT are so many more rows."""
        return whole[self.output_buckets].reshape(self.shape[0], -1, self.shape[2])

    def taken_from(self, whole: NDArray[Number]) -> NDArray[Number]:
        """This part of the whole tensor's array, in the order of the file."""
        (output_buckets, runs, outputs, run), own = self.shape, self._own(whole)
        if self.rows_in_memory is not None:
            own = own.take(self.rows_in_memory[0], axis=1)
        if spare := runs * run - own.shape[1]:
            own = np.pad(own, [(0, 0), (0, spare), (0, 0)])
        in_runs = own.reshape(output_buckets, runs, run, outputs).swapaxes(2, 3)
        return in_runs.swapaxes(0, 1) if self.field.output_buckets_inside else in_runs

    def put_into(self, whole: np.ndarray, values: np.ndarray) -> None:
        """The other way round."""
        (output_buckets, runs, outputs, run), own = self.shape, self._own(whole)
        is_inside = self.field.output_buckets_inside
        in_runs = values.reshape(runs, -1, outputs, run).swapaxes(0, 1) if is_inside else values.reshape(self.shape)
        by_input = in_runs.swapaxes(2, 3).reshape(output_buckets, -1, outputs)
        if self.rows_in_memory is None:
            own[...] = by_input[:, : own.shape[1]]
        else:
            written, second = self.rows_in_memory
            own[:, written], own[:, second[second != written]] = by_input, by_input[:, second != written]


@dataclass(frozen=True)
class Layout:
    """What follows the header: the `shared` fields, and then each output bucket's in turn. Each lot is padded."""

    container: Container
    shared: tuple[Field, ...]
    per_output_bucket: tuple[Field, ...] = ()
    alignment: int = 64
    padding: bytes = b"\0"  # repeated
    compression: str | None = None  # of the whole file

    @property
    def suffix(self) -> str:
        return self.container.suffix

    @property
    def fields(self) -> tuple[Field, ...]:
        return *self.shared, *self.per_output_bucket

    @property
    def has_blocks(self) -> bool:
        return any(field.is_compressed for field in self.fields)

    def lots(self, topology: Topology) -> Iterator[tuple[bytes, list[Part]]]:
        """Each with the bytes that come before its parts."""
        yield b"", self._padded(topology, self.shared, slice(None))
        for bucket in range(topology.output_buckets) if self.per_output_bucket else ():
            own = self._padded(topology, self.per_output_bucket, slice(bucket, bucket + 1))
            yield self.container.bucket_header(topology), own

    def parts(self, topology: Topology) -> Iterator[Part]:
        return (part for _, parts in self.lots(topology) for part in parts)

    def size(self, topology: Topology) -> int:
        """That of the whole file, before any compression."""
        lots = (len(before) + sum(part.bytes for part in parts) for before, parts in self.lots(topology))
        return len(self.container.header(topology)) + sum(lots)

    def _padded(self, topology: Topology, fields: Sequence[Field], buckets: slice) -> list[Part]:
        tensors, parts = {tensor.name: tensor for tensor in topology.packed_tensors}, []
        for field in fields:
            tensor = tensors[field.tensor]
            count, inputs, outputs = tensor.shape
            if any(tensor is layer.weights for layer in topology.psqt_layers):
                count, inputs = 1, count * inputs
            rows = ROW_ORDERS[field.row_order].rows_in_memory(topology.ft) if field.row_order else None
            inputs = inputs + -inputs % field.input_multiple if rows is None else rows.shape[1]
            run = field.run or inputs
            parts.append(Part(tensor, field, buckets, (len(range(count)[buckets]), inputs // run, outputs, run), rows))
        padding = -sum(part.bytes for part in parts) % self.alignment
        return [*parts[:-1], parts[-1]._replace(padding=padding)]
