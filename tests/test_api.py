"""What programs and people see of a run: the Python API for experiments, the console and TensorBoard."""

import struct
from pathlib import Path

import numpy as np
import pytest

import cudatrainer
from cudatrainer import Settings, Trainer, TrainerError, load_net, read_run
from cudatrainer.runs.console import Console
from cudatrainer.runs.tables import PROGRESS_COLUMNS, TEST_FENS, TEST_LABELS
from tests.support import (
    ROOT,
    SAMPLE,
    assert_refused,
    assert_same_state,
    command,
    eval_net,
    read_table,
    sample_records,
    tiny,
    train,
)


def test_a_callback_gets_each_record_and_may_stop_the_run(tmp_path):
    with Trainer(tiny(tmp_path / "run"), quiet=True) as trainer:
        result = trainer.run(on_iteration=lambda record: record.positions == 3072 and trainer.stop())
    assert result._fields == ("positions", "iterations", "val_rmse", "net", "checkpoint")
    assert [record.positions for record in trainer.history] == [1024, 2048, result.positions]
    assert f"{trainer.history[2].val_rmse:.8f}" == read_table(tmp_path / "run/run-progress.tsv")[0]["val_rmse"]


def test_a_callback_that_fails_loses_nothing(tmp_path):
    train(tmp_path / "whole", iterations=2)
    with Trainer(tiny(tmp_path / "run"), quiet=True) as trainer, pytest.raises(ZeroDivisionError):
        trainer.run(lambda record: 1 / (record.positions - 2048))
    assert_same_state(tmp_path / "run/run.ckpt", tmp_path / "whole/whole.ckpt")


def test_short_calls_fill_the_history_and_the_tables(tmp_path):
    with Trainer(tiny(tmp_path / "run", iterations=2), quiet=True) as trainer:
        results = [trainer.run() for _ in range(3)]
    run = read_run(tmp_path / "run")
    assert len(trainer.history) == 6 and run.progress["positions"].tolist() == [3072, 4096, 5120, 6144]
    assert list(run.progress) == PROGRESS_COLUMNS and run.settings["LR"] == "0.001"
    np.testing.assert_allclose(run.results["val_rmse"], [result.val_rmse for result in results], atol=1e-8)
    assert run.weights["layer"].tolist() == ["FT", "L1", "L2", "L3"] * 3
    assert all(len(set(map(len, table.values()))) == 1 for table in run[:4])
    assert (
        load_net(results[-1].net).evaluate(run.test_positions["fen"][-20:]) == run.test_positions["eval"][-20:].tolist()
    )


def test_a_loaded_net_evaluates_as_the_command_does(tmp_path):
    train(tmp_path / "run", iterations=2, arch="bullet-simple", averageFrom=0)
    for name in ("run.bin", "run.ckpt", "run-average.bin"):
        rows = eval_net(tmp_path / "run" / name, "--arch", "bullet-simple")
        assert load_net(tmp_path / "run" / name).evaluate(row["fen"] for row in rows) == [
            int(row["eval"]) for row in rows
        ]
    net = load_net(str(tmp_path / "run/run.bin"), arch="bullet-simple")
    assert net.evaluate([]) == []
    for bad, fact in ((TEST_FENS[0], "list"), ([None], "string"), (["8/8 w"], "not a FEN")):
        with pytest.raises(TrainerError, match=fact):
            net.evaluate(bad)


def test_settings_from_a_config():
    settings = Settings.from_config(ROOT / "data/configs/small.yaml", lr=0.5, training_length="2M")
    assert (settings.lr, settings.training_length, settings.batch_size) == (0.5, 0.002, 4096)
    assert all(getattr(cudatrainer, name) for name in cudatrainer.__all__)


def test_the_report_fits_a_terminal_and_labels_its_evals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = train("run", iterations=1).out.partition("Iteration 0")[2]
    assert max(map(len, report.splitlines())) <= 80
    evals = read_run("run").test_positions["eval"]
    assert all(f"{label} {value:+}" in report for label, value in zip(TEST_LABELS, evals, strict=True))


def test_the_bar_shows_the_loss():
    console, texts = Console(), []
    console._bar = lambda _, text: texts.append(text)
    console.show_error(0.125)
    console.advance(1)
    assert "RMSE 0.12500" in texts[0]


def test_mistyped_names_get_a_suggestion():
    assert_refused(command("trainCudaNetwork", "--lr", "1e-3"), "did you mean --LR?")
    assert_refused(command("trainCudaNetwork", "--batch_size=4"), "did you mean --batchSize?")
    assert_refused(command("matchNet"), "did you mean matchNets?")


def test_tensorboard_gets_the_progress_columns(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    train(tmp_path / "run", iterations=3, tensorboard=True)
    (file,) = (tmp_path / "run/tensorboard").iterdir()
    content, last = file.read_bytes(), {}
    while content:  # each record is a length, a checksum, an event and a checksum
        (size,) = struct.unpack_from("<Q", content)
        event, content = events.Event.FromString(content[12 : 12 + size]), content[16 + size :]
        last |= {"positions": event.step} | {value.tag: value.simple_value for value in event.summary.value}
    (row,) = read_table(tmp_path / "run/run-progress.tsv")
    assert last == pytest.approx({name: float(cell) for name, cell in row.items()}, rel=1e-5, abs=1e-3)


@pytest.mark.parametrize(
    ("call", "fact"),
    [
        (lambda: Settings(LR=1e-3), "did you mean lr"),
        (lambda: Settings("x.yaml"), "from_config"),
        (lambda: Settings().changed(rate=1), "unknown setting"),
        (lambda: Settings.from_config(None), "path"),
        (lambda: Trainer("x.yaml"), "from_config"),
        (lambda: Trainer(Settings(data=SAMPLE, accumulator_size=32, training_length=2_000_000)), "billions"),
    ],
)
def test_a_wrong_call_raises_the_trainers_error(call, fact):
    with pytest.raises(TrainerError, match=fact):
        call()


def test_a_run_stays_in_its_folder_when_the_program_leaves_it(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    sample_records(3000).tofile("data.dat")
    with Trainer(tiny("run", data="data.dat", iterations=40), quiet=True) as trainer:
        assert trainer.run(lambda _: monkeypatch.chdir(tmp_path / "elsewhere")).net == tmp_path / "run/run.pnn"
        assert trainer.run().positions == 81920
        monkeypatch.chdir(tmp_path)
        assert trainer.run().net == Path("run/run.pnn")
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_net_gives_its_tensors_and_takes_them_back(tmp_path):
    train(tmp_path / "run", iterations=1)
    net = load_net(source := tmp_path / "run" / "run.pnn")
    tensors, evals = net.tensors(), net.evaluate(TEST_FENS)
    shapes = {name: (str(values.dtype), values.shape) for name, values in tensors.items()}
    assert shapes["FT weights"] == ("int16", (32 * 768, 32)) and shapes["FT biases"] == ("int16", (32,))
    assert shapes["L1 weights"] == ("int8", (8, 32, 16)) and shapes["L3 biases"] == ("int32", (8, 1))
    net.with_tensors(tensors).save(tmp_path / "same.pnn")
    assert (tmp_path / "same.pnn").read_bytes() == source.read_bytes()

    tensors["L3 weights"] *= -1
    negated = net.with_tensors({"L3 weights": tensors["L3 weights"], "L3 biases": -1.0 * tensors["L3 biases"]})
    negated.save(tmp_path / "negated.pnn")
    assert net.evaluate(TEST_FENS) == evals and any(evals)
    assert load_net(tmp_path / "negated.pnn").evaluate(TEST_FENS) == [-each for each in evals]
    for wrong, facts in (
        ({"L1 weight": 0}, "no tensor 'L1 weight'"),
        ({"FT biases": [0] * 31}, r"in the shape \(32,\)"),
        ({"FT biases": [0.5] * 32}, "int16, at the scale .*, which has no 0.5"),
        ({"L1 weights": tensors["L1 weights"].astype(int) + 300}, "as int8"),
    ):
        with pytest.raises(TrainerError, match=facts):
            net.with_tensors(wrong)
    with pytest.raises(TrainerError):
        negated.save(source, overwrite=True)
