"""A recipe of several stages, as the runs that it stands for.

Each stage is an ordinary run in a folder of its own, which begins from the file that the one before has left. So a
stage is saved, recognised and continued as any run is, and the recipe needs no state besides.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering
from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.recipe import check_recipe
from cudatrainer.settings import (
    OPTIONS,
    Kind,
    Settings,
    data_weights_of,
    schedule_positions,
    score_scales_of,
    with_architecture,
)
from cudatrainer.support.config import STAGES
from cudatrainer.support.values import paths


class Stage(NamedTuple):
    settings: Settings  # without the file that it begins from, unless it is the first
    start_from: str

    def after(self, earlier: "Stage", architecture: Architecture) -> Settings:
        folder, settings = RunFolder(earlier.settings.name), with_architecture(self.settings, architecture)
        if self.start_from == "net":
            return settings.changed(net=folder.file(architecture.layout.suffix))
        return settings.changed(resume=folder.file(".ckpt"), restart_schedule=True)


def stages_of(recipe: Settings) -> list[Stage]:
    """A recipe without stages is its own only one."""
    if not recipe.stages:
        return [Stage(recipe, "")]
    shared, stages = {name: value for name, value in recipe.given().items() if name != STAGES}, list[Stage]()
    if "startFrom" in recipe.stages[0]:
        raise TrainerError("startFrom: the first stage has none before it; give the recipe a `net` or a `resume`")
    for number, own in enumerate(map(dict, recipe.stages), 1):
        folder = Path(recipe.name, str(own.pop("name", f"stage{number}")))
        if any(str(folder).lower() == str(earlier.settings.name).lower() for earlier in stages):
            raise TrainerError(f"two stages are named {folder.name}")
        start_from = str(own.pop("startFrom", "checkpoint"))
        settings = Settings(**shared).changed(**own, name=folder)
        if settings.stop_at is None:
            settings = settings.changed(stop_at=schedule_positions(settings))
        stages.append(Stage(settings, start_from))
        shared = {name: value for name, value in shared.items() if OPTIONS[name].kind != Kind.START}
    return stages


@contextmanager
def naming(settings: Settings) -> Iterator[None]:
    try:
        yield
    except TrainerError as error:
        raise TrainerError(f"{Path(settings.name).name}: {error}") from None


def check_ahead(stages: Sequence[Stage], architecture: Architecture) -> None:
    """A mistake in a later stage should not wait days to show."""
    for settings, _ in stages:
        with naming(settings):
            check_recipe(with_architecture(settings, architecture), settings.revive_dead_neurons)
            Filtering.of(settings), data_weights_of(settings), score_scales_of(settings)
            for places in filter(None, map(paths, (settings.data, settings.validation_data))):
                DataSet(map(Path, places), settings.data_format).require_mostly_valid()
