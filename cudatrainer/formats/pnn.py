"""The packed net that the engine loads: a header, and then the architecture's layout."""

import bisect
import os
import struct
from pathlib import Path

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import CAISSA_15, PRESETS
from cudatrainer.support.atomic import atomic_write
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE

MAGIC = b"NNSC"
HEADER = struct.Struct("<4sI56x")  # magic, version
FORMAT_14 = 14  # format 15 at one width
FORMAT_14_ARCHITECTURE = CAISSA_15.with_width(1024)
BY_VERSION = {preset.layout.version: preset for preset in PRESETS.values()}
assert len(BY_VERSION) == len(PRESETS), "two presets have one layout version"


def file_size(architecture: Architecture) -> int:
    return HEADER.size + sum(part.bytes for part in architecture.layout.parts(architecture.topology))


def write_net(path: Path, net: PackedNet, version: int | None = None) -> None:
    """`version` replaces the architecture's own in the header."""
    layout = net.architecture.layout
    with atomic_write(path) as file:
        file.write(HEADER.pack(MAGIC, version or layout.version))
        for part in layout.parts(net.architecture.topology):
            integers = part.within(net[part.tensor.name])
            stored = np.ascontiguousarray(integers, part.dtype)
            if stored.dtype != integers.dtype and (stored != integers).any():
                raise TrainerError(f"{path}: cannot pack the {part.tensor.name}: they do not fit {part.dtype}")
            file.write(stored.data)
            if part.padding:
                file.write(bytes(part.padding))


def _architecture(path: Path, header: bytes, size: int) -> Architecture:
    """The version names the preset. The header holds no width, so that follows from the size."""
    if not header.startswith(MAGIC[: len(header)]):
        raise TrainerError(f"{path}: not a packed net (.pnn)")
    if len(header) < HEADER.size:
        raise TrainerError(f"{path}: the net is truncated ({size} bytes)")
    version = HEADER.unpack(header)[1]
    if version == FORMAT_14:
        found = FORMAT_14_ARCHITECTURE
    elif preset := BY_VERSION.get(version):
        widths = range(WIDTH_MULTIPLE, MAX_WIDTH + 1, WIDTH_MULTIPLE)
        place = bisect.bisect_left(widths[:-1], size, key=lambda width: file_size(preset.with_width(width)))
        found = preset.with_width(widths[place])
    else:
        known = ", ".join(map(str, [FORMAT_14, *BY_VERSION]))
        raise TrainerError(f"{path}: unsupported net format version {version}; these load: {known}")
    if file_size(found) != size:
        raise TrainerError(f"{path}: the net is truncated or damaged: format {version} has no net of {size} bytes")
    return found


def read_net(path: Path) -> PackedNet:
    with file_errors(path, "read the net"), open(path, "rb") as file:
        architecture = _architecture(path, file.read(HEADER.size), os.fstat(file.fileno()).st_size)
        net = PackedNet.zeros(architecture)
        for part in architecture.layout.parts(architecture.topology):
            content = file.read(part.bytes - part.padding)
            # Only the padding shows a net that was cut to the size of a narrower one.
            if len(content) + file.read(part.padding).count(0) != part.bytes:
                raise TrainerError(f"{path}: the net is truncated or damaged: its padding is not zero")
            part.within(net[part.tensor.name])[...] = np.frombuffer(content, part.dtype).reshape(part.shape)
    return net


def read_version(path: Path) -> int:
    """Of a net that `read_net` accepts."""
    with file_errors(path, "read the net"), open(path, "rb") as file:
        return HEADER.unpack(file.read(HEADER.size))[1]
