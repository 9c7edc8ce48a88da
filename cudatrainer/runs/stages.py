"""A recipe of several stages, as the runs that it stands for.

Each stage is an ordinary run in a folder of its own, which begins from the file that the one before has left. So a
stage is saved, recognised and continued as any run is, and the recipe needs no state besides.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from cudatrainer.dataset.filter_presets import Filtering
from cudatrainer.dataset.hold_out import Worth
from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import require_architecture
from cudatrainer.nets.architecture import Architecture
from cudatrainer.runs.folder import SETTINGS_FILES, RunFolder
from cudatrainer.runs.growing import growth_of, larger_of
from cudatrainer.runs.identity import differences
from cudatrainer.runs.mistakes import refuse_mistakes
from cudatrainer.runs.recipe import check_recipe
from cudatrainer.runs.recognition import changes_in, is_released
from cudatrainer.runs.run_data import DataOpener
from cudatrainer.runs.settings_file import read_settings_files, terms_in
from cudatrainer.runs.settling import OF_THE_WEIGHTS, Origin, by_flags, chosen_for
from cudatrainer.runs.terms import Terms, read_under
from cudatrainer.settings import (
    OPTIONS,
    Kind,
    Settings,
    asked_architecture,
    data_weights_of,
    for_random_weights,
    score_scales_of,
    with_architecture,
)
from cudatrainer.training.lengths import end_of

START_OPTIONS = [name for name, option in OPTIONS.items() if option.kind == Kind.START]


class Stage(NamedTuple):
    settings: Settings  # without the file that it begins from, unless it is the first
    start_from: str
    growth: Settings | None = None  # its own architecture or width, if it is a later stage that has one

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.settings.name)

    def grown(self, earlier: Architecture) -> Architecture:
        """Its architecture, from that of the stage before. A width that all the stages share is the least of each."""
        if not self.growth:
            return earlier
        shared = self.settings.accumulator_size
        width = self.growth.accumulator_size or (shared and max(shared, earlier.width))
        return larger_of(self.growth.changed(accumulator_size=width), earlier, earlier.width)

    def after(self, earlier: "Stage", architecture: Architecture) -> Settings:
        """`architecture` is that of the stage before."""
        settings = with_architecture(self.settings, self.grown(architecture))
        if self.start_from == "net":
            return settings.changed(net=earlier.folder.file(architecture.layout.suffix))
        return settings.changed(resume=earlier.folder.file(".ckpt"), restart_schedule=True)


def stages_of(recipe: Settings) -> list[Stage]:
    """A recipe without stages is its own only one."""
    if not recipe.stages:
        return [Stage(recipe, "")]
    stages = list[Stage]()
    if "startFrom" in recipe.stages[0]:
        raise TrainerError("startFrom: the first stage has none before it; give the recipe a `net` or a `resume`")
    for number, own in enumerate(map(dict, recipe.stages), 1):
        folder = Path(recipe.name, str(own.pop("name", f"stage{number}")))
        if any(str(folder).lower() == str(earlier.settings.name).lower() for earlier in stages):
            raise TrainerError(f"two stages are named {folder.name}")
        start_from = str(own.pop("startFrom", "checkpoint"))
        shared = recipe.without(START_OPTIONS) if stages else recipe
        growth: dict[str, Any] = {name: own[name] for name in OF_THE_WEIGHTS if stages and own.get(name)}
        stages.append(
            Stage(shared.of_stage(own).changed(name=folder), start_from, Settings(**growth) if growth else None)
        )
    return stages


class Entry(NamedTuple):
    """Where a command takes up its stages."""

    number: int  # from 1, or 0 if there are none
    architecture: Architecture | None = None  # of the stage before, if there is one
    is_released: bool = False
    outdated: Sequence[RunFolder] = ()  # later stages, which have begun from what this one was before


def _architecture_before(index: int, stages: Sequence[Stage]) -> Architecture | None:
    """That of the stage before, by the nearest checkpoint. Failing any earlier one, a later one has to do."""
    for number in (*reversed(range(index)), *range(index, len(stages))):
        for summary in stages[number].folder.summaries().values():
            between = stages[number + 1 : index]
            return functools.reduce(lambda earlier, stage: stage.grown(earlier), between, summary.architecture)
    return None


def _has_changed(index: int, stages: Sequence[Stage]) -> bool:
    """Of a stage that has begun."""
    stage = stages[index]
    if changes_in(stage.settings, is_later_stage=index > 0):
        return True
    if not index or not (earlier := _architecture_before(index, stages[: index + 1])):
        return False
    grown, records = stage.grown(earlier), read_settings_files(stage.folder)[-1:]
    return any(differences(each, {"arch": grown.name, "accumulatorSize": str(grown.width)}) for each in records)


def entry_of(stages: Sequence[Stage]) -> Entry:
    """The last stage that has begun, unless an earlier one has changed. Those before it need no files and no data."""
    begun = [index for index, stage in enumerate(stages) if stage.folder.files(SETTINGS_FILES)]
    index = next((index for index in begun if _has_changed(index, stages)), max(begun, default=0))
    settings, known = stages[0].settings, stages[: index + 1]
    while index and (architecture := _architecture_before(index, known)):
        later = stages[index].after(stages[index - 1], architecture)
        can_go_on = stages[index].folder.summaries() and not changes_in(later, is_later_stage=True)
        if can_go_on or os.path.exists(later.net or later.resume or ""):
            if not any(stage.growth for stage in known):
                require_architecture(asked_architecture(settings), architecture, stages[index].folder.path)
            settings = later
            break
        index -= 1
    else:
        index = 0
    # A stage that is begun anew under --overwrite is a new run, and so are those after it.
    is_old = index in begun and is_released(stages[index].folder) and not changes_in(settings, index > 0)
    outdated = [stages[later].folder for later in begun if later > index]
    return Entry(index + 1, architecture if index else None, is_old, outdated)


def refuse_finished_stage(folder: RunFolder) -> None:
    """For a command that names one stage's folder."""

    def number_of(each: RunFolder) -> int:
        terms = [terms_in(record) for record in read_settings_files(each)[-1:]]
        return terms[0].stage if terms and terms[0] else 0

    if number := number_of(folder):
        for beside in filter(Path.is_dir, folder.path.absolute().parent.iterdir()):
            if number_of(RunFolder(beside)) > number:
                raise TrainerError(
                    f"{folder.path} is a finished stage, which {beside.name} follows. To train on from it, use "
                    f"another --name with --resume {folder.file('.ckpt')}; --overwrite would change it"
                )


@contextmanager
def naming(settings: Settings) -> Iterator[None]:
    try:
        yield
    except TrainerError as error:
        raise TrainerError(f"{Path(settings.name).name}: {error}") from None


def check_beginning(asked: Settings, origin: Origin, positions: int, is_stage: bool, is_released: bool) -> None:
    """Checks a run that will begin later, on about so many positions."""
    terms = None if is_released else Terms(by_flags(chosen_for(asked, origin, positions, Worth.HELD_OUT)))
    settings = read_under(asked, terms)
    settings = with_architecture(settings, origin.architecture) if origin.is_trained else for_random_weights(settings)
    settings = settings.changed(stop_at=end_of(asked, settings, is_stage, is_released))
    check_recipe(settings, settings.revive_dead_neurons)
    if terms:
        refuse_mistakes(asked, settings)
    Filtering.of(settings), data_weights_of(settings), score_scales_of(settings)


def check_later_stage(stage: Stage, earlier: Architecture, positions: int, is_released: bool) -> Architecture:
    """Returns its architecture."""
    if (architecture := stage.grown(earlier)) != earlier:
        growth_of(earlier, architecture, "the stage before")
    check_beginning(stage.settings, Origin(architecture, is_trained=True), positions, True, is_released)
    return architecture


def check_ahead(stages: Sequence[Stage], architecture: Architecture, is_released: bool) -> None:
    """A mistake in a later stage should not wait days to show."""
    opener = DataOpener()
    for stage in stages:
        with naming(stage.settings):
            positions = opener.of(stage.settings, None if is_released else Terms()).training.records
            architecture = check_later_stage(stage, architecture, positions, is_released)
