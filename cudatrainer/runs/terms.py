"""What is settled when a run begins, and never again: the defaults that it gets, and what it holds out.

A run of release 0.2 has no terms. Its command keeps the meaning that it had there.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from cudatrainer.dataset.hold_out import KEYS, HoldOut, Rule
from cudatrainer.settings import CAISSA, Settings
from cudatrainer.support.config import Flags
from cudatrainer.training.lengths import within_the_schedule


@dataclass(frozen=True)
class Terms:
    chosen: Flags = field(default_factory=dict)  # by its recipe
    kept: Flags = field(default_factory=dict)  # from the run whose schedule it restarts
    hold_out: HoldOut = HoldOut()
    stage: int = 0  # from 1, in a recipe that has several

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Raises what `RunState.from_trailer` catches."""
        stored = content["hold_out"]
        hold_out = HoldOut(**stored | {"rule": Rule(stored["rule"]), "common": tuple(stored["common"])})
        terms = replace(cls(**content), hold_out=hold_out)
        counts = terms.stage, hold_out.threshold, *hold_out.common
        if not all(type(count) is int and 0 <= count <= KEYS for count in counts):
            raise ValueError("a counter is out of range")
        Settings.from_flags(terms.chosen | terms.kept)
        return terms

    def validation_filters(self, settings: Settings) -> str | None:
        """The filters that only a recipe has chosen do not shape the validation set, so recipes can share one."""
        is_chosen = self.chosen.get("filters") == settings.filters and not settings.piece_count_target
        return Settings.filters if is_chosen else None

    def as_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"), sort_keys=True)


def read_under(asked: Settings, terms: Terms | None) -> Settings:
    """What a command means for a run that has these terms."""
    if terms is None:
        return asked.changed(recipe=asked.recipe or CAISSA)
    said, defaults = asked.said(), Settings.from_flags(terms.chosen | terms.kept).given()
    return within_the_schedule(asked.changed(**{name: value for name, value in defaults.items() if name not in said}))
