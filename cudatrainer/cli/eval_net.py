"""Prints the table `fen variant raw eval`: what the engine computes from a net, for the side to move."""

import argparse
import itertools
from collections.abc import Iterable
from pathlib import Path

from cudatrainer.cli.options import add_device, add_net, net_of
from cudatrainer.errors import TrainerError
from cudatrainer.nets.evals import eval_of


def configure(parser: argparse.ArgumentParser) -> None:
    add_net(parser)
    parser.add_argument("--fens", type=Path, metavar="FILE", help="one FEN a line")
    parser.add_argument("fen", nargs="*", metavar="FEN", help="in quotes; these follow the file's")
    parser.add_argument(
        "--rows", action="store_true", help="also print each side's rows of each table, numbered as in the net's file"
    )
    add_device(parser, "cpu")


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.board.fen import parse_fens, read_fen_list
    from cudatrainer.dataset.features import make_examples
    from cudatrainer.device import open_device
    from cudatrainer.nets.listed_rows import rows_in_file
    from cudatrainer.training.scoring import Evaluator

    if not arguments.fens and not arguments.fen:
        raise TrainerError("no positions: give FENs, or --fens FILE")
    net = net_of(arguments)
    fens = (read_fen_list(arguments.fens) if arguments.fens else []) + arguments.fen
    examples = make_examples(parse_fens(fens), net.architecture)
    with open_device(arguments.device, arguments.threads)[0] as device:
        raw = Evaluator(device, net).raw_outputs(examples)
    columns: dict[str, Iterable[object]] = {
        "fen": (fen.replace("\t", " ").replace("\n", " ") for fen in fens),
        **{"variant": examples.output_buckets, "raw": raw, "eval": eval_of(raw, net.architecture)},
    }
    by_table = rows_in_file(examples.features, net.architecture) if arguments.rows and fens else {}
    for (side, name), (table, lists) in itertools.product(enumerate(("us", "them")), by_table.items()):
        columns[f"{name} {table}"] = [",".join(map(str, rows)) for rows in lists[side::2]]
    for cells in (columns, *zip(*columns.values(), strict=True)):
        print(*cells, sep="\t")
