"""What a run must remember besides its weights. It is the content of a checkpoint's trailer."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from cudatrainer.dataset.hold_out import HoldOut
from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Trailer
from cudatrainer.runs.commands import follow_data
from cudatrainer.runs.identity import (
    FINGERPRINT_KEYS,
    LATER_DEFAULTS,
    REMEMBERED,
    Identity,
    anchored,
    as_stored,
    data_marks,
    differences,
    identity,
    is_same_data,
)
from cudatrainer.runs.terms import Terms
from cudatrainer.settings import FILTER_FLAGS, OPTIONS, Settings
from cudatrainer.support.values import MAX_COUNT

STORED_IF_ANY = "early_best", "terms", "score_scales"
RUN_ID_KEY = "lineage"  # as the trailer spells it
# The options that change what each --bestBy column measures.
_SKIP_RULES = *FILTER_FLAGS, "frozenVariants", "scoreScale", "dataWeights"
MEASURED_UNDER = {
    "train_rmse": ("bestBy", "startLambda", "endLambda", "lambdaFade", "loss", "winCurve", *_SKIP_RULES),
    "val_rmse": ("bestBy", "validationSeed", "validationPositions", *_SKIP_RULES),
}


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
    early_best: float | None = None  # of the best iteration before the first snapshot; stored only if there is one
    terms: Terms | None = None  # likewise
    score_scales: list[dict[str, float]] | None = None  # likewise: those fitted to the training and the validation data

    @classmethod
    def from_trailer(cls, path: Path, content: Trailer) -> Self:
        try:
            state = cls(**{"run_id" if key == RUN_ID_KEY else key: value for key, value in content.items()})
            state.terms = Terms.from_json(content["terms"]) if "terms" in content else None
            state._check_values()
            follow_data(state.commands, state.data_marks, state.data_marks)  # the first release's lack their paths
        except (TypeError, ValueError, KeyError, AttributeError, TrainerError) as error:
            raise TrainerError(f"{path}: the trailer holds what this version does not know: {error}") from None
        return state

    def _check_values(self) -> None:
        """A checksum shows only that the file is as some program wrote it."""
        lists = self.cursor, self.fingerprints, self.commands
        if not all(isinstance(each, list) for each in lists) or not isinstance(self.settings, dict):
            raise ValueError("a value has the wrong type")
        counts = *self.cursor, self.iterations, self.warmup_iterations, self.interval_iterations
        texts = self.run_id, *self.fingerprints, *(text for command in self.commands for text in command.values())
        metrics = (
            self.interval_total,
            *(each for each in (self.metric, self.best_metric, self.early_best) if each is not None),
            *(scale for scales in self.score_scales or () for scale in scales.values()),
        )
        if len(self.cursor) != 2 or not all(type(count) is int and 0 <= count <= MAX_COUNT for count in counts):
            raise ValueError("a counter is out of range")
        if not all(isinstance(text, str) for text in texts) or not all(
            isinstance(each, int | float) for each in metrics
        ):
            raise ValueError("a value has the wrong type")

    def as_trailer(self) -> Trailer:
        content = {RUN_ID_KEY if key == "run_id" else key: value for key, value in asdict(self).items()}
        content["terms"] = self.terms and json.loads(self.terms.as_json())
        return {key: value for key, value in content.items() if key not in STORED_IF_ANY or value is not None}

    @property
    def is_of_a_run(self) -> bool:
        """A trailer may also just tell the architecture of weights that were imported."""
        return any(self.fingerprints)

    @property
    def hold_out(self) -> HoldOut:
        return self.terms.hold_out if self.terms else HoldOut()

    def recorded_settings(self) -> Settings:
        return Settings.from_flags(LATER_DEFAULTS | self.settings)

    def record(self, settings: Settings, fingerprints: list[str]) -> None:
        if self.fingerprints:
            follow_data(self.commands, self.data_marks, marks := data_marks(settings, fingerprints))
            for scales, old, new in zip(self.score_scales or (), self.data_marks, marks, strict=False):
                if not is_same_data(old, new):
                    scales.clear()
        settings = anchored(settings)
        self.settings = as_stored({OPTIONS[name].flag: getattr(settings, name) for name in REMEMBERED})
        self.fingerprints = fingerprints

    def identity(self) -> Identity:
        return identity(self.recorded_settings(), self.fingerprints)

    @property
    def data_marks(self) -> list[str]:
        return data_marks(self.recorded_settings(), self.fingerprints)

    def has_recipe(self, options: Identity, marks: list[str]) -> bool:
        others = {key: value for key, value in options.items() if key not in FINGERPRINT_KEYS}
        return not differences(self.identity(), others) and all(map(is_same_data, self.data_marks, marks))

    def measures_like(self, other: "RunState") -> bool:
        """Whether their metrics can be compared. Training data may have grown, but validation must be the same set."""
        ours, theirs = self.identity(), other.identity()
        for each in (ours, theirs):
            each["validationSeed"] = each["validationSeed"] or each["seed"]
        if (
            any(ours[flag] != theirs[flag] for flag in MEASURED_UNDER[ours["bestBy"]])
            or self.hold_out != other.hold_out
        ):
            return False
        if ours["bestBy"] == "train_rmse":
            return is_same_data(self.data_marks[0], other.data_marks[0])
        (data, held_out), (other_data, other_held_out) = self.fingerprints, other.fingerprints
        draws_on_data = not held_out or self.recorded_settings().piece_count_target
        return held_out == other_held_out and (data == other_data or not draws_on_data)

    def forget_metrics(self) -> None:
        self.is_best, self.best_metric, self.early_best = False, None, None
        self.interval_total, self.interval_iterations = 0.0, 0
