"""The positions of a run: its skip rules, its validation set and its stream of batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from cudatrainer.board.bits import random_key
from cudatrainer.board.records import Records
from cudatrainer.dataset.calibration import calibrate
from cudatrainer.dataset.damage import DamageReport
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering
from cudatrainer.dataset.filters import SkipRules, count_by_pieces, keep_for_target
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.sampler import Cursor, Sampler
from cudatrainer.dataset.variants import variant_draw
from cudatrainer.device.base import Pinned
from cudatrainer.settings import (
    Settings,
    architecture_of,
    data_weights_of,
    frozen_variants_of,
    score_scales_of,
    win_curve_of,
)
from cudatrainer.training.loader import Loader
from cudatrainer.training.schedule import score_weight

PIECE_COUNT_SAMPLE = 1_000_000


class TrainingData:
    def __init__(self, settings: Settings, data: DataSet, held_out: DataSet | None, threads: int = 1) -> None:
        self._settings, self._threads = settings, threads
        self._seed = settings.seed if settings.validation_seed is None else settings.validation_seed
        self._architecture, self._frozen = architecture_of(settings), frozen_variants_of(settings)
        self.damage, self.fitted_scales = DamageReport(), dict[str, float]()
        self._filtering, (scales, held_out_scales) = Filtering.of(settings), score_scales_of(settings)
        self._data = self._mix(data, scales, data_weights_of(settings))
        self._rules, self.keep_by_piece_count = self._filtering.rules, None
        if (shares := self._filtering.piece_shares) is not None:
            self._rules = self._rules.keeping(np.ones(len(shares)))
            counts = count_by_pieces(self.draw("piece counts", PIECE_COUNT_SAMPLE))
            self.keep_by_piece_count = keep_for_target(counts, shares)
            self._rules = self._rules.keeping(self.keep_by_piece_count)
        validation = self._mix(held_out, held_out_scales) if held_out else self._data
        records = self._draw("validation", settings.validation_positions, validation, self._unfrozen_rules(0.0))
        labelling = Labelling(symmetries=True, key=random_key(self._seed, "validation symmetries"))
        self.validation = make_examples(records, self._architecture, labelling)

    def _mix(self, data: DataSet, scales: Sequence[float | str], weights: tuple[float, ...] = ()) -> Mix:
        trains_on_scores = bool(self._settings.start_lambda or self._settings.end_lambda)
        calibration = calibrate(data, scales, checks_records=trains_on_scores)
        self.fitted_scales |= calibration.fitted
        return Mix(data, self._filtering, calibration.scales, weights)

    def _unfrozen_rules(self, bucket_leak: float) -> SkipRules:
        draw = variant_draw(self._architecture.variant_table, bucket_leak, self._frozen)
        return self._rules._replace(keep_by_material=draw.keep_chances)

    def _draw(self, purpose: str, count: int, data: Mix, rules: SkipRules) -> Records:
        """By the validation seed, since the piece counts that it draws decide the validation set too."""
        threads = 1 if data.is_plain else self._threads  # plain windows are quick, and a draw takes few
        with Sampler(data, rules, random_key(self._seed, purpose), self.damage, threads) as sampler:
            return np.concatenate(sampler.take(count))

    def draw(self, purpose: str, count: int) -> Records:
        """Training records of any variant. Each purpose gets its own."""
        return self._draw(purpose, count, self._data, self._rules)

    @contextmanager
    def loader(self, ring: list[Pinned], threads: int, positions: int, cursor: Cursor) -> Iterator[Loader]:
        """The batches that follow the first `positions`, which ended at `cursor`."""
        settings = self._settings
        usual = Labelling(
            bucket_leak=settings.bucket_leak,
            symmetries=True,
            frozen_variants=self._frozen,
            lambda_fade=settings.lambda_fade,
            win_curve=win_curve_of(settings),
        )

        def labelling(batch: int) -> Labelling:
            trained = positions + batch // settings.batches_per_iteration * settings.iteration_size
            return usual._replace(score_weight=score_weight(settings, trained))

        key, rules = random_key(settings.seed, "training"), self._unfrozen_rules(settings.bucket_leak)
        with (
            Sampler(self._data, rules, key, self.damage, threads, cursor) as sampler,
            Loader(sampler, ring, threads, self._architecture, labelling, settings.batches_per_iteration) as loader,
        ):
            yield loader
