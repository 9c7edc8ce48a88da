"""A clip stops a value from moving out. It does not cut one that was loaded beyond it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.nets.model import SLOW, check_fits
from cudatrainer.nets.presets import PRESETS
from cudatrainer.optimizers import USUAL, OptimizerSettings, as_trained
from tests.support import assert_same_tensors, eval_net, read_table, train

INPUTS = Path(__file__).with_name("inputs")
SMALL = small_architecture(32, buckets=2, output_buckets=2)


def test_a_net_beyond_its_clips_keeps_its_evals(tmp_path):
    expected = INPUTS / "beyond-clip.bin.expected.tsv"
    train(tmp_path / "run", net=INPUTS / "beyond-clip.bin", arch="bullet-simple", LR=1e-9, endLR=1e-9, iterations=1)
    found = eval_net(tmp_path / "run/run.bin", fens=expected)
    assert [row["eval"] for row in found] == [row["eval"] for row in read_table(expected)]


def test_a_value_beyond_its_clip_moves_only_inwards(device):
    model, examples = lively_model(SMALL), random_examples(SMALL, 64)
    model.weights["L1 weights"][:, ::2, ::2] = -128 / 64  # int8 holds it, and the clip is 127 / 64
    model.weights["factorizer"][0, ::16], model.weights["factorizer"][0, 1::16] = 1.1, -1.1
    harness = Harness(device, model, [examples], recipe := OptimizerSettings(ft_decay=0))
    harness.train(1, rate := 2**-8)
    after, gradients = harness.network.read_model().weights, harness.first_gradients()
    exact = reference.backward(reference.forward(model, examples), examples).gradients
    for name, layer, clip in (("factorizer", 0, 0.99), ("L1 weights", 1, 127 / 64)):
        assert reference.relative_error(gradients[name], exact[name]) < GRADIENT_LIMIT
        before = model.weights[name]
        expected = reference.step(model, SMALL.topology.layers[layer], gradients, rate, recipe)
        pushed_out, pulled_in = ((np.abs(before) > clip) & (sign * gradients[name] * before > 1e-5) for sign in (-1, 1))
        assert pushed_out.any() and pulled_in.any()
        np.testing.assert_array_equal(after[name][pushed_out], before[pushed_out])
        np.testing.assert_allclose(np.abs(after[name][pulled_in]), np.abs(before[pulled_in]) - rate, atol=1e-5)
        np.testing.assert_allclose(after[name], expected[0][name], atol=1e-6)


def test_a_lowered_clip_holds_at_once_for_all_that_is_trained():
    model, clips = lively_model(SMALL), dict.fromkeys(["FT weights", "L1 weights", "L2 weights"], 0.125)
    model.extras[SLOW] = model.weights
    recipe = OptimizerSettings(clips=clips, rates={"L2 weights": 0}, trains_ft=False, frozen_variants=(1,))
    expected = model.weights | {"L1 weights": model.weights["L1 weights"].copy()}
    expected["L1 weights"][0] = expected["L1 weights"][0].clip(-0.125, 0.125)
    assert np.abs(model.weights["L1 weights"][0]).max() > 0.125
    for arrays in ((found := as_trained(model, recipe)).weights, found.extras[SLOW]):
        assert_same_tensors(arrays, expected)


def test_a_value_is_cut_only_where_its_type_could_not_hold_it(warnings):
    model = lively_model(PRESETS["bullet-multilayer"].with_width(32))
    model.weights["L1 weights"][0, 0, :2] = 3, -2
    model.weights["FT weights"][0, 0, :2] = 128, 100
    weights = as_trained(model, USUAL).weights
    assert np.rint(64 * weights["L1 weights"][0, 0, :2]).tolist() == [127, -128]
    assert weights["FT weights"][0, 0, :2].tolist() == [pytest.approx(32767 / 255 - 0.99, abs=0.002), 100]
    assert [line.split(" are ")[0] for line in warnings] == ["1 of the FT weights", "1 of the L1 weights"]
    weights["factorizer"][:] = 0.99  # as far as training can take it
    check_fits(model.architecture.topology, weights, Path("net.bin"))


@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_lone_layer_far_beyond_its_clip_passes_back_the_whole_gradient(device, is_rounded):
    architecture = replace(small_architecture(32, 2, 1, like=PRESETS["bullet-buckets"]), is_rounded=is_rounded)
    model, examples = lively_model(architecture), random_examples(architecture, 64)
    model.weights["L1 weights"][0, [3, 35]] = [[12], [-12]]
    harness = Harness(device, model, [examples])
    harness.train(1)
    exact = reference.backward(reference.forward(model, examples), examples).gradients["FT weights"]
    assert reference.relative_error(harness.first_gradients()["FT weights"], exact) < GRADIENT_LIMIT
