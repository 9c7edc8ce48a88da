"""Ranks and compares runs of this trainer or Caissa's, finished or not. Differences are taken from the first run."""

import argparse
import sys
from pathlib import Path

from cudatrainer.analysis.comparison import Comparison
from cudatrainer.analysis.history import read_histories
from cudatrainer.analysis.joining import check_agreement, joined_lines
from cudatrainer.analysis.sheets import LAYOUTS
from cudatrainer.cli.options import RUNS_HELP, add_overwrite, checked
from cudatrainer.errors import TrainerError
from cudatrainer.support import values
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.file_kinds import starts_as
from cudatrainer.support.log import log
from cudatrainer.support.outputs import check_output

STDOUT = Path("-")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR", help=RUNS_HELP)
    parser.add_argument("--weights", action="store_true", help="also compare the statistics of the weights")
    parser.add_argument(
        "--tsv", type=Path, nargs="?", const=STDOUT, metavar="FILE", help="write the joined table; to stdout if no FILE"
    )
    parser.add_argument("--table", choices=LAYOUTS, help="the table that --tsv joins (default: progress)")
    parser.add_argument("--check", action="store_true", help="exit 0 only if the tables agree at their common rows")
    parser.add_argument(
        "--tolerance",
        type=checked(values.number(0, 1e18)),
        metavar="X",
        help="with --check: the largest difference; relative for values above 1 and for learning_rate (default: 0)",
    )
    add_overwrite(parser)


def _is_joined_table(path: Path) -> bool:
    """Only its columns are named RUN:COLUMN."""
    return starts_as(path, r"\Apositions(\t\w+)?(\t[^\t]+:[^\t\n]+)*\n")


def run(arguments: argparse.Namespace) -> None:
    if arguments.tolerance is not None and not arguments.check:
        raise TrainerError("--tolerance needs --check")
    if arguments.table and not arguments.tsv:
        raise TrainerError("--table needs --tsv")
    runs = read_histories(arguments.runs)
    if len(runs) < 2:
        raise TrainerError(f"give at least two runs to compare; {arguments.runs[0]} has only one")
    messages = sys.stdout

    if arguments.tsv:
        text = "".join(joined_lines(runs, arguments.table or "progress"))
        if arguments.tsv == STDOUT:
            sys.stdout.write(text)
            messages = sys.stderr
        else:
            inputs = (path for history in runs for path in history.files)
            check_output(arguments.tsv, inputs, is_earlier_output=_is_joined_table, overwrite=arguments.overwrite)
            with atomic_write(arguments.tsv) as file:
                file.write(text.encode())

    if arguments.check:
        for other in runs[1:]:
            counts = check_agreement(runs[0], other, arguments.tolerance or 0.0)
            rows = ", ".join(f"{count:,} of {table}" for table, count in counts.items())
            print(f"{runs[0].label} and {other.label} agree in their common rows: {rows}", file=messages)
        return
    comparison = Comparison(runs)
    for text in comparison.warnings():
        log.warning(text)
    if arguments.tsv != STDOUT:
        summary = *comparison.ranking(), comparison.settings(), *comparison.headlines()
        print(*summary, *comparison.details(arguments.weights), sep="\n\n")
