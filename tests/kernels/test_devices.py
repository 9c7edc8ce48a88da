"""The kernels of each device, through the code that training uses."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import (
    GRADIENT_LIMIT,
    UNUSUAL,
    check_catch_up,
    check_kernels,
    check_steps,
    check_unusual_recipe,
)
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.diagnostics.reference import stacked
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import Model, pack, quantize
from cudatrainer.nets.presets import CAISSA_15
from cudatrainer.optimizers import RULES, OptimizerSettings
from cudatrainer.training.scoring import Evaluator
from kernels.formulas import Loss, f32
from kernels.links import Link
from kernels.spec import Dense, Quantization
from tests.formula_net import SHA256, formula_net
from tests.own_architectures import OTHERS
from tests.support import GOLDEN, assert_same_model, caissa, command, golden_evals, sample_examples


def failures(checks):
    checks = list(checks)
    assert checks
    return [check for check in checks if not check.passed]


@pytest.mark.parametrize(
    ("architecture", "positions"),
    [
        (caissa(32), 1),
        (caissa(96), 129),
        (small_architecture(64, buckets=3, output_buckets=16), 700),
        (small_architecture(32, buckets=1, output_buckets=1), 5000),  # every spill slab, and segments of several chunks
        (small_architecture(1568, buckets=1, output_buckets=2), 150),  # more than one panel of L1
    ],
    ids=lambda value: str(value).partition(",")[0],
)
@pytest.mark.quick
def test_kernels_match_the_reference(device, architecture, positions):
    model, examples = lively_model(architecture), random_examples(architecture, positions)
    assert failures(check_kernels(Harness(device, model, [examples]), model, examples)) == []


@pytest.mark.parametrize(("width", "positions"), [(32, 9), (160, 700)])
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_nets_kernels_match_the_reference(device, name, width, positions):
    architecture = OTHERS[name].with_width(width)
    model, examples = lively_model(architecture), random_examples(architecture, positions)
    assert failures(check_kernels(Harness(device, model, [examples]), model, examples)) == []


def test_caissas_kernels_take_other_scales_activations_and_king_maps(device):
    """The factorizer is off, too."""
    unit, pieces = 255 * 255 / 1024, CAISSA_15.pieces
    architecture = replace(
        caissa(32),
        pieces=replace(pieces, king_map=(0, 1) * 32, weights=replace(pieces.weights, clip=0.5)),
        dense=(
            Dense("L1", 16, Quantization("int8", 32, 3), Quantization("int32", 32 * unit, 8)),
            Dense(
                "L2",
                32,
                Quantization("int16", 128, 2),
                Quantization("int32", 128 * unit, 4),
                (Link(0, 0, 16, "CReLU"),),
            ),
            Dense(
                "L3",
                1,
                Quantization("int16", 1000, 3),
                Quantization("int32", 1000 * unit, 2),
                (Link(1, 0, 32, "SCReLU"),),
            ),
        ),
    ).with_factorizer(False)
    model, examples = lively_model(architecture), sample_examples(300, architecture=architecture)
    assert failures(check_kernels(Harness(device, model, [examples]), model, examples)) == []


@pytest.mark.parametrize("name", ["bullet-simple", "flat-mirrored"])
def test_a_burst_trains_as_its_batches_would_one_by_one(device, name):
    model, examples = lively_model(OTHERS[name]), sample_examples(300, 0.5, OTHERS[name])
    harness, states = Harness(device, model, [examples]), []
    for bursts in ([3], [1, 1, 1]):
        harness.network.load(model)
        for steps in bursts:
            harness.enqueue(steps)
        harness.network.finish()
        states.append(harness.network.read_model())
    assert_same_model(*states)


def test_kernels_match_the_reference_at_full_width_on_real_positions(device):
    """Few king buckets spare the reference's time. test_cuda.py trains the whole table on both devices."""
    architecture = small_architecture(CAISSA_15.width, buckets=4, output_buckets=8)
    model, examples = lively_model(architecture), sample_examples(1000, bucket_leak=0.5, architecture=architecture)
    assert failures(check_kernels(Harness(device, model, [examples]), model, examples)) == []


@pytest.mark.quick
def test_steps_repeat_and_match_the_cpu(device):
    model, batches = lively_model(caissa(64)), [sample_examples(600), random_examples(caissa(64), 600)]
    with CpuDevice(threads=3) as peer:
        assert failures(check_steps(Harness(device, model, batches), model, batches, peer)) == []


@pytest.mark.parametrize(
    ("like", "steps"), [(CAISSA_15, 200), (OTHERS["bullet-buckets"], 70)], ids=["rounded", "floats"]
)
def test_idle_rows_catch_up_with_the_bits_of_dense_adamw(device, like, steps):
    assert check_catch_up(device, steps, like).error == 0


def test_idle_rows_catch_up_with_rangers_slow_weights(device):
    assert check_catch_up(device, 25, recipe=UNUSUAL).error == 0


@pytest.mark.parametrize("name", ["caissa-15", "caissa-12", "bullet-simple", "bullet-multilayer"])
def test_ranger_a_power_loss_and_the_average_match_the_reference(device, name):
    assert failures(check_unusual_recipe(device, OTHERS.get(name, caissa(32)), 40)) == []


@pytest.mark.parametrize("power", [1, 3])
def test_bullets_adamw_and_a_power_of_the_plain_error_match_the_reference(device, power):
    recipe = OptimizerSettings(RULES["bullet-adamw"], Loss(f32(power)))
    model, examples = lively_model(caissa(32)), sample_examples(100)
    assert failures(check_kernels(Harness(device, model, [examples], recipe), model, examples)) == []


def test_idle_rows_wait_until_the_iteration_ends(device):
    architecture = small_architecture(32, buckets=2, output_buckets=1)
    batches = [random_examples(architecture, 4, seed) for seed in (1, 2)]
    harness = Harness(device, model := lively_model(architecture), batches)
    harness.enqueue(2)

    def moved():
        return (harness.network.read_model().weights["FT weights"] != model.weights["FT weights"]).any(axis=2)[0]

    assert np.flatnonzero(moved()).tolist() == np.union1d(*(batch.features for batch in batches))[:-1].tolist()
    harness.network.finish()
    assert moved().all()


def test_the_longest_lists_and_the_most_rows_fit_a_plan(device):
    """Every slot of a bucket has 32 pieces, spread so evenly that every row is used and most lists need filling up."""
    architecture, count = small_architecture(32, buckets=1, output_buckets=1), 500
    others = np.setdiff1d(np.arange(768), 320 + np.arange(64))
    features = np.dstack([np.full((count, 2, 1), 320), np.resize(others, (count, 2, 31))]).astype(np.uint16)
    model, examples = lively_model(architecture), random_examples(architecture, count)._replace(features=features)
    assert failures(check_kernels(Harness(device, model, [examples]), model, examples)) == []


def gradients_and_expected(device, model, examples):
    harness = Harness(device, model, [examples])
    harness.train(1)
    expected = reference.backward(reference.forward(model, examples), examples)
    return harness.first_gradients(), expected.gradients


def test_gradients_hold_on_a_net_that_has_learnt_most_of_its_batch_by_heart(device):
    examples = sample_examples(2100)
    with CpuDevice(2) as trainer:
        harness = Harness(trainer, lively_model(caissa(32)), [examples.part(slice(2048))])
        harness.train(400, rate=3e-3)
        model = Model.untrained(caissa(32), harness.network.read_model().weights)
    misses = np.abs(reference.forward(model, examples).scores - examples.targets)
    assert misses.max() > 50 * np.median(misses)
    found, expected = gradients_and_expected(device, model, examples)
    for layer in model.architecture.topology.layers:
        assert reference.relative_error(stacked(found, layer), stacked(expected, layer)) < GRADIENT_LIMIT


def test_an_outlier_does_not_drown_the_other_rows(device):
    """AdamW scales each weight's gradient by itself, so a small one needs its digits too."""
    model, examples = lively_model(caissa(32)), sample_examples(600)
    examples.targets[:] = reference.forward(model, examples).scores + 1e-3
    examples.targets[0] += 100
    found, expected = (each["FT weights"][0] for each in gradients_and_expected(device, model, examples))
    others = np.setdiff1d(np.arange(CAISSA_15.topology.ft.rows), examples.features[0])
    assert reference.relative_error(found[others], expected[others]) < GRADIENT_LIMIT


def test_errors_that_are_all_zero_give_gradients_of_zero(device):
    model = lively_model(caissa(32))
    model.weights["L1 biases"][:] = -64
    found, _ = gradients_and_expected(device, model, sample_examples(300))
    assert not any(found[name].any() for name in ("FT weights", "factorizer", "FT biases", "L1 weights", "L1 biases"))


def test_weights_stop_at_their_clips(device):
    model = lively_model(caissa(32))
    harness = Harness(device, model, [sample_examples(300)])
    harness.train(1, rate=100)
    largest = [np.abs(values).max() for values in harness.network.read_model().weights.values()]
    assert largest == list(np.float32([6, 0.99, 6, 127 / 64, 64, 127 / 64, 64, 32767 * 255 * 255 / 512 / 262144, 64]))


def test_accumulators_wrap_as_in_the_engine(device):
    net, examples = pack(lively_model(caissa(32))), sample_examples(200)
    for integers in (net["FT weights"], net["FT biases"]):
        integers[:] = np.random.default_rng(1).choice([-32768, -32700, -90, 90, 32700, 32767], integers.shape)
    np.testing.assert_array_equal(Evaluator(device, net).raw_outputs(examples), reference.engine(net, examples))


@pytest.mark.quick
def test_the_formula_net_gives_the_golden_outputs(device_name, tmp_path):
    write_net(tmp_path / "formula.pnn", formula_net())
    assert hashlib.sha256((tmp_path / "formula.pnn").read_bytes()).hexdigest() == SHA256
    flags = "--net", tmp_path / "formula.pnn", "--fens", GOLDEN / "evals.tsv", "--device", device_name
    expected = ["\t".join(list(row.values())[:4]) for row in golden_evals()[0]]
    assert command("evalNet", *flags).out.splitlines() == ["fen\tvariant\traw\teval", *expected]


def test_halves_round_away_from_zero():
    values = np.array([0.5, 1.5, 2.5, np.nextafter(np.float32(0.5), 0), 8388607.5], np.float32)
    assert quantize(values, 1).tolist() == (-quantize(-values, 1)).tolist() == [1, 2, 3, 0, 8388608]
