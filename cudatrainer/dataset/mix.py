"""A data set as a recipe takes it: with its filters, its score scales and the weights of its paths."""

from typing import NamedTuple

from cudatrainer.dataset.data_file import DataFile
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering, Filters
from cudatrainer.dataset.importers.catalogue import CAISSA
from cudatrainer.dataset.splitting import Side
from cudatrainer.settings import Settings

MOST_IN_GAME_ORDER = 0.1  # of the records. So few do no harm among shuffled ones


class Mix(NamedTuple):
    data: DataSet
    filtering: Filtering = Filtering.of(Settings())
    scales: dict[DataFile, float] = {}  # noqa: RUF012 (never changed)
    weights: tuple[float, ...] = ()  # by path; without them every position counts the same
    side: Side | None = None  # if a part of the data is held out
    is_released: bool = False  # a run of release 0.2 keeps that release's order

    @property
    def is_plain(self) -> bool:
        """Whether it is just Caissa's records, as they are."""
        is_unscaled = all(scale == 1 for scale in self.scales.values())
        return (
            self.data.has_only_records and self.filtering.passes_all_records and is_unscaled and len(self.weights) < 2
        )

    @property
    def needs_pools(self) -> bool:
        in_game_order = sum(file.records for file in self.data.members if file.is_in_game_order)
        return not self.is_plain or (in_game_order > MOST_IN_GAME_ORDER * self.data.records and not self.is_released)

    def filters_of(self, file: DataFile) -> Filters:
        return self.filtering.of_records if file.format == CAISSA else self.filtering.filters
