"""Times our step and PyTorch's in turn, and checks our gradients against autograd's. It needs the extra `benchmark`."""

import argparse
import ctypes
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import nnue_pytorch
from benchmarks.pytorch_network import TorchBatch, TorchNetwork
from benchmarks.verdicts import Row, print_rows
from cudatrainer.cli import benchmark
from cudatrainer.cli.options import settings_of
from cudatrainer.device import open_device, usable_cores
from cudatrainer.device.base import Device
from cudatrainer.diagnostics.benchmark import Benchmark, step_milliseconds
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.diagnostics.profile import profile_step
from cudatrainer.diagnostics.reference import relative_error, worst
from cudatrainer.settings import Settings

ROUNDS = 3
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
PLENTYCHESS = Path(__file__).parent.parent / "data" / "architectures" / "plentychess.yaml"
NETS = "caissa-15", "stockfish-17.1", "stockfish-19", PLENTYCHESS
CPU_TARGET, NNUE_PYTORCH_TARGET = 15, 20


def keep_freed_memory() -> None:
    """glibc gives large tensors back to the system, so that PyTorch faults in gigabytes anew in every step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)


def gradient_error(harness: Harness, peer: TorchNetwork, batch: TorchBatch) -> float:
    harness.train(1)
    peer.backward(batch)
    ours = harness.first_gradients()
    return worst(relative_error(ours[name], gradient) for name, gradient in peer.gradients().items())


def against_plain_kernels(device: Device, inputs: Benchmark, seconds: float) -> Iterator[Row]:
    from benchmarks.plain_kernels import PlainKernels

    ours = {each.kernel: each.milliseconds for each in profile_step(device, inputs.model, inputs.batches, 32)}
    for name, plain in PlainKernels(device, inputs.model, inputs.batches[0]).milliseconds(seconds).items():
        details = f"{ours[name]:.3f} ms against {plain:.3f} ms"
        yield Row(f"{name} against our stand-in for the C++ design", [plain / ours[name]], None, details=details)


def _compared(subject: str, ours: list[float], theirs: list[float], target: float | None) -> Row:
    details = f"a step takes {statistics.median(ours):.4g} ms against {statistics.median(theirs):.4g} ms"
    return Row(subject, [other / own for own, other in zip(ours, theirs, strict=True)], target, "{:.1f}x", details)


def _peer_milliseconds(peer: TorchNetwork, batches: Iterator[TorchBatch], steps: int) -> float:
    began = time.perf_counter()
    torch.stack([peer.step(batch) for batch in itertools.islice(batches, steps)]).sum().item()
    return 1000 * (time.perf_counter() - began) / steps


def against_nnue_pytorch(settings: Settings, seconds: float, checkout: Path) -> Row:
    """Its steps cannot take turns with ours, so ours are timed before and after."""
    inputs, threads = Benchmark(settings), settings.threads or usable_cores()
    with open_device(settings.device, threads)[0] as device:
        harness = Harness(device, inputs.model, inputs.batches)
        before = step_milliseconds(harness, seconds)
        theirs = nnue_pytorch.step_milliseconds(checkout, settings.batch_size, threads, device.is_host)
        ours = [(before + step_milliseconds(harness, seconds)) / 2] * len(theirs)
    return _compared(
        f"{settings.arch} against nnue-pytorch", ours, theirs, NNUE_PYTORCH_TARGET if device.is_host else None
    )


def against_our_peer(settings: Settings, name: str, seconds: float) -> Iterator[Row]:
    inputs, threads = Benchmark(settings), settings.threads or usable_cores()
    torch.set_num_threads(threads)
    with open_device(settings.device, threads)[0] as device:
        harness, is_host = Harness(device, inputs.model, inputs.batches), device.is_host
        if is_host:
            keep_freed_memory()
        batches = [TorchBatch(examples, inputs.architecture.topology, device.label) for examples in inputs.batches]
        # A new net will not do: Caissa 1.26 starts with output weights that round to zero, and so with no FT gradient.
        lively = lively_model(inputs.architecture)
        harness.network.load(lively)
        error = gradient_error(harness, TorchNetwork(lively, device.label), batches[0])
        del lively
        harness.network.load(inputs.model)
        peer, upcoming, steps = TorchNetwork(inputs.model, device.label), itertools.cycle(batches), 1 if is_host else 16
        _peer_milliseconds(peer, upcoming, steps)  # the first step makes the moments
        rounds = [
            (step_milliseconds(harness, seconds), _peer_milliseconds(peer, upcoming, steps)) for _ in range(ROUNDS)
        ]
        ours, theirs = map(list, zip(*rounds, strict=True))
        yield _compared(f"{name} against PyTorch {torch.__version__}", ours, theirs, CPU_TARGET if is_host else None)
        yield Row(f"{name}: the worst gradient against autograd's", [error], GRADIENT_LIMIT, "{:.1e}", "", True)
        if not error <= GRADIENT_LIMIT:
            sys.exit(f"error: a gradient is further than {GRADIENT_LIMIT} from autograd's")
        if not is_host and inputs.architecture.name in ("caissa-15", "caissa-17"):  # the C++ design has no other net
            yield from against_plain_kernels(device, inputs, seconds)


def _rows(arguments: argparse.Namespace) -> Iterator[Row]:
    settings = settings_of(arguments)
    if arguments.nnuePytorch:  # first, since the tuned malloc never gives memory back
        own = settings.changed(arch="stockfish-19", accumulator_size=None)
        yield against_nnue_pytorch(own, arguments.seconds, arguments.nnuePytorch)
    for arch in [arguments.arch] if arguments.arch else NETS:
        name = Path(getattr(arch, "path", arch)).name
        yield from against_our_peer(settings.changed(arch=arch), name, arguments.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Without --arch it takes four nets.")
    benchmark.add_measuring(parser)
    parser.set_defaults(arch=None)
    parser.add_argument("--nnuePytorch", type=Path, metavar="DIR", help="a checkout of it, to time as well")
    print_rows(_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
