"""The `.bin` of bullet and of most engines, which only its architecture tells from any other file."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers.literal_header import stretches
from cudatrainer.nets.containers.sizes import at_the_files_width, has_size_of_a_net, size_of, unpadded_size
from cudatrainer.nets.layout import Container, Found, c_expectation
from cudatrainer.support.text import printable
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
class Plain(Container):
    suffix, keys, tells_kind = ".bin", ("compression",), False
    entries: tuple[str, ...] = ()  # of a header that the architecture file spells out

    @classmethod
    def described(cls, header: object, file: Section) -> Self | None:
        return cls(tuple(header or ())) if isinstance(header, list | None) else None

    @property
    def title(self) -> str:
        return f"packed net, {'with its own' if self.entries else 'no'} header"

    def begins(self, head: bytes) -> bool:
        return False

    def _name_in(self, path: Path, file: BinaryIO, width: int) -> bytes | None:
        name = None
        for entry, expected, is_name in stretches(self.entries, width):
            place, found = file.tell(), file.read(len(expected))
            if is_name:
                name = found[1 : 1 + found[0]]
            elif found != expected:
                raise TrainerError(
                    f"{path}: it is damaged, or another network: at byte {place} its header has {found.hex(' ')}, "
                    f"where `{printable(entry)}` gives {expected.hex(' ')}"
                )
        return name

    def identify(
        self, path: Path, file: BinaryIO, asked: Architecture | None, presets: Sequence[Architecture]
    ) -> Found:
        assert asked
        if not has_size_of_a_net(asked, size := size_of(file)) and (explanation := _explain_size(asked, size)):
            raise TrainerError(f"{path}: {explanation}")
        found = at_the_files_width(path, asked, size)
        return Found(found, self, self._name_in(path, file, found.width))

    def header(self, topology: Topology, description: bytes | None = None) -> bytes:
        return b"".join(each.content for each in stretches(self.entries, topology.width, description))

    def c_header_reader(self, topology: Topology) -> Iterator[str]:
        for _, content, is_name in stretches(self.entries, topology.width):
            yield f"NNUE_SKIP({len(content)}); /* the net's name */" if is_name else c_expectation(content)
