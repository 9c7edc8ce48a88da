"""The three ways in which a command can start. `planner.py` chooses."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple, TypeAlias

from cudatrainer.errors import TrainerError
from cudatrainer.runs.run_data import RunData
from cudatrainer.runs.state import RunState
from cudatrainer.settings import Settings, architecture_of


class Replacement(NamedTuple):
    """Files of another run that are in the way."""

    files: list[Path]
    refusal: str  # what to say without --overwrite


@dataclass(frozen=True, kw_only=True)
class _Start:
    settings: Settings  # complete, with what the net or the checkpoint supplied
    data: RunData
    state: RunState
    positions: int
    own_source: Path | None  # the file that the weights came from, if it is among the folder's outputs
    replaces: Replacement | None = None

    @property
    def net_suffix(self) -> str:
        return architecture_of(self.settings).layout.suffix

    @property
    def is_saved(self) -> bool:
        """Whether the folder's latest checkpoint will hold this very state even if nothing is written."""
        return False

    @property
    def tables_hold_until(self) -> int:
        """The positions up to which the tables' rows are this run's, or -1. Later rows are made again."""
        return self.positions or -1

    def check_overwrite(self) -> None:
        if self.replaces and self.replaces.files and not self.settings.overwrite:
            raise TrainerError(self.replaces.refusal)


@dataclass(frozen=True, kw_only=True)
class Fresh(_Start):
    """A new run: from random weights, from --net, or with --restartSchedule."""

    positions: int = 0


@dataclass(frozen=True, kw_only=True)
class Resume(_Start):
    """A run goes on from a checkpoint, perhaps with another recipe or in another folder."""

    changes_recipe: bool

    @property
    def is_saved(self) -> bool:
        return self.own_source is not None and not self.changes_recipe

    def as_replay(self, furthest: Path, furthest_positions: int) -> "Replay":
        common = {each.name: getattr(self, each.name) for each in fields(_Start)}
        return Replay(**common, furthest=furthest, furthest_positions=furthest_positions)


@dataclass(frozen=True, kw_only=True)
class Replay(_Start):
    """A run goes back to an earlier checkpoint with the same recipe. It will repeat what lies ahead, so that stays."""

    furthest: Path
    furthest_positions: int

    @property
    def tables_hold_until(self) -> int:
        return self.furthest_positions


Start: TypeAlias = Fresh | Resume | Replay
