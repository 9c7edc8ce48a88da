"""Nets with threats in whole runs, and their files."""

import struct

import numpy as np
import pytest

from cudatrainer import Settings, read_run
from cudatrainer.analysis.diagnosis import accumulator_bounds
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import read_net
from cudatrainer.nets.accumulators import accumulate
from cudatrainer.nets.containers.sizes import file_size
from cudatrainer.nets.presets import PRESETS
from cudatrainer.runs.stages import stages_of
from tests.analysis.folders import section
from tests.own_architectures import edited
from tests.support import (
    ROOT,
    SAMPLE,
    assert_refused,
    assert_same_state,
    command,
    eval_net,
    sample_examples,
    succeed,
    train,
    train_arguments,
)

ROWS = 60144


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("threats") / "run", arch="threats", iterations=3)
    return folder


def raws(net, *flags):
    return [row["raw"] for row in eval_net(net, *flags)]


def test_the_file_is_format_17_with_the_table_after_the_biases(run):
    content, start = (run / "run.pnn").read_bytes(), 64 + 2 * 32 * (24576 + 1)
    assert struct.unpack_from("<I", content, 4) == (1018,)
    assert len(content) == file_size(PRESETS["caissa-17"].with_width(32)) + ROWS * 32
    weights = read_any(run / "run.ckpt").model.weights["TI weights"][0]
    table = np.frombuffer(content, np.int8, ROWS * 32, start).reshape(ROWS, 32)
    assert table.any() and np.abs(table - 255 * weights).max() <= 0.5001
    assert read_run(run).weights["layer"].tolist() == ["FT", "TI", "L1", "L2", "L3"]


def test_format_18_is_refused_until_a_file_gives_its_order(run, tmp_path):
    own = tmp_path / "engine.yaml"
    own.write_text(edited("threats", file__header=18, file__tensors=["TI weights", "FT weights", "FT biases"]))
    succeed("convertCheckpoint", run / "run.pnn", tmp_path / "18.pnn", "--to", "pnn", "--arch", own)
    next(tmp_path.glob("*.pnn.json")).unlink()  # the side file would tell the order
    assert_refused(
        command("evalNet", "--net", tmp_path / "18.pnn", "8/8/k1K5/8/8/8/8/8 w"), "format 18", "not confirmed"
    )
    assert raws(tmp_path / "18.pnn", "--arch", own) == raws(run / "run.pnn")


@pytest.mark.parametrize("old", ["caissa-15", "caissa-17"])
def test_a_net_without_threats_starts_with_a_table_of_zeros_and_its_evals(tmp_path, old):
    train(tmp_path / "old", arch=old, iterations=1)
    train(tmp_path / "new", arch="threats", net=tmp_path / "old/old.pnn", iterations=0)
    succeed("convertCheckpoint", tmp_path / "old/old.ckpt", tmp_path / "up.ckpt", "--to", "caissa", "--arch", "threats")
    assert raws(tmp_path / "new/new.pnn") == raws(tmp_path / "up.ckpt") == raws(tmp_path / "old/old.pnn")
    assert not read_net(tmp_path / "new/new.pnn")["TI weights"].any()
    train(tmp_path / "new", arch="threats", net=tmp_path / "old/old.pnn", iterations=1)
    assert read_any(tmp_path / "new/new.ckpt").model.weights["TI weights"].any()


def test_threats_cannot_be_dropped(run, tmp_path):
    arguments = run / "run.pnn", tmp_path / "x.pnn", "--to", "pnn", "--arch", "caissa-17"
    assert_refused(command("convertCheckpoint", *arguments), "lose its threats")


def test_a_resume_is_exact(device_name, tmp_path):
    flags = {
        "arch": "threats",
        "device": device_name,
        "batchSize": 16,
        "positionsPerIteration": 32,
        "validationPositions": 16,
    }
    flags |= {"optimizer": "ranger", "averageFrom": 0}
    train(tmp_path / "whole", iterations=2, threads=1, **flags)
    for _ in range(2):
        train(tmp_path / "parts", iterations=1, **flags)
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "parts/parts.ckpt")


def test_the_table_freezes_with_ft_and_circle_holds_it(device_name, run, tmp_path):
    succeed("convertCheckpoint", run / "run.ckpt", tmp_path / "circle", "--to", "circle")
    flags = {"device": device_name, "batchSize": 16, "positionsPerIteration": 32, "validationPositions": 16}
    train(tmp_path / "tuned", resume=tmp_path / "circle", freezeFeatureTransformer=True, iterations=1, **flags)
    before, after = (read_any(path).model.weights for path in (run / "run.ckpt", tmp_path / "tuned/tuned.ckpt"))
    assert [name for name in before if (before[name] == after[name]).all()] == [
        "FT weights",
        "factorizer",
        "FT biases",
        "TI weights",
    ]


def test_inspecting_and_permuting(run, tmp_path):
    out = succeed("inspectNet", "--net", run / "run.pnn", "--data", SAMPLE, "--maxPositions", "1K")
    assert ["TI weights", f"{ROWS * 32:,}"] in [row[:2] for row in section(out, "Weights")]
    succeed("permuteNet", "--net", run / "run.pnn", "--maxPositions", "1K", "--out", tmp_path / "p.pnn", SAMPLE)
    assert raws(tmp_path / "p.pnn") == raws(run / "run.pnn")
    net, features = read_net(run / "run.pnn"), sample_examples(200).features
    plain = accumulate(net, features)[2].max()
    net["TI weights"][:] = 100
    assert plain + 1000 < accumulate(net, features)[2].max() < 24000 < accumulator_bounds(net)[1]


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        ({"TI__weights__type": "int16", "TI__weights__clip": 1}, ["TI.weights.clip", "as bytes"]),
        ({"TI__weights__scale": 64}, ["TI.weights.scale", "255"]),
        ({"TI__weights__clip": 0.99}, ["TI.weights.clip", "127 / 255"]),
        ({"file__tensors": ["FT weights", "FT biases"]}, ["TI weights"]),
    ],
    ids=str,
)
def test_a_table_that_cannot_work_is_refused(tmp_path, change, facts):
    (tmp_path / "own.yaml").write_text(edited("threats", **change))
    assert_refused(command(*train_arguments(tmp_path / "run", arch=tmp_path / "own.yaml", iterations=1)), *facts)


def test_the_config_holds_the_published_recipe():
    first, second = (stage.settings for stage in stages_of(Settings.from_config(ROOT / "data/configs/threats.yaml")))
    keys = "arch", "bucket_leak", "training_length", "lr", "end_lr", "start_lambda", "end_lambda"
    assert [getattr(first, key) for key in keys] == ["threats", 0.5, 100, 1e-3, 5e-6, 0.9, 0.5]
    assert [getattr(second, key) for key in keys] == ["threats", 0.5, 120, 1e-4, 2.5e-6, 0, 0]
