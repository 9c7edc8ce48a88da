"""Decides what a command means for a folder: begin a run, continue one, or refuse. It writes nothing.

docs/checkpoints.md gives the rules.
"""

import copy
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from cudatrainer.dataset.hold_out import Rule
from cudatrainer.dataset.windows import WINDOW_RECORDS
from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Checkpoint, read_summary
from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.initialization import revive_dead_neurons
from cudatrainer.nets.model import AVERAGE, SLOW, Model
from cudatrainer.runs.changes import recipe_changes
from cudatrainer.runs.commands import Command
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.growing import as_asked, larger_of, start_model, stated_width
from cudatrainer.runs.identity import Identity, anchored, as_stored, as_text, data_marks, differences, digest, identity
from cudatrainer.runs.loading import layout_at, load_checkpoint
from cudatrainer.runs.mistakes import refuse_mistakes
from cudatrainer.runs.recipe import check_recipe, fit_together, new_model
from cudatrainer.runs.replacing import RunIdRule, going_back, is_of_this_run, other_runs_files
from cudatrainer.runs.run_data import DataOpener, RunData, lost_folder, validation_paths
from cudatrainer.runs.settings_file import read_settings_files, recipe_beside, terms_in
from cudatrainer.runs.settling import (
    Origin,
    has_trained_on,
    own_recipe,
    settle,
    settle_midway,
    state_beside,
    with_another_recipe,
)
from cudatrainer.runs.start import Fresh, Resume, Start
from cudatrainer.runs.state import RunState
from cudatrainer.runs.terms import Terms, read_under
from cudatrainer.settings import (
    CAISSA,
    OPTIONS,
    Kind,
    Settings,
    architecture_of,
    asked_architecture,
    for_random_weights,
)
from cudatrainer.support.log import log
from cudatrainer.support.text import plural
from cudatrainer.support.values import paths
from cudatrainer.training.lengths import WARMUP_ITERATIONS, end_of, usual_warmup, within_the_schedule
from cudatrainer.training.recipes import Values

Beginning = TypeVar("Beginning", Fresh, Resume)


class Place(NamedTuple):
    """A run's place among the stages of a recipe."""

    stage: int = 0  # from 1, or 0 if there are none
    is_released: bool = False  # release 0.2 has begun the recipe, so this stage is as that would have had it


class Planner:
    def __init__(self, folder: RunFolder, console: Console, place: Place) -> None:
        self._folder, self._console, self._place, self._opener = folder, console, place, DataOpener()
        self._leading = folder.read_leading()
        self._leading_state = self._state_of(*self._leading) if self._leading else None

    def plan(self, asked: Settings) -> tuple[Start, Model]:
        if asked.restart_schedule and not asked.resume:
            raise TrainerError("--restartSchedule needs --resume")
        if asked.net_arch and not asked.net:
            raise TrainerError("--netArch needs --net, whose architecture it is")
        if asked.resume and not asked.restart_schedule:
            return self._plan_resume(asked)
        if asked.net and asked.resume:
            raise TrainerError("--net and --resume both give the weights; use one of them")
        if not (state := self._leading_state):
            return self._begin(asked)
        settings = self._read(asked, state.terms)
        if (
            asked.restart_schedule
            and "data" not in asked.said()
            and (state.terms or not os.path.exists(str(Settings.data)))
        ):
            settings = settings.changed(data=state.recorded_settings().data)  # a restart keeps the data
        options, marks = self._identity(settings, state.terms), self._marks(settings, state.terms)
        command, source = Command.of(as_stored(options)), settings.net or settings.resume
        if not (command.marked(marks).is_among(state.commands) or state.has_recipe(options, marks)):
            return self._begin(asked)
        is_there = source and os.path.exists(source) and not self._folder.own_name(Path(source))
        if is_there and not command.has_source_among(state.commands):
            if state.terms or self._place.stage > 1:
                return self._begin_again(asked)
            log.warning(f"{source} has changed since this run began from it, and is not loaded again")
        # Such a command states its whole recipe, defaults included.
        recipe = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.kind == Kind.RECIPE}
        assert self._leading
        return self._repeat(asked, *self._leading, recipe)

    def _begin_again(self, asked: Settings) -> tuple[Start, Model]:
        if not asked.overwrite:
            raise TrainerError(
                f"{self._folder.path} began from another {asked.net or asked.resume} than is there now. To continue "
                f"that run, give only --name {self._folder.path} --resume auto. To begin from this file, use another "
                "--name, or --overwrite"
            )
        return self._begin(asked)

    @staticmethod
    def _read(asked: Settings, terms: Terms | None) -> Settings:
        """A command that is no plain resume."""
        settings = read_under(asked, terms)
        return settings if settings.net or settings.resume else for_random_weights(settings)

    def _plan_resume(self, settings: Settings) -> tuple[Start, Model]:
        """`auto` needs no remembering: it always means the latest."""
        if settings.resume == "auto":
            return self.resume(settings, *self._read_source(settings), None)
        command, latest = self._resume_command(settings), self._folder.file(".ckpt")
        if self._leading and self._leading_state and command.is_among(self._leading_state.commands):
            return self._repeat(settings, *self._leading)
        replayed = None
        with suppress(TrainerError):  # the command's replay may not have caught up with the leading checkpoint yet
            if command.is_among(RunState.from_trailer(latest, read_summary(latest).run or {}).commands):
                replayed = read_any(latest)
        if replayed:
            return self._repeat(settings, latest, replayed)
        return self.resume(settings, *self._read_source(settings), command)

    @staticmethod
    def _state_of(path: Path, checkpoint: Checkpoint) -> RunState | None:
        return None if checkpoint.run is None else RunState.from_trailer(path, checkpoint.run)

    def _data(self, settings: Settings, terms: Terms | None) -> RunData:
        places = *paths(settings.data), *validation_paths(settings, terms)
        self._folder.require_apart_from(places, architecture_of(settings).layout.suffix)
        return self._opener.of(settings, terms)

    def _identity(self, settings: Settings, terms: Terms | None) -> Identity:
        return identity(settings, self._data(settings, terms).fingerprints)

    def _marks(self, settings: Settings, terms: Terms | None) -> list[str]:
        return data_marks(settings, self._data(settings, terms).fingerprints)

    def _with_end(self, asked: Settings, settings: Settings, terms: Terms | None) -> Settings:
        return settings.changed(stop_at=end_of(asked, settings, self._place.stage > 0, is_released=not terms))

    def _resume_command(self, settings: Settings) -> Command:
        """What tells one plain resume from another."""
        absolute, options = anchored(settings), {}
        for name in settings.given():
            value = getattr(absolute, name)
            if name in ("data", "validation_data") and value:
                data = self._opener.data_set(paths(getattr(settings, name)), settings.data_format)
                value = f"{data.fingerprint}@{as_text(value)}"
            if OPTIONS[name].kind != Kind.PROCESS:
                options[OPTIONS[name].flag] = as_text(value)
        return Command.of(as_stored(options))

    def _read_source(self, settings: Settings) -> tuple[Path, Checkpoint]:
        if settings.resume == "auto":
            if not self._leading:
                hint = self._folder.hint_at_strangers() or self._folder.hint_at_stages() or "omit it to begin a run"
                raise TrainerError(f"--resume auto: {self._folder.path} has no valid checkpoint of its own; {hint}")
            return self._leading
        path = self._folder.file("-best.ckpt") if settings.resume == "best" else Path(str(settings.resume))
        if settings.resume == "best" and not path.exists():
            raise TrainerError(f"--resume best: there is no {path}; it is first written at --checkpointInterval")
        layout = layout_at(path, asked_architecture(settings))
        if layout == "pnn":
            raise TrainerError(f"{path}: a packed net is no checkpoint; start from it with --net")
        if layout == "caissa" and (foreign := read_summary(path).foreign_bytes):
            log.warning(f"{path}: ignoring {foreign} unknown bytes after the last layer")
        if self._leading and path.samefile(self._leading[0]):
            return path, self._leading[1]
        return path, load_checkpoint(path, asked_architecture(settings))

    def _revive(self, model: Model, seed: int) -> None:
        model.extras.pop(SLOW, None)  # or they would pull the new neurons back
        counts = (f"{count} in {layer}" for layer, count in revive_dead_neurons(model, seed).items())
        self._console.say(f"Revived dead neurons: {', '.join(counts)}")

    def _in_place_of_others(self, start: Beginning, options: Identity, run_id_with: RunIdRule) -> Beginning:
        return replace(start, replaces=other_runs_files(self._folder, self._leading, start, options, run_id_with))

    def _first_weights(self, asked: Settings) -> tuple[Path | None, Model | None, Origin]:
        """Random ones must wait for the recipe."""
        if asked.net:
            source, model = Path(asked.net), start_model(asked, self._console)
            return source, model, Origin(model.architecture, True, state_beside(source))
        if not asked.resume:
            return None, None, Origin(architecture_of(asked))
        source, checkpoint = self._read_source(asked)
        state = self._state_of(source, checkpoint)
        recipe = {} if self._place.stage > 1 else own_recipe(state) if state else recipe_beside(source)
        model = checkpoint.model.without(AVERAGE)
        model = as_asked(model, asked, stated_width(state, model.architecture), source, self._console)
        return source, model, Origin(model.architecture, True, state, recipe)

    def _terms_to_begin(self, asked: Settings, origin: Origin) -> Terms | None:
        """A run that died before its first checkpoint has left its terms in its settings file."""
        for record in [] if self._leading else read_settings_files(self._folder)[-1:]:
            settings = self._read(asked, terms := terms_in(record))
            command = Command.of(as_stored(self._identity(settings, terms)))
            if is_of_this_run(record, settings, command.run_id_with):
                return terms
        return None if self._place.is_released else settle(asked, origin, self._opener, self._place.stage)

    def _begin(self, asked: Settings) -> tuple[Fresh, Model]:
        self._folder.require_apart_from(paths(asked.data), architecture_of(asked).layout.suffix)
        source, model, origin = self._first_weights(asked)
        terms = self._terms_to_begin(asked, origin)
        settings = self._read(asked, terms)
        data, options = self._data(settings, terms), self._identity(settings, terms)
        command = Command.of(as_stored(options))
        settings, model = fit_together(settings, model, source) if source and model else (settings, new_model(settings))
        settings = self._with_end(asked, settings, terms)
        check_recipe(settings, revives=settings.revive_dead_neurons)
        if terms:
            refuse_mistakes(asked, settings)

        warmup = 0 if not source else usual_warmup(settings) if terms else WARMUP_ITERATIONS
        state = RunState(command.run_id_with({}), warmup_iterations=warmup, terms=terms)
        command.marked(self._marks(settings, terms)).add_to(state.commands)
        state.record(settings, data.fingerprints)
        own_source = self._folder.own_name(source) if source else None
        start = Fresh(settings=settings, data=data, state=state, own_source=own_source)
        start = self._in_place_of_others(start, options, command.run_id_with)
        start.check_overwrite()
        if source:
            warmup = warmup if settings.warmup_iterations is None else settings.warmup_iterations
            self._console.say(
                f"Beginning a new run from {source}, with {warmup} {plural('iteration', warmup)} of warm-up"
            )
        elif hint := self._folder.hint_at_strangers():
            log.warning(f"beginning from random weights; {hint}")
        if origin.state and origin.state.is_of_a_run and settings.resume and self._place.stage < 2:
            self._say_changes(origin.state, state)
        if settings.revive_dead_neurons:
            self._revive(model, settings.seed)
        return start, model

    def _say_changes(self, before: RunState, after: RunState) -> None:
        if changes := recipe_changes(before, after):
            self._console.say(f"Changing {'; '.join(changes)}")

    def _repeat(
        self, asked: Settings, source: Path, checkpoint: Checkpoint, recipe: Values | None = None
    ) -> tuple[Start, Model]:
        self._console.say("This command has run here before: continuing from the latest checkpoint")
        return self.resume(asked, source, checkpoint, None, recipe or {})

    def resume(
        self,
        asked: Settings,
        source: Path,
        checkpoint: Checkpoint,
        command: Command | None,
        repeated: Values | None = None,
    ) -> tuple[Start, Model]:
        """A plain resume: the checkpoint supplies the recipe that `asked` does not give.

        `repeated` is the recipe that the command had when it was first given, or is empty if it has none of its own.
        """
        state, model = self._state_of(source, checkpoint), checkpoint.model
        recorded = state.recorded_settings() if state else Settings(recipe=CAISSA).changed(**recipe_beside(source))
        if asked.net and repeated is None and anchored(asked).net != recorded.net:
            raise TrainerError("--net and --resume both give the weights; use one of them")
        revives = asked.revive_dead_neurons and not recorded.revive_dead_neurons
        given = {name: value for name, value in asked.given().items() if OPTIONS[name].kind != Kind.START}
        given = given | repeated if repeated else with_another_recipe(asked, recorded) | given
        settings = recorded.changed(**given, revive_dead_neurons=revives or recorded.revive_dead_neurons)
        settings, model = fit_together(settings.changed(recipe=settings.recipe or recorded.recipe), model, source)
        terms, own = state.terms if state else None, model.architecture
        if terms and (width := larger_of(asked, own, stated_width(state, own)).width) != own.width:
            raise TrainerError(
                f"--arch now has the width {width}, and {source} is {own.width} wide. To widen that, begin a run "
                "with another --name, --resume and --restartSchedule"
            )
        if not (state and (state.terms or state.is_of_a_run)):
            terms = settle_midway(settings, self._opener)
            settings = settings.changed(**Settings.from_flags(terms.chosen).without(asked.said()).given())
        settings = self._with_end(asked, within_the_schedule(settings) if terms else settings, terms)
        check_recipe(settings, revives)
        if terms:
            refuse_mistakes(
                asked if repeated is None else asked.without(OPTIONS.keys() - {"stop_at"}), settings, recorded
            )
        if settings.average_from is None or checkpoint.positions < settings.average_from:
            model = model.without(AVERAGE)
        data = self._data(settings, terms)
        if terms and terms.hold_out.rule == Rule.FOLDER and not data.validation:
            raise TrainerError(lost_folder(settings))
        fingerprints = data.fingerprints
        if terms and state and state.is_of_a_run and data.validation and fingerprints[1] != state.fingerprints[1]:
            was_trained_on = has_trained_on(state, data, self._opener)
            terms = replace(terms, hold_out=replace(terms.hold_out, was_trained_on=was_trained_on))
        before, now = copy.deepcopy(state), identity(settings, fingerprints)

        def changes_with(data: Identity) -> list[str]:
            return differences(before.identity(), now | data) if before else ["its recipe is not recorded"]

        def run_id_with(data: Identity) -> str:
            earlier = before.run_id if before else ""
            return digest(earlier, checkpoint.positions, as_stored(now | data)) if changes_with(data) else earlier

        self._console.say(f"Resuming from {source} at {checkpoint.positions:,} positions")
        if state is None:
            # The sampler's place is unknown. Guessing it at least avoids starting on the same data every time.
            cursor = [2 * checkpoint.positions // WINDOW_RECORDS, 0]
            state = RunState("", cursor=cursor)
            beside = "the settings file beside it, " if recipe_beside(source) else ""
            self._console.say(
                f"The checkpoint has no trailer, so the recipe is that of the flags, {beside}or the defaults"
            )
        state.terms = terms
        if revives:
            self._revive(model, settings.seed)

        is_leading_run = self._leading_state is not None and self._leading_state.run_id == state.run_id
        state.record(settings, fingerprints)
        changes, state.run_id = changes_with({}), run_id_with({})
        if before:
            self._say_changes(before, state)
        if before and not state.measures_like(before):
            state.forget_metrics()
            self._console.say(
                f"Its {settings.best_by} cannot be compared with the earlier ones, so the best is chosen anew"
            )

        start = Resume(
            settings=settings.changed(resume=source, net=None, restart_schedule=False),
            data=data,
            state=state,
            positions=checkpoint.positions,
            own_source=self._folder.own_name(source),
            changes_recipe=bool(changes),
        )
        is_new_here = not start.own_source and not is_leading_run
        if is_new_here:
            state.commands, state.terms = [], terms and replace(terms, stage=self._place.stage)
        if command:
            command.add_to(state.commands)
        if is_new_here:
            return self._in_place_of_others(start, now, run_id_with), model
        return going_back(
            self._folder, self._leading, start, changes or ([] if is_leading_run else ["its recipe changed later"])
        ), model
