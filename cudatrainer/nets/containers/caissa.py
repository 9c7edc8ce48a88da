"""Caissa's `.pnn`. The version in its header names the preset, and the width follows from the file's size."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers.sizes import at_the_files_width, fits_size, size_of
from cudatrainer.nets.layout import Container, Found, c_expectation
from cudatrainer.support.yaml_text import Section
from kernels.spec import Topology

MAGIC = b"NNSC"
HEADER = struct.Struct("<4sI4I4I24x")  # magic, version, and in format 12 each layer's inputs and then its buckets
FORMAT_12, FORMAT_15, FORMAT_18 = 12, 15, 18
FORMAT_14, FORMAT_14_WIDTH = 14, 1024  # it is format 15 at one width


@dataclass(frozen=True)
class Caissa(Container):
    suffix = ".pnn"
    version: int

    @classmethod
    def described(cls, header: object, file: Section) -> Self | None:
        return cls(header) if isinstance(header, int) else None

    @property
    def title(self) -> str:
        return f"packed net (.pnn), format {self.version}"

    @property
    def checks_padding(self) -> bool:
        """Where the header has no sizes, only the padding shows a net that was cut to the size of a narrower one."""
        return self.version != FORMAT_12

    def begins(self, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def identify(
        self, path: Path, file: BinaryIO, asked: Architecture | None, presets: Sequence[Architecture]
    ) -> Found:
        header, size = file.read(HEADER.size), size_of(file)
        if len(header) < HEADER.size:
            raise TrainerError(f"{path}: the net is truncated ({size} bytes)")
        own, known = Caissa(HEADER.unpack(header)[1]), {each.layout.container: each for each in presets}
        if asked and asked.layout.container == own:
            found = at_the_files_width(path, asked, size)
        elif own.version == FORMAT_14:
            if not fits_size(found := known[Caissa(FORMAT_15)].with_width(FORMAT_14_WIDTH), size):
                raise TrainerError(f"{path}: the net is truncated or damaged: format 14 has no net of {size} bytes")
        elif own in known:
            found = at_the_files_width(path, known[own], size)
        elif own.version == FORMAT_18:
            raise TrainerError(
                f"{path}: it is in Caissa's format 18, and where that keeps its threat table is not confirmed, so "
                "reading it could give a wrong net. An --arch file with `header: 18` can state the order"
            )
        else:
            versions = sorted([FORMAT_14, *(each.version for each in known if isinstance(each, Caissa))])
            raise TrainerError(
                f"{path}: unsupported net format version {own.version}; without an --arch file these load: "
                + ", ".join(map(str, versions))
            )
        if own.version == FORMAT_12 and HEADER.unpack(header) != HEADER.unpack(own.header(found.topology)):
            raise TrainerError(f"{path}: the net is truncated or damaged: its header does not fit its {size} bytes")
        return Found(found, own)

    def header(self, topology: Topology, description: bytes | None = None) -> bytes:
        sizes = [0] * 8
        for number, layer in enumerate(topology.layers[:4] if self.version == FORMAT_12 else ()):
            sizes[4 + number], sizes[number], _ = layer.weights.shape
        return HEADER.pack(MAGIC, self.version, *sizes)

    def c_header_reader(self, topology: Topology) -> Iterator[str]:
        yield f"{c_expectation(self.header(topology)[:8])} /* format {self.version} */"
        yield f"NNUE_SKIP({HEADER.size - 8});"
