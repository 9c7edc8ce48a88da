"""From a sweep file to its runs. docs/experiments.md describes the keys."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.identity import digest
from cudatrainer.runs.mistakes import idle_settings
from cudatrainer.runs.recognition import is_released
from cudatrainer.runs.settling import Origin
from cudatrainer.runs.stages import check_beginning, check_later_stage, stages_of
from cudatrainer.settings import (
    CAISSA,
    DEVICE,
    OPTIONS,
    SEED,
    STAGE_KEYS,
    Settings,
    architecture_of,
    for_random_weights,
    read_config,
    schedule_positions,
)
from cudatrainer.support import values
from cudatrainer.support.config import STAGES, Flags, at_line_of, entries_in, flags_in, setting_in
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
LONGEST_DATA = 10**11  # stands for the data in checks, so that no length which a recipe chooses is too short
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


def _names(tried: Sequence[object]) -> Iterator[str]:
    """Values that differ only in what a name cannot hold are told apart by a hash, from the second on."""
    firsts: dict[str, object] = {}
    for value in tried:
        name = _in_a_name(value)
        yield name if firsts.setdefault(name.lower(), value) == value else f"{name}~{digest(value)[:8]}"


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

    def _trial_entries(self) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        return entries_in(self._section("trials"), self._path, "fast: {LR: 3e-3}")

    def _grid_entries(self) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        return entries_in(self._section("grid"), self._path, "LR: [1e-3, 3e-3]")

    def require_few(self, seeds: int) -> None:
        """Before any setting is read, since an alias can stand for a hundred stages."""

        def length_of(node: yaml.Node) -> int:
            return len(node.value) if isinstance(node, yaml.SequenceNode) else 1

        def stages_in(node: yaml.Node) -> int:
            pairs = node.value[:MAX_RUNS] if isinstance(node, yaml.MappingNode) else []
            return max((length_of(value) for key, value in pairs if key.value == STAGES), default=1)

        trials = sum(stages_in(node) for _, node in self._trial_entries().values()) or 1
        if (
            runs := seeds * trials * math.prod(length_of(node) for _, node in self._grid_entries().values())
        ) > MAX_RUNS:
            raise TrainerError(
                f"{self._path}: a sweep has at most {MAX_RUNS:,} runs, with its trials' stages, and this has {runs:,}"
            )

    def trials(self) -> list[Choice]:
        trials = []
        for name, (key, node) in self._trial_entries().items():
            with at_line_of(key, self._path):
                try:
                    STAGE_KEYS["name"](name)
                except ValueError as error:
                    raise TrainerError(f"a trial's name: expected {error}, not {name!r}") from None
            trials.append(Choice(name, flags_in(self._mapping(node), self._path, _check)))
        return trials or [Choice("", {})]

    def grid(self) -> Iterator[list[Choice]]:
        for flag, (key, node) in self._grid_entries().items():
            with at_line_of(key, self._path):
                if not isinstance(node, yaml.SequenceNode) or not node.value:
                    raise TrainerError(f"{flag}: expected a list of the values to try, in square brackets")
                tried = list(map(setting_in, node.value))
                axis = [Choice(f"{flag}={name}", {flag: each}) for name, each in zip(_names(tried), tried, strict=True)]
                for choice in axis:
                    _check(choice.flags)
            yield axis


def _with(settings: Settings, flags: Flags, has_own_end: bool = False) -> Settings:
    """A new length brings its own end, or a grid over lengths would stop all its runs at the config's."""
    changes = Settings.from_flags(flags).given()
    return settings.changed(**({"stop_at": None} if "training_length" in changes and not has_own_end else {}) | changes)


def _combined(base: Settings, choices: Sequence[Choice], is_released: bool) -> Settings:
    """Every value that a run is named after holds. In a run of release 0.2, a later one could replace it."""
    settings, named = base, dict[str, str]()
    for choice in choices:
        flags = {OPTIONS[name].flag if name in OPTIONS else name for name in Settings.from_flags(choice.flags).given()}
        for flag in () if is_released else sorted(flags & named.keys()):
            raise TrainerError(f"both the trial {named[flag]} and the grid set {flag}; leave it to one of them")
        settings = _with(settings, choice.flags, "stopAt" in named and not is_released)
        named |= dict.fromkeys(flags, choice.name)
    if "stopAt" in named and not settings.stages:
        settings = settings.changed(stop_at=settings.stop_at)  # so that it is not taken for that of an earlier length
    return settings


def _as_one_config(settings: Settings) -> Settings:
    """A run's config has no flags after it, so it must say outright what the order of the changes has meant."""
    idle = [name for name, _ in idle_settings(settings) if settings.is_outdated(name)]
    stages = [dict(own) for own in settings.stages]
    for own, stage in zip(stages, stages_of(settings), strict=False):
        if stage.settings.stop_at is not None and not stage.settings.is_outdated("stop_at"):
            own["stop_at"] = stage.settings.stop_at
    return settings.without(idle).respelled({STAGES: stages} if stages else {})


def _completed(settings: Settings, is_released: bool) -> Settings:
    """A run must end, and all must be scored on the same positions."""
    if settings.validation_seed is None:
        settings = settings.changed(validation_seed=Settings.seed)
    if settings.stop_at is None and not settings.stages and settings.recipe in (None, CAISSA):
        settings = settings.changed(stop_at=schedule_positions(settings))
    if not (settings.net or settings.resume):  # or that file decides the architecture
        (first, *_), *later = stages_of(settings)
        check_beginning(first, Origin(architecture_of(first)), LONGEST_DATA, bool(settings.stages), is_released)
        architecture = architecture_of(for_random_weights(first))
        for stage in later:
            architecture = check_later_stage(stage, architecture, LONGEST_DATA, is_released)
    return settings if is_released else _as_one_config(settings)


def _is_released(folder: Path) -> bool:
    return folder.is_dir() and any(is_released(RunFolder(each)) for each in (folder, *folder.glob("*/")))


def read_sweep(path: Path) -> Sweep:
    file = _SweepFile(path)
    folder, config = Path(file.value("name", values.path, path.stem)), file.value("config", values.path, None)
    base = Settings.from_flags(read_config(Path(config)) if config else {}).as_read_from(path).changed(iterations=None)
    base = _with(base, file.settings())
    seeds = [Choice(f"seed={seed}", {"seed": seed}) for seed in file.value("seeds", values.several(SEED), [base.seed])]
    file.require_few(len(seeds))
    axes = [file.trials(), *file.grid()]

    runs: dict[str, Settings] = {}
    # Seeds change last, so that half a sweep has tried everything once.
    for seed, *choices in itertools.product(seeds, *axes):
        setting = _shortened(",".join(choice.name for choice in choices if choice.name), LONGEST_NAME)
        name = f"{setting},{seed.name}".lstrip(",")
        try:
            if name.lower() in runs:
                raise TrainerError("two runs would have this name; is a value listed twice?")
            is_old = _is_released(folder / name)
            runs[name.lower()] = _completed(
                _combined(base, [*choices, seed], is_old).changed(name=folder / name), is_old
            )
        except TrainerError as error:
            raise TrainerError(f"{path}: {name}: {error}") from None
    return Sweep(folder, list(runs.values()), file.value("devices", values.several(DEVICE), [base.device]))
