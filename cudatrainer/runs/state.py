"""What a run must remember besides its weights. It is the content of a checkpoint's trailer."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from cudatrainer.errors import TrainerError
from cudatrainer.settings import OPTIONS, Kind, Settings

RESUME_KEYWORDS = ("auto", "best")
# The interval is free to change, but a resumed run should not forget it.
REMEMBERED = [name for name, o in OPTIONS.items() if o.kind != Kind.PROCESS or name == "checkpoint_interval"]

Identity = dict[str, str]


def as_text(value: Any) -> str:
    """A setting as the settings file spells it."""
    if isinstance(value, tuple | list):
        return ";".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def anchored(settings: Settings) -> Settings:
    """The same settings with absolute input paths, which mean the same from any working folder."""
    paths: dict[str, Any] = {}
    for name in ("data", "validation_data"):
        paths[name] = tuple(map(os.path.abspath, getattr(settings, name)))
    for name in ("net", "resume"):
        value = getattr(settings, name)
        paths[name] = value if value in (None, *RESUME_KEYWORDS) else os.path.abspath(value)
    return settings.changed(**paths)


def identity(settings: Settings, fingerprints: list[str]) -> Identity:
    """All that decides a run's result. Data counts by its content, so it may move."""
    settings = anchored(settings).changed(positions_per_iteration=settings.iteration_size)
    found = {o.flag: as_text(getattr(settings, name)) for name, o in OPTIONS.items() if o.kind != Kind.PROCESS}
    del found["data"], found["validationData"]
    if settings.accumulator_size is None:
        del found["accumulatorSize"]
    return found | dict(zip(("dataFingerprint", "validationFingerprint"), fingerprints, strict=True))


def differences(old: Identity, new: Identity) -> list[str]:
    return [f"{key} {old[key] or 'none'} -> {new[key] or 'none'}" for key in new if old.get(key, new[key]) != new[key]]


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


@dataclass
class RunState:
    lineage: str  # shared by the checkpoints of one run, until its recipe changes
    settings: dict[str, Any] = field(default_factory=dict)  # by flag name
    fingerprints: list[str] = field(default_factory=list)  # of the training and the validation data
    commands: list[Identity] = field(default_factory=list)  # those that led here; repeating one continues
    cursor: list[int] = field(default_factory=lambda: [0, 0])  # the sampler's window and offset
    iterations: int = 0
    warmup_iterations: int = 0
    interval_total: float = 0.0  # of the --bestBy column, since the last snapshot
    interval_iterations: int = 0
    metric: float | None = None  # its mean at this checkpoint
    best_metric: float | None = None
    is_best: bool = False

    @classmethod
    def from_trailer(cls, path: Path, content: dict[str, Any]) -> Self:
        try:
            state = cls(**content)
            state.recorded_settings()
        except (TypeError, AttributeError, TrainerError) as error:
            raise TrainerError(f"{path}: the trailer holds what this version does not know: {error}") from None
        return state

    def as_trailer(self) -> dict[str, Any]:
        return asdict(self)

    def recorded_settings(self) -> Settings:
        return Settings.from_flags(self.settings)

    def record(self, settings: Settings, fingerprints: list[str]) -> None:
        settings = anchored(settings)
        self.settings = {OPTIONS[name].flag: getattr(settings, name) for name in REMEMBERED}
        self.fingerprints = fingerprints

    def identity(self) -> Identity:
        return identity(self.recorded_settings(), self.fingerprints)

    @property
    def contest(self) -> tuple[str, str]:
        """What two metrics must share to be compared."""
        return self.settings["bestBy"], self.fingerprints[1]

    def count_iteration(self, metric: float, ends_interval: bool) -> None:
        self.iterations += 1
        self.interval_total += metric
        self.interval_iterations += 1
        self.metric = self.interval_total / self.interval_iterations
        self.is_best = ends_interval and (self.best_metric is None or self.metric < self.best_metric)
        if self.is_best:
            self.best_metric = self.metric
        if ends_interval:
            self.interval_total, self.interval_iterations = 0.0, 0
