"""Converts between Caissa's checkpoint, the circle checkpoint and the packed net. IN may be any of them."""

import argparse
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import MAGICS, read_any, side_file, write_any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN")
    parser.add_argument("output", type=Path, metavar="OUT")
    parser.add_argument("--to", choices=MAGICS, required=True, help="circle also writes the side file OUT.json")


def run(arguments: argparse.Namespace) -> None:
    checkpoint = read_any(arguments.input)
    if arguments.output.resolve() == arguments.input.resolve():
        raise TrainerError(f"{arguments.output}: the output would replace the input")
    write_any(arguments.output, checkpoint, arguments.to)
    print(f"Wrote {arguments.output}" + (f" and {side_file(arguments.output)}" if arguments.to == "circle" else ""))
