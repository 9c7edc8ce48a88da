"""Trains a network. Repeating a command continues its run."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_as_in_training
from cudatrainer.cli.signals import stopping_on_signals
from cudatrainer.settings import NAMES, OPTIONS, Kind, Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--name DIR] [--data PATH ...] [--config FILE.yaml] [options]"
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings by flag name; flags win")
    groups = {kind: parser.add_argument_group(*kind.value.split(": ")) for kind in Kind}
    for name, option in OPTIONS.items():
        add_as_in_training(groups[option.kind], name)


def run(arguments: argparse.Namespace) -> None:
    flags = {NAMES[flag]: value for flag, value in vars(arguments).items() if flag in NAMES}
    settings = Settings.from_config(arguments.config, **flags) if arguments.config else Settings(**flags)

    from cudatrainer.trainer import Trainer

    with Trainer(settings, _ranks=arguments.ranks) as trainer, stopping_on_signals(trainer.stop, arguments.ranks.leads):
        trainer.run()
