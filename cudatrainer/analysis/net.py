"""A trained net for Python programs."""

import weakref
from collections.abc import Iterable
from pathlib import Path

from cudatrainer.board.fen import parse_fens
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import PackedNet
from cudatrainer.runs.loading import load_packed
from cudatrainer.settings import Settings, asked_architecture
from cudatrainer.support.path_arguments import path_argument
from cudatrainer.training.scoring import Evaluator


class Net:
    def __init__(self, packed: PackedNet) -> None:
        device = CpuDevice(threads=1)
        weakref.finalize(self, device.close)
        self._evaluator = Evaluator(device, packed)

    def evaluate(self, fens: Iterable[str]) -> list[int]:
        """The engine's eval of each position, for the side to move."""
        listed = list(fens) if isinstance(fens, Iterable) else [fens]
        if isinstance(fens, str) or not all(isinstance(fen, str) for fen in listed):
            raise TrainerError("evaluate takes a list of FENs, each of them a string")
        return self._evaluator.evals(parse_fens(listed))


def load_net(path: str | Path, arch: str | Path | None = None) -> Net:
    """A packed net or a checkpoint. A net without a header needs `arch`, unless a file beside it tells that."""
    return Net(load_packed(path_argument("path", path), asked_architecture(Settings(arch=arch))))
