"""Writes a C header that loads an architecture's net file and evaluates positions, with incremental updates."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_overwrite, add_setting, net_inputs, net_of, settings_of
from cudatrainer.formats.c_header import c_header
from cudatrainer.nets.presets import DEFAULT_PRESET
from cudatrainer.settings import architecture_of
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.outputs import check_output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUT.h")
    add_setting(parser, "arch", None, f"the architecture; else that of --net, or {DEFAULT_PRESET.name}")
    shape = parser.add_mutually_exclusive_group()
    add_setting(shape, "accumulator_size", None, "FT width; else the architecture's")
    shape.add_argument("--net", type=Path, metavar="FILE", help="take the architecture and the width from this net")
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.output, net_inputs(arguments), (".h", ".hpp"), overwrite=arguments.overwrite)
    architecture = net_of(arguments).architecture if arguments.net else architecture_of(settings_of(arguments))
    with atomic_write(arguments.output) as file:
        file.write(c_header(architecture).encode())
    print(f"Wrote {arguments.output}, for {architecture}")
