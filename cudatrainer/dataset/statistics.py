"""What dataStats finds out about a data set, in one pass and in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import random_bits
from cudatrainer.board.records import FAULTS, NOT_A_SCORE, Records, as_fields, find_faults, unpack
from cudatrainer.dataset.damage import Damage
from cudatrainer.dataset.data_file import Block
from cudatrainer.dataset.features import make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import RULE_NAMES, SkipRules, skip_probabilities
from cudatrainer.dataset.importers.entries import RULES
from cudatrainer.dataset.importers.normalise import Treatment, normalise
from cudatrainer.dataset.importers.source import NO_END
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.order import count_alike_neighbours, is_game_order
from cudatrainer.dataset.ranges import Ranges
from cudatrainer.dataset.score_scale import Outcomes
from cudatrainer.dataset.selection import FILTER_NAMES, expect
from cudatrainer.nets.architecture import Architecture
from cudatrainer.support.compile_cache import compiled
from cudatrainer.support.log import log
from cudatrainer.support.progress import progress
from kernels.spec import BUCKET_ROWS, MAX_PIECES, ceil_div

READ_RECORDS = 1 << 16
SAMPLE_SPANS = 1024  # a sample is spread over about this many places, if it is large enough
SHORTEST_SPAN = 8  # neighbours are needed to tell whether a file is shuffled
FEWEST_RANGES = 16  # of a sample of other formats
MOST_HASHES = 1 << 23
MOST_NAMED = 100  # invalid records of a file
SCORE_EDGES = np.array([50, 100, 200, 400, 800, 2001, NOT_A_SCORE])


class DistinctCounter:
    """Exact up to `most` different hashes. Beyond that it keeps those in a shrinking range and scales up."""

    def __init__(self, most: int = MOST_HASHES) -> None:
        self._most, self.halvings = most, 0
        self._parts, self._size = [np.empty(0, np.uint64)], 0

    def _in_range(self, hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
        return hashes[hashes <= np.uint64(2**64 - 1 >> self.halvings)]

    def _compact(self) -> None:
        hashes = np.concatenate(self._parts)
        hashes.sort()
        hashes = np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
        while len(hashes) > self._most:
            self.halvings += 1
            hashes = self._in_range(hashes)
        self._parts, self._size = [hashes], len(hashes)

    def add(self, hashes: NDArray[np.uint64]) -> None:
        self._parts.append(self._in_range(hashes))
        self._size += len(self._parts[-1])
        if self._size > 2 * self._most:
            self._compact()

    def count(self) -> int:
        self._compact()
        return self._size << self.halvings


@compiled
def _examine(
    records: Records,
    shares: NDArray[np.float64],
    rules: SkipRules,
    skipped: NDArray[np.float64],
    left: NDArray[np.float64],
    hashes: Records,
) -> None:
    """Adds what each rule but the last would skip of the records' shares, and by piece count what they would leave."""
    for index in range(len(records)):
        position = unpack(records, index)
        chances, share = skip_probabilities(position, rules), shares[index]
        for rule in range(len(skipped)):
            skipped[rule] += share * chances[rule]
            share *= 1 - chances[rule]
        left[position.piece_count] += share
        pieces = random_bits(random_bits(position.occupied, position.black_to_move) ^ position.low_codes, 0)
        hashes[index] = random_bits(pieces ^ position.high_codes, 0)


def _sample(data: DataSet, size: int) -> Iterator[Block]:
    """Exactly `size` records, in short spans spread evenly over each file's share."""
    length, before = min(max(size // SAMPLE_SPANS, SHORTEST_SPAN), READ_RECORDS), 0
    for file, _, records in data.spans(data.records):
        share = size * (before + records) // data.records - size * before // data.records
        before += records
        spans = ceil_div(share, length)
        for k in range(spans):
            yield Block(file, k * length + k * (records - share) // spans, min(length, share - k * length))


class Statistics:
    def __init__(self, mix: Mix, architecture: Architecture) -> None:
        self._mix, self._rules, self._architecture = mix, mix.filtering.rules, architecture
        self._filtered = np.zeros(len(FILTER_NAMES))
        self.valid = 0
        self.invalid: Counter[Path] = Counter()
        self.results, self.tablebase = np.zeros(256, np.int64), np.zeros(256, np.int64)
        self.scores = np.zeros(len(SCORE_EDGES) + 1, np.int64)  # by magnitude
        self.pieces = np.zeros(MAX_PIECES + 1, np.int64)
        self.buckets = np.zeros(architecture.topology.ft.buckets, np.int64)
        self.output_buckets = np.zeros(architecture.topology.output_buckets, np.int64)
        self.outcomes, self.distinct = Outcomes(), DistinctCounter()
        self._skipped, self._left = np.zeros(len(RULE_NAMES) - 1), np.zeros(MAX_PIECES + 1)
        self._pairs: Counter[Path] = Counter()
        self._alike: Counter[Path] = Counter()

    def gather(self, sample: int | None) -> None:
        (self._gather_blocks if self._mix.is_plain else self._gather_ranges)(self._mix.data, sample)

    def _gather_ranges(self, data: DataSet, sample: int | None) -> None:
        ranges, damage = Ranges(data.members), list[Damage]()
        # Twice as many as the estimate calls for, since it may be off.
        count = (
            min(max(ceil_div(2 * sample * len(ranges), data.records), FEWEST_RANGES), len(ranges))
            if sample
            else len(ranges)
        )
        with progress("Checking", sum(data.sizes) * count // len(ranges), "bytes") as advance:
            for number in range(count):
                file, start, end = each = ranges[number * len(ranges) // count]
                wanted = sample * (number + 1) // count if sample else NO_END
                for entries in each.entries(damage):
                    entries = entries[: wanted - self.valid]
                    treatment = Treatment(keep_all=True, score_scale=self._mix.scales.get(file, 1.0))
                    records = normalise(entries, treatment, np.zeros(len(RULES), np.int64))
                    shares = expect(entries, self._mix.filters_of(file), treatment.score_scale, self._filtered)
                    self._add(file.path, records, shares)
                advance(end - start)
        for file, _, units, place, fault in damage:
            if units and self.invalid[file.path] < MOST_NAMED:
                log.warning(f"{file.path}, {place}: invalid: {fault}")
            self.invalid[file.path] += units

    def _gather_blocks(self, data: DataSet, sample: int | None) -> None:
        size = min(sample or data.records, data.records)
        with progress("Checking", size, "positions") as advance:
            for block in _sample(data, size) if size < data.records else data.spans(READ_RECORDS):
                records = self._valid_records(block)
                self._add(block.path, records, np.ones(len(records)))
                advance(block.records)

    def _valid_records(self, block: Block) -> Records:
        records = block.read()
        faults = find_faults(records)
        bad = np.flatnonzero(faults)
        for index in bad[: max(MOST_NAMED - self.invalid[block.path], 0)]:
            log.warning(f"{block.path}, record {block.first + index}: invalid: {FAULTS[faults[index]]}")
        self.invalid[block.path] += len(bad)
        return records[faults == 0] if len(bad) else records

    def _add(self, path: Path, records: Records, shares: NDArray[np.float64]) -> None:
        fields, examples = as_fields(records), make_examples(records, self._architecture)
        for counts, values in (
            (self.results, fields["result"]),
            (self.tablebase, fields["tablebase"]),
            (self.scores, np.searchsorted(SCORE_EDGES, abs(fields["score"].astype(np.int64)), "right")),
            (self.pieces, np.bitwise_count(fields["occupied"])),
            (self.buckets, examples.features[:, :, 0].ravel() // BUCKET_ROWS),
            (self.output_buckets, examples.output_buckets),
        ):
            counts += np.bincount(values, minlength=len(counts))
        hashes = np.empty(len(records), np.int64)
        _examine(records, shares, self._rules, self._skipped, self._left, hashes)
        self.distinct.add(hashes.view(np.uint64))
        self.outcomes.add(records[shares > 0])
        self.valid += len(records)
        self._pairs[path] += max(len(records) - 1, 0)
        self._alike[path] += count_alike_neighbours(records)

    def skipped_by_rule(self) -> dict[str, float]:
        """Expected numbers, each of what the rules before it leave."""
        rules, filtering = self._rules, self._mix.filtering
        if filtering.piece_shares is not None and self._left.any():
            rules = rules.keeping(filtering.keep_by_piece_count(self._left))
        filtered = {} if self._mix.is_plain else dict(zip(FILTER_NAMES, self._filtered.tolist(), strict=True))
        return filtered | dict(
            zip(RULE_NAMES, [*self._skipped.tolist(), float(self._left @ rules.by_piece_count)], strict=True)
        )

    def files_in_game_order(self) -> list[Path] | None:
        """None if there were no neighbours to compare."""
        if not self._pairs.total():
            return None
        return [path for path, pairs in self._pairs.items() if is_game_order(self._alike[path], pairs)]
