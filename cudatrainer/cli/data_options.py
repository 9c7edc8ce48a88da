"""Arguments and reports that the commands which write training data share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli.options import checked
from cudatrainer.dataset.importers.catalogue import Format
from cudatrainer.settings import OPTIONS, Settings
from cudatrainer.support import values

if TYPE_CHECKING:
    from cudatrainer.dataset.shuffle import Shuffle

AUTO = "auto"


def _score_scale(value: object) -> float | str:
    try:
        return AUTO if value == AUTO else values.number(0, 1000, above=True)(value)
    except ValueError as error:
        raise ValueError(f"{AUTO} or {error}") from None


def add_shuffle(parser: argparse.ArgumentParser) -> None:
    seed, memory = checked(OPTIONS["seed"].parse), checked(values.byte_size)
    parser.add_argument("--seed", type=seed, default=Settings().seed, metavar="N", help="(default: %(default)s)")
    parser.add_argument("--memory", type=memory, default="2G", metavar="SIZE", help="for shuffling (default: 2G)")
    parser.add_argument("--tempDir", type=Path, metavar="DIR", help="for data beyond --memory; otherwise the output's")


def add_conversion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keepAll", action="store_true", help="drop no position")
    parser.add_argument(
        "--scoreScale",
        type=checked(_score_scale),
        default=1.0,
        metavar="X|auto",
        help="multiply scores; auto fits them to the results on Caissa's curve",
    )
    parser.add_argument("--estimateMoveNumbers", action="store_true", help="for data whose move numbers are dummies")
    parser.add_argument("--noShuffle", action="store_true", help="keep the order of the inputs")
    add_shuffle(parser)


def shuffle_of(arguments: argparse.Namespace) -> "Shuffle":
    from cudatrainer.dataset.shuffle import Shuffle

    return Shuffle(arguments.seed, arguments.memory, arguments.tempDir)


def convert_and_report(
    arguments: argparse.Namespace, inputs: Sequence[Path], output: Path, format: Format | None
) -> None:
    from cudatrainer.dataset.convert import convert
    from cudatrainer.dataset.importers.normalise import Treatment

    fit_scale = arguments.scoreScale == AUTO
    treatment = Treatment(arguments.keepAll, 1.0 if fit_scale else arguments.scoreScale, arguments.estimateMoveNumbers)
    shuffle = None if arguments.noShuffle else shuffle_of(arguments)
    summary = convert(inputs, output, format=format, treatment=treatment, fit_scale=fit_scale, shuffle=shuffle)
    print(*summary.lines(), f"output: {output}", sep="\n")
