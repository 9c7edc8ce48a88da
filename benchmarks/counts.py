"""Counts what each CUDA kernel does in one real step. Run it as `tests/emulator/run python -m benchmarks.counts`."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

from cuda.pathfinder import find_nvidia_binary_utility

from benchmarks.cards import card_rows
from benchmarks.machine_code import SMS, innermost_loops, resources
from benchmarks.verdicts import print_table
from cudatrainer.cli import benchmark
from cudatrainer.cli.options import settings_of
from cudatrainer.device import cuda
from cudatrainer.device.cuda import CudaDevice
from cudatrainer.diagnostics.benchmark import Benchmark, host_milliseconds
from cudatrainer.diagnostics.checks import check_catch_up
from cudatrainer.diagnostics.harness import Harness
from cudatrainer.diagnostics.profile import due_weights, least_traffic
from cudatrainer.nets.presets import CAISSA_15
from kernels import backward
from kernels.units import in_training

HEAVY_SHARE = 0.05  # of the step's instructions or bytes
ADAMW_BYTES = 28  # of a weight: it and its two moments are read and written, and its gradient is read
CARDS = (7, 5), (8, 6), (8, 9), (9, 0), (12, 0)

Counts = dict[str, dict[str, Any]]


def count_launches(work: Callable[[], object]) -> dict[str, Counter[str]]:
    """The emulator's counts of the kernels that `work()` launches, summed by kernel."""
    kernels: dict[str, Counter[str]] = {}
    with tempfile.NamedTemporaryFile("r") as log, mock.patch.dict(os.environ, EMULATOR_COUNTS=log.name):
        work()
        for launch in map(json.loads, log):
            totals = kernels.setdefault(launch.pop("kernel"), Counter())
            totals.update(launch)
            totals["barriers"] = launch["barriers"]  # those in the code
    return kernels


def count_step(device: CudaDevice, harness: Harness) -> Counts:
    """A step of an iteration, with any plans for the next. It leaves the iteration unfinished."""
    harness.enqueue(1)
    counts: Counts = {name: dict(found) for name, found in count_launches(lambda: harness.enqueue(1)).items()}
    totals = {key: sum(kernel[key] for kernel in counts.values()) for key in ("instructions", "global_bytes")}
    for kernel in device.kernels:
        if found := counts.get(kernel.function.__name__.lstrip("_")):
            found["is_heavy"] = any(found[key] >= HEAVY_SHARE * total for key, total in totals.items())
            found |= {"sm_{}{}".format(*capability): resources(kernel, capability) for capability in SMS}
    return counts


def driver_calls(harness: Harness, steps: int = 1) -> list[tuple[Any, ...]]:
    """The function and the arguments of each call in a step or a burst, with the loader's wait for it to be free."""
    with mock.patch.dict(os.environ, EMULATOR_DRY_RUN="1"):
        harness.train(4 * steps)  # creates the events and the graphs
        harness.enqueue(steps)
        with mock.patch.object(cuda, "check", wraps=cuda.check) as check:
            harness.batches[0].uploaded.synchronize()
            harness.enqueue(steps)
        harness.network.finish()
    return [call.args for call in check.call_args_list]


def list_loop_instructions() -> float | None:
    """In the FT gradient's loops over a list, for four entries of 32 columns, on the card that needs the most."""
    if (disassembler := find_nvidia_binary_utility("nvdisasm")) is None:
        return None
    lengths = []
    for capability in CARDS:
        loops = innermost_loops(
            backward._ft_gradient_kernel(in_training(CAISSA_15.topology).form), capability, disassembler
        )
        lengths.append(statistics.median(len(loop) for loop in loops if any("IDP.4A" in line for line in loop)))
    return max(lengths) * 32 / backward.SPAN


class Target(NamedTuple):
    subject: str
    found: float | None
    limit: float | None


def flat_targets(harness: Harness, counts: Counts) -> list[Target]:
    steps = len(harness.bursts[0].batches)
    return [
        Target(
            "fewest blocks of a heavy kernel, at least", min(k["blocks"] for k in counts.values() if k["is_heavy"]), 512
        ),
        Target("driver calls", len(driver_calls(harness, steps)) / steps, 1),
        Target("bytes uploaded for a position", harness.bursts[0].step_bytes / harness.bursts[0].capacity, 33),
    ]


def targets(harness: Harness, counts: Counts) -> list[Target]:
    calls, ft_gradient = driver_calls(harness), counts["sum_ft_gradient"]
    cleared = sum(4 * call[3] for call in calls if call[0] is cuda.driver.cuMemsetD32Async)
    least = sum(least_traffic(harness.batches[0], harness.batches[1], keeps_slabs=True).values())
    return [
        Target("SASS instructions for four entries of 32 columns, worst card", list_loop_instructions(), 20),
        Target("global bytes requested, MB", sum(kernel["global_bytes"] for kernel in counts.values()) / 1e6, 7000),
        Target("least DRAM bytes, calculated from the batches, MB", least / 1e6, 1550),
        Target("bytes cleared, MB", cleared / 1e6, 40),
        Target("update_ft: bytes requested, MB", counts["update_ft"]["global_bytes"] / 1e6, 900),
        Target("sum_ft_gradient: wavefronts, M", ft_gradient["wavefronts"] / 1e6, 65),
        Target("sum_ft_gradient: slab bytes written, MB", ft_gradient["stored_bytes"] / 1e6, 400),
        Target("driver calls", len(calls), 26),
    ]


def rules(harness: Harness, counts: Counts) -> list[Target]:
    """What holds for any net with king buckets."""
    heavy, batches = [kernel for kernel in counts.values() if kernel["is_heavy"]], harness.batches[:2]
    least, needed = least_traffic(batches[0], batches[1], keeps_slabs=True), ADAMW_BYTES * due_weights(*batches)
    updates = least["update_ft"] + least.get("update_threats", 0)
    unused = max(1 - kernel["distinct_bytes"] / (32 * kernel["sectors"]) for kernel in heavy)
    return [
        Target("least DRAM bytes, calculated from the batches, MB", sum(least.values()) / 1e6, None),
        Target("the same against dense AdamW on the due rows", sum(least.values()) / needed, 1.15),
        Target("those of the tables' updates alone against it", updates / needed, None),
        Target("heavy kernels: the most unused sector bytes, %", 100 * unused, 10),
        Target(
            "heavy kernels: the fewest warps an SM, at least",
            min(k[sm]["resident_warps"] for k in heavy for sm in ("sm_86", "sm_90")),
            16,
        ),
        Target(
            "heavy kernels: the busiest block, %", 100 * max(k["busiest_block"] / k["instructions"] for k in heavy), 0.5
        ),
        Target("spilled bytes", sum(k[sm]["spilled_bytes"] for k in counts.values() for sm in ("sm_86", "sm_90")), 0),
        Target("bytes uploaded for a position", batches[0].memory.size / batches[0].capacity, None),
        Target("driver calls", len(driver_calls(harness)), None),
    ]


def print_kernels(counts: Counts) -> None:
    def millions(count: int) -> str:
        return f"{count / 1e6:.1f}"

    step: Counter[str] = Counter()
    for kernel in counts.values():
        step.update({key: value for key, value in kernel.items() if isinstance(value, int)})
    rows = []
    for name, kernel in [*counts.items(), ("step", dict(step, busiest_block=0))]:
        cells = [name, str(kernel["blocks"]), millions(kernel["instructions"]), f"{kernel['global_bytes'] / 1e6:.0f}"]
        cells.append(f"{kernel['distinct_bytes'] / (32 * kernel['sectors']):.0%}")
        cells.append(f"{kernel['busiest_block'] / kernel['instructions']:.2%}" if kernel["busiest_block"] else "")
        cells.append(millions(kernel["global_atomics"] + kernel["shared_atomics"]))
        cells += map(millions, (kernel["shared_accesses"], kernel["bank_conflicts"], kernel["wavefronts"]))
        if "sm_90" in kernel:
            cells += [str(kernel["sm_90"]["registers"]), str(kernel["sm_90"]["shared_bytes"])]
            cells.append(f"{kernel['sm_86']['resident_warps']}, {kernel['sm_90']['resident_warps']}")
        rows.append(cells)
    headings = "kernel|blocks|instructions, M|requested, MB|sectors used|busiest block|atomics, M|shared accesses, M"
    print_table(headings + "|bank conflicts, M|wavefronts, M|registers|shared bytes|warps on sm_86, sm_90", rows)
    print(f"\n{millions(step['copies'])} million of the instructions only copy a value\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmark.configure(parser)
    arguments = parser.parse_args()
    inputs = Benchmark(settings_of(arguments))
    with CudaDevice(0, 1) as device:
        if "emulator" not in device.description:
            sys.exit(__doc__)
        harness = Harness(device, inputs.model, inputs.batches)
        counts = count_step(device, harness)
        held = (flat_targets if inputs.architecture.topology.is_flat else rules)(harness, counts)
        if inputs.architecture == CAISSA_15:
            differing = Target(
                "values that differ from dense AdamW after 200 steps", check_catch_up(device, 200).error, 0
            )
            held += [*targets(harness, counts), differing]
        with mock.patch.dict(os.environ, EMULATOR_DRY_RUN="1"):
            host = min(host_milliseconds(harness, 64) for _ in range(20))
    if arguments.json:
        print(json.dumps({"kernels": counts, "targets": [each._asdict() for each in held], "host_ms": host}, indent=2))
        return
    print_kernels(counts)
    rows = [
        [name, "needs nvdisasm" if found is None else f"{found:.4g}", "" if limit is None else f"{limit}"]
        for name, found, limit in held
    ]
    print_table("in a step|found|target", rows)
    if not inputs.architecture.topology.is_flat:
        least = least_traffic(harness.batches[0], harness.batches[1], keeps_slabs=True)
        print()
        headings = "card, calculated|floor, ms|positions/s at the floor|free L1 products would save"
        print_table(headings, card_rows(counts, least, arguments.batchSize))
    print(f"\nThe host takes {host:.3f} ms to enqueue a step on the stand-in driver")


if __name__ == "__main__":
    main()
