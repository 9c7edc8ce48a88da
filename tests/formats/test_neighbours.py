"""A net is read under the architecture that the files beside it tell, if they are really its own."""

import shutil
from pathlib import Path

import pytest

from cudatrainer import load_net
from cudatrainer.formats.exchange import read_any
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.presets import architecture_spelled, spelling
from tests.formula_net import formula_net
from tests.own_architectures import edited
from tests.support import (
    GOLDEN,
    ROOT,
    assert_refused,
    assert_same_tensors,
    assert_warned,
    command,
    eval_net,
    read_table,
    same_bytes,
    succeed,
    train,
    train_arguments,
)

INPUTS = ROOT / "tests/nets/inputs"
FENS = [row["fen"] for row in read_table(GOLDEN / "evals.tsv")]
REORDERED = {"file__tensors": ["FT biases", "FT weights"]}
EDITS = {
    "scaled": edited("caissa-15", width=32, evalScale=400),
    "reordered": edited("caissa-15", width=32, **REORDERED),
    "simple": edited("bullet-simple", width=32, evalScale=200),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Runs of one seed, so that the weights of each are much like those of the others."""
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "preset", iterations=30, LR=0.03)
    for name, text in EDITS.items():
        (folder / f"{name}.yaml").write_text(text)
        flags = {"recipe": "caissa", "iterations": 2, "bestBy": "val_rmse", "averageFrom": 0}
        train(folder / name, arch=folder / f"{name}.yaml", **flags)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "runs"))


def evals(net, *flags):
    return [int(row["eval"]) for row in eval_net(net, *flags)]


def evals_alone(net, arch):
    """With no file beside it."""
    return evals(shutil.copy(net, "alone"), "--arch", arch)


@pytest.mark.parametrize("net", ["scaled/scaled.pnn", "reordered/reordered.pnn", "simple/simple.bin"])
def test_every_reader_takes_the_architecture_from_the_checkpoint(net):
    net, checkpoint = Path(net), Path(net).with_suffix(".ckpt")
    expected, name = evals(checkpoint), read_any(checkpoint).model.architecture.name
    assert evals(net) == load_net(net).evaluate(FENS) == expected
    assert f"arch: {name}" in succeed("inspectCheckpoint", net) and name in succeed(
        "exportInference", "a.h", "--net", net
    )
    assert succeed("printArch", net) == succeed("printArch", checkpoint)
    assert "material" not in train("tuned", net=net, iterations=0).err and evals("tuned/tuned.ckpt") == expected
    succeed("convertCheckpoint", net, "unpacked", "--to", "caissa")
    assert evals("unpacked") == expected


def test_a_permuted_net_keeps_its_architecture():
    succeed("permuteNet", "--net", "scaled/scaled.pnn", "--out", "fast.pnn", GOLDEN / "records.dat")
    assert evals("fast.pnn") == evals("scaled/scaled.ckpt")


def test_a_runs_nets_of_other_moments_are_its_own():
    shutil.copy("scaled/scaled.ckpt", "earlier")
    train("scaled", resume="auto", iterations=1, LR=0.01)
    for net in ("scaled/scaled-best.pnn", "scaled/scaled-average.pnn"):
        assert evals(net) == evals_alone(net, "scaled.yaml")
    shutil.copy("earlier", "scaled/scaled.ckpt")  # as after a kill between two checkpoints
    assert evals("scaled/scaled.pnn") == evals_alone("scaled/scaled.pnn", "scaled.yaml")
    assert not list(Path("scaled").glob("*.json"))


def test_an_arch_must_agree_in_all_but_what_only_training_uses():
    flags = {"net": "simple/simple.bin", "iterations": 0}
    assert_refused(
        command("evalNet", "--net", flags["net"], "--arch", "bullet-simple", FENS[0]), "simple.ckpt", "evalScale"
    )
    assert_refused(command(*train_arguments("tuned", arch="bullet-simple", **flags)), "simple.ckpt", "evalScale")
    Path("clips.yaml").write_text(edited("bullet-simple", evalScale=200, FT__weights__clip=3, rounded=True))
    train("tuned", arch="clips.yaml", **flags)
    assert read_any(Path("tuned/tuned.ckpt")).model.architecture.pieces.weights.clip == 3


def test_a_foreign_checkpoint_is_not_believed():
    write_net(Path("scaled/scaled.pnn"), formula_net(32))
    assert evals("scaled/scaled.pnn") == evals_alone("scaled/scaled.pnn", "caissa-15")
    train("twin", iterations=3)
    shutil.copy("twin/twin.pnn", "scaled/scaled.pnn")
    assert_refused(command("evalNet", "--net", "scaled/scaled.pnn", FENS[0]), "scaled.ckpt", "--arch")
    assert evals("scaled/scaled.pnn", "--arch", "caissa-15") == evals("twin/twin.ckpt")


@pytest.mark.parametrize("source", ["preset/preset.pnn", "lone.pnn", "untrained.pnn"])
def test_a_net_is_converted_to_an_edited_order_with_the_same_header(source):
    shutil.copy("preset/preset.pnn", "lone.pnn")
    write_net(Path("untrained.pnn"), formula_net(32))
    succeed("convertCheckpoint", source, "engine.pnn", "--to", "pnn", "--arch", "reordered.yaml")
    as_the_engine = read_net(Path("engine.pnn"), architecture_spelled(spelling("reordered.yaml")))
    assert_same_tensors(as_the_engine.tensors, read_net(Path(source)).tensors)
    assert evals("engine.pnn") == evals(source)
    succeed("convertCheckpoint", "engine.pnn", "engine-back.pnn", "--to", "pnn", "--arch", "caissa-15")
    assert same_bytes("engine-back.pnn", source) and not Path("engine-back.pnn.json").exists()


def test_a_lone_net_is_read_in_the_order_in_which_it_judges_better():
    shutil.copy("preset/preset.pnn", "lone.pnn")
    succeed("convertCheckpoint", "lone.pnn", "edited.pnn", "--to", "pnn", "--arch", "reordered.yaml")
    Path("edited.pnn.json").unlink()
    for source, layout in (("edited.pnn", "pnn"), ("edited.pnn", "caissa"), ("lone.pnn", "caissa")):
        succeed("convertCheckpoint", source, "out", "--to", layout, "--arch", "reordered.yaml", "--overwrite")
        assert evals("out") == evals("lone.pnn")


def test_a_side_file_counts_only_for_the_bytes_that_it_was_written_with():
    succeed("convertCheckpoint", "scaled/scaled.ckpt", "out.pnn", "--to", "pnn")
    assert evals("out.pnn") == evals("scaled/scaled.ckpt")
    shutil.copy("preset/preset.pnn", "out.pnn")
    assert evals("out.pnn") == evals("preset/preset.ckpt")
    Path("out.pnn.json").write_bytes(Path("out.pnn.json").read_bytes()[:40])
    assert_refused(command("evalNet", "--net", "out.pnn", FENS[0]), "out.pnn.json", "damaged")
    succeed("convertCheckpoint", "preset/preset.ckpt", "out.pnn", "--to", "pnn")
    assert not Path("out.pnn.json").exists()


def test_a_circle_file_without_its_side_file():
    for path in ("lone.circle", "scaled/scaled.circle"):
        succeed("convertCheckpoint", "scaled/scaled.ckpt", path, "--to", "circle")
        Path(f"{path}.json").unlink()
    expected = evals("scaled/scaled.ckpt")
    assert evals("scaled/scaled.circle") == evals("lone.circle", "--arch", "scaled.yaml") == expected
    train("resumed", resume="lone.circle", arch="scaled.yaml", iterations=0)
    assert evals("resumed/resumed.ckpt") == expected
    assert_warned(command("evalNet", "--net", "lone.circle", FENS[0]), "side file", "caissa-15", "factorizer on")


@pytest.mark.parametrize("order", ["right", "wrong"])
def test_a_start_net_that_does_not_value_material_is_warned_of(order):
    outcome = train("run", net=INPUTS / "untransposed.bin", arch=INPUTS / f"untransposed-{order}.yaml", iterations=0)
    assert ("does not value material" in outcome.err and "--arch may be wrong" in outcome.err) == (order == "wrong")


def test_a_conversion_under_a_wrong_arch_can_be_corrected():
    shutil.copy(INPUTS / "untransposed.bin", "net.bin")
    for order in ("wrong", "right"):
        succeed(
            "convertCheckpoint",
            "net.bin",
            "net.ckpt",
            "--to",
            "caissa",
            "--arch",
            INPUTS / f"untransposed-{order}.yaml",
        )
    expected = INPUTS / "untransposed.bin.expected.tsv"
    assert [row["eval"] for row in eval_net("net.ckpt", fens=expected)] == [row["eval"] for row in read_table(expected)]
