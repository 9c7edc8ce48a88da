"""Converts training data of other engines and trainers into one shuffled file of Caissa's records."""

import argparse
from pathlib import Path

from cudatrainer.cli.data_options import add_conversion, convert_and_report
from cudatrainer.cli.options import checked
from cudatrainer.dataset.importers.catalogue import FORMATS, format_named


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="INPUT", help="files or folders, also packed, or - for a pipe"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.dat")
    parser.add_argument(
        "--format", type=checked(format_named), metavar="NAME", help=f"{', '.join(FORMATS)}; otherwise by content"
    )
    add_conversion(parser)


def run(arguments: argparse.Namespace) -> None:
    convert_and_report(arguments, arguments.inputs, arguments.out, arguments.format)
