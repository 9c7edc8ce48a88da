"""Converts between Caissa's checkpoint, the circle checkpoint and the engine's net.

IN may be any of them or, with --arch, bullet's quantised.bin or its folder optimiser_state.
"""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_overwrite, add_setting, asked_by, checked
from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import MAGICS, NET_LAYOUTS
from cudatrainer.nets.presets import files_of
from cudatrainer.support import values

BULLETS_BATCH_SIZE = 16384


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN")
    parser.add_argument("output", type=Path, metavar="OUT")
    parser.add_argument(
        "--to",
        choices=list(dict.fromkeys([*MAGICS, *NET_LAYOUTS])),
        required=True,
        help="pnn and bin mean any engine's file, and nnue Stockfish's; a side file OUT.json holds what OUT cannot",
    )
    add_setting(parser, "arch", None, "that of bullet's files; else upgrade to this architecture, with the same evals")
    add_overwrite(parser)
    bullet = parser.add_argument_group("for bullet's optimiser_state")
    add_setting(bullet, "batch_size", None, f"that of its run (default: {BULLETS_BATCH_SIZE})")
    bullet.add_argument("--positions", type=checked(values.count(0)), metavar="N", help="how many its run has trained")


def _refuse_idle_flags(arguments: argparse.Namespace) -> None:
    for flag in ("positions", "batchSize"):
        if getattr(arguments, flag) is not None and not arguments.input.is_dir():
            raise TrainerError(f"--{flag} applies only to bullet's folder optimiser_state, not to {arguments.input}")
        if getattr(arguments, flag) is not None and arguments.to in NET_LAYOUTS:
            raise TrainerError(f"--{flag} has no effect with --to {arguments.to}: only a checkpoint keeps it")


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.runs.conversion import BulletRun, Conversion

    _refuse_idle_flags(arguments)
    bullet = BulletRun(arguments.positions or 0, arguments.batchSize or BULLETS_BATCH_SIZE)
    conversion = Conversion(arguments.input, asked_by(arguments), files_of(arguments.arch), bullet)
    written = conversion.write(arguments.output, arguments.to, arguments.overwrite)
    print(f"Wrote {' and '.join(map(str, written))}")
