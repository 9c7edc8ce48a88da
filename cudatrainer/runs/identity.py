"""What makes two commands, or two runs, the same.

Checkpoints store these dictionaries and hashes of them, so they must not change when an option is added. An option
that the first release lacked is therefore stored only where it differs from what that release did.
"""

import hashlib
import json
import os
from typing import Any, TypeAlias, TypeVar

from cudatrainer.nets.presets import CAISSA_15, architecture_spelled
from cudatrainer.settings import CAISSA, OPTIONS, Kind, Settings
from cudatrainer.support.config import STAGES

RESUME_KEYWORDS = ("auto", "best")
FINGERPRINT_KEYS = "dataFingerprint", "validationFingerprint"
# Never add to these.
FIRST_RELEASE_FLAGS = (
    "data validationData net resume restartSchedule reviveDeadNeurons ftInit accumulatorSize LR endLR trainingLength "
    "startLambda endLambda seed bucketLeak freezeFeatureTransformer decisiveSkip pieceCountTarget hmcSkipFrom20 "
    "batchSize beta1 beta2 ftDecay positionsPerIteration validationPositions detailsInterval bestBy checkpointInterval"
)
# The interval is free to change, but a resumed run should not forget it.
REMEMBERED = [name for name, o in OPTIONS.items() if o.kind != Kind.PROCESS or name == "checkpoint_interval"]
IMPLIED = Settings(arch=CAISSA_15.name, recipe=CAISSA)  # by a run that says nothing
LATER_DEFAULTS = {
    OPTIONS[name].flag: getattr(IMPLIED, name)
    for name in REMEMBERED
    if OPTIONS[name].flag not in FIRST_RELEASE_FLAGS.split()
}

Identity: TypeAlias = dict[str, str]
Setting = TypeVar("Setting")


def as_text(value: object) -> str:
    """A setting as the settings file spells it."""
    if isinstance(value, tuple | list):
        return (";" if all(isinstance(item, str) for item in value) else ",").join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def architecture_name(settings: Settings, option: str = "arch") -> str:
    """A name stands for the whole definition of a user's own architecture, since it is a hash of that."""
    return architecture_spelled(spelled).name if (spelled := getattr(settings, option)) else ""


def anchored(settings: Settings) -> Settings:
    """The same settings with absolute input paths, which mean the same from any working folder."""
    paths: dict[str, object] = {}
    for name in ("data", "validation_data"):
        paths[name] = tuple(map(os.path.abspath, getattr(settings, name)))
    for name in ("net", "resume"):
        value = getattr(settings, name)
        paths[name] = value if value in (None, *RESUME_KEYWORDS) else os.path.abspath(value)
    return settings.changed(**paths)


def with_absolute_paths(settings: Settings) -> Settings:
    """As `anchored`, but also for the run's folder and its stages, and giving nothing that was not given."""

    def absolute(name: str, value: Any) -> object:
        if name == STAGES:
            return [{key: each if key == "name" else absolute(key, each) for key, each in own.items()} for own in value]
        if name in ("data", "validation_data"):
            return tuple(map(os.path.abspath, value))
        is_path = name in ("name", "net") or (name == "resume" and value not in RESUME_KEYWORDS)
        return os.path.abspath(value) if is_path and value else value

    # Stages begin later, and no checkpoint tells them their data.
    always = ("name", "data") if settings.stages and not settings.resume else ("name",)
    values = {name: getattr(settings, name) for name in always} | settings.given()
    return settings.respelled({name: absolute(name, value) for name, value in values.items()})


def identity(settings: Settings, fingerprints: list[str]) -> Identity:
    """All that decides a run's result. Data counts by its content, so it may move."""
    settings = anchored(settings).changed(positions_per_iteration=settings.iteration_size)
    found = {o.flag: as_text(getattr(settings, name)) for name, o in OPTIONS.items() if o.kind != Kind.PROCESS}
    del found["data"], found["validationData"]
    found["arch"], found["netArch"] = architecture_name(settings), architecture_name(settings, "net_arch")
    for flag in ("arch", "accumulatorSize"):
        if not found[flag]:  # the loaded net decides it
            del found[flag]
    return found | dict(zip(FINGERPRINT_KEYS, fingerprints, strict=True))


def data_marks(settings: Settings, fingerprints: list[str]) -> list[str]:
    """The training and the validation data, each as FINGERPRINT@PATHS, or empty if there is none."""
    absolute = anchored(settings)
    places = as_text(absolute.data), as_text(absolute.validation_data or absolute.data)  # which may have its folder
    return [fingerprint and f"{fingerprint}@{place}" for fingerprint, place in zip(fingerprints, places, strict=True)]


def is_same_data(one: str, other: str) -> bool:
    """Compares two marks. Data may move, or change where it is. The first release stored only the fingerprint."""
    (fingerprint, _, place), (other_fingerprint, _, other_place) = one.partition("@"), other.partition("@")
    return fingerprint == other_fingerprint or place == other_place != ""


def as_stored(options: dict[str, Setting]) -> dict[str, Setting]:
    """Without the later options that are empty or have their default."""
    unsaid = {flag: ("", as_text(value)) for flag, value in LATER_DEFAULTS.items()}
    return {flag: value for flag, value in options.items() if as_text(value) not in unsaid.get(flag, ())}


def differences(old: Identity, new: Identity) -> list[str]:
    return [f"{key} {old[key] or 'none'} -> {new[key] or 'none'}" for key in new if old.get(key, new[key]) != new[key]]


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
