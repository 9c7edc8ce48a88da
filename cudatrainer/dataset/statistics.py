"""What dataStats finds out about a data set, in one pass and in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.bits import random_bits
from cudatrainer.board.records import FAULTS, NOT_A_SCORE, Records, as_fields, find_faults, unpack
from cudatrainer.dataset.data_file import Block
from cudatrainer.dataset.features import make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import RULE_NAMES, SkipRules, keep_for_counts, skip_probabilities
from cudatrainer.dataset.score_scale import Outcomes
from cudatrainer.nets.architecture import Architecture
from cudatrainer.support.compile_cache import compiled
from cudatrainer.support.log import log
from cudatrainer.support.progress import progress
from kernels.spec import BUCKET_ROWS, MAX_PIECES, ceil_div

READ_RECORDS = 1 << 16
SAMPLE_SPANS = 1024  # a sample is spread over about this many places, if it is large enough
SHORTEST_SPAN = 8  # neighbours are needed to tell whether a file is shuffled
MOST_HASHES = 1 << 23
MOST_NAMED = 100  # invalid records of a file
SCORE_EDGES = np.array([50, 100, 200, 400, 800, 2001, NOT_A_SCORE])
# In game order most neighbours are alike, and after a shuffle almost none.
MOST_SQUARES_APART, MOST_ALIKE = 4, 0.1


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
    records: Records, rules: SkipRules, skipped: NDArray[np.float64], left: NDArray[np.float64], hashes: Records
) -> None:
    """Adds what each rule but the last would skip, and by piece count what they would leave."""
    for index in range(len(records)):
        position = unpack(records, index)
        chances, share = skip_probabilities(position, rules), 1.0
        for rule in range(len(skipped)):
            skipped[rule] += share * chances[rule]
            share *= 1 - chances[rule]
        left[position.piece_count] += share
        pieces = random_bits(random_bits(position.occupied, position.black_to_move) ^ position.low_codes, 0)
        hashes[index] = random_bits(pieces ^ position.high_codes, 0)


def _count_alike_neighbours(records: Records) -> int:
    """Pairs that look a move or two apart. Every other position of a game is stored upside down."""
    occupied = np.ascontiguousarray(records[:, 0]).view(np.uint64)
    this, following = occupied[:-1], occupied[1:]
    apart = np.minimum(np.bitwise_count(this ^ following), np.bitwise_count(this ^ following.byteswap()))
    return int(np.count_nonzero((apart <= MOST_SQUARES_APART) & (2 * apart <= np.bitwise_count(this))))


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
    def __init__(self, rules: SkipRules, architecture: Architecture) -> None:
        self._rules, self._architecture = rules, architecture
        self.valid = 0
        self.invalid: Counter[Path] = Counter()
        self.results, self.tablebase = np.zeros(256, np.int64), np.zeros(256, np.int64)
        self.scores = np.zeros(len(SCORE_EDGES) + 1, np.int64)  # by magnitude
        self.pieces = np.zeros(MAX_PIECES + 1, np.int64)
        self.buckets = np.zeros(architecture.topology.ft.buckets, np.int64)
        self.variants = np.zeros(architecture.topology.variants, np.int64)
        self.outcomes, self.distinct = Outcomes(), DistinctCounter()
        self._skipped, self._left = np.zeros(len(RULE_NAMES) - 1), np.zeros(MAX_PIECES + 1)
        self._pairs: Counter[Path] = Counter()
        self._alike: Counter[Path] = Counter()

    def gather(self, data: DataSet, sample: int | None) -> None:
        size = min(sample or data.records, data.records)
        with progress("Checking", size, "positions") as advance:
            for block in _sample(data, size) if size < data.records else data.spans(READ_RECORDS):
                self._add(block.path, self._valid_records(block))
                advance(block.records)

    def _valid_records(self, block: Block) -> Records:
        records = block.read()
        faults = find_faults(records)
        bad = np.flatnonzero(faults)
        for index in bad[: max(MOST_NAMED - self.invalid[block.path], 0)]:
            log.warning(f"{block.path}, record {block.first + index}: invalid: {FAULTS[faults[index]]}")
        self.invalid[block.path] += len(bad)
        return records[faults == 0] if len(bad) else records

    def _add(self, path: Path, records: Records) -> None:
        fields, examples = as_fields(records), make_examples(records, self._architecture)
        for counts, values in (
            (self.results, fields["result"]),
            (self.tablebase, fields["tablebase"]),
            (self.scores, np.searchsorted(SCORE_EDGES, abs(fields["score"].astype(np.int64)), "right")),
            (self.pieces, np.bitwise_count(fields["occupied"])),
            (self.buckets, examples.features[:, :, 0].ravel() // BUCKET_ROWS),
            (self.variants, examples.variants),
        ):
            counts += np.bincount(values, minlength=len(counts))
        hashes = np.empty(len(records), np.int64)
        _examine(records, self._rules, self._skipped, self._left, hashes)
        self.distinct.add(hashes.view(np.uint64))
        self.outcomes.add(records)
        self.valid += len(records)
        self._pairs[path] += max(len(records) - 1, 0)
        self._alike[path] += _count_alike_neighbours(records)

    def skipped_by_rule(self, piece_count_target: bool) -> NDArray[np.float64]:
        """Expected numbers, each of what the rules before it leave."""
        rules = self._rules
        if piece_count_target and self._left.any():
            rules = rules.keeping(keep_for_counts(np.bincount(np.arange(MAX_PIECES + 1) // 2, self._left)))
        return np.append(self._skipped, self._left @ rules.by_piece_count)

    def files_in_game_order(self) -> list[Path] | None:
        """None if there were no neighbours to compare."""
        if not self._pairs.total():
            return None
        return [path for path, pairs in self._pairs.items() if self._alike[path] > max(MOST_ALIKE * pairs, 1)]
