"""The width of a net whose header does not tell it, which follows from the file's size."""

import bisect
import os
from pathlib import Path
from typing import BinaryIO

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE

WIDTHS = range(WIDTH_MULTIPLE, MAX_WIDTH + 1, WIDTH_MULTIPLE)


def size_of(file: BinaryIO) -> int:
    place, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(place)
    return size


def file_size(architecture: Architecture) -> int:
    return architecture.layout.size(architecture.topology)


def unpadded_size(architecture: Architecture) -> int:
    return file_size(architecture) - list(architecture.layout.parts(architecture.topology))[-1].padding


def _nearest_widths(architecture: Architecture, size: int) -> list[Architecture]:
    """The architecture at the widths on either side of a file's size."""
    place = bisect.bisect_left(WIDTHS, size, key=lambda width: file_size(architecture.with_width(width)))
    return [architecture.with_width(width) for width in WIDTHS[max(place - 1, 0) : place + 1]]


def fits_size(architecture: Architecture, size: int) -> bool:
    """A plain file may lack its last padding, or have up to 64 bytes of it, as bullet's versions differ."""
    if architecture.layout.container.tells_kind:
        return size == file_size(architecture)
    unpadded = unpadded_size(architecture)
    return size in (file_size(architecture), unpadded, unpadded + -unpadded % 64)


def has_size_of_a_net(architecture: Architecture, size: int) -> bool:
    """At some width."""
    return any(fits_size(each, size) for each in _nearest_widths(architecture, size))


def at_the_files_width(path: Path, architecture: Architecture, size: int) -> Architecture:
    nearest = _nearest_widths(architecture, size)
    for each in nearest:
        if fits_size(each, size):
            return each
    sizes = " and ".join(f"width {each.width} has {file_size(each)}" for each in nearest)
    if architecture not in nearest:
        sizes += f", and its own width of {architecture.width} has {file_size(architecture)}"
    problem = "truncated, damaged or another network"
    raise TrainerError(f"{path}: the net is {problem}: {architecture.name} has no net of {size} bytes; {sizes}")
