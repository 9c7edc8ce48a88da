"""What --recipe chooses, what a length means, and which settings can only be mistakes."""

import pytest

from cudatrainer import Settings, Trainer, read_run
from cudatrainer.formats.checkpoint import read_checkpoint
from cudatrainer.nets.presets import PRESETS
from cudatrainer.training.recipes import FIXED, values_of
from tests.own_architectures import arch_flag
from tests.support import ROOT, SAMPLE, assert_refused, command, same_bytes, sample_records, succeed, train

CONFIGS = ROOT / "data/configs"
RECORDS = sample_records(40000)
SMALL = "--accumulatorSize", 32, "--device", "cpu", "--validationPositions", 2048
FLAT = "--arch", "bullet-simple"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    RECORDS[:12000].tofile("data/a.dat")


def arguments(name, *flags):
    return "trainCudaNetwork", "--name", name, "--data", "data", *SMALL, *flags


def run(name, *flags):
    """Its settings, as the last process has recorded them, and the positions that it has reached."""
    succeed(*arguments(name, *flags))
    tables = read_run(name)
    return tables.settings | {"positions": tables.results["positions"][-1]}


def history(**settings):
    small = {"arch": "bullet-simple", "accumulator_size": 32, "validation_positions": 512, "device": "cpu"}
    with Trainer(Settings(name="run", data="data", recipe="caissa", **small | settings), quiet=True) as trainer:
        trainer.run()
    return trainer.history


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ((), "caissa"),
        (("--arch", "caissa-12", "--factorizerInit", 0.01), "caissa"),
        (FLAT, "auto"),
        (("--config", CONFIGS / "bullet.yaml"), "caissa"),
        (("--config", CONFIGS / "small.yaml", "--recipe", "bullet"), "bullet"),
    ],
)
def test_the_usual_recipe(flags, recipe):
    assert run("run", *flags, "--iterations", 0)["recipe"] == recipe


@pytest.mark.parametrize("name", ["bullet", "nnue-pytorch"])
def test_a_trainers_recipe_is_that_of_its_config(name):
    config = Settings.from_config(CONFIGS / f"{name}.yaml").without(["arch", "stop_at", "checkpoint_interval"])
    assert Settings(**FIXED[name]).given() == config.given()


@pytest.mark.parametrize(
    ("arch", "is_tuning", "published"),
    [
        ("caissa-15", False, (1e-3, 2.5e-6, 32768, 0.9, 0.5, 120)),
        ("threats", True, (1e-4, 2.5e-6, 32768, 0, 0, 120)),
        ("bullet-buckets", False, (1e-3, 2.43e-6, 16384, 0.25, 0.25, 0)),
    ],
)
def test_a_billion_positions_get_the_published_values(arch, is_tuning, published):
    chosen = Settings(**values_of("auto", Settings(), PRESETS[arch], 10**9, is_tuning))
    names = "lr", "end_lr", "batch_size", "start_lambda", "end_lambda", "lambda_fade"
    assert tuple(getattr(chosen, name) for name in names) == published
    assert (chosen.tensor_rates, chosen.factorizer_init, chosen.iteration_size) == ((), 0, 2097152)


def test_auto_ends_with_its_schedule_and_beats_the_defaults_for_billions():
    out = succeed("trainCudaNetwork", "--name", "auto", "--data", SAMPLE / "selfplay-2.bin", *SMALL, *FLAT)
    settings, results = read_run("auto").settings, read_run("auto").results
    assert results["positions"][-1] == round(float(settings["trainingLength"]) * 1e9)
    assert f"--LR {settings['LR']}," in out and "Recipe: auto" in out
    other = "--recipe", "caissa", "--stopAt", results["positions"][-1], "--trainingLength", settings["trainingLength"]
    succeed("trainCudaNetwork", "--name", "caissa", "--data", SAMPLE / "selfplay-2.bin", *SMALL, *FLAT, *other)
    assert results["val_rmse"][-1] < 0.6 * read_run("caissa").results["val_rmse"][-1]


def test_auto_is_the_same_on_any_threads_and_across_a_resume():
    run("whole", *FLAT, "--threads", 1)
    run("parts", *FLAT, "--threads", 3, "--iterations", 5)
    run("parts", *FLAT, "--stopAt", "20K")
    succeed("trainCudaNetwork", "--name", "parts", "--resume", "auto", "--device", "cpu")
    assert same_bytes("whole/whole.bin", "parts/parts.bin")
    assert "its schedule has ended" in succeed(*arguments("parts", *FLAT, "--recipe", "auto"))


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_auto_does_not_choose_again_when_the_data_grows(tmp_path, has_checkpoint):
    before = run("run", *FLAT, "--iterations", 2)
    if not has_checkpoint:
        (tmp_path / "run/run.ckpt").unlink()
    RECORDS[12000:].tofile("data/b.dat")
    after, fresh = run("run", *FLAT), run("fresh", *FLAT, "--iterations", 0)
    assert before["terms"] == after["terms"] and after["trainingLength"] != fresh["trainingLength"]
    assert after["positions"] == round(float(before["trainingLength"]) * 1e9)


def test_a_flag_overrides_one_value_and_the_others_follow_it():
    settings = run("run", *FLAT, "--LR", 1e-6, "--trainingLength", "4.096K", "--batchSize", 128, "--startLambda", 0.5)
    assert [settings[key] for key in ("endLR", "positions", "endLambda", "lrSchedule")] == [
        "1e-07",
        4096,
        "0.5",
        "linear",
    ]


@pytest.mark.parametrize("start", [("--net", "first/first.bin"), ("--resume", "first/first.ckpt", "--restartSchedule")])
def test_from_trained_weights_auto_keeps_them_and_takes_a_lower_rate(tmp_path, start):
    first, tuned = run("first", *FLAT, "--beta2", 0.99), run("tuned", *FLAT, *start, "--iterations", 0)
    assert same_bytes("first/first.bin", "tuned/tuned.bin") and float(tuned["LR"]) <= float(first["LR"]) / 4
    assert (tuned["recipe"], tuned["beta2"]) == ("auto", "0.99" if "--resume" in start else "0.999")
    assert run("tuned", *FLAT, *start)["positions"] == round(float(tuned["trainingLength"]) * 1e9)


def test_auto_in_stages_and_a_net_that_gets_a_factorizer(tmp_path):
    (tmp_path / "stages.yaml").write_text("recipe: auto\narch: caissa-12\nstages: [{}, {trainingLength: 2K}]")
    for _ in range(2):
        succeed(*arguments("run", "--config", "stages.yaml"))
    first, second = (read_run(f"run/stage{number}").settings for number in (1, 2))
    assert first["arch"] == second["arch"] == "caissa-12+factorizer" and float(second["LR"]) < float(first["LR"])
    assert 2000 <= read_checkpoint(tmp_path / "run/stage2/stage2.ckpt").positions <= 2048


def test_another_recipe_on_a_plain_resume():
    run("run", *FLAT, "--recipe", "caissa", "--batchSize", 256, "--positionsPerIteration", 512, "--iterations", 1)
    assert_refused(command(*arguments("run", "--resume", "auto", "--recipe", "auto")), "--restartSchedule")
    assert run("run", "--resume", "auto", "--recipe", "bullet", "--iterations", 1)["optimizer"] == "bullet-adamw"


def test_a_length_replaces_the_end_that_it_would_inherit(tmp_path):
    config = "arch: bullet-simple\nbatchSize: 256\npositionsPerIteration: 1024\ntrainingLength: 2K\nstopAt: 2K\n"
    (tmp_path / "plain.yaml").write_text(config)
    (tmp_path / "staged.yaml").write_text(config + "stages: [{trainingLength: 4K}, {trainingLength: 4K, stopAt: 1K}]")
    assert run("a", "--config", "plain.yaml", "--trainingLength", "8K")["positions"] == 8192
    assert run("b", "--config", "plain.yaml", "--trainingLength", "8K", "--stopAt", "3K")["positions"] == 3072
    for name, flags, ends in (("c", (), [4096, 1024]), ("d", ("--trainingLength", "5K"), [5120, 5120])):
        succeed(*arguments(name, "--config", "staged.yaml", *flags))
        assert [read_run(f"{name}/stage{k}").results["positions"][-1] for k in (1, 2)] == ends


@pytest.mark.parametrize("iteration", [{}, {"positions_per_iteration": "1M"}], ids=["usual", "given"])
def test_a_run_shorter_than_an_iteration_follows_its_schedule(iteration):
    records = history(training_length="20K", stop_at="20K", batch_size=256, lr=1e-3, **iteration)
    assert records[-1].positions == 20480 and records[0].learning_rate == 1e-3 and records[-1].learning_rate < 1e-5


@pytest.mark.parametrize("warmup", [None, 50])
def test_a_run_shorter_than_its_warm_up_reaches_its_rate(warmup):
    run("first", *FLAT, "--iterations", 0)
    short = {"training_length": "8.192K", "stop_at": "8K", "batch_size": 256, "positions_per_iteration": 1024}
    records = history(net="first/first.bin", lr=1e-3, warmup_iterations=warmup, **short)
    assert max(record.learning_rate for record in records) == 1e-3


@pytest.mark.parametrize(
    ("flags", "facts"),
    [
        ("--trainingLength 500000", ["billions", "K, M or B"]),
        ("--trainingLength 1K --batchSize 4096", ["less than one batch"]),
        ("--averageFrom 80 --trainingLength 100", ["--averageFrom", "80B"]),
        ("--stopAt 150", ["--stopAt", "150B"]),
        ("--lrStep 8K", ["--lrStep", "no effect"]),
        ("--lrGamma 0.5", ["--lrGamma", "no effect"]),
        ("--lrSchedule constant --endLR 1e-3", ["--endLR", "no effect"]),
        ("--winCurve 200,300,300", ["--winCurve", "no effect"]),
        ("--lambdaFade 60", ["--lambdaFade", "no effect"]),
        ("--averageFrom 8M --stopAt 16K --positionsPerIteration 32K", ["--averageFrom", "ends at 16.00K"]),
        ("--recipe auto --averageFrom 80B", ["--averageFrom", "no effect"]),
        ("--recipe bullet --ftDecay 0.1", ["--ftDecay", "no effect"]),
        ("--threatInit 0.1", ["--threatInit", "no effect"]),
        ("--dataWeights 3", ["--dataWeights", "no effect"]),
    ],
)
def test_a_mistake_is_refused(tmp_path, flags, facts):
    assert_refused(command(*arguments("run", *flags.split(), "--iterations", 0)), *facts)
    assert not (tmp_path / "run").exists()


def test_what_a_flag_leaves_idle_in_a_config_is_no_mistake_and_neither_is_a_start_option_on_a_resume():
    overrides = "--lrSchedule", "cosine", "--filters", "none"
    run("first", *FLAT, "--config", CONFIGS / "nnue-pytorch.yaml", *overrides, "--iterations", 0)
    assert run("first", "--resume", "auto", "--ftInit", 0.5, "--iterations", 0)["lrSchedule"] == "cosine"
    assert_refused(command(*arguments("first", "--resume", "auto", "--lrGamma", 0.5)), "--lrGamma")
    run("second", *FLAT, "--config", CONFIGS / "small.yaml", "--net", "first/first.bin", "--iterations", 0)
    assert_refused(command(*arguments("third", *FLAT, "--net", "first/first.bin", "--ftInit", 0.5)), "--ftInit")


def test_autos_small_start_survives_a_shift(tmp_path):
    """If all of L1's inputs were cut to zero, every later clamp would be shut, and no gradient would pass."""
    train(tmp_path / "run", arch=arch_flag("wide-dual", tmp_path), positionsPerIteration=256, iterations=1)
    assert (read_checkpoint(tmp_path / "run/run.ckpt").model.first_moments["L1 weights"] != 0).mean() > 0.2
