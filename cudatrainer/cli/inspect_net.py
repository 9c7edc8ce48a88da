"""Diagnoses a net from its weights and, with --data, from what it does on positions. --out draws FT weights."""

import argparse
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.analysis.output import Section
from cudatrainer.cli.options import add_device, add_net, add_overwrite, checked, net_inputs, net_of
from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import PackedNet
from cudatrainer.support import values
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.log import log
from cudatrainer.support.outputs import check_output
from cudatrainer.support.text import printable
from kernels.limits import MAX_BUCKETS, MAX_WIDTH

if TYPE_CHECKING:
    from cudatrainer.dataset.features import Examples

CASTLED_SQUARE = 1  # b1, which is g1 on a mirrored board
MOST_NEURONS = 64


def _neurons(text: str) -> list[int]:
    neurons = list(map(values.integer(0, MAX_WIDTH - 1), text.split(",")))
    if len(neurons) > MOST_NEURONS:
        raise ValueError(f"at most {MOST_NEURONS} neurons")
    return neurons


def configure(parser: argparse.ArgumentParser) -> None:
    add_net(parser)
    parser.add_argument("--data", type=Path, action="extend", nargs="+", metavar="PATH", help="files or folders")
    parser.add_argument(
        "--maxPositions", type=checked(values.count()), default=100_000, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.png", help="the picture; also .svg")
    parser.add_argument(
        "--neurons", type=checked(_neurons), metavar="N,...", help="FT columns to draw; otherwise the 8 that vary most"
    )
    parser.add_argument(
        "--bucket",
        type=checked(values.integer(0, MAX_BUCKETS - 1)),
        metavar="N",
        help="the king bucket to draw, in Caissa's nets 4 * rank + file (default: that of a king on b1)",
    )
    add_device(parser, "cpu")
    add_overwrite(parser)


def _picture(net: PackedNet, arguments: argparse.Namespace) -> bytes:
    from cudatrainer.analysis.drawing import render, styled
    from cudatrainer.analysis.weight_boards import boards_figure

    width = net.architecture.width
    if arguments.neurons and max(arguments.neurons) >= width:
        raise TrainerError(f"--neurons {max(arguments.neurons)}: the neurons of {arguments.net} are 0 to {width - 1}")
    buckets = net.architecture.topology.ft.buckets
    bucket = net.architecture.pieces.king_map[CASTLED_SQUARE] if arguments.bucket is None else arguments.bucket
    if bucket >= buckets:
        raise TrainerError(f"--bucket {bucket}: the king buckets of {arguments.net} are 0 to {buckets - 1}")
    with styled():
        figure = boards_figure(net, printable(arguments.net.name), bucket, arguments.neurons)
        return render(figure, arguments.out.suffix)


def _on_data(net: PackedNet, arguments: argparse.Namespace) -> tuple["Examples", list[Section]]:
    """The positions that it has drawn, and the findings on them."""
    from cudatrainer.analysis.diagnosis import Census, error_section
    from cudatrainer.analysis.positions import SEED, draw_positions
    from cudatrainer.dataset.features import make_examples
    from cudatrainer.dataset.files import DataSet
    from cudatrainer.dataset.filters import SkipRules, filter_and_shuffle
    from cudatrainer.device import open_device
    from cudatrainer.training.scoring import Evaluator

    records = draw_positions(DataSet(arguments.data), arguments.maxPositions)
    trainable = make_examples(filter_and_shuffle(records, SkipRules.of(), SEED)[0], net.architecture)
    with open_device(arguments.device, arguments.threads)[0] as device:
        raw = Evaluator(device, net).raw_outputs(trainable)
    examples = make_examples(records, net.architecture)
    return examples, [*Census(net, examples).sections(), error_section(raw, trainable, net.architecture)]


def _headroom_sections(net: PackedNet, examples: "Examples", positions: str) -> list[Section]:
    from cudatrainer.analysis.diagnosis import accumulator_bounds, headroom_section, sum_section
    from cudatrainer.nets.sums import first_overflow, reaches

    accumulator, *sums = found = reaches(net, examples.features, examples.output_buckets)
    if wrapping := first_overflow(found):
        log.warning(f"{wrapping.overflow} on {positions}, so the engine misjudges some positions")
    ranges = {"any position (bound)": accumulator_bounds(net), positions: (accumulator.lowest, accumulator.highest)}
    return [headroom_section(accumulator, ranges), sum_section(sums, positions)]


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.analysis import diagnosis
    from cudatrainer.dataset.listing import list_any
    from cudatrainer.runs.probes import built_in_probes

    if arguments.out:
        data = (file for place in arguments.data or () for file in list_any(place, None))
        check_output(arguments.out, chain(net_inputs(arguments), data), (".png", ".svg"), overwrite=arguments.overwrite)
    elif arguments.neurons or arguments.bucket is not None:
        raise TrainerError("--neurons and --bucket choose what the picture shows; they need --out")
    net = net_of(arguments)
    picture = _picture(net, arguments) if arguments.out else None
    examples, findings = _on_data(net, arguments) if arguments.data else (built_in_probes(net.architecture), [])
    headroom = _headroom_sections(net, examples, "the data" if arguments.data else "the built-in positions")
    if picture:
        with atomic_write(arguments.out) as file:
            file.write(picture)
    dead = [diagnosis.dead_section(net)] if len(net.architecture.dense) > 1 else []
    print(diagnosis.weight_section(net), *dead, *headroom, *findings, sep="\n\n")
