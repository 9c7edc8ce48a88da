"""The filters that are settings, against python-chess's view of each position."""

import math

import numpy as np
import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.board.records import DRAW, WHITE_WINS
from cudatrainer.dataset.filter_presets import NNUE_PYTORCH_SHARES, Filtering
from cudatrainer.dataset.importers.catalogue import FORMATS
from cudatrainer.dataset.importers.readers import read_entries
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.dataset.selection import FILTER_NAMES, expect, select
from cudatrainer.errors import TrainerError
from cudatrainer.settings import Settings
from tests.dataset.importers.games import plies_of, random_games
from tests.dataset.importers.writers import WRITERS

GAMES = random_games(3, 40)


@pytest.fixture(scope="module")
def entries():
    source = Source("games", [WRITERS["viri"](GAMES)])
    return np.concatenate([block.copy() for block in read_entries(FORMATS["viri"], source, Tally("games", "game"))])


def filters_of(**settings):
    return Filtering.of(Settings(**{"filters": "none"} | settings)).filters


def chances(entries, **settings):
    return expect(entries, filters_of(**settings), 1.0, np.zeros(len(FILTER_NAMES)))


def is_noisy(ply):
    return bool(ply.move.promotion) or ply.board.is_capture(ply.move)


def is_quiet(ply):
    return not is_noisy(ply) and not ply.board.is_check()


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({}, lambda ply: True),
        ({"min_ply": 16, "max_ply": 51}, lambda ply: 16 <= ply.board.ply() <= 51),
        ({"min_pieces": 5, "max_pieces": 28}, lambda ply: 5 <= len(ply.board.piece_map()) <= 28),
        ({"min_score": 10, "max_score": 25}, lambda ply: 10 <= abs(ply.score) <= 25),
        ({"skip_captures": True}, lambda ply: not is_noisy(ply)),
        ({"skip_in_check": True}, lambda ply: not ply.board.is_check()),
        ({"filters": "caissa"}, is_quiet),
        ({"filters": "caissa", "skip_in_check": False}, lambda ply: not is_noisy(ply)),
        (
            {"filters": "viriformat"},
            lambda ply: is_quiet(ply) and ply.board.ply() >= 16 and len(ply.board.piece_map()) >= 4,
        ),
    ],
)
def test_each_filter_keeps_what_it_says(entries, settings, passes):
    expected = np.array([passes(ply) for ply in plies_of(GAMES)])
    np.testing.assert_array_equal(chances(entries, **settings), expected)
    everything = select(entries, filters_of(), 1.0, 0)
    np.testing.assert_array_equal(select(entries, filters_of(**settings), 1.0, 7), everything[expected])


@pytest.mark.parametrize("settings", [{"random_skip": 0.7}, {"wdl_skip": True}, {"filters": "nnue-pytorch"}])
def test_the_random_filters_keep_the_share_that_is_expected(entries, settings):
    kept = np.mean([len(select(entries, filters_of(**settings), 1.0, key)) for key in range(50)])
    assert kept == pytest.approx(chances(entries, **settings).sum(), rel=0.02)
    assert kept < 0.5 * len(entries)


def test_nnue_pytorchs_model_of_the_result(entries):
    """At ply 64 its polynomials are the sums of their coefficients, and its pawn is 208."""
    entries = entries[:1].repeat(2)
    entries["fullmove"], entries["black_to_move"], entries["score"], entries["result"] = 33, 0, 208, [WHITE_WINS, DRAW]
    win, loss = (1 / (1 + math.exp((115.39177 - x) / (1.5 * 31.59493))) for x in (100, -100))
    np.testing.assert_allclose(chances(entries, wdl_skip=True), [win, 1 - win - loss])
    np.testing.assert_allclose(NNUE_PYTORCH_SHARES[::8], [0, 0.4, 1, 1, 0.75])


def test_an_empty_range_is_refused():
    with pytest.raises(TrainerError, match="--minPly 16 is above --maxPly 10"):
        filters_of(filters="viriformat", max_ply=10)
