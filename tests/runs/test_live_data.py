"""Data that grows, moves or is damaged while a run trains on it, or between two of its processes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from cudatrainer.dataset.filters import TARGET_SHARES, keep_for_target
from cudatrainer.formats.checkpoint import read_summary
from tests.support import (
    assert_refused,
    assert_same_state,
    assert_warned,
    before_step,
    command,
    contents,
    sample_records,
    train,
    train_arguments,
)

RECORDS = sample_records(60000)
# A window of this data lasts about three iterations, so the files are read again and again.
ON_DATA = {"data": "data", "positionsPerIteration": 4096, "threads": 1}
PLENTY = 100


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("data")
    for name, first in (("data/a.dat", 0), ("data/b.dat", 10000), ("other.dat", 20000), ("held-out.dat", 30000)):
        RECORDS[first : first + 10000].tofile(name)


def append(path, count):
    with open(path, "ab") as file:
        file.write(RECORDS[-count:].tobytes())


def saved(path="run/run.ckpt"):
    return read_summary(Path(path))


@pytest.mark.parametrize("overwrite", [None, True])
@pytest.mark.parametrize(
    "start",
    [{}, {"net": "old/old.pnn"}, {"resume": "old/old.ckpt"}, {"resume": "old/old.ckpt", "restartSchedule": True}],
    ids=str,
)
def test_repeating_a_command_continues_on_data_that_has_changed(start, overwrite):
    train("old", iterations=0)
    flags = ON_DATA | start | {"overwrite": overwrite, "iterations": 1, "validationData": "held-out.dat"}
    train("run", **flags)
    append("data/a.dat", 1)
    assert "20,000 positions in 2 files -> 20,001 positions in 2 files" in train("run", **flags).out
    shutil.copy("other.dat", "data")
    append("held-out.dat", 5)
    out = train("run", **flags).out
    assert "Data: 30,001 positions in 3 files" in out and "10,000 positions in 1 file -> 10,005" in out
    os.remove("data/a.dat")
    train("run", **flags)
    os.rename("data", "moved")
    assert "Changing" not in train("run", **flags | {"data": "moved"}).out
    assert saved().positions == 5 * 4096


def test_new_records_are_trained_on():
    for name in ("run", "same"):
        train(name, **ON_DATA, iterations=1)
    train("same", **ON_DATA, iterations=1)
    append("data/a.dat", 10000)
    train("run", **ON_DATA, iterations=1)
    assert contents(Path("run"))["run.pnn"] != contents(Path("same"))["same.pnn"]


def test_the_first_command_is_still_known_after_a_detour_to_other_data():
    train("run", **ON_DATA, iterations=1)
    train("run", **ON_DATA | {"data": "other.dat"}, resume="auto", iterations=1)
    append("data/a.dat", 1)
    train("run", **ON_DATA, iterations=1, overwrite=True)
    assert saved().positions == 3 * 4096


@pytest.mark.parametrize("start", [{}, {"resume": "old/old.ckpt"}], ids=str)
def test_a_run_that_died_before_its_first_checkpoint_begins_again_on_grown_data(start):
    train("old", **ON_DATA, iterations=0)
    train("run", **ON_DATA, **start, iterations=1)
    os.remove("run/run.ckpt")
    append("data/a.dat", 1)
    train("run", **ON_DATA, **start, iterations=2)
    assert saved().positions == 2 * 4096


def test_going_back_on_grown_data_is_no_replay():
    train("run", **ON_DATA, iterations=3, checkpointInterval=4096)
    append("data/a.dat", 1)
    assert_refused(command(*train_arguments("run", **ON_DATA, resume="run/run-0.000004096B.ckpt")), "--overwrite")


def replace_with_a_fifo():
    os.remove("data/a.dat")
    os.mkfifo("data/a.dat")


@pytest.mark.parametrize(
    ("accident", "fact"),
    [
        (lambda: os.rename("data/a.dat", "data/c.dat"), "No such file"),
        (lambda: os.rename("other.dat", "data/a.dat"), "replaced"),
        (lambda: Path("data/a.dat").write_bytes(RECORDS[20000:].tobytes()), "data/a.dat: the file has"),
        (lambda: os.truncate("data/a.dat", 32 * 9999), "shorter"),
        (replace_with_a_fifo, "data/a.dat"),
    ],
    ids=["renamed", "moved over", "copied over", "cut", "a FIFO"],
)
def test_a_file_that_is_lost_in_a_run_gives_a_save_and_then_the_error(accident, fact):
    shutil.copytree("data", "kept")
    with before_step(40, accident):
        assert_refused(command(*train_arguments("run", **ON_DATA, iterations=PLENTY)), "data/a.dat", fact)
    assert saved().positions >= 2 * 4096
    train("whole", **ON_DATA | {"data": "kept"}, stopAt=saved().positions)
    assert_same_state(Path("run/run.ckpt"), Path("whole/whole.ckpt"))
    assert contents(Path("run"))["run.pnn"] == contents(Path("whole"))["whole.pnn"]
    assert saved().run["cursor"] == saved("whole/whole.ckpt").run["cursor"]


def grow_by_a_copy():
    append(shutil.copy("data/a.dat", "copy"), 100)
    os.rename("copy", "data/a.dat")


@pytest.mark.parametrize(("growth", "warnings"), [(lambda: append("data/a.dat", 100), 0), (grow_by_a_copy, 1)])
def test_a_file_that_grows_in_a_run_changes_no_bit(growth, warnings):
    train("whole", **ON_DATA, iterations=20)
    with before_step(3, growth):
        assert train("run", **ON_DATA, iterations=20).err.count("data/a.dat") == warnings
    assert_same_state(Path("run/run.ckpt"), Path("whole/whole.ckpt"))


@pytest.mark.parametrize(
    ("first", "change", "is_anew"),
    [
        ({"bestBy": "val_rmse"}, {"data": "other.dat"}, True),
        ({}, {"validationSeed": 2}, True),
        ({}, {"seed": 2, "endLambda": 1}, False),
        ({"bestBy": "val_rmse"}, {"validationPositions": 600}, True),
        ({"bestBy": "val_rmse"}, {"decisiveSkip": True}, True),
        ({"bestBy": "val_rmse", "validationData": "held-out.dat"}, {"data": "other.dat"}, False),
        ({"bestBy": "train_rmse"}, {"data": "other.dat"}, True),
        ({"bestBy": "train_rmse"}, {"endLambda": 1}, True),
        ({"bestBy": "train_rmse"}, {"validationData": "held-out.dat"}, False),
    ],
    ids=str,
)
def test_the_best_is_chosen_anew_when_its_measure_changes(first, change, is_anew):
    flags = ON_DATA | first | {"checkpointInterval": 8192}
    train("run", **flags, iterations=2)
    assert (
        "chosen anew" in train("run", **flags | change, resume="auto", LR=0.3, iterations=2).out
    ) == is_anew  # a worse net
    assert saved("run/run-best.ckpt").positions == (16384 if is_anew else 8192)


def test_every_start_prints_its_paths_and_a_restart_keeps_them():
    first = train("old", **ON_DATA, validationData="held-out.dat", bucketLeak=0.5, iterations=1).out
    again = command("trainCudaNetwork", "--name", "old", "--resume", "auto", "--iterations", 0, "--device", "cpu").out
    restart = "--resume", "old/old.ckpt", "--restartSchedule", "--LR", 0.5
    restarted = command("trainCudaNetwork", "--name", "new", *restart, "--iterations", 0, "--device", "cpu").out
    for out in (first, again, restarted):
        lines = dict(line.split(": ", 1) for line in out.splitlines() if line.startswith(("Data", "Validation")))
        assert lines["Data"].endswith("data") and lines["Validation"].endswith("held-out.dat")
    assert "Changing LR 0.001 -> 0.5\n" in restarted


@pytest.mark.parametrize("flag", ["data", "validationData"])
@pytest.mark.parametrize("size", [16 << 20, 16 << 30])
def test_a_file_that_is_mostly_zeros_after_a_good_start_is_refused(flag, size):
    RECORDS[:256].tofile("zeros.dat")
    os.truncate("zeros.dat", size)
    assert_refused(command(*train_arguments("run", **{flag: "zeros.dat"}, iterations=1)), "zeros.dat", "mostly invalid")
    assert not os.path.exists("run")


def test_a_file_is_judged_as_a_whole():
    records = RECORDS[:20000].copy()
    records[:300] = 0
    records.tofile("bad-start.dat")
    assert_warned(train("run", data="bad-start.dat", iterations=1), "300 invalid")
    records = RECORDS[:20000].copy()
    records[300:9000] = records[11000:19000] = 0
    records.tofile("between-the-probes.dat")
    assert_refused(command(*train_arguments("other", data="between-the-probes.dat", iterations=1)), "mostly invalid")


def test_a_rare_piece_count_starves_no_other_and_is_named(warnings):
    pieces = np.bitwise_count(RECORDS[:, 0].view(np.uint64))
    counts = np.bincount(pieces[pieces > 3] // 2, minlength=len(TARGET_SHARES))
    keep = keep_for_target(np.kron(counts, [1, 0])[:-1])
    assert not warnings and np.allclose(keep * counts / (keep @ counts), TARGET_SHARES / TARGET_SHARES.sum())
    counts[3] = 2
    starved = keep_for_target(np.kron(counts, [1, 0])[:-1])
    assert starved[3] == 1 and starved @ counts > 0.9 * keep @ counts
    assert len(warnings) == 1 and "6 or 7 pieces" in warnings[0]


def test_a_run_warns_of_a_rare_piece_count():
    is_rare = np.bitwise_count(RECORDS[:, 0].view(np.uint64)) // 2 == 3
    RECORDS[~is_rare | (np.cumsum(is_rare) < 10)].tofile("rare.dat")
    assert_warned(train("run", data="rare.dat", pieceCountTarget=True, iterations=1), "6 or 7 pieces")


def test_a_run_that_writes_bin_nets_keeps_them_apart_from_its_data():
    os.rename("data/a.dat", "data/data.bin")
    before = contents(Path("data"))
    for data in ("data", "data/data.bin"):
        assert_refused(command(*train_arguments("data", data=data, arch="bullet-simple", overwrite=True)), "mixed up")
    assert contents(Path("data")) == before


@pytest.mark.parametrize("converter", ["convertData", "shuffleData"])
def test_a_link_to_an_input_does_not_double_it(converter):
    os.symlink("a.dat", "data/latest.dat")
    os.symlink("data", "latest")
    os.mkdir("tree")
    for name in ("first", "latest"):
        os.symlink("../data", f"tree/{name}")
    flags = ["--keepAll", "tree"] if converter == "convertData" else []
    assert_warned(command(converter, "--out", "out.dat", *flags, "data", "latest"), "latest", "again")
    assert os.path.getsize("out.dat") == 32 * 20000
    assert_warned(train("run", data="data", iterations=0), "latest.dat", "twice")
