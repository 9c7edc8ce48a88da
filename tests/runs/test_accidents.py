"""Whatever ends a run, its last whole iteration is saved, and no other file suffers."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from cudatrainer import Settings, Trainer, TrainerError
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.formats.exchange import read_any
from cudatrainer.network import Network
from cudatrainer.runs.console import Console
from tests.support import (
    ROOT,
    SAMPLE,
    TINY_RUN,
    assert_refused,
    assert_same_state,
    assert_warned,
    before_step,
    command,
    contents,
    results,
    same_bytes,
    train,
    train_arguments,
)

EACH = {"checkpointInterval": 1024}
LATEST = Path("run/run.ckpt")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_of(**flags):
    return Trainer(Settings.from_flags(TINY_RUN | {"name": "run", "iterations": 50} | flags), quiet=True)


def assert_is_the_unbroken_run(iterations, **flags):
    train("whole/run", iterations=iterations, **flags)
    assert_same_state(LATEST, Path("whole/run/run.ckpt"))
    assert read_summary(LATEST).run == read_summary(Path("whole/run/run.ckpt")).run
    assert results(Path("run")) == results(Path("whole/run"))


def test_ctrl_c_finishes_the_iteration_saves_and_then_raises(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with trainer_of() as trainer:
        with before_step(9, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
            trainer.run()
        trainer.export_checkpoint("state")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert same_bytes("state", LATEST)
    assert_is_the_unbroken_run(3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, TrainerError])
@pytest.mark.parametrize("flags", [{}, {"freezeFeatureTransformer": True}, {"saveEvery": 0}], ids=str)
def test_an_exception_within_an_iteration_saves_the_one_before(error, flags):
    with trainer_of(**flags) as trainer, before_step(14, mock.Mock(side_effect=error("x"))), pytest.raises(error):
        trainer.run()
    if flags.get("saveEvery") == 0:
        assert read_summary(LATEST).positions == 3072
    else:
        assert_is_the_unbroken_run(3, **flags)


@pytest.mark.parametrize("arch", ["caissa-15", "bullet-simple"])
def test_a_nan_saves_the_iteration_before(device_name, arch):
    totals, finish, flags = iter([0, 0, np.nan]), Network.finish, {"device": device_name, "arch": arch}

    def spoiled(network):
        found = finish(network)
        return found._replace(squared_error=found.squared_error + next(totals))

    with mock.patch.object(Network, "finish", spoiled):
        assert_refused(command(*train_arguments("run", **flags, iterations=9)), "NaN", "2,048")
    assert_is_the_unbroken_run(2, **flags)


def test_so_does_a_gradient_that_is_not_finite():
    with mock.patch.object(Network, "has_diverged", side_effect=[False, False, True]):
        assert_refused(command(*train_arguments("run", iterations=9)), "a gradient is NaN", "2,048")
    assert_is_the_unbroken_run(2)


def test_a_run_goes_on_without_room_for_a_backup():
    with mock.patch.object(Network, "back_up", side_effect=TrainerError("too little memory")):
        assert train("run", iterations=4).err.count("no backup") == 1
    assert_is_the_unbroken_run(4)


def test_another_thread_is_refused_while_the_run_is_on_and_can_close_it():
    is_on, may_go_on = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool, before_step(6, lambda: (is_on.set(), may_go_on.wait(60))):
        trainer = trainer_of(iterations=10000)
        result = pool.submit(trainer.run)
        assert is_on.wait(60)
        try:
            for call in (
                lambda: trainer.export_checkpoint("state"),
                lambda: trainer.import_checkpoint("x"),
                trainer.run,
            ):
                with pytest.raises(TrainerError, match="busy"):
                    call()
        finally:
            may_go_on.set()
            trainer.close()
    assert result.result().positions == read_summary(LATEST).positions and not os.path.exists("state")


@pytest.mark.parametrize("is_old", [False, True])
def test_copying_onto_the_latest_changes_no_other_file(is_old):
    train("run", iterations=2, **EACH)
    if is_old:
        for suffix in (".ckpt", ".pnn"):
            os.remove(f"run/run{suffix}")
            os.link(f"run/run-0.000002048B{suffix}", f"run/run{suffix}")
        train("run", stopAt=2048, **EACH)
    before = contents(Path("run"))
    for suffix in (".ckpt", ".pnn"):
        shutil.copy(f"run/run-0.000001024B{suffix}", f"run/run{suffix}")
    assert {name for name, crc in contents(Path("run")).items() if crc != before[name]} == {"run.ckpt", "run.pnn"}
    assert all(path.stat().st_nlink == 1 for path in Path("run").iterdir())


SIGNAL_IN_A_SAVE = """
import os, signal, sys
from cudatrainer.formats import net_files
pieces = net_files._pieces
def signalling(*arguments):  # a net's file is open
    net_files._pieces = pieces
    os.kill(os.getpid(), signal.SIGTERM)
    for descriptor in (1, 2):
        os.write(descriptor, b"as any library may")
    return pieces(*arguments)
net_files._pieces = signalling
import cudatrainer.__main__
"""


def test_with_closed_streams_no_text_lands_in_a_file(tmp_path):
    arguments = train_arguments(tmp_path / "run", iterations=5000, saveEvery=0)
    closing = ["sh", "-c", 'exec "$@" >&- 2>&- <&-', "sh"]
    subprocess.run([*closing, sys.executable, "-c", SIGNAL_IN_A_SAVE, *arguments], cwd=ROOT, check=True)
    assert all(b"library" not in p.read_bytes() or p.suffix == ".txt" for p in Path("run").iterdir())
    assert read_any(Path("run/run.pnn")) and 0 < read_any(LATEST).positions < 5000 * 1024


@pytest.mark.parametrize("state", ["none", "closed"])
def test_the_python_api_needs_no_streams(monkeypatch, state):
    with open(os.devnull, "w") as closed:
        pass
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, closed if state == "closed" else None)
    with Trainer(Settings.from_flags(TINY_RUN | {"name": "run", "iterations": 1})) as trainer:
        assert trainer.run().positions == 1024


@pytest.mark.parametrize("block", [os.mkdir, os.mkfifo])
@pytest.mark.parametrize("name", ["run.pnn", "run-0.000002048B.pnn", "run-0.000002048B.ckpt", "run.ckpt"])
def test_a_name_that_cannot_be_written_costs_only_that_file(name, block):
    flags = {"checkpointInterval": 2048, "stopAt": 2048 if "B" in name else 3072}
    with before_step(1, lambda: block(f"run/{name}")):
        outcome = command(*train_arguments("run", **flags))
    assert_refused(outcome, name, "checkpoint is saved")
    assert not os.path.isfile(f"run/{name}")
    assert max(read_any(path).positions for path in Path("run").glob("*.ckpt") if path.is_file()) >= 2048


def test_a_latest_checkpoint_that_cannot_be_written_becomes_a_snapshot():
    with before_step(1, lambda: os.mkdir(LATEST)):
        assert_refused(command(*train_arguments("run", iterations=2)), "run.ckpt", "checkpoint is saved")
    os.rmdir(LATEST)
    train("run", iterations=1)
    assert read_summary(LATEST).positions == 3072


def test_a_table_that_cannot_be_written_ends_the_run_with_a_save():
    with before_step(1, lambda: (os.remove("run/run-progress.tsv"), os.mkdir("run/run-progress.tsv"))):
        assert_refused(command(*train_arguments("run", iterations=50)), "run-progress.tsv")
    assert read_summary(LATEST).positions == 3072


@pytest.fixture
def disk(monkeypatch):
    """Holds so many pairs of a checkpoint and a net."""
    train("measured", iterations=0)
    pair, disk = sum(os.path.getsize(f"measured/measured{suffix}") for suffix in (".ckpt", ".pnn")), SimpleNamespace()

    def free():
        return round(disk.pairs * pair) - sum(path.stat().st_size for path in Path("run").iterdir())

    def fsync(descriptor):
        if free() < 0:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free()))
    monkeypatch.setattr(os, "fsync", fsync)
    return disk


def test_on_a_tight_disk_pruning_comes_before_the_save(disk):
    disk.pairs = 5.2  # the latest, the best, two snapshots, and one while it replaces another
    assert "disk" not in train("run", iterations=6, keepCheckpoints=2, **EACH).err
    assert len(list(Path("run").glob("*B.ckpt"))) == 2


def test_a_full_disk_is_announced_and_leaves_the_last_checkpoint(disk):
    disk.pairs = 5.2
    assert_warned(train("run", iterations=2, keepCheckpoints=3, **EACH), "disk", "MB free", "next snapshot")
    before = {name: crc for name, crc in contents(Path("run")).items() if "B." in name}
    assert_refused(command(*train_arguments("run", iterations=5, keepCheckpoints=3, **EACH)), "No space")
    assert before.items() <= contents(Path("run")).items() and len(before) == 4 and read_any(LATEST).positions >= 2048


def test_a_net_without_its_checkpoint_does_not_count_as_a_kept_snapshot():
    train("run", iterations=2, keepCheckpoints=2, **EACH)
    shutil.copy("run/run.pnn", "run/run-0.0000025B.pnn")
    train("run", iterations=1, keepCheckpoints=2, **EACH)
    assert os.path.exists("run/run-0.000002048B.ckpt")


@pytest.mark.parametrize(
    "arguments",
    [
        ("convertCheckpoint", LATEST, "out", "--to", "caissa"),
        ("convertCheckpoint", LATEST, "out.json", "--to", "pnn"),
        ("exportInference", "out.h"),
        ("shuffleData", SAMPLE, "--out", "out.dat"),
        ("convertData", SAMPLE, "--out", "out.dat"),
        ("permuteNet", "--net", "run/run.pnn", SAMPLE, "--out", "out.pnn"),
        ("inspectNet", "--net", "run/run.pnn", "--out", "out.png"),
        ("compareRuns", "run", "run", "--tsv", "out.tsv"),
        ("plotRuns", "run", "--out", "out.png"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_no_command_replaces_a_fifo_or_a_link_to_a_stream(arguments):
    train("run", iterations=3)
    (out,) = (Path(each) for each in arguments if str(each).startswith("out"))
    os.mkfifo(out)
    assert_refused(command(*arguments), out, "not a regular file")
    assert out.is_fifo()
    out.unlink()
    with open("log", "w") as log:
        out.symlink_to(f"/proc/self/fd/{log.fileno()}")  # as /dev/stdout is
        assert_refused(command(*arguments), out, "not a regular file")


@pytest.mark.parametrize(("layout", "fifo"), [("caissa", "out"), ("pnn", "out"), ("circle", "out.json")])
def test_nor_does_an_export(layout, fifo):
    os.mkfifo(fifo)
    with trainer_of() as trainer, pytest.raises(TrainerError, match="not a regular file"):
        trainer.export_checkpoint("out", layout)
    assert os.listdir() == [fifo]


@pytest.mark.parametrize(
    "flags", [{"LR": 1, "endLR": 1, "iterations": 30}, {"beta2": 0, "LR": 0.03, "iterations": 60}], ids=str
)
def test_a_run_goes_on_past_an_accumulator_that_overflows_and_fails_at_its_end(flags):
    outcome = command(*train_arguments("run", **flags, checkpointInterval=10240))
    assert_refused(outcome, "FT's int16 accumulator overflows", "checkpoint is saved")
    assert (
        outcome.err.count("int16 accumulator overflows") == 2
        and read_any(LATEST).positions == 1024 * flags["iterations"]
    )
    assert_warned(command("inspectNet", "--net", LATEST, "--data", SAMPLE, "--maxPositions", "2K"), "overflows")
    assert "overflows" not in train("sound", iterations=3).err


@pytest.mark.parametrize("flags", [{"iterations": 999999999999999999}, {"stopAt": 999999999999999999}], ids=str)
def test_an_endless_run_has_a_time_left(flags):
    with before_step(5, lambda: signal.raise_signal(signal.SIGTERM)):
        assert "century" in train("run", **flags).out
    assert read_summary(LATEST).positions == 2048


def test_no_fault_in_a_report_ends_a_run():
    with (
        mock.patch.object(Console, "how_far", side_effect=OverflowError),
        mock.patch.object(Console, "weights", side_effect=KeyError),
    ):
        assert_warned(train("run", iterations=2, **EACH), "report", "OverflowError")
    assert read_summary(LATEST).positions == 2048


def test_a_longer_iteration_takes_no_more_events():
    counts = []
    for steps in (300, 600):
        with mock.patch.object(CpuDevice, "event", autospec=True, side_effect=CpuDevice.event) as event:
            train(f"run{steps}", batchSize=1, positionsPerIteration=steps, iterations=1)
        counts.append(event.call_count)
    assert counts[0] == counts[1]
