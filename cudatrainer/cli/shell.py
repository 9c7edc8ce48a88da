"""A prompt for trying the nets of a folder, or of the runs in it, on FENs. It also reads commands from a pipe."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="(default: eval if it exists, else .)")


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.analysis.prompt import Shell
    from cudatrainer.device.cpu import CpuDevice

    with CpuDevice(threads=1) as device:
        Shell(arguments.folder or Path("eval" if Path("eval").is_dir() else "."), device).run()
