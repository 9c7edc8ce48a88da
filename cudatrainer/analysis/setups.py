"""How the settings of runs differ, and whether that spoils a comparison of their errors."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from cudatrainer.analysis.history import History, Process, count_in
from cudatrainer.analysis.output import some_of
from cudatrainer.dataset.hold_out import Worth
from cudatrainer.runs.identity import IMPLIED, as_text
from cudatrainer.runs.settings_file import PATH_KEYS, TERMS_KEY, WORTH_KEY, entries_of, terms_in
from cudatrainer.settings import FILTER_FLAGS, OPTIONS, Kind
from cudatrainer.support.values import abbreviated

ABSENT = "-"
# These differ between any two runs.
BOOKKEEPING = ("command", "started", "name", "run", TERMS_KEY, "validationScored", "validationFilters")
# These say how a process began or ended, so a resume changes them without changing the run.
OF_ONE_PROCESS = (*BOOKKEEPING, "net", "resume", "restartSchedule", "startPositions", "warmupIterations")
# A run of Caissa's trainer, or an older one of ours, lacks some keys, and behaves as their defaults say.
DEFAULTS = {key: as_text(value) for key, value in entries_of(IMPLIED).items()}
VALIDATION_KEYS = (
    "validationPositions",
    *FILTER_FLAGS,
    "scoreScale",
    "frozenVariantsMask",
    "evalScale",  # it makes the targets
)
# The seeds of one setting may differ in these: none of them but the seed changes what is trained.
INCIDENTAL = {
    *(*BOOKKEEPING, "build", "ranks", "startPositions", "resumed at", "dataPath", "validationData"),
    *("seed", "validationSeed", "pieceCountKeepProb"),
    *(option.flag for option in OPTIONS.values() if option.kind == Kind.PROCESS and option.flag != "stopAt"),
}
SEED_IN_NAME = re.compile(r"(?i)^seed[=_-]?[0-9]+[,_ -]?|[,_ -]?seed[=_-]?[0-9]+")
TRUTHS = {"true": "true", "on": "true", "false": "false", "off": "false"}


class SettingRow(NamedTuple):
    key: str
    values: list[str]  # by run
    courses: list[object]  # by run: equal where the values mean the same, and None where nothing is known

    @property
    def differs(self) -> bool:
        return len(set(self.courses) - {None}) > 1 and self.key not in BOOKKEEPING


class Setting(NamedTuple):
    """The runs that differ only in their seeds."""

    label: str
    runs: list[int]


def _meaning(value: str) -> str:
    """The same for 1e-4, 0.0001, and that number's float32 printed in full."""
    if value.lower() in TRUTHS:
        return TRUTHS[value.lower()]
    if not value.isdigit():
        with suppress(ValueError):
            number = float(re.sub(r"^([0-9]+),([0-9]+)", r"\1.\2", value))
            return str(int(number)) if number.is_integer() else f"{number:.6g}"
    return value


def _changes(run: History, key: str) -> list[tuple[int, str]]:
    """The setting's values, each with the positions from which it held."""
    changes: list[tuple[int, str]] = []
    for process in run.processes[:1] if key in OF_ONE_PROCESS else run.processes:
        if key in process and not (changes and _meaning(changes[-1][1]) == _meaning(process[key])):
            changes.append((count_in(process, "startPositions"), process[key]))
    return changes


def _describe(changes: list[tuple[int, str]]) -> str:
    texts = [f"{value or 'none'} from {abbreviated(positions)}" for positions, value in changes[1:]]
    return ", then ".join([changes[0][1] or "none", *texts]) if changes else ABSENT


def _course(run: History, key: str, changes: list[tuple[int, str]]) -> object:
    if changes:
        return _meaning(changes[0][1]), *((positions, _meaning(value)) for positions, value in changes[1:])
    return (_meaning(DEFAULTS.get(key, "")),) if run.processes and not key.endswith("Fingerprint") else None


def setting_rows(runs: Sequence[History]) -> list[SettingRow]:
    rows = []
    for key in dict.fromkeys(key for run in runs for process in run.processes for key in process):
        by_run = [_changes(run, key) for run in runs]
        courses = [_course(run, key, changes) for run, changes in zip(runs, by_run, strict=True)]
        rows.append(SettingRow(key, list(map(_describe, by_run)), courses))
    resumes = [", ".join(abbreviated(count_in(p, "startPositions")) for p in run.processes[1:]) for run in runs]
    if any(resumes):
        rows.append(SettingRow("resumed at", [text or "never" for text in resumes], list(resumes)))
    return rows


def _shared_label(labels: Sequence[str]) -> str:
    bare = {SEED_IN_NAME.sub("", label) for label in labels}
    return bare.pop() if len(bare) == 1 and "" not in bare else labels[0] + (" etc." if len(labels) > 1 else "")


def settings_among(runs: Sequence[History]) -> list[Setting]:
    """A second run with the same seed is no further sample of its setting, so it stands apart."""
    rows = [row for row in setting_rows(runs) if row.key not in INCIDENTAL]
    groups: dict[object, list[int]] = {}
    seen: Counter[object] = Counter()
    for index, run in enumerate(runs):
        # A later stage begins from a file that is named after its seed.
        recipe = tuple(SEED_IN_NAME.sub("", str(row.courses[index])) for row in rows) if run.processes else index
        seen[sample := (recipe, *(_meaning(value) for _, value in _changes(run, "seed")))] += 1
        groups.setdefault((recipe, seen[sample]), []).append(index)
    own = [[runs[index].label for index in group] for group in groups.values()]
    shared = Counter(map(_shared_label, own))
    labels = (_shared_label(each) if shared[_shared_label(each)] == 1 else each[0] for each in own)
    return list(map(Setting, labels, groups.values()))


def worth_of(process: Process) -> Worth:
    """Release 0.2 does not record it. Its validation data was held out unless it lay within the training data."""
    if process.get(WORTH_KEY) in set(Worth):
        return Worth(process[WORTH_KEY])
    data, validation = (
        {*map(os.path.normpath, filter(None, process.get(key, "").split(";")))} for key in PATH_KEYS.values()
    )
    overlaps = any(place in data or (os.path.dirname(place) in data and "." in place) for place in validation)
    return Worth.HELD_OUT if validation and not overlaps else Worth.TRAINING


def _validation_recipe(process: Process) -> dict[str, str]:
    """All that decides which positions the validation set holds."""
    recipe = {"seed": _meaning(process.get("validationSeed") or process.get("seed", DEFAULTS["seed"]))}
    recipe |= {key: _meaning(process.get(key, DEFAULTS[key])) for key in VALIDATION_KEYS}
    if recipe["frozenVariantsMask"] != "0":  # which positions that leaves out depends on the architecture
        recipe["frozenVariantsMask"] += process.get("arch", "")
    recipe["pieceCountKeepProb"] = process.get("pieceCountKeepProb", "")
    if filters := process.get("validationFilters"):
        recipe |= {"filters": filters, "pieceCountKeepProb": ""}
    recipe["trainer"] = "cudatrainer" if process.get("build", "").startswith("cudatrainer") else "Caissa"
    recipe["held out"] = worth_of(process)
    if not process.get("validationFingerprint"):
        split = (terms := terms_in(process)) and terms.hold_out
        is_split = split and split.threshold
        recipe["held out"] += f" {split}" if is_split else ""
        recipe["dataWeights"] = "" if is_split else process.get("dataWeights", "")
    fingerprint = process.get("validationFingerprint") or process.get("dataFingerprint")
    recipe["data"] = fingerprint or f"{count_in(process, 'dataFiles')}:{count_in(process, 'dataBytes')}"
    return recipe


def _causes(first: Process, second: Process) -> list[str]:
    one, other = _validation_recipe(first), _validation_recipe(second)
    if one["trainer"] != other["trainer"]:  # only one of them has a fingerprint: compare files and bytes
        one["data"], other["data"] = (":".join(recipe["data"].split(":")[:2]) for recipe in (one, other))
    return [key for key in one if one[key] != other.get(key, one[key])]


def _process_at(run: History, positions: int | None) -> Process:
    begun = [p for p in run.processes if positions is None or count_in(p, "startPositions") < positions]
    return begun[-1] if begun else run.processes[0]


def validated_alike(runs: Sequence[History], positions: int | None = None) -> list[list[int]]:
    """The runs by their validation set at `positions`, or last; those with held-out data first."""
    groups: list[list[int]] = []
    processes = [_process_at(run, positions) if run.processes else {} for run in runs]
    for index, process in enumerate(processes):
        alike = (group for group in groups if not _causes(processes[group[0]], process))
        if group := next(alike, None):
            group.append(index)
        else:
            groups.append([index])
    return sorted(groups, key=lambda group: (list(Worth).index(worth_of(processes[group[0]])), -len(group)))


def saw_other_data(one: History, other: History) -> bool:
    """Whether they name the same training data, and it changed between them."""
    places, contents = (
        [[*dict.fromkeys(p.get(key) for p in run.processes)] for run in (one, other)]
        for key in ("dataPath", "dataFingerprint")
    )
    return places[0] == places[1] and contents[0] != contents[1]


def validation_warnings(runs: Sequence[History], positions: int | None = None) -> Iterator[str]:
    """About the validation sets that were in use at `positions`, or last."""
    known = [run for run in runs if run.processes]
    for run in runs:
        if not run.processes and len(runs) > 1:
            yield f"{run.label} has no settings file, so its validation set may differ from the others'"
        for before, after in zip(run.processes, run.processes[1:], strict=False):
            if causes := _causes(before, after):
                yield (
                    f"{run.label} changed its validation set at {count_in(after, 'startPositions'):,} positions "
                    f"({', '.join(causes)}): its validation errors before and after are not comparable"
                )
    unlike: dict[tuple[str, ...], list[str]] = {}
    for run in known[1:]:
        if causes := _causes(_process_at(known[0], positions), _process_at(run, positions)):
            unlike.setdefault(tuple(causes), []).append(run.label)
    has_changed = any(_causes(_process_at(run, positions), _process_at(run, None)) for run in known)
    when = f" at {positions:,} positions" if positions and has_changed else ""
    for reasons, labels in unlike.items():
        yield (
            f"the validation sets of {known[0].label} and {some_of(labels)} differ ({', '.join(reasons)}){when}: their "
            f"validation errors are not comparable{'; give them one --validationSeed' if reasons == ('seed',) else ''}"
        )
