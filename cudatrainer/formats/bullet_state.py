"""bullet's floats: `raw.bin`, and the folder `optimiser_state`, which has Adam's moments too."""

import bisect
import os
import struct
from pathlib import Path

import numpy as np

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats.checkpoint import check_finite
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import FloatTensors, Model
from cudatrainer.support.text import printable
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE
from kernels.spec import BUCKET_ROWS, Tensor, Topology

FOLDER = "optimiser_state"
FILES = "weights.bin", "momentum.bin", "velocity.bin"
COUNT = struct.Struct("<Q")
MAX_NAME = 64
WIDTHS = range(WIDTH_MULTIPLE, MAX_WIDTH + 1, WIDTH_MULTIPLE)
JUDGED_FLOATS, ODD_SHARE = 1 << 16, 0.01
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
    """A dense layer's factorizer has `f` after its layer's name."""
    names, numbers = dict[str, Tensor](), {layer.name: number for number, layer in enumerate(topology.layers)}
    for layer in topology.layers:
        stem = f"l{numbers[layer.shared_by]}f" if layer.shared_by else f"l{numbers[layer.name]}"
        kinds = {"w": layer.weights, "f": layer.factorizer, "b": layer.biases}
        names |= {stem + kind: tensor for kind, tensor in kinds.items() if tensor}
    return names


def _in_our_order(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """bullet keeps a matrix as [input][output bucket][output]."""
    output_buckets, inputs, outputs = tensor.shape
    return values.reshape(inputs, output_buckets, outputs).swapaxes(0, 1).copy()


def _arranged(path: Path, stored: FloatTensors, architecture: Architecture) -> FloatTensors:
    """With bullet's Factorised inputs, the first rows of `l0w` are the factorizer."""
    expected, tensors, shared = _bullets_names(architecture.topology), {}, BUCKET_ROWS * architecture.width
    if "l0f" not in stored and np.size(stored.get("l0w", ())) == expected["l0w"].size + shared:
        if "l0f" not in expected:
            raise TrainerError(
                f"{path}: l0w has {BUCKET_ROWS} rows more than FT, as with bullet's Factorised inputs; "
                "give FT a `factorizer`"
            )
        stored = stored | {"l0f": stored["l0w"][:shared], "l0w": stored["l0w"][shared:]}
    if stored.keys() != expected.keys():
        found, needed = (", ".join(sorted(each)[:16]) or "none" for each in (stored, expected))
        raise TrainerError(f"{path}: it has the tensors {found}, and {architecture.name} needs {needed}")
    for name, tensor in expected.items():
        if stored[name].size != tensor.size:
            raise TrainerError(f"{path}: {name} has {stored[name].size} values, and {architecture} has {tensor.size}")
        tensors[tensor.name] = _in_our_order(stored[name], tensor)
    return tensors


def state_files(folder: Path) -> list[Path]:
    """`folder` is the optimiser's, or that of the checkpoint which holds it."""
    return [(folder / FOLDER if (folder / FOLDER).is_dir() else folder) / name for name in FILES]


def read_bullet_state(folder: Path, asked: Architecture, batch_size: int) -> Model:
    """bullet's loss is the mean over its batch and ours is the sum, so the moments are scaled by `batch_size`."""
    paths = state_files(folder)
    if not any(path.exists() for path in paths[1:]):  # then the run goes on with fresh moments
        del paths[1:]
    stored = list(map(_read_tensors, paths))
    architecture = asked.with_width(stored[0]["l0b"].size if "l0b" in stored[0] else None)
    architecture.require_kernels()
    weights, *moments = (_arranged(*file, architecture) for file in zip(paths, stored, strict=True))
    model = Model.untrained(architecture, weights)
    for power, (given, own) in enumerate(zip(moments, model.floats[1:], strict=False), 1):
        own |= {name: values * np.float32(batch_size**power) for name, values in given.items()}
        model.steps.update(dict.fromkeys(model.steps, SETTLED_STEPS))
    check_finite(folder, model, "the optimiser's state is damaged")
    return model


def _raw_tensors(architecture: Architecture, with_factorizer: bool) -> list[Tensor]:
    """Those of the engine's file, in its order. Only Factorised inputs put a factorizer there, before FT's weights."""
    topology, layout = architecture.topology, architecture.layout
    by_name, tensors = {tensor.name: tensor for tensor in topology.tensors}, list[Tensor]()
    for field in layout.fields:
        has_shared = with_factorizer and field.tensor == topology.layers[0].weights.name and "factorizer" in by_name
        tensors += [by_name["factorizer"], by_name[field.tensor]] if has_shared else [by_name[field.tensor]]
    return tensors


def _looks_like_floats(path: Path) -> bool:
    """Pairs of small integers read as denormals or NaN. At some widths the size alone would fit both kinds of file."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(np.fromfile(path, "<f4", JUDGED_FLOATS))
        odd = np.count_nonzero((sizes != 0) & ~((sizes > 1e-20) & (sizes < 1e4)))
    return bool(sizes.any() and odd < ODD_SHARE * len(sizes))


def read_raw(path: Path, asked: Architecture) -> Model | None:
    """None if the file is no raw.bin of that architecture, at any width. A net in floats has its own order instead."""
    tables = asked.layout.parts(asked.topology)
    if any(part.file_type == "float32" and part.tensor.neuron_axis == 2 for part in tables) or not path.is_file():
        return None
    with file_errors(path, "read the net"):
        for with_factorizer in (True, False):

            def size_at(width: int, with_factorizer: bool = with_factorizer) -> int:
                return 4 * sum(tensor.size for tensor in _raw_tensors(asked.with_width(width), with_factorizer))

            width = WIDTHS[bisect.bisect_right(WIDTHS, path.stat().st_size, key=size_at) - 1]
            if size_at(width) == path.stat().st_size and _looks_like_floats(path):
                break
        else:
            return None
        architecture, values = asked.with_width(width), np.fromfile(path, "<f4")
    tensors = _raw_tensors(architecture, with_factorizer)
    if missing := [each.name for each in architecture.topology.tensors if each not in tensors]:
        raise TrainerError(
            f"{path}: it is bullet's raw.bin, which lacks the {missing[0]} of {asked.name}; "
            "give quantised.bin, or import the folder optimiser_state with convertCheckpoint"
        )
    pieces = np.split(values, np.cumsum([tensor.size for tensor in tensors])[:-1])
    model = Model.untrained(
        architecture, {t.name: _in_our_order(each, t) for t, each in zip(tensors, pieces, strict=True)}
    )
    check_finite(path, model, "the net is damaged")
    return model
