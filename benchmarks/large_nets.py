"""The time to read and write a large net's file, and the memory that a run of it takes on the CPU and on a card."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.typing import DTypeLike

from cudatrainer.device.cuda import CudaDevice
from cudatrainer.diagnostics.harness import random_examples
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.presets import PRESETS
from cudatrainer.network import Network
from cudatrainer.optimizers import RULES, OptimizerSettings
from cudatrainer.settings import Settings
from cudatrainer.training.recipes import FIXED
from cudatrainer.training.validation import Validation

SAMPLE = Path(__file__).parent.parent / "data" / "trainingData"
RECIPE = "nnue-pytorch"


def peak_of_a_run(folder: Path, name: str) -> int:
    """In resident bytes. It saves after every other iteration or so, and a second call resumes it."""
    flags = {"name": folder, "arch": name, "recipe": RECIPE, "data": SAMPLE, "device": "cpu", "saveEvery": 0.05}
    flags |= {"positionsPerIteration": "128K", "iterations": 4}
    arguments = (str(word) for flag, value in flags.items() for word in (f"--{flag}", value))
    run = subprocess.Popen(
        [sys.executable, "-m", "cudatrainer", "trainCudaNetwork", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(run.pid, 0)
    assert status == 0
    return 1024 * usage.ru_maxrss


def device_bytes(architecture: Architecture) -> int:
    """All that such a run allocates on a card, with its validation set and its backup. No kernel runs."""
    sizes = []

    def allocate(count: int, dtype: DTypeLike) -> np.ndarray:
        sizes.append(count * np.dtype(dtype).itemsize)
        return np.zeros(count, dtype)

    device = mock.MagicMock(launchers=CudaDevice.launchers, allocate=allocate, allocate_pinned=np.zeros)
    optimizer = OptimizerSettings(RULES[FIXED[RECIPE]["optimizer"]])
    network = Network(device, architecture, FIXED[RECIPE]["batch_size"], optimizer)
    Validation(network, random_examples(architecture, 1024).part(np.arange(Settings.validation_positions) % 1024))
    network.back_up()
    return sum(sizes)


def best_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(once() for _ in range(3))


def figures(name: str, folder: Path) -> dict[str, str]:
    peak = max(peak_of_a_run(folder, name) for _ in range(2))
    path = folder / f"{folder.name}{PRESETS[name].layout.suffix}"
    net = read_net(path)
    return {
        "file, MB": f"{path.stat().st_size / 1e6:.0f}",
        "reading, s": f"{best_seconds(lambda: read_net(path)):.2f}",
        "writing, s": f"{best_seconds(lambda: write_net(path, net)):.2f}",
        "a plain copy, s": f"{best_seconds(lambda: path.write_bytes(path.read_bytes())):.2f}",
        "peak on the CPU, GB": f"{peak / 1e9:.2f}",
        "on a card, counted, GB": f"{device_bytes(PRESETS[name]) / 1e9:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["stockfish-17.1", "stockfish-18", "stockfish-19"])
    for name in parser.parse_args().presets:
        with tempfile.TemporaryDirectory() as folder:
            print(name, *(f"{what}: {figure}" for what, figure in figures(name, Path(folder, "run")).items()), sep="; ")


if __name__ == "__main__":
    main()
