"""Tells from a folder's settings files alone whether a command is that of its run.

A finished stage, or a run of a sweep, may have lost its checkpoints and its data by now.
"""

import os
from contextlib import suppress
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.identity import FINGERPRINT_KEYS, as_text, differences
from cudatrainer.runs.run_data import DataOpener
from cudatrainer.runs.settings_file import TERMS_KEY, entries_of, has_paths_of, read_settings_files, terms_in
from cudatrainer.runs.terms import read_under
from cudatrainer.settings import CAISSA, OPTIONS, Kind, Settings, for_random_weights

FREE_KEYS = {"dataPath", "validationData", *(o.flag for o in OPTIONS.values() if o.kind == Kind.PROCESS)}
START_KEYS = {option.flag for option in OPTIONS.values() if option.kind == Kind.START}
OF_THE_WEIGHTS = {"arch", "accumulatorSize", "evalScale", "ftInit"}


def is_released(folder: RunFolder) -> bool:
    """Whether release 0.2, or an earlier one, has begun its run."""
    records = read_settings_files(folder)
    return bool(records) and TERMS_KEY not in records[-1] and records[-1].get("build", "").startswith("cudatrainer")


def _data_changes(record: dict[str, str], settings: Settings) -> list[str]:
    """Data may move, and it may change where it is."""
    if has_paths_of(record, settings):
        return []
    with suppress(TrainerError):
        if DataOpener().of(settings, terms_in(record)).fingerprints == [record.get(key) for key in FINGERPRINT_KEYS]:
            return []
    return differences(
        record, {"dataPath": as_text(settings.data), "validationData": as_text(settings.validation_data)}
    )


def _changes_from(record: dict[str, str], asked: Settings, is_later_stage: bool) -> list[str]:
    settings, free = read_under(asked, terms_in(record)), set(FREE_KEYS)
    if is_later_stage or settings.net or settings.resume:
        free |= OF_THE_WEIGHTS
    else:
        settings = for_random_weights(settings)
    if is_later_stage or record.get("startPositions") != "0":
        free |= START_KEYS
    for flag, source in (("net", settings.net), ("resume", settings.resume)):
        was = record.get(flag)
        if was and source and (not os.path.exists(was) or os.path.abspath(was) == os.path.abspath(source)):
            free.add(flag)  # a start file may have moved
        if (
            is_later_stage
            and source
            and record.get("startPositions") == "0"
            and Path(was or "").name != Path(source).name
        ):
            free.remove(flag)  # it is named after the stage before
    entries = entries_of(settings) | {"positionsPerIteration": settings.iteration_size}
    if settings.warmup_iterations is None:  # on record is what the run made of it
        free.add("warmupIterations")
    now = {key: " ".join(as_text(value).split()) for key, value in entries.items() if key not in free}
    return differences({"recipe": CAISSA} | record, now) + _data_changes(record, settings)


def changes_in(asked: Settings, is_later_stage: bool = False) -> list[str]:
    """How `asked` differs from the command that began its folder's run, unless it is as that run is now."""
    records = read_settings_files(RunFolder(asked.name))
    if not records or (asked.resume and not asked.restart_schedule):  # a plain resume may change anything
        return []
    first = min(records, key=lambda record: (record.get("startPositions") != "0", record.get("started", "")))
    changes = _changes_from(first, asked, is_later_stage)
    is_as_now = changes and records[-1] is not first and not _changes_from(records[-1], asked, is_later_stage)
    return [] if is_as_now else changes
