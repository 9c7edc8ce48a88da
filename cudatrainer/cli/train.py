"""Trains a network. Repeating a command continues its run."""

import argparse
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cudatrainer.cli.options import add_as_in_training
from cudatrainer.settings import NAMES, OPTIONS, Kind, Settings

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
SHOW_CURSOR = b"\x1b[?25h"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--name DIR] [--data PATH ...] [--config FILE.yaml] [options]"
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings by flag name; flags win")
    groups = {kind: parser.add_argument_group(*kind.value.split(": ")) for kind in Kind}
    for name, option in OPTIONS.items():
        add_as_in_training(groups[option.kind], name)


def _exit_at_once(number: int, _: object) -> None:
    with suppress(OSError):
        os.write(1, SHOW_CURSOR * os.isatty(1))  # the progress bar hides it
    os._exit(128 + number)


def _stop_on_signals(stop: Callable[[], None], says_so: bool) -> None:
    def first(number: int, _: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, _exit_at_once)
        stop()
        if says_so:
            with suppress(OSError):
                os.write(2, b"\nFinishing the iteration and saving; a second signal exits at once\n")

    for number in STOP_SIGNALS:
        signal.signal(number, first)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # not under nohup
        signal.signal(signal.SIGHUP, lambda *_: stop())


def run(arguments: argparse.Namespace) -> None:
    flags = {NAMES[flag]: value for flag, value in vars(arguments).items() if flag in NAMES}
    settings = Settings.from_config(arguments.config, **flags) if arguments.config else Settings(**flags)

    from cudatrainer.trainer import Trainer

    with Trainer(settings, _ranks=arguments.ranks) as trainer:
        handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGHUP)}
        _stop_on_signals(trainer.stop, says_so=arguments.ranks.leads)
        try:
            trainer.run()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
