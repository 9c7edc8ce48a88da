"""Arguments that several commands take."""

import argparse
from typing import Any

from cudatrainer import values
from cudatrainer.settings import DEVICE, OPTIONS, THREADS


def checked(parse: values.Parser) -> values.Parser:
    """An argparse type from one of `cudatrainer.values`."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"expected {error}, not {text!r}") from None

    return convert


def add_device(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--device", type=checked(DEVICE), default=default, metavar="auto|cpu|cuda[:N]", help="(default: %(default)s)"
    )
    parser.add_argument("--threads", type=checked(THREADS), metavar="N", help="CPU threads; otherwise all cores")


def add_setting(parser: argparse.ArgumentParser, name: str, default: Any, help: str) -> None:
    """One of the trainer's options, with the same spelling and limits."""
    option = OPTIONS[name]
    details = {"type": checked(option.parse), "metavar": option.placeholder, "help": f"{help} (default: %(default)s)"}
    parser.add_argument(f"--{option.flag}", default=default, **details)  # type: ignore[arg-type]
