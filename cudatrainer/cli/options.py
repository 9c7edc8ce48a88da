"""Arguments that several commands take."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import DEFAULT_PRESET, architecture_spelled, files_of
from cudatrainer.settings import DEVICE, NAMES, OPTIONS, THREADS, Settings
from cudatrainer.support import values

RUNS_HELP = "a run's folder, one of its tables, or a folder of runs"


def checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    """An argparse type from one of `support.values`."""

    def convert(text: str) -> object:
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


def add_setting(parser: argparse._ActionsContainer, name: str, default: object, help: str) -> None:
    """One of the trainer's options, with the same spelling and limits."""
    option = OPTIONS[name]
    help += " (default: %(default)s)" if default is not None else ""
    parser.add_argument(
        f"--{option.flag}", type=checked(option.parse), default=default, metavar=option.placeholder, help=help
    )


def add_as_in_training(parser: argparse._ActionsContainer, name: str) -> None:
    """It appears among the arguments only if it is given, and `Settings` checks it."""
    option, default = OPTIONS[name], getattr(Settings(), name)
    details: dict[str, Any] = {"help": option.help, "metavar": option.placeholder}
    if option.parse is values.switch:
        # A switch may be on in a config, a preset or a checkpoint, so it needs a way to be turned off.
        details = {"help": option.help, "action": argparse.BooleanOptionalAction}
    elif option.parse is values.paths:
        details["action"], details["nargs"], default = "extend", "+", ", ".join(default)
    elif isinstance(default, tuple):
        default = ",".join(f"{each:g}" for each in default)
    elif option.parse is values.on_or_off and default is not None:
        default = "on" if default else "off"
    if default not in (None, "", ()) and option.parse is not values.switch:
        details["help"] += f" (default: {default})"
    parser.add_argument(f"--{option.flag}", default=argparse.SUPPRESS, **details)


def add_architecture(parser: argparse.ArgumentParser) -> None:
    """For a command that makes its own net. `settings_of` and `architecture_of` read them."""
    add_setting(parser, "arch", DEFAULT_PRESET.name, "the architecture")
    add_setting(parser, "accumulator_size", None, "FT width; else the architecture's")
    add_setting(parser, "factorizer", "on", "whether FT has its shared rows")


def settings_of(arguments: argparse.Namespace) -> Settings:
    return Settings.from_flags({flag: value for flag, value in vars(arguments).items() if flag in NAMES})


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    """For a command that passes it to `check_output`."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a checkpoint or a file of another kind, but never an input"
    )


def add_net(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--net", type=Path, required=True, metavar="FILE", help="a packed net or a checkpoint")
    add_setting(parser, "arch", None, "needed if no header, checkpoint or side file tells it; another is refused")


def asked_by(arguments: argparse.Namespace) -> Architecture | None:
    return architecture_spelled(arguments.arch) if arguments.arch else None


def net_of(arguments: argparse.Namespace) -> PackedNet:
    from cudatrainer.runs.loading import load_packed

    return load_packed(arguments.net, asked_by(arguments))


def net_inputs(arguments: argparse.Namespace) -> list[Path]:
    """All the files that --net and --arch stand for."""
    from cudatrainer.runs.neighbours import with_neighbours

    return [*(with_neighbours(arguments.net) if arguments.net else ()), *files_of(arguments.arch)]
