"""Times each kernel, the step, the loader and validation on real batches. It takes about a minute."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli.options import add_architecture, add_device, add_setting, checked, settings_of
from cudatrainer.settings import Settings
from cudatrainer.support.text import plural
from cudatrainer.support.values import abbreviated, number, paths

if TYPE_CHECKING:
    from cudatrainer.diagnostics.benchmark import Results

CHECKOUT_SAMPLE = Path(__file__).parents[2] / "data" / "trainingData"


def add_measuring(parser: argparse.ArgumentParser) -> None:
    """The scripts in benchmarks/ take these too."""
    defaults = Settings()
    add_device(parser, "auto")
    sample = str(CHECKOUT_SAMPLE) if CHECKOUT_SAMPLE.is_dir() else paths(defaults.data)[0]
    add_setting(parser, "data", sample, "training data")
    add_architecture(parser)
    add_setting(parser, "rounded", None, "whether the passes see rounded weights; else as in a new run")
    add_setting(parser, "batch_size", defaults.batch_size, "positions a step")
    add_setting(parser, "positions_per_iteration", defaults.positions_per_iteration, "positions an iteration")
    add_setting(parser, "validation_positions", defaults.validation_positions, "size of the validation set")
    parser.add_argument(
        "--seconds", type=checked(number(0, 600, above=True)), default=3, help="for each measurement (default: 3)"
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add_measuring(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _report(results: "Results") -> Iterator[str]:
    bandwidth, step = results["copy_bytes_per_second"], results["step_ms"]
    yield f"Device: {results['device']}"
    yield f"Network: {results['arch']}, {results['width']} wide, in batches of {results['batch_size']}"
    yield f"A plain copy moves {bandwidth / 1e9:.1f} GB/s"
    yield f"\n{'':24}{'ms':>10}{'least MB':>10}{'GB/s':>9}{'of a copy':>11}"
    kernels = [tuple(kernel.values()) for kernel in results["kernels"] if kernel["bytes"]]
    for name, ms, size in [*kernels, ("whole step", step, sum(kernel[2] for kernel in kernels))]:
        speed = 1000 * size / max(ms, 1e-6)
        yield f"{name:24}{ms:10.3f}{size / 1e6:10.0f}{speed / 1e9:9.1f}{speed / bandwidth:11.0%}"

    yield f"\n{'':24}{'ms':>10}{'positions/s':>13}"
    for name, key, size in (
        ("step", "step_ms", "batch_size"),
        ("step, frozen FT", "frozen_step_ms", "batch_size"),
        ("step, one thread", "one_thread_step_ms", "batch_size"),
        ("step, the host's share", "host_ms", "batch_size"),
        ("validation", "validation_ms", "validation_size"),
        ("whole iteration", "iteration_ms", "iteration_size"),
    ):
        if key in results:
            yield f"{name:24}{results[key]:10.3f}{abbreviated(1000 * results[size] / max(results[key], 1e-6)):>13}"
    for loader in results["loader"]:
        name = f"loader, {loader['threads']} {plural('thread', loader['threads'])}"
        yield f"{name:34}{abbreviated(loader['positions_per_second']):>13}"
    yield f"\nA whole iteration runs at {results['share']:.0%} of the step's rate"


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.diagnostics.benchmark import Benchmark

    results = Benchmark(settings_of(arguments), arguments.seconds).run()
    print(json.dumps(results, indent=2) if arguments.json else "\n".join(_report(results)))
