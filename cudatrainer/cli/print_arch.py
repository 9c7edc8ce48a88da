"""Prints an architecture as a file to start from: a preset's, or the one that a checkpoint or a .pnn holds."""

import argparse
import json
import re
from pathlib import Path

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.definition import KEYS
from cudatrainer.nets.presets import PRESETS, preset_text, spelling_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="NAME|FILE", help=f"{', '.join(PRESETS)}, or a checkpoint")


def _text_of(architecture: Architecture) -> str:
    if architecture.name in PRESETS:
        return re.sub(r"(?m)^width: \d+", f"width: {architecture.width}", preset_text(architecture.name))
    entries = json.loads(spelling_of(architecture))
    in_order = {key: entries[key] for key in KEYS if key in entries}
    return yaml.safe_dump(in_order, default_flow_style=None, sort_keys=False, width=120)


def run(arguments: argparse.Namespace) -> None:
    source = arguments.source
    if source not in PRESETS and not Path(source).exists():
        raise TrainerError(f"{source}: no such file or preset; the presets are {', '.join(PRESETS)}")
    print(_text_of(PRESETS.get(source) or read_any(Path(source)).model.architecture), end="")
