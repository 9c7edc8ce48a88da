"""The float64 reference judges the kernels, so it is checked first: by finite differences and Caissa's values."""

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.rig import lively_model, random_examples
from cudatrainer.model import LayerState, unpack
from kernels.common import Shape
from tests.formula_net import formula_net
from tests.support import golden_evals

SHAPE = Shape(width=32, buckets=2, variants=3)
PARTS = {
    "FT buckets": (0, slice(0, -769)),
    "factorizer": (0, slice(-769, -1)),
    **{f"L{n} weights": (n, slice(0, -1)) for n in (1, 2, 3)},
    **{f"{name} biases": (n, slice(-1, None)) for n, name in enumerate(("FT", "L1", "L2", "L3"))},
}


@pytest.mark.parametrize("part", PARTS)
def test_gradients_match_finite_differences(part):
    (number, rows), examples, step = PARTS[part], random_examples(SHAPE, 40), 1e-8
    weights = [layer.weights.astype(np.float64) for layer in lively_model(SHAPE)]
    gradient = reference.backward(reference.forward(weights, examples, quantized=False), examples).gradients[number]
    for seed in range(3):
        direction = np.zeros(gradient.shape)
        direction[:, rows] = np.random.default_rng(seed).normal(size=direction[:, rows].shape)
        ahead, behind = (
            reference.loss(
                [*weights[:number], weights[number] + h * direction, *weights[number + 1 :]], examples, False
            )
            for h in (step, -step)
        )
        assert np.vdot(gradient, direction) == pytest.approx((ahead - behind) / (2 * step), rel=1e-4)


def test_scores_match_the_golden_values():
    (rows, examples), net = golden_evals(), formula_net()
    assert reference.engine(net, examples).tolist() == [int(row["raw"]) for row in rows]
    scores = reference.forward([layer.weights for layer in unpack(net)], examples).scores
    np.testing.assert_allclose(scores, [float(row["float_score"]) for row in rows], rtol=0, atol=1e-7)


def test_the_first_adamw_step_moves_by_the_rate_then_decays_and_clips():
    state = LayerState.untrained(np.array([[[0.5, 1.98], [0.5, 1.98]]], np.float32))
    weights, first, second = reference.adamw(1, state, np.array([[[3.0, -2.0]] * 2]), rate=0.1, decay=0.01)
    np.testing.assert_allclose(weights[0], [[0.3995, 127 / 64], [0.4, 2.08]], rtol=1e-6)
    np.testing.assert_allclose([first[0, 0], second[0, 0]], [[0.3, -0.2], [0.009, 0.004]])
