"""Every engine's net trains, with the right gradients, and goes on from its own file."""

from dataclasses import replace

import pytest

from cudatrainer import load_net
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import check_kernels
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.optimizers import USUAL
from cudatrainer.runs.tables import TEST_FENS
from tests.engines.formula_nets import FILES, architecture_of
from tests.kernels.test_drawn import away_from_kinks
from tests.support import (
    SAMPLE,
    assert_refused,
    assert_same_state,
    command,
    read_table,
    succeed,
    train,
    train_arguments,
)

pytestmark = pytest.mark.long
pytest.importorskip("xopen", reason="xopen is not installed")

ENGINES = [pytest.param(each, marks=() if each == "viridithas" else pytest.mark.slow) for each in FILES]
SHORT = {"recipe": "caissa", "LR": 3e-3, "validationPositions": 2048, "startLambda": 1, "endLambda": 1}


def failed_checks(device, architecture, penalty):
    """The penalty must be a good part of FT's gradient, or leaving it out would pass."""
    model = lively_model(architecture)
    examples, input_cost = away_from_kinks(model, 100), penalty / (2 * architecture.topology.neurons)
    passed = reference.forward(model, examples)
    plain, penalised = (reference.backward(passed, examples, input_cost=each).gradients for each in (0, input_cost))
    assert not penalty or reference.relative_error(plain["FT weights"], penalised["FT weights"]) > 0.05
    harness = Harness(device, model, [examples], replace(USUAL, input_cost=input_cost))
    return [check for check in check_kernels(harness, model, examples) if not check.passed]


@pytest.mark.parametrize("engine", ENGINES)
def test_its_gradients_are_the_references(engine):
    architecture = architecture_of(engine, 32)
    with CpuDevice(threads=2) as device:
        assert failed_checks(device, architecture, 0.2 * (len(architecture.dense) > 1)) == []


@pytest.mark.cuda
@pytest.mark.parametrize(("engine", "is_rounded", "penalty"), [("halogen", True, 1e4), ("integral", False, 0.2)])
def test_so_are_cudas_even_where_the_penalty_outweighs_the_loss(engine, is_rounded, penalty):
    from cudatrainer.device.cuda import CudaDevice

    with CudaDevice(0, 1) as device:
        assert failed_checks(device, replace(architecture_of(engine, 32), is_rounded=is_rounded), penalty) == []


def test_the_references_penalty_is_that_of_the_mean_input():
    model = lively_model(replace(architecture_of("hobbes", 8), is_rounded=False))
    examples, biases = away_from_kinks(model, 20), model.weights["FT biases"]
    passed = reference.forward(model, examples)
    without, penalised = (reference.backward(passed, examples, input_cost=each).gradients for each in (0, 1 / 8))
    sums = []
    for step in (2**-14, -(2**-13)):
        biases += step
        sums.append(reference.forward(model, examples).inputs[0].mean(axis=1).sum())
    assert (penalised["FT biases"] - without["FT biases"]).sum() == pytest.approx((sums[0] - sums[1]) * 2**13, 1e-2)


@pytest.mark.parametrize("engine", ENGINES)
def test_it_learns_and_its_file_can_be_tuned_and_permuted(tmp_path, engine):
    arch, run = FILES[engine], tmp_path / "run"
    train(run, arch=arch, trainingLength="120K", LR=None, positionsPerIteration="10K", validationPositions=2048)
    assert float(read_table(run / "run-results.tsv")[-1]["val_rmse"]) < 0.2  # a net of zeros has 0.28

    (alone := tmp_path / "theirs.nnue").write_bytes((run / "run.bin").read_bytes())
    train(tmp_path / "tuned", net=alone, arch=arch, accumulatorSize=None, iterations=0, **SHORT)
    assert (tmp_path / "tuned" / "tuned.bin").read_bytes() == alone.read_bytes()
    if len(architecture_of(engine).dense) > 1:
        succeed("permuteNet", "--net", alone, "--arch", arch, "--maxPositions", 200, SAMPLE)
        permuted, evals = load_net(tmp_path / "theirs-permuted.bin"), load_net(alone, arch).evaluate(TEST_FENS)
        assert permuted.evaluate(TEST_FENS) == evals and len(set(evals)) > 10


def test_the_penalty_makes_l1s_inputs_sparser_and_the_run_says_so(tmp_path):
    rows = {}
    for name, penalty in (("none", 0), ("some", 0.05)):
        outcome = train(tmp_path / name, sparsityPenalty=penalty, detailsInterval=4096, iterations=12, **SHORT)
        *_, rows[name] = table = read_table(tmp_path / name / f"{name}-sparsity.tsv")
        assert [int(row["positions"]) for row in table] == [4096, 8192, 12288]
        assert f"Sparsity: {float(rows[name]['zero_inputs']):.1%} of L1's inputs are zero" in outcome.out
    assert float(rows["some"]["mean_input"]) < float(rows["none"]["mean_input"]) / 2
    assert float(rows["some"]["zero_groups"]) > float(rows["none"]["zero_groups"])

    train(parts := tmp_path / "parts", sparsityPenalty=0.05, detailsInterval=4096, iterations=4, **SHORT)
    succeed("trainCudaNetwork", "--name", parts, "--resume", "auto", "--iterations", 8)
    assert_same_state(parts / "parts.ckpt", tmp_path / "some" / "some.ckpt")
    assert read_table(parts / "parts-sparsity.tsv") == table


@pytest.mark.parametrize(
    ("flags", "fact"), [({"arch": FILES["clover"]}, "one dense layer"), ({"frozenTensors": "FT"}, "no effect")]
)
def test_a_penalty_that_can_do_nothing_is_refused(tmp_path, flags, fact):
    assert_refused(
        command(*train_arguments(tmp_path / "run", sparsityPenalty=0.005, **flags)), "--sparsityPenalty", fact
    )
