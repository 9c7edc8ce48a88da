import math

import numpy as np
import pytest

from cudatrainer.board.records import BLACK_WINS, DRAW, WHITE_WINS
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import TARGET_SHARES, SkipRules, filter_and_shuffle, keep_as_nnue_pytorch
from cudatrainer.settings import Settings
from cudatrainer.training.data import TrainingData
from tests.dataset.positions import KEPT, records_of
from tests.support import SAMPLE

COUNT = 40000
OPENING = "r3k2r/pppp1ppp/2n1b3/8/8/2N1B3/PPPPPPPP/R3K2R w - - 0 {}"  # 25 pieces


def by_pieces(count):
    return ((count - 22) / 30) ** 2


@pytest.mark.parametrize(
    ("fen", "fields", "rules", "skipped"),
    [
        (KEPT, {}, {}, 0),
        (KEPT, {"score": 32000}, {}, 1),
        (KEPT, {"score": -32768}, {}, 1),
        (KEPT, {"score": 31999, "result": DRAW}, {}, 0),
        (KEPT, {"score": 2001, "result": WHITE_WINS}, {}, 1),
        (KEPT, {"score": -2001, "result": BLACK_WINS}, {}, 1),
        (KEPT, {"score": 2000, "result": WHITE_WINS}, {}, 0),
        (KEPT, {"score": 2001, "result": BLACK_WINS}, {}, 0),
        (KEPT, {"score": -800, "result": BLACK_WINS}, {"decisive_skip": True}, 0.5),
        (KEPT, {"score": 1900, "result": WHITE_WINS}, {"decisive_skip": True}, 0.75),
        (KEPT, {"score": 800, "result": DRAW}, {"decisive_skip": True}, 0),
        (KEPT.replace("0 30", "40 30"), {}, {}, math.sqrt(0.4)),
        (KEPT.replace("0 30", "100 30"), {}, {}, 1),
        (KEPT.replace("0 30", "40 30"), {}, {"hmc_skip_from_20": True}, 0.25),
        (KEPT.replace("0 30", "20 30"), {}, {"hmc_skip_from_20": True}, 0),
        (OPENING.format(12), {}, {}, 1),
        (OPENING.format(13), {}, {}, by_pieces(25)),
        (OPENING.format(12).replace("2n1b3", "2n5"), {}, {}, by_pieces(24)),
        ("k7/8/8/8/8/8/P7/K7 w - - 0 60", {}, {}, 1),
        ("kb6/8/8/8/8/8/8/K1B5 w - - 0 60", {}, {}, 1),
        ("kb6/8/8/8/8/8/8/KB6 w - - 0 60", {}, {}, by_pieces(4)),
        ("k7/8/8/8/8/8/8/K1B1B3 w - - 0 60", {}, {}, by_pieces(4)),
        ("k7/8/8/8/8/8/PP6/K1R5 w - - 0 60", {}, {}, 1),
        ("kq6/p7/8/8/8/8/8/7K w - - 0 60", {}, {}, 1),
        ("kq6/8/8/8/8/8/P7/7K w - - 0 60", {}, {}, by_pieces(4)),
    ],
)
def test_each_rule_skips_its_share(fen, fields, rules, skipped):
    accepted, invalid = filter_and_shuffle(records_of(fen, COUNT, **fields), SkipRules.of(**rules), 1)
    assert len(invalid) == 0
    assert 1 - len(accepted) / COUNT == pytest.approx(skipped, abs=4 * math.sqrt(skipped * (1 - skipped) / COUNT))


def test_piece_count_target_reaches_its_shares():
    data = TrainingData(Settings(piece_count_target=True, validation_positions=1), DataSet([SAMPLE]), None)
    pieces = np.bitwise_count(data.draw("test", 200000)[:, 0].view(np.uint64))
    shares = np.bincount(pieces // 2, minlength=17) / len(pieces)
    np.testing.assert_allclose(shares, TARGET_SHARES / TARGET_SHARES.sum(), atol=0.003)
    assert data.keep_by_piece_count.max() == data.keep_by_piece_count[0] == 1


def test_nnue_pytorch_keeps_a_fortieth_of_the_most_over_represented_piece_count():
    by_pieces, shares = np.array([0, 1000, 100, 1, 50]), np.array([1, 1, 0.5, 1, 0])
    assert keep_as_nnue_pytorch(by_pieces, shares) == pytest.approx([1, 0.025, 0.125, 1, 0])
