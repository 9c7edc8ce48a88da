"""Merges files of Caissa's records and shuffles them uniformly, even if they are far larger than memory."""

import argparse
from pathlib import Path

from cudatrainer.cli.data_options import add_shuffle, shuffle_of
from cudatrainer.cli.options import add_overwrite


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="files, or folders of .dat and .bin")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.dat")
    add_shuffle(parser)
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.dataset.files import DataSet
    from cudatrainer.dataset.shuffle import shuffle_data

    data = DataSet(arguments.inputs, only_records=True, skips_aliases=True)
    shuffle_data(data, arguments.out, shuffle_of(arguments), arguments.overwrite)
    print(f"files: {len(data.files)}\npositions written: {data.records}\noutput: {arguments.out}")
