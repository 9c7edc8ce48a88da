"""The float64 reference judges the kernels, so it is checked first: by finite differences and Caissa's values."""

from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import Check
from cudatrainer.diagnostics.harness import lively_model, random_examples, small_architecture
from cudatrainer.nets.model import Model, unpack
from cudatrainer.optimizers import OptimizerSettings
from tests.drawn_architectures import drawn
from tests.formula_net import formula_net
from tests.own_architectures import STACKS
from tests.support import golden_evals

SMALL = small_architecture(32, buckets=2, output_buckets=3)
SQUARED, NNUE_PYTORCH = (2, 1, 0), (2.5, 0.5, 0.8)
CASES = {"squared": (SMALL, SQUARED), "nnue-pytorch": (SMALL, NNUE_PYTORCH)}
CASES |= {name: (architecture, SQUARED) for name, architecture in STACKS.items()}
CASES |= {f"drawn-{front}": (drawn(front, 0), SQUARED) for front in range(8)}


@pytest.mark.parametrize(("architecture", "kind"), CASES.values(), ids=CASES)
def test_gradients_match_finite_differences(architecture, kind):
    model, examples, step = lively_model(architecture), random_examples(architecture, 40), 1e-8
    gradients = reference.backward(reference.forward(model, examples, quantized=False), examples, kind).gradients
    for seed, (name, gradient) in enumerate(gradients.items()):
        direction = np.random.default_rng(seed).normal(size=gradient.shape)
        moved = (
            replace(model, weights=model.weights | {name: model.weights[name] + h * direction}) for h in (step, -step)
        )
        ahead, behind = (reference.loss(each, examples, False, kind) for each in moved)
        assert np.vdot(gradient, direction) == pytest.approx((ahead - behind) / (2 * step), rel=1e-4), name


def test_scores_match_the_golden_values():
    (rows, examples), net = golden_evals(), formula_net()
    assert reference.engine(net, examples).tolist() == [int(row["raw"]) for row in rows]
    scores = reference.forward(unpack(net), examples).scores
    np.testing.assert_allclose(scores, [float(row["float_score"]) for row in rows], rtol=0, atol=1e-7)


def test_the_first_adamw_step_moves_by_the_rate_then_decays_and_clips():
    model, l2 = Model.untrained(SMALL, {}), SMALL.topology.dense_layers[1]
    for tensor in l2.tensors:
        model.weights[tensor.name][..., :2] = 0.5, 1.98
    gradients = {tensor.name: np.resize([3.0, -2.0], tensor.shape) for tensor in l2.tensors}
    weights, first, second = (
        [arrays[tensor.name][0, 0, :2] for tensor in l2.tensors]
        for arrays in reference.step(model, l2, gradients, 0.1, OptimizerSettings(decays={"L2 weights": 0.01}))
    )
    np.testing.assert_allclose(weights, [[0.3995, 127 / 64], [0.4, 2.08]], rtol=1e-6)
    np.testing.assert_allclose([first[0], second[0]], [[0.3, -0.2], [0.009, 0.004]])


@pytest.mark.parametrize("errors", [[np.nan, 0.0], [1e-9, np.nan]])
def test_a_nan_fails_a_check_wherever_it_comes(errors):
    assert not Check("kernel", "subject", reference.worst(errors), 1e-3).passed
