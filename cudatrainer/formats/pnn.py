"""The packed net that the engine loads: the architecture's layout, in a .pnn after a header."""

import bisect
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cudatrainer.errors import OverflowingValue, TrainerError, file_errors
from cudatrainer.formats.bullet_state import read_raw
from cudatrainer.formats.odd_sizes import explain_size
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.layout import Part
from cudatrainer.nets.model import PackedNet, check_fits, pack
from cudatrainer.nets.presets import ADDED_FACTORIZER, CAISSA_15, PRESETS
from cudatrainer.support.atomic import atomic_write
from kernels.formulas import JUST_UNDER_HALF
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE
from kernels.spec import Tensor

MAGIC = b"NNSC"
HEADERLESS_HINT = "a net without a header, such as bullet's, needs its --arch"
HEADER = struct.Struct("<4sI4I4I24x")  # magic, version, and in format 12 each layer's inputs and then its buckets
FORMAT_12, FORMAT_18 = 12, 18
FORMAT_14 = 14  # format 15 at one width
FORMAT_14_ARCHITECTURE = CAISSA_15.with_width(1024)
BY_VERSION = {preset.layout.version: preset for preset in PRESETS.values() if preset.layout.version}
WIDTHS = range(WIDTH_MULTIPLE, MAX_WIDTH + 1, WIDTH_MULTIPLE)


def header_of(architecture: Architecture, version: int | None = None) -> bytes:
    """`version` replaces the architecture's own."""
    if architecture.layout.version is None:
        return b""
    version, sizes = version or architecture.layout.version, [0] * 8
    for number, layer in enumerate(architecture.topology.layers[:4] if version == FORMAT_12 else ()):
        sizes[4 + number], sizes[number], _ = layer.weights.shape
    return HEADER.pack(MAGIC, version, *sizes)


def file_size(architecture: Architecture) -> int:
    return len(header_of(architecture)) + sum(part.bytes for part in architecture.layout.parts(architecture.topology))


def is_told_by_header(architecture: Architecture) -> bool:
    """Whether its nets are read rightly with no word from outside."""
    preset = BY_VERSION.get(architecture.layout.version or 0)
    return preset is not None and architecture.name in (preset.name, preset.name + ADDED_FACTORIZER)


def _fit_their_type(values: np.ndarray, tensor: Tensor) -> bool:
    if values.dtype == tensor.quantization.dtype:
        return True
    limits = np.iinfo(tensor.quantization.dtype)
    return limits.min <= values.min() and values.max() <= limits.max


def _pieces(path: Path, net: PackedNet, version: int | None) -> Iterator[bytes | memoryview]:
    layout = net.architecture.layout
    yield header_of(net.architecture, version)
    for part in layout.parts(net.architecture.topology):
        values = part.within(net[part.tensor.name])
        if not _fit_their_type(values, part.tensor):
            problem = f"they do not fit {part.tensor.quantization.dtype}"
            raise OverflowingValue(f"{path}: cannot pack the {part.tensor.name}: {problem}")
        scale = part.tensor.quantization.scale
        yield np.ascontiguousarray(values / scale if part.is_rounded_on_loading else values, part.dtype).data
        yield (layout.padding * part.padding)[: part.padding]


def write_net(path: Path, net: PackedNet, version: int | None = None) -> int:
    """Returns the file's CRC-32. The net must have passed `runs.probes.check_sums`."""
    checksum = 0
    with atomic_write(path) as file:
        for piece in _pieces(path, net, version):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
    return checksum


def nearest_widths(architecture: Architecture, size: int) -> list[Architecture]:
    """The architecture at the widths on either side of a file's size."""
    place = bisect.bisect_left(WIDTHS, size, key=lambda width: file_size(architecture.with_width(width)))
    return [architecture.with_width(width) for width in WIDTHS[max(place - 1, 0) : place + 1]]


def fits_size(architecture: Architecture, size: int) -> bool:
    """A file without a header may lack its last padding, or have up to 64 bytes of it, as bullet's versions differ."""
    if architecture.layout.version:
        return size == file_size(architecture)
    unpadded = file_size(architecture) - list(architecture.layout.parts(architecture.topology))[-1].padding
    return size in (file_size(architecture), unpadded, unpadded + -unpadded % 64)


def has_net_of_size(architecture: Architecture, size: int) -> bool:
    return any(fits_size(each, size) for each in nearest_widths(architecture, size))


def _at_the_files_width(path: Path, architecture: Architecture, size: int) -> Architecture:
    nearest = nearest_widths(architecture, size)
    for each in nearest:
        if fits_size(each, size):
            return each
    if architecture.layout.version is None and (explanation := explain_size(architecture, size)):
        raise TrainerError(f"{path}: {explanation}")
    sizes = " and ".join(f"width {each.width} has {file_size(each)}" for each in nearest)
    problem = "truncated, damaged or another network"
    raise TrainerError(f"{path}: the net is {problem}: {architecture.name} has no net of {size} bytes; {sizes}")


def _architecture(path: Path, header: bytes, size: int, asked: Architecture | None) -> Architecture:
    """The version names the preset, unless `asked` has that version too. The width follows from the size."""
    if not header.startswith(MAGIC) and asked and asked.layout.version is None:
        return _at_the_files_width(path, asked, size)
    if not header.startswith(MAGIC[: len(header)]):
        raise TrainerError(f"{path}: not a packed net (.pnn); {HEADERLESS_HINT}")
    if len(header) < HEADER.size:
        raise TrainerError(f"{path}: the net is truncated ({size} bytes)")
    version = HEADER.unpack(header)[1]
    if asked and asked.layout.version == version:
        found = _at_the_files_width(path, asked, size)
    elif version == FORMAT_14 and fits_size(FORMAT_14_ARCHITECTURE, size):
        found = FORMAT_14_ARCHITECTURE
    elif version == FORMAT_14:
        raise TrainerError(f"{path}: the net is truncated or damaged: format {version} has no net of {size} bytes")
    elif version in BY_VERSION:
        found = _at_the_files_width(path, BY_VERSION[version], size)
    elif version == FORMAT_18:
        raise TrainerError(
            f"{path}: it is in Caissa's format 18, and where that keeps its threat table is not confirmed, so reading "
            "it could give a wrong net. An --arch file with `header: 18` can state the order"
        )
    else:
        known = ", ".join(map(str, sorted([FORMAT_14, *BY_VERSION])))
        raise TrainerError(
            f"{path}: unsupported net format version {version}; without an --arch file these load: {known}"
        )
    if version == FORMAT_12 and HEADER.unpack(header) != HEADER.unpack(header_of(found)):
        raise TrainerError(f"{path}: the net is truncated or damaged: its header does not fit its {size} bytes")
    return found


def _as_the_engine_loads(path: Path, part: Part, values: np.ndarray) -> np.ndarray:
    name, quantization = part.tensor.name, part.tensor.quantization
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise TrainerError(f"{path}: damaged, or another network: NaN or infinite {name}")
    if part.is_rounded_on_loading:
        with np.errstate(over="ignore"):
            scaled = values * np.float32(quantization.scale)
        values = np.trunc(scaled + np.copysign(JUST_UNDER_HALF, scaled), dtype=np.float64)
    if not _fit_their_type(values, part.tensor):
        raise TrainerError(
            f"{path}: damaged, or another network: at their scale, the {name} do not fit {quantization.dtype}"
        )
    return values


def read_net(path: Path, asked: Architecture | None = None) -> PackedNet:
    if asked and asked.layout.version is None and (raw := read_raw(path, asked)):
        check_fits(raw.architecture.topology, raw.weights, path)
        return pack(raw)
    with file_errors(path, "read the net"), open(path, "rb") as file:
        architecture = _architecture(path, file.read(HEADER.size), os.fstat(file.fileno()).st_size, asked)
        net, layout = PackedNet.zeros(architecture), architecture.layout
        # Where the header has no sizes, only the padding shows a net that was cut to the size of a narrower one.
        checks_padding = layout.version not in (None, FORMAT_12) and not any(layout.padding)
        file.seek(len(header_of(architecture)))
        for part in layout.parts(architecture.topology):
            content, padding = file.read(part.bytes - part.padding), file.read(part.padding)
            if len(content) != part.bytes - part.padding or (checks_padding and padding != bytes(part.padding)):
                raise TrainerError(f"{path}: the net is truncated or damaged: its padding is not zero")
            place = part.within(net[part.tensor.name])
            place[...] = _as_the_engine_loads(path, part, np.frombuffer(content, part.dtype)).reshape(place.shape)
    return net


def read_version(path: Path) -> int:
    """The net must be one that `read_net` accepts."""
    with file_errors(path, "read the net"), open(path, "rb") as file:
        return HEADER.unpack(file.read(HEADER.size))[1]
