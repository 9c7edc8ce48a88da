"""A data set as a recipe takes it: with its filters, its score scales and the weights of its paths."""

from typing import NamedTuple

from cudatrainer.dataset.data_file import DataFile
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering, Filters
from cudatrainer.dataset.importers.catalogue import CAISSA
from cudatrainer.settings import Settings


class Mix(NamedTuple):
    data: DataSet
    filtering: Filtering = Filtering.of(Settings())
    scales: dict[DataFile, float] = {}  # noqa: RUF012 (never changed)
    weights: tuple[float, ...] = ()  # by path; without them every position counts the same

    @property
    def is_plain(self) -> bool:
        """Whether it is just Caissa's records, as they are."""
        is_unscaled = all(scale == 1 for scale in self.scales.values())
        return (
            self.data.has_only_records and self.filtering.passes_all_records and is_unscaled and len(self.weights) < 2
        )

    def filters_of(self, file: DataFile) -> Filters:
        return self.filtering.of_records if file.format == CAISSA else self.filtering.filters
