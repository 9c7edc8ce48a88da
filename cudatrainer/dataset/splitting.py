"""Divides one data set into what training sees and what validation scores, and chooses the rule for that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import Records, find_faults
from cudatrainer.dataset import hold_out
from cudatrainer.dataset.data_file import DataFile
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.hold_out import HoldOut, Rule
from cudatrainer.dataset.keys import SHORTEST_GAMES, game_keys, game_starts, record_keys
from cudatrainer.dataset.order import permute

SAMPLED_POSITIONS = 500_000
COMMON_SHARE, FEWEST_COMMON = 0.0005, 20
MOST_HELD_OUT = 0.2  # data whose keys are too few to divide more finely is not divided

Keys = NDArray[np.uint32]


class Side(NamedTuple):
    """One of the two parts of a data set."""

    hold_out: HoldOut
    is_held_out: bool

    def has_games(self, file: DataFile) -> bool:
        return self.hold_out.by_games and file.format.has_games

    def _has(self, keys: Keys) -> NDArray[np.bool_]:
        is_held = keys < self.hold_out.threshold
        is_held[is_held] = ~np.isin(keys[is_held], self.hold_out.common)
        return is_held == self.is_held_out

    def of_records(self, records: Records) -> Records:
        return records.compress(self._has(record_keys(records, self.hold_out.rule == Rule.PAWNS)), axis=0)

    def has_entries(self, entries: np.ndarray) -> NDArray[np.bool_]:
        """The entries must be whole games."""
        return self._has(game_keys(entries["occupied"], game_starts(entries["occupied"], entries["fullmove"])))


class _Sample(NamedTuple):
    """From one place in the data."""

    records: Records
    game_keys: Keys | None = None
    games: int = 0


def _samples(data: DataSet) -> Iterator[_Sample]:
    if data.has_only_records:
        for number in range(data.blocks):
            records = data.block(permute(number, data.blocks, 0)).read()
            yield _Sample(records[find_faults(records) == 0])
        return
    from cudatrainer.dataset.importers.entries import RULES  # a run on Caissa's records needs no importer
    from cudatrainer.dataset.importers.normalise import Treatment, normalise
    from cudatrainer.dataset.ranges import Ranges

    ranges = Ranges(data.members)
    for each in (ranges[permute(number, len(ranges), 0)] for number in range(len(ranges))):
        for entries in each.entries([]):
            records = normalise(entries, Treatment(keep_all=True), np.zeros(len(RULES), np.int64))
            if each.file.format.has_games:
                starts = game_starts(entries["occupied"], entries["fullmove"])
                yield _Sample(records, game_keys(entries["occupied"], starts), len(starts))
            else:
                yield _Sample(records)


def _first_samples(data: DataSet) -> tuple[list[_Sample], bool]:
    """With whether they are all of the data."""
    samples, count = [], 0
    for sample in _samples(data):
        samples.append(sample)
        if (count := count + len(sample.records)) >= SAMPLED_POSITIONS:
            return samples, False
    return samples, True


def _keys_of(samples: list[_Sample], rule: HoldOut) -> tuple[Keys, Keys]:
    """Those of the games, and those of the other records."""
    of_games, of_records = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)]
    for records, keys, _ in samples:
        if rule.by_games and keys is not None:
            of_games.append(keys)
        else:
            of_records.append(record_keys(records, rule.rule == Rule.PAWNS))
    return np.concatenate(of_games), np.concatenate(of_records)


def _share_in(samples: list[_Sample], rule: HoldOut) -> float:
    return float(Side(rule, is_held_out=True)._has(np.concatenate(_keys_of(samples, rule))).mean())


def fit_hold_out(data: DataSet, earlier: HoldOut | None = None) -> HoldOut:
    """`earlier` is that of the run whose weights this one takes. They have not seen its keys, so it holds if it can."""
    samples, is_whole = _first_samples(data)
    count = sum(len(sample.records) for sample in samples)
    if count < hold_out.FEWEST_POSITIONS:
        return HoldOut()
    if earlier and earlier.threshold and (not is_whole or 0 < _share_in(samples, earlier) <= MOST_HELD_OUT):
        return earlier
    positions, games = count if is_whole else data.records, sum(sample.games for sample in samples)
    in_games = sum(len(sample.records) for sample in samples if sample.games)
    rule = HoldOut(
        Rule.PAWNS if positions <= hold_out.MOST_KEYED_BY_PAWNS else Rule.POSITIONS,
        threshold=int(hold_out.share_of(positions) * hold_out.KEYS),
        by_games=in_games >= SHORTEST_GAMES * games,
    )
    of_games, of_records = _keys_of(samples, rule)
    keys, counts = np.unique(of_records, return_counts=True)
    common = keys[counts > max(COMMON_SHARE * len(of_records), FEWEST_COMMON)]
    others = np.sort(np.concatenate([of_games, of_records[~np.isin(of_records, common)]]))
    if (wanted := round(rule.share * count)) > len(others):
        return HoldOut()
    if is_whole:  # a few hundred games would miss their share by far, or have no key below it
        rule = replace(rule, threshold=int(others[wanted - 1]) + 1)
    rule = replace(rule, common=tuple(common[common < rule.threshold].tolist()))
    return rule if _share_in(samples, rule) <= MOST_HELD_OUT else HoldOut()
