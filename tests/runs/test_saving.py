"""What is saved when, and what a failure, a signal or a kill leaves behind."""

import builtins
import errno
import itertools
import os
import pty
import re
import shutil
import signal
import time

import numpy as np
import pytest

from cudatrainer.formats.checkpoint import read_summary
from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.presets import PRESETS
from cudatrainer.network import Network
from tests.runs.kill_at_random import kill_at_random
from tests.support import (
    assert_refused,
    assert_same_state,
    command,
    contents,
    in_a_process,
    results,
    same_bytes,
    train,
    train_arguments,
)

PLENTY = 5000  # iterations of a run that the test stops; without a limit, a failing test would hang


def test_the_best_has_the_lowest_held_out_error_and_survives_a_resume(tmp_path):
    run, flags = tmp_path / "run", {"checkpointInterval": 2048}
    train(run, iterations=8, **flags)
    train(run, iterations=4, resume="auto", LR=0.3)  # ruins the net, though no sum wraps
    metrics = {path: read_summary(path).run["metric"] for path in sorted(run.glob("run-0*.ckpt"))}
    best = min(metrics, key=metrics.get)
    assert len(metrics) == 6 and read_summary(best).positions <= 8192
    assert same_bytes(best, run / "run-best.ckpt") and same_bytes(best.with_suffix(".pnn"), run / "run-best.pnn")
    assert same_bytes(run / "run.ckpt", run / "run-0.000012288B.ckpt")
    (after_the_second,) = (row for row in results(run)[0] if row["positions"] == "5120")  # it scores the net before it
    assert metrics[run / "run-0.000004096B.ckpt"] == pytest.approx(float(after_the_second["val_rmse"]))
    assert f"{run / 'run-best.ckpt'} at" in train(run, resume="best", iterations=0, overwrite=True).out


def test_by_the_training_error_a_snapshot_counts_with_the_mean_of_its_interval(tmp_path):
    train(run := tmp_path / "run", iterations=4, checkpointInterval=2048, bestBy="train_rmse")
    second_interval = [float(row["train_rmse"]) for row in results(run)[0]]
    assert read_summary(run / "run-0.000004096B.ckpt").run["metric"] == pytest.approx(np.mean(second_interval))


def test_pruning_spares_the_latest_and_the_best(tmp_path):
    train(tmp_path / "run", iterations=5, checkpointInterval=1024, keepCheckpoints=2)
    stems = ["run", "run-0.000004096B", "run-0.00000512B", "run-best"]
    for extension in ("ckpt", "pnn"):
        assert sorted(path.stem for path in (tmp_path / "run").glob(f"*.{extension}")) == stems


def test_save_every_refreshes_the_latest_checkpoint(tmp_path):
    assert train(tmp_path / "often", iterations=3, saveEvery=0).out.count("Saved") == 3
    assert train(tmp_path / "seldom", iterations=3).out.count("Saved") == 1


def test_a_nan_loss_leaves_the_files_alone(tmp_path, monkeypatch):
    train(tmp_path / "run", iterations=2)
    before, finish = contents(tmp_path / "run"), Network.finish
    monkeypatch.setattr(Network, "finish", lambda network: finish(network)._replace(squared_error=np.nan))
    assert_refused(command(*train_arguments(tmp_path / "run", saveEvery=0)), "NaN")
    assert before.items() <= contents(tmp_path / "run").items()


class FailingDisk:
    """Counts writes, syncs and renames, and fails the one of that number."""

    def __init__(self, patch, number):
        self._calls, self._number, self.failed = itertools.count(), number, None
        real_open = builtins.open
        for name in ("fsync", "replace"):
            patch.setattr(os, name, self._guarded(getattr(os, name)))

        def guarded_open(path, mode="r", *arguments, **options):
            file = real_open(path, mode, *arguments, **options)
            if set(mode) & set("wa"):
                file.write = self._guarded(file.write)
            return file

        patch.setattr(builtins, "open", guarded_open)

    def _guarded(self, operation):
        def guarded(*arguments):
            if next(self._calls) == self._number:
                self.failed = operation.__name__
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return operation(*arguments)

        return guarded


@pytest.mark.long
@pytest.mark.slow
def test_each_write_sync_and_rename_of_a_save_may_fail(tmp_path):
    flags = {"arch": "bullet-simple", "checkpointInterval": 1024, "detailsInterval": 1024, "stopAt": 2048}
    train(tmp_path / "start/run", iterations=1, **flags)
    whole = shutil.copytree(tmp_path / "start/run", tmp_path / "whole/run")
    train(whole, **flags)
    nets = {name: digest for name, digest in contents(whole).items() if name.endswith((".bin", ".ckpt"))}
    assert same_bytes(whole / "run-best.ckpt", whole / "run.ckpt")
    failures = []
    for number in itertools.count():
        run = shutil.copytree(tmp_path / "start/run", tmp_path / "failing/run")
        with pytest.MonkeyPatch.context() as patch:
            disk = FailingDisk(patch, number)
            outcome = command(*train_arguments(run, **flags))
        if not disk.failed:
            break
        failures.append(disk.failed)
        assert_refused(outcome, "No space left on device", run / "run")
        assert not list(run.glob(".*")) and all(
            read_any(path, PRESETS["bullet-simple"]) for path in run.iterdir() if path.name in nets
        )
        has_trained = "Iteration 0" in outcome.out
        assert read_summary(run / "run.ckpt").positions == (2048 if has_trained else 1024)  # at the second attempt
        train(run, **flags)
        assert nets.items() <= contents(run).items() and results(run) == results(whole), (number, disk.failed)
        shutil.rmtree(run)
    assert min(map(failures.count, ("write", "fsync", "replace"))) >= 7


def started(run, **flags):
    process = in_a_process(*train_arguments(run, **{"iterations": PLENTY} | flags))
    assert any(line.startswith("Iteration 0") for line in process.stdout)
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_iteration_and_saves(tmp_path, number):
    with started(tmp_path / "run") as process:
        process.send_signal(number)
        assert "Final net" in process.communicate()[0] and process.returncode == 0
    train(tmp_path / "whole", stopAt=read_summary(tmp_path / "run/run.ckpt").positions)
    assert_same_state(tmp_path / "run/run.ckpt", tmp_path / "whole/whole.ckpt")


def test_a_second_signal_exits_at_once(tmp_path):
    with started(tmp_path / "run", positionsPerIteration="200K", iterations=3) as process:
        time.sleep(0.1)  # well into the next iteration
        process.terminate()
        assert any("second signal" in line for line in process.stderr)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert not (tmp_path / "run/run.ckpt").exists()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_run_shows_a_bar_on_a_terminal_and_outlives_it(tmp_path, number):
    screen, terminal = pty.openpty()
    options = {"stdout": terminal, "stderr": terminal, "env": os.environ | {"TERM": "xterm", "COLUMNS": "200"}}
    with in_a_process(
        *train_arguments(tmp_path / "run", iterations=PLENTY), **options, preexec_fn=default_hangup
    ) as process:
        os.close(terminal)
        shown = b""
        while b"\x1b[" not in shown or not re.search(rb"train RMSE 0\.\d+, 0:", shown):
            shown += os.read(screen, 4096)
        os.close(screen)
        process.send_signal(number)
    assert 0 < read_summary(tmp_path / "run/run.ckpt").positions < PLENTY * 1024


def default_hangup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_one_process_to_a_folder_and_a_kill_leaves_no_lock(tmp_path):
    with started(tmp_path / "run") as process:
        try:
            assert_refused(command(*train_arguments(tmp_path / "run")), "another process")
        finally:
            process.kill()
    train(tmp_path / "run", iterations=1)


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    assert kill_at_random(tmp_path, kills=4, seed=1) >= 1


@pytest.mark.parametrize(("arch", "saves"), [("caissa-15", 1), ("bullet-simple", 2)])
def test_a_net_whose_header_does_not_tell_its_architecture_is_never_without_a_checkpoint(
    tmp_path, monkeypatch, arch, saves
):
    monkeypatch.setattr("cudatrainer.runs.saver.NET_SECONDS", 0)
    assert train(tmp_path / "run", arch=arch, iterations=3).out.count("Saved") == saves
