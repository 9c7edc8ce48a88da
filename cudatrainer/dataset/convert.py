"""The whole job of convertData."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import Records, as_fields
from cudatrainer.dataset.importers.catalogue import Format
from cudatrainer.dataset.importers.entries import KEPT, RULES
from cudatrainer.dataset.importers.inputs import Input, identify, list_files
from cudatrainer.dataset.importers.normalise import Treatment, normalise
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.dataset.score_scale import Outcomes
from cudatrainer.dataset.shuffle import Shuffle, check_records_output, write_records
from cudatrainer.errors import TrainerError
from cudatrainer.support.progress import progress
from kernels.spec import ceil_div

FIT_POSITIONS, FIT_FILES = 2_000_000, 1000
FEWEST_TO_JUDGE_COUNTERS = 100


@dataclass
class Summary:
    files: Counter[Format] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)  # bad input, by unit
    scales: dict[Format, float] = field(default_factory=dict)  # those that were fitted
    by_rule: NDArray[np.int64] = field(default_factory=lambda: np.zeros(len(RULES), np.int64))

    def lines(self) -> Iterator[str]:
        yield from (f"files of {format.title}: {count}" for format, count in self.files.items())
        yield from (f"score scale for {format.title}: {scale:g}" for format, scale in self.scales.items())
        yield from (f"bad {unit}s skipped: {count}" for unit, count in self.skipped.items() if count)
        yield f"positions read: {self.by_rule.sum()}"
        yield from (f"dropped, {rule}: {count}" for rule, count in zip(RULES, self.by_rule, strict=True) if rule)
        yield f"positions written: {self.by_rule[KEPT]}"


def _fit_scale(inputs: list[Input]) -> float:
    """From the first positions of files of one format, each file in proportion to its size."""
    chosen, outcomes = inputs[:: ceil_div(len(inputs), FIT_FILES)], Outcomes()
    total = sum(each.size for each in chosen)
    with progress("Fitting the score scale", FIT_POSITIONS, "positions") as advance:
        for each in chosen:
            wanted = FIT_POSITIONS * each.size // total + 1
            for entries in each.read(Tally(each.path, each.format.unit, is_quiet=True)):
                records = normalise(entries, Treatment(), np.zeros(len(RULES), np.int64))[:wanted]
                outcomes.add(records)
                advance(len(records))
                wanted -= len(records)
                if not wanted:
                    break
    scale = outcomes.fit_scale()
    if scale is None:
        raise TrainerError(
            f"{inputs[0].path}: cannot fit a score scale: there are too few results, or the scores do not "
            "predict them; give --scoreScale a number"
        )
    return scale


def _records(inputs: list[Input], treatment: Treatment, summary: Summary) -> Iterator[Records]:
    with progress("Converting", sum(each.size for each in inputs), "bytes") as advance:
        for each in inputs:
            tally, kept, at_move_one = Tally(each.path, each.format.unit), 0, 0
            scaled = treatment._replace(score_scale=summary.scales.get(each.format, treatment.score_scale))
            for entries in each.read(tally, advance):
                records = normalise(entries, scaled, summary.by_rule)
                kept += len(records)
                at_move_one += int(np.count_nonzero(as_fields(records)["fullmove"] <= 1))
                yield records
            summary.files[each.format] += 1
            summary.skipped[each.format.unit] += tally.bad
            if kept >= FEWEST_TO_JUDGE_COUNTERS and 2 * at_move_one > kept:
                tally.remark(
                    "most positions claim to be at move 1, so the trainer would skip all of over 24 pieces; "
                    "convert with --estimateMoveNumbers"
                )
    if not summary.by_rule[KEPT]:
        dropped = summary.by_rule.sum()
        cause = f"the rules drop all {dropped:,} positions (see --keepAll)" if dropped else "found no scored positions"
        raise TrainerError(f"{inputs[0].path}{' and the other inputs' * (len(inputs) > 1)}: {cause}")


def convert(
    paths: Sequence[Path],
    output: Path,
    *,
    format: Format | None = None,
    treatment: Treatment = Treatment(),  # noqa: B008 (immutable)
    fit_scale: bool = False,
    shuffle: Shuffle | None = None,
) -> Summary:
    files = list_files(paths)
    check_records_output(output, (path for path, _ in files))
    inputs, summary = identify(files, format), Summary()
    if not inputs:
        raise TrainerError(f"{', '.join(map(str, paths))}: no training data there")
    if fit_scale:
        for each in dict.fromkeys(each.format for each in inputs):
            summary.scales[each] = _fit_scale([other for other in inputs if other.format == each])
    write_records(output, _records(inputs, treatment, summary), shuffle)
    return summary
