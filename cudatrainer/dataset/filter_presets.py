"""Which positions to train on: a preset, as the settings change it."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.filters import TARGET_SHARES, SkipRules, keep_as_nnue_pytorch, keep_for_target
from cudatrainer.errors import TrainerError
from cudatrainer.settings import OPTIONS, Settings, score_scales_of
from cudatrainer.support.values import STOCKFISHS_UNITS
from kernels.spec import MAX_PIECES


class Filters(NamedTuple):
    """For `selection.py`. The ranges include their ends."""

    min_ply: int = 0
    max_ply: int = 10**6
    min_pieces: int = 2
    max_pieces: int = MAX_PIECES
    min_score: int = 0
    max_score: int = 32767
    skip_captures: bool = False
    skip_in_check: bool = False
    wdl_skip: bool = False
    random_skip: float = 0.0
    thins_openings: bool = False
    wdl_after_scaling: bool = False  # that model needs Stockfish's units, which other data gets only from its scale


QUIET = Filters(skip_captures=True, skip_in_check=True)
PRESETS = {
    "caissa": QUIET,
    "viriformat": QUIET._replace(min_ply=16, min_pieces=4, max_score=31338),
    "nnue-pytorch": QUIET._replace(wdl_skip=True, thins_openings=True),
    "none": Filters(),
}


def _spline(values: list[float]) -> NDArray[np.float64]:
    """The Catmull-Rom curve at each piece count, through values that are evenly spaced from 0 to 32 pieces."""
    knots, slopes = np.array(values), np.gradient(values)
    places = np.linspace(0, len(values) - 1, MAX_PIECES + 1)
    left = np.minimum(places.astype(int), len(values) - 2)
    t, rise = places - left, knots[left + 1] - knots[left]
    return knots[left] + t * rise + t * (1 - t) * ((1 - t) * (slopes[left] - rise) - t * (slopes[left + 1] - rise))


NNUE_PYTORCH_SHARES = _spline([0, 0.4, 1, 1, 0.75])


class Filtering(NamedTuple):
    filters: Filters
    of_records: Filters  # Caissa's have no moves, and their writer has dealt with checks
    rules: SkipRules
    piece_shares: NDArray[np.float64] | None  # to sample towards

    @classmethod
    def of(cls, settings: Settings) -> Self:
        given = {name: value for name in Filters._fields if (value := getattr(settings, name, None)) is not None}
        filters, is_caissas = PRESETS[settings.filters]._replace(**given), settings.filters == "caissa"
        filters = filters._replace(
            wdl_after_scaling=filters.wdl_skip and STOCKFISHS_UNITS in score_scales_of(settings)[0]
        )
        for low, high in (("min_ply", "max_ply"), ("min_pieces", "max_pieces"), ("min_score", "max_score")):
            if getattr(filters, low) > getattr(filters, high):
                ends = (f"--{OPTIONS[name].flag} {getattr(filters, name)}" for name in (low, high))
                raise TrainerError(f"{' is above '.join(ends)}, so no position would be left")
        skips_checks = filters.skip_in_check and (not is_caissas or "skip_in_check" in given)
        has_rules = is_caissas if settings.caissa_rules is None else settings.caissa_rules
        shares = NNUE_PYTORCH_SHARES if settings.filters == "nnue-pytorch" else None
        return cls(
            filters,
            filters._replace(skip_captures=False, skip_in_check=skips_checks),
            SkipRules.of(settings.decisive_skip, settings.hmc_skip_from_20, has_rules),
            TARGET_SHARES if settings.piece_count_target else shares,
        )

    def keep_by_piece_count(self, by_pieces: NDArray[np.number], is_released: bool = False) -> NDArray[np.float64]:
        """A run of release 0.2 paces nnue-pytorch's shares as Caissa's."""
        assert self.piece_shares is not None
        is_caissas = self.piece_shares is TARGET_SHARES or is_released
        return (keep_for_target if is_caissas else keep_as_nnue_pytorch)(by_pieces, self.piece_shares)

    @property
    def passes_all_records(self) -> bool:
        """So that Caissa's records can go straight to the skip rules."""
        return self.of_records == Filters()
