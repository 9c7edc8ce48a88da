"""A trained net for Python programs."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from cudatrainer.board.fen import parse_fens
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import files_of
from cudatrainer.runs.export import Output
from cudatrainer.runs.loading import load_packed
from cudatrainer.runs.neighbours import with_neighbours
from cudatrainer.settings import Settings, asked_architecture
from cudatrainer.support.path_arguments import path_argument
from cudatrainer.support.text import suggestion
from cudatrainer.training.scoring import Evaluator
from kernels.spec import Tensor, Topology


def _shape_of(tensor: Tensor, topology: Topology) -> tuple[int, ...]:
    """Without the axes that mean nothing for its kind."""
    (buckets, rows, columns), (owner, kind) = tensor.shape, tensor.name.split()
    if any(owner == table.name for table in topology.tables):
        return (columns,) if kind == "biases" else (buckets * rows, columns)
    return (buckets, columns) if kind == "biases" else tensor.shape


def _checked(given: ArrayLike, tensor: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """Nothing is rounded or wrapped in silence."""
    dtype = np.dtype(tensor.quantization.dtype)
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "iuf" or values.shape != shape:
        raise TrainerError(
            f"{tensor.name}: expected numbers in the shape {shape}, not {values.dtype} in {values.shape}"
        )
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(dtype)
    if len(wrong := values[~np.isfinite(stored) if dtype.kind == "f" else stored != values]):
        scale = f", at the scale {tensor.quantization.scale:g}" * (dtype.kind != "f")
        raise TrainerError(f"{tensor.name}: the engine holds them as {dtype}{scale}, which has no {wrong[0]}")
    return stored.reshape(tensor.shape)


class Net:
    def __init__(self, packed: PackedNet, sources: Sequence[Path] = ()) -> None:
        self._packed, self._sources, self._topology = packed, sources, packed.architecture.topology

    @cached_property
    def _evaluator(self) -> Evaluator:
        device = CpuDevice(threads=1)
        weakref.finalize(self, device.close)
        return Evaluator(device, self._packed)

    def evaluate(self, fens: Iterable[str]) -> list[int]:
        """The engine's eval of each position, for the side to move."""
        listed = list(fens) if isinstance(fens, Iterable) else [fens]
        if isinstance(fens, str) or not all(isinstance(fen, str) for fen in listed):
            raise TrainerError("evaluate takes a list of FENs, each of them a string")
        return self._evaluator.evals(parse_fens(listed))

    def tensors(self) -> dict[str, np.ndarray]:
        """Copies of them, in the engine's types and scales."""
        return {
            each.name: self._packed[each.name].astype(each.quantization.dtype).reshape(_shape_of(each, self._topology))
            for each in self._topology.packed_tensors
        }

    def with_tensors(self, tensors: Mapping[str, ArrayLike]) -> "Net":
        """Another net, which has these in place of its own."""
        if not isinstance(tensors, Mapping):
            raise TrainerError("with_tensors takes a mapping from names to arrays, as tensors() gives")
        known = {each.name: each for each in self._topology.packed_tensors}
        stored: dict[str, np.ndarray] = dict(self._packed.tensors)
        for name, given in tensors.items():
            if name not in known:
                raise TrainerError(f"the net has no tensor {name!r}{suggestion(str(name), list(known))}")
            values = _checked(given, known[name], _shape_of(known[name], self._topology))
            stored[name] = values.astype(stored[name].dtype, copy=False)
        return Net(replace(self._packed, tensors=stored), self._sources)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Writes the engine's file, but never over the one that was loaded."""
        if not isinstance(overwrite, bool):
            raise TrainerError(f"overwrite: expected True or False, not {overwrite!r}")
        Output(path_argument("path", path), self._sources, overwrite).write_net(self._packed)


def load_net(path: str | Path, arch: str | Path | None = None) -> Net:
    """A packed net or a checkpoint. A net without a header needs `arch`, unless a file beside it tells that."""
    source, settings = path_argument("path", path), Settings(arch=arch)
    sources = [*with_neighbours(source.absolute()), *files_of(settings.arch)]
    return Net(load_packed(source, asked_architecture(settings)), sources)
