"""Caissa's checkpoint, followed by a trailer that Caissa ignores."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.atomic import atomic_write
from cudatrainer.model import LayerState, Model
from kernels.common import MAX_WIDTH, SPECS, TILE, Layers, Shape

MAGIC = b"PKCC"  # 0x43434B50
VERSION = 1
HEADER = struct.Struct("<4sIIIQ")  # magic, version, layers, 0, positions
LAYER_HEADER = struct.Struct("<IIIIQ")  # inputs, outputs, variants, 0, steps

TRAILER_MAGIC = b"CUDATRNR"
TRAILER_VERSION = 1
TRAILER_HEAD = struct.Struct("<8sII")  # magic, version, bytes of JSON
TRAILER_FOOT = struct.Struct("<I8s")  # CRC-32 of all that comes before, magic
MAX_TRAILER = 1 << 24


@dataclass
class Checkpoint:
    model: Model
    positions: int
    run: dict[str, Any] | None = None  # the trailer's content; None in a file from Caissa


class Summary(NamedTuple):
    """What a checkpoint says of itself, before its checksum is verified."""

    shape: Shape
    positions: int
    run: dict[str, Any] | None
    checksum: int | None
    foreign_bytes: int  # after L3, and not a trailer of ours


def check_finite(path: Path, model: Model, problem: str) -> None:
    for spec, layer in zip(SPECS, model, strict=True):
        extremes = [extreme for array in layer.arrays for extreme in (array.min(), array.max())]
        if not np.isfinite(extremes).all() or layer.second_moments.min() < 0:
            raise TrainerError(f"{path}: {problem}: {spec.name} holds NaN, infinite or impossible values")


def _pieces(checkpoint: Checkpoint) -> Iterator[bytes | memoryview]:
    yield HEADER.pack(MAGIC, VERSION, len(SPECS), 0, checkpoint.positions)
    for layer in checkpoint.model:
        variants, rows, outputs = layer.weights.shape
        yield LAYER_HEADER.pack(rows - 1, outputs, variants, 0, layer.steps)
        yield from (np.ascontiguousarray(array, "<f4").data for array in layer.arrays)
    if checkpoint.run is not None:
        content = json.dumps(checkpoint.run, sort_keys=True).encode()
        yield TRAILER_HEAD.pack(TRAILER_MAGIC, TRAILER_VERSION, len(content)) + content


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    check_finite(path, checkpoint.model, "not saved")
    checksum = 0
    with atomic_write(path) as file:
        for piece in _pieces(checkpoint):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        if checkpoint.run is not None:
            file.write(TRAILER_FOOT.pack(checksum, TRAILER_MAGIC))


def _read_header(path: Path, file: BinaryIO, size: int) -> tuple[Shape, int]:
    """Checks every layer's header against the file's size, and leaves the file just after L3."""
    truncated = TrainerError(f"{path}: the checkpoint is truncated ({size} bytes)")
    head = file.read(HEADER.size + LAYER_HEADER.size)
    if not head.startswith(MAGIC[: len(head)]):
        raise TrainerError(f"{path}: not a Caissa checkpoint (.ckpt)")
    if len(head) < HEADER.size + LAYER_HEADER.size:
        raise truncated
    _, version, layers, _, positions = HEADER.unpack_from(head)
    if version != VERSION:
        raise TrainerError(f"{path}: unsupported checkpoint version {version}; version {VERSION} loads")
    shape = Shape(LAYER_HEADER.unpack_from(head, HEADER.size)[1])
    if layers != len(SPECS) or shape.width % TILE or not 0 < shape.width <= MAX_WIDTH:
        raise TrainerError(f"{path}: damaged, or another network: {layers} layers, {shape.width} wide")
    file.seek(HEADER.size)
    for spec, (variants, rows, outputs) in zip(SPECS, shape.layers, strict=True):
        if len(head := file.read(LAYER_HEADER.size)) < LAYER_HEADER.size:
            raise truncated
        if (found := LAYER_HEADER.unpack(head)[:3]) != (rows - 1, outputs, variants):
            raise TrainerError(f"{path}: damaged, or another network: {spec.name} is {' x '.join(map(str, found))}")
        if file.seek(3 * 4 * variants * rows * outputs, os.SEEK_CUR) > size:
            raise truncated
    return shape, positions


def _read_summary(path: Path, file: BinaryIO) -> Summary:
    size = os.fstat(file.fileno()).st_size
    shape, positions = _read_header(path, file, size)
    following = size - file.tell()
    tail = file.read(min(following, MAX_TRAILER))
    # With a magic at both ends, no cut and no flipped bit can pass a trailer off as foreign bytes.
    if not tail or not (tail.startswith(TRAILER_MAGIC[: len(tail)]) or tail.endswith(TRAILER_MAGIC)):
        return Summary(shape, positions, None, None, following)
    try:
        magic, version, length = TRAILER_HEAD.unpack_from(tail)
        if magic == TRAILER_MAGIC and version != TRAILER_VERSION:
            raise TrainerError(f"{path}: unsupported trailer version {version}: damaged, or from a newer cudatrainer")
        checksum, end_magic = TRAILER_FOOT.unpack(tail[TRAILER_HEAD.size + length :])
        run = json.loads(tail[TRAILER_HEAD.size : TRAILER_HEAD.size + length])
        if magic == end_magic == TRAILER_MAGIC and isinstance(run, dict):
            return Summary(shape, positions, run, checksum, 0)
    except (struct.error, ValueError, RecursionError):
        pass
    raise TrainerError(f"{path}: the checkpoint's trailer is truncated or damaged")


def read_summary(path: Path) -> Summary:
    with file_errors(path, "read the checkpoint"), open(path, "rb") as file:
        return _read_summary(path, file)


def read_checkpoint(path: Path) -> Checkpoint:
    with file_errors(path, "read the checkpoint"), open(path, "rb") as file:
        summary = _read_summary(path, file)
        file.seek(0)
        checksum = zlib.crc32(file.read(HEADER.size))
        layers = []
        for size in summary.shape.layers:
            head = file.read(LAYER_HEADER.size)
            checksum = zlib.crc32(head, checksum)
            weights, firsts, seconds = (np.empty(size, "<f4") for _ in range(3))
            for array in (weights, firsts, seconds):
                file.readinto(array.data)
                checksum = zlib.crc32(array.data, checksum)
            layers.append(LayerState(weights, firsts, seconds, LAYER_HEADER.unpack(head)[4]))
        if summary.run is not None and zlib.crc32(file.read()[: -TRAILER_FOOT.size], checksum) != summary.checksum:
            raise TrainerError(f"{path}: the checkpoint is damaged: its checksum does not match")
    model = Layers(*layers)
    check_finite(path, model, "the checkpoint is damaged")
    return Checkpoint(model, summary.positions, summary.run)
