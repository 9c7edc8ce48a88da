import signal
import time

import pytest
import yaml

from cudatrainer import Settings, TrainerError
from cudatrainer.experiments.grid import read_sweep
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.stages import stages_of
from tests.analysis.folders import section
from tests.support import (
    ROOT,
    TINY_RUN,
    assert_refused,
    assert_same_state,
    command,
    contents,
    in_a_process,
    succeed,
    train,
)


def sweep_file(folder, settings=(), **keys):
    tiny = {flag: str(value) for flag, value in TINY_RUN.items() if flag != "device"} | {"threads": 1}
    entries = {"name": str(folder / "runs"), "settings": tiny | dict(settings), "devices": ["cpu", "cpu"]}
    (folder / "sweep.yaml").write_text(yaml.safe_dump(entries | keys, sort_keys=False))
    return folder / "sweep.yaml"


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_free(folder):
    try:
        with RunFolder(folder).locked():
            return True
    except TrainerError:
        return False


@pytest.mark.long
@pytest.mark.slow
def test_a_sweep_survives_a_kill_and_a_signal_and_ranks_its_runs(tmp_path):
    train(tmp_path / "first", iterations=1)  # or both of the sweep's processes would compile the kernels
    file = sweep_file(tmp_path, {"trainingLength": "40K", "saveEvery": 0.001}, seeds=[1, 2])
    first, second = tmp_path / "runs/seed=1", tmp_path / "runs/seed=2"
    with in_a_process("sweep", file) as process:
        wait_until((first / "seed=1.ckpt").exists)
        assert_refused(command("sweep", file), "locked")
        process.kill()
    wait_until(lambda: is_free(first) and is_free(second))
    with in_a_process("sweep", file) as process:
        wait_until(lambda: list(first.glob("*-settings-resume-*")))
        process.send_signal(signal.SIGINT)
        assert "runs to go" in process.communicate()[1] and process.returncode == 1
    assert not (first / "finished").exists()

    (row,) = section(succeed("sweep", file), "Ranking")
    assert row[1] == "2"
    succeed("trainCudaNetwork", "--config", first / "config.yaml", "--name", tmp_path / "alone", "--device", "cpu")
    assert_same_state(first / "seed=1.ckpt", tmp_path / "alone/alone.ckpt")
    (first / "seed=1.ckpt").unlink()
    before = contents(first)
    assert "2 of 2 runs are finished" in succeed("sweep", file) and contents(first) == before


def test_a_run_that_fails_costs_no_other(tmp_path):
    stages = {"stages": [{"trainingLength": "1K"}, {"trainingLength": "2K", "tensorRates": {"L1": 2}}]}
    outcome = command("sweep", sweep_file(tmp_path, trials={"lost": {"data": "absent"}, "staged": stages}))
    assert outcome.status == 1 and "lost,seed=12345 has not finished: absent" in outcome.err
    assert [row[0] for row in section(outcome.out, "Ranking")] == ["stage2"]


def test_the_runs_of_a_file(tmp_path):
    grid = {"LR": ["1e-3", 0.002], "tensorRates": [{"L1": 2, "L2": 3}]}
    keys = {
        "config": str(ROOT / "data/configs/small.yaml"),
        "trials": {"usual": None, "long": {"trainingLength": "2M"}},
    }
    runs = read_sweep(sweep_file(tmp_path, grid=grid, seeds="1, 2", **keys)).runs
    assert [(run.seed, run.stop_at, run.lr) for run in runs] == [
        (seed, stop_at, lr) for seed in (1, 2) for stop_at in (10**6, 2 * 10**6) for lr in (1e-3, 2e-3)
    ]
    assert runs[0].name == str(tmp_path / "runs/usual,LR=1e-3,tensorRates=L1=2+L2=3,seed=1")
    assert {(run.validation_seed, run.ft_init, run.tensor_rates) for run in runs} == {(12345, 0.003, ("l1=2", "l2=3"))}
    assert succeed("sweep", tmp_path / "sweep.yaml", "--list").split() == [run.name for run in runs]
    assert not (tmp_path / "runs").exists()


def test_any_value_gives_a_plain_name_of_its_own(tmp_path):
    places = ["../up", "$(x) y", "a/" * 200, "a/" * 201]
    runs = read_sweep(sweep_file(tmp_path, grid={"data": places})).runs
    assert {RunFolder(run.name).path.parent for run in runs} == {tmp_path / "runs"}
    assert [run.data for run in runs] == [(place,) for place in places] and max(
        len(RunFolder(r.name).prefix) for r in runs
    ) < 60


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("gird: {LR: [1]}", ["line 1", "did you mean grid"]),
        ("seeds: [1]\ngrid:\n  lr: [1]", ["line 3", "did you mean LR"]),
        ("grid: {LR: 0.1}", ["LR", "list"]),
        ("grid: {LR: [0.1, fast]}", ["--LR", "fast"]),
        ("grid: {LR: [0.1, 0.1]}", ["twice"]),
        ("grid: {seed: [1, 2]}", ["seeds"]),
        ("settings: {iterations: 3}", ["trainingLength"]),
        ("trials: {../x: {}}", ["name"]),
        ("trials: {a: {lrSchedule: step}}", ["a,seed", "--lrStep"]),
        ("seeds: []", ["seeds"]),
        ("devices: [gpu]", ["devices", "cuda"]),
        (f"seeds: {list(range(200))}\ngrid: {{minPly: {list(range(200))}, maxPly: {list(range(200))}}}", ["10,000"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_refused_before_any_run(tmp_path, monkeypatch, text, facts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.yaml").write_text(text)
    assert_refused(command("sweep", "bad.yaml"), "bad.yaml", *facts)
    assert not (tmp_path / "bad").exists()


def test_the_shipped_files_are_sound(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert all(read_sweep(path).runs for path in (ROOT / "data/sweeps").glob("*.yaml"))
    assert all(Settings.from_config(path).given() for path in (ROOT / "data/configs").glob("*.yaml"))


def test_an_edited_setting_is_refused_before_anything_changes(tmp_path):
    succeed("sweep", sweep_file(tmp_path, {"recipe": "auto", "trainingLength": "2K"}))
    before = contents(run := tmp_path / "runs/seed=12345")
    assert "finished" in before
    outcome = command("sweep", sweep_file(tmp_path, {"recipe": "auto", "trainingLength": "2K", "beta1": 0.5}))
    assert_refused(outcome, "beta1 0.9 -> 0.5", "`name`")
    assert contents(run) == before


def test_every_value_that_names_a_run_holds(tmp_path):
    runs = read_sweep(sweep_file(tmp_path, grid={"stopAt": ["16K", "32K"], "trainingLength": ["64K"]})).runs
    assert [(run.stop_at, run.is_outdated("stop_at")) for run in runs] == [(16000, False), (32000, False)]
    file = sweep_file(tmp_path, trials={"slow": {"LR": 1e-4}}, grid={"LR": [1e-3]})
    assert_refused(command("sweep", file), "slow", "grid", "LR")


def test_a_runs_config_says_what_the_order_of_its_changes_meant(tmp_path):
    def as_read_again(**keys):
        (run,) = read_sweep(sweep_file(tmp_path, **keys)).runs
        return Settings(**run.given())

    cosine = as_read_again(config=str(ROOT / "data/configs/nnue-pytorch.yaml"), grid={"lrSchedule": ["cosine"]})
    assert cosine.lr_step is None
    staged = as_read_again(config=str(ROOT / "data/configs/caissa.yaml"), grid={"stopAt": ["8K"]})
    assert [(s.settings.stop_at, s.settings.is_outdated("stop_at")) for s in stages_of(staged)] == [(8000, False)] * 2
    trial = {"staged": {"stages": [{"trainingLength": "8M"}]}}
    (stage,) = stages_of(as_read_again(config=str(ROOT / "data/configs/small.yaml"), trials=trial))
    assert stage.settings.is_outdated("stop_at")


def test_values_in_another_script_get_names_of_their_own(tmp_path):
    runs = read_sweep(sweep_file(tmp_path, grid={"data": ["партии", "игры"]})).runs
    assert len({run.name for run in runs}) == 2


def test_the_runs_are_counted_before_any_is_read(tmp_path):
    aliases = "".join(f"  t{k}: *first\n" for k in range(200))
    (tmp_path / "big.yaml").write_text(f"trials:\n  t: &first {{stages: [{'{LR: no},' * 100}]}}\n{aliases}")
    assert_refused(command("sweep", tmp_path / "big.yaml"), "10,000", "20,100")
