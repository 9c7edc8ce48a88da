"""The positions of a run: its skip rules, its validation set and its stream of batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from cudatrainer.board.bits import random_key
from cudatrainer.board.records import Records
from cudatrainer.dataset.calibration import calibrate
from cudatrainer.dataset.damage import DamageReport
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filter_presets import Filtering
from cudatrainer.dataset.filters import SkipRules, count_by_pieces
from cudatrainer.dataset.hold_out import HoldOut
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.output_buckets import output_bucket_draw
from cudatrainer.dataset.sampler import Cursor, Sampler
from cudatrainer.dataset.score_scale import CAISSAS_CURVE, Curve
from cudatrainer.dataset.splitting import Side
from cudatrainer.device.base import Pinned
from cudatrainer.errors import TrainerError
from cudatrainer.settings import (
    Settings,
    architecture_of,
    data_weights_of,
    frozen_variants_of,
    score_scales_of,
    win_curve_of,
)
from cudatrainer.support.values import STOCKFISHS_UNITS
from cudatrainer.training.loader import Loader
from cudatrainer.training.schedule import score_weight

PIECE_COUNT_SAMPLE = 1_000_000


class TrainingData:
    def __init__(
        self,
        settings: Settings,
        data: DataSet,
        held_out: DataSet | None,
        threads: int = 1,
        hold_out: HoldOut = HoldOut(),  # noqa: B008 (immutable)
        is_released: bool = False,
        validation_filters: str | None = None,
        kept_scales: Sequence[dict[str, float]] = (),
    ) -> None:
        """Without `held_out`, validation draws on `data`: on the part that `hold_out` keeps from training, if any.

        `kept_scales` are an earlier object's, for the same training and validation data.
        """
        self._settings, self._threads, self._is_released = settings, threads, is_released
        self._seed = settings.seed if settings.validation_seed is None else settings.validation_seed
        self._architecture, self._frozen = (
            architecture_of(settings).with_rounding(settings.rounded),
            frozen_variants_of(settings),
        )
        self.damage, self.fitted_scales = DamageReport(), dict[str, float]()
        self._filtering, (scales, held_out_scales) = Filtering.of(settings), score_scales_of(settings)
        self.kept_scales = list(kept_scales or ({}, {}))
        self._data = self._mix(data, scales, 0)._replace(weights=data_weights_of(settings))
        if hold_out.threshold:
            self._data = self._data._replace(side=Side(hold_out, is_held_out=False))
        self._rules, self.keep_by_piece_count = self._filtering.rules, None
        if (shares := self._filtering.piece_shares) is not None:
            self._rules = self._rules.keeping(np.ones(len(shares)))
            counts = count_by_pieces(self.draw("piece counts", PIECE_COUNT_SAMPLE))
            self.keep_by_piece_count = self._filtering.keep_by_piece_count(counts, is_released)
            self._rules = self._rules.keeping(self.keep_by_piece_count)
        mix = (
            self._mix(held_out, held_out_scales or self._scales_around(held_out, scales), 1) if held_out else self._data
        )
        rules = self._unfrozen_rules(0.0)
        if validation_filters:
            mix = mix._replace(filtering=(filtering := Filtering.of(settings.changed(filters=validation_filters))))
            rules = filtering.rules._replace(keep_by_material=rules.keep_by_material)
        if hold_out.threshold and not held_out:
            records = self._held_out_part(mix._replace(side=Side(hold_out, is_held_out=True), weights=()), rules)
        else:
            records = self._draw("validation", settings.validation_positions, mix, rules)
        labelling = Labelling(symmetries=True, key=random_key(self._seed, "validation symmetries"))
        self.validation = make_examples(records, self._architecture, labelling)

    def _curve(self) -> Curve:
        if self._is_released:
            return CAISSAS_CURVE
        wins = win_curve_of(self._settings)
        return Curve(wins.score_spread, wins.offset) if wins else Curve(self._architecture.eval_scale)

    def _mix(self, data: DataSet, scales: Sequence[float | str], is_validation: int) -> Mix:
        trains_on_scores = bool(self._settings.start_lambda or self._settings.end_lambda)
        calibration = calibrate(data, scales, trains_on_scores, self._curve(), self.kept_scales[is_validation])
        self.fitted_scales = self.fitted_scales | calibration.fitted
        self.kept_scales[is_validation] = calibration.to_keep
        return Mix(data, self._filtering, calibration.scales, is_released=self._is_released)

    def _scales_around(self, folders: DataSet, asked: Sequence[float | str]) -> list[float | str]:
        """A validation folder has the score scale of the data that it lies in, unless that goes by the format."""
        data, scales, around = self._data.data, self._data.scales, dict[Path, float | str]()
        formats = {file.format for file in folders.members}
        for path, files, word in zip(data.paths, data.sources, asked, strict=True):
            alike = [scales.get(file, 1.0) for file in files if word != STOCKFISHS_UNITS or file.format in formats]
            around[path] = alike[-1] if alike else word
        return [around.get(folder.parent, 1.0) for folder in folders.paths]

    def _held_out_part(self, mix: Mix, rules: SkipRules) -> Records:
        """No position twice, since finding each takes reading many. The weights have no say in it."""
        with Sampler(mix, rules, random_key(self._seed, "validation"), self.damage, self._threads) as sampler:
            records = np.concatenate(sampler.take_once(self._settings.validation_positions))
        if not len(records):
            raise TrainerError(
                f"{mix.data}: the filters and the skip rules reject all the positions that are held out for "
                "validation; loosen them, or give --validationData"
            )
        return records

    def _unfrozen_rules(self, bucket_leak: float) -> SkipRules:
        draw = output_bucket_draw(self._architecture.output_bucket_table, bucket_leak, self._frozen)
        return self._rules._replace(keep_by_material=draw.keep_chances)

    def _draw(self, purpose: str, count: int, data: Mix, rules: SkipRules) -> Records:
        """It takes the validation seed, since the piece counts that it draws decide the validation set too."""
        threads = self._threads if data.needs_pools else 1  # plain windows are quick, and a draw takes few
        with Sampler(data, rules, random_key(self._seed, purpose), self.damage, threads) as sampler:
            return np.concatenate(sampler.take(count))

    def draw(self, purpose: str, count: int) -> Records:
        """Training records of any output bucket. Each purpose gets its own."""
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
