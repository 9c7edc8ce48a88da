"""Schedules, losses, update rules and the average, in whole runs."""

import numpy as np
import pytest

from cudatrainer import Trainer, read_run
from cudatrainer.board.records import as_fields
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import read_net
from cudatrainer.nets.model import AVERAGE, pack
from cudatrainer.nets.presets import CAISSA_15
from cudatrainer.settings import WinCurve
from tests.support import (
    ROOT,
    assert_refused,
    assert_same_state,
    assert_same_tensors,
    assert_warned,
    command,
    same_bytes,
    sample_records,
    tiny,
    train,
    train_arguments,
)

UNUSUAL = {"optimizer": "ranger", "loss": "nnue-pytorch", "tensorRates": "FT.weights=0.5", "tensorDecays": "all=0.1"}
UNUSUAL |= {"averageFrom": "2K", "lrSchedule": "linear", "trainingLength": "5K", "warmupIterations": 3, "lambdaFade": 0}


def history(name, **flags):
    with Trainer(tiny(name, **flags), quiet=True) as trainer:
        trainer.run()
    return trainer.history


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ({"lrSchedule": "linear", "endLR": 5e-5}, [8, 6.125, 4.25, 2.375, 0.5, 0.5]),
        ({"lrSchedule": "exponential", "endLR": 5e-5}, [8, 4, 2, 1, 0.5, 0.5]),
        ({"lrSchedule": "step", "lrStep": 512, "lrGamma": 0.25}, [8, 8, 2, 2, 2, 2]),
        ({"lrSchedule": "constant", "warmupIterations": 4}, [2, 4, 6, 8, 8, 8]),
    ],
    ids=["linear", "exponential", "step", "constant"],
)
def test_schedules(tmp_path, flags, rates):
    flags |= {"LR": 8e-4, "trainingLength": "1.024K", "positionsPerIteration": 256, "iterations": 6}
    assert [1e4 * record.learning_rate for record in history(tmp_path / "run", **flags)] == pytest.approx(rates)


def test_a_fine_tune_may_go_without_warm_up(tmp_path):
    train(tmp_path / "first", iterations=1)
    assert (
        history(tmp_path / "run", net=tmp_path / "first/first.pnn", warmupIterations=0, iterations=1)[0].learning_rate
        == 1e-3
    )


def test_a_stop_early_in_the_schedule_gets_a_warning(tmp_path):
    assert_warned(train(tmp_path / "early", stopAt=1024, trainingLength="11K"), "--stopAt", "--trainingLength")
    assert "--stopAt" not in train(tmp_path / "late", stopAt=1024, trainingLength="10K").err


def test_without_the_fade_lambda_1_trains_on_scores():
    records = sample_records(2000)
    records = records[as_fields(records)["tablebase"] == 255]
    fields = as_fields(records)
    scores = fields["score"] * np.where(fields["side_and_clock"] & 1, -1.0, 1.0)

    def targets(**labelling):
        return make_examples(records, CAISSA_15, Labelling(**labelling)).targets

    np.testing.assert_allclose(targets(lambda_fade=0), 1 / (1 + 10 ** (-scores / 400)), atol=1e-6)
    assert np.abs(targets(lambda_fade=0) - targets()).max() > 0.1
    wins, losses = (1 / (1 + np.exp((270 - side * scores) / 380)) for side in (1, -1))
    np.testing.assert_allclose(
        targets(lambda_fade=0, win_curve=WinCurve(270, 340, 380)), (1 + wins - losses) / 2, atol=1e-6
    )


def test_all_recipes_and_seeds_are_scored_on_one_validation_set(tmp_path):
    train(tmp_path / "first", iterations=1)
    shared = {"net": tmp_path / "first/first.pnn", "iterations": 1, "pieceCountTarget": True}
    recipes = {"seed": 5}, UNUSUAL | {"seed": 6}, {"validationSeed": 6}
    usual, unusual, other = (history(tmp_path / str(n), **shared, **flags)[0] for n, flags in enumerate(recipes))
    assert usual.val_rmse == unusual.val_rmse != other.val_rmse


@pytest.mark.parametrize("arch", ["caissa-15", "bullet-simple"])
def test_an_unusual_recipe_is_exact_across_a_resume(device_name, tmp_path, arch):
    """The slow weights are due at step 6, in the second process, and at step 12."""
    flags = UNUSUAL | {
        "device": device_name,
        "arch": arch,
        "batchSize": 16,
        "positionsPerIteration": 64,
        "averageFrom": 1,
    }
    flags["validationPositions"] = 16
    train(tmp_path / "whole", iterations=3, **flags)
    train(tmp_path / "parts", iterations=1, **flags)
    train(tmp_path / "parts", iterations=1, **flags)
    assert (
        command(
            "trainCudaNetwork",
            "--name",
            tmp_path / "parts",
            "--resume",
            "auto",
            "--iterations",
            1,
            "--device",
            device_name,
        ).status
        == 0
    )
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "parts/parts.ckpt")
    assert same_bytes(*tmp_path.glob("*/*-average.*")) and read_any(tmp_path / "parts/parts.ckpt").model.averaged == 3


def test_the_average_is_the_mean_of_the_iterations_ends_and_is_validated(tmp_path):
    run = tmp_path / "run"
    train(run, iterations=4, checkpointInterval=1024, averageFrom=2048, LR=0.01)
    ends = [read_any(path).model for path in sorted(run.glob("*B.ckpt"))]
    assert not ends[0].extras
    for name, mean in ends[-1].extras[AVERAGE].items():
        np.testing.assert_allclose(mean, np.mean([end.weights[name] for end in ends[1:]], axis=0), atol=1e-6)
    assert_same_tensors(read_net(run / "run-average.pnn").tensors, pack(ends[-1].average()).tensors)
    (first,) = history(tmp_path / "scored", net=run / "run-average.pnn", iterations=1)
    assert read_run(run).results["average_val_rmse"][-1] == pytest.approx(first.val_rmse, abs=1e-8)


def test_a_checkpoint_with_further_weights_shows_any_damage(tmp_path):
    train(tmp_path / "run", iterations=2, **UNUSUAL)
    whole = (tmp_path / "run/run.ckpt").read_bytes()
    for content in (whole[:-1], whole[:-4000] + whole[-12:], whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]):
        (tmp_path / "bad.ckpt").write_bytes(content)
        assert_refused(command("inspectCheckpoint", tmp_path / "bad.ckpt"), "damaged")


def test_frozen_tensors_stay_and_clips_hold(tmp_path):
    flags = {
        "frozenTensors": "L1,factorizer",
        "tensorClips": "L2.weights=0.1",
        "tensorDecays": "all=1",
        "optimizer": "ranger",
    }
    train(tmp_path / "start", iterations=0)
    train(tmp_path / "run", iterations=3, **flags)
    before, after = (read_any(tmp_path / name / f"{name}.ckpt").model.weights for name in ("start", "run"))
    assert [name for name in before if (before[name] == after[name]).all()] == ["factorizer", "L1 weights", "L1 biases"]
    assert np.abs(after["L2 weights"]).max() <= np.float32(0.1) < np.abs(before["L2 weights"]).max()


def test_a_run_without_a_snapshot_writes_its_best_net(tmp_path):
    """The rate warms up to one that wrecks the net."""
    train(tmp_path / "good", config=ROOT / "data/configs/small-tuned.yaml", iterations=60, LR=0.01)
    flags = {"net": tmp_path / "good/good.pnn", "LR": 0.3, "bestBy": "val_rmse", "iterations": 4}
    errors = [record.val_rmse for _ in range(2) for record in history(tmp_path / "run", **flags)][1:]
    errors.append(read_run(tmp_path / "run").results["val_rmse"][-1])
    assert min(errors) < errors[-1]
    assert history(tmp_path / "best", net=tmp_path / "run/run-best.pnn", iterations=1)[0].val_rmse == min(errors)


def test_a_net_without_a_factorizer_gets_one_for_training_alone(tmp_path):
    flags = {"arch": "caissa-12", "ftInit": 0, "factorizerInit": 0.01, "tensorRates": "factorizer=2"}
    assert "caissa-12+factorizer" in train(tmp_path / "whole", iterations=3, **flags).out
    for resume in (None, None, "auto"):
        train(tmp_path / "parts", iterations=1, resume=resume, **flags)
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "parts/parts.ckpt")
    net = read_net(tmp_path / "whole/whole.pnn")
    assert net.architecture.name == "caissa-12"
    assert_same_tensors(net.tensors, pack(read_any(tmp_path / "whole/whole.ckpt").model).tensors)


@pytest.mark.parametrize("name", ["bullet", "nnue-pytorch", "small-tuned"])
def test_the_shipped_recipes_train(tmp_path, name):
    train(tmp_path / "run", config=ROOT / f"data/configs/{name}.yaml", iterations=3)
    assert 0 < read_run(tmp_path / "run").progress["train_rmse"][-1] < 0.5


@pytest.mark.parametrize(
    ("flags", "fact"),
    [
        ({"lrSchedule": "step"}, "--lrStep"),
        ({"lrSchedule": "exponential", "endLR": 0}, "--endLR"),
        ({"trainingLength": "2X"}, "2M"),
        ({"tensorRates": "L4=1"}, "L3.biases"),
        ({"tensorRates": "L1=1,l1=2"}, "once"),
        ({"tensorClips": "L1=5"}, "only lower"),
        ({"frozenTensors": "all"}, "nothing would be trained"),
        ({"ftInit": 0}, "--factorizerInit"),
        ({"factorizerInit": 0.1, "arch": "bullet-simple"}, "no factorizer"),
        ({"winCurve": "1,2"}, "--winCurve"),
    ],
    ids=str,
)
def test_a_recipe_that_cannot_work_is_refused(tmp_path, flags, fact):
    assert_refused(command(*train_arguments(tmp_path / "run", iterations=1, **flags)), fact)
    assert not (tmp_path / "run").exists()
