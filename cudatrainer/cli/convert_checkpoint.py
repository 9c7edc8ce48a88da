"""Converts between Caissa's checkpoint, the circle checkpoint and the packed net. IN may be any of them."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_setting
from cudatrainer.formats.circle_model import side_file
from cudatrainer.formats.exchange import MAGICS, read_any, read_packed, write_any
from cudatrainer.formats.pnn import write_net
from cudatrainer.nets.presets import PRESETS
from cudatrainer.runs.upgrade import upgrade_checkpoint, upgrade_net
from cudatrainer.support.outputs import check_output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN")
    parser.add_argument("output", type=Path, metavar="OUT")
    parser.add_argument("--to", choices=MAGICS, required=True, help="circle also writes the side file OUT.json")
    add_setting(parser, "arch", None, "upgrade to this architecture, with the same evals")


def run(arguments: argparse.Namespace) -> None:
    source, output, preset = arguments.input, arguments.output, PRESETS.get(arguments.arch)
    outputs = [output, side_file(output)] if arguments.to == "circle" else [output]
    for path in outputs:
        check_output(path, [source])
    if arguments.to == "pnn":  # as integers throughout, since a large bias would not survive float32
        net = read_packed(source)
        write_net(output, upgrade_net(net, preset, source) if preset else net)
    else:
        checkpoint = read_any(source)
        write_any(output, upgrade_checkpoint(checkpoint, preset, source) if preset else checkpoint, arguments.to)
    print(f"Wrote {' and '.join(map(str, outputs))}")
