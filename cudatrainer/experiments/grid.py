"""From a sweep file to its runs. docs/experiments.md describes the keys."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.runs.identity import digest
from cudatrainer.runs.recipe import check_recipe
from cudatrainer.runs.stages import stages_of
from cudatrainer.settings import DEVICE, SEED, STAGE_KEYS, Settings, for_random_weights, read_config, schedule_positions
from cudatrainer.support import values
from cudatrainer.support.config import Flags, at_line_of, entries_in, flags_in, setting_in
from cudatrainer.support.text import suggestion
from cudatrainer.support.yaml_text import read_yaml, value_of

KEYS = "name", "config", "settings", "trials", "grid", "seeds", "devices"
RESERVED = {
    "name": "a sweep names its runs; give its own folder as `name` at the top",
    "seed": "give the sweep `seeds`, at the top",
    "device": "give the sweep `devices`, at the top",
    "iterations": "a run of a sweep ends at its trainingLength or stopAt",
}
MAX_RUNS = 10_000
LONGEST_VALUE, LONGEST_NAME = 40, 160  # a run's files add to its name, and a file system takes 255 bytes


class Choice(NamedTuple):
    """One point on one of the sweep's axes."""

    name: str
    flags: Flags


class Sweep(NamedTuple):
    folder: Path
    runs: list[Settings]
    devices: Sequence[str]


def _check(flags: Flags) -> None:
    for flag in flags.keys() & RESERVED.keys():
        raise TrainerError(f"{flag}: {RESERVED[flag]}")
    Settings.from_flags(flags)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 9]}~{digest(text)[:8]}"


def _in_a_name(value: object) -> str:
    text = "+".join(value) if isinstance(value, list) else str(value)
    return _shortened(re.sub(r"[^A-Za-z0-9.=+-]+", "_", text) if value else "none", LONGEST_VALUE)


class _SweepFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = entries_in(read_yaml(path), path, "seeds: [1, 2, 3]")
        for name, (key, _) in self._entries.items():
            if name not in KEYS:
                with at_line_of(key, path):
                    hint = suggestion(name, KEYS) or f"; the keys are {', '.join(KEYS)}"
                    raise TrainerError(f"unknown key {name!r}{hint}")

    def value(self, key: str, parse: values.Parser, default: object) -> Any:
        if key not in self._entries:
            return default
        with at_line_of(node := self._entries[key][1], self._path):
            try:
                if (text := value_of(node)) is None or (parsed := parse(text)) == ():
                    raise ValueError("a value")
            except ValueError as error:
                raise TrainerError(f"{key}: expected {error}") from None
            return parsed

    def _mapping(self, node: yaml.Node) -> yaml.Node | None:
        """A key with nothing after it changes nothing."""
        return None if isinstance(node, yaml.ScalarNode) and value_of(node) is None else node

    def _section(self, key: str) -> yaml.Node | None:
        return self._mapping(self._entries[key][1]) if key in self._entries else None

    def settings(self) -> Flags:
        return flags_in(self._section("settings"), self._path, _check)

    def trials(self) -> list[Choice]:
        entries, trials = entries_in(self._section("trials"), self._path, "fast: {LR: 3e-3}"), []
        self.require_few(len(entries))
        for name, (key, node) in entries.items():
            with at_line_of(key, self._path):
                try:
                    STAGE_KEYS["name"](name)
                except ValueError as error:
                    raise TrainerError(f"a trial's name: expected {error}, not {name!r}") from None
            trials.append(Choice(name, flags_in(self._mapping(node), self._path, _check)))
        return trials or [Choice("", {})]

    def grid(self) -> Iterator[list[Choice]]:
        for flag, (key, node) in entries_in(self._section("grid"), self._path, "LR: [1e-3, 3e-3]").items():
            with at_line_of(key, self._path):
                if not isinstance(node, yaml.SequenceNode) or not node.value:
                    raise TrainerError(f"{flag}: expected a list of the values to try, in square brackets")
                self.require_few(len(node.value))
                axis = [Choice(f"{flag}={_in_a_name(value)}", {flag: value}) for value in map(setting_in, node.value)]
                for choice in axis:
                    _check(choice.flags)
            yield axis

    def require_few(self, runs: int) -> None:
        if runs > MAX_RUNS:
            raise TrainerError(f"{self._path}: a sweep has at most {MAX_RUNS:,} runs, and this has {runs:,} or more")


def _with(settings: Settings, flags: Flags) -> Settings:
    """A new length brings its own end, or a grid over lengths would stop all its runs at the config's."""
    changes = Settings.from_flags(flags).given()
    return settings.changed(**({"stop_at": None} if "training_length" in changes else {}) | changes)


def _completed(settings: Settings) -> Settings:
    """A run must end, and all must be scored on the same positions."""
    if settings.validation_seed is None:
        settings = settings.changed(validation_seed=Settings.seed)
    if settings.stop_at is None and not settings.stages:
        settings = settings.changed(stop_at=schedule_positions(settings))
    if not (settings.net or settings.resume):  # or that file decides the architecture
        for stage in stages_of(for_random_weights(settings)):
            check_recipe(stage.settings, stage.settings.revive_dead_neurons)
    return settings


def read_sweep(path: Path) -> Sweep:
    file = _SweepFile(path)
    folder, config = Path(file.value("name", values.path, path.stem)), file.value("config", values.path, None)
    base = Settings.from_flags(read_config(Path(config)) if config else {}).changed(iterations=None)
    base = _with(base, file.settings())
    seeds = [Choice(f"seed={seed}", {"seed": seed}) for seed in file.value("seeds", values.several(SEED), [base.seed])]
    axes = [file.trials(), *file.grid()]
    file.require_few(math.prod(map(len, [seeds, *axes])))

    runs: dict[str, Settings] = {}
    # Seeds change last, so that half a sweep has tried everything once.
    for seed, *choices in itertools.product(seeds, *axes):
        setting = _shortened(",".join(choice.name for choice in choices if choice.name), LONGEST_NAME)
        name, settings = f"{setting},{seed.name}".lstrip(","), base
        try:
            if name.lower() in runs:
                raise TrainerError("two runs would have this name; is a value listed twice?")
            for choice in (*choices, seed):
                settings = _with(settings, choice.flags)
            runs[name.lower()] = _completed(settings.changed(name=folder / name))
        except TrainerError as error:
            raise TrainerError(f"{path}: {name}: {error}") from None
    return Sweep(folder, list(runs.values()), file.value("devices", values.several(DEVICE), [base.device]))
