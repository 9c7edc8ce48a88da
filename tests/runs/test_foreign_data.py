"""Runs on other trainers' data, as it is."""

import numpy as np
import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.board.records import as_fields
from cudatrainer.dataset.files import DataSet
from cudatrainer.settings import Settings
from cudatrainer.training.data import TrainingData
from tests.dataset.importers.games import plies_of, random_games, with_steady_scores
from tests.dataset.importers.writers import WRITERS
from tests.runs.kill_at_random import kill_at_random
from tests.support import (
    assert_refused,
    assert_warned,
    command,
    contents,
    results,
    same_bytes,
    sample_records,
    succeed,
    train,
    train_arguments,
)

GAMES = list(map(with_steady_scores, random_games(3, 40)))
SUFFIXES = {"binpack": "binpack", "bin": "bin", "viri": "vf", "bullet": "data", "marlin": "bin"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name, suffix in SUFFIXES.items():
        (tmp_path / "data" / f"{name}.{suffix}").write_bytes(WRITERS[name](GAMES))
    return tmp_path / "data"


def test_a_mix_resumes_to_the_same_net_and_leaves_the_data_alone(tmp_path, folder):
    before, whole, halves = contents(folder), tmp_path / "a" / "run", tmp_path / "b" / "run"
    outcome = train(whole, data=folder, stopAt=6144, threads=1)
    assert "in 5 files (Stockfish bin, Stockfish binpack, bulletformat, marlinformat, viriformat)" in outcome.out
    for stop in (3072, 6144):
        train(halves, data=folder, stopAt=stop, threads=2)
    assert same_bytes(whole / "run.pnn", halves / "run.pnn") and results(whole)[1][-1] == results(halves)[1][-1]
    assert contents(folder) == before


@pytest.mark.slow
def test_a_run_from_binpack_survives_a_kill(tmp_path, folder):
    assert kill_at_random(tmp_path, kills=1, seed=1, data=folder / "binpack.binpack")


def test_the_paths_of_a_glob_are_those_of_repeated_flags(tmp_path, folder):
    first, second = folder / "binpack.binpack", folder / "viri.vf"
    for run, flags in {"a": [first, second], "b": [first, "--data", second]}.items():
        succeed(*train_arguments(tmp_path / run / "run", data=None, iterations=1), "--data", *flags)
    train(tmp_path / "c" / "run", data=first, iterations=1)
    assert same_bytes(tmp_path / "a/run/run.pnn", tmp_path / "b/run/run.pnn")
    assert not same_bytes(tmp_path / "a/run/run.pnn", tmp_path / "c/run/run.pnn")


def test_beside_caissas_records_only_a_named_file_counts(folder, warnings):
    sample_records(1000).tofile(folder / "own.dat")
    assert DataSet([folder]).fingerprint == DataSet([folder / "own.dat"]).fingerprint
    assert len(warnings) == 1 and "bin.bin, marlin.bin, binpack.binpack, bullet.data, viri.vf" in warnings[0]
    assert [file.format.name for file in DataSet([folder, folder / "bin.bin"]).members] == ["caissa", "bin"]


def scores_drawn(*paths, **settings):
    settings = Settings(data=tuple(map(str, paths)), validation_positions=64, filters="none", **settings)
    data = TrainingData(settings, DataSet(paths), None)
    return as_fields(data.draw("test", 3000))["score"], data.fitted_scales


def test_each_path_has_its_own_scale(tmp_path):
    paths, records = [tmp_path / "a.dat", tmp_path / "b.dat"], sample_records(1000).copy()
    for path, score in zip(paths, (100, 1000), strict=True):
        as_fields(records)["score"] = score
        records.tofile(path)
    assert set(abs(scores_drawn(*paths, score_scale="2,0.5")[0])) == {200, 500}


def test_scores_in_other_units_get_a_warning_or_a_fitted_scale(tmp_path):
    records = sample_records(30_000).copy()
    records.tofile(tmp_path / "own.dat")
    scores = as_fields(records)["score"]
    scores[abs(scores) < 10_000] *= 2
    records.tofile(tmp_path / "doubled.dat")
    own, doubled = scores_drawn(tmp_path / "own.dat", tmp_path / "doubled.dat", score_scale="auto")[1].values()
    assert doubled == pytest.approx(own / 2, rel=0.01)

    flags = {"data": tmp_path / "doubled.dat", "startLambda": 1, "iterations": 1}
    assert_warned(train(tmp_path / "a", **flags), "doubled.dat", "--scoreScale auto")
    outcome = train(tmp_path / "b", scoreScale="auto", **flags)
    assert "--scoreScale" not in outcome.err and f"doubled.dat: {doubled:g}" in outcome.out


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        ({"dataWeights": "1,2"}, ["--dataWeights", "1"]),
        ({"dataWeights": "0"}, ["--dataWeights"]),
        ({"scoreScale": "1,2"}, ["--scoreScale"]),
        ({"dataFormat": "pgn"}, ["--dataFormat", "binpack"]),
        ({"minPly": 5000}, ["reject all"]),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, folder, flags, facts):
    assert_refused(command(*train_arguments(tmp_path / "run", data=folder, iterations=1, **flags)), *facts)


def test_data_stats_shows_what_each_filter_drops(folder):
    rows = succeed("dataStats", folder / "viri.vf", "--filters", "none", "--minPly", 16)
    early = sum(ply.board.ply() < 16 for ply in plies_of(GAMES))
    assert f"skip rule\tply\t{early}\t" in rows and f"skip rule\tkept\t{len(plies_of(GAMES)) - early}\t" in rows


def test_scores_are_fitted_to_the_nets_own_eval_scale(tmp_path):
    sample_records(30_000).tofile(path := tmp_path / "own.dat")
    caissas, bullets = (
        scores_drawn(path, score_scale="auto", arch=arch)[1][str(path)] for arch in (None, "bullet-simple")
    )
    assert bullets / caissas == pytest.approx(np.log(10), rel=0.001)
    assert not train(tmp_path / "run", data=path, arch="bullet-simple", scoreScale=3, iterations=0).err


def test_data_that_a_folder_does_not_stand_for_is_named(tmp_path, warnings):
    for name in ("a.dat", "gen2/b.dat", "c.dat.1", "xaa", "validation/v.dat"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        sample_records(500).tofile(tmp_path / name)
    (tmp_path / "e.bullet").write_bytes(WRITERS["bullet"](GAMES))
    (tmp_path / "notes").mkdir()
    for name in ("README", "notes/todo.txt"):
        (tmp_path / name).write_text("My own notes on these games.\n")
    assert DataSet([tmp_path]).records == 500
    assert [line.split("passing over ")[1].split(":")[0] for line in warnings] == ["c.dat.1, e.bullet, xaa", "gen2"]
