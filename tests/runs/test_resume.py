"""A run in pieces is the run in one piece, and no command replaces another run's files by accident."""

import dataclasses
import shutil

import pytest

from cudatrainer.formats.checkpoint import read_checkpoint, read_summary, write_checkpoint
from tests.support import (
    SAMPLE,
    assert_refused,
    assert_same_state,
    command,
    contents,
    read_table,
    results,
    train,
    train_arguments,
)

RECIPE = {"bucketLeak": 0.3, "endLambda": 1, "trainingLength": 1e-5, "detailsInterval": 2048}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A finished run, with a snapshot at each iteration."""
    folder = tmp_path_factory.mktemp("old") / "run"
    train(folder, iterations=4, checkpointInterval=1024, **RECIPE)
    return folder


@pytest.fixture
def run(old, tmp_path):
    return shutil.copytree(old, tmp_path / "run")


def positions_in(run):
    return read_summary(run / "run.ckpt").positions


@pytest.mark.parametrize(
    ("device_name", "kind"),
    [
        *(("cpu", kind) for kind in ("new", "warm-up", "restart", "frozen")),
        *(pytest.param("cuda", kind, marks=pytest.mark.cuda) for kind in ("restart", "frozen")),
    ],
)
def test_repeating_a_command_continues_bit_for_bit(device_name, old, tmp_path, kind):
    flags = {
        "new": {"pieceCountTarget": True},
        "warm-up": {"net": old / "run.pnn", "reviveDeadNeurons": True},
        "restart": {"resume": old / "run.ckpt", "restartSchedule": True},
        "frozen": {"net": old / "run.pnn", "freezeFeatureTransformer": True},
    }[kind]
    flags |= RECIPE | {"device": device_name, "batchSize": 512}
    train(tmp_path / "whole", iterations=7, **flags)
    train(tmp_path / "split", iterations=4, **flags)
    assert "4,096" in train(tmp_path / "split", iterations=3, threads=3, **flags).out
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "split/split.ckpt")
    whole, split = results(tmp_path / "whole"), results(tmp_path / "split")
    # Each process leaves out the progress rows of its first two iterations, as Caissa does.
    assert [row for row in whole[0] if row["positions"] not in ("5120", "6144")] == split[0]
    assert whole[1:] == split[1:]


def test_a_plain_resume_takes_the_recipe_from_the_trailer(run, tmp_path):
    train(tmp_path / "whole", iterations=6, **RECIPE)
    outcome = command(
        "trainCudaNetwork", "--name", run, f"--resume={run / 'run.ckpt'}", "--iterations", 2, "--device=cpu"
    )
    assert outcome.status == 0 and "Changing" not in outcome.out
    assert_same_state(tmp_path / "whole/whole.ckpt", run / "run.ckpt")
    assert "Changing LR 0.001 -> 0.002" in train(run, resume="auto", LR=2e-3, iterations=1).out
    assert len(list(run.glob("run-settings*.txt"))) == 3


def test_restart_schedule_keeps_adam_and_the_recipe(old, tmp_path):
    train(tmp_path / "run", resume=old / "run.ckpt", restartSchedule=True, iterations=1)
    checkpoint = read_checkpoint(tmp_path / "run/run.ckpt")
    assert (checkpoint.positions, checkpoint.model.steps["FT"]) == (1024, 20)
    assert (
        checkpoint.run["settings"] | {"resume": None, "restartSchedule": False, "checkpointInterval": 1024}
        == read_summary(old / "run.ckpt").run["settings"]
    )


def test_restart_schedule_with_a_recipe_of_its_own_takes_that_ones_defaults(old, tmp_path):
    train(tmp_path / "run", resume=old / "run.ckpt", restartSchedule=True, recipe="caissa", iterations=1)
    run = read_summary(tmp_path / "run/run.ckpt").run
    assert (run["settings"]["bucketLeak"], run["warmup_iterations"]) == (0, 50)


def test_a_checkpoint_without_a_trailer_resumes(old, tmp_path):
    write_checkpoint(tmp_path / "caissa.ckpt", dataclasses.replace(read_checkpoint(old / "run.ckpt"), run=None))
    assert "no trailer" in train(tmp_path / "run", resume=tmp_path / "caissa.ckpt", iterations=1).out
    train(tmp_path / "run", resume=tmp_path / "caissa.ckpt", iterations=1)
    assert positions_in(tmp_path / "run") == 6144


def test_stop_at_is_absolute(run):
    before = contents(run)
    assert "--stopAt" in train(run, stopAt="4K", **RECIPE).out
    assert contents(run) == before
    train(run, stopAt=5121, **RECIPE)
    assert positions_in(run) == 6144


def test_auto_passes_over_damaged_checkpoints(run, old):
    for name in ("run.ckpt", "run-best.ckpt", "run-0.000004096B.ckpt"):
        content = bytearray((run / name).read_bytes())
        content[5000] ^= 1
        (run / name).write_bytes(content)
    outcome = train(run, resume="auto", stopAt=4096)
    assert outcome.err.count("passing over") == 3 and "at 3,072 positions" in outcome.out
    assert_same_state(run / "run.ckpt", old / "run.ckpt")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"seed": 2}, ["seed 12345 -> 2"]),
        ({"data": SAMPLE / "selfplay-1.dat"}, ["dataFingerprint"]),
        ({"resume": "run-0.000001024B.ckpt", "LR": 0.1}, ["4,096", "LR 0.001 -> 0.1"]),
    ],
)
def test_a_different_run_needs_overwrite(run, monkeypatch, flags, words):
    monkeypatch.chdir(run)
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    assert_refused(command(*train_arguments(run, **RECIPE | flags)), *words, "--name", "--resume auto", "--overwrite")
    assert contents(run) == before
    train(run, **RECIPE | flags, overwrite=True, iterations=1)
    assert positions_in(run) <= 2048 and not list(run.glob("*4096B*")) and (run / "notes.txt").exists()
    assert max(int(row["positions"]) for row in results(run)[1]) == positions_in(run)


def test_a_folder_of_the_cpp_trainer_is_not_replaced(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run-progress.tsv").write_text("iteration\tpositions\n2\t6291456\n")
    assert_refused(command(*train_arguments(tmp_path / "run")), tmp_path / "run", "--overwrite")


def test_moved_data_is_the_same_run(run, tmp_path):
    train(run, **RECIPE, data=shutil.copytree(SAMPLE, tmp_path / "moved"), iterations=1)
    assert positions_in(run) == 5120


def test_tables_are_repaired_after_a_crash(run, tmp_path):
    train(tmp_path / "whole", iterations=8, **RECIPE)
    for name in ("progress", "weights", "test-positions"):
        ahead = (tmp_path / f"whole/whole-{name}.tsv").read_text()
        (run / f"run-{name}.tsv").write_text(ahead[:-7])
    train(run, stopAt=8192, **RECIPE)
    assert results(run)[1:] == results(tmp_path / "whole")[1:]
    assert [row["positions"] for row in read_table(run / "run-progress.tsv")] == ["3072", "4096", "7168", "8192"]
