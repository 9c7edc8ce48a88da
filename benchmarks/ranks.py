"""Whole training runs on one thread, alone and as one of N MPI ranks, in turn. Other flags go to the trainer."""

import argparse
import csv
import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cudatrainer.cli.benchmark import CHECKOUT_SAMPLE

ROUNDS = 7
# An eighth of the default iteration, with an eighth of its validation.
RUN = "--threads 1 --positionsPerIteration 262144 --validationPositions 32768 --iterations 8"


def positions_per_second(launcher: list[str], flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "cudatrainer", "trainCudaNetwork", "--name", f"{scratch}/run", *RUN.split()]
        command += flags if "--data" in flags else ["--data", str(CHECKOUT_SAMPLE), *flags]
        if (finished := subprocess.run([*launcher, *command], capture_output=True, text=True)).returncode:
            sys.exit(finished.stderr)
        table = Path(scratch, "run", "run-progress.tsv").read_text().splitlines()
    rows = [(int(row["positions"]), float(row["elapsed_s"])) for row in csv.DictReader(table, delimiter="\t")]
    return statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2, metavar="N")
    arguments, flags = parser.parse_known_args()
    ratios = []
    for _ in range(ROUNDS):
        alone, together = (positions_per_second(way, flags) for way in ([], ["mpiexec", "-n", str(arguments.ranks)]))
        print(f"positions/s: {alone:,.0f} alone, {together:,.0f} on {arguments.ranks} ranks", flush=True)
        ratios.append(together / alone)
    print(f"{arguments.ranks} ranks are {statistics.median(ratios):.2f} times as fast as one")


if __name__ == "__main__":
    main()
