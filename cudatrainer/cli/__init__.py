"""The command line. Each command is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import atexit
import gc
import importlib
import io
import itertools
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from cudatrainer.errors import TrainerError, shortened
from cudatrainer.support.outputs import reserve_standard_descriptors
from cudatrainer.support.platforms import BROKEN_PIPE_STATUS, is_broken_pipe, own_arguments, prepare_streams
from cudatrainer.support.ranks import ALONE, Ranks, join_world
from cudatrainer.support.text import suggestion
from cudatrainer.support.version import __version__

# A module is imported only when its command is asked for, and imports numba only in `run`.
GROUPS = {
    "training": {
        "trainCudaNetwork": ("train", "train a network"),
        "sweep": ("sweep", "train and rank a grid of settings and seeds"),
    },
    "data": {
        "generateData": ("generate_data", "let an engine play itself, and keep the games as training data"),
        "relabelData": ("relabel_data", "give training data the scores of a net"),
        "convertData": ("convert_data", "convert training data between formats"),
        "shuffleData": ("shuffle_data", "merge and shuffle data of any size"),
        "dataStats": ("data_stats", "check and describe data"),
        "dumpData": ("dump_data", "print records as text"),
    },
    "nets": {
        "evalNet": ("eval_net", "print a net's evaluations of FENs"),
        "exportInference": ("export_inference", "write a C header that evaluates a net"),
        "printArch": ("print_arch", "print an architecture file to start from"),
        "convertCheckpoint": ("convert_checkpoint", "convert between checkpoints and nets; import bullet's"),
        "inspectCheckpoint": ("inspect_checkpoint", "describe and verify a checkpoint or a net"),
        "inspectNet": ("inspect_net", "diagnose a net"),
        "permuteNet": ("permute_net", "reorder a net so that the engine runs it faster"),
        "shell": ("shell", "try the nets of a folder at a prompt"),
    },
    "comparing": {
        "matchNets": ("match_nets", "let an engine play two nets against each other"),
        "compareRuns": ("compare_runs", "rank and compare runs"),
        "plotRuns": ("plot_runs", "plot the tables of runs"),
    },
    "this machine": {
        "selfTest": ("self_test", "check the installation and every kernel on this machine"),
        "benchmark": ("benchmark", "time each kernel, the step, the loader and validation"),
    },
    "as Caissa's tools spell them": {
        "plainTextToTrainingData": ("plain_text_to_training_data", "convertData for Caissa's text"),
        "pgnToTrainingData": ("pgn_to_training_data", "convertData for PGN"),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}
OWN_FLAGS = "-h", "--help", "--version"
USAGE_ERROR = 2


class UsageError(TrainerError):
    pass


class _StoreOnce(argparse.Action):
    """Stores a flag's value, and refuses a second one that would silently take its place."""

    _is_given = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if flag and self._is_given and getattr(namespace, self.dest) != value:
            parser.error(f"{flag} is given twice with different values, but takes only one")
        self._is_given = True
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, last_value_wins: bool = False, **options: Any) -> None:
        super().__init__(**options)
        if not last_value_wins:
            self.register("action", None, _StoreOnce)
        self._negative_number_matcher = re.compile(r"-\.?[0-9]")  # or -1,0,1 would be taken for a flag

    def refuse_unknown_flags(self, arguments: Sequence[str]) -> None:
        """Before argparse can blame a mistyped flag's value, or a required flag that seems to be missing."""
        known = self._option_string_actions
        for argument in itertools.takewhile("--".__ne__, arguments):
            flag = argument.partition("=")[0]
            if re.fullmatch(r"--?[A-Za-z][\w-]*", flag) and flag not in known:
                self.error(f"unrecognized arguments: {flag}{suggestion(flag, known)}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _dispatch(arguments: Sequence[str], ranks: Ranks) -> int | None:
    listings = (
        f"{title}:" + "".join(f"\n  {name:25}{summary}" for name, (_, summary) in group.items())
        for title, group in GROUPS.items()
    )
    parser = Parser(
        prog="cudatrainer",
        description="A trainer for the NNUE networks of chess engines.",
        epilog="\n\n".join(listings),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"cudatrainer {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    first = ["--help" if word == "help" else word for word in arguments[:1]]
    for word in first:
        if word not in (*COMMANDS, *OWN_FLAGS):
            parser.error(f"unknown command {word!r}{suggestion(word, [*COMMANDS, *OWN_FLAGS])}")
    name = parser.parse_args(first).command
    command = importlib.import_module(f"{__name__}.{COMMANDS[name][0]}")
    parser = Parser(
        prog=f"cudatrainer {name}",
        description=command.__doc__,
        allow_abbrev=False,
        last_value_wins=name == "trainCudaNetwork",  # scripts append their overrides to a common list of flags
    )
    parser.set_defaults(ranks=ranks)
    command.configure(parser)
    parser.refuse_unknown_flags(arguments[1:])
    return command.run(parser.parse_intermixed_args(arguments[1:]))


def main(arguments: Sequence[str] | None = None) -> int:
    arguments, ranks = own_arguments() if arguments is None else arguments, ALONE
    atexit.register(gc.freeze)  # or Python spends half a second on collecting numba's objects as it exits
    reserve_standard_descriptors()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, io.StringIO())
    prepare_streams()
    try:
        if "trainCudaNetwork" in arguments[:1]:
            ranks = join_world()  # first of all, so that any error can end the other ranks
        status = _dispatch(arguments, ranks) or 0
        sys.stdout.flush()
        return status
    except (TrainerError, OSError, MemoryError) as error:
        if is_broken_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
            return BROKEN_PIPE_STATUS
        ranks.fail(f"error: {'too little memory: ' * isinstance(error, MemoryError)}{shortened(str(error))}")
        return USAGE_ERROR if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        if ranks.count > 1:
            ranks.fail("error: interrupted")
        return 128 + signal.SIGINT
    except Exception:
        if ranks.count == 1:
            raise
        ranks.fail(traceback.format_exc().rstrip())
        return 1
