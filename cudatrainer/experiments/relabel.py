"""The whole job of relabelData: it gives positions a net's scores, in their own units and in their own order."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import UNKNOWN
from cudatrainer.dataset.exporters.games import BLOCK, Marks, in_whole_games
from cudatrainer.dataset.exporters.output import Output
from cudatrainer.dataset.features import make_examples
from cudatrainer.dataset.importers.entries import KEPT, NOISY_MOVE, PLACEHOLDER, RULES, Entries
from cudatrainer.dataset.importers.evidence import Evidence
from cudatrainer.dataset.importers.input_files import Input
from cudatrainer.dataset.importers.normalise import Treatment, checks_among, normalise, rules_of
from cudatrainer.dataset.importers.readers import read_entries
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.device.base import Device
from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import PackedNet
from cudatrainer.support.log import log
from cudatrainer.support.progress import progress
from cudatrainer.training.streaming import StreamingScorer

DECIDED = 20000  # from here on, engines' scores stand for mates and for wins in tablebases
FIT_BLOCKS, FEWEST_TO_FIT, FIT_SHARE, LEAST_CORRELATION = 8, 100, 0.95, 0.3
JUDGED_POSITIONS = 200_000  # of each file, for whose view its labels take

Floats = NDArray[np.float64]


class Relabelling(NamedTuple):
    blend: float = 1  # the net's share of a new score
    factor: float | None = None  # otherwise it is fitted
    correct_results: Callable[[Entries], int] | None = None


@dataclass
class Summary:
    factor: float = 1
    correlation: float | None = None  # of the evals with the old scores, if the factor was fitted
    counts: Counter[str] = field(default_factory=Counter)


class Scored(NamedTuple):
    entries: Entries
    chosen: Marks
    evals: Floats  # of those, for White


def _typical_size(values: Floats) -> float:
    sizes = np.abs(values)
    return float(sizes[sizes <= np.quantile(sizes, FIT_SHARE)].mean())


def fit_factor(blocks: Iterable[Scored]) -> tuple[float, float]:
    """It makes the evals as large as the scores. A regression would shrink them by whatever the two disagree on."""
    scores, evals = [np.empty(0)], [np.empty(0)]
    for entries, chosen, own_evals in blocks:
        is_quiet = ((entries["drop"] != NOISY_MOVE) & (entries["lacks_score"] == 0))[chosen]
        scores.append(entries["score"][chosen][is_quiet].astype(np.float64))
        evals.append(own_evals[is_quiet])
    old, new = np.concatenate(scores), np.concatenate(evals)
    if len(old) < FEWEST_TO_FIT or not _typical_size(old) or not _typical_size(new):
        raise TrainerError("the input has too few scores, or the net too few evals, to fit their units; give --factor")
    correlation = float(np.corrcoef([np.tanh(each / _typical_size(each) / 4) for each in (old, new)])[0, 1])
    if not correlation >= LEAST_CORRELATION:
        raise TrainerError(
            f"the net's evals hardly agree with the input's scores (correlation {correlation:.2f}), so it may be "
            "untrained, or have another --arch. To relabel all the same, give --factor"
        )
    return float(f"{_typical_size(old) / _typical_size(new):.4g}"), correlation


class Relabeller:
    def __init__(self, device: Device, net: PackedNet, output: Output, job: Relabelling) -> None:
        self._architecture, self._output, self._job = net.architecture, output, job
        self._scorer, self.summary = StreamingScorer(device, net, BLOCK), Summary()

    def _read(self, inputs: list[Input]) -> Iterator[tuple[Entries, bool]]:
        """With whether the output would forget which of them are captures or checks."""
        total = None if any(each.size is None for each in inputs) else sum(each.size or 0 for each in inputs)
        with progress("Relabelling", total, "bytes") as advance:
            for format, source, report in (found for each in inputs for found in each.sources(log.warning, advance)):
                self._output.require_fit(source.path, format)
                tally, evidence, judged = Tally(source.path, format.unit), Evidence(), 0
                for entries in in_whole_games(read_entries(format, source, tally)):
                    if judged < JUDGED_POSITIONS:
                        evidence.add(entries)
                        judged += len(entries)
                    yield entries, format != self._output.format and not self._output.format.has_games
                    report()
                if source.is_cut:
                    tally.cut(f"after {source.offset:,} bytes of content")
                tally.close(format.title)
                evidence.require_consistent(source.path)

    def _prepared(self, inputs: list[Input]) -> Iterator[Entries]:
        counts = self.summary.counts
        for entries, drops in self._read(inputs):
            counts["positions read"] += len(entries)
            if self._job.correct_results:
                counts["results corrected"] += self._job.correct_results(entries)
            if drops:
                rules = rules_of(entries)
                counts.update({f"dropped, {RULES[k]}": int(n) for k, n in enumerate(np.bincount(rules)) if k and n})
                entries = entries[rules == KEPT]
            yield from (entries[first : first + BLOCK] for first in range(0, len(entries), BLOCK))

    def _scored(self, blocks: Iterable[Entries]) -> Iterator[Scored]:
        scale, one = self._architecture.eval_ratio
        under_way: deque[tuple[Entries, Marks, Callable[[], NDArray[np.int32]]]] = deque()
        for entries in itertools.chain(blocks, [None]):
            if entries is not None:
                is_decided = (np.abs(entries["score"]) >= DECIDED) | (entries["drop"] == PLACEHOLDER)
                chosen = ~(is_decided | checks_among(entries))
                records = normalise(entries, Treatment(keep_all=True), np.zeros(len(RULES), np.int64))
                examples = make_examples(records.compress(chosen, axis=0), self._architecture)
                under_way.append((entries, chosen, self._scorer.submit(examples)))
            while len(under_way) > (entries is not None):
                earlier, chosen, outputs = under_way.popleft()
                yield Scored(
                    earlier, chosen, outputs() * np.where(earlier["black_to_move"][chosen], -scale, scale) / one
                )
        self._scorer.check_lists()
        if not self.summary.counts["positions read"]:
            raise TrainerError("the input has no labelled positions")

    def _relabelled(self, blocks: Iterator[Scored]) -> Iterator[Entries]:
        summary, first = self.summary, list(itertools.islice(blocks, FIT_BLOCKS))
        summary.factor, summary.correlation = (self._job.factor, None) if self._job.factor else fit_factor(first)
        for entries, chosen, evals in itertools.chain(first, blocks):
            is_new = (entries["lacks_score"] == 1) & chosen
            old, share = entries["score"][chosen], np.where(is_new[chosen], 1, self._job.blend)
            entries["score"][chosen] = np.rint(old + share * (summary.factor * evals - old)).clip(
                1 - DECIDED, DECIDED - 1
            )
            entries["tablebase"][is_new] = UNKNOWN  # which made the result their whole target
            summary.counts["positions relabelled"] += len(evals)
            summary.counts["left alone, in check or decided"] += len(entries) - len(evals)
            yield entries

    def run(self, inputs: list[Input]) -> Summary:
        self._output.write(self._relabelled(self._scored(self._prepared(inputs))))
        return self.summary
