"""The kernels of each device, through the code that training uses."""

import hashlib

import numpy as np
import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT, check_catch_up, check_kernels, check_steps
from cudatrainer.diagnostics.rig import Rig, lively_model, random_examples
from cudatrainer.evaluation import Evaluator
from cudatrainer.formats.pnn import write_net
from cudatrainer.model import LayerState, pack, quantize
from kernels.common import Layers, Shape
from tests.formula_net import SHA256, formula_net
from tests.support import GOLDEN, command, golden_evals, sample_examples


def failures(checks):
    checks = list(checks)
    assert checks
    return [check for check in checks if not check.passed]


@pytest.mark.parametrize(
    ("shape", "positions"),
    [
        (Shape(32), 1),
        (Shape(96), 129),
        (Shape(64, buckets=3, variants=16), 700),
        (Shape(32, buckets=1, variants=1), 5000),  # every spill slab, and segments of several chunks
        (Shape(1568, buckets=1, variants=2), 150),  # more than one panel of L1
    ],
    ids=str,
)
def test_kernels_match_the_reference(device, shape, positions):
    model, examples = lively_model(shape), random_examples(shape, positions)
    assert failures(check_kernels(Rig(device, model, [examples]), model, examples)) == []


def test_kernels_match_the_reference_at_full_width_on_real_positions(device):
    model, examples = lively_model(Shape()), sample_examples(1000, bucket_leak=0.5)
    assert failures(check_kernels(Rig(device, model, [examples]), model, examples)) == []


def test_steps_repeat_and_match_the_cpu(device):
    model, batches = lively_model(Shape(64)), [sample_examples(600), random_examples(Shape(64), 600)]
    with CpuDevice(threads=3) as peer:
        assert failures(check_steps(Rig(device, model, batches), model, batches, peer)) == []


def test_idle_rows_catch_up_with_the_bits_of_dense_adamw(device):
    assert check_catch_up(device, 200).error == 0


def test_idle_rows_wait_until_the_iteration_ends(device):
    shape = Shape(32, buckets=2, variants=1)
    batches = [random_examples(shape, 4, seed) for seed in (1, 2)]
    rig = Rig(device, model := lively_model(shape), batches)
    rig.enqueue(2)
    moved = (rig.network.read_model().ft.weights != model.ft.weights).any(axis=2)[0, : shape.inputs]
    assert np.flatnonzero(moved).tolist() == np.union1d(*(batch.features for batch in batches))[:-1].tolist()
    rig.network.finish()
    assert (rig.network.read_model().ft.weights != model.ft.weights).any(axis=2).all()


def test_the_longest_lists_and_the_most_rows_fit_a_plan(device):
    """Every slot of a bucket has 32 pieces, spread so evenly that every row is used and most lists need filling up."""
    shape, count = Shape(32, buckets=1, variants=1), 500
    others = np.setdiff1d(np.arange(768), 320 + np.arange(64))
    features = np.dstack([np.full((count, 2, 1), 320), np.resize(others, (count, 2, 31))]).astype(np.uint16)
    model, examples = lively_model(shape), random_examples(shape, count)._replace(features=features)
    assert failures(check_kernels(Rig(device, model, [examples]), model, examples)) == []


def gradients_and_expected(device, model, examples):
    rig = Rig(device, model, [examples])
    rig.train(1)
    expected = reference.backward(reference.forward([layer.weights for layer in model], examples), examples)
    return rig.first_gradients(), expected.gradients


def test_gradients_hold_on_a_net_that_has_learnt_most_of_its_batch_by_heart(device):
    examples = sample_examples(2100)
    with CpuDevice(2) as trainer:
        rig = Rig(trainer, lively_model(Shape(32)), [examples.part(slice(2048))])
        rig.train(400, rate=3e-3)
        model = Layers(*(LayerState.untrained(layer.weights) for layer in rig.network.read_model()))
    misses = np.abs(reference.forward([layer.weights for layer in model], examples).scores - examples.targets)
    assert misses.max() > 50 * np.median(misses)
    assert max(map(reference.relative_error, *gradients_and_expected(device, model, examples))) < GRADIENT_LIMIT


def test_an_outlier_does_not_drown_the_other_rows(device):
    """AdamW scales each weight's gradient by itself, so a small one needs its digits too."""
    model, examples = lively_model(Shape(32)), sample_examples(600)
    examples.targets[:] = reference.forward([layer.weights for layer in model], examples).scores + 1e-3
    examples.targets[0] += 100
    found, expected = (layers[0][0, : Shape().inputs] for layers in gradients_and_expected(device, model, examples))
    others = np.setdiff1d(np.arange(Shape().inputs), examples.features[0])
    assert reference.relative_error(found[others], expected[others]) < GRADIENT_LIMIT


def test_errors_that_are_all_zero_give_gradients_of_zero(device):
    model = lively_model(Shape(32))
    model.l1.weights[:, -1] = -64
    found, _ = gradients_and_expected(device, model, sample_examples(300))
    assert not found[0].any() and not found[1].any()


def test_weights_stop_at_their_clips(device):
    model = lively_model(Shape(32))
    rig = Rig(device, model, [sample_examples(300)])
    rig.train(1, rate=100)
    ft, *dense = (np.abs(layer.weights) for layer in rig.network.read_model())
    assert (ft[0, :-769].max(), ft[0, -769:-1].max(), ft[0, -1].max()) == (6, np.float32(0.99), 6)
    assert [layer[:, :-1].max() for layer in dense] == list(np.float32(reference.WEIGHT_CLIPS[1:]))
    assert [layer[:, -1].max() for layer in dense] == [64] * 3


def test_accumulators_wrap_as_in_the_engine(device):
    net, examples = pack(lively_model(Shape(32))), sample_examples(200)
    net.ft[:] = np.random.default_rng(1).choice([-32768, -32700, -90, 90, 32700, 32767], net.ft.shape)
    np.testing.assert_array_equal(Evaluator(device, net).raw_outputs(examples), reference.engine(net, examples))


def test_the_formula_net_gives_the_golden_outputs(device_name, tmp_path):
    write_net(tmp_path / "formula.pnn", formula_net())
    assert hashlib.sha256((tmp_path / "formula.pnn").read_bytes()).hexdigest() == SHA256
    flags = "--net", tmp_path / "formula.pnn", "--fens", GOLDEN / "evals.tsv", "--device", device_name
    expected = ["\t".join(list(row.values())[:4]) for row in golden_evals()[0]]
    assert command("evalNet", *flags).out.splitlines() == ["fen\tvariant\traw\teval", *expected]


def test_halves_round_away_from_zero():
    values = np.array([0.5, 1.5, 2.5, np.nextafter(np.float32(0.5), 0), 8388607.5], np.float32)
    assert quantize(values, 1).tolist() == (-quantize(-values, 1)).tolist() == [1, 2, 3, 0, 8388608]
