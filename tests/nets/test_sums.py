"""No way of writing a net lets one through whose sums wrap."""

from pathlib import Path

import numpy as np
import pytest

from cudatrainer import Trainer, TrainerError
from cudatrainer.analysis.diagnosis import accumulator_bounds
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import lively_model
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import PRESETS
from cudatrainer.nets.sums import first_overflow, reaches
from cudatrainer.runs.probes import built_in_probes, check_sums, probes_among
from tests.analysis.folders import section
from tests.formula_net import formula_net
from tests.own_architectures import edited
from tests.support import (
    GOLDEN,
    assert_refused,
    assert_warned,
    command,
    sample_examples,
    succeed,
    tiny,
    train,
    train_arguments,
)

LARGE_SCALES = {
    "FT__weights__scale": 8192,
    "FT__biases__scale": 8192,
    "L1__weights__scale": 1024,
    "L1__biases": {"type": "int32", "scale": "8192 * 1024", "clip": 1.98},
}
WRAPS = "L1's int32 sum overflows"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("large.yaml").write_text(edited("bullet-simple", width=32, **LARGE_SCALES))


def test_the_built_in_positions_reach_every_output_bucket_and_king_bucket():
    probes = built_in_probes(PRESETS["caissa-17"])
    assert len(np.unique(probes.features, axis=0)) == 1024 and set(probes.output_buckets) == set(range(16))
    assert set(probes.features[..., 0].ravel() // 768) == set(range(32))


@pytest.mark.parametrize("count", [100, 2000])
def test_a_runs_own_positions_come_first(count):
    own = sample_examples(count)
    features = probes_among(own, PRESETS["caissa-15"]).features
    assert len(features) == 1024 and (features[:count] == own.features[:1024]).all()


@pytest.mark.parametrize(("name", "last"), [("caissa-15", "L3"), ("caissa-12", "L1"), ("bullet-multilayer", "L1")])
def test_the_reaches_are_those_of_the_reference(name, last):
    net = pack(lively_model(PRESETS[name].with_width(32)))
    topology, probes = net.architecture.topology, built_in_probes(net.architecture)
    found = {
        reach.layer: (reach.lowest, reach.highest) for reach in reaches(net, probes.features, probes.output_buckets)
    }
    wide = {name: array.astype(np.int64) for name, array in net.tensors.items()}
    accumulators = reference.accumulate(topology, wide, probes)
    sums = reference.weighted_sums(
        reference.activated(topology, accumulators, 255), wide["L1 weights"], probes.output_buckets
    )
    sums = reference.engine(net, probes) if last == "L3" else sums
    assert found["FT"] == (accumulators.min(), accumulators.max())
    assert list(found.items())[-1] == (last, (sums.min(), sums.max()))


@pytest.mark.parametrize("layer", ["FT", "L1", "L2", "L3"])
def test_the_first_layer_that_wraps_is_named(layer):
    net, probes = formula_net(32), built_in_probes(PRESETS["caissa-15"])
    assert first_overflow(reaches(net, probes.features, probes.output_buckets)) is None
    net[f"{layer} biases"][:] = np.iinfo(net[f"{layer} biases"].dtype).max
    with pytest.raises(TrainerError, match=f"{layer}'s int"):
        check_sums(net, Path("net.pnn"))


def test_a_bound_alone_refuses_nothing():
    net = formula_net(32)
    net["FT weights"][0, :8] = 30000  # pawns on the first rank
    write_net(Path("net.pnn"), net)
    succeed("convertCheckpoint", "net.pnn", "copy.pnn", "--to", "pnn")
    assert accumulator_bounds(net)[1] > 32767 and Path("copy.pnn").read_bytes() == Path("net.pnn").read_bytes()


def test_a_run_keeps_its_checkpoints_and_writes_no_net_that_wraps():
    flags = {"arch": "large.yaml", "recipe": "caissa", "iterations": 3, "averageFrom": 0, "bestBy": "val_rmse"}
    outcome = command(*train_arguments("run", **flags))
    assert_refused(outcome, WRAPS, "checkpoint is saved")
    for name in ("run.bin", "run-best.bin", "run-average.bin"):
        assert_warned(outcome, name, WRAPS)
    assert_refused(command(*train_arguments("run", **flags, checkpointInterval=2048)), WRAPS)
    assert [read_summary(path).positions for path in sorted(Path("run").glob("*B.ckpt"))] == [4096, 6144]
    assert not list(Path("run").glob("*.bin"))
    succeed("convertCheckpoint", "run/run.ckpt", "run/run.bin", "--to", "bin", "--arch", "bullet-simple")


def test_no_export_writes_a_net_that_wraps():
    train("run", arch="bullet-simple", recipe="caissa", iterations=0)
    assert_refused(
        command("convertCheckpoint", "run/run.ckpt", "out.bin", "--to", "bin", "--arch", "large.yaml"), WRAPS
    )
    settings = tiny("api", arch="large.yaml", recipe="caissa")
    with Trainer(settings, quiet=True) as trainer, pytest.raises(TrainerError, match=WRAPS):
        trainer.export_checkpoint("out.bin", "pnn")
    net = formula_net(32)
    net["L1 biases"][:] = 2**31 - 1
    write_net(Path("net.pnn"), net)
    assert_refused(command("convertCheckpoint", "net.pnn", "out.pnn", "--to", "pnn"), WRAPS)
    assert_refused(command("permuteNet", "--net", "net.pnn", "--out", "out.pnn", GOLDEN / "records.dat"), WRAPS)
    assert not list(Path().glob("*out*"))


def test_inspect_net_shows_a_sum_that_wraps_even_without_data():
    net = formula_net(32)
    net["L2 weights"][:], net["L2 biases"][:] = 0, 2**31 - 1
    net["L1 weights"][..., 0], net["L1 biases"][..., 0], net["L2 weights"][:, 0] = 0, 64 * 5, 2
    write_net(Path("net.pnn"), net)
    outcome = command("inspectNet", "--net", "net.pnn")
    assert_warned(outcome, "L2's int32 sum overflows", f"{2**31 + 9:,}")
    assert section(outcome.out, "The int32")[1] == ["L2", f"+{2**31 + 9}", f"+{2**31 + 9}", "-10"]
