"""Checks training data and prints the table `topic item value share`. Exits with 1 if any is invalid."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli.options import add_as_in_training, add_setting, checked, settings_of
from cudatrainer.errors import TrainerError
from cudatrainer.nets.presets import DEFAULT_PRESET
from cudatrainer.settings import FILTER_OPTIONS, architecture_of, score_scales_of
from cudatrainer.support import values

if TYPE_CHECKING:
    from cudatrainer.dataset.statistics import Statistics

Rows = Iterator[tuple[str, object, object, str]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="files or folders, as for training")
    parser.add_argument("--sample", type=checked(values.count()), metavar="N", help="only N records, evenly spread")
    add_setting(parser, "arch", DEFAULT_PRESET.name, "whose king buckets and output buckets to count")
    rules = parser.add_argument_group("as for trainCudaNetwork")
    for name in ("data_format", "score_scale", *FILTER_OPTIONS):
        add_as_in_training(rules, name)


def _counts(topic: str, counts: Iterable[tuple[object, float]], total: int) -> Rows:
    return ((topic, item, round(count), f"{count / max(total, 1):.2%}") for item, count in counts)


def _rows(found: "Statistics") -> Rows:
    from cudatrainer.board.records import BLACK_WINS, DRAW, UNKNOWN, WHITE_WINS
    from cudatrainer.dataset.statistics import SCORE_EDGES

    valid, invalid = found.valid, found.invalid.total()
    yield from _counts("records", [("valid", valid), ("invalid", invalid)], valid + invalid)
    yield from (("invalid records", path, count, "") for path, count in found.invalid.items() if count)
    names = {WHITE_WINS: "White wins", DRAW: "draw", BLACK_WINS: "Black wins", UNKNOWN: "unknown"}
    for topic, counts in (("result", found.results), ("tablebase result", found.tablebase)):
        yield from _counts(topic, ((name, counts[code]) for code, name in names.items()), valid)
    ranges = [f"{low} to {high - 1}" for low, high in zip([0, *SCORE_EDGES], SCORE_EDGES, strict=False)]
    yield from _counts("score magnitude", zip([*ranges, "not a score"], found.scores, strict=True), valid)
    yield from _counts("pieces", list(enumerate(found.pieces.tolist()))[2:], valid)
    yield from _counts("king bucket", enumerate(found.buckets), 2 * valid)
    yield from _counts("variant", enumerate(found.output_buckets), valid)
    skipped = found.skipped_by_rule()
    yield from _counts("skip rule", [*skipped.items(), ("kept", valid - sum(skipped.values()))], valid)
    repeats = max(valid - found.distinct.count(), 0)
    yield from _counts("duplicates", [("estimated" if found.distinct.halvings else "counted", repeats)], valid)
    yield "score scale", "fitted", found.outcomes.fit_scale() or "unknown", ""
    in_order = found.files_in_game_order()
    yield "order", "looks shuffled", "unknown" if in_order is None else "no" if in_order else "yes", ""
    yield from (("order", "in game order", path, "") for path in in_order or [])


def run(arguments: argparse.Namespace) -> None:
    from cudatrainer.dataset.calibration import calibrate
    from cudatrainer.dataset.files import DataSet
    from cudatrainer.dataset.filter_presets import Filtering
    from cudatrainer.dataset.mix import Mix
    from cudatrainer.dataset.score_scale import CAISSAS_CURVE
    from cudatrainer.dataset.statistics import Statistics

    settings = settings_of(arguments).changed(data=arguments.paths)
    filtering, data = Filtering.of(settings), DataSet(arguments.paths, settings.data_format)
    scales = calibrate(data, score_scales_of(settings)[0], False, CAISSAS_CURVE, kept={}).scales
    found = Statistics(Mix(data, filtering, scales), architecture_of(settings))
    found.gather(arguments.sample)
    print("topic\titem\tvalue\tshare")
    is_counted = not arguments.sample and not all(file.format.has_records for file in data.members)
    print(f"data\tfiles\t{len(data.files)}\t\ndata\trecords\t{found.valid if is_counted else data.records}\t")
    for row in _rows(found):
        print(*row, sep="\t")
    if damaged := +found.invalid:
        others = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
        raise TrainerError(f"{next(iter(damaged))}{others}: invalid records: {damaged.total()}")
