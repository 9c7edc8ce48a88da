"""Reorders a net's accumulator pairs so that the engine's sparse L1 skips more groups. No output changes."""

import argparse
import sys
from pathlib import Path

import numpy as np

from cudatrainer.analysis.output import aligned_lines
from cudatrainer.cli.options import add_device, add_net, add_overwrite, checked, net_inputs, net_of
from cudatrainer.errors import TrainerError
from cudatrainer.formats import net_files
from cudatrainer.formats.exchange import layout_of
from cudatrainer.nets.reshaping import take_neurons
from cudatrainer.runs.tables import TEST_FENS
from cudatrainer.support import values
from cudatrainer.support.log import log

HELD_OUT_ONE_IN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA", help="training data: folders or files")
    add_net(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="(default: <net>-permuted, with the suffix of its kind)"
    )
    parser.add_argument(
        "--maxPositions",
        type=checked(values.count(HELD_OUT_ONE_IN)),
        default=200_000,
        metavar="N",
        help=f"positions to read; one in {HELD_OUT_ONE_IN} is held out to judge the result (default: %(default)s)",
    )
    add_device(parser, "cpu")
    add_overwrite(parser)


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.analysis.permutation import Activity, find_orders
    from cudatrainer.analysis.positions import draw_positions
    from cudatrainer.board.fen import parse_fens
    from cudatrainer.dataset.features import make_examples
    from cudatrainer.dataset.files import DataSet
    from cudatrainer.device import open_device
    from cudatrainer.runs.export import Output
    from cudatrainer.training.scoring import Evaluator

    source, data = arguments.net, DataSet(arguments.data)
    net = net_of(arguments)
    if len(net.architecture.dense) == 1:
        raise TrainerError(f"{source}: {net.architecture.name} has one dense layer, and no sparse L1 to speed up")
    # An engine that reads format 14 must be able to load the result too.
    layout, is_net = net.architecture.layout, layout_of(source, net.architecture) == "pnn"
    container = (
        net_files.identify(source, net.architecture).container if is_net and layout.container.tells_kind else None
    )
    out = arguments.out or source.with_name(f"{source.stem}-permuted{layout.suffix}")
    output = Output(out, [*net_inputs(arguments), *data.files], arguments.overwrite)
    output.guard_net(net.architecture)
    records = draw_positions(data, arguments.maxPositions)
    held_out = len(records) // HELD_OUT_ONE_IN
    if not held_out:
        raise TrainerError(f"{data}: only {len(records)} distinct position(s); it takes at least {HELD_OUT_ONE_IN}")

    with open_device(arguments.device, arguments.threads)[0] as device:
        fitted = Activity.of(net, make_examples(records[held_out:], net.architecture))
        unseen = Activity.of(net, make_examples(records[:held_out], net.architecture))
        orders = find_orders(fitted)
        result = take_neurons(net, orders["swapped"])
        probes = make_examples(np.concatenate([records, parse_fens(TEST_FENS)]), net.architecture)
        before, after = (Evaluator(device, each).raw_outputs(probes) for each in (net, result))
    if changed := np.count_nonzero(before != after):
        raise TrainerError(f"{out}: not saved: the permuted net's output differs on {changed:,} positions")
    written = output.write_net(result, container=container)

    header = ["order", f"live groups, {held_out:,} held out", f"{len(records) - held_out:,} fitted"]
    rows = [[name, *(f"{each.live_share(order):.2%}" for each in (unseen, fitted))] for name, order in orders.items()]
    print(*aligned_lines([header, *rows]), sep="\n", flush=True)
    if unseen.live_share(orders["swapped"]) > unseen.live_share(orders["original"]):
        log.warning("the new order is worse on the held-out positions; keep the original, or fit on more positions")
    print(
        f"Wrote {' and '.join(map(str, written))}; its output is identical on {len(before):,} positions",
        file=sys.stderr,
    )
