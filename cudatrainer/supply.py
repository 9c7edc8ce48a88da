"""The positions of a run: its skip rules, its validation set and its stream of batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from cudatrainer.dataset.bits import random_key
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import SkipRules, keep_for_target
from cudatrainer.dataset.loader import Loader
from cudatrainer.dataset.records import Records
from cudatrainer.dataset.sampler import Cursor, DamageReport, Sampler
from cudatrainer.device.base import PinnedBatch
from cudatrainer.schedule import score_weight
from cudatrainer.settings import Settings

PIECE_COUNT_SAMPLE = 1_000_000


class Supply:
    def __init__(
        self, settings: Settings, data: DataSet, held_out: DataSet | None, warn: Callable[[str], None]
    ) -> None:
        self._settings, self.data = settings, data
        self.damage = DamageReport(warn)
        self._rules = SkipRules.of(settings.decisive_skip, settings.hmc_skip_from_20)
        self.keep_by_piece_count = None
        if settings.piece_count_target:
            self._rules = self._rules.keeping(np.ones(17))
            self.keep_by_piece_count = keep_for_target(self.draw("piece counts", PIECE_COUNT_SAMPLE))
            self._rules = self._rules.keeping(self.keep_by_piece_count)
        records = self.draw("validation", settings.validation_positions, held_out)
        labelling = Labelling(symmetries=True, key=random_key(settings.seed, "validation symmetries"))
        self.validation = make_examples(records, labelling)

    def draw(self, purpose: str, count: int, data: DataSet | None = None) -> Records:
        key = random_key(self._settings.seed, purpose)
        with Sampler(data or self.data, self._rules, key, self.damage) as sampler:
            return np.concatenate(sampler.take(count))

    @contextmanager
    def loader(self, ring: list[PinnedBatch], threads: int, positions: int, cursor: Cursor) -> Iterator[Loader]:
        """The batches that follow the first `positions`, which ended at `cursor`."""
        settings = self._settings

        def weight_of(batch: int) -> float:
            return score_weight(settings, positions + batch // settings.batches_per_iteration * settings.iteration_size)

        key = random_key(settings.seed, "training")
        with (
            Sampler(self.data, self._rules, key, self.damage, threads, cursor) as sampler,
            Loader(sampler, ring, threads, weight_of, settings.bucket_leak) as loader,
        ):
            yield loader
