"""A look at each source before training: its score scale, and whether its labels agree with each other."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cudatrainer.board.records import Records
from cudatrainer.dataset.damage import Damage
from cudatrainer.dataset.data_file import DataFile
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.importers.catalogue import CAISSA
from cudatrainer.dataset.order import permute
from cudatrainer.dataset.score_scale import CANNOT_FIT, STOCKFISHS_CURVE, Curve, Outcomes
from cudatrainer.errors import TrainerError
from cudatrainer.support.values import FITTED_SCALES, STOCKFISHS_UNITS
from kernels.spec import ceil_div

FITTED_POSITIONS, CHECKED_POSITIONS = 1_000_000, 100_000
MOST_CHECKED = 16  # sources. A shell's glob may name thousands


class Calibration(NamedTuple):
    scales: dict[DataFile, float]
    fitted: dict[str, float]  # by source
    to_keep: dict[str, float]  # the same, by keys that hold when the data moves


def sample_of(files: list[DataFile], place: str, scale: float, wanted: int) -> Iterator[Records]:
    """At least `wanted` records, if there are so many, from ranges all over the files. The same every time."""
    from cudatrainer.dataset.importers.entries import RULES
    from cudatrainer.dataset.importers.evidence import Evidence
    from cudatrainer.dataset.importers.normalise import Treatment, normalise
    from cudatrainer.dataset.ranges import Ranges

    ranges, evidence, by_rule = Ranges(files), Evidence(), np.zeros(len(RULES), np.int64)
    damage: list[Damage] = []
    for number in range(len(ranges)):
        for entries in ranges[permute(number, len(ranges), 0)].entries(damage):
            evidence.add(entries)
            yield normalise(entries, Treatment(score_scale=scale), by_rule)
        if by_rule.sum() >= wanted:
            break
    if not by_rule.any():
        example = f": {damage[0].first_place}: {damage[0].first_fault}" if damage and damage[0].units else ""
        raise TrainerError(f"{place}: it holds no valid position of {files[0].format.title}{example}")
    evidence.require_consistent(place, "use convertData with")


def calibrate(
    data: DataSet, asked: Sequence[float | str], checks_records: bool, curve: Curve, kept: Mapping[str, float]
) -> Calibration:
    """`asked` has a scale for each path. A folder of several formats is a source for each.

    A scale that is `kept` from an earlier call is not fitted again, so the targets stay the same while the data grows.
    """
    found = Calibration({}, {}, {})
    for number, (path, members, scale) in enumerate(zip(data.paths, data.sources, asked, strict=True)):
        own = STOCKFISHS_CURVE if scale == STOCKFISHS_UNITS else curve
        formats = dict.fromkeys(file.format for file in members if file.size)
        for format in formats:
            files = [file for file in members if file.format == format]
            key = f"{number} {format.name} {own.spread:g} {own.offset:g}"
            place, outcomes = f"{path}{f', as {format.title}' if len(formats) > 1 else ''}", Outcomes(own)
            is_fitted = scale in FITTED_SCALES and not (scale == STOCKFISHS_UNITS and format.is_stockfishs)
            applied, fits_now = 1.0 if scale in FITTED_SCALES else float(scale), is_fitted and key not in kept
            is_checked = (checks_records or format != CAISSA) and number % ceil_div(len(asked), MOST_CHECKED) == 0
            if fits_now or is_checked:
                for records in sample_of(files, place, applied, FITTED_POSITIONS if fits_now else CHECKED_POSITIONS):
                    outcomes.add(records)
            if not is_fitted:
                outcomes.warn_if_misscaled(place, applied)
            elif fitted := kept.get(key) or outcomes.fit_scale():
                applied = found.fitted[place] = found.to_keep[key] = fitted
            else:
                raise TrainerError(f"{place}: {CANNOT_FIT}")
            found.scales.update(dict.fromkeys(files, applied))
    return found
