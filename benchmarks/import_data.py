"""Measures convertData on one core, and the memory of shuffleData. Run it as `python -m benchmarks.import_data`.

It needs the `pgn` extra, and free space of three times --shuffleSize. It exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cudatrainer.board.records import RECORD
from cudatrainer.cli.options import checked
from cudatrainer.dataset.convert import Job, Summary, convert
from cudatrainer.dataset.shuffle import READ_RECORDS, Shuffle
from cudatrainer.support import values
from tests.dataset.importers.games import random_games
from tests.dataset.importers.writers import WRITERS

ROOT = Path(__file__).resolve().parent.parent
# Positions a second.
TARGETS = {"binpack": 3e6, "caissa": 10e6, "bullet": 10e6, "marlin": 10e6, "caissa-text": 1e6, "bullet-text": 1e6}
GAMES, SECONDS_A_RUN, MOST_POSITIONS = 400, 1.0, 8_000_000
MIB = 1 << 20
MOST_OVERHEAD = 256 * MIB  # beyond --memory: Python, numba and one block


def _timed(source: Path, shuffle: Shuffle | None) -> tuple[float, Summary]:
    """CPU time counts the kernel's copies, but neither other processes nor the wait for the disk."""
    output = source.with_name("converted.dat")
    began = time.process_time()
    summary = convert([source], output, Job(shuffle=shuffle))
    seconds = time.process_time() - began
    output.unlink()
    return seconds, summary


def measure_conversion(label: str, content: bytes, folder: Path, rounds: int) -> bool:
    """Prints a row, and tells whether it meets its target. Files of any format can be joined, so `content` repeats."""
    source = folder / "input"
    source.write_bytes(content)
    _timed(source, Shuffle(0, MIB))  # compiles
    seconds, summary = _timed(source, None)
    [format], once = summary.files, int(summary.by_rule.sum())
    repeats = max(min(round(SECONDS_A_RUN / seconds), MOST_POSITIONS // once), 1)
    source.write_bytes(content * repeats)
    in_order, shuffled = (
        once * repeats / min(_timed(source, shuffle)[0] for _ in range(rounds))
        for shuffle in (None, Shuffle(0, 2048 * MIB))
    )
    source.unlink()
    target = TARGETS.get(format.name, 0)
    verdict = f"{values.abbreviated(target)} {'met' if in_order >= target else 'MISSED'}" if target else ""
    print(label, format.name, *map(values.abbreviated, (once * repeats, in_order, shuffled)), verdict, sep="\t")
    return in_order >= target


def _write_samples(path: Path, size: int) -> None:
    samples = b"".join(file.read_bytes() for file in sorted((ROOT / "data" / "trainingData").glob("*.dat")))
    with open(path, "wb") as file:
        for written in range(0, size, len(samples)):
            file.write(samples[: size - written])


def _checksum(path: Path) -> int:
    """The same for any order of the same records."""
    total = 0
    with open(path, "rb") as file:
        while len(words := np.fromfile(file, np.uint64, 4 * READ_RECORDS)):
            total += int((words.reshape(-1, 4) | np.uint64(1)).prod(axis=1).sum())
    return total % 2**64


def _shuffle_in_a_process(source: Path, output: Path, memory: int) -> tuple[int, float, float]:
    """The peak resident bytes, the CPU seconds and the wall seconds."""
    arguments = ["shuffleData", "--out", str(output), "--memory", str(memory), str(source)]
    began = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", "cudatrainer", *arguments], cwd=ROOT, stdout=subprocess.PIPE) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("shuffleData failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak, usage.ru_utime + usage.ru_stime, time.monotonic() - began


def measure_shuffle(size: int, memory: int, folder: Path) -> bool:
    """The smaller sizes show that the overhead is fixed. The first run also compiles."""
    source, output, is_met = folder / "samples.dat", folder / "shuffled.dat", True
    print("shuffled MiB", "--memory MiB", "peak MiB", "overhead MiB", "CPU s", "wall s", "target", sep="\t")
    for part in (MIB, size // 4, size):
        _write_samples(source, part - part % RECORD.itemsize)
        peak, cpu_seconds, wall_seconds = _shuffle_in_a_process(source, output, memory)
        if _checksum(source) != _checksum(output):
            sys.exit("the shuffle has changed the records")
        output.unlink()
        overhead = peak - min(part, memory)
        is_met &= overhead <= MOST_OVERHEAD
        verdict = f"{MOST_OVERHEAD // MIB} {'met' if overhead <= MOST_OVERHEAD else 'MISSED'}"
        sizes = (round(amount / MIB) for amount in (part, memory, peak, overhead))
        print(*sizes, f"{cpu_seconds:.1f}", f"{wall_seconds:.1f}", verdict, sep="\t")
    source.unlink()
    return is_met


def main() -> int:
    parser, size = argparse.ArgumentParser(description=__doc__), checked(values.byte_size)
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE", help="small real files to measure as well")
    parser.add_argument("--only", choices=("convert", "shuffle"))
    parser.add_argument("--rounds", type=checked(values.integer(1, 100)), default=3, help="the best one counts")
    parser.add_argument("--shuffleSize", type=size, default="4G", metavar="SIZE")
    parser.add_argument("--memory", type=size, default="512M", metavar="SIZE")
    parser.add_argument("--tempDir", type=Path, metavar="DIR")
    arguments, met = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=arguments.tempDir) as name:
        folder = Path(name).resolve()
        # First, because a child's peak memory starts from its parent's.
        if arguments.only != "convert":
            met.append(measure_shuffle(arguments.shuffleSize, arguments.memory, folder))
        if arguments.only != "shuffle":
            contents = [(path.name, path.read_bytes()) for path in arguments.files]
            contents += [("random games", write(random_games(0, GAMES))) for write in WRITERS.values()]
            print("input", "format", "positions", "a second, in order", "a second, shuffled", "target", sep="\t")
            met += [measure_conversion(label, content, folder, arguments.rounds) for label, content in contents]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
