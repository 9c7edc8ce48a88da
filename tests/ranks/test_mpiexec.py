"""Real launches."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cudatrainer.diagnostics.reference import relative_error, stacked
from cudatrainer.formats.checkpoint import read_checkpoint
from cudatrainer.nets.presets import PRESETS
from tests.nets.test_own_inputs import written
from tests.own_architectures import STACKS, arch_flag
from tests.support import (
    ROOT,
    SAMPLE,
    Outcome,
    assert_refused,
    assert_same_state,
    contents,
    results,
    sample_records,
    train,
    train_arguments,
)

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
RECIPE = {"accumulatorSize": 192, "threads": 1, "bucketLeak": 0.3, "endLambda": 1, "trainingLength": 1e-5, "LR": 1e-4}
TRAINER = "-m", "cudatrainer"

# Open MPI refuses root and more ranks than cores, and adds notices of its own to a rank's errors. MPICH ignores these.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "^tcp",  # the ranks share a machine, which may have no network
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
NOTICE = re.compile(r"^-{60,}\n.*?^-{60,}\n|^\[\S+:\d+\] [^\n]*\n", re.MULTILINE | re.DOTALL)

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not MPIEXEC, reason="there is no mpiexec; the extra test has MPICH's"),
    pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="mpi4py is not installed; the extra mpi has it"),
]


def launch(run, *changes_by_rank, program=TRAINER, **flags):
    """Starts a rank for each dictionary of flags."""
    command = [MPIEXEC]
    for changes in changes_by_rank:
        command += ["-n", "1", sys.executable, *program, *train_arguments(run, **RECIPE | flags | changes), ":"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command[:-1], cwd=ROOT, env=os.environ | OPEN_MPI, text=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.terminate()
    return Outcome(process.returncode, out, NOTICE.sub("", err))


def train_on(count, run, **flags):
    outcome = finish(launch(run, *[{}] * count, **flags))
    assert outcome.status == 0, outcome.err
    return outcome


def assert_close(run, expected_run):
    found, expected = (read_checkpoint(folder / "run.ckpt") for folder in (run, expected_run))
    assert (found.positions, found.run["cursor"]) == (expected.positions, expected.run["cursor"])
    assert found.model.architecture == expected.model.architecture
    for layer in found.model.architecture.topology.layers:
        both = zip(found.model.floats, expected.model.floats, strict=True)
        errors = [relative_error(stacked(ours, layer), stacked(theirs, layer)) for ours, theirs in both]
        assert errors[0] < 1e-5 and all(error < 1e-3 for error in errors), (layer.name, errors)
    expected_rows = {row["positions"]: row for row in results(expected_run)[0]}
    for row in results(run)[0]:
        expected_cells = map(float, expected_rows[row["positions"]].values())
        assert list(map(float, row.values())) == pytest.approx(list(expected_cells), rel=1e-5)
    assert results(run)[2][-20:] == results(expected_run)[2][-20:]


@pytest.mark.parametrize(
    ("count", "choice", "arch"),
    [
        (2, "cpu", "caissa-15"),
        pytest.param(3, "cpu", "gated", marks=pytest.mark.slow),
        pytest.param(2, "cpu", "stockfish-19", marks=pytest.mark.slow),
        pytest.param(3, "cpu", "caissa-17", marks=pytest.mark.slow),
        *(pytest.param(2, "cpu", arch, marks=pytest.mark.slow) for arch in ("caissa-12", "bullet-simple", "threats")),
        pytest.param(2, "cpu", "bullet-multilayer", marks=pytest.mark.slow),
        *(pytest.param(2, "cuda", arch, marks=pytest.mark.cuda) for arch in ("caissa-17", "bullet-simple")),
    ],
)
def test_ranks_match_one_process_and_repeat(tmp_path, monkeypatch, count, choice, arch):
    monkeypatch.setenv("EMULATOR_DEVICES", "2")
    alone, first, second = (tmp_path / name / "run" for name in ("alone", "first", "second"))
    flags = {"iterations": 4, "device": choice, "arch": arch, "accumulatorSize": 32 * count, "batchSize": 512}
    if arch in STACKS:  # each rank's slice is then padded
        flags |= {"arch": arch_flag(arch, tmp_path), "accumulatorSize": 24 * count, "recipe": "caissa"}
    if arch == "caissa-12":  # its output weights begin by rounding to zero, and until they grow FT has no gradient
        flags["LR"] = 3e-3
    by_itself = train(alone, **RECIPE | flags)
    outcome = train_on(count, first, **flags)
    assert outcome.out.count("Final net") == 1 and outcome.err == by_itself.err
    assert "emulator" not in outcome.out or "rank 1: cuda:1" in outcome.out
    assert contents(first).keys() == contents(alone).keys() and len(results(first)[0]) == 2
    assert_close(first, alone)
    train_on(count, second, **flags)
    assert_same_state(first / "run.ckpt", second / "run.ckpt")
    net = f"run{(PRESETS | STACKS)[arch].layout.suffix}"
    assert results(first) == results(second) and contents(first)[net] == contents(second)[net]


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_under_one_and_three(tmp_path):
    alone = tmp_path / "alone/run"
    train(alone, **RECIPE, iterations=4)
    train_on(2, tmp_path / "three/run", iterations=2)
    shutil.copytree(tmp_path / "three", tmp_path / "one")
    train(tmp_path / "one/run", **RECIPE, iterations=2)
    assert "2,048" in train_on(3, tmp_path / "three/run", iterations=2).out
    assert_close(tmp_path / "one/run", alone)
    assert_close(tmp_path / "three/run", alone)


@pytest.mark.slow
def test_batches_are_the_same_across_windows_and_with_data_in_two_places(tmp_path):
    flags = {"accumulatorSize": 64, "batchSize": 30000, "positionsPerIteration": 150000, "iterations": 3, "LR": 0}
    flags["trainingLength"] = "450K"
    train(tmp_path / "one/run", **RECIPE | flags | {"endLR": 0})
    copy = {"data": shutil.copytree(SAMPLE, tmp_path / "copy"), "threads": 2}
    assert finish(launch(tmp_path / "two/run", {}, copy, **flags, endLR=0)).status == 0
    assert read_checkpoint(tmp_path / "two/run/run.ckpt").run["cursor"][0] >= 2
    assert_close(tmp_path / "two/run", tmp_path / "one/run")


@pytest.mark.parametrize(
    ("both", "second", "words"),
    [
        ({"accumulatorSize": 72}, {}, ["72", "2 ranks", "1, 3, 9"]),
        ({}, {"seed": 2}, ["different settings", "seed 12345 -> 2"]),
        ({}, {"data": SAMPLE / "selfplay-1.dat"}, ["different data"]),
        ({"data": "missing"}, {}, ["missing"]),
        ({"noSuchFlag": 1}, {}, ["--noSuchFlag"]),
    ],
)
def test_a_bad_start_is_refused_once(tmp_path, both, second, words):
    assert_refused(finish(launch(tmp_path / "run", {}, second, **both)), *words)
    assert not (tmp_path / "run").exists()


def test_mpi4py_is_needed_under_mpiexec_and_only_there(tmp_path):
    program = "-c", "import sys; sys.modules['mpi4py'] = None; import cudatrainer.__main__"
    outcome = finish(launch(tmp_path / "run", {}, {}, program=program))
    assert outcome.status and "cudatrainer[mpi]" in outcome.err and not (tmp_path / "run").exists()
    subprocess.run([sys.executable, *program, *train_arguments(tmp_path / "run", iterations=1)], check=True, cwd=ROOT)


def running(run, *changes_by_rank, until="Saved"):
    """Returns the launcher and the last rank's process number, once such a line is printed."""
    rank = "os.getenvb(b'PMI_RANK') or os.getenvb(b'OMPI_COMM_WORLD_RANK')"
    announce = f"import os; os.write(1, b'process %b %d\\n' % ({rank}, os.getpid()))"
    process = launch(
        run, *changes_by_rank, saveEvery=0, iterations=500, program=("-c", f"{announce}; import cudatrainer.__main__")
    )
    numbers = {}
    for line in process.stdout:
        if line.startswith("process"):
            numbers[line.split()[1]] = int(line.split()[2])
        if line.startswith(until):
            return process, numbers[max(numbers)]
    pytest.fail(finish(process).err)


@pytest.mark.slow
def test_a_signal_to_one_rank_ends_all_after_one_iteration(tmp_path):
    process, last_rank = running(tmp_path / "run", {}, {})
    os.kill(last_rank, signal.SIGTERM)
    outcome = finish(process)
    assert outcome.status == 0 and outcome.out.count("Final net") == 1
    positions = read_checkpoint(tmp_path / "run/run.ckpt").positions
    assert positions < 100 * 1024 and f"{positions:,} positions, validation" in outcome.out


@pytest.mark.slow
def test_a_killed_rank_leaves_no_hang_and_no_lock(tmp_path):
    process, last_rank = running(tmp_path / "run", {}, {})
    os.kill(last_rank, signal.SIGKILL)
    assert finish(process).status != 0
    saved = read_checkpoint(tmp_path / "run/run.ckpt").positions
    train(tmp_path / "run", **RECIPE, iterations=1)
    assert read_checkpoint(tmp_path / "run/run.ckpt").positions == saved + 1024


@pytest.mark.slow
def test_an_error_on_one_rank_ends_all_with_its_message_and_a_save(tmp_path):
    data = shutil.copytree(SAMPLE, tmp_path / "data")
    for path in data.glob("selfplay*"):
        os.truncate(path, 32 * 10000)
    copy = shutil.copytree(data, tmp_path / "copy")
    with open(copy / "selfplay-1.dat", "ab") as file:  # this rank sees the data a moment later
        file.write(sample_records(5).tobytes())
    flags = {"positionsPerIteration": 8192, "saveEvery": 30}
    process, _ = running(tmp_path / "run", *(flags | {"data": d} for d in (data, copy)), until="Iteration 0")
    (copy / "selfplay-1.dat").unlink()
    outcome = finish(process)
    assert outcome.status != 0
    assert re.search(f"error: {copy / 'selfplay-1.dat'}.*No such file.*rank 1", outcome.err)
    positions = read_checkpoint(tmp_path / "run/run.ckpt").positions
    train_on(2, tmp_path / "whole/run", **flags, data=data, stopAt=positions)
    assert_same_state(tmp_path / "run/run.ckpt", tmp_path / "whole/run/run.ckpt")


@pytest.mark.slow
def test_ranks_grow_a_net_by_a_users_inputs_under_a_penalty_as_one_process_does(tmp_path):
    train(tmp_path / "small", iterations=2)
    flags = {"net": tmp_path / "small/small.pnn", "arch": written(tmp_path), "accumulatorSize": 64, "iterations": 4}
    flags |= {"recipe": "caissa", "sparsityPenalty": 0.05, "warmupIterations": 0}
    alone, shared = (tmp_path / name / "run" for name in ("alone", "shared"))
    train(alone, **RECIPE | flags)
    assert train_on(2, shared, **flags).out.count("Sparsity:") == 1
    assert_close(shared, alone)
