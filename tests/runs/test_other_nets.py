"""Runs of the nets that differ from format 15, and every command on them."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import read_any, write_any
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import architecture_spelled, spelling
from tests.analysis.folders import section
from tests.formula_net import formula_net
from tests.own_architectures import OTHERS, OWN_TEXTS, STACKS, arch_flag, edited
from tests.support import (
    SAMPLE,
    assert_refused,
    assert_same_model,
    assert_same_state,
    assert_warned,
    command,
    contents,
    eval_net,
    read_table,
    results,
    succeed,
    train,
    train_arguments,
)

pytestmark = pytest.mark.long

RECIPE = {"LR": 0.01, "startLambda": 1, "endLambda": 1, "bucketLeak": 0.2, "checkpointInterval": 4096}
RECIPE |= {"recipe": "caissa"}  # auto would add a factorizer to some
ITERATIONS = 12
NETS = OTHERS | {name: STACKS[name] for name in ("square-and-skip", "gated")}


class Trained:
    def __init__(self, name, root):
        self.architecture, self.arch, self.folder = NETS[name], arch_flag(name, root), root / "run"
        self.net, self.checkpoint = self.folder / f"run{self.architecture.layout.suffix}", self.folder / "run.ckpt"
        train(self.folder, arch=self.arch, iterations=ITERATIONS, **RECIPE)


@pytest.fixture(scope="module", params=NETS)
def run(request, tmp_path_factory):
    return Trained(request.param, tmp_path_factory.mktemp(request.param))


def test_it_learns_and_its_packed_net_agrees(run):
    first, *_, last = read_table(run.folder / "run-progress.tsv")
    assert float(last["val_rmse"]) < float(first["val_rmse"])
    assert float(last["val_pnn_subset_rmse"]) == pytest.approx(float(last["val_float_subset_rmse"]), rel=0.02)
    assert eval_net(run.net, "--arch", run.arch) == eval_net(run.checkpoint)


def test_it_resumes_bit_for_bit_on_other_threads(run, tmp_path):
    train(tmp_path / "run", arch=run.arch, iterations=5, threads=1, **RECIPE)
    train(tmp_path / "run", resume="auto", iterations=ITERATIONS - 5, threads=3, **RECIPE)
    assert_same_state(tmp_path / "run/run.ckpt", run.checkpoint)
    nets = (
        {name: crc for name, crc in contents(f).items() if name.endswith(run.net.suffix)}
        for f in (tmp_path / "run", run.folder)
    )
    assert next(nets) == next(nets) != {}
    assert results(tmp_path / "run")[0][-1] == results(run.folder)[0][-1]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["bullet-simple", "bullet-multilayer"])
def test_on_cuda_it_resumes_bit_for_bit_and_matches_the_cpu(tmp_path, name):
    train(tmp_path / "cpu", arch=name, iterations=4)
    train(tmp_path / "whole", arch=name, iterations=4, device="cuda")
    for _ in range(2):
        train(tmp_path / "halves", arch=name, iterations=2, device="cuda")
    assert_same_state(tmp_path / "whole/whole.ckpt", tmp_path / "halves/halves.ckpt")
    for on_cuda, on_cpu in zip(results(tmp_path / "whole")[0], results(tmp_path / "cpu")[0], strict=True):
        assert list(map(float, on_cuda.values())) == pytest.approx(list(map(float, on_cpu.values())), 1e-3)


def test_a_frozen_ft_stays_as_it_is(run, tmp_path):
    train(tmp_path / "run", resume=run.checkpoint, freezeFeatureTransformer=True, iterations=1)
    before, after = (read_any(path).model.weights for path in (run.checkpoint, tmp_path / "run/run.ckpt"))
    assert np.array_equal(before["FT weights"], after["FT weights"])
    assert not np.array_equal(before["L1 weights"], after["L1 weights"])


def test_the_other_commands(run, tmp_path, monkeypatch):
    net, fen = ("--net", run.net, "--arch", run.arch), "r3k2r/ppp2ppp/2n1q3/8/8/2N1B3/PPP2PPP/R3K2R w"
    monkeypatch.setattr("sys.stdin", io.StringIO(fen))
    assert f"eval {succeed('evalNet', *net, fen).split()[-1]} (run-0.000012288B{run.net.suffix})" in succeed(
        "shell", run.folder
    )
    for arguments in ([run.checkpoint], [run.net, "--arch", run.arch]):
        assert f"arch: {run.architecture.name}" in succeed("inspectCheckpoint", *arguments)
    errors = section(succeed("inspectNet", *net, "--data", SAMPLE, "--maxPositions", "2K"), "RMSE")
    assert len(errors) >= run.architecture.topology.output_buckets
    outcome = command("permuteNet", *net, "--out", permuted := tmp_path / run.net.name, "--maxPositions", "1K", SAMPLE)
    if len(run.architecture.dense) == 1:
        assert_refused(outcome, "one dense layer")
    else:
        assert eval_net(permuted, "--arch", run.arch) == eval_net(run.checkpoint)

    succeed("convertCheckpoint", run.checkpoint, tmp_path / "circle", "--to", "circle")
    assert_same_state(tmp_path / "circle", run.checkpoint)
    (tmp_path / "again.yaml").write_text(succeed("printArch", run.checkpoint))
    assert eval_net(run.net, "--arch", tmp_path / "again.yaml") == eval_net(run.checkpoint)


@pytest.mark.slow
def test_self_test_and_the_benchmark(run):
    small = "--arch", run.arch, "--device", "cpu", "--accumulatorSize", 32, "--batchSize", 64
    assert "checks passed" in succeed("selfTest", *small)
    sizes = "--positionsPerIteration", 128, "--validationPositions", 64, "--seconds", 0.01
    assert json.loads(succeed("benchmark", *small, *sizes, "--json"))["arch"] == run.architecture.name


def test_a_dense_factorizer_moves_no_frozen_output_bucket(tmp_path):
    train(tmp_path / "first", arch=arch_flag("gated", tmp_path), iterations=2, **RECIPE)
    frozen = {"freezeFeatureTransformer": True, "frozenVariants": 1}
    train(tmp_path / "run", resume=tmp_path / "first/first.ckpt", iterations=2, **frozen)
    before, after = (pack(read_any(tmp_path / name / f"{name}.ckpt").model) for name in ("first", "run"))
    for name in ("L1 weights", "L2 weights", "L2 biases"):
        assert [np.array_equal(*each) for each in zip(before[name], after[name], strict=True)] == [False, True, False]


def test_runs_of_other_eval_scales_are_not_comparable(tmp_path):
    for name in ("caissa-12", "bullet-simple", "bullet-buckets"):
        train(tmp_path / name, arch=name, iterations=4)
    bullets = command("compareRuns", tmp_path / "bullet-simple", tmp_path / "bullet-buckets")
    assert ["arch", "bullet-simple", "bullet-buckets"] in section(bullets.out, "Settings")
    assert "not comparable" not in bullets.err
    assert_warned(
        command("compareRuns", tmp_path / "bullet-simple", tmp_path / "caissa-12"), "evalScale", "not comparable"
    )


def test_a_run_needs_its_file_only_to_begin_and_notices_an_edit(tmp_path):
    arch = arch_flag("flat-mirrored", tmp_path)
    train(tmp_path / "run", arch=arch, iterations=1)
    arch.write_text("# A comment is no change.\n" + OWN_TEXTS["flat-mirrored"])
    train(tmp_path / "run", arch=arch, iterations=1)
    arch.write_text(OWN_TEXTS["flat-mirrored"].replace("evalScale: 400", "evalScale: 200"))
    assert_refused(command(*train_arguments(tmp_path / "run", arch=arch)), "--overwrite", "arch")
    assert_refused(command(*train_arguments(tmp_path / "run", arch=arch, resume="auto")), "evalScale")
    arch.unlink()
    train(tmp_path / "run", resume="auto", iterations=1)
    assert read_any(tmp_path / "run/run.ckpt").positions == 3 * 1024


@pytest.mark.parametrize("name", [name for name in OTHERS if name not in OWN_TEXTS])
def test_a_preset_is_known_by_its_shapes(tmp_path, name):
    train(tmp_path / "run", arch=name, iterations=0)
    checkpoint = read_any(tmp_path / "run/run.ckpt")
    write_any(tmp_path / "bare", replace(checkpoint, run=None), "caissa")
    assert_same_model(read_any(tmp_path / "bare").model, checkpoint.model)


def test_a_folder_of_nets_is_not_read_as_data(tmp_path):
    train(tmp_path / "run", arch="bullet-simple", iterations=0)
    shutil.copy(tmp_path / "run/run.bin", tmp_path)
    assert_refused(command(*train_arguments(tmp_path / "other", data=tmp_path / "run.bin")), "run.bin")


@pytest.mark.parametrize(
    ("tensor", "changes", "weight"),
    [("FT weights", {"FT__weights__clip": 1000}, 200), ("L1 biases", {"L1__biases__clip": 100}, 3)],
)
def test_an_overflow_fails_the_export_by_name_and_the_checkpoint_is_saved(tmp_path, tensor, changes, weight):
    (arch := tmp_path / "own.yaml").write_text(edited("bullet-simple", **changes))
    train(tmp_path / "start", arch=arch, iterations=0)
    checkpoint = read_any(tmp_path / "start/start.ckpt")
    checkpoint.model.weights[tensor][0, 0, 0] = weight
    write_any(tmp_path / "large.ckpt", checkpoint, "caissa")

    outcome = command(*train_arguments(tmp_path / "run", resume=tmp_path / "large.ckpt", iterations=2, saveEvery=0))
    assert_warned(outcome, tensor, "int16")
    assert_refused(outcome, tensor, "int16", "checkpoint is saved")
    assert read_any(tmp_path / "run/run.ckpt").positions == 2048 and not (tmp_path / "run/run.bin").exists()
    assert_refused(command("convertCheckpoint", tmp_path / "run/run.ckpt", tmp_path / "net.bin", "--to", "bin"), tensor)


def test_a_checkpoint_is_exported_in_other_types_and_scales(tmp_path):
    train(tmp_path / "run", arch="bullet-simple", iterations=3)
    finer = {"L1__weights__scale": 256, "L1__biases": {"type": "int32", "scale": "255 * 256", "clip": 1.98}}
    (arch := tmp_path / "own.yaml").write_text(edited("bullet-simple", **finer))
    succeed("convertCheckpoint", tmp_path / "run/run.ckpt", tmp_path / "net.bin", "--to", "bin", "--arch", arch)
    weights = read_any(tmp_path / "run/run.ckpt").model.weights
    net = read_net(tmp_path / "net.bin", architecture_spelled(spelling(arch)))
    for name, scale in {"FT weights": 255, "L1 weights": 256, "L1 biases": 255 * 256}.items():
        np.testing.assert_allclose(net[name], weights[name] * scale, rtol=0, atol=0.5)


def test_an_integer_that_does_not_fit_the_file_is_named(tmp_path):
    net = formula_net(32)
    net["L2 weights"][3, 0, 0] = 128
    with pytest.raises(TrainerError, match=r"L2 weights.*int8"):
        write_net(tmp_path / "net.pnn", net)
    assert not list(tmp_path.iterdir())
