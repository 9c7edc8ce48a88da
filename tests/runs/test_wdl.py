import pytest

from cudatrainer import Settings, TrainerError
from cudatrainer.experiments.grid import read_sweep
from cudatrainer.runs.stages import stages_of
from tests.support import assert_refused, command, same_bytes, train, train_arguments


def lambdas(settings):
    return settings.start_lambda, settings.end_lambda, settings.lambda_fade


def test_it_is_the_run_of_its_three_options_and_continues_as_that(tmp_path):
    train(tmp_path / "long", startLambda=0.3, endLambda=0.3, lambdaFade=0, iterations=2)
    train(tmp_path / "short", wdl=0.7, iterations=1)
    train(tmp_path / "short", startLambda=0.3, endLambda=0.3, lambdaFade=0, iterations=1)
    assert same_bytes(tmp_path / "long/long.pnn", tmp_path / "short/short.pnn")


@pytest.mark.parametrize("flag", ["startLambda", "endLambda", "lambdaFade"])
def test_with_a_lambda_flag_it_is_refused(tmp_path, flag):
    assert_refused(command(*train_arguments(tmp_path / "run", wdl=0.5, **{flag: 0})), f"--wdl and --{flag}")


def test_in_programs_configs_stages_and_sweeps(tmp_path):
    assert lambdas(Settings(wdl=1)) == (0, 0, 0)
    (config := tmp_path / "config.yaml").write_text("wdl: 0.25\nstages:\n- LR: 0.1\n- wdl: 0.5\n- endLambda: 0\n")
    found = [lambdas(stage.settings) for stage in stages_of(Settings.from_config(config))]
    assert found == [(0.75, 0.75, 0), (0.5, 0.5, 0), (0.75, 0, 0)]
    assert {lambdas(stage.settings) for stage in stages_of(Settings.from_config(config, wdl=0))} == {(1, 1, 0)}
    (sweep := tmp_path / "sweep.yaml").write_text("settings: {trainingLength: 1M}\ngrid: {wdl: [0, 0.4]}\nseeds: [1]\n")
    assert list(map(lambdas, read_sweep(sweep).runs)) == [(1, 1, 0), (0.6, 0.6, 0)]
    sweep.write_text(sweep.read_text() + "trials: {own: {endLambda: 0.1}}\n")
    with pytest.raises(TrainerError, match="both the trial own and the grid set endLambda"):
        read_sweep(sweep)
    with pytest.raises(TrainerError, match="--wdl: expected"):
        Settings(wdl=2)
