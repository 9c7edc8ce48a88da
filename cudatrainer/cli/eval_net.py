"""Prints the table `fen output bucket raw eval`: what the engine computes from a net, for the side to move."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_device, add_net, net_of
from cudatrainer.errors import TrainerError
from cudatrainer.nets.evals import eval_of


def configure(parser: argparse.ArgumentParser) -> None:
    add_net(parser)
    parser.add_argument("--fens", type=Path, metavar="FILE", help="one FEN a line")
    parser.add_argument("fen", nargs="*", metavar="FEN", help="in quotes; these follow the file's")
    add_device(parser, "cpu")


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.board.fen import parse_fens, read_fen_list
    from cudatrainer.dataset.features import make_examples
    from cudatrainer.device import open_device
    from cudatrainer.training.scoring import Evaluator

    if not arguments.fens and not arguments.fen:
        raise TrainerError("no positions: give FENs, or --fens FILE")
    net = net_of(arguments)
    fens = (read_fen_list(arguments.fens) if arguments.fens else []) + arguments.fen
    examples = make_examples(parse_fens(fens), net.architecture)
    with open_device(arguments.device, arguments.threads)[0] as device:
        raw = Evaluator(device, net).raw_outputs(examples)
    print("fen\tvariant\traw\teval")
    for fen, *numbers in zip(fens, examples.output_buckets, raw, eval_of(raw, net.architecture), strict=True):
        print(fen.replace("\t", " ").replace("\n", " "), *numbers, sep="\t")
