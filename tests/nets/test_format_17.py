"""Caissa's format 17: upgrading to it, training it, and every command on it."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest

from cudatrainer import Settings, Trainer
from cudatrainer.diagnostics.checks import check_kernels
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.formats.exchange import read_any, write_any
from cudatrainer.formats.net_files import identify, read_net, write_net
from cudatrainer.nets.presets import PRESETS
from tests.analysis.folders import section
from tests.formula_net import formula_net
from tests.support import (
    GOLDEN,
    SAMPLE,
    TINY_RUN,
    assert_refused,
    assert_same_model,
    assert_same_state,
    assert_same_tensors,
    command,
    golden_evals,
    sample_examples,
    train,
    train_arguments,
)

CAISSA_17 = PRESETS["caissa-17"]
FEN = "r3k2r/ppp2ppp/2n1q3/8/8/2N1B3/PPP2PPP/R3K2R w"


def upgrade(source, target, layout):
    outcome = command("convertCheckpoint", source, target, "--to", layout, "--arch", "caissa-17")
    assert outcome.status == 0, outcome.err
    return target


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(root / "old", iterations=3)
    train(root / "new", iterations=3, arch="caissa-17")
    return root


def test_the_upgraded_formula_net_has_each_output_bucket_twice_and_the_golden_outputs(device_name, tmp_path):
    write_net(tmp_path / "15.pnn", formula_net())
    old, new = (tmp_path / "15.pnn").read_bytes(), upgrade(tmp_path / "15.pnn", tmp_path / "17.pnn", "pnn").read_bytes()
    shared, output_bucket = len(old) - 8 * 25408, 25408
    doubled = b"".join(2 * old[at : at + output_bucket] for at in range(shared, len(old), output_bucket))
    assert len(new) == 75_907_136 and new == b"NNSC\x11" + old[5:shared] + doubled

    table = command(
        "evalNet", "--net", tmp_path / "17.pnn", "--fens", GOLDEN / "evals.tsv", "--device", device_name
    ).out
    rows, examples = golden_evals(CAISSA_17)
    expected = [
        [str(output_bucket), row["raw"], row["eval"]]
        for output_bucket, row in zip(examples.output_buckets, rows, strict=True)
    ]
    assert [line.split("\t")[1:] for line in table.splitlines()[1:]] == expected


@pytest.mark.parametrize("layout", ["caissa", "circle"])
def test_a_checkpoint_upgrades_with_its_adam_state_and_goes_on(runs, tmp_path, layout):
    old, new = read_any(runs / "old/old.ckpt"), read_any(upgrade(runs / "old/old.ckpt", tmp_path / "17", layout))
    assert (new.positions, new.model.steps, new.run["cursor"]) == (old.positions, old.model.steps, old.run["cursor"])
    assert new.run["settings"] == old.run["settings"] | {"arch": "caissa-17"}
    for before, after in zip(old.model.floats, new.model.floats, strict=True):
        assert_same_tensors({name: a.repeat(2, axis=0) if len(a) == 8 else a for name, a in before.items()}, after)

    assert "Changing" not in train(tmp_path / "run", resume=tmp_path / "17", iterations=1).out
    l3 = read_net(tmp_path / "run/run.pnn")["L3 weights"]
    assert len(l3) == 16 and not np.array_equal(l3[6], l3[7])
    assert_refused(command(*train_arguments(runs / "old", resume=tmp_path / "17")), "caissa-15 -> caissa-17")


def test_a_checkpoint_that_names_no_architecture_is_known_by_its_shapes(runs, tmp_path):
    checkpoint = read_any(runs / "new/new.ckpt")
    write_any(tmp_path / "caissa", replace(checkpoint, run=None), "caissa")
    write_any(tmp_path / "circle", checkpoint, "circle")
    (tmp_path / "circle.json").unlink()
    for name in ("caissa", "circle"):
        assert_same_model(read_any(tmp_path / name).model, checkpoint.model)
    checkpoint.run["settings"]["arch"] = "caissa-99"
    write_any(tmp_path / "later", checkpoint, "caissa")
    assert_refused(command("inspectCheckpoint", tmp_path / "later"), "caissa-99", "newer")


def test_a_loaded_file_decides_and_a_contradiction_names_both(runs, tmp_path):
    net, checkpoint, both = runs / "new/new.pnn", runs / "new/new.ckpt", ("caissa-15", "caissa-17")
    for number, start in enumerate(
        [{"net": net}, {"resume": checkpoint}, {"resume": checkpoint, "restartSchedule": True}]
    ):
        folder = tmp_path / str(number) / "run"
        assert_refused(command(*train_arguments(folder, **start, arch="caissa-15")), *both)
        train(folder, **start, iterations=0)
        assert identify(folder / "run.pnn").container.version == 17
        assert "new." not in train(folder, **start, arch="caissa-17", iterations=0).err  # no warning of the file
    assert_refused(command(*train_arguments(runs / "new")), "--overwrite", *both)
    assert_refused(command("evalNet", "--net", net, "--arch", "caissa-15", FEN), *both)
    assert_refused(command("convertCheckpoint", net, tmp_path / "x", "--to", "pnn", "--arch", "caissa-15"), *both)


def test_a_config_and_the_python_api_name_it_and_it_resumes_bit_for_bit(runs, tmp_path):
    (tmp_path / "run.yaml").write_text("arch: caissa-17\n")
    train(tmp_path / "run", config=tmp_path / "run.yaml", iterations=2)
    settings = Settings.from_flags(TINY_RUN).changed(name=tmp_path / "run", arch="caissa-17", iterations=1)
    with Trainer(settings, quiet=True) as trainer:
        assert_same_state(trainer.run().checkpoint, runs / "new/new.ckpt")


def test_the_kernels_match_the_reference_on_real_positions(device):
    architecture = CAISSA_17.with_width(32)
    model, examples = lively_model(architecture), sample_examples(1500, 0.5, architecture)
    assert len(set(examples.output_buckets)) == 16
    assert all(check.passed for check in check_kernels(Harness(device, model, [examples]), model, examples))


def test_the_other_commands(runs, tmp_path, monkeypatch):
    net = runs / "new/new.pnn"
    _, output_bucket, _, value = command("evalNet", "--net", net, FEN).out.splitlines()[1].split("\t")
    assert output_bucket == "11"
    monkeypatch.setattr("sys.stdin", io.StringIO(FEN))
    assert f"eval {value} " in command("shell", runs / "new").out
    for path in (net, runs / "new/new.ckpt"):
        assert "arch: caissa-17" in command("inspectCheckpoint", path).out

    errors = section(command("inspectNet", "--net", net, "--data", SAMPLE, "--maxPositions", "2K").out, "RMSE")
    assert [row[:2] for row in errors[14:16]] == [["14", "30-32, no queen"], ["15", "30-32, a queen"]]
    assert command("permuteNet", "--net", net, "--out", tmp_path / "p.pnn", "--maxPositions", "1K", SAMPLE).status == 0
    assert identify(tmp_path / "p.pnn").container.version == 17
    assert ["arch", "caissa-15", "caissa-17"] in section(
        command("compareRuns", runs / "old", runs / "new").out, "Settings"
    )
    assert command("dataStats", "--arch", "caissa-17", GOLDEN / "records.dat").out.count("\nvariant\t") == 16

    small = "--arch", "caissa-17", "--device", "cpu", "--accumulatorSize", 32, "--batchSize", 64
    outcome = command("selfTest", *small)
    assert outcome.status == 0 and "16 output buckets" in outcome.out
    sizes = "--positionsPerIteration", 128, "--validationPositions", 64, "--seconds", 0.01
    assert json.loads(command("benchmark", *small, *sizes, "--json").out)["arch"] == "caissa-17"
