"""What was written by the release, or against it, goes on working."""

import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from cudatrainer import Settings, Trainer
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.runs.identity import FIRST_RELEASE_FLAGS
from cudatrainer.settings import NAMES
from tests.support import (
    SAMPLE,
    TINY_RUN,
    assert_refused,
    command,
    results,
    same_bytes,
    sample_records,
    succeed,
    train,
    train_arguments,
)

FIXTURE = Path(__file__).with_name("fixtures") / "e53a854.tar.xz"
EVERY_RUN = {"checkpointInterval": 2048, "detailsInterval": 2048}
COMMANDS = {
    "plain": {"ftInit": 1e-300, "bucketLeak": 0.5},
    "tuned": {"net": "start.pnn", "freezeFeatureTransformer": True},
    "resumed": {"resume": "start.ckpt", "endLambda": 0.5},
    "restarted": {"resume": "start.ckpt", "restartSchedule": True},
}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Unpacks one run, and works in the folder above it."""
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        with tarfile.open(FIXTURE) as archive:
            archive.extractall(members=[m for m in archive if m.name.startswith((name, "start."))], filter="data")
        return tmp_path / name

    return unpack


@pytest.mark.parametrize("name", COMMANDS)
def test_its_checkpoint_still_holds_its_net(released, name):
    folder = released(name)
    succeed("convertCheckpoint", folder / f"{name}.ckpt", "again.pnn", "--to", "pnn")
    assert same_bytes("again.pnn", folder / f"{name}.pnn") and any(Path("again.pnn").read_bytes()[64:])


@pytest.mark.parametrize("name", COMMANDS)
def test_repeating_its_command_continues_a_released_run(released, name):
    folder = released(name)
    before, tables = read_summary(folder / f"{name}.ckpt"), results(folder)
    outcome = train(name, **EVERY_RUN, **COMMANDS[name], iterations=3)
    (only_warning,) = outcome.err.splitlines()
    assert "32 wide" in only_warning and "Changing" not in outcome.out

    after = read_summary(folder / f"{name}.ckpt")
    assert (after.positions, after.run["lineage"]) == (before.positions + 3072, before.run["lineage"])
    assert after.run["settings"].keys() == before.run["settings"].keys()
    for old, new in zip(tables, results(folder), strict=True):
        assert new[: len(old)] == old and len(new) > len(old)
    comparison = command("compareRuns", folder, folder)
    assert comparison.status == 0 and "validation set" not in comparison.err


@pytest.mark.parametrize("name", COMMANDS)
def test_a_released_run_continues_on_data_that_has_grown(released, name):
    """Its checkpoint has the paths of the machine that wrote it, so it must first be continued here once."""
    folder, flags = released(name), EVERY_RUN | COMMANDS[name] | {"data": shutil.copytree(SAMPLE, "data")}
    train(name, **flags, iterations=1)
    before = read_summary(folder / f"{name}.ckpt").positions
    sample_records(10).tofile("data/new.dat")
    train(name, **flags, iterations=1, overwrite=True)
    assert read_summary(folder / f"{name}.ckpt").positions == before + 1024


def test_a_released_run_that_died_before_its_first_checkpoint_begins_again(released):
    for path in [*(folder := released("plain")).glob("*.ckpt"), *folder.glob("*.pnn")]:
        path.unlink()
    train("plain", **EVERY_RUN, **COMMANDS["plain"], iterations=1)
    assert read_summary(folder / "plain.ckpt").positions == 1024


def test_a_later_option_makes_another_run_unless_it_has_its_default(released):
    folder, flags = released("plain"), EVERY_RUN | COMMANDS["plain"] | {"iterations": 1}
    assert_refused(command(*train_arguments(folder, **flags, arch="caissa-17")), "caissa-15 -> caissa-17")
    assert_refused(command(*train_arguments(folder, **flags, factorizer="off")), "factorizer true -> false")
    train(folder, **flags, arch="caissa-15", factorizer="on", frozenVariants="none")
    assert read_summary(folder / "plain.ckpt").positions == 5120


def test_a_resume_that_passes_every_field_is_stored_as_the_release_stored_it(released):
    """`dataclasses.replace` does that, and so passes the later options too."""
    settings = replace(Settings.from_flags(TINY_RUN), resume=released("plain") / "plain.ckpt", iterations=0)
    with Trainer(settings, quiet=True) as trainer:
        commands = read_summary(trainer.run().checkpoint).run["commands"]
    assert commands and all(stored.keys() <= set(FIRST_RELEASE_FLAGS.split()) for stored in commands)


def test_the_first_releases_flags_are_all_there():
    assert set(FIRST_RELEASE_FLAGS.split()) <= set(NAMES)
