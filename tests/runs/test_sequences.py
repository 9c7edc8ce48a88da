"""Commands in the orders that long projects come to: going back, moving, copying, and taking over from Caissa."""

import dataclasses
import os
import shutil

import pytest

from cudatrainer.formats.checkpoint import read_checkpoint, read_summary, write_checkpoint
from cudatrainer.runs.saved_nets import describe
from tests.support import SAMPLE, assert_refused, command, contents, same_bytes, train, train_arguments

EACH = {"checkpointInterval": 1024}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("a", iterations=6, **EACH)


def positions_of(path):
    return read_summary(path).positions


def test_a_replay_with_another_interval_keeps_the_better_best(tmp_path):
    frozen = {"LR": 0, "endLR": 0}  # the metric is then noise, which short intervals have more of
    train("b", stopAt=10240, **frozen, **EACH)
    best = contents(tmp_path / "b")["b-best.pnn"], read_summary(tmp_path / "b/b-best.ckpt").run["metric"]
    train("b", resume="b/b-0.000001024B.ckpt", checkpointInterval=5120, stopAt=11264, **frozen)
    train("b", resume="auto", stopAt=30720, **frozen)
    assert (contents(tmp_path / "b")["b-best.pnn"], read_summary(tmp_path / "b/b-best.ckpt").run["metric"]) == best


def test_going_back_with_overwrite_restores_the_best_of_what_remains(tmp_path):
    earlier = [tmp_path / f"a/a-0.00000{positions}B.ckpt" for positions in (1024, 2048)]
    best = min(earlier, key=lambda path: read_summary(path).run["metric"])
    train("a", resume=earlier[1], LR=0.002, overwrite=True, iterations=0)
    assert all(same_bytes(best.with_suffix(suffix), f"a/a-best{suffix}") for suffix in (".ckpt", ".pnn"))


def test_a_run_that_continues_in_another_folder_gets_a_best_there(tmp_path):
    train("b", resume="a/a.ckpt", LR=1, iterations=2)
    assert positions_of(tmp_path / "b/b-best.ckpt") > 6144


def test_a_repeated_replay_moves_on(tmp_path):
    for expected in (2048, 3072, 4096):
        train("a", resume="a/a-0.000001024B.ckpt", iterations=1)
        assert positions_of(tmp_path / "a/a.ckpt") == expected


@pytest.mark.parametrize(
    "start",
    [{"net": "a/a.pnn", "overwrite": True}, {"resume": "a/a.ckpt"}, {"resume": "a/a.ckpt", "restartSchedule": True}],
)
def test_a_moved_project_continues(tmp_path, monkeypatch, start):
    shutil.copytree(SAMPLE, "data")
    train("b", data="data", iterations=1, **start)
    (tmp_path / "moved").mkdir()
    for name in ("a", "b", "data"):
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    before = positions_of(tmp_path / "moved/b/b.ckpt")
    train("b", data="data", iterations=1, **start)
    assert positions_of(tmp_path / "moved/b/b.ckpt") == before + 1024


def test_two_nets_at_one_path_begin_different_runs():
    for name, net in (("b", "a/a.pnn"), ("c", "a/a-0.000001024B.pnn")):
        shutil.copy(net, "start.pnn")
        train(name, net="start.pnn", iterations=1)
    assert_refused(command(*train_arguments("b", resume="c/c.ckpt")), "--overwrite")
    assert_refused(command(*train_arguments("b", net="start.pnn")), "another start.pnn", "--resume auto")
    os.remove("start.pnn")
    assert "continuing" in train("b", net="start.pnn", iterations=1).out


def test_the_first_command_means_its_whole_recipe():
    train("a", resume="auto", LR=1e-5, startLambda=1, iterations=1)
    assert "Changing LR 1e-05 -> 0.001; startLambda 1 -> 0" in train("a", iterations=1).out


def test_a_copied_folder_points_to_its_checkpoint():
    shutil.copytree("a", "b")
    assert_refused(command(*train_arguments("b", resume="auto")), "--resume b/a.ckpt")
    assert "--resume b/a.ckpt" in train("b", iterations=0).err


def test_a_reached_stop_writes_nothing(tmp_path):
    before = {path: path.stat().st_ino for path in (tmp_path / "a").iterdir()}
    train("a", stopAt=6144)
    train("a", stopAt=1024, resume="a/a-0.000001024B.ckpt")
    assert {path: path.stat().st_ino for path in (tmp_path / "a").iterdir()} == before


def test_taking_over_a_folder_of_caissas(tmp_path):
    folder, checkpoint = tmp_path / "c", read_checkpoint(tmp_path / "a/a.ckpt")
    folder.mkdir()
    write_checkpoint(folder / "c-20B.ckpt", dataclasses.replace(checkpoint, positions=20 * 10**9, run=None))
    (folder / "c-settings.txt").write_text("LR=0.00100000005\nstartLambda=0.9\nbatchSize=256\ndecisiveSkip=false\n")
    (folder / "c.pnn").write_text("a later net")
    before = contents(folder)
    train("c", resume="auto", stopAt="20B")
    assert contents(folder) == before
    assert "memorising" not in train("c", resume="auto", iterations=1, LR=None, batchSize=None).err
    settings = read_checkpoint(folder / "c.ckpt").run["settings"]
    assert [settings[flag] for flag in ("LR", "startLambda", "batchSize")] == [1e-3, 0.9, 256]


def test_a_net_that_is_newer_than_its_checkpoint_is_listed_without_its_facts(tmp_path):
    assert describe(tmp_path / "a/a.pnn")[:2] == (tmp_path / "a/a.pnn", 6144)
    os.utime("a/a.pnn", (2**32, 2**32))
    assert describe(tmp_path / "a/a.pnn")[1:] == (None, "")
