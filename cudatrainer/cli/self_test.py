"""Reports the versions in use, and checks every kernel, whole steps and repeatability on this machine's device."""

import argparse
from collections.abc import Iterator

from cudatrainer.cli.options import add_architecture, add_device, add_setting, settings_of
from cudatrainer.diagnostics.versions import findings
from cudatrainer.errors import TrainerError
from cudatrainer.settings import architecture_of
from kernels.buffers import MAX_STEPS_SINCE_SYNC
from kernels.spec import TILE


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser, "auto")
    add_architecture(parser)
    add_setting(parser, "batch_size", 2000, "positions a step")


def run(arguments: argparse.Namespace) -> None:
    for name, version, remedy in findings():
        print(f"{name}: {version}" + (f" - MISMATCH: {remedy}" if remedy else ""), flush=True)

    from cudatrainer.device import open_device
    from cudatrainer.diagnostics.checks import (
        UNUSUAL,
        Check,
        check_catch_up,
        check_kernels,
        check_steps,
        check_unusual_recipe,
    )
    from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples

    device, reason = open_device(arguments.device, arguments.threads)
    # The CPU's own peer is the CPU on another number of threads.
    with device, open_device("cpu", 3 if arguments.threads == 1 else 1)[0] as peer:
        print(f"Device: {device.label}, {device.description} ({reason})", flush=True)
        model = lively_model(architecture_of(settings_of(arguments)))
        print(f"Network: {model.architecture}", flush=True)
        batches = [random_examples(model.architecture, arguments.batchSize, seed) for seed in (1, 2)]
        harness, checks = Harness(device, model, batches), []

        def every_check() -> Iterator[Check]:
            yield from check_kernels(harness, model, batches[0])
            yield from check_steps(harness, model, batches, peer)
            yield from check_unusual_recipe(device, model.architecture.with_width(TILE), arguments.batchSize)
            if not model.architecture.topology.is_flat:  # none of its rows is ever idle
                yield check_catch_up(device, MAX_STEPS_SINCE_SYNC + 6, model.architecture)
                yield check_catch_up(device, 20, model.architecture, UNUSUAL)

        for check in every_check():
            found = f"error {check.error:.1e}, limit {check.limit:.0e}" if check.limit else f"{check.error} differ"
            print(f"{'ok' if check.passed else 'FAILED':7}{check.kernel:20}{check.subject}: {found}", flush=True)
            checks.append(check)
    if failed := sum(not check.passed for check in checks):
        raise TrainerError(f"{failed} of {len(checks)} checks failed on {device.label}; do not train on it")
    print(f"All {len(checks)} checks passed")
