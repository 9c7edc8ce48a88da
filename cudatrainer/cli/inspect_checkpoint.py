"""Describes a checkpoint (Caissa's layout or circle) or a packed net, and verifies it."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cudatrainer.formats import exchange, pnn
from cudatrainer.formats.checkpoint import Checkpoint, read_summary
from cudatrainer.formats.circle import read_circle
from cudatrainer.model import shape_of, shape_of_packed
from cudatrainer.runs.state import RunState, as_text
from kernels.common import SPECS

Facts = Iterator[tuple[str, Any]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")


def _checkpoint_facts(path: Path, checkpoint: Checkpoint) -> Facts:
    yield "width", shape_of(checkpoint.model).width
    yield "positions", checkpoint.positions
    for spec, layer in zip(SPECS, checkpoint.model, strict=True):
        variants, rows, outputs = layer.weights.shape
        yield spec.name, f"{rows - 1} x {outputs} x {variants}, {layer.steps} Adam steps"
    if checkpoint.run is not None:
        state = RunState.from_trailer(path, checkpoint.run)
        yield "run", state.lineage
        yield "iterations", state.iterations
        yield "warm-up", f"{min(state.iterations, state.warmup_iterations)} of {state.warmup_iterations}"
        yield "sampler", "window {}, offset {}".format(*state.cursor)
        yield "metric", state.metric
        yield "best metric", state.best_metric
        yield from state.settings.items()


def _facts(path: Path) -> Facts:
    layout, has_checksum = exchange.layout_of(path), False
    if layout == "pnn":
        net = pnn.read_net(path)
        yield "layout", f"packed net (.pnn), format {pnn.read_version(path)}"
        yield "width", shape_of_packed(net).width
        yield from ((s.name, f"integers from {n.min()} to {n.max()}") for s, n in zip(SPECS, net, strict=True))
    elif layout == "caissa":
        summary = read_summary(path)
        has_checksum = summary.run is not None
        yield "layout", f"Caissa checkpoint, {'with' if has_checksum else 'without'} a trailer"
        if summary.foreign_bytes:
            yield "unknown bytes after L3", summary.foreign_bytes
        yield from _checkpoint_facts(path, exchange.read_any(path))
    else:
        circle, has_checksum = read_circle(path)[0], exchange.side_file(path).exists()
        yield "layout", f"circle checkpoint, {'with' if has_checksum else 'without'} a side file"
        yield "tensors", f"{len(circle.weights)}, of {', '.join(str(t.size) for t in circle.weights)} floats"
        yield "optimizer state", "Adam" if circle.moments else "none"
        yield from (("step", circle.step), ("epoch", circle.epoch))
        if has_checksum or exchange.circle_shape(circle.weights):
            yield from _checkpoint_facts(path, exchange.read_any(path))
        else:
            yield "network", "not Caissa's"
    yield "verified", "structure and checksum" if has_checksum else "structure (the file has no checksum)"


def run(arguments: argparse.Namespace) -> None:
    for key, value in list(_facts(arguments.file)):
        print(f"{key}: {as_text(value) or 'none'}")
