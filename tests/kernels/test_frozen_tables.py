"""A frozen table costs no work, and the others train beside it as they would have."""

import numpy as np
import pytest

from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples
from cudatrainer.diagnostics.profile import profile_step
from cudatrainer.diagnostics.reference import relative_error
from cudatrainer.nets.presets import PRESETS
from cudatrainer.optimizers import OptimizerSettings

NET = PRESETS["stockfish-19"].with_width(32)
OF_FT = {"prepare_ft_gradient", "schedule_rows", "update_ft"}
OF_THE_LISTED = {"count_threats", "schedule_threat_rows", "update_threats"}


def freezing(*tables):
    layers = (layer for layer in NET.topology.layers if layer.name.split()[0] in tables)
    return OptimizerSettings(rates={tensor.name: 0 for layer in layers for tensor in layer.tensors})


@pytest.mark.parametrize("tables", [["FT"], ["TI"], ["FT", "PP"], ["TI", "PP"]], ids="+".join)
def test_the_others_get_their_gradients(device, tables):
    model, examples, recipe = lively_model(NET), random_examples(NET, 700), freezing(*tables)
    whole, partial = Harness(device, model, [examples]), Harness(device, model, [examples], recipe)
    whole.train(1)
    partial.train(1)
    expected, found, after = whole.first_gradients(), partial.first_gradients(), partial.network.read_model()
    for name, gradient in found.items():
        if name in recipe.rates:
            assert not gradient.any() and np.array_equal(after.weights[name], model.weights[name]), name
        else:
            assert gradient.any() and relative_error(gradient, expected[name]) < GRADIENT_LIMIT, name
    assert {name for name, steps in after.steps.items() if not steps} == {
        name for name in after.steps if name.split()[0] in tables
    }


@pytest.mark.parametrize("device_name", ["cpu"])
@pytest.mark.parametrize(
    ("tables", "left"),
    [
        (["FT"], OF_THE_LISTED | {"sum_psqt_gradient"}),
        (["TI", "PP"], OF_FT | {"sum_psqt_gradient"}),
        (["FT", "TI", "PP"], set()),
    ],
)
def test_their_launchers_do_not_run(device, tables, left):
    times = profile_step(device, lively_model(NET), [random_examples(NET, 50)], 1, freezing(*tables))
    assert {time.kernel for time in times} & {*OF_FT, *OF_THE_LISTED, "sum_psqt_gradient"} == left
