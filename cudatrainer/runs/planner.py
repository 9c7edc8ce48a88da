"""Decides what a command means for a folder: begin a run, continue one, or refuse. It writes nothing.

docs/checkpoints.md gives the rules.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.windows import WINDOW_RECORDS
from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Checkpoint, read_summary
from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.initialization import revive_dead_neurons
from cudatrainer.nets.model import AVERAGE, SLOW, Model, unpack
from cudatrainer.runs.changes import recipe_changes
from cudatrainer.runs.commands import Command
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.identity import Identity, anchored, as_stored, as_text, data_marks, differences, digest, identity
from cudatrainer.runs.loading import layout_at, load_checkpoint, load_start_net
from cudatrainer.runs.recipe import check_recipe, fit_together, new_model
from cudatrainer.runs.replacing import RunIdRule, going_back, other_runs_files
from cudatrainer.runs.settings_file import departures
from cudatrainer.runs.start import Fresh, Resume, Start
from cudatrainer.runs.state import RunState
from cudatrainer.settings import OPTIONS, Kind, Settings, architecture_of, asked_architecture, for_random_weights
from cudatrainer.support.log import log
from cudatrainer.support.values import paths
from cudatrainer.training.schedule import WARMUP_ITERATIONS

Beginning = TypeVar("Beginning", Fresh, Resume)


class Planner:
    def __init__(self, folder: RunFolder, console: Console) -> None:
        self._folder, self._console = folder, console
        self._leading = folder.read_leading()
        self._leading_state = self._state_of(*self._leading) if self._leading else None
        self._data_sets: dict[tuple[object, ...], DataSet] = {}

    def plan(self, settings: Settings, is_later_stage: bool = False) -> tuple[Start, Model]:
        if settings.restart_schedule and not settings.resume:
            raise TrainerError("--restartSchedule needs --resume")
        if settings.resume and not settings.restart_schedule:
            return self._plan_resume(settings)
        if settings.net and settings.resume:
            raise TrainerError("--net and --resume both give the weights; use one of them")
        if not (settings.net or settings.resume):
            settings = for_random_weights(settings)
        options, state = identity(settings, self._fingerprints(settings)), self._leading_state
        command, marks = Command.of(as_stored(options)), self._marks(settings)
        if not state or not (command.marked(marks).is_among(state.commands) or state.has_recipe(options, marks)):
            return self._begin(settings, command, options, is_later_stage)
        source = settings.net or settings.resume
        if source and not command.has_source_among(state.commands) and not self._folder.own_name(Path(source)):
            if is_later_stage:
                return self._begin_again(settings, command, options)
            log.warning(f"{source} has changed since this run began from it, and is not loaded again")
        # Such a command states its whole recipe, defaults included.
        recipe = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.kind == Kind.RECIPE}
        assert self._leading
        return self._repeat(settings.changed(**recipe), *self._leading)

    def _begin_again(self, settings: Settings, command: Command, options: Identity) -> tuple[Start, Model]:
        if not settings.overwrite:
            raise TrainerError(
                f"{self._folder.path} began from another {settings.net or settings.resume} than is there now, so the "
                "stage before it has changed. Use another --name, or --overwrite to train this stage again"
            )
        return self._begin(settings, command, options, is_later_stage=True)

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

    def _data_set(self, places: tuple[str, ...], data_format: str | None) -> DataSet:
        if (key := (data_format, *places)) not in self._data_sets:
            self._data_sets[key] = DataSet(map(Path, places), data_format)
            self._data_sets[key].require_mostly_valid()
        return self._data_sets[key]

    def _data(self, settings: Settings) -> tuple[DataSet, DataSet | None]:
        held_out = paths(settings.validation_data)
        self._folder.require_apart_from([*paths(settings.data), *held_out], architecture_of(settings).layout.suffix)
        data = self._data_set(paths(settings.data), settings.data_format)
        return data, self._data_set(held_out, settings.data_format) if held_out else None

    def _fingerprints(self, settings: Settings) -> list[str]:
        return [data.fingerprint if data else "" for data in self._data(settings)]

    def _marks(self, settings: Settings) -> list[str]:
        return data_marks(settings, self._fingerprints(settings))

    def _resume_command(self, settings: Settings) -> Command:
        """What tells one plain resume from another."""
        absolute, options = anchored(settings), {}
        for name in settings.given():
            value = getattr(absolute, name)
            if name in ("data", "validation_data") and value:
                data = self._data_set(paths(getattr(settings, name)), settings.data_format)
                value = f"{data.fingerprint}@{as_text(value)}"
            if OPTIONS[name].kind != Kind.PROCESS:
                options[OPTIONS[name].flag] = as_text(value)
        return Command.of(as_stored(options))

    def _read_source(self, settings: Settings) -> tuple[Path, Checkpoint]:
        if settings.resume == "auto":
            if not self._leading:
                hint = self._folder.hint_at_strangers() or "omit it to begin a run"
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

    def _begin(
        self, settings: Settings, command: Command, options: Identity, is_later_stage: bool
    ) -> tuple[Fresh, Model]:
        source, restarted = Path(settings.net) if settings.net else None, None
        if source:
            net = load_start_net(source, asked_architecture(settings))
            model = unpack(replace(net, architecture=net.architecture.with_factorizer(settings.factorizer)))
        elif settings.resume:
            source, checkpoint = self._read_source(settings)
            model, restarted = checkpoint.model.without(AVERAGE), self._state_of(source, checkpoint)
        else:
            model = new_model(settings)
        if source:
            settings, model = fit_together(settings, model, source)
        check_recipe(settings, revives=settings.revive_dead_neurons)

        state = RunState(digest(command.by_content), warmup_iterations=WARMUP_ITERATIONS if source else 0)
        command.marked(self._marks(settings)).add_to(state.commands)
        state.record(settings, self._fingerprints(settings))
        data, held_out = self._data(settings)
        start = Fresh(
            settings=settings,
            data=data,
            held_out=held_out,
            state=state,
            own_source=self._folder.own_name(source) if source else None,
        )
        start = self._in_place_of_others(start, options, lambda data: digest(command.by_content | data))
        start.check_overwrite()
        dropped = []
        if source and settings.resume and not is_later_stage:  # a stage means its changes
            dropped = recipe_changes(restarted, state) if restarted else departures(settings, source)
        for change in dropped:
            log.warning(f"--restartSchedule does not keep the recipe of {source}: {change}")
        if source:
            warmup = WARMUP_ITERATIONS if settings.warmup_iterations is None else settings.warmup_iterations
            self._console.say(f"Beginning a new run from {source}, with {warmup} iterations of warm-up")
        elif hint := self._folder.hint_at_strangers():
            log.warning(f"beginning from random weights; {hint}")
        if settings.revive_dead_neurons:
            self._revive(model, settings.seed)
        return start, model

    def _repeat(self, settings: Settings, source: Path, checkpoint: Checkpoint) -> tuple[Start, Model]:
        self._console.say("This command has run here before: continuing from the latest checkpoint")
        return self.resume(settings, source, checkpoint, None, repeated=True)

    def resume(
        self, asked: Settings, source: Path, checkpoint: Checkpoint, command: Command | None, repeated: bool = False
    ) -> tuple[Start, Model]:
        """A plain resume: the checkpoint supplies the recipe that `asked` does not give."""
        state, model = self._state_of(source, checkpoint), checkpoint.model
        recorded = state.recorded_settings() if state else Settings()
        if asked.net and not repeated and anchored(asked).net != recorded.net:
            raise TrainerError("--net and --resume both give the weights; use one of them")
        revives = asked.revive_dead_neurons and not recorded.revive_dead_neurons
        given = {name: value for name, value in asked.given().items() if OPTIONS[name].kind != Kind.START}
        settings = recorded.changed(**given, revive_dead_neurons=revives or recorded.revive_dead_neurons)
        settings, model = fit_together(settings, model, source)
        check_recipe(settings, revives)
        if settings.average_from is None or checkpoint.positions < settings.average_from:
            model = model.without(AVERAGE)
        fingerprints = self._fingerprints(settings)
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
            self._console.say("The checkpoint has no trailer, so the recipe comes from the flags and defaults")
            if unlike := departures(settings, source):
                log.warning(f"the recipe differs from the settings file beside {source}: {'; '.join(unlike)}")
        if revives:
            self._revive(model, settings.seed)

        is_leading_run = self._leading_state is not None and self._leading_state.run_id == state.run_id
        state.record(settings, fingerprints)
        changes, state.run_id = changes_with({}), run_id_with({})
        if before and (told := recipe_changes(before, state)):
            self._console.say(f"Changing {'; '.join(told)}")
        if before and not state.measures_like(before):
            state.forget_metrics()
            self._console.say(
                f"Its {settings.best_by} cannot be compared with the earlier ones, so the best is chosen anew"
            )

        data, held_out = self._data(settings)
        start = Resume(
            settings=settings.changed(resume=source, net=None, restart_schedule=False),
            data=data,
            held_out=held_out,
            state=state,
            positions=checkpoint.positions,
            own_source=self._folder.own_name(source),
            changes_recipe=bool(changes),
        )
        is_new_here = not start.own_source and not is_leading_run
        if is_new_here:
            state.commands = []
        if command:
            command.add_to(state.commands)
        if is_new_here:
            return self._in_place_of_others(start, now, run_id_with), model
        return going_back(
            self._folder, self._leading, start, changes or ([] if is_leading_run else ["its recipe changed later"])
        ), model
