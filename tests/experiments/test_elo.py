import math

import numpy as np
import pytest

from cudatrainer.experiments.elo import Hypotheses, Standing, elo_of, score_of


def chances(elo):
    """Of a pair's five outcomes."""
    shift = 2 * (score_of(elo) - 0.5)
    return np.array([0.1, 0.2 - shift, 0.4, 0.2 + shift, 0.1])


def test_the_interval_holds_the_true_elo_in_19_matches_of_20():
    matches = np.random.default_rng(1).multinomial(200, chances(30), 4000)
    intervals = np.array([Standing(pairs=list(pairs)).interval() for pairs in matches])
    assert np.mean((intervals[:, 0] < 30) & (intervals[:, 1] > 30)) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize("elo", [0, 60])
def test_the_sprt_errs_no_more_often_than_it_says(elo):
    random, errors = np.random.default_rng(2), 0
    for _ in range(200):
        standing, accepted = Standing(), None
        for outcome in random.choice(5, 2000, p=chances(elo)):
            standing.add(outcome // 2, outcome - outcome // 2)
            if (accepted := standing.accepted(Hypotheses(0, 60))) is not None:
                break
        errors += accepted != elo
    assert 2 <= errors <= 16


def test_a_clean_sweep_has_a_lower_bound():
    standing = Standing(pairs=[0, 0, 0, 0, 10])
    assert elo_of(standing.score) == math.inf and 200 < standing.interval()[0] < 500
    assert elo_of(0) == -math.inf and elo_of(10 / 11) == pytest.approx(400)
