"""A recipe of several stages is one command."""

import os
from unittest import mock

import pytest

from cudatrainer import Trainer, TrainerError
from cudatrainer.analysis.choices import usual_net
from cudatrainer.formats.exchange import read_any
from tests.support import (
    ROOT,
    assert_refused,
    assert_same_state,
    command,
    contents,
    same_bytes,
    sample_records,
    tiny,
    train,
    train_arguments,
)

CONFIGS = ROOT / "data/configs"
STAGES = [
    {"trainingLength": "2K", "optimizer": "ranger"},
    {"name": "tune", "trainingLength": "2K", "frozenTensors": "FT", "lrSchedule": "linear", "filters": "none"},
]


class Killed(BaseException):
    pass


def run(folder, stages=STAGES, **flags):
    with Trainer(tiny(folder, stages=stages, **flags), quiet=True) as trainer:
        return trainer.run(), trainer.history


def test_caissas_recipe_is_its_two_commands(tmp_path):
    short = {"trainingLength": "2K", "stopAt": "2K", "LR": None}
    train(tmp_path / "both", config=CONFIGS / "caissa.yaml", **short)
    train(tmp_path / "stage1", config=CONFIGS / "stage1.yaml", **short)
    train(tmp_path / "stage2", config=CONFIGS / "stage2.yaml", net=tmp_path / "stage1/stage1.pnn", **short)
    assert_same_state(tmp_path / "both/stage2/stage2.ckpt", tmp_path / "stage2/stage2.ckpt")


def test_each_stage_has_its_own_recipe_and_data(tmp_path):
    sample_records(3000).tofile(tmp_path / "late.dat")
    result, history = run(tmp_path / "run", [STAGES[0], STAGES[1] | {"data": tmp_path / "late.dat"}])
    assert [(record.stage, record.positions) for record in history] == [(1, 1024), (1, 2048), (2, 1024), (2, 2048)]
    assert (result.iterations, result.net) == (4, tmp_path / "run/tune/tune.pnn")
    first, second = read_any(tmp_path / "run/stage1/stage1.ckpt"), read_any(result.checkpoint)
    assert list(second.model.steps.values()) == [8, 16, 16, 16] and not second.model.extras
    assert (first.model.weights["FT weights"] == second.model.weights["FT weights"]).all()
    assert "dataBytes=96000" in (tmp_path / "run/tune/tune-settings.txt").read_text()


@pytest.mark.slow
def test_a_kill_before_any_file_gets_its_name_loses_nothing(tmp_path):
    """From the kill on, no file can be written, so nothing can be saved on the way out."""
    with mock.patch("os.replace", wraps=os.replace) as replace:
        whole, _ = run(tmp_path / "whole")
    for number in range(replace.call_count):
        left = iter(range(number))

        def replace_until_killed(*names, left=left, real=os.replace):
            if next(left, None) is None:
                raise Killed
            real(*names)

        with mock.patch("os.replace", replace_until_killed), pytest.raises(Killed):
            run(tmp_path / str(number))
        result, _ = run(tmp_path / str(number))
        assert_same_state(result.checkpoint, whole.checkpoint)
        assert same_bytes(result.net, whole.net)


def test_iterations_count_across_stages_and_a_finished_recipe_stays(tmp_path):
    whole, _ = run(tmp_path / "whole")
    assert [run(tmp_path / "run", iterations=3)[0].iterations for _ in range(2)] == [3, 1]
    before = contents(tmp_path / "run/tune")
    assert_same_state(run(tmp_path / "run")[0].checkpoint, whole.checkpoint)
    assert contents(tmp_path / "run/tune") == before


@pytest.mark.parametrize(
    ("second", "facts"),
    [
        ("data: absent", ["stage2", "absent"]),
        ("lr: 2", ["line 3", "LR"]),
        ("lrSchedule: step", ["stage2", "--lrStep"]),
        ("arch: caissa-12", ["stage2", "cannot grow", "activation"]),
        ("ftInit: 0.2", ["line 3", "whole recipe"]),
        ("name: ../out", ["line 3", "folder's name"]),
        ("name: Stage1", ["two stages"]),
    ],
)
def test_a_mistake_in_a_later_stage_shows_at_once(tmp_path, second, facts):
    (tmp_path / "recipe.yaml").write_text(f"stages:\n  - trainingLength: 1K\n  - {second}\n")
    data = None if "data" in second else ROOT / "data/trainingData"
    flags = {"config": tmp_path / "recipe.yaml", "iterations": 1, "data": data}
    assert_refused(command(*train_arguments(tmp_path / "run", **flags)), *facts)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def halfway(tmp_path):
    """A recipe that is in its second stage, and whose first has data of its own."""
    sample_records(3000).tofile(tmp_path / "early.dat")
    stages = [STAGES[0] | {"data": tmp_path / "early.dat"}, STAGES[1]]
    run(tmp_path / "run", stages, iterations=3)
    return stages


def test_a_later_end_leaves_a_finished_stage_alone(tmp_path, halfway):
    before = contents(tmp_path / "run/stage1")
    with Trainer(tiny(tmp_path / "run", stages=halfway).changed(stop_at="4K"), quiet=True) as trainer:
        assert trainer.run().positions == 4096
    assert contents(tmp_path / "run/stage1") == before
    assert_refused(command(*train_arguments(tmp_path / "run/stage1", resume="auto", data=None)), "finished stage")
    assert contents(tmp_path / "run/stage1") == before


@pytest.mark.parametrize("removed", ["early.dat", "run/stage1/*.ckpt", "run/stage1/*"])
def test_a_finished_stage_needs_neither_its_data_nor_its_files(tmp_path, halfway, removed):
    whole, _ = run(tmp_path / "whole", halfway)
    for path in tmp_path.glob(removed):
        path.unlink()
    result, history = run(tmp_path / "run", halfway)
    assert [(record.stage, record.positions) for record in history] == [(2, 2048)]
    assert_same_state(result.checkpoint, whole.checkpoint)


def test_a_changed_stage_is_trained_again_only_under_overwrite_and_then_so_are_the_later_ones(tmp_path, halfway):
    before = [contents(folder) for folder in (tmp_path / "run").iterdir()]
    for stages, flags in ((halfway, {"seed": 2}), ([halfway[0], {"trainingLength": "1K"}, halfway[1]], {})):
        with pytest.raises(TrainerError, match="--overwrite"):
            run(tmp_path / "run", stages, **flags)
    assert [contents(folder) for folder in (tmp_path / "run").iterdir()] == before
    run(tmp_path / "run", halfway, seed=2, overwrite=True, iterations=1)
    assert_same_state(*(run(tmp_path / name, halfway, seed=2)[0].checkpoint for name in ("run", "whole")))


def test_the_stages_have_one_lock(tmp_path, halfway):
    def intrude(_):
        with pytest.raises(TrainerError, match="locked"):
            run(tmp_path / "run", halfway, seed=2, overwrite=True)

    before = contents(tmp_path / "run/stage1")
    with Trainer(tiny(tmp_path / "run", stages=halfway), quiet=True) as trainer:
        assert trainer.run(intrude).iterations == 1
    assert contents(tmp_path / "run/stage1") == before


def test_a_resume_without_the_config_names_the_stages_and_the_shell_opens_the_last(tmp_path, halfway):
    outcome = command(*train_arguments(tmp_path / "run", resume="auto"))
    assert_refused(outcome, "--config", f"--name {tmp_path / 'run/tune'}")
    assert usual_net(tmp_path / "run") == tmp_path / "run/tune/tune.pnn"
