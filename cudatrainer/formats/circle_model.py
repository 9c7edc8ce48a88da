"""A model in a circle checkpoint, which holds its tensors in order, and in the side file, which holds the rest."""

import json
import zlib
from pathlib import Path
from typing import Any

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats import circle
from cudatrainer.formats.checkpoint import (
    MAX_TRAILER,
    Checkpoint,
    Trailer,
    candidates,
    check_finite,
    presets_of_width,
    verified,
)
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import FloatArray, Model
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.file_kinds import starts_as
from cudatrainer.support.log import log

SIDE_FILE_VERSION = 1
EPOCH = 2097152  # positions; a default iteration


def side_file(path: Path) -> Path:
    return Path(f"{path}.json")


def is_circle_side_file(path: Path) -> bool:
    return starts_as(path, r'\A\{"checksum": [0-9]+, "positions": ')


def _side_file_bytes(extras: dict[str, Any], circle_checksum: int) -> bytes:
    """The checksum covers the circle file and then these values, so it also ties the two files together."""
    checksum = zlib.crc32(json.dumps(extras, sort_keys=True).encode(), circle_checksum)
    return json.dumps(extras | {"checksum": checksum}, sort_keys=True).encode()


def write_circle_model(path: Path, checkpoint: Checkpoint) -> None:
    model, topology = checkpoint.model, checkpoint.model.architecture.topology
    check_finite(path, model, "not saved")
    if model.extras:
        lost = " or the ".join(sorted(model.extras))
        log.warning(f"{path}: circle has no place for the {lost} weights; a run that resumes from it starts them anew")
    weights, firsts, seconds = ([arrays[tensor.name] for tensor in topology.tensors] for arrays in model.floats)
    counters = model.steps[topology.dense[0].name], checkpoint.positions // EPOCH
    step, epoch = (min(counter, circle.MAX_COUNTER) for counter in counters)
    extras = {
        "version": SIDE_FILE_VERSION,
        "tensors": [[tensor.name, tensor.shape] for tensor in topology.tensors],
        "positions": checkpoint.positions,
        "steps": [model.steps[layer.name] for layer in topology.layers],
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
        text = file.read(MAX_TRAILER)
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


def fitting_architectures(
    path: Path, weights: list[FloatArray], run: Trailer | None = None, asked: Architecture | None = None
) -> list[Architecture]:
    """Those whose tensors have these sizes. The file has no shapes, but FT's biases are as many as it is wide."""
    sizes = [tensor.size for tensor in weights]
    possible = [asked.with_width(width) for width in set(sizes) if asked and presets_of_width(width)]
    possible += (each for width in set(sizes) for each in candidates(path, width, run))
    return [each for each in possible if [tensor.size for tensor in each.topology.tensors] == sizes]


def read_circle_model(path: Path, asked: Architecture | None = None) -> Checkpoint:
    """Without a side file, `asked` comes before the presets if its sizes fit."""
    found, content = circle.read_circle(path)
    extras = _read_side_file(path, content) if side_file(path).exists() else {}
    if not (fitting := fitting_architectures(path, found.weights, extras.get("run"), None if extras else asked)):
        floats = sum(tensor.size for tensor in found.weights)
        raise TrainerError(f"{path}: another network's checkpoint ({len(found.weights)} tensors, {floats} weights)")
    model = Model.untrained(fitting[0], {})
    topology = model.architecture.topology
    for arrays, section in zip(model.floats, (found.weights, *(found.moments or ())), strict=False):
        for tensor, stored in zip(topology.tensors, section, strict=True):
            if stored.size:  # a frozen tensor has no moments
                arrays[tensor.name][:] = stored.reshape(tensor.shape)
    for number, layer in enumerate(topology.layers):
        # Fresh moments need a fresh bias correction.
        has_moments = any(model.second_moments[tensor.name].any() for tensor in layer.tensors)
        model.steps[layer.name] = extras["steps"][number] if extras else found.step * has_moments
    return verified(path, Checkpoint(model, extras.get("positions", found.epoch * EPOCH), extras.get("run")))
