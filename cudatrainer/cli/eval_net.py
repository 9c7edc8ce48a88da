"""Prints the table `fen variant raw eval`: what the engine computes from a net, for the side to move."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_device
from cudatrainer.errors import TrainerError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--net", type=Path, required=True, metavar="FILE.pnn", help="a packed net or a checkpoint")
    parser.add_argument("--fens", type=Path, metavar="FILE", help="one FEN a line")
    parser.add_argument("fen", nargs="*", metavar="FEN", help="in quotes; these follow the file's")
    add_device(parser, "cpu")


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.dataset.features import Labelling, make_examples
    from cudatrainer.dataset.fen import parse_fens, read_fen_list
    from cudatrainer.device import open_device
    from cudatrainer.evaluation import Evaluator
    from cudatrainer.formats.exchange import read_packed
    from cudatrainer.model import eval_of

    if not arguments.fens and not arguments.fen:
        raise TrainerError("no positions: give FENs, or --fens FILE")
    net = read_packed(arguments.net)
    fens = (read_fen_list(arguments.fens) if arguments.fens else []) + arguments.fen
    examples = make_examples(parse_fens(fens), Labelling())
    with open_device(arguments.device, arguments.threads)[0] as device:
        raw = Evaluator(device, net).raw_outputs(examples)
    print("fen\tvariant\traw\teval")
    for fen, *numbers in zip(fens, examples.variants, raw, eval_of(raw), strict=True):
        print(fen.replace("\t", " ").replace("\n", " "), *numbers, sep="\t")
