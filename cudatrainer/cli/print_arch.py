"""Prints an architecture as a file to start from: that of a preset, a checkpoint, a net or a YAML file."""

import argparse
import json
import re
from pathlib import Path

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.definition import KEYS
from cudatrainer.nets.presets import PRESETS, architecture_spelled, preset_text, spelling, spelling_of
from cudatrainer.support.file_kinds import starts_as


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="NAME|FILE", help=f"{', '.join(PRESETS)}, or a checkpoint, a net or a YAML file"
    )


def _text_of(architecture: Architecture) -> str:
    if architecture.name in PRESETS:
        return re.sub(r"(?m)^width: \d+", f"width: {architecture.width}", preset_text(architecture.name))
    entries = json.loads(spelling_of(architecture))
    in_order = {key: entries[key] for key in KEYS if key in entries}
    return yaml.safe_dump(in_order, default_flow_style=None, sort_keys=False, width=120)


def _architecture_in(path: Path) -> Architecture:
    if path.suffix.lower() in (".yaml", ".yml") or starts_as(path, r"(?m)\A[^\0]*^evalScale\s*:"):
        return architecture_spelled(spelling(path))
    from cudatrainer.runs.loading import find_net, layout_at, load_checkpoint

    return (find_net(path).net if layout_at(path) == "pnn" else load_checkpoint(path).model).architecture


def run(arguments: argparse.Namespace) -> None:
    source = arguments.source
    if source not in PRESETS and not Path(source).exists():
        raise TrainerError(f"{source}: no such file or preset; the presets are {', '.join(PRESETS)}")
    print(_text_of(PRESETS.get(source) or _architecture_in(Path(source))), end="")
