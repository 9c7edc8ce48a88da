"""Converts games with scores in their comments into one shuffled file of Caissa's records."""

import argparse
from pathlib import Path

from cudatrainer.cli.data_options import add_conversion, convert_and_report
from cudatrainer.dataset.importers.catalogue import FORMATS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT.dat")
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="PGN files, folders of them, or -")
    add_conversion(parser)


def run(arguments: argparse.Namespace) -> None:
    convert_and_report(arguments, arguments.inputs, arguments.out, FORMATS["pgn"])
