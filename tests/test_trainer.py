"""Whole runs: their files, schedules and repeatability, and the Python API."""

import itertools
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from cudatrainer import Settings, Trainer, TrainerError
from cudatrainer.dataset.files import DataSet
from cudatrainer.diagnostics import reference
from cudatrainer.formats.checkpoint import read_checkpoint
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.evals import score_of
from cudatrainer.nets.initialization import dead_neurons, random_model
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import CAISSA_15
from cudatrainer.network import Network
from cudatrainer.runs.driver import Driver
from cudatrainer.runs.writer import Writer
from cudatrainer.training.data import TrainingData
from tests.support import (
    SAMPLE,
    assert_same_state,
    assert_same_tensors,
    assert_warned,
    caissa,
    command,
    read_table,
    results,
    sample_records,
    tiny,
    train,
)

PROGRESS = "iteration positions elapsed_s learning_rate lambda train_rmse val_rmse val_float_subset_rmse "
PROGRESS += "val_pnn_subset_rmse train_ms gpu_ms loader_ms validation_ms"
KEYS = "command started build device threads name net resume restartSchedule startPositions iterations seed LR endLR "
KEYS += "trainingLength startLambda endLambda batchSize beta1 beta2 ftDecay outputSubnetDecay bucketLeak "
KEYS += "freezeFeatureTransformer reviveDeadNeurons warmupIterations positionsPerIteration validationPositions "
KEYS += "checkpointInterval dataPath dataFiles dataBytes decisiveSkip pieceCountTarget hmcSkipFrom20"


def settings_in(folder):
    return dict(line.split("=", 1) for line in (folder / f"{folder.name}-settings.txt").read_text().splitlines())


def test_a_run_writes_every_file(tmp_path):
    run = tmp_path / "nested" / "eval"
    outcome = train(run, iterations=5, checkpointInterval="2.5K", detailsInterval="2K")
    stems = ["eval", "eval-best", "eval-0.0000025B", "eval-0.000005B"]
    texts = [
        "eval-settings.txt",
        "eval-progress.tsv",
        "eval-weights.tsv",
        "eval-test-positions.tsv",
        "eval-results.tsv",
    ]
    assert {path.name for path in run.iterdir()} == {*texts, *(s + e for s in stems for e in (".pnn", ".ckpt"))}
    assert list(settings_in(run))[:35] == KEYS.split()
    assert_warned(outcome, 32, 1536)
    assert "positions/s" in outcome.out and "\x1b" not in outcome.out

    progress, (_, weights, tests) = read_table(run / "eval-progress.tsv"), results(run)
    assert list(progress[0]) == PROGRESS.split()
    assert [(row["iteration"], row["positions"]) for row in progress] == [("2", "3072"), ("3", "4096"), ("4", "5120")]
    assert [(row["positions"], row["layer"]) for row in weights] == [
        (positions, layer) for positions in ("2048", "4096", "5120") for layer in ("FT", "L1", "L2", "L3")
    ]
    model = read_checkpoint(run / "eval.ckpt").model
    assert list(model.steps.values()) == [20] * 4
    for row, layer in zip(weights[-4:], model.architecture.topology.layers, strict=True):
        rows = np.concatenate([model.weights[tensor.name] for tensor in layer.tensors], axis=1, dtype=float)
        expected = [
            statistic(part) for part in (rows[:, :-1], rows[:, -1]) for statistic in (np.min, np.max, np.mean, np.std)
        ]
        assert list(map(float, list(row.values())[2:])) == pytest.approx(expected, rel=1e-6)
    assert_same_tensors(read_net(run / "eval.pnn").tensors, reference.integers(model))
    evaluated = command("evalNet", "--net", run / "eval.pnn", *(row["fen"] for row in tests[-20:])).out
    assert [line.split("\t")[3] for line in evaluated.splitlines()[1:]] == [row["eval"] for row in tests[-20:]]


def test_runs_repeat_whatever_the_threads(device_name, tmp_path):
    flags = {"device": device_name, "iterations": 4, "accumulatorSize": 96, "bucketLeak": 0.3, "endLambda": 1}
    for name, more in (("one", {"threads": 1}), ("five", {"threads": 5}), ("other", {"seed": 1})):
        train(tmp_path / name, **flags, **more, positionsPerIteration=256)
    assert_same_state(tmp_path / "one/one.ckpt", tmp_path / "five/five.ckpt")
    assert (tmp_path / "one/one.pnn").read_bytes() == (tmp_path / "five/five.pnn").read_bytes()
    assert results(tmp_path / "one") == results(tmp_path / "five") != results(tmp_path / "other")


def test_the_iteration_size_changes_no_bit(device_name, tmp_path):
    """Idle rows catch up at every step, after 7 steps and a resume, or when the table of 64 missed steps is full."""
    flags = {"device": device_name, "batchSize": 8, "endLR": 1e-3, "validationPositions": 8}
    steps = 70 if device_name == "cpu" else 14
    train(tmp_path / "long", **flags, positionsPerIteration=8 * steps, iterations=1)
    train(tmp_path / "dense", **flags, positionsPerIteration=8, iterations=steps)
    for _ in range(2):
        train(tmp_path / "resumed", **flags, positionsPerIteration=8 * 7, iterations=steps // 14)
    for name in ("dense", "resumed"):
        assert_same_state(tmp_path / "long/long.ckpt", tmp_path / name / f"{name}.ckpt")


def test_the_latest_net_is_written_by_time(tmp_path):
    clock = SimpleNamespace(monotonic=itertools.count(0, 7).__next__)  # read once at the start and once an iteration
    with (
        mock.patch("cudatrainer.runs.iterations.time", clock),
        mock.patch.object(Writer, "submit", autospec=True) as save,
    ):
        train(tmp_path / "run", iterations=55, positionsPerIteration=256)
    assert [call.args[1].positions // 256 for call in save.call_args_list] == [9, 18, 27, 36, 45, 54, 55]


def test_listeners_get_each_iteration_as_a_frozen_record(tmp_path):
    listener, listeners = mock.Mock(), Driver._listeners
    with mock.patch.object(Driver, "_listeners", lambda *arguments: [*listeners(*arguments), listener]):
        train(tmp_path / "run", iterations=3)
    assert [call[0] for call in listener.mock_calls] == ["begin", "after", "after", "after", "end", "close"]
    records = [call.args[0] for call in listener.after.mock_calls]
    assert [(each.number, each.positions, each.is_last) for each in records] == [
        (0, 1024, False),
        (1, 2048, False),
        (2, 3072, True),
    ]
    assert f"{records[2].train_rmse:.8f}" == results(tmp_path / "run")[0][0]["train_rmse"]
    with pytest.raises(AttributeError):
        records[0].positions = 0


def test_it_learns(tmp_path):
    recipe = {"startLambda": 1, "endLambda": 1, "ftInit": 0.01, "positionsPerIteration": "25K", "LR": 3e-3}
    recipe |= {"factorizerInit": 0.01, "tensorRates": "FT.weights=0.02"}  # or little of it would hold for other games
    with Trainer(tiny(tmp_path / "run", iterations=0, **recipe), quiet=True) as trainer:
        before = trainer.run().val_rmse
    with Trainer(tiny(tmp_path / "run", iterations=4, **recipe), quiet=True) as trainer:
        assert trainer.run().val_rmse < 0.65 * before


def test_validation_scores_the_previous_iterations_net_on_the_held_out_set(tmp_path):
    sample_records(700).tofile(tmp_path / "held-out.dat")
    flags = {"validationData": tmp_path / "held-out.dat", "validationPositions": 4500}
    train(tmp_path / "run", iterations=3, checkpointInterval=2048, **flags)
    data = DataSet([SAMPLE]), DataSet([tmp_path / "held-out.dat"])
    examples = TrainingData(tiny("unused", **flags), *data).validation
    model = read_checkpoint(tmp_path / "run/run-0.000002048B.ckpt").model
    packed = score_of(reference.engine(pack(model), examples), CAISSA_15) - examples.targets
    floats = reference.forward(model, examples, False).scores - examples.targets
    row = results(tmp_path / "run")[0][0]
    found = [float(row[f"val{name}_rmse"]) for name in ("", "_float_subset", "_pnn_subset")]
    assert found == pytest.approx([np.sqrt(np.mean(e**2)) for e in (packed, floats[:4096], packed[:4096])], abs=1e-6)


@pytest.mark.parametrize("warms_up", [False, True])
def test_schedules(tmp_path, warms_up):
    write_net(tmp_path / "start.pnn", pack(random_model(caissa(32), 1, 0.1)))
    flags = {"trainingLength": 1e-5, "endLR": 1e-4, "startLambda": 0.9, "endLambda": 0.5, "positionsPerIteration": 256}
    train(tmp_path / "run", iterations=55, net=tmp_path / "start.pnn" if warms_up else None, **flags)
    progress = results(tmp_path / "run")[0]
    assert len(progress) == 53
    for k, row in enumerate(progress, 3):
        t = min(1, 256 * (k - 1) / 1e4)  # so the schedule has 40 iterations, and the warm-up a tenth of them
        rate = (1e-4 + 9e-4 * (1 + math.cos(math.pi * t)) / 2) * (min(1, k / 4) if warms_up else 1)
        assert (float(row["learning_rate"]), float(row["lambda"])) == pytest.approx((rate, 0.9 - 0.4 * t))


def test_a_frozen_ft_stays_untouched(device_name, tmp_path):
    train(tmp_path / "first", iterations=1)
    flags = {"resume": tmp_path / "first/first.ckpt", "freezeFeatureTransformer": True, "device": device_name}
    train(tmp_path / "second", iterations=1, **flags)
    before, after = (read_checkpoint(tmp_path / name / f"{name}.ckpt").model for name in ("first", "second"))
    for old, new in zip(before.floats, after.floats, strict=True):
        unchanged = [name for name in old if np.array_equal(old[name], new[name])]
        assert unchanged == ["FT weights", "factorizer", "FT biases"]
    assert list(after.steps.values()) == [4, 8, 8, 8]


def test_reviving_redraws_the_dead_neurons_alone(tmp_path):
    net = pack(random_model(caissa(32), 1, 0.1))
    net["L1 weights"][2, :, 5] = 0  # never fires
    net["L1 weights"][3, :, 6], net["L1 biases"][3, 0, 6] = 0, 1  # constant, but alive
    net["L2 weights"][4, 7] = 0  # nobody listens
    net["L3 weights"][1, 9] = 0
    write_net(tmp_path / "dead.pnn", net)
    out = train(tmp_path / "run", net=tmp_path / "dead.pnn", reviveDeadNeurons=True, iterations=0).out
    assert "2 in L1" in out and "1 in L2" in out
    revived = read_net(tmp_path / "run/run.pnn")
    assert np.argwhere((revived["L1 weights"] != net["L1 weights"]).any(axis=1)).tolist() == [[2, 5], [4, 7]]
    assert np.argwhere(revived["L3 weights"] != net["L3 weights"]).tolist() == [[1, 9, 0]]
    assert revived["L2 weights"][2, 5].all() and revived["L2 weights"][4, 7].all()
    for source in range(2):
        assert not dead_neurons(revived.architecture.topology, source, revived.tensors).any()


def test_initial_weights():
    weights = random_model(caissa(64), 1, 0.03).weights
    assert weights.pop("FT weights").std() == pytest.approx(0.03, 0.01)
    for layer, inputs, tolerance in (("L1", 64, 0.1), ("L2", 16, 0.1), ("L3", 32, 0.4)):
        first, *others = weights.pop(f"{layer} weights")
        assert first.std() == pytest.approx(math.sqrt(2 / inputs), tolerance) and (first == others).all()
    assert len(weights) == 5 and not any(map(np.any, weights.values()))


def test_flags_win_over_the_config_and_the_iteration_is_rounded(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 010\nendLR: 3e-5\ndecisiveSkip: true\npieceCountTarget: yes\nLR: 0.5\n")
    flags = {"config": tmp_path / "run.yaml", "no-decisiveSkip": True, "positionsPerIteration": "0.7K"}
    assert "rounded from 700 to 768" in train(tmp_path / "run", iterations=0, **flags).out
    found = settings_in(tmp_path / "run")
    keys = "seed", "endLR", "LR", "decisiveSkip", "positionsPerIteration"
    assert [found[key] for key in keys] == ["10", "3e-05", "0.001", "false", "768"]
    assert len(found["pieceCountKeepProb"].split(",")) == 17


def test_small_data_gets_one_warning(tmp_path):
    sample_records(2000).tofile(tmp_path / "small.dat")
    flags = {"data": tmp_path / "small.dat", "positionsPerIteration": 8192}
    assert train(tmp_path / "run", iterations=4, **flags).err.count("memorising") == 1
    assert "memorising" not in train(tmp_path / "larger", iterations=4).err


def test_the_python_api_gives_the_commands_result(tmp_path):
    train(tmp_path / "command", iterations=4)
    with Trainer(tiny(tmp_path / "api", iterations=2), quiet=True) as trainer:
        trainer.run()
        result = trainer.run()
    assert (result.positions, result.iterations, result.net) == (4096, 2, tmp_path / "api/api.pnn")
    assert_same_state(result.checkpoint, tmp_path / "command/command.ckpt")
    with pytest.raises(TrainerError, match="--LR"):
        Settings(lr=-1)


@pytest.mark.parametrize("layout", ["caissa", "circle"])
def test_export_and_import_continue_exactly(tmp_path, layout):
    train(tmp_path / "whole", iterations=4)
    with Trainer(tiny(tmp_path / "first", iterations=2), quiet=True) as trainer:
        trainer.run()
        trainer.export_checkpoint(tmp_path / "state", layout)
    (tmp_path / "cut").write_bytes((tmp_path / "state").read_bytes()[:-1])
    with Trainer(tiny(tmp_path / "second", iterations=2), quiet=True) as trainer:
        trainer.import_checkpoint(tmp_path / "state")
        with pytest.raises(TrainerError, match="truncated"):
            trainer.import_checkpoint(tmp_path / "cut")
        assert_same_state(trainer.run().checkpoint, tmp_path / "whole/whole.ckpt")


def test_an_interrupted_trainer_exports_nothing_and_runs_again(tmp_path):
    train(tmp_path / "whole", iterations=2)
    with Trainer(tiny(tmp_path / "run", iterations=2), quiet=True) as trainer:
        with mock.patch.object(Network, "finish", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            trainer.run()
        with pytest.raises(TrainerError, match="interrupted"):
            trainer.export_checkpoint(tmp_path / "state")
        assert_same_state(trainer.run().checkpoint, tmp_path / "whole/whole.ckpt")
    with pytest.raises(TrainerError, match="closed"):
        trainer.run()
