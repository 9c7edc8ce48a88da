"""The loader's rate and memory for each format, on sets of hard links that are far larger than a pool.

The links share their pages, so this measures the loader and not the disk. The games are random ones, unless real
files are given. Caissa's records are those of the sample.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cudatrainer.cli.benchmark import CHECKOUT_SAMPLE
from cudatrainer.cli.options import add_setting, checked, settings_of
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.device import usable_cores
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics.benchmark import on_cores
from cudatrainer.nets.presets import DEFAULT_PRESET
from cudatrainer.settings import TRAINING_FORMATS, Settings, architecture_of
from cudatrainer.support import values
from cudatrainer.support.log import log
from cudatrainer.training.data import TrainingData
from cudatrainer.training.loader import pinned_ring
from tests.dataset.importers.games import random_games, with_steady_scores
from tests.dataset.importers.writers import WRITERS, binpack

FILE_BYTES, GAMES = 1 << 26, 600
TIMED_WINDOWS = 256, 4 * 256  # whole pools, so that as much has been decoded ahead at either end
TARGETS = {"binpack": 3e6, "viri": 3e6, "caissa": 4e6}  # on one thread


def own_contents() -> dict[str, bytes]:
    """By format."""
    games = list(map(with_steady_scores, random_games(0, GAMES, plies=200)))
    contents = {"caissa": b"".join(path.read_bytes() for path in DataSet([CHECKOUT_SAMPLE]).files)}
    contents["binpack"] = binpack(games * 8, chains_a_chunk=8 * GAMES)
    return contents | {name: WRITERS[name](games) for name in TRAINING_FORMATS[1:-1]}


@contextmanager
def linked_files(content: bytes, total_bytes: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        size = (first := Path(scratch, "0.bin")).write_bytes(content * (FILE_BYTES // len(content)))
        for copy in range(1, total_bytes // size):
            os.link(first, Path(scratch, f"{copy}.bin"))
        yield Path(scratch)


def measure(settings: Settings, folder: Path, threads: int) -> tuple[str, float, float, int]:
    """The format, the seconds until the first batch, the accepted positions a second, and the peak MiB."""
    log.disabled = True  # the score scale of this data is of no interest
    topology, began = architecture_of(settings).topology, time.perf_counter()
    with on_cores(threads), CpuDevice(1) as device:
        data, ring = DataSet([folder]), pinned_ring(device, topology, settings.batch_size, threads)
        with TrainingData(settings, data, None, threads).loader(ring, threads, 0, Cursor()) as loader:
            marks, positions, window = [], 0, -1
            for mark in (0, *TIMED_WINDOWS):
                while window < mark:
                    with loader.next_batch() as batch:
                        positions, window = positions + batch.steps * settings.batch_size, loader.cursor.window
                marks.append((time.perf_counter(), positions))
    (first, _), (start, before), (end, _) = marks
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return data.members[0].format.name, first - began, (positions - before) / (end - start), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE", help="real data, to measure instead")
    parser.add_argument("--size", type=checked(values.byte_size), default="100G", help="(default: %(default)s)")
    add_setting(parser, "arch", DEFAULT_PRESET.name, "whose batches to make")
    add_setting(parser, "filters", "caissa", "the preset")
    arguments = parser.parse_args()
    contents = {path.name: path.read_bytes()[:FILE_BYTES] for path in arguments.files} or own_contents()
    print("data", "format", "threads", "first batch, s", "accepted a second", "peak MiB", "target", sep="\t")
    for label, content in contents.items():
        with linked_files(content, arguments.size) as folder:
            for threads in sorted({1, usable_cores()}):
                with multiprocessing.get_context("spawn").Pool(1) as process:  # for a peak of its own
                    name, start, rate, peak = process.apply(measure, [settings_of(arguments), folder, threads])
                target = TARGETS.get(name, 0) * (threads == 1)
                verdict = f"{values.abbreviated(target)} {'met' if rate >= target else 'MISSED'}" if target else ""
                cells = label, name, threads, f"{start:.1f}", values.abbreviated(rate), peak, verdict
                print(*cells, sep="\t", flush=True)


if __name__ == "__main__":
    main()
