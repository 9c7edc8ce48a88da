import gc
import io
import os
import pty
import shutil

import pytest

from cudatrainer.analysis.prompt import Shell
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.runs.saved_nets import model_files, preferred
from tests.dataset.positions import KEPT
from tests.support import assert_refused, command, in_a_process, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shell") / "run"
    train(folder, iterations=5, checkpointInterval=2048)
    return folder


@pytest.fixture
def shell(run, monkeypatch):
    def type_in(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return command("shell", run)

    return type_in


def evals_of(run, *names):
    return [command("evalNet", "--net", run / name, KEPT).out.split()[-1] for name in names]


def printed_evals(outcome):
    return [line.split(" ")[1] for line in outcome.out.splitlines() if line.startswith("eval ")]


def test_switching_changes_the_eval(run, shell):
    outcome = shell(KEPT, "/bin run.ckpt", KEPT, "/bin 1", KEPT, "/bin auto", KEPT, "/quit", KEPT)
    expected = evals_of(run, "run-0.000004096B.pnn", "run.pnn", "run-0.000002048B.pnn", "run-0.000004096B.pnn")
    assert printed_evals(outcome) == expected and len(set(expected)) == 3
    assert (outcome.status, outcome.err) == (0, "")


def test_the_list_marks_the_active_net_and_zero_cancels(run, shell):
    outcome = shell("/bin", "0", KEPT, "/bin", "8", KEPT)
    (active,) = {line for line in outcome.out.splitlines() if line.startswith("*")}
    assert active.split()[:6] == ["*", "4", "run-0.000004096B.pnn", "4,096", "positions", "val_rmse"]
    assert printed_evals(outcome) == evals_of(run, "run-0.000004096B.pnn", "run.pnn")


def test_mistakes_leave_the_old_net_active(run, shell, tmp_path):
    (tmp_path / "cut.pnn").write_bytes((run / "run.pnn").read_bytes()[:-1])
    outcome = shell(
        f"/bin {tmp_path / 'cut.pnn'}", "/bin 99", "/bin missing.pnn", "/nonsense", "no fen", "/bin \0", KEPT
    )
    assert outcome.err.count("error: ") == 6
    assert printed_evals(outcome) == evals_of(run, "run-0.000004096B.pnn")
    assert_refused(command("shell", tmp_path / "missing"), "missing")


def test_positions_as_an_engine_gets_them(run, shell):
    pytest.importorskip("chess")
    start, after = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w", "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b"
    outcome = shell(
        "startpos", "position startpos", f"position fen {KEPT}", "position startpos moves e2e4", "startpos moves e2e5"
    )
    assert printed_evals(outcome) == printed_evals(shell(start, start, KEPT, after))
    assert outcome.err.count("error: ") == 1 and "e2e5" in outcome.err


def test_the_best_net_of_a_run_and_of_a_folder_of_runs(shell, tmp_path, monkeypatch):
    assert shell("/bin best").out.endswith("run-best.pnn\n")
    for name, rate in (("a", 0), ("b", 0.01), ("c", 0)):
        train(tmp_path / name, iterations=8, LR=rate, endLR=rate, startLambda=1, endLambda=1, arch="bullet-simple")
    monkeypatch.setattr("sys.stdin", io.StringIO("/bin\n2\n/bin best\n/bin c/c.bin\n"))
    active = [line.split()[-1] for line in command("shell", tmp_path).out.splitlines() if line.startswith("Active")]
    assert active == [str(tmp_path / name) for name in ("b/b.bin", "a/a.ckpt", "b/b.bin", "c/c.bin")]


def test_help_and_test(shell):
    lines = shell("/help", "/test").out.splitlines()
    assert any(line.startswith("/bin auto") for line in lines)
    assert all(int(line.split()[0]) < 20000 and line.count("/") == 7 for line in lines[-20:])


def test_a_switch_frees_the_old_net(run):
    with CpuDevice(1) as device:
        shell, sizes = Shell(run, device), []
        for number in (1, 2, 3):
            shell.onecmd(f"/bin {number}")
            gc.collect()
            sizes.append(device._allocated)
    assert sizes[0] == sizes[1] == sizes[2] > 0


def test_natural_order_and_the_preference_of_auto(tmp_path):
    folder = tmp_path / "eval"
    folder.mkdir()
    names = [
        "eval-10B.pnn",
        "eval-9B.ckpt",
        "eval-0.5B.pnn",
        "eval-0.25B.pnn",
        "eval-best.pnn",
        "eval.pnn",
        "b.pnn",
        "a.pnn",
    ]
    for age, name in enumerate(names):
        (folder / name).touch()
        os.utime(folder / name, (1000 - age * (age > 5),) * 2)
    assert [path.name for path in model_files(folder)][2:6] == names[3::-1]
    for name in names:
        assert preferred(folder).name == name
        (folder / name).unlink()


def test_a_terminal_gets_completion_and_history(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    keyboard, terminal = pty.openpty()
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "dumb"}
    with in_a_process("shell", folder, stdin=terminal, stdout=terminal, env=environment) as process:
        shown = b""
        while not shown.endswith(b"> "):
            shown += os.read(keyboard, 4096)
        os.write(keyboard, b"/b\t run-best.p\t\n/quit\n")
        assert process.wait(60) == 0
    assert (tmp_path / "cudatrainer/shell-history").read_text().split() == ["/bin", "run-best.pnn", "/quit"]
    os.close(keyboard)
    os.close(terminal)
