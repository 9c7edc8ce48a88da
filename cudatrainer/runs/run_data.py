"""A run's training and validation data, and what an error on the latter is worth."""

import os
from pathlib import Path
from typing import NamedTuple

from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.hold_out import VALIDATION_FOLDER, HoldOut, Rule, Worth
from cudatrainer.dataset.listing import validation_folder
from cudatrainer.runs.terms import Terms
from cudatrainer.settings import Settings
from cudatrainer.support.values import paths


class RunData(NamedTuple):
    training: DataSet
    validation: DataSet | None  # otherwise validation draws on the training data

    @property
    def fingerprints(self) -> list[str]:
        return [data.fingerprint if data else "" for data in self]

    def worth(self, hold_out: HoldOut) -> tuple[Worth, str]:
        """With the words that follow the error, if it needs any."""
        if any(map(self.validation.holds, self.training.members)) if self.validation else not hold_out.threshold:
            return Worth.TRAINING, " (a training error: it is of training data)"
        if hold_out.was_trained_on:
            return Worth.OPTIMISTIC, " (optimistic: the first weights may have been trained on these positions)"
        if self.validation or (hold_out.by_games and all(file.format.has_games for file in self.training.members)):
            return Worth.HELD_OUT, ""
        return Worth.OPTIMISTIC, " (optimistic: other positions of the same games are trained on)"


def validation_folders(settings: Settings) -> list[str]:
    folders = map(validation_folder, map(Path, paths(settings.data)))
    return list(dict.fromkeys(os.fspath(folder) for folder in folders if folder))


def validation_paths(settings: Settings, terms: Terms | None) -> tuple[str, ...]:
    uses_folders = terms and terms.hold_out.rule == Rule.FOLDER
    return paths(settings.validation_data) or tuple(validation_folders(settings) if uses_folders else ())


def lost_folder(settings: Settings) -> str:
    return (
        f"this run validates on a folder named {VALIDATION_FOLDER} in its data, and {', '.join(paths(settings.data))} "
        "has none; put it back, or give --validationData"
    )


class DataOpener:
    """Looks at each data set once."""

    def __init__(self) -> None:
        self._opened: dict[tuple[object, ...], DataSet] = {}

    def data_set(self, places: tuple[str, ...], data_format: str | None, without: DataSet | None = None) -> DataSet:
        if (key := (data_format, without, *places)) not in self._opened:
            self._opened[key] = DataSet(map(Path, places), data_format, without=without)
            self._opened[key].require_mostly_valid()
        return self._opened[key]

    def of(self, settings: Settings, terms: Terms | None) -> RunData:
        places = validation_paths(settings, terms)
        validation = self.data_set(places, settings.data_format) if places else None
        return RunData(
            self.data_set(paths(settings.data), settings.data_format, validation if terms else None), validation
        )


def own_copy(settings: Settings, terms: Terms | None, leaders: RunData) -> RunData:
    """Another rank's view of its own files, without what has been added since the leader looked."""
    places, data_format = validation_paths(settings, terms), settings.data_format
    validation = DataSet(map(Path, places), data_format, like=leaders.validation) if places else None
    own = map(Path, paths(settings.data))
    return RunData(DataSet(own, data_format, like=leaders.training, without=validation if terms else None), validation)
