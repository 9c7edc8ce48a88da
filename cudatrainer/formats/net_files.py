"""Reads and writes the packed net that an engine loads: its container's header, and then the architecture's layout."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cudatrainer.errors import OverflowingValue, TrainerError, file_errors
from cudatrainer.formats.bullet_state import read_raw
from cudatrainer.formats.compression import compressed, uncompressed
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.containers.sizes import has_size_of_a_net, size_of
from cudatrainer.nets.layout import LEB128_MAGIC, Container, Found, Part
from cudatrainer.nets.model import PackedNet, check_fits, pack
from cudatrainer.nets.presets import ADDED_FACTORIZER, PRESETS
from cudatrainer.support.atomic import atomic_write
from kernels.formulas import JUST_UNDER_HALF
from kernels.spec import Tensor

HEADERLESS_HINT = "any other net, such as bullet's or that of an engine in data/architectures/, needs its --arch"
MAGIC_BYTES = 4


def container_of(head: bytes, asked: Architecture | None = None) -> Container | None:
    """One of the kind that a file with these first bytes is, if it has a header."""
    containers = (each.layout.container for each in (asked, *PRESETS.values()) if each)
    return next((container for container in containers if container.begins(head)), None)


def is_told_by_header(architecture: Architecture) -> bool:
    """Whether its nets are read rightly with no word from outside."""
    return architecture.layout.container.tells_kind and architecture.name.removesuffix(ADDED_FACTORIZER) in PRESETS


def blocks_of(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """A compressed block may hold several parts. Any other part stands alone."""
    block = [parts[0]]
    for part in parts[1:]:
        if not part.field.joins_block:
            yield block
            block = []
        block.append(part)
    yield block


def _fit_their_type(values: np.ndarray, tensor: Tensor) -> bool:
    if values.dtype == tensor.quantization.dtype:
        return True
    limits = np.iinfo(tensor.quantization.dtype)
    return limits.min <= values.min() and values.max() <= limits.max


def _as_in_the_file(path: Path, net: PackedNet, part: Part) -> np.ndarray:
    values, quantization = part.taken_from(net[part.tensor.name]), part.tensor.quantization
    if not _fit_their_type(values, part.tensor):
        raise OverflowingValue(f"{path}: cannot pack the {part.tensor.name}: they do not fit {quantization.dtype}")
    return np.ascontiguousarray(values / quantization.scale if part.is_rounded_on_loading else values, part.dtype)


def _pieces(path: Path, net: PackedNet, container: Container) -> Iterator[bytes | memoryview]:
    from cudatrainer.formats import leb128  # it needs numba, for which no --help should wait

    layout, topology = net.architecture.layout, net.architecture.topology
    yield container.header(topology, net.description)
    for before, parts in layout.lots(topology):
        yield before
        for block in blocks_of(parts):
            tensors = [_as_in_the_file(path, net, part) for part in block]
            yield from leb128.block_of(tensors) if block[0].field.is_compressed else [tensors[0].data]
        yield (layout.padding * parts[-1].padding)[: parts[-1].padding]


def write_net(path: Path, net: PackedNet, container: Container | None = None) -> int:
    """Returns the file's CRC-32. The net must have passed `runs.probes.check_sums`."""
    checksum, layout = 0, net.architecture.layout
    with atomic_write(path) as file:
        for piece in compressed(path, _pieces(path, net, container or layout.container), layout.compression):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
    return checksum


@contextmanager
def _opened(path: Path, asked: Architecture | None) -> Iterator[tuple[BinaryIO, Found]]:
    """Gives the file's plain bytes, from the end of its header on."""
    file: BinaryIO
    with file_errors(path, "read the net"), open(path, "rb") as file:
        container = container_of(head := file.read(MAGIC_BYTES), asked)
        file.seek(0)
        if not container and asked and not asked.layout.container.tells_kind:
            container, file = asked.layout.container, uncompressed(path, file, asked)
        if not container and len(head) < MAGIC_BYTES:
            raise TrainerError(f"{path}: the net is truncated ({len(head)} bytes)")
        if not container:
            raise TrainerError(
                f"{path}: not a packed net (Caissa's .pnn, Stockfish's .nnue) of a known version; {HEADERLESS_HINT}"
            )
        yield file, container.identify(path, file, asked, list(PRESETS.values()))


def identify(path: Path, asked: Architecture | None = None) -> Found:
    with _opened(path, asked) as (_, found):
        return found


def may_be_plain_net(path: Path, architecture: Architecture | None) -> bool:
    """Whether the file fits, at some width, an architecture whose files do not tell their kind."""
    if not architecture or architecture.layout.container.tells_kind:
        return False
    if not architecture.layout.compression:
        return has_size_of_a_net(architecture, path.stat().st_size)
    with suppress(TrainerError):
        return identify(path, architecture).container == architecture.layout.container
    return False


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


def _take(path: Path, file: BinaryIO, count: int, part: Part) -> bytes:
    if file.tell() + count > size_of(file):
        raise TrainerError(f"{path}: the net is cut short: it ends in the {part.tensor.name}, at {size_of(file)} bytes")
    return file.read(count)


def _read_block(path: Path, file: BinaryIO, block: list[Part]) -> list[np.ndarray]:
    from cudatrainer.formats import leb128

    first = block[0]
    if not first.field.is_compressed:
        return [np.frombuffer(_take(path, file, first.bytes - first.padding, first), first.dtype)]
    magic, count = leb128.BLOCK_HEADER.unpack(_take(path, file, leb128.BLOCK_HEADER.size, first))
    if magic != LEB128_MAGIC:
        raise TrainerError(f"{path}: damaged, or another network: the {first.tensor.name} are not compressed")
    content = _take(path, file, count, first)
    tensors = [np.empty(math.prod(part.shape), part.dtype) for part in block]
    try:
        leb128.decode_into(content, tensors)
    except ValueError as error:
        raise TrainerError(f"{path}: the net is damaged: the block of the {first.tensor.name} {error}") from None
    return tensors


def read_net(path: Path, asked: Architecture | None = None) -> PackedNet:
    if asked and not asked.layout.container.tells_kind and (raw := read_raw(path, asked)):
        check_fits(raw.architecture.topology, raw.weights, path)
        return pack(raw)
    with _opened(path, asked) as (file, (architecture, container, description)):
        net, layout = replace(PackedNet.zeros(architecture), description=description), architecture.layout
        for before, parts in layout.lots(architecture.topology):
            if _take(path, file, len(before), parts[0]) != before:
                raise TrainerError(f"{path}: the net is damaged: the hash before the {parts[0].tensor.name} is wrong")
            for block in blocks_of(parts):
                for part, values in zip(block, _read_block(path, file, block), strict=True):
                    part.put_into(net[part.tensor.name], _as_the_engine_loads(path, part, values))
            if any(file.read(parts[-1].padding)) and container.checks_padding and not any(layout.padding):
                raise TrainerError(f"{path}: the net is truncated or damaged: its padding is not zero")
        if container.tells_kind and (excess := size_of(file) - file.tell()):
            raise TrainerError(f"{path}: the net is too long: it has {excess:,} byte(s) after its last tensor")
    return net
