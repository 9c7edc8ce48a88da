"""Converts each FILE of `FEN [result] score` lines into FILE.bin."""

import argparse
from pathlib import Path

from cudatrainer.cli.data_options import add_conversion, convert_and_report
from cudatrainer.dataset.importers.catalogue import FORMATS
from cudatrainer.errors import TrainerError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE")
    add_conversion(parser)


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.dataset.shuffle import check_records_output

    outputs = {path: Path(f"{path}.bin") for path in arguments.files}
    for path, output in outputs.items():
        if not path.is_file():
            raise TrainerError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        check_records_output(output, outputs, arguments.overwrite)
    for path, output in outputs.items():
        convert_and_report(arguments, [path], output, FORMATS["caissa-text"])
