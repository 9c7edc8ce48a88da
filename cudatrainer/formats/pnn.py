"""The packed net that the engine loads."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.atomic import atomic_write
from cudatrainer.model import PackedNet
from kernels.common import L1_OUTPUTS, L2_OUTPUTS, MAX_WIDTH, TILE, Layers, Shape

MAGIC = b"NNSC"
VERSION = 15
HEADER = struct.Struct("<4sI56x")
FORMAT_14_WIDTH = 1024
INPUTS, VARIANTS = Shape().inputs, Shape().variants


def _variant_layout(width: int) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("l1_weights", "i1", (width // 4, L1_OUTPUTS, 4)),
            ("l1_biases", "<i4", (1, L1_OUTPUTS)),
            ("l2_weights", "i1", (L1_OUTPUTS // 4, L2_OUTPUTS, 4)),
            ("l2_biases", "<i4", (1, L2_OUTPUTS)),
            ("l3_weights", "<i2", (L2_OUTPUTS, 1, 1)),
            ("l3_biases", "<i4", (1, 1)),
            ("padding", "u1", 60),
        ]
    )


def file_size(width: int) -> int:
    return HEADER.size + 2 * (INPUTS + 1) * width + VARIANTS * _variant_layout(width).itemsize


def write_net(path: Path, net: PackedNet, version: int = VERSION) -> None:
    variants = np.zeros(VARIANTS, _variant_layout(net.ft.shape[2]))
    for name, layer in zip(Layers._fields[1:], net[1:], strict=True):
        field = variants[f"{name}_weights"]
        _, runs, outputs, run = field.shape
        limits = np.iinfo(field.dtype)
        if layer[:, :-1].min() < limits.min or layer[:, :-1].max() > limits.max:
            raise TrainerError(f"{path}: cannot pack {name.upper()}: its weights do not fit {field.dtype}")
        field[:] = layer[:, :-1].reshape(VARIANTS, runs, run, outputs).swapaxes(2, 3)
        variants[f"{name}_biases"] = layer[:, -1:]
    with atomic_write(path) as file:
        file.write(HEADER.pack(MAGIC, version))
        file.write(np.ascontiguousarray(net.ft, "<i2").data)
        file.write(variants.tobytes())


def _width(path: Path, header: bytes, size: int) -> int:
    if not header.startswith(MAGIC[: len(header)]):
        raise TrainerError(f"{path}: not a packed net (.pnn)")
    if len(header) < HEADER.size:
        raise TrainerError(f"{path}: the net is truncated ({size} bytes)")
    version = HEADER.unpack(header)[1]
    if version not in (14, VERSION):
        raise TrainerError(f"{path}: unsupported net format version {version}; formats 14 and 15 load")
    tiles, stray = divmod(size - file_size(0), file_size(TILE) - file_size(0))
    width = tiles * TILE
    if stray or not 0 < width <= MAX_WIDTH or (version == 14 and width != FORMAT_14_WIDTH):
        raise TrainerError(f"{path}: the net is truncated or damaged: format {version} has no net of {size} bytes")
    return width


def _dense_layer(variants: NDArray[np.void], name: str) -> NDArray[Any]:
    biases = variants[f"{name}_biases"]
    weights = variants[f"{name}_weights"].swapaxes(2, 3).reshape(VARIANTS, -1, biases.shape[2])
    return np.concatenate([weights, biases], axis=1, dtype=np.int32)


def read_net(path: Path) -> PackedNet:
    with file_errors(path, "read the net"), open(path, "rb") as file:
        width = _width(path, file.read(HEADER.size), os.fstat(file.fileno()).st_size)
        ft = np.fromfile(file, "<i2", (INPUTS + 1) * width)
        variants = np.fromfile(file, _variant_layout(width), VARIANTS)
    # The header holds no width, so only the padding shows a net cut to the size of a narrower one.
    if len(variants) < VARIANTS or variants["padding"].any():
        raise TrainerError(f"{path}: the net is truncated or damaged: its padding is not zero")
    return Layers(ft.reshape(1, INPUTS + 1, width), *(_dense_layer(variants, n) for n in Layers._fields[1:]))


def read_version(path: Path) -> int:
    """Of a net that `read_net` accepts."""
    with file_errors(path, "read the net"), open(path, "rb") as file:
        return HEADER.unpack(file.read(HEADER.size))[1]
