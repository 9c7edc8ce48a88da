"""Converts training data into one file: shuffled records of Caissa's, or the format of another trainer."""

import argparse

from cudatrainer.cli.data_options import add_conversion, add_inputs_and_output, convert_and_report


def configure(parser: argparse.ArgumentParser) -> None:
    add_inputs_and_output(parser)
    add_conversion(parser)


def run(arguments: argparse.Namespace) -> None:
    convert_and_report(arguments, arguments.inputs, arguments.out, arguments.format, arguments.to)
