"""Describes a checkpoint (Caissa's layout or circle) or a packed net, and verifies it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cudatrainer.cli.options import add_setting, asked_by
from cudatrainer.formats import net_files
from cudatrainer.formats.checkpoint import Checkpoint, read_summary
from cudatrainer.formats.circle import read_circle
from cudatrainer.formats.circle_model import fitting_architectures, side_file
from cudatrainer.nets.architecture import Architecture
from cudatrainer.runs.identity import LATER_DEFAULTS, as_text
from cudatrainer.runs.state import RunState
from cudatrainer.support.text import printable

Facts = Iterator[tuple[str, object]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    add_setting(parser, "arch", None, "of a file that does not tell its own")


def _architecture_facts(architecture: Architecture) -> Facts:
    yield "arch", architecture.name
    yield "width", architecture.width


def _checkpoint_facts(path: Path, checkpoint: Checkpoint) -> Facts:
    model = checkpoint.model
    yield from _architecture_facts(model.architecture)
    yield "positions", checkpoint.positions
    for layer in model.architecture.topology.layers:
        output_buckets, rows, outputs = layer.shape
        yield (
            layer.name,
            f"{rows - bool(layer.biases)} x {outputs} x {output_buckets}, {model.steps[layer.name]} Adam steps",
        )
    if checkpoint.run is not None:
        state = RunState.from_trailer(path, checkpoint.run)
        yield "run", state.run_id
        yield "iterations", state.iterations
        yield "warm-up", f"{min(state.iterations, state.warmup_iterations)} of {state.warmup_iterations}"
        yield "sampler", "window {}, offset {}".format(*state.cursor)
        yield "metric", state.metric
        yield "best metric", state.best_metric
        yield from ((flag, value) for flag, value in (LATER_DEFAULTS | state.settings).items() if flag != "arch")


def _facts(path: Path, asked: Architecture | None) -> Facts:
    from cudatrainer.runs.loading import layout_at, load_checkpoint, load_packed

    layout, has_checksum = layout_at(path, asked), False
    if layout == "pnn":
        net = load_packed(path, asked)
        yield "layout", net_files.identify(path, net.architecture).container.title
        if net.description is not None:
            yield "description", printable(net.description.decode(errors="replace"))
        yield from _architecture_facts(net.architecture)
        for layer in (each for each in net.architecture.topology.layers if each.packed_tensors):
            arrays = net.of_layer(layer)
            kind = "values" if any(array.dtype.kind == "f" for array in arrays) else "integers"
            yield layer.name, f"{kind} from {min(map(np.min, arrays))} to {max(map(np.max, arrays))}"
    elif layout == "caissa":
        summary = read_summary(path)
        has_checksum = summary.run is not None
        yield "layout", f"Caissa checkpoint, {'with' if has_checksum else 'without'} a trailer"
        if summary.foreign_bytes:
            yield f"unknown bytes after {summary.architecture.dense[-1].name}", summary.foreign_bytes
        yield from _checkpoint_facts(path, load_checkpoint(path))
    else:
        circle, has_checksum = read_circle(path)[0], side_file(path).exists()
        yield "layout", f"circle checkpoint, {'with' if has_checksum else 'without'} a side file"
        yield "tensors", f"{len(circle.weights)}, of {', '.join(str(t.size) for t in circle.weights)} floats"
        yield "optimizer state", "Adam" if circle.moments else "none"
        yield from (("step", circle.step), ("epoch", circle.epoch))
        if has_checksum or fitting_architectures(path, circle.weights, asked=asked):
            yield from _checkpoint_facts(path, load_checkpoint(path, asked))
        else:
            yield "network", "not Caissa's"
    yield "verified", "structure and checksum" if has_checksum else "structure (the file has no checksum)"


def run(arguments: argparse.Namespace) -> None:
    for key, value in list(_facts(arguments.file, asked_by(arguments))):
        print(f"{key}: {as_text(value) or 'none'}")
