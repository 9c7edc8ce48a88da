"""The whole job of convertData."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.records import Records, as_fields
from cudatrainer.dataset.exporters.output import Output
from cudatrainer.dataset.held_games import HeldGames, apart_from_held_games, validation_file
from cudatrainer.dataset.importers.catalogue import CAISSA, FORMATS, Dialect, Format
from cudatrainer.dataset.importers.entries import KEPT, RULES
from cudatrainer.dataset.importers.evidence import Evidence
from cudatrainer.dataset.importers.input_files import Input, identify, list_files
from cudatrainer.dataset.importers.normalise import Treatment, normalise, treated
from cudatrainer.dataset.importers.readers import read_entries
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.dataset.score_scale import CANNOT_FIT, Outcomes
from cudatrainer.dataset.shuffle import Shuffle, write_records
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.log import log
from cudatrainer.support.progress import progress
from kernels.spec import ceil_div

FIT_POSITIONS, FIT_FILES = 2_000_000, 1000
JUDGED_WHOLLY, JUDGED_ONE_IN = 200_000, 31  # the summary takes a file's first records, and a sample of the rest
FEWEST_TO_JUDGE = 100
# A file gives few positions if it falls short of its own count by this factor, or takes so many bytes for each.
SHORTFALL, MOST_TEXT_BYTES, MOST_BINARY_BYTES = 10, 4096, 256
SPARE_BYTES, SPARE_DAMAGED_BYTES = 1 << 16, 1 << 22


class Job(NamedTuple):
    format: Format | None = None  # otherwise by content
    dialect: Dialect = Dialect()
    treatment: Treatment = Treatment()
    fits_scale: bool = False
    allows_few: bool = False
    shuffle: Shuffle | None = None
    held_out_share: float | None = None
    output_format: Format | None = None  # otherwise by its name


@dataclass
class Summary:
    files: Counter[Format] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)  # bad input, by unit
    scales: dict[Format, float] = field(default_factory=dict)  # those that were fitted
    by_rule: NDArray[np.int64] = field(default_factory=lambda: np.zeros(len(RULES), np.int64))
    evidence: Evidence = field(default_factory=Evidence)
    outcomes: dict[Format, Outcomes] = field(default_factory=lambda: defaultdict(Outcomes))
    held_out: int = 0  # positions
    left_out: Counter[str] = field(default_factory=Counter)  # those that the output's format cannot hold

    def lines(self) -> Iterator[str]:
        yield from (f"files of {format.title}: {count}" for format, count in self.files.items())
        yield from (f"score scale for {format.title}: {scale:g}" for format, scale in self.scales.items())
        yield from (f"bad {unit}s skipped: {count}" for unit, count in self.skipped.items() if count)
        yield f"positions read: {self.by_rule.sum()}"
        yield from (f"dropped, {rule}: {count}" for rule, count in zip(RULES, self.by_rule, strict=True) if rule)
        yield from (f"left out, {cause}: {count}" for cause, count in self.left_out.items() if count)
        yield f"positions written: {self.by_rule[KEPT] - self.held_out - self.left_out.total()}"
        if self.held_out:
            yield f"positions held out: {self.held_out}"
        for colour, votes in zip(("White", "Black"), self.evidence.votes(), strict=True):
            share = f"{votes.share:.1%}" if sum(votes) else "unknown"
            yield f"scores that favour the winner, {colour} to move: {share}"
        for format, outcomes in self.outcomes.items():
            if (rmse := outcomes.rmse()) is not None:
                yield f"RMSE of the results against the scores of {format.title}: {rmse:.4f}"


def _unscaled_records(each: Input, format: Format, dialect: Dialect) -> Iterator[Records]:
    for found, source, _ in each.sources():
        tally = Tally(source.path, found.unit, is_quiet=True)
        for entries in read_entries(found, source, tally, dialect) if found == format else ():
            yield normalise(entries, Treatment(), np.zeros(len(RULES), np.int64))


def _fit_scale(inputs: list[Input], format: Format, dialect: Dialect) -> float:
    """From the first positions of the files, each in proportion to its size."""
    if pipes := [each for each in inputs if each.size is None]:
        raise TrainerError(f"{pipes[0].path}: --scoreScale auto reads the data twice, which a pipe does not allow")
    inputs = [each for each in inputs if each.first_format == format] or inputs  # or it comes later in an archive
    chosen, outcomes = inputs[:: ceil_div(len(inputs), FIT_FILES)], Outcomes()
    total = sum(each.size or 0 for each in chosen)
    with progress("Fitting the score scale", FIT_POSITIONS, "positions") as advance:
        for each in chosen:
            wanted = FIT_POSITIONS * (each.size or 0) // total + 1
            for records in _unscaled_records(each, format, dialect):
                outcomes.add(records[:wanted])
                advance(len(records[:wanted]))
                if (wanted := wanted - len(records)) <= 0:
                    break
    scale = outcomes.fit_scale()
    if scale is None:
        raise TrainerError(f"{inputs[0].path}: {CANNOT_FIT}, or see --scoresFor")
    return scale


def _why_few(format: Format, size: int, tally: Tally, by_rule: NDArray[np.int64]) -> str | None:
    read, kept = int(by_rule.sum()), int(by_rule[KEPT])
    if tally.unlabelled > SHORTFALL * read and (not read or tally.unlabelled >= FEWEST_TO_JUDGE):
        return f"only {read:,} of its {read + tally.unlabelled:,} positions have a score"
    if read >= FEWEST_TO_JUDGE and SHORTFALL * kept < read:
        rule = RULES[by_rule.argmax()]
        return f"the rules drop all but {kept:,} of its {read:,} positions, most as `{rule}` (see --keepAll)"
    spare = SPARE_DAMAGED_BYTES if tally.bad else SPARE_BYTES
    if size > spare + read * (MOST_TEXT_BYTES if format.is_text else MOST_BINARY_BYTES):
        return f"its {size:,} bytes give only {read:,} positions, so most of it is damaged or is not {format.title}"
    return None


def _blocks_of(
    format: Format, source: Source, treatment: Treatment, job: Job, summary: Summary
) -> Iterator[np.ndarray]:
    """Caissa's records, or entries for any other output."""
    tally, evidence = Tally(source.path, format.unit), Evidence()
    by_rule, at_move_one = np.zeros_like(summary.by_rule), 0
    for entries in read_entries(format, source, tally, job.dialect):
        evidence.add(entries)
        records = normalise(entries, treatment, by_rule)
        summary.outcomes[format].add(records if by_rule[KEPT] <= JUDGED_WHOLLY else records[::JUDGED_ONE_IN].copy())
        at_move_one += int(np.count_nonzero(as_fields(records)["fullmove"] <= 1))
        yield records if job.output_format == CAISSA else treated(entries, treatment)
    if source.is_cut:
        tally.cut(f"after {source.offset:,} bytes of content")
    tally.close(format.title)
    evidence.require_consistent(source.path)
    evidence.warn_if_doubtful(source.path)
    if cause := _why_few(format, source.offset, tally, by_rule):
        if not job.allows_few:
            raise TrainerError(f"{source.path}: {cause}. --allowFew accepts such a file")
        tally.remark(cause)
    if by_rule[KEPT] >= FEWEST_TO_JUDGE and 2 * at_move_one > by_rule[KEPT]:
        tally.remark(
            "most positions claim to be at move 1, so the trainer would skip all of over 24 pieces; "
            "convert with --estimateMoveNumbers"
        )
    summary.files[format] += 1
    summary.skipped[format.unit] += tally.bad
    summary.by_rule += by_rule
    summary.evidence.counts += evidence.counts


def _blocks(
    inputs: list[Input], output: Output, job: Job, summary: Summary, held: HeldGames | None = None
) -> Iterator[np.ndarray]:
    place = f"{inputs[0].path}{' and the other inputs' if len(inputs) > 1 else ''}"
    total = None if any(each.size is None for each in inputs) else sum(each.size or 0 for each in inputs)
    with progress("Converting", total, "bytes") as advance:
        for each in inputs:
            for format, source, report in each.sources(log.warning, advance):
                output.require_fit(source.path, format)
                if job.fits_scale and format not in summary.scales:
                    summary.scales[format] = _fit_scale(inputs, format, job.dialect)
                treatment = job.treatment._replace(score_scale=summary.scales.get(format, job.treatment.score_scale))
                blocks = _blocks_of(format, source, treatment, job, summary)
                for records in held.rest_of(blocks, source.path) if held else blocks:
                    yield records
                    report()
    if not summary.by_rule[KEPT]:
        dropped = summary.by_rule.sum()
        cause = (
            f"the rules drop all {dropped:,} positions (see --keepAll)" if dropped else "found no labelled positions"
        )
        raise TrainerError(f"{place}: {cause}")
    summary.evidence.require_consistent(place)  # files of one game each tell only together
    if held:
        held.require_both_sides(place)
    for format, outcomes in () if job.fits_scale or output.format != CAISSA else summary.outcomes.items():
        outcomes.warn_if_misscaled(f"{place}, as {format.title}", job.treatment.score_scale)


def convert(paths: Sequence[Path], path: Path, job: Job, overwrite: bool = False) -> Summary:
    files, output = list_files(paths), Output(path, job.output_format)
    job = job._replace(output_format=output.format)
    if job.held_out_share and output.format != CAISSA:
        raise TrainerError(
            f"--holdOut writes only Caissa's records. A run on {output.format.title} holds a part out itself"
        )
    for each in (output, Output(validation_file(path), CAISSA)) if job.held_out_share else (output,):
        each.check((file for file, _ in files), overwrite)
    inputs, summary = identify(files, FORMATS["csv"] if job.dialect.columns else job.format), Summary()
    if not inputs:
        raise TrainerError(f"{', '.join(map(str, paths))}: no training data there")
    output.require_fit_for(inputs)
    # A game needs all its positions, and its reader filters them. Without moves, that reader could not.
    if output.format.has_games and all(each.first_format is None or each.first_format.has_moves for each in inputs):
        job = job._replace(treatment=job.treatment._replace(keep_all=True))
    for format in dict.fromkeys(each.first_format for each in inputs if job.fits_scale):  # before the long part
        if format:
            summary.scales[format] = _fit_scale(inputs, format, job.dialect)
    if output.format != CAISSA:
        output.write(_blocks(inputs, output, job, summary), job.shuffle)
        summary.left_out = output.left_out
    elif not job.held_out_share:
        write_records(path, apart_from_held_games(_blocks(inputs, output, job, summary), path), job.shuffle)
    else:
        with file_errors(path.parent, "use a temporary file"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=path.parent) as spill:
                held = HeldGames(job.held_out_share, spill)
                write_records(path, _blocks(inputs, output, job, summary, held), job.shuffle)
                write_records(validation_file(path), held.blocks(), job.shuffle)
        summary.held_out = held.positions
    return summary
