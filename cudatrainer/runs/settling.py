"""Settles the terms of a run that begins."""

import itertools
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.hold_out import HoldOut, Rule, Worth
from cudatrainer.dataset.splitting import fit_hold_out
from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.nets.architecture import Architecture
from cudatrainer.runs.identity import data_marks, is_same_data
from cudatrainer.runs.neighbours import checkpoint_beside
from cudatrainer.runs.run_data import DataOpener, RunData, validation_folders
from cudatrainer.runs.state import RunState
from cudatrainer.runs.terms import Terms
from cudatrainer.settings import AUTO, CAISSA, OPTIONS, Kind, Settings, schedule_positions
from cudatrainer.support.config import Flags
from cudatrainer.training.lengths import fitting_iteration
from cudatrainer.training.recipes import FIXED, Values, usual_recipe, values_of

OF_THE_PATHS = "data", "data_format", "data_weights", "score_scale"
ONLY_OF_AUTO = "tensor_rates", "bucket_leak", "rounded"
OF_THE_WEIGHTS = "arch", "accumulator_size"  # a checkpoint decides these by itself


class Origin(NamedTuple):
    """The first weights of a run."""

    architecture: Architecture
    is_trained: bool = False
    state: RunState | None = None  # of the run that has trained them, if that is known
    recipe: Values = {}  # noqa: RUF012 (never changed) what this run may keep of that one's


def by_flags(values: Values) -> Flags:
    return {OPTIONS[name].flag: value for name, value in Settings(**values).given().items()}


def own_recipe(state: RunState) -> Values:
    """A run's recipe, but for the defaults and for what was fitted to that run."""
    recorded, chosen = state.recorded_settings(), state.terms.chosen if state.terms else {}
    names = (name for name, o in OPTIONS.items() if o.kind == Kind.RECIPE and o.flag not in chosen)
    values = {name: getattr(recorded, name) for name in names if getattr(recorded, name) != getattr(Settings(), name)}
    return values | {"recipe": recorded.recipe if state.is_of_a_run else None}


def state_beside(net: Path) -> RunState | None:
    """The state of the run that has written a net, if its checkpoint lies beside it."""
    with suppress(TrainerError):
        checkpoint = checkpoint_beside(net)
        if checkpoint.is_file():  # opening a FIFO would hang
            return RunState.from_trailer(checkpoint, read_summary(checkpoint).run or {})
    return None


def _kept(asked: Settings, earlier: Values) -> Values:
    """A command that has a recipe of its own keeps only the data, and new data keeps nothing of the old."""
    said, has_own_recipe = asked.said(), asked.recipe or asked.config
    names = (*OF_THE_PATHS, "validation_data", "factorizer") if has_own_recipe else earlier.keys()
    dropped = {*said, *OF_THE_WEIGHTS, *(OF_THE_PATHS if "data" in said else ())}
    if "validation_data" in said and len(earlier.get("score_scale", ())) > 1:  # it has one for each path
        dropped.add("score_scale")
    return {name: earlier[name] for name in names if earlier.get(name) is not None and name not in dropped}


def _of_validation(worth: Worth) -> Values:
    """Runs that differ in their seeds are scored on the same positions."""
    return {"best_by": "train_rmse" if worth == Worth.TRAINING else "val_rmse", "validation_seed": Settings.seed}


def chosen_for(asked: Settings, origin: Origin, positions: int, worth: Worth) -> Values:
    """The defaults that differ from those of `Settings`, for the settings that `asked` leaves open."""
    usual = CAISSA if asked.config else usual_recipe(origin.architecture)
    values = values_of(asked.recipe or usual, asked, origin.architecture, positions, origin.is_trained)
    filled = asked.changed(**values | asked.said())
    iteration = fitting_iteration(schedule_positions(filled), filled.batch_size)
    values = {"positions_per_iteration": iteration} | _of_validation(worth) | values
    chosen = {name: value for name, value in values.items() if name not in asked.said()}
    return chosen | ({"recipe": usual} if asked.recipe in (None, usual) else {})


def _hold_out(settings: Settings, data: RunData, origin: Origin) -> HoldOut:
    state = origin.state
    earlier = state.terms.hold_out if state and state.terms else None
    hold_out = fit_hold_out(data.training, earlier)
    if hold_out is earlier or not hold_out.threshold or not (state and state.is_of_a_run):
        return hold_out
    had_this_data = is_same_data(state.data_marks[0], data_marks(settings, data.fingerprints)[0])
    return replace(hold_out, was_trained_on=had_this_data)


def has_trained_on(state: RunState | None, data: RunData, opener: DataOpener) -> bool:
    """Whether a run's training data, if that is still as it was, includes this validation data."""
    with suppress(TrainerError):
        if state and state.is_of_a_run and data.validation:
            earlier = opener.of(state.recorded_settings(), state.terms).training
            return earlier.fingerprint == state.fingerprints[0] and any(map(earlier.holds, data.validation.members))
    return False


def _before_a_split(settings: Settings, stage: int = 0) -> Terms:
    uses_folders = not settings.validation_data and validation_folders(settings)
    return Terms(hold_out=HoldOut(Rule.FOLDER if uses_folders else Rule.NOTHING), stage=stage)


def settle(asked: Settings, origin: Origin, opener: DataOpener, stage: int) -> Terms:
    kept = _kept(asked, origin.recipe)
    settings = asked.changed(**kept)
    data = opener.of(settings, terms := _before_a_split(settings, stage))
    hold_out = replace(terms.hold_out, was_trained_on=has_trained_on(origin.state, data, opener))
    hold_out = hold_out if data.validation else _hold_out(settings, data, origin)
    chosen = chosen_for(settings, origin, data.training.records, data.worth(hold_out)[0])
    return Terms(by_flags(chosen), by_flags(kept), hold_out, stage)


def settle_midway(settings: Settings, opener: DataOpener) -> Terms:
    """For a run that another trainer has begun. Its schedule is under way, and it may have seen all the data."""
    data = opener.of(settings, terms := _before_a_split(settings))
    hold_out = terms.hold_out if data.validation else replace(fit_hold_out(data.training), was_trained_on=True)
    return Terms(by_flags(_of_validation(data.worth(hold_out)[0])), hold_out=hold_out)


def with_another_recipe(asked: Settings, recorded: Settings) -> Values:
    """What a --recipe changes in a run that is under way."""
    if asked.recipe in (None, recorded.recipe):
        return {}
    if asked.recipe == AUTO:
        raise TrainerError(
            "--recipe auto fits a whole schedule, and this run's is under way; add --restartSchedule to begin a new one"
        )
    of_any_recipe = {*itertools.chain(*FIXED.values()), *ONLY_OF_AUTO}
    return {name: getattr(Settings, name) for name in of_any_recipe} | FIXED[str(asked.recipe)]
