"""Counts what each CUDA kernel does in one real step. Run it as `tests/emulator/run python -m benchmarks.counts`."""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import Counter
from typing import Any, NamedTuple
from unittest import mock

from cudatrainer.cli import benchmark, warn
from cudatrainer.device import cuda_compiler
from cudatrainer.device.cuda import CudaDevice
from cudatrainer.diagnostics.benchmark import Benchmark, host_milliseconds
from cudatrainer.diagnostics.rig import Rig
from kernels.common import ceil_div
from kernels.definition import WARP, Kernel

HEAVY_SHARE = 0.05  # of the step's instructions or bytes
REGISTERS, REGISTER_UNIT = 65536, 256


class Limits(NamedTuple):
    """Of one SM."""

    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int  # of them, for each block


SMS = {(8, 6): Limits(48, 16, 100 * 1024, 1024), (9, 0): Limits(64, 32, 228 * 1024, 1024)}


def resources(kernel: Kernel, capability: tuple[int, int]) -> dict[str, int]:
    """From ptxas's report on the cubin."""
    report, limits, warps = cuda_compiler.build(kernel, capability).report, SMS[capability], kernel.threads // WARP
    registers = int(re.findall(r"used (\d+) registers", report)[-1])
    # From sm_90 on, the reported size includes what the system reserves.
    shared = max(int(re.findall(r"(\d+) bytes smem", report)[-1]) - limits.reserved_bytes * (capability >= (9, 0)), 0)
    by_registers = REGISTERS // (ceil_div(registers * WARP, REGISTER_UNIT) * REGISTER_UNIT) // 4 * 4
    by_shared = limits.shared_bytes // (128 * ceil_div(shared + limits.reserved_bytes, 128))
    blocks = min(limits.blocks, min(limits.warps, by_registers) // warps, by_shared)
    return {"registers": registers, "shared_bytes": shared, "resident_warps": blocks * warps}


def count_launches(work: Any) -> dict[str, Counter[str]]:
    """The emulator's counts of the kernels that `work()` launches, summed by kernel."""
    kernels: dict[str, Counter[str]] = {}
    with tempfile.NamedTemporaryFile("r") as log, mock.patch.dict(os.environ, EMULATOR_COUNTS=log.name):
        work()
        for launch in map(json.loads, log):
            kernels.setdefault(launch.pop("kernel"), Counter()).update(launch)
    return kernels


def count_step(device: CudaDevice, rig: Rig) -> dict[str, dict[str, Any]]:
    counts: dict[str, dict[str, Any]] = {k: dict(v) for k, v in count_launches(lambda: rig.train(1)).items()}
    totals = {key: sum(kernel[key] for kernel in counts.values()) for key in ("instructions", "global_bytes")}
    for kernel in device.kernels:
        if found := counts.get(kernel.function.__name__.lstrip("_")):
            found["is_heavy"] = any(found[key] >= HEAVY_SHARE * total for key, total in totals.items())
            found |= {"sm_{}{}".format(*capability): resources(kernel, capability) for capability in SMS}
    return counts


def print_table(counts: dict[str, dict[str, Any]]) -> None:
    def millions(count: int) -> str:
        return f"{count / 1e6:.1f}"

    headings = "kernel|instructions, M|requested, MB|sectors used|busiest block|atomics, M|shared accesses, M"
    headings += "|bank conflicts, M|registers|shared bytes|warps on sm_86, sm_90"
    print(f"| {headings.replace('|', ' | ')} |\n|{' --- |' * (headings.count('|') + 1)}")
    step: Counter[str] = Counter()
    for kernel in counts.values():
        step.update({key: value for key, value in kernel.items() if isinstance(value, int)})
    for name, kernel in [*counts.items(), ("step", dict(step, busiest_block=0))]:
        cells = [name, millions(kernel["instructions"]), f"{kernel['global_bytes'] / 1e6:.0f}"]
        cells.append(f"{kernel['distinct_bytes'] / (32 * kernel['sectors']):.0%}")
        cells.append(f"{kernel['busiest_block'] / kernel['instructions']:.2%}" if kernel["busiest_block"] else "")
        cells.append(millions(kernel["global_atomics"] + kernel["shared_atomics"]))
        cells += map(millions, (kernel["shared_accesses"], kernel["bank_conflicts"]))
        if "sm_90" in kernel:
            cells += [str(kernel["sm_90"]["registers"]), str(kernel["sm_90"]["shared_bytes"])]
            cells.append(f"{kernel['sm_86']['resident_warps']}, {kernel['sm_90']['resident_warps']}")
        print(f"| {' | '.join(cells)} |")
    print(f"\n{millions(step['copies'])} million of the instructions only copy a value")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmark.configure(parser)
    arguments = parser.parse_args()
    inputs = Benchmark(benchmark.settings_of(arguments), warn)
    with CudaDevice(0, 1) as device:
        if "emulator" not in device.description:
            sys.exit(__doc__)
        rig = Rig(device, inputs.model, inputs.batches)
        counts = count_step(device, rig)
        with mock.patch.dict(os.environ, EMULATOR_DRY_RUN="1"):
            host = min(host_milliseconds(rig, 64) for _ in range(20))
    if arguments.json:
        print(json.dumps({"kernels": counts, "host_ms": host}, indent=2))
    else:
        print_table(counts)
        print(f"The host takes {host:.3f} ms to enqueue a step on the stand-in driver")


if __name__ == "__main__":
    main()
