"""Caissa's checkpoint, followed by a trailer that Caissa ignores."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import AVERAGE, EXTRAS, FloatArray, Model
from cudatrainer.nets.presets import CAISSA_15, PRESETS, architecture_spelled
from cudatrainer.support.atomic import atomic_write
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE
from kernels.spec import Layer

MAGIC = b"PKCC"  # 0x43434B50
VERSION = 1
HEADER = struct.Struct("<4sIIIQ")  # magic, version, layers, 0, positions
LAYER_HEADER = struct.Struct("<IIIIQ")  # inputs, outputs, output buckets, 0, steps

TRAILER_MAGIC = b"CUDATRNR"
TRAILER_VERSION = 1
# This version has further copies of the weights between its JSON and its foot. It is written only if there are any.
EXTRAS_VERSION = 2
TRAILER_HEAD = struct.Struct("<8sII")  # magic, version, bytes of JSON
TRAILER_FOOT = struct.Struct("<I8s")  # CRC-32 of all that comes before, magic
MAX_TRAILER = 1 << 24
MAX_LAYERS = 16
MAX_COUNTER = 1 << 62  # of positions and steps, so that a run can add to them

Trailer: TypeAlias = dict[str, Any]  # JSON; runs/state.py gives it its meaning


@dataclass
class Checkpoint:
    model: Model
    positions: int
    run: Trailer | None = None  # None in a file from Caissa


class Summary(NamedTuple):
    """What a checkpoint says of itself, before its checksum is verified."""

    architecture: Architecture
    positions: int
    run: Trailer | None
    checksum: int | None
    foreign_bytes: int  # after the last layer, and not a trailer of ours
    extras: tuple[str, ...] = ()
    averaged: int = 0


def check_finite(path: Path, model: Model, problem: str) -> None:
    for tensor in model.architecture.topology.tensors:
        copies = *model.floats, *model.extras.values()
        extremes = [extreme(arrays[tensor.name]) for arrays in copies for extreme in (np.min, np.max)]
        if not np.isfinite(extremes).all() or model.second_moments[tensor.name].min() < 0:
            raise TrainerError(f"{path}: {problem}: NaN, infinite or impossible values in the {tensor.name}")


def verified(path: Path, checkpoint: Checkpoint) -> Checkpoint:
    """A file without a checksum can show its damage only in its values."""
    check_finite(path, checkpoint.model, "the checkpoint is damaged")
    counters = checkpoint.positions, checkpoint.model.averaged, *checkpoint.model.steps.values()
    if not all(type(counter) is int and 0 <= counter <= MAX_COUNTER for counter in counters):
        raise TrainerError(f"{path}: the checkpoint is damaged: its count of positions or steps is impossible")
    return checkpoint


def presets_of_width(width: int) -> list[Architecture]:
    is_possible = width % WIDTH_MULTIPLE == 0 and 0 < width <= MAX_WIDTH
    return [preset.with_width(width) for preset in PRESETS.values()] if is_possible else []


def candidates(path: Path, width: int, run: Trailer | None) -> list[Architecture]:
    """What a file may hold: the architecture that its trailer records. Without a trailer, any preset."""
    settings, presets = (run or {}).get("settings"), presets_of_width(width)
    if not presets or not isinstance(settings, dict):
        return presets
    spelled = str(settings.get("arch", CAISSA_15.name))
    try:
        recorded = architecture_spelled(spelled)
    except TrainerError:
        raise TrainerError(f"{path}: it says {spelled[:40]!r}: damaged, or from a newer cudatrainer") from None
    return [recorded.with_width(width).with_factorizer(settings.get("factorizer") is not False)]


def _sizes(layer: Layer) -> tuple[int, int, int]:
    """As a layer's header has them. Its last row, the biases, does not count as an input."""
    output_buckets, rows, outputs = layer.shape
    return rows - (layer.biases is not None), outputs, output_buckets


def is_told_by_shapes(architecture: Architecture) -> bool:
    """Whether a checkpoint without a trailer is read as that. Several of Stockfish's nets have the same shapes."""
    sizes, presets = list(map(_sizes, architecture.topology.layers)), presets_of_width(architecture.width)
    return architecture.name == next((p.name for p in presets if list(map(_sizes, p.topology.layers)) == sizes), None)


def _unused_biases(layer: Layer) -> list[FloatArray]:
    """In the file every layer has that row."""
    return [] if layer.biases else [np.zeros(layer.shape[2], np.float32)]


def _stretches(model: Model, layer: Layer) -> Iterator[FloatArray]:
    """A layer's floats in the order of the file, as views."""
    for arrays in model.floats:
        for output_bucket in range(layer.shape[0]):
            yield from (arrays[tensor.name][output_bucket] for tensor in layer.tensors)
            yield from _unused_biases(layer)


def _extra_stretches(model: Model) -> Iterator[FloatArray]:
    for _, arrays in sorted(model.extras.items()):
        for layer in model.architecture.topology.layers:
            yield from (*(arrays[tensor.name] for tensor in layer.tensors), *_unused_biases(layer) * layer.shape[0])


def _pieces(checkpoint: Checkpoint) -> Iterator[bytes | memoryview]:
    model = checkpoint.model
    layers = model.architecture.topology.layers
    yield HEADER.pack(MAGIC, VERSION, len(layers), 0, checkpoint.positions)
    for layer in layers:
        yield LAYER_HEADER.pack(*_sizes(layer), 0, model.steps[layer.name])
        yield from (np.ascontiguousarray(stretch, "<f4").data for stretch in _stretches(model, layer))
    if checkpoint.run is not None:
        version, described = TRAILER_VERSION, checkpoint.run
        if model.extras:
            version = EXTRAS_VERSION
            described = {"run": checkpoint.run, "extras": sorted(model.extras), "averaged": model.averaged}
        content = json.dumps(described, sort_keys=True).encode()
        yield TRAILER_HEAD.pack(TRAILER_MAGIC, version, len(content)) + content
        yield from (np.ascontiguousarray(stretch, "<f4").data for stretch in _extra_stretches(model))


@contextmanager
def writing_checkpoint(path: Path, checkpoint: Checkpoint) -> Iterator[BinaryIO]:
    """The file is whole when the block begins, and gets its name when it ends."""
    check_finite(path, checkpoint.model, "not saved")
    checksum = 0
    with atomic_write(path) as file:
        for piece in _pieces(checkpoint):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        if checkpoint.run is not None:
            file.write(TRAILER_FOOT.pack(checksum, TRAILER_MAGIC))
        file.flush()
        yield file


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with writing_checkpoint(path, checkpoint):
        pass


def _read_header(path: Path, file: BinaryIO, size: int) -> tuple[list[tuple[int, int, int]], int]:
    """Each layer's sizes, and the positions. It leaves the file just after the last layer."""
    truncated = TrainerError(f"{path}: the checkpoint is truncated ({size} bytes), or damaged")
    head = file.read(HEADER.size)
    if not head.startswith(MAGIC[: len(head)]):
        raise TrainerError(f"{path}: not a Caissa checkpoint (.ckpt)")
    if len(head) < HEADER.size:
        raise truncated
    _, version, layers, _, positions = HEADER.unpack(head)
    if version != VERSION:
        raise TrainerError(f"{path}: unsupported checkpoint version {version}; version {VERSION} loads")
    if not 0 < layers <= MAX_LAYERS:
        raise TrainerError(f"{path}: damaged, or another network: {layers} layers")
    sizes = []
    for _ in range(layers):
        if len(head := file.read(LAYER_HEADER.size)) < LAYER_HEADER.size:
            raise truncated
        inputs, outputs, output_buckets = LAYER_HEADER.unpack(head)[:3]
        if (end := file.tell() + 3 * 4 * (inputs + 1) * outputs * output_buckets) > size:
            raise truncated
        file.seek(end)
        sizes.append((inputs, outputs, output_buckets))
    return sizes, positions


def _read_trailer(
    path: Path, file: BinaryIO, size: int, extra_bytes: int
) -> tuple[Trailer, int, tuple[str, ...], int] | None:
    """The run, the checksum, the extras and how many iterations are averaged. None if the `size` bytes are foreign."""
    tail = file.read(min(size, MAX_TRAILER))
    file.seek(-min(size, TRAILER_FOOT.size), os.SEEK_END)
    foot = file.read()
    # With a magic at both ends, no cut and no flipped bit can pass a trailer off as foreign bytes.
    if not tail or not (tail.startswith(TRAILER_MAGIC[: len(tail)]) or foot.endswith(TRAILER_MAGIC)):
        return None
    try:
        magic, version, length = TRAILER_HEAD.unpack_from(tail)
        if magic == TRAILER_MAGIC and version not in (TRAILER_VERSION, EXTRAS_VERSION):
            raise TrainerError(f"{path}: unsupported trailer version {version}: damaged, or from a newer cudatrainer")
        checksum, end_magic = TRAILER_FOOT.unpack(foot)
        run, extras, averaged = json.loads(tail[TRAILER_HEAD.size : TRAILER_HEAD.size + length]), [], 0
        if version == EXTRAS_VERSION:
            run, extras, averaged = run["run"], run["extras"], run["averaged"]
        is_whole = size == TRAILER_HEAD.size + length + len(extras) * extra_bytes + TRAILER_FOOT.size
        is_known = extras == sorted(set(EXTRAS).intersection(extras)) and (AVERAGE in extras) == (averaged > 0)
        if magic == end_magic == TRAILER_MAGIC and is_whole and is_known and isinstance(run, dict):
            return run, checksum, tuple(extras), averaged
    except (struct.error, ValueError, TypeError, KeyError, RecursionError):
        pass
    raise TrainerError(f"{path}: the checkpoint's trailer is truncated or damaged")


def _read_summary(path: Path, file: BinaryIO) -> Summary:
    size = os.fstat(file.fileno()).st_size
    sizes, positions = _read_header(path, file, size)
    following = size - file.tell()
    floats = sum((inputs + 1) * outputs * output_buckets for inputs, outputs, output_buckets in sizes)
    run, checksum, extras, averaged = _read_trailer(path, file, following, 4 * floats) or (None, None, (), 0)
    expected = candidates(path, sizes[0][1], run)
    for architecture in expected:
        if list(map(_sizes, architecture.topology.layers)) == sizes:
            return Summary(architecture, positions, run, checksum, following if run is None else 0, extras, averaged)
    layers = ", ".join(" x ".join(map(str, layer)) for layer in sizes)
    claim = f"it says {expected[0].name}, and " if len(expected) == 1 else ""
    raise TrainerError(f"{path}: damaged, or another network: {claim}its layers are {layers}")


def read_summary(path: Path) -> Summary:
    with file_errors(path, "read the checkpoint"), open(path, "rb") as file:
        return _read_summary(path, file)


def _read_into(stretches: Iterator[FloatArray], file: BufferedReader, checksum: int) -> int:
    for stretch in stretches:
        file.readinto(stretch.data)
        checksum = zlib.crc32(stretch.data, checksum)
    return checksum


def read_checkpoint(path: Path) -> Checkpoint:
    with file_errors(path, "read the checkpoint"), open(path, "rb") as file:
        summary = _read_summary(path, file)
        file.seek(0)
        checksum = zlib.crc32(file.read(HEADER.size))
        extras = {name: Model.untrained(summary.architecture, {}).weights for name in summary.extras}
        model = replace(Model.untrained(summary.architecture, {}), extras=extras, averaged=summary.averaged)
        for layer in summary.architecture.topology.layers:
            head = file.read(LAYER_HEADER.size)
            model.steps[layer.name], checksum = LAYER_HEADER.unpack(head)[4], zlib.crc32(head, checksum)
            checksum = _read_into(_stretches(model, layer), file, checksum)
        if summary.run is not None:
            head = file.read(TRAILER_HEAD.size)
            checksum = zlib.crc32(head + file.read(TRAILER_HEAD.unpack(head)[2]), checksum)
            checksum = _read_into(_extra_stretches(model), file, checksum)
            if checksum != summary.checksum:
                raise TrainerError(f"{path}: the checkpoint is damaged: its checksum does not match")
    return verified(path, Checkpoint(model, summary.positions, summary.run))
