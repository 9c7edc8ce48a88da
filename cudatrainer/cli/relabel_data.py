"""Gives training data the scores of a net, in the data's own units. The order, the games and the moves stay."""

import argparse
import importlib.util
from contextlib import ExitStack, closing
from pathlib import Path

from cudatrainer.cli.data_options import add_inputs_and_output
from cudatrainer.cli.options import add_device, add_net, add_overwrite, checked, net_inputs, net_of
from cudatrainer.errors import TrainerError
from cudatrainer.support import values


def configure(parser: argparse.ArgumentParser) -> None:
    add_net(parser)
    add_inputs_and_output(parser)
    share, factor = checked(values.number(0, 1)), checked(values.number(0, 1000, above=True))
    parser.add_argument("--blend", type=share, default=1.0, metavar="X", help="the net's share of a score (default: 1)")
    parser.add_argument("--factor", type=factor, metavar="X", help="multiplies the net's evals; otherwise it is fitted")
    parser.add_argument(
        "--syzygy", type=Path, action="append", metavar="DIR", help="correct the results from these tablebases"
    )
    add_device(parser, "auto")
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.dataset.exporters.output import Output
    from cudatrainer.dataset.importers.input_files import identify, list_files
    from cudatrainer.device import open_device
    from cudatrainer.experiments.relabel import Relabeller, Relabelling

    if arguments.syzygy and not importlib.util.find_spec("chess"):
        raise TrainerError("--syzygy needs python-chess; install the extra cudatrainer[pgn]")
    files, output = list_files(arguments.inputs), Output(arguments.out, arguments.to)
    output.check([*(path for path, _ in files), *net_inputs(arguments)], arguments.overwrite)
    if not (inputs := identify(files, arguments.format)):
        raise TrainerError(f"{', '.join(map(str, arguments.inputs))}: no training data there")
    output.require_fit_for(inputs)
    job, net = Relabelling(arguments.blend, arguments.factor), net_of(arguments)
    with ExitStack() as stack:
        if arguments.syzygy:
            from cudatrainer.experiments.tablebases import Tablebases

            job = job._replace(correct_results=stack.enter_context(closing(Tablebases(arguments.syzygy))).correct)
        device = stack.enter_context(open_device(arguments.device, arguments.threads)[0])
        summary = Relabeller(device, net, output, job).run(inputs)
    print(f"device: {device.label}\nfactor for the net's evals: {summary.factor:g}")
    if summary.correlation is not None:
        print(f"their correlation with the old scores: {summary.correlation:.3f}")
    print(*(f"{subject}: {count}" for subject, count in summary.counts.items()), *output.report(), sep="\n")
