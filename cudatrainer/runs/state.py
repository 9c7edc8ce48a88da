"""What a run must remember besides its weights. It is the content of a checkpoint's trailer."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Trailer
from cudatrainer.runs.identity import LATER_DEFAULTS, REMEMBERED, Identity, anchored, as_stored, as_text, identity
from cudatrainer.settings import OPTIONS, Settings

RUN_ID_KEY = "lineage"  # as the trailer spells it


@dataclass
class RunState:
    run_id: str  # shared by the checkpoints of one run, until its recipe changes
    settings: dict[str, Any] = field(default_factory=dict)  # JSON by flag name, as `as_stored` leaves it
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
    def from_trailer(cls, path: Path, content: Trailer) -> Self:
        try:
            state = cls(**{"run_id" if key == RUN_ID_KEY else key: value for key, value in content.items()})
            state.recorded_settings()
        except (TypeError, AttributeError, TrainerError) as error:
            raise TrainerError(f"{path}: the trailer holds what this version does not know: {error}") from None
        return state

    def as_trailer(self) -> Trailer:
        return {RUN_ID_KEY if key == "run_id" else key: value for key, value in asdict(self).items()}

    def recorded_settings(self) -> Settings:
        return Settings.from_flags(LATER_DEFAULTS | self.settings)

    def record(self, settings: Settings, fingerprints: list[str]) -> None:
        settings = anchored(settings)
        self.settings = as_stored({OPTIONS[name].flag: getattr(settings, name) for name in REMEMBERED})
        self.fingerprints = fingerprints

    def identity(self) -> Identity:
        return identity(self.recorded_settings(), self.fingerprints)

    @property
    def metric_definition(self) -> tuple[str, ...]:
        """What two metrics must share to be compared."""
        return self.settings["bestBy"], self.fingerprints[1], as_text(self.settings.get("frozenVariants"))

    def forget_metrics(self) -> None:
        self.is_best, self.best_metric = False, None
        self.interval_total, self.interval_iterations = 0.0, 0
