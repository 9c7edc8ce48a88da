"""The `.bin` of bullet and of most engines, which holds nothing but the tensors."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers.sizes import at_the_files_width, is_headerless_net, size_of, unpadded_size
from cudatrainer.nets.layout import Container, Found
from cudatrainer.support.yaml_text import Section
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE
from kernels.spec import Topology

CONCEIVABLE_WIDTHS = range(4, 2 * MAX_WIDTH + 1, 4)


def _width_with(size: int, architecture: Architecture) -> int | None:
    place = bisect.bisect_right(
        CONCEIVABLE_WIDTHS, size, key=lambda width: unpadded_size(architecture.with_width(width))
    )
    unpadded = unpadded_size(architecture.with_width(width := CONCEIVABLE_WIDTHS[place - 1]))
    return width if size in (unpadded, unpadded + -unpadded % 64) else None


def _explain_size(architecture: Architecture, size: int) -> str | None:
    """What a file may be, if its size is not that of any net of the architecture."""
    if width := _width_with(size, architecture):
        supported = f"a width must be a multiple of {WIDTH_MULTIPLE} up to {MAX_WIDTH}"
        return f"its size is that of {architecture.name} at width {width}, which is not supported: {supported}"
    if architecture.perspectives == 2 and (width := _width_with(size, replace(architecture, perspectives=1))):
        return f"its size is that of a net of one perspective at width {width}; give an --arch with `perspectives: 1`"
    return None


@dataclass(frozen=True)
class Headerless(Container):
    suffix, has_header = ".bin", False

    @classmethod
    def described(cls, header: str | int | None, file: Section) -> Self | None:
        return cls() if header is None else None

    @property
    def title(self) -> str:
        return "packed net, no header"

    def begins(self, head: bytes) -> bool:
        return False

    def identify(
        self, path: Path, file: BinaryIO, asked: Architecture | None, presets: Sequence[Architecture]
    ) -> Found:
        assert asked
        if not is_headerless_net(asked, size := size_of(file)) and (explanation := _explain_size(asked, size)):
            raise TrainerError(f"{path}: {explanation}")
        return Found(at_the_files_width(path, asked, size), self)

    def header(self, topology: Topology, description: bytes | None = None) -> bytes:
        return b""

    def c_header_reader(self, topology: Topology) -> Iterator[str]:
        yield from ()
