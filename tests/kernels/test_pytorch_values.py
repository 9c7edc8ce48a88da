"""The passes, losses, rules and schedules against PyTorch's stored values, and those against PyTorch."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cudatrainer import Settings
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples
from cudatrainer.nets.model import SLOW
from cudatrainer.optimizers import LOOKAHEAD_STEPS
from cudatrainer.training.objective import optimizer_of
from cudatrainer.training.schedule import learning_rate
from tests.kernels import pytorch_values
from tests.kernels.pytorch_values import GRADIENT_CASES, POSITIONS, RATE, RULES, SCHEDULERS, rule_case, sketches

STORED = json.loads(pytorch_values.STORED.read_text())


def assert_close(found, expected, limit):
    assert found.keys() == expected.keys()
    for name in found:
        assert reference.relative_error(np.array(found[name]), np.array(expected[name])) < limit, name


@pytest.mark.parametrize("case", GRADIENT_CASES)
def test_the_gradients_are_autograds(device, case):
    architecture, flags, _ = GRADIENT_CASES[case]
    examples, recipe = random_examples(architecture, POSITIONS), optimizer_of(Settings(**flags))
    harness = Harness(device, lively_model(architecture), [examples], recipe)
    harness.train(1)
    assert_close(sketches(harness.first_gradients()), STORED[case], GRADIENT_LIMIT)


@pytest.mark.parametrize("rule", RULES)
def test_the_references_rule_moves_the_weights_as_torch_optim_does(rule):
    """test_devices.py holds the kernels against the reference, under each rule."""
    recipe, start, steps = rule_case(rule)
    model = replace(start, extras={SLOW: start.weights})
    for t, gradients in enumerate(steps, 1):
        layers = start.architecture.topology.layers
        stepped = (reference.step(model, layer, gradients, RATE, recipe, POSITIONS) for layer in layers)
        weights, firsts, seconds = (
            {k: v for own in each for k, v in own.items()} for each in zip(*stepped, strict=True)
        )
        extras = model.extras if t % LOOKAHEAD_STEPS else {SLOW: weights}
        moments = {"first_moments": firsts, "second_moments": seconds, "steps": dict.fromkeys(model.steps, t)}
        model = replace(model, weights=weights, extras=extras, **moments)
    assert_close(sketches({name: each - start.weights[name] for name, each in weights.items()}), STORED[rule], 1e-4)


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_schedule_is_torchs(schedule):
    settings = Settings(lr=RATE, end_lr=1e-5, lr_schedule=schedule, lr_step="6K", lr_gamma=0.3, training_length="20K")
    found = [learning_rate(settings, 1000 * iteration, iteration, 0) for iteration in range(21)]
    assert found == pytest.approx(STORED["rates"][schedule])


def test_the_stored_values_are_pytorchs():
    pytest.importorskip("torch", reason="PyTorch is too large for the test extra; .ci/run installs it")
    computed = pytorch_values.computed()
    assert computed.keys() == STORED.keys()
    for case, values in computed.items():
        assert_close(values, STORED[case], 1e-4)
