"""The architectures that `--arch` names: the files in this folder, or one of the user's own.

A setting spells an architecture as a preset's name or else as its whole definition, on one line of JSON. So a
checkpoint holds all that it needs, and a run does not depend on a file that may change.
"""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.definition import parse_definition
from cudatrainer.support import values
from cudatrainer.support.text import read_text

# Where two presets fit a file that does not say which it is, the first counts.
PRESET_NAMES = (
    *("caissa-15", "caissa-17", "caissa-12", "bullet-simple", "bullet-buckets", "bullet-multilayer", "threats"),
    *(f"stockfish-{version}" for version in ("15.1", "16", "16.1", "17.1", "small", "18", "19")),
)
MAX_DEFINITION_BYTES = 1 << 16
ADDED_FACTORIZER, ADDED_CLIP = "+factorizer", 0.99


def preset_text(name: str) -> str:
    return Path(__file__).with_name(f"{name}.yaml").read_text("utf-8")


PRESETS = {name: replace(parse_definition(preset_text(name), name), name=name) for name in PRESET_NAMES}
DEFAULT_PRESET = CAISSA_15 = PRESETS["caissa-15"]


def with_added_factorizer(architecture: Architecture) -> Architecture:
    """Its packed net is the same, since a factorizer exists only in training. One king bucket has nothing to share."""
    if architecture.pieces.factorizer or architecture.topology.is_flat:
        return architecture
    definition = json.loads(_with_width(architecture))
    definition["FT"]["factorizer"] = {"clip": ADDED_CLIP}
    added = parse_definition(json.dumps(definition), architecture.name)
    return replace(added, name=architecture.name + ADDED_FACTORIZER) if architecture.name in PRESETS else added


def _parsed(text: str, source: object, folder: Path | None = None) -> Architecture:
    """A copy of a preset is that preset, at whatever width. Some presets differ in nothing but their widths."""
    found = parse_definition(text, source, folder)
    known = itertools.chain(PRESETS.values(), map(with_added_factorizer, PRESETS.values()))
    alike = (each for each in known if each.definition == found.definition)
    return min(alike, key=lambda each: each.width != found.width, default=found).with_width(found.width)


def spelling_of(architecture: Architecture) -> str:
    """Beside a setting that gives the width."""
    return architecture.name if architecture.name in PRESETS else _with_width(architecture)


def _with_width(architecture: Architecture) -> str:
    return json.dumps({"width": architecture.width} | json.loads(architecture.definition))


@functools.lru_cache
def architecture_spelled(spelling: str) -> Architecture:
    return PRESETS.get(spelling) or _parsed(spelling, "the architecture")


class SpelledFile(str):
    """The spelling of an architecture file. It remembers the file, so that no output replaces it."""

    path: Path


yaml.SafeDumper.add_representer(SpelledFile, yaml.SafeDumper.represent_str)  # a sweep writes its settings as YAML


def files_of(spelled: object) -> list[Path]:
    """The file, if any, that a value of `--arch` was read from."""
    return [spelled.path] if isinstance(spelled, SpelledFile) else []


def spelling(value: object) -> str:
    """The parser of `--arch`."""
    if isinstance(value, str) and (value in PRESETS or value.startswith('{"')):
        architecture_spelled(value)
        return value
    if not isinstance(value, str | os.PathLike) or not ("." in str(value) or os.path.exists(value)):
        raise ValueError(f"{', '.join(PRESETS)} or a YAML file, such as an engine's in data/architectures/")
    path = Path(values.path(value))
    found = _parsed(read_text(path, MAX_DEFINITION_BYTES), path, path.parent)
    spelled = SpelledFile(found.name if found == PRESETS.get(found.name) else _with_width(found))
    spelled.path = path.absolute()
    return spelled


def _differing(one: dict[str, object], other: dict[str, object], prefix: str) -> Iterator[str]:
    for key in one | other:
        if isinstance(own := one.get(key), dict) and isinstance(others := other.get(key), dict):
            yield from _differing(own, others, f"{prefix}{key}.")
        elif own != other.get(key):
            yield f"{prefix}function (its code)" if key == "hash" else prefix + key


def differing_keys(first: Architecture, second: Architecture) -> list[str]:
    return list(_differing(json.loads(first.definition), json.loads(second.definition), ""))
