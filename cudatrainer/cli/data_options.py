"""Arguments and reports that the commands which write training data share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli.options import add_overwrite, checked
from cudatrainer.dataset.importers.catalogue import (
    FORMATS,
    WRITTEN,
    WRITTEN_SUFFIXES,
    Dialect,
    Format,
    column_names,
    format_named,
    result_codes,
    written_format_named,
)
from cudatrainer.settings import OPTIONS, Settings
from cudatrainer.support import values

if TYPE_CHECKING:
    from cudatrainer.dataset.shuffle import Shuffle


def add_inputs_and_output(parser: argparse.ArgumentParser) -> None:
    suffixes = ", ".join(WRITTEN_SUFFIXES)
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="INPUT", help="files or folders, also packed, or - for a pipe"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help=f"Caissa's records, unless it ends in {suffixes}"
    )
    parser.add_argument(
        "--format", type=checked(format_named), metavar="NAME", help=f"{', '.join(FORMATS)}; otherwise by content"
    )
    parser.add_argument(
        "--to", type=checked(written_format_named), metavar="NAME", help=f"the output's format: {', '.join(WRITTEN)}"
    )


def add_shuffle(parser: argparse.ArgumentParser) -> None:
    seed, memory = checked(OPTIONS["seed"].parse), checked(values.byte_size)
    parser.add_argument("--seed", type=seed, default=Settings().seed, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--memory", type=memory, default="2G", metavar="SIZE", help="for shuffling (default: 2G)")
    parser.add_argument("--tempDir", type=Path, metavar="DIR", help="for data beyond --memory; otherwise the output's")


def add_conversion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keepAll", action="store_true", help="drop no position")
    parser.add_argument(
        "--scoreScale",
        type=checked(values.scale_or_auto),
        default=1.0,
        metavar="X|auto",
        help="multiply scores; auto fits them to the results on Caissa's curve",
    )
    side, default = checked(values.word_of(["white", "mover"])), "otherwise as the format has them"
    parser.add_argument("--scoresFor", type=side, metavar="white|mover", help=f"whose the scores are; {default}")
    parser.add_argument("--resultsFor", type=side, metavar="white|mover", help=f"whose the results are; {default}")
    parser.add_argument(
        "--resultCodes",
        type=checked(result_codes),
        metavar="LOSS,DRAW,WIN",
        help="in text, for White; otherwise 0,0.5,1",
    )
    parser.add_argument(
        "--columns",
        type=checked(column_names),
        metavar="NAME,...",
        help="of a table without a header: fen,score,result",
    )
    parser.add_argument("--allowFew", action="store_true", help="accept a file that gives few positions for its size")
    parser.add_argument("--estimateMoveNumbers", action="store_true", help="for data whose move numbers are dummies")
    parser.add_argument(
        "--holdOut",
        type=checked(values.number(0, 0.5, above=True)),
        metavar="SHARE",
        help="write this share of the games, such as 0.03, into the folder validation beside the output",
    )
    parser.add_argument("--noShuffle", action="store_true", help="keep the order of the inputs")
    add_shuffle(parser)
    add_overwrite(parser)


def shuffle_of(arguments: argparse.Namespace) -> "Shuffle":
    from cudatrainer.dataset.shuffle import Shuffle

    return Shuffle(arguments.seed, arguments.memory, arguments.tempDir)


def convert_and_report(
    arguments: argparse.Namespace, inputs: Sequence[Path], output: Path, format: Format | None, to: Format | None = None
) -> None:
    from cudatrainer.dataset.convert import Job, convert
    from cudatrainer.dataset.held_games import validation_file
    from cudatrainer.dataset.importers.normalise import Treatment

    fit_scale = arguments.scoreScale == values.AUTO
    treatment = Treatment(arguments.keepAll, 1.0 if fit_scale else arguments.scoreScale, arguments.estimateMoveNumbers)
    shuffle = None if arguments.noShuffle else shuffle_of(arguments)
    dialect = Dialect(arguments.scoresFor, arguments.resultsFor, arguments.resultCodes, arguments.columns)
    job = Job(format, dialect, treatment, fit_scale, arguments.allowFew, shuffle, arguments.holdOut, to)
    summary = convert(inputs, output, job, arguments.overwrite)
    print(*summary.lines(), f"output: {output}", sep="\n")
    if summary.held_out:
        print(f"validation output: {validation_file(output)}")
