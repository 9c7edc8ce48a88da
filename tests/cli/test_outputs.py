"""One guard stands before every output."""

import shutil
from pathlib import Path

import pytest
import yaml

from cudatrainer import Trainer, TrainerError
from cudatrainer.cli import COMMANDS
from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.presets import preset_text
from tests.support import GOLDEN, assert_refused, command, contents, sample_records, succeed, tiny, train

PGN = '[Event "?"]\n[Result "1-0"]\n\n1. e4 {+0.30/9} e5 {-0.30/9} 2. Nf3 {+0.30/9} Nc6 {-0.30/9} 1-0\n'
NET = "run/run.pnn"
# Each command's output, its arguments, and the inputs that those stand for.
WRITERS = {
    "convertCheckpoint": ("out", [NET, "out", "--to", "pnn", "--arch", "a.yaml"], [NET, "run/run.ckpt", "a.yaml"]),
    "exportInference": ("out.h", ["out.h", "--net", NET, "--arch", "a.yaml"], [NET, "run/run.ckpt", "a.yaml"]),
    "permuteNet": ("out", ["--net", NET, "--out", "out", "data"], [NET, "run/run.ckpt", "data/a.dat"]),
    "inspectNet": (
        "out.svg",
        ["--net", NET, "--out", "out.svg", "--neurons", 0, "--data", "data"],
        [NET, "data/a.dat"],
    ),
    "plotRuns": ("out.png", ["run", "--out", "out.png", "--plots", "schedules"], ["run/run-progress.tsv"]),
    "compareRuns": ("out", ["run", "other", "--tsv", "out"], ["other/other-progress.tsv"]),
    "convertData": ("out", ["--out", "out", "data"], ["data/a.dat"]),
    "relabelData": ("out", ["--net", NET, "--factor", 1, "--out", "out", "data"], [NET, "data/a.dat"]),
    "shuffleData": ("out", ["--out", "out", "data"], ["data/a.dat"]),
    "plainTextToTrainingData": ("a.txt.bin", ["a.txt"], ["a.txt"]),
    "pgnToTrainingData": ("out", ["out", "a.pgn", "--keepAll"], ["a.pgn"]),
}
EXTRAS = {"inspectNet": "matplotlib", "plotRuns": "matplotlib", "pgnToTrainingData": "chess"}
APPENDS = {"matchNets", "generateData"}
OWNS_A_FOLDER = {"trainCudaNetwork", "sweep"}  # tests/runs and tests/experiments show what these may replace
WRITES_NOTHING = {
    "evalNet",
    "shell",
    "inspectCheckpoint",
    "printArch",
    "selfTest",
    "benchmark",
    "dumpData",
    "dataStats",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    train(folder / "run", iterations=4, checkpointInterval=2048)
    train(folder / "other", iterations=5, LR=2e-3)
    for name in ("data", "data/validation"):
        (folder / name).mkdir()
    sample_records(600).tofile(folder / "data/a.dat")
    shutil.copy(GOLDEN / "records.txt", folder / "a.txt")
    (folder / "a.pgn").write_text(PGN)
    (folder / "a.yaml").write_text(preset_text("caissa-15"))
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "files"))


def assert_kept(path, arguments, *facts):
    before = Path(path).read_bytes()
    assert_refused(command(*arguments), *facts)
    assert Path(path).read_bytes() == before


def test_every_command_is_classed_as_writing_or_not():
    assert sorted([*WRITERS, *APPENDS, *OWNS_A_FOLDER, *WRITES_NOTHING]) == sorted(COMMANDS)


@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_passes_the_guard(name):
    if name in EXTRAS:
        pytest.importorskip(EXTRAS[name])
    output, arguments, inputs = WRITERS[name]
    output, arguments = Path(output), [name, *arguments]
    for source in inputs:
        output.symlink_to(source)
        assert_kept(source, [*arguments, "--overwrite"], "would replace the input")
        output.unlink()
    for stranger in ("other/other.ckpt", "a.pgn", "other/other-settings.txt", "run/run-weights.tsv"):
        shutil.copy(stranger, output)
        assert_kept(output, arguments, output, "--overwrite")
    succeed(*arguments, "--overwrite")
    written, inode = output.read_bytes(), output.stat().st_ino
    succeed(*arguments)
    assert output.stat().st_ino != inode and output.read_bytes() == written != Path(stranger).read_bytes()


def test_a_match_appends_to_nothing_but_a_pgn():
    pytest.importorskip("chess")
    shutil.copy("run/run.ckpt", "out.pgn")
    arguments = ["matchNets", NET, NET, "--engine", "true", "--pgn"]
    assert_kept("out.pgn", [*arguments, "out.pgn"], "checkpoint")
    assert_kept("a.pgn", [*arguments, "a.pgn", "--openings", "a.pgn"], "input")


@pytest.mark.parametrize("name", ["games.vf", "games.binpack", "games.dat.gz", "games.PGN"])
def test_records_never_get_another_formats_suffix(name):
    assert_refused(command("shuffleData", "--out", name, "data", "--overwrite"), name, "Caissa's records", ".dat")
    assert not Path(name).exists()


def test_a_net_and_records_do_not_replace_each_other():
    shutil.copy("data/a.dat", "records.bin")
    shutil.copy(GOLDEN / "bullet/simple.bin", "net.bin")
    assert_kept(
        "records.bin", ["convertCheckpoint", "net.bin", "records.bin", "--to", "bin", "--arch", "bullet-simple"]
    )
    assert_kept("net.bin", ["shuffleData", "--out", "net.bin", "records.bin"], "--overwrite")
    succeed("convertCheckpoint", GOLDEN / "bullet/buckets.bin", "net.bin", "--to", "bin", "--arch", "bullet-buckets")


@pytest.mark.parametrize("layout", ["caissa", "circle"])
def test_a_checkpoint_gives_way_only_to_its_own_run_at_least_as_far_on(layout):
    def converting(source):
        return ["convertCheckpoint", source, "out", "--to", layout]

    for source in ("run/run-0.000002048B.ckpt", "run/run.ckpt", "run/run.ckpt"):
        succeed(*converting(source))
    for source in ("run/run-0.000002048B.ckpt", "other/other.ckpt", NET):
        assert_kept("out", converting(source), "checkpoint", "--overwrite")
    train("run", resume="auto", LR=5e-4, iterations=1)
    succeed(*converting("run/run.ckpt"))
    assert read_any(Path("out")).positions == 5120


def test_swapped_arguments_lose_nothing():
    succeed("convertCheckpoint", "run/run.ckpt", "out", "--to", "circle")
    before = contents(Path("run"))
    assert_refused(command("convertCheckpoint", NET, "run/run.ckpt", "--to", "caissa", "--overwrite"), "input")
    assert_refused(command("convertCheckpoint", "out", "run/run.ckpt", "--to", "circle"), "--overwrite")
    assert_refused(command("convertCheckpoint", "out", "out.json", "--to", "caissa", "--overwrite"), "input")
    assert_refused(command("convertCheckpoint", "other/other.ckpt", NET, "--to", "pnn"), "--overwrite")
    snapshot = "run/run-0.000002048B.ckpt"
    assert_refused(command("convertCheckpoint", "run/run.ckpt", snapshot, "--to", "caissa"), "--overwrite")
    assert contents(Path("run")) == before


def test_a_side_file_replaces_no_other_json():
    Path("out.json").write_text('{"mine": 1}')
    assert_kept("out.json", ["convertCheckpoint", "run/run.ckpt", "out", "--to", "circle"], "out.json", "--overwrite")


def test_an_export_replaces_none_of_the_trainers_inputs():
    for copy in ("held-out.bin", "data/validation/v.dat"):
        shutil.copy(GOLDEN / "records.dat", copy)
    flags = {"data": "data", "validationData": "held-out.bin", "net": NET, "arch": "a.yaml", "iterations": 1}
    with Trainer(tiny("new", **flags), quiet=True) as trainer:
        for path in ("data/a.dat", "data/validation/v.dat", "held-out.bin", NET, "run/run.ckpt", "a.yaml"):
            with pytest.raises(TrainerError, match="would replace the input"):
                trainer.export_checkpoint(path, "pnn", overwrite=True)
        shutil.copy("other/other.ckpt", "out")
        with pytest.raises(TrainerError, match="overwrite"):
            trainer.export_checkpoint("out")
        trainer.export_checkpoint("out", overwrite=True)
        trainer.run()
        trainer.export_checkpoint("out")
    assert read_any(Path("out")).positions == 1024


def test_an_export_follows_its_run_through_the_stages_but_spares_a_finished_one():
    stages = [{"trainingLength": "2.048K"}, {"trainingLength": "1.024K", "LR": 5e-4}]
    with Trainer(tiny("staged", stages=stages, iterations=2), quiet=True) as trainer:
        for _ in stages:
            trainer.run()
            trainer.export_checkpoint("out")
        for name, layout in (("stage1.ckpt", "caissa"), ("stage1.pnn", "pnn")):
            with pytest.raises(TrainerError, match="overwrite"):
                trainer.export_checkpoint(f"staged/stage1/{name}", layout)
    assert read_any(Path("out")).positions == 1024


def test_an_architecture_that_remembers_its_file_is_still_plain_text():
    assert yaml.safe_dump([tiny("new", arch="a.yaml").arch]) == "- caissa-15\n"
