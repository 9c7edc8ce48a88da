import math

import numpy as np
import pytest

from cudatrainer.experiments.elo import PAIR_SCORES, Standing, elo_of, score_of
from cudatrainer.experiments.sprt import LOGISTIC, NORMALIZED, Sprt


def chances(elo):
    """Of a pair's five outcomes."""
    shift = 2 * (score_of(elo) - 0.5)
    return np.array([0.1, 0.2 - shift, 0.4, 0.2 + shift, 0.1])


def test_the_interval_holds_the_true_elo_in_19_matches_of_20():
    matches = np.random.default_rng(1).multinomial(200, chances(30), 4000)
    intervals = np.array([Standing(pairs=list(pairs)).interval() for pairs in matches])
    assert np.mean((intervals[:, 0] < 30) & (intervals[:, 1] > 30)) == pytest.approx(0.95, abs=0.012)


def normalized(shares):
    mean = shares @ PAIR_SCORES
    return (mean - 0.5) / math.sqrt(2 * shares @ (PAIR_SCORES - mean) ** 2) * 800 / math.log(10)


@pytest.mark.parametrize("model", [LOGISTIC, NORMALIZED])
@pytest.mark.parametrize("true", [0, 1])
def test_the_sprt_errs_no_more_often_than_it_says(model, true):
    random, errors, shares = np.random.default_rng(2), 0, chances(60 * true)
    sprt = Sprt(0, 60 if model == LOGISTIC else normalized(chances(60)), model)
    for _ in range(200):
        counts = np.eye(5, dtype=int)[random.choice(5, 1000, p=shares)].cumsum(axis=0)[3::4]
        errors += next(found for found in map(sprt.accepted, counts) if found is not None) != true
    assert 2 <= errors <= 16


# The ratios are those that fishtest's LLRcalc gives.
@pytest.mark.parametrize(
    ("pairs", "sprt", "ratio"),
    [
        ([0, 2, 5, 15, 28], Sprt(0, 5, LOGISTIC), 0.7140),
        ([0, 2, 5, 15, 28], Sprt(0, 50, LOGISTIC), 6.6793),
        ([0, 2, 5, 15, 28], Sprt(0, 50, NORMALIZED), 7.4616),
        ([39, 2226, 31451, 2412, 40], Sprt(0, 2, LOGISTIC), -1.6893),
        ([39, 2226, 31451, 2412, 40], Sprt(0, 2, NORMALIZED), 2.9369),
        ([150, 1100, 2500, 1000, 140], Sprt(-1.75, 0.25, LOGISTIC), -1.7070),
        ([150, 1100, 2500, 1000, 140], Sprt(-1.75, 0.25, NORMALIZED), -1.0745),
        ([0, 0, 3, 9, 0], Sprt(0, 100, LOGISTIC), 2.9622),
        ([0, 0, 3, 9, 0], Sprt(0, 100, NORMALIZED), 2.1179),
    ],
)
def test_the_ratio_is_fishtests(pairs, sprt, ratio):
    assert sprt.log_likelihood_ratio(pairs) == pytest.approx(ratio, abs=1e-3)


@pytest.mark.parametrize("bounds", [(0, 5), (-100, 300), (-500, 500), (-500, -400)])
def test_a_one_sided_match_is_decided_under_any_bounds(bounds):
    assert Sprt(*bounds).accepted([9000, 0, 300, 0, 0]) == 0 and Sprt(*bounds).accepted([0, 0, 0, 0, 9000]) == 1
    assert math.isfinite(Sprt(*bounds).log_likelihood_ratio([0, 0, 9000, 0, 0]))


def test_a_clean_sweep_has_a_lower_bound():
    standing = Standing(pairs=[0, 0, 0, 0, 10])
    assert elo_of(standing.score) == math.inf and 200 < standing.interval()[0] < 500
    assert elo_of(0) == -math.inf and elo_of(10 / 11) == pytest.approx(400)
