"""Runs of Stockfish's nets: their recipes, their starts, and where they meet the trainer's other features."""

import re
import shutil

import numpy as np
import pytest
import yaml

from cudatrainer import Settings
from cudatrainer.board.records import RECORD, UNKNOWN
from cudatrainer.diagnostics.checks import UNUSUAL, check_catch_up, check_kernels, check_unusual_recipe
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import SLOW, pack
from cudatrainer.nets.presets import PRESETS
from cudatrainer.training.recipes import values_of
from tests.own_architectures import edited
from tests.support import (
    SAMPLE,
    assert_refused,
    assert_same_state,
    assert_warned,
    command,
    eval_net,
    same_bytes,
    succeed,
    train,
    train_arguments,
)

SMALL_19 = small_architecture(32, buckets=2, output_buckets=3, like=PRESETS["stockfish-19"])


@pytest.mark.parametrize("is_factorized", [True, False])
def test_the_kernels_match_the_reference(device, is_factorized):
    architecture = SMALL_19.with_factorizer(is_factorized)
    model, examples = lively_model(architecture), random_examples(architecture, 150)
    checks = [*check_kernels(Harness(device, model, [examples]), model, examples)]
    checks += check_unusual_recipe(device, architecture, 20) if is_factorized else []
    assert [check for check in checks if not check.passed] == []
    assert {"PP psqt's gradient", "PP's move"} < {check.subject for check in checks}


def test_idle_rows_of_both_listed_tables_catch_up(device):
    assert check_catch_up(device, 20 if device.is_host else 7, PRESETS["stockfish-19"], UNUSUAL).error == 0


def model_of(run):
    return read_any(run / f"{run.name}.ckpt").model


def test_nnue_pytorchs_start(tmp_path):
    train(run := tmp_path / "run", arch="stockfish-18", recipe="nnue-pytorch", iterations=0)
    weights, inputs = (model := model_of(run)).weights, {"FT": 22528 + 79856, "TI": 22528 + 79856, "L1": 32, "L2": 30}
    for layer, count in inputs.items():
        assert 0.95 < np.abs(weights[f"{layer} weights"]).max() * count**0.5 < 1.0001
        assert layer == "TI" or 0.5 < np.abs(weights[f"{layer} biases"]).max() * count**0.5 < 1.0001
    assert all((weights[name] == weights[name][0]).all() for name in ("L1 weights", "L2 biases", "L3 weights"))
    zeros = "L3 biases", "factorizer", "L1 factorizer weights", "TI psqt", "FT factorizer psqt"
    assert not any(weights[name].any() for name in zeros)
    by_piece = np.multiply.outer([1, -1], [126, 781, 825, 1276, 2538, 0]).reshape(12, 1, 1)
    np.testing.assert_allclose(600 * weights["FT psqt"].reshape(32, 12, 64, 8) - by_piece, 0, atol=1e-3)
    assert all(np.array_equal(model.extras[SLOW][name], weights[name]) for name in weights)


def test_on_plenty_of_data_auto_is_nnue_pytorchs_recipe():
    auto, theirs = (
        values_of(name, Settings(), PRESETS["stockfish-19"], 10**10, False) for name in ("auto", "nnue-pytorch")
    )
    for name in ("lr", "batch_size", "loss", "filters", "optimizer", "ft_decay", "init", "score_scale", "end_lambda"):
        assert auto[name] == theirs[name], name
    assert auto["end_lr"] == pytest.approx(theirs["lr"] * theirs["lr_gamma"] ** 800, rel=0.02)


def fitted_scales(outcome):
    return [float(scale) for scale in re.findall(r"Fitted score scale of .*: (\S+)", outcome.out)]


def with_scores(path, factor, **fields):
    records = np.fromfile(SAMPLE / "selfplay-1.dat", RECORD, 40_000)
    records["score"] = records["score"].clip(-5000, 5000) * factor
    for name, value in fields.items():
        records[name] = value
    path.parent.mkdir(exist_ok=True)
    records.tofile(path)
    return path


@pytest.mark.parametrize("recipe", [None, "nnue-pytorch"])
def test_data_in_other_units_trains_the_same_net(tmp_path, recipe):
    """Under nnue-pytorch's filters, that takes the scale in its model of the results too."""
    flags, scales = {"arch": "stockfish-small", "recipe": recipe, "iterations": 2}, []
    flags |= {} if recipe else {"filters": "none"}
    for factor in (1, 4):
        scales += fitted_scales(
            train(tmp_path / f"run{factor}", data=with_scores(tmp_path / f"{factor}.dat", factor), **flags)
        )
    assert scales[0] == pytest.approx(4 * scales[1], rel=1e-3) and 2 < scales[0] < 3.5
    first, second = (model_of(tmp_path / f"run{factor}").first_moments["L3 weights"] for factor in (1, 4))
    assert np.abs(first - second).max() < 0.05 * np.abs(first).max()


def test_a_fitted_scale_stays_when_the_data_grows_and_goes_with_the_data(tmp_path):
    run, data = tmp_path / "run", with_scores(tmp_path / "data" / "first.dat", 1).parent
    flags = {"arch": "stockfish-small", "data": data, "iterations": 1}
    first = fitted_scales(train(run, **flags))
    with_scores(data / "second.dat", 3)
    assert fitted_scales(train(run, **flags)) == first != fitted_scales(train(tmp_path / "new", **flags))
    assert f"fittedScoreScales\t{first[0]:g}" in re.sub(r"\s*[=:]\s*|\t", "\t", (run / "run-settings.txt").read_text())
    other = with_scores(tmp_path / "other.dat", 2)
    [refitted] = fitted_scales(train(run, resume="auto", data=other, iterations=1))
    assert refitted == pytest.approx(first[0] / 2, rel=1e-3)


def test_data_without_results_needs_a_scale(tmp_path):
    flags = {
        "arch": "stockfish-small",
        "data": with_scores(tmp_path / "scores.dat", 1, result=UNKNOWN, tablebase=UNKNOWN),
    }
    assert_refused(command(*train_arguments(tmp_path / "run", **flags)), "--scoreScale")
    assert not fitted_scales(train(tmp_path / "run", scoreScale=2.5, iterations=1, **flags))


def test_a_run_repeats_and_resumes_bit_for_bit(tmp_path):
    flags = {"arch": "stockfish-19", "recipe": "nnue-pytorch", "checkpointInterval": 2048, "averageFrom": 0}
    train(tmp_path / "whole", stopAt=3072, **flags)
    train(tmp_path / "parts", iterations=1, **flags)
    train(tmp_path / "parts", stopAt=3072, threads=1, **flags)
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "parts/parts.ckpt")
    for name in ("", "-best", "-average", "-0.000002048B"):
        assert same_bytes(tmp_path / f"whole/whole{name}.nnue", tmp_path / f"parts/parts{name}.nnue")
    assert eval_net(tmp_path / "whole/whole.nnue") == eval_net(tmp_path / "whole/whole.ckpt")


@pytest.mark.parametrize(("flags", "resting"), [
    ({"freezeFeatureTransformer": True}, {"FT", "TI", "PP", "factorizer"}),
    ({"frozenTensors": "FT,TI,PP"}, {"FT", "TI", "PP", "factorizer"}),
    ({"frozenTensors": "PP"}, {"PP"}),
])  # fmt: skip
def test_a_frozen_table_includes_its_psqt(tmp_path, flags, resting):
    write_net(net := tmp_path / "start.nnue", pack(lively_model(PRESETS["stockfish-19"].with_width(32))))
    train(run := tmp_path / "run", net=net, iterations=1, recipe="caissa", **flags)
    before, after = read_any(net).model.weights, model_of(run).weights
    assert {name for name in before if np.array_equal(before[name], after[name])} == {
        name for name in before if name.split()[0] in resting
    }


@pytest.fixture
def pieces_only(tmp_path):
    write_net(net := tmp_path / "pieces.nnue", pack(lively_model(PRESETS["stockfish-15.1"].with_width(32))))
    return net


def test_a_net_of_pieces_gains_threats_and_pairs_with_the_same_evals(tmp_path, pieces_only):
    table = {"weights": {"type": "int8", "scale": 127, "clip": 1}}
    tensors = [f"{name} {part}" for name in ("FT", "TI", "PP") for part in ("weights", "psqt")]
    changes = {"TI": table, "PP": table, "file__tensors": ["FT biases", *tensors], "file__featureHash": "0x12345678"}
    (arch := tmp_path / "own.yaml").write_text(edited("stockfish-15.1", width=32, **changes))
    outcome = train(run := tmp_path / "run", net=pieces_only, arch=arch, iterations=0)
    assert not outcome.err
    assert eval_net(run / "run.nnue") == eval_net(pieces_only)
    train(run, net=pieces_only, arch=arch, iterations=1)
    assert all(model_of(run).weights[name].any() for name in tensors)


def test_a_net_of_15_1_becomes_one_of_18(tmp_path, pieces_only):
    """The evals are the same unless an accumulator reaches the clamp."""
    outcome = train(run := tmp_path / "run", net=pieces_only, arch="stockfish-18", iterations=0)
    assert_warned(outcome, "cannot be kept", 254, 255)
    before, after = (np.array([int(row["eval"]) for row in eval_net(net)]) for net in (pieces_only, run / "run.nnue"))
    assert np.abs(after - before).mean() < 0.02 * before.std() and (after == before).mean() > 0.25
    assert_refused(command(*train_arguments(tmp_path / "19", net=pieces_only, arch="stockfish-19")), "ceiling")


def test_stages_write_nnue_files(tmp_path):
    base = {"data": str(SAMPLE), "device": "cpu", "arch": "stockfish-18", "accumulatorSize": 32, "recipe": "auto"}
    base |= {"batchSize": 256, "trainingLength": "2K", "validationPositions": 512}
    stages = [{"name": "one"}, {"name": "two", "startFrom": "net"}, {"name": "three", "frozenTensors": "psqt"}]
    (config := tmp_path / "stages.yaml").write_text(yaml.safe_dump(base | {"stages": stages}))
    succeed("trainCudaNetwork", "--config", config, "--name", tmp_path / "run")
    two, three = (model_of(tmp_path / "run" / name).weights for name in ("two", "three"))
    assert np.array_equal(two["TI psqt"], three["TI psqt"]) and not np.array_equal(
        two["TI weights"], three["TI weights"]
    )
    assert eval_net(tmp_path / "run/three/three.nnue") != eval_net(tmp_path / "run/two/two.nnue")


def test_another_runs_overwrite_leaves_a_users_nnue_alone(tmp_path, pieces_only):
    train(run := tmp_path / "run", iterations=1)
    shutil.copy(pieces_only, run / "run.nnue")
    train(run, iterations=1, seed=2, overwrite=True)
    assert same_bytes(pieces_only, run / "run.nnue")
