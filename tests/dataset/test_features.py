import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.board.fen import format_fen, parse_fens
from cudatrainer.board.records import BLACK_WINS, DRAW, RECORD, UNKNOWN, WHITE_WINS, as_words, find_faults
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.filters import SkipRules, filter_and_shuffle
from cudatrainer.dataset.output_buckets import output_bucket_draw
from cudatrainer.nets.presets import CAISSA_15, PRESETS
from tests.dataset.positions import KEPT, records_of
from tests.support import GOLDEN, golden_evals, read_table


def lists_of(examples):
    return [
        tuple(tuple(sorted(side[side != CAISSA_15.topology.ft.padding].tolist())) for side in pair)
        for pair in examples.features
    ]


def test_records_decode_to_the_golden_table():
    records = np.fromfile(GOLDEN / "records.dat", RECORD)
    decoded = [[format_fen(r), *(str(r[name]) for name in ("score", "result", "tablebase"))] for r in records]
    assert decoded == [list(row.values()) for row in read_table(GOLDEN / "records.tsv")]
    assert not find_faults(as_words(records)).any()
    np.testing.assert_array_equal(parse_fens(row[0] for row in decoded)[:, :3], as_words(records)[:, :3])


def test_features_and_output_buckets_are_the_golden_ones():
    rows, examples = golden_evals()
    assert lists_of(examples) == [tuple(tuple(map(int, row[s].split(","))) for s in ("us", "them")) for row in rows]
    assert examples.output_buckets.tolist() == [int(row["variant"]) for row in rows]


EXPECTED = 1 / (1 + 10 ** (-200 / 400))
WEIGHT = 0.7 * math.exp(-30 / 120)


@pytest.mark.parametrize(
    ("result", "tablebase", "target"),
    [
        (WHITE_WINS, UNKNOWN, 1 + WEIGHT * (EXPECTED - 1)),
        (DRAW, UNKNOWN, 0.5 + WEIGHT * (EXPECTED - 0.5)),
        (BLACK_WINS, UNKNOWN, WEIGHT * EXPECTED),
        (UNKNOWN, UNKNOWN, EXPECTED),
        (WHITE_WINS, DRAW, 0.5),
        (UNKNOWN, BLACK_WINS, 0),
    ],
)
def test_targets_are_for_the_side_to_move(result, tablebase, target):
    for side, expected in (("w", target), ("b", 1 - target)):
        records = records_of(KEPT.replace(" w ", f" {side} "), score=200, result=result, tablebase=tablebase)
        assert make_examples(records, CAISSA_15, Labelling(score_weight=0.7)).targets[0] == pytest.approx(
            expected, abs=1e-6
        )


def test_positions_without_pawns_take_four_symmetries_evenly():
    images = ["7k/8/8/8/8/1r6/8/KN6", "KN6/8/1r6/8/8/8/8/7k", "7k/8/8/8/8/8/N1r5/K7", "k7/8/8/8/8/8/5r1N/7K"]
    found = Counter(lists_of(make_examples(records_of(images[0] + " w", 4000), CAISSA_15, Labelling(symmetries=True))))
    expected = Counter(1000 * lists_of(make_examples(parse_fens(f"{fen} w" for fen in images), CAISSA_15, Labelling())))
    assert dict(found) == pytest.approx(dict(expected), abs=100)
    assert len(set(lists_of(make_examples(records_of(KEPT, 100), CAISSA_15, Labelling(symmetries=True))))) == 1


@pytest.mark.parametrize(
    ("fen", "shares"),
    [
        (KEPT, {4: 0.2, 5: 0.8}),
        (KEPT.replace("2n1b3", "2n5"), {4: 0.8, 5: 0.2}),
        ("k7/8/8/8/8/8/8/K7 w", {0: 1}),
        ("rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w", {7: 1}),
    ],
)
def test_bucket_leak_takes_the_output_bucket_of_one_piece_more_or_fewer(fen, shares):
    output_buckets = make_examples(records_of(fen, 20000), CAISSA_15, Labelling(bucket_leak=0.4)).output_buckets
    assert {v: n / 20000 for v, n in Counter(output_buckets.tolist()).items()} == pytest.approx(shares, abs=0.01)


def test_format_17_splits_each_output_bucket_by_whether_there_is_a_queen():
    rows, examples = golden_evals(PRESETS["caissa-17"])
    expected = [2 * int(row["variant"]) + ("q" in row["fen"].split()[0].lower()) for row in rows]
    assert examples.output_buckets.tolist() == expected and {0, 1} == {output_bucket % 2 for output_bucket in expected}


def test_an_unmirrored_king_map_leaves_the_files_as_they_are():
    architecture = replace(CAISSA_15, pieces=replace(CAISSA_15.pieces, king_map=(0,) * 6 + (1,) * 58))
    us, them = make_examples(parse_fens(["k7/8/8/8/8/8/7P/6K1 w"]), architecture).features[0, :, :3].tolist()
    assert sorted(us) == [768 + 15, 768 + 5 * 64 + 6, 768 + 11 * 64 + 56]
    assert sorted(them) == [5 * 64 + 0, 6 * 64 + 55, 11 * 64 + 62]


@pytest.mark.parametrize(
    ("frozen", "shares"),
    [((), {9: 0.2, 11: 0.8}), ((8, 10), {9: 0.2, 11: 0.8}), ((9,), {11: 0.8}), ((11,), {9: 0.2}), ((9, 11), {})],
)
def test_a_leak_keeps_the_queen_bit_and_what_lands_on_a_frozen_variant_is_dropped(frozen, shares):
    records = records_of(KEPT.replace("2n1b3", "2n1q3"), 20000)
    architecture = PRESETS["caissa-17"]
    rules = SkipRules.of()._replace(
        keep_by_material=output_bucket_draw(architecture.output_bucket_table, 0.4, frozen).keep_chances
    )
    kept = filter_and_shuffle(records, rules, 1)[0]
    output_buckets = make_examples(
        kept, architecture, Labelling(bucket_leak=0.4, key=2, frozen_variants=frozen)
    ).output_buckets
    assert {v: n / 20000 for v, n in Counter(output_buckets.tolist()).items()} == pytest.approx(shares, abs=0.01)
