"""Prints the table `fen score result tablebase`. Scores are White's; results are 0 draw, 1 White, 2 Black, 255 none."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import checked
from cudatrainer.support import values
from cudatrainer.support.log import log


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="Caissa's records")
    parser.add_argument("--limit", type=checked(values.count(0)), metavar="N", help="only the first N records")


def run(arguments: argparse.Namespace) -> int:
    from cudatrainer.board.fen import format_fen
    from cudatrainer.board.records import FAULTS, as_fields, find_faults
    from cudatrainer.dataset.data_file import BLOCK_RECORDS
    from cudatrainer.dataset.files import DataSet

    data, status = DataSet([arguments.file], only_records=True), 0
    left = data.records if arguments.limit is None else arguments.limit
    print("fen\tscore\tresult\ttablebase")
    for block in data.spans(BLOCK_RECORDS):
        if not left:
            break
        records = block.read()[:left]
        left -= len(records)
        for index, (record, fault) in enumerate(zip(as_fields(records), find_faults(records), strict=True)):
            if fault:
                log.warning(f"{block.path}, record {block.first + index}: invalid: {FAULTS[fault]}")
                status = 1
            else:
                print(f"{format_fen(record)}\t{record['score']}\t{record['result']}\t{record['tablebase']}")
    return status
