"""A run, or a stage, that begins from a smaller net."""

import shutil

import pytest
import yaml

from cudatrainer import load_net
from cudatrainer.formats.exchange import read_any
from cudatrainer.runs.tables import TEST_FENS
from tests.own_architectures import edited
from tests.support import (
    TINY_RUN,
    assert_refused,
    assert_same_state,
    assert_warned,
    command,
    contents,
    succeed,
    train,
    train_arguments,
)

SMALL = {"width": 16, "kingMap": [0] * 8 + [1] * 24, "outputBuckets": 2, "rounded": True}
LARGE = SMALL | {"width": 32, "kingMap": list(range(32)), "outputBuckets": 8}
AS_IT_SAYS = {"accumulatorSize": None, "recipe": "caissa"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with small.yaml, large.yaml and a run of the first."""
    folder = tmp_path_factory.mktemp("growing")
    for name, changes in (("small", SMALL), ("large", LARGE)):
        (folder / f"{name}.yaml").write_text(edited("bullet-buckets", **changes))
    train(folder / "run", arch=folder / "small.yaml", iterations=3, **AS_IT_SAYS)
    return folder


def evals_of(path):
    return load_net(path).evaluate(TEST_FENS)


def shape_of(run):
    topology = read_any(run / f"{run.name}.ckpt").model.architecture.topology
    return topology.width, topology.ft.buckets, topology.output_buckets


@pytest.mark.parametrize("start", ["net", "checkpoint", "restart", "lone net"])
def test_it_begins_with_the_same_evals_and_its_command_can_be_repeated(tmp_path, small, start):
    flags = {
        "net": {"net": small / "run/run.bin"},
        "checkpoint": {"net": small / "run/run.ckpt"},
        "restart": {"resume": small / "run/run.ckpt", "restartSchedule": True},
        "lone net": {"net": shutil.copy(small / "run/run.bin", tmp_path), "netArch": small / "small.yaml"},
    }[start] | {"arch": small / "large.yaml", **AS_IT_SAYS}
    outcome = train(parts := tmp_path / "parts", iterations=0, **flags)
    assert "with the same evals\n  What differs: width, kingMap, outputBuckets" in outcome.out
    assert shape_of(parts) == (32, 32, 8) and evals_of(parts / "parts.bin") == evals_of(small / "run/run.bin")
    assert any(read_any(parts / "parts.ckpt").model.steps.values()) == (start == "restart")
    for _ in range(2):
        train(parts, iterations=1, **flags)
    train(whole := tmp_path / "whole", iterations=2, **flags)
    assert_same_state(parts / "parts.ckpt", whole / "whole.ckpt")


def test_a_header_tells_the_old_architecture_and_a_preset_keeps_the_width(tmp_path):
    train(tmp_path / "old", iterations=1)
    net = shutil.copy(tmp_path / "old/old.pnn", tmp_path / "lone.pnn")
    (tmp_path / "edit.yaml").write_text(edited("caissa-15", width=48, splitByQueen=True))
    for name, flags, shape in (
        ("preset", {"arch": "caissa-17"}, (32, 32, 16)),
        ("wider", {"accumulatorSize": 64}, (64, 32, 8)),
        ("edit", {"arch": tmp_path / "edit.yaml"}, (48, 32, 16)),
    ):
        train(tmp_path / name, net=net, iterations=0, **AS_IT_SAYS | flags)
        assert shape_of(tmp_path / name) == shape and evals_of(tmp_path / name / f"{name}.pnn") == evals_of(net)


def test_a_files_width_counts_only_if_it_is_another_than_the_old_run_had(tmp_path, small):
    arch, net = shutil.copy(small / "large.yaml", tmp_path / "own.yaml"), tmp_path / "old/old.bin"
    train(tmp_path / "old", arch=arch, iterations=1, **AS_IT_SAYS | {"accumulatorSize": 16})
    for name, source in (("beside", net), ("alone", shutil.copy(net, tmp_path))):
        outcome = train(tmp_path / name, net=source, arch=arch, iterations=0, **AS_IT_SAYS)
        assert shape_of(tmp_path / name)[0] == 16 and "--accumulatorSize 32 would widen it" in outcome.out
    arch.write_text(arch.read_text().replace("width: 32", "width: 24"))
    train(tmp_path / "edited", net=net, arch=arch, iterations=0, **AS_IT_SAYS)
    assert shape_of(tmp_path / "edited")[0] == 24
    again = command(*train_arguments(tmp_path / "beside", net=net, arch=arch, iterations=1, **AS_IT_SAYS))
    assert_refused(again, "now has the width 24", "is 16 wide")


def test_it_says_when_the_evals_cannot_be_kept(tmp_path):
    train(tmp_path / "flat", arch="bullet-simple", iterations=1, recipe="caissa")
    outcome = train(tmp_path / "new", net=tmp_path / "flat/flat.bin", arch="bullet-buckets", iterations=0)
    assert_warned(outcome, "evals cannot be kept", "kingMap adds mirroring")
    assert "same evals" not in outcome.out


def test_what_cannot_work_is_refused_and_nothing_is_written(tmp_path, small):
    net, lone = small / "run/run.bin", shutil.copy(small / "run/run.bin", tmp_path / "lone.bin")
    for flags, *facts in (
        ({"net": net, "arch": "bullet-multilayer"}, "cannot grow", "activation"),
        ({"net": net, "accumulatorSize": 8}, "width: 16 cannot shrink to 8"),
        ({"net": lone, "arch": small / "large.yaml"}, "--netArch"),
        ({"net": net, "netArch": small / "large.yaml"}, "--netArch", "kingMap"),
        ({"netArch": small / "small.yaml"}, "--netArch needs --net"),
        ({"net": small / "run/run.ckpt"}, "nothing is to grow"),
        ({"resume": small / "run/run.ckpt", "arch": small / "large.yaml"}, "kingMap"),
    ):
        assert_refused(command(*train_arguments(tmp_path / "new", iterations=0, **AS_IT_SAYS | flags)), *facts)
        assert not (tmp_path / "new").exists()


def staged(folder, small, *stages):
    shared = {flag: str(value) for flag, value in TINY_RUN.items() if flag != "accumulatorSize"}
    shared |= {"arch": str(small / "small.yaml"), "trainingLength": "2.048K", "stages": [{"LR": 0.002}, *stages]}
    (folder / "stages.yaml").write_text(yaml.safe_dump(shared))
    return "trainCudaNetwork", "--config", folder / "stages.yaml", "--name"


@pytest.mark.parametrize("start", ["checkpoint", "net"])
def test_a_stage_grows_the_net_and_later_ones_keep_that(tmp_path, small, start):
    second = {"arch": str(small / "large.yaml"), "startFrom": start, "LR": 0, "endLR": 0}
    arguments = staged(tmp_path, small, second, {"LR": 0.001}, {"accumulatorSize": 40})
    succeed(*arguments, whole := tmp_path / "whole")
    shapes = [shape_of(whole / f"stage{number}") for number in range(1, 5)]
    assert shapes == [(16, 2, 2), (32, 32, 8), (32, 32, 8), (40, 32, 8)]
    assert evals_of(whole / "stage2/stage2.bin") == evals_of(whole / "stage1/stage1.bin")
    for count in range(8):
        succeed(*arguments, parts := tmp_path / "parts", "--iterations", 1)
        if count == 4:
            (parts / "stage1/stage1.ckpt").unlink()
    assert_same_state(parts / "stage4/stage4.ckpt", whole / "stage4/stage4.ckpt")

    before = contents(whole / "stage2")
    arguments = staged(tmp_path, small, second | {"accumulatorSize": 24}, {"LR": 0.001}, {"accumulatorSize": 40})
    assert_refused(command(*arguments, whole), "stage2", "--overwrite")
    assert contents(whole / "stage2") == before


def test_a_stage_that_cannot_grow_is_refused_before_the_first(tmp_path, small):
    outcome = command(*staged(tmp_path, small, {"accumulatorSize": 32}, {"accumulatorSize": 24}), tmp_path / "run")
    assert_refused(outcome, "stage3", "32 cannot shrink to 24")
    assert not (tmp_path / "run").exists()


def test_a_sweep_tries_several_ways_to_grow(tmp_path, small):
    settings = {flag: str(value) for flag, value in TINY_RUN.items() if flag != "device"} | {"trainingLength": "1.024K"}
    settings |= {"net": str(small / "run/run.bin"), "arch": str(small / "large.yaml")}
    sweep = {"name": str(tmp_path / "sweep"), "settings": settings, "grid": {"accumulatorSize": [16, 24]}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    succeed("sweep", tmp_path / "sweep.yaml")
    runs = sorted(path.parent for path in (tmp_path / "sweep").glob("*/*.ckpt"))
    assert list(map(shape_of, runs)) == [(16, 32, 8), (24, 32, 8)]
