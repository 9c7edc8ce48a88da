"""bullet's `optimiser_state` folder: its float weights and Adam's moments, each in a file of named tensors."""

import os
import struct
from pathlib import Path

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.checkpoint import check_finite
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import FloatTensors, Model
from cudatrainer.support.text import printable
from kernels.spec import BUCKET_ROWS, Tensor, Topology

FOLDER = "optimiser_state"
FILES = "weights.bin", "momentum.bin", "velocity.bin"
COUNT = struct.Struct("<Q")
MAX_NAME = 64
# bullet has no bias correction. After so many steps ours is 1.
SETTLED_STEPS = 10**6


def _read_tensors(path: Path) -> FloatTensors:
    tensors = {}
    with file_errors(path, "read"), open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while name := file.readline(MAX_NAME):
            head = file.read(COUNT.size)
            if not name.endswith(b"\n") or len(head) < COUNT.size or file.tell() + 4 * COUNT.unpack(head)[0] > size:
                raise TrainerError(f"{path}: truncated, or not one of bullet's files of named tensors")
            tensors[printable(name[:-1].decode(errors="replace"))] = np.fromfile(file, "<f4", COUNT.unpack(head)[0])
    return tensors


def _bullets_names(topology: Topology) -> dict[str, Tensor]:
    names: dict[str, Tensor] = {}
    for number, layer in enumerate(topology.layers):
        kinds = {"w": layer.weights, "f": layer.factorizer, "b": layer.biases}
        names |= {f"l{number}{kind}": tensor for kind, tensor in kinds.items() if tensor}
    return names


def _arranged(path: Path, stored: FloatTensors, architecture: Architecture) -> FloatTensors:
    """bullet keeps a matrix as [input][variant][output]."""
    expected, tensors = _bullets_names(architecture.topology), {}
    ft = architecture.topology.table_layers[0].weights
    if "l0f" not in stored and np.size(stored.get("l0w", ())) == ft.size + BUCKET_ROWS * architecture.width:
        raise TrainerError(
            f"{path}: l0w has {BUCKET_ROWS} rows more than FT. That is the layout of bullet's Factorised inputs, whose "
            "first rows are the factorizer, and it is not supported; start from quantised.bin with --net"
        )
    if stored.keys() != expected.keys():
        found, needed = (", ".join(sorted(each)[:16]) or "none" for each in (stored, expected))
        raise TrainerError(f"{path}: it has the tensors {found}, and {architecture.name} needs {needed}")
    for name, tensor in expected.items():
        variants, inputs, outputs = tensor.shape
        if stored[name].size != tensor.size:
            raise TrainerError(f"{path}: {name} has {stored[name].size} values, and {architecture} has {tensor.size}")
        tensors[tensor.name] = stored[name].reshape(inputs, variants, outputs).swapaxes(0, 1).copy()
    return tensors


def state_files(folder: Path) -> list[Path]:
    """`folder` is the optimiser's, or that of the checkpoint which holds it."""
    return [(folder / FOLDER if (folder / FOLDER).is_dir() else folder) / name for name in FILES]


def read_bullet_state(folder: Path, asked: Architecture, batch_size: int) -> Model:
    """bullet's loss is the mean over its batch and ours is the sum, so the moments are scaled by `batch_size`."""
    paths = state_files(folder)
    stored = list(map(_read_tensors, paths))
    architecture = asked.with_width(stored[0]["l0b"].size if "l0b" in stored[0] else None)
    architecture.require_kernels()
    weights, firsts, seconds = (_arranged(*file, architecture) for file in zip(paths, stored, strict=True))
    for name in weights:
        firsts[name] *= np.float32(batch_size)
        seconds[name] *= np.float32(batch_size**2)
    steps = {layer.name: SETTLED_STEPS for layer in architecture.topology.layers}
    model = Model(architecture, weights, firsts, seconds, steps)
    check_finite(folder, model, "the optimiser's state is damaged")
    return model
