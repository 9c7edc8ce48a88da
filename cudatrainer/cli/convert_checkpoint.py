"""Converts between Caissa's checkpoint, the circle checkpoint and the engine's net.

IN may be any of them or, with --arch, bullet's quantised.bin or its folder optimiser_state.
"""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_setting, asked_by, checked
from cudatrainer.errors import TrainerError
from cudatrainer.formats.bullet_state import read_bullet_state, state_files
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.formats.circle_model import side_file
from cudatrainer.formats.exchange import MAGICS, NET_LAYOUTS, layout_of, read_any, write_any
from cudatrainer.formats.pnn import read_net, write_net
from cudatrainer.nets.architecture import Architecture
from cudatrainer.runs.upgrade import adopted, upgrade_checkpoint, upgrade_net
from cudatrainer.support import values
from cudatrainer.support.outputs import check_output

BULLETS_BATCH_SIZE = 16384
BULLETS_DECAY = 0.01


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN")
    parser.add_argument("output", type=Path, metavar="OUT")
    parser.add_argument(
        "--to",
        choices=list(dict.fromkeys([*MAGICS, *NET_LAYOUTS])),
        required=True,
        help="pnn and bin both mean the engine's file; circle also writes the side file OUT.json",
    )
    add_setting(parser, "arch", None, "that of bullet's files; else upgrade to this architecture, with the same evals")
    bullet = parser.add_argument_group("for bullet's optimiser_state")
    add_setting(bullet, "batch_size", BULLETS_BATCH_SIZE, "that of its run")
    bullet.add_argument(
        "--positions", type=checked(values.count(0)), default=0, metavar="N", help="how many its run has trained"
    )


def _checkpoint(arguments: argparse.Namespace, asked: Architecture | None) -> Checkpoint:
    source = arguments.input
    if source.is_dir():
        if not asked:
            raise TrainerError(f"{source} is a folder; if it is bullet's optimiser_state, give its --arch")
        model = read_bullet_state(source, asked, arguments.batchSize)
        return adopted(model, arguments.positions, batchSize=arguments.batchSize, ftDecay=BULLETS_DECAY)
    checkpoint = read_any(source, asked)
    if checkpoint.run is None:
        checkpoint = adopted(checkpoint.model, checkpoint.positions)
    return upgrade_checkpoint(checkpoint, asked, source) if asked else checkpoint


def run(arguments: argparse.Namespace) -> None:
    source, output, asked = arguments.input, arguments.output, asked_by(arguments)
    outputs = [output, side_file(output)] if arguments.to == "circle" else [output]
    for path in outputs:
        check_output(path, state_files(source) if source.is_dir() else [source])
    if arguments.to in NET_LAYOUTS and not source.is_dir() and layout_of(source, asked) == "pnn":
        net = read_net(source, asked)  # as integers throughout, since a large bias would not survive float32
        write_net(output, upgrade_net(net, asked, source) if asked else net)
    else:
        write_any(output, _checkpoint(arguments, asked), arguments.to)
    print(f"Wrote {' and '.join(map(str, outputs))}")
