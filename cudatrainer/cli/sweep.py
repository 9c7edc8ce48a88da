"""Trains a grid of settings and seeds, and ranks them. Repeating the command continues the sweep."""

import argparse
from pathlib import Path

from cudatrainer.analysis.comparison import Comparison
from cudatrainer.analysis.history import read_histories
from cudatrainer.cli import main
from cudatrainer.cli.signals import stopping_on_signals
from cudatrainer.errors import TrainerError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.yaml", help="the sweep")
    parser.add_argument("--list", action="store_true", help="only check the file, and print the runs' folders")


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.experiments.grid import read_sweep
    from cudatrainer.experiments.sweep import LOG, Sweeper
    from cudatrainer.runs.stages import stages_of

    sweep = read_sweep(arguments.file)
    if arguments.list:
        print(*(settings.name for settings in sweep.runs), sep="\n")
        return
    sweeper = Sweeper(sweep, main)
    with stopping_on_signals(sweeper.stop):
        sweeper.run()
    if last_stages := [Path(stages_of(settings)[-1].settings.name) for settings in sweeper.finished]:
        print("", *Comparison(read_histories(sorted(last_stages))).ranking(), sep="\n")
    if sweeper.failed:
        raise TrainerError(
            f"{len(sweeper.failed)} of {len(sweep.runs)} runs have not finished; each has a {LOG}. "
            "Repeat the command to try them again"
        )
    if left := len(sweep.runs) - len(sweeper.finished):
        raise TrainerError(f"stopped with {left} of {len(sweep.runs)} runs to go; repeat the command to continue")
