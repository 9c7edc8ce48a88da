"""What the commands that run an engine share."""

import argparse
import importlib.util
import os
import shutil
from contextlib import suppress
from pathlib import Path

from cudatrainer.cli.options import checked
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.experiments.game_rules import Adjudication, streak
from cudatrainer.settings import SEED
from cudatrainer.support import values
from cudatrainer.support.platforms import split_command

NODES = 5000


def add_option(
    parser: argparse.ArgumentParser, flag: str, parse: values.Parser, default: object, metavar: str, help: str
) -> None:
    help += " (default: %(default)s)" if default is not None else ""
    parser.add_argument(f"--{flag}", type=checked(parse), default=default, metavar=metavar, help=help)


def add_uci_option(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    assignment = checked(values.matching(r"[^=\s][^=\r\n]*=[^\r\n]*", "NAME=VALUE"))
    parser.add_argument(f"--{flag}", type=assignment, action="append", default=[], metavar="NAME=VALUE", help=help)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", required=True, metavar="COMMAND", help="a UCI engine, with any arguments in quotes")
    add_option(parser, "netOption", str, "EvalFile", "NAME", "its option that takes a net file")
    add_uci_option(parser, "option", "another UCI option")
    add_option(parser, "nodes", values.count(1, 10**10), None, "N", f"a move (default: {NODES})")
    add_option(parser, "depth", values.integer(1, 255), None, "N", "a move, in place of --nodes")


def add_games(parser: argparse.ArgumentParser, usual: Adjudication) -> None:
    parser.add_argument("--openings", type=Path, metavar="FILE", help="a .pgn, or FENs or EPDs; else random moves")
    add_option(parser, "winAt", streak, usual.win, "SCORE,PLIES", "a side that leads by so much for so long has won")
    add_option(
        parser, "drawAt", streak, usual.draw, "SCORE,PLIES,FROM", "so level for so long, from that ply on, is a draw"
    )
    add_option(parser, "seed", SEED, 1, "N", "decides the openings")
    add_option(parser, "concurrency", values.integer(1, 512), None, "N", "games at once; otherwise one for each core")
    add_option(
        parser,
        "timeout",
        values.number(0, 1e6, above=True),
        60,
        "SECONDS",
        "after which a silent engine counts as hung",
    )


def check_usage(arguments: argparse.Namespace) -> None:
    if not importlib.util.find_spec("chess"):
        raise TrainerError("playing games needs python-chess; install the extra cudatrainer[pgn]")
    if len(limits := [f"--{flag}" for flag in ("nodes", "depth", "tc") if getattr(arguments, flag, None)]) > 1:
        raise TrainerError(f"{' and '.join(limits)} each limit a search; use one of them")


def engine_command(text: str, flag: str = "--engine") -> list[str]:
    """A program's path may hold spaces, so the text is split only if it names no program as it stands."""
    words = [text]
    if not shutil.which(text) and not os.path.exists(text):
        with suppress(ValueError):  # a lone quote
            words = [os.path.expanduser(word) for word in split_command(text)] or words
    if not shutil.which(words[0]):
        hint = f"; did you mean ./{text}?" if shutil.which(f"./{words[0]}") else ""
        raise TrainerError(f"{flag} {text}: there is no such program, or it may not be run{hint}")
    return words


def files_of_command(command: list[str]) -> list[Path]:
    """The program, and any scripts among its arguments."""
    return [Path(shutil.which(command[0]) or command[0]), *(Path(word) for word in command[1:] if os.path.isfile(word))]


def check_net(net: Path) -> None:
    with file_errors(net, "read the net"):
        if not net.stat().st_size or not net.is_file() or net.suffix.lower() == ".ckpt":
            raise TrainerError(f"{net}: expected a net as the engine loads it, such as a run's .pnn")
