"""Times our step and PyTorch's in turn, and checks our gradients against autograd's. It needs the extra `benchmark`."""

import argparse
import ctypes
import json
import statistics
import sys
from typing import Any

import torch

from benchmarks.pytorch_network import TorchBatch, TorchNetwork
from cudatrainer.cli import benchmark
from cudatrainer.cli.options import settings_of
from cudatrainer.device import open_device, usable_cores
from cudatrainer.device.base import Device
from cudatrainer.diagnostics.benchmark import Benchmark, median_milliseconds, step_milliseconds
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.diagnostics.profile import profile_step
from cudatrainer.diagnostics.reference import relative_error

ROUNDS = 3
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc gives large tensors back to the system, so that PyTorch faults in gigabytes anew in every step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)


def gradient_errors(harness: Harness, peer: TorchNetwork, batch: TorchBatch) -> dict[str, float]:
    harness.train(1)
    peer.backward(batch)
    ours = harness.first_gradients()
    return {name: relative_error(ours[name], gradient) for name, gradient in peer.gradients().items()}


def against_plain_kernels(device: Device, inputs: Benchmark, seconds: float) -> dict[str, list[float]]:
    from benchmarks.plain_kernels import PlainKernels

    ours = {time.kernel: time.milliseconds for time in profile_step(device, inputs.model, inputs.batches, 32)}
    plain = PlainKernels(device, inputs.model, inputs.batches[0]).milliseconds(seconds)
    return {name: [ours[name], milliseconds] for name, milliseconds in plain.items()}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    inputs, seconds = Benchmark(settings_of(arguments)), arguments.seconds
    torch.set_num_threads(arguments.threads or usable_cores())
    with open_device(arguments.device, arguments.threads)[0] as device:
        harness, peer = Harness(device, inputs.model, inputs.batches), TorchNetwork(inputs.model, device.label)
        batches = [TorchBatch(examples, inputs.architecture.topology, device.label) for examples in inputs.batches]
        # A new net will not do: Caissa 1.26 starts with output weights that round to zero, and so with no FT gradient.
        lively = lively_model(inputs.architecture)
        harness.network.load(lively)
        errors = gradient_errors(harness, TorchNetwork(lively, device.label), batches[0])
        harness.network.load(inputs.model)

        def peer_burst() -> float:
            return sum(map(peer.step, batches), torch.zeros((), device=device.label)).item()

        def in_turn() -> list[tuple[float, float]]:
            return [
                (step_milliseconds(harness, seconds), median_milliseconds(peer_burst, seconds) / len(batches))
                for _ in range(ROUNDS)
            ]

        is_caissas = inputs.architecture.name in ("caissa-15", "caissa-17")  # the C++ design has no other net
        rounds = {"PyTorch": in_turn()}
        if device.is_host:
            keep_freed_memory()
            rounds["PyTorch with a tuned malloc"] = in_turn()
        return {
            "device": f"{device.label}, {device.description}",
            "torch": torch.__version__,
            "gradient_errors": errors,
            "rounds_ms": rounds,
            "ratios": {name: statistics.median(b / a for a, b in pairs) for name, pairs in rounds.items()},
            "plain_kernels_ms": {}
            if device.is_host or not is_caissas
            else against_plain_kernels(device, inputs, seconds),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmark.configure(parser)
    arguments = parser.parse_args()
    results = measure(arguments)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print(f"Device: {results['device']}; PyTorch {results['torch']}")
        print("Gradients against autograd:", ", ".join(f"{k} {v:.1e}" for k, v in results["gradient_errors"].items()))
        for name, pairs in results["rounds_ms"].items():
            times = ", ".join(f"{ours:.2f} against {theirs:.2f}" for ours, theirs in pairs)
            print(f"{results['ratios'][name]:.1f} times as fast as {name} (ms a step: {times})")
        for name, (ours, plain) in results["plain_kernels_ms"].items():
            print(f"{name}: {ours:.3f} ms; our stand-in for the C++ design {plain:.3f} ms ({plain / ours:.1f}x)")
    if not all(error <= GRADIENT_LIMIT for error in results["gradient_errors"].values()):
        sys.exit(f"error: a gradient is further than {GRADIENT_LIMIT} from autograd's")


if __name__ == "__main__":
    main()
