"""Writing records in a uniformly random order, however many there are.

Memory-sized runs are shuffled and spilled to one temporary file. Then each stretch of the output takes the next
records of every run, as many as would have picked that stretch at random, and is shuffled again. That is the same as
dealing each record to a random stretch, but it reads in long pieces and need not know the total beforehand.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from cudatrainer.board.bits import random_bits, random_key
from cudatrainer.board.records import RECORD, Records
from cudatrainer.dataset.data_file import starts_like_records
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.listing import CONVERTIBLE_SUFFIXES, FOREIGN_SUFFIXES
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.compile_cache import compiled
from cudatrainer.support.file_kinds import head_of
from cudatrainer.support.outputs import check_output
from cudatrainer.support.progress import progress
from kernels.spec import ceil_div

STRETCH_FILL = 0.9  # a stretch's size is random, so aim below the buffer's
READ_RECORDS = 1 << 16
OTHER_FORMATS_SUFFIXES = (
    *FOREIGN_SUFFIXES,
    *CONVERTIBLE_SUFFIXES,
    *(".bullet", ".marlin", ".txt", ".csv", ".tsv", ".jsonl", ".tar", ".zip", ".ckpt", ".pnn", ".nnue"),
)


class Shuffle(NamedTuple):
    seed: int
    memory: int  # bytes
    scratch_folder: Path | None = None  # otherwise the output's


@compiled
def shuffle_in_place(records: Records, key: int) -> None:
    for k in range(1, len(records)):
        other = (random_bits(key, k) & 0x7FFFFFFFFFFFFFFF) % (k + 1)
        for word in range(4):
            records[k, word], records[other, word] = records[other, word], records[k, word]


def _merge(spill: IO[bytes], runs: list[int], buffer: Records, seed: int) -> Iterator[Records]:
    left = np.array(runs)
    places = np.cumsum(left) - left
    generator = np.random.default_rng(random_key(seed, "merge") % 2**64)
    with progress("Shuffling", sum(runs), "positions") as advance:
        for stretches in range(ceil_div(sum(runs), max(int(STRETCH_FILL * len(buffer)), 1)), 0, -1):
            counts = generator.binomial(left, 1 / stretches)
            # Only a buffer of a few thousand records can be outgrown.
            stretch = buffer[: counts.sum()] if counts.sum() <= len(buffer) else np.empty((counts.sum(), 4), np.int64)
            for place, count, end in zip(places, counts, np.cumsum(counts), strict=True):
                if count:
                    spill.seek(place * RECORD.itemsize)
                    if spill.readinto(stretch[end - count : end].data) != count * RECORD.itemsize:  # type: ignore[attr-defined]
                        raise OSError("it has become shorter")
            places, left = places + counts, left - counts
            shuffle_in_place(stretch, random_key(seed, "stretch", stretches))
            yield stretch
            advance(len(stretch))


def shuffled(blocks: Iterable[Records], shuffle: Shuffle, scratch_folder: Path) -> Iterator[Records]:
    """Each block that this gives may be overwritten by the next."""
    buffer = np.empty((shuffle.memory // RECORD.itemsize, 4), np.int64)  # only the pages that get used cost memory
    filled, runs = 0, list[int]()
    with ExitStack() as stack:
        stack.enter_context(file_errors(scratch_folder, "use a temporary file"))
        spill = stack.enter_context(tempfile.TemporaryFile(dir=scratch_folder))

        def take_run() -> Records:
            shuffle_in_place(buffer[:filled], random_key(shuffle.seed, "run", len(runs)))
            runs.append(filled)
            return buffer[:filled]

        for block in blocks:
            while len(block):
                if filled == len(buffer):
                    spill.write(take_run().data)
                    filled = 0
                count = min(len(block), len(buffer) - filled)
                buffer[filled : filled + count], block = block[:count], block[count:]
                filled += count
        if runs:
            spill.write(take_run().data)
            yield from _merge(spill, runs, buffer, shuffle.seed)
        else:
            yield take_run()


def holds_records(path: Path) -> bool:
    return len(head := head_of(path)) >= RECORD.itemsize and starts_like_records(head)


def check_records_output(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if output.suffix.lower() in OTHER_FORMATS_SUFFIXES:
        # `pgnToTrainingData *.pgn` takes the first input for the output.
        loss = ", and it would replace what looks like an input" if output.exists() else ""
        raise TrainerError(
            f"{output}: the output is Caissa's records, but {output.suffix} names another format{loss}; "
            "name a .dat file"
        )
    check_output(output, inputs, is_earlier_output=holds_records, overwrite=overwrite, needs_folder=False)


def write_records(output: Path, blocks: Iterable[Records], shuffle: Shuffle | None) -> None:
    with file_errors(output.parent, "make the folder"):
        output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        for block in shuffled(blocks, shuffle, shuffle.scratch_folder or output.parent) if shuffle else blocks:
            if len(block):
                file.write(block.data)


def _check_room(output: Path, size: int, shuffle: Shuffle) -> None:
    """So that a job of hours does not fail near its end."""
    needed: dict[int, int] = {}  # by device
    spilled = size if size > shuffle.memory else 0
    for folder, amount in ((output.parent, size), (shuffle.scratch_folder or output.parent, spilled)):
        if folder.is_dir():
            device, free = os.stat(folder).st_dev, shutil.disk_usage(folder).free
            needed[device] = needed.get(device, 0) + amount
            if needed[device] > free:
                raise TrainerError(f"{folder}: the shuffle needs {needed[device]:,} bytes, and {free:,} are free")


def shuffle_data(data: DataSet, output: Path, shuffle: Shuffle, overwrite: bool = False) -> None:
    """Records are copied as they are, valid or not."""

    def blocks() -> Iterator[Records]:
        with progress("Reading", data.records, "positions") as advance:
            for block in data.spans(READ_RECORDS):
                yield block.read()
                advance(block.records)

    check_records_output(output, data.files, overwrite)
    _check_room(output, data.records * RECORD.itemsize, shuffle)
    write_records(output, blocks(), shuffle)
