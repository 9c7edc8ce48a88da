"""Any file that holds the network, as a checkpoint: Caissa's layout, circle with its side file, or a packed net."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats import checkpoint as caissa
from cudatrainer.formats import circle, pnn
from cudatrainer.formats.atomic import atomic_write
from cudatrainer.formats.checkpoint import Checkpoint, check_finite
from cudatrainer.model import Floats, LayerState, PackedNet, pack, unpack
from kernels.common import BUCKET_ROWS, MAX_WIDTH, TILE, Layers, Shape

MAGICS = {"caissa": caissa.MAGIC, "circle": circle.MAGIC, "pnn": pnn.MAGIC}
SIDE_FILE_VERSION = 1
EPOCH = 2097152  # positions; a default iteration
TENSORS = ("FT weights", "factorizer", "FT biases", *(f"L{k} {n}" for k in "123" for n in ("weights", "biases")))
LAYER_SLOTS = Layers(slice(0, 3), slice(3, 5), slice(5, 7), slice(7, 9))


def layout_of(path: Path) -> str:
    with file_errors(path, "read"), open(path, "rb") as file:
        head = file.read(4)
    for layout, magic in MAGICS.items():
        if head.startswith(magic):
            return layout
    cause = f"truncated ({len(head)} bytes)" if len(head) < 4 else "not a checkpoint (.ckpt) or a packed net (.pnn)"
    raise TrainerError(f"{path}: {cause}")


def side_file(path: Path) -> Path:
    return Path(f"{path}.json")


def _split(arrays: list[Floats]) -> list[Floats]:
    ft, *dense = arrays
    tensors = np.split(ft, [ft.shape[1] - 1 - BUCKET_ROWS, ft.shape[1] - 1], axis=1)
    return tensors + [part for layer in dense for part in (layer[:, :-1], layer[:, -1:])]


def _side_file_bytes(extras: dict[str, Any], circle_checksum: int) -> bytes:
    """The checksum covers the circle file and then these values, so it also ties the two files together."""
    checksum = zlib.crc32(json.dumps(extras, sort_keys=True).encode(), circle_checksum)
    return json.dumps(extras | {"checksum": checksum}, sort_keys=True).encode()


def _write_circle(path: Path, checkpoint: Checkpoint) -> None:
    model = checkpoint.model
    check_finite(path, model, "not saved")
    weights, firsts, seconds = (_split([layer.arrays[k] for layer in model]) for k in range(3))
    step, epoch = (min(n, circle.MAX_COUNTER) for n in (model.l1.steps, checkpoint.positions // EPOCH))
    extras = {
        "version": SIDE_FILE_VERSION,
        "tensors": [[name, tensor.shape] for name, tensor in zip(TENSORS, weights, strict=True)],
        "positions": checkpoint.positions,
        "steps": [layer.steps for layer in model],
        "run": checkpoint.run,
    }
    checksum = 0
    with atomic_write(side_file(path)) as side, atomic_write(path) as file:
        for piece in circle.encode(circle.Circle(weights, (firsts, seconds), step, epoch)):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        side.write(_side_file_bytes(extras, checksum))
        side.flush()


def _read_side_file(path: Path, content: bytes) -> dict[str, Any]:
    with file_errors(side_file(path), "read"), open(side_file(path), "rb") as file:
        text = file.read(caissa.MAX_TRAILER)
    try:
        extras = json.loads(text)
        del extras["checksum"]
        if text == _side_file_bytes(extras, zlib.crc32(content)) and extras["version"] == SIDE_FILE_VERSION:
            return extras
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise TrainerError(
        f"{path}: it or its side file {side_file(path).name} is damaged, or they do not belong together "
        "(without the side file, the tensors import unchecked)"
    )


def circle_shape(weights: list[Floats]) -> Shape | None:
    """The shape of our network that these tensors fill, if any."""
    if len(weights) != len(TENSORS) or weights[2].size % TILE or not 0 < weights[2].size <= MAX_WIDTH:
        return None
    shape = Shape(weights[2].size)
    expected = _split([np.broadcast_to(np.float32(0), size) for size in shape.layers])
    return shape if [tensor.size for tensor in weights] == [tensor.size for tensor in expected] else None


def _join(weights: list[Floats], tensors: list[Floats], size: tuple[int, int, int]) -> Floats:
    """One layer's array. A frozen tensor has no moments."""
    filled = (t if t.size else np.zeros(w.size, np.float32) for w, t in zip(weights, tensors, strict=True))
    return np.concatenate([tensor.reshape(size[0], -1, size[2]) for tensor in filled], axis=1)


def _read_circle(path: Path) -> Checkpoint:
    found, content = circle.read_circle(path)
    extras = _read_side_file(path, content) if side_file(path).exists() else {}
    shape = circle_shape(found.weights)
    if shape is None:
        floats = sum(math.prod(tensor.shape) for tensor in found.weights)
        raise TrainerError(f"{path}: another network's checkpoint ({len(found.weights)} tensors, {floats} weights)")
    sections = [found.weights, *(found.moments or [[np.empty(0, np.float32)] * len(TENSORS)] * 2)]
    layers = []
    for number, (slots, size) in enumerate(zip(LAYER_SLOTS, shape.layers, strict=True)):
        weights, firsts, seconds = (_join(found.weights[slots], section[slots], size) for section in sections)
        # Fresh moments need a fresh bias correction.
        steps = extras["steps"][number] if extras else found.step * bool(seconds.any())
        layers.append(LayerState(weights, firsts, seconds, steps))
    model = Layers(*layers)
    check_finite(path, model, "the checkpoint is damaged")
    return Checkpoint(model, extras.get("positions", found.epoch * EPOCH), extras.get("run"))


def read_any(path: Path) -> Checkpoint:
    layout = layout_of(path)
    if layout == "pnn":
        return Checkpoint(unpack(pnn.read_net(path)), 0)
    return caissa.read_checkpoint(path) if layout == "caissa" else _read_circle(path)


def read_packed(path: Path) -> PackedNet:
    return pnn.read_net(path) if layout_of(path) == "pnn" else pack(read_any(path).model)


def write_any(path: Path, checkpoint: Checkpoint, layout: str) -> None:
    if layout == "caissa":
        caissa.write_checkpoint(path, checkpoint)
    elif layout == "circle":
        _write_circle(path, checkpoint)
    elif layout == "pnn":
        pnn.write_net(path, pack(checkpoint.model))
    else:
        raise TrainerError(f"unknown layout {layout!r}; expected one of {', '.join(MAGICS)}")
