"""Validation never scores what training sees, or else the run says so."""

import shutil
from pathlib import Path

import pytest

from cudatrainer import Trainer, read_run
from cudatrainer.dataset.features import make_examples
from cudatrainer.formats.checkpoint import read_summary
from tests.analysis.folders import section
from tests.support import (
    SAMPLE,
    assert_refused,
    command,
    same_bytes,
    sample_records,
    succeed,
    tiny,
    train,
    train_arguments,
)

RECORDS = sample_records(60000)
FLAT = {"arch": "bullet-simple", "recipe": "caissa", "data": "data", "iterations": 1}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    RECORDS[:20000].tofile("data/a.dat")
    return tmp_path / "data"


def last_line(outcome):
    return outcome.out.splitlines()[-1]


def hold_out_of(name):
    return read_summary(f"{name}/{name.split('/')[-1]}.ckpt").run["terms"]["hold_out"]


def test_the_samples_validation_folder_gives_a_plain_last_line():
    outcome = train("run", **FLAT | {"data": SAMPLE})
    assert f"Validation: 50,164 positions in 1 file, from {SAMPLE / 'validation'}" in outcome.out
    lead, error = last_line(outcome).rsplit(" ", 1)
    assert lead == "Final net: run/run.bin, 1,024 positions, validation RMSE" and 0 < float(error) < 1
    assert train("same", **FLAT | {"data": SAMPLE}, validationData=SAMPLE / "validation").out.endswith(f" {error}\n")


def test_training_never_sees_a_validated_position():
    with Trainer(tiny("run", **FLAT, filters="none", validationPositions="1M"), quiet=True) as trainer:
        run = trainer._driver.run
        trained = run.training_data.draw("all of it", 60000)
        validated = run.training_data.validation

    seen = set(map(bytes, make_examples(trained, run.architecture).features))
    assert 500 < len(validated.targets) < 700 and len(seen) > 18000
    assert not seen & set(map(bytes, validated.features))


def test_the_rule_ignores_the_seed_and_holds_when_the_data_grows(data):
    assert "optimistic" in last_line(outcome := train("run", **FLAT)) and not outcome.err
    train("other", **FLAT, seed=7)
    before = hold_out_of("run")
    RECORDS[20000:].tofile("data/b.dat")
    shutil.copytree(SAMPLE / "validation", data / "validation")
    assert "held out by pawns" in train("run", **FLAT).out
    assert hold_out_of("run") == hold_out_of("other") == before


def test_a_small_set_gives_a_training_error_which_names_no_winner():
    RECORDS[:9999].tofile("data/a.dat")
    for name, rate in (("runs/a", 1e-3), ("runs/b", 1e-2)):
        assert "a training error" in last_line(train(name, **FLAT, LR=rate))
    assert read_run("runs/a").settings["bestBy"] == "train_rmse"
    train("runs/c", **FLAT, validationData=SAMPLE / "validation")
    out = succeed("compareRuns", "runs")
    assert [row[0] for row in section(out, "Ranking by the final validation error")] == ["c"]
    assert len(section(out, "Ranking by the final error on training data")) == 2 and "leads" not in out


@pytest.mark.parametrize("given", ["data/val.dat", "copy.dat"])
def test_a_validation_file_within_the_data_is_not_trained_on(given):
    RECORDS[20000:25000].tofile("copy.dat")
    train("apart", **FLAT, validationData="copy.dat")
    shutil.copy("copy.dat", "data/val.dat")
    assert "Not trained on, since it is validation data: data/val.dat" in train("run", **FLAT, validationData=given).out
    assert same_bytes("apart/apart.bin", "run/run.bin")


def test_one_file_cannot_be_both():
    assert_refused(command(*train_arguments("run", **FLAT, validationData="data/a.dat")), "nothing is left to train on")


def test_a_validation_folder_may_grow_but_not_go(data):
    (data / "validation").mkdir()
    RECORDS[30000:31000].tofile("data/validation/a.dat")
    train("run", **FLAT)
    RECORDS[31000:32000].tofile("data/validation/b.dat")
    assert "Validation: 2,000 positions" in train("run", **FLAT).out
    shutil.rmtree("data/validation")
    assert_refused(command(*train_arguments("run", **FLAT, resume="auto")), "validation", "put it back")


@pytest.mark.parametrize("start_from", ["checkpoint", "net"])
def test_a_later_stage_holds_out_what_the_first_did(start_from):
    RECORDS[:12000].tofile("late.dat")
    stages = [{"trainingLength": "1.024K"}, {"trainingLength": "1.024K", "data": "late.dat", "startFrom": start_from}]
    with Trainer(tiny("run", **FLAT | {"iterations": None}, stages=stages), quiet=True) as trainer:
        trainer.run()
    train("alone", **FLAT | {"data": "late.dat"})
    assert hold_out_of("run/stage1") == hold_out_of("run/stage2") != hold_out_of("alone")


def test_weights_that_have_seen_all_the_data_give_an_optimistic_error():
    train("first", **FLAT, validationData=SAMPLE / "validation")
    assert "first weights may have been trained on" in last_line(train("second", **FLAT, net="first/first.bin"))


def test_the_weights_of_the_paths_leave_the_validation_set_alone():
    RECORDS[20000:40000].tofile("b.dat")
    flags = FLAT | {"data": ["data", "b.dat"], "iterations": 0}
    errors = set()
    for name, weights in (("a", "1,9"), ("b", "9,1")):
        with Trainer(tiny(f"runs/{name}", **flags, dataWeights=weights), quiet=True) as trainer:
            errors.add(trainer.run().val_rmse)
    assert len(errors) == 1 and "validation sets" not in command("compareRuns", "runs").err


def test_runs_on_data_that_has_grown_between_them_get_no_verdict():
    flags = FLAT | {"validationData": SAMPLE / "validation", "stopAt": 1024}
    train("runs/a", **flags)
    RECORDS[20000:].tofile("data/b.dat")
    train("runs/b", **flags, beta1=0.8)
    out = " ".join(succeed("compareRuns", "runs").split())
    assert "The runs saw other data" in out and "leads" not in out


def test_data_that_the_first_weights_were_trained_on_gives_no_held_out_error():
    RECORDS[:9000].tofile("seen.dat"), RECORDS[9000:18000].tofile("new.dat"), RECORDS[18000:19000].tofile("unseen.dat")
    train("first", **FLAT | {"data": "seen.dat", "validationData": "unseen.dat"})
    for start in ({"net": "first/first.bin"}, {"resume": "first/first.ckpt"}):
        for validation, is_optimistic in (("seen.dat", True), ("unseen.dat", False)):
            flags = FLAT | start | {"data": "new.dat", "validationData": validation}
            assert ("optimistic" in train(f"{validation}-{next(iter(start))}", **flags).out) == is_optimistic


def test_recipes_with_their_own_filters_share_a_validation_set():
    for recipe in ("auto", "bullet", "nnue-pytorch"):
        train(recipe, **FLAT | {"recipe": recipe, "data": SAMPLE})
    outcome = command("compareRuns", "auto", "bullet", "nnue-pytorch")
    assert len(section(outcome.out, "Ranking")) >= 3 and outcome.out.count("Ranking") == 1
    assert "validation sets" not in outcome.err
    sets = [Trainer(tiny("unused", data=SAMPLE, recipe=recipe), quiet=True) for recipe in ("caissa", "nnue-pytorch")]
    first, second = (each._driver.run.training_data.validation for each in sets)
    assert (first.features == second.features).all()


def test_a_restart_in_the_runs_own_folder_keeps_its_data():
    train("run", **FLAT)
    flags = {"resume": "auto", "restartSchedule": True, "data": None, "overwrite": True, "recipe": None}
    assert "from data\n" in train("run", **FLAT | flags).out.replace(f"{Path.cwd()}/", "")


def test_a_validation_folder_that_comes_later_is_pointed_out():
    train("run", **FLAT)
    shutil.copytree(SAMPLE / "validation", "data/validation")
    assert "began without data/validation" in train("run", **FLAT).out
