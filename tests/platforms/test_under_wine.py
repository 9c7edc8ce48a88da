"""The trainer's promises on Windows. Every command runs outside the checkout, from the installed wheel."""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.platforms.wine import Wine, build_wheel, windows_path
from tests.support import ROOT, SAMPLE, assert_same_state, read_table, results, same_bytes, succeed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long(rank=3),
    pytest.mark.skipif(
        not (shutil.which("wine") and shutil.which("micromamba")), reason="it needs wine and micromamba"
    ),
]

DATA = "dätä 棋"
SETTINGS = {"arch": "bullet-simple", "accumulatorSize": 32, "batchSize": 256, "positionsPerIteration": 4096}
SETTINGS |= {"validationPositions": 512, "trainingLength": "600K", "data": DATA, "recipe": "auto", "saveEvery": 0.01}
FLAGS = [word for flag, value in SETTINGS.items() for word in (f"--{flag}", value)]
# As a spreadsheet opens a file: others may only read it.
HOLD = "import _winapi, sys; [_winapi.CreateFile(p, 1 << 31, 1, 0, 3, 0, 0) for p in sys.argv[1:]]; input('\\n')"


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    pytest.importorskip("uv"), pytest.importorskip("chess")
    wine = Wine(folder := tmp_path_factory.mktemp("wine"))
    wine.install(build_wheel(folder))
    yield wine
    wine.close()


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLE, DATA)
    Path(DATA, "selfplay-2.bin").rename(Path(DATA, "Z.bin"))  # first on Linux, and last by Windows's own order


def start(wine, *arguments):
    return wine.start("-m", "cudatrainer", *arguments, cwd=".")


def finish(process, status=0):
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, out + err
    return out + err


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@contextmanager
def held_open(wine, *paths):
    holder = wine.start("-c", HOLD, *paths, cwd=".")
    assert holder.stdout.readline() == "\n"
    yield
    holder.communicate("\n")


def test_a_run_survives_ctrl_c_a_kill_and_a_change_of_system(wine):
    succeed("trainCudaNetwork", "--name", "linux", *FLAGS)
    train = "trainCudaNetwork", "--name", windows_path("my 棋"), *FLAGS
    wait_for("my 棋/my 棋.ckpt", process := start(wine, *train))
    process.send_signal(signal.SIGINT)  # which Wine turns into Ctrl-C
    assert "Finishing the iteration and saving" in (out := finish(process)) and "Final net: Z:" in out
    succeed("trainCudaNetwork", "--name", "my 棋", *FLAGS, "--iterations", 3)
    saved, process = Path("my 棋/my 棋.ckpt").stat().st_ino, start(wine, *train)
    while Path("my 棋/my 棋.ckpt").stat().st_ino == saved and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert "Final net" not in finish(process, -signal.SIGKILL)
    finish(start(wine, *train))
    assert (
        same_bytes("linux/linux.bin", "my 棋/my 棋.bin") and b"\r" not in Path("my 棋/my 棋-progress.tsv").read_bytes()
    )
    assert_same_state(Path("linux/linux.ckpt"), Path("my 棋/my 棋.ckpt"))


def test_a_second_run_is_locked_out_and_open_files_end_no_run(wine):
    succeed("trainCudaNetwork", "--name", "linux/run", *FLAGS, "--iterations", 3)
    shutil.copytree("linux/run", "run")
    succeed("trainCudaNetwork", "--name", "linux/run", *FLAGS)
    train = "trainCudaNetwork", "--name", "run", *FLAGS, "--saveEvery", 30
    with held_open(wine, "run/run.bin", "run/run-progress.tsv"):
        out = finish(start(wine, *train))
    assert "run.bin: another program holds it open" in out and "Final net: run\\run-pending.bin" in out
    assert same_bytes("run/run-pending.bin", "linux/run/run.bin")
    finish(start(wine, *train))
    assert same_bytes("run/run.bin", "linux/run/run.bin") and results(Path("run")) == results(Path("linux/run"))
    assert not [*Path("run").glob("*pending*"), *Path("run").glob(".*.held")]

    endless = "trainCudaNetwork", "--name", "long", *FLAGS, "--trainingLength", "1B"
    wait_for("long/long.ckpt", first := start(wine, *endless))
    assert "another process is training into this folder" in finish(start(wine, *endless), 1)
    first.send_signal(signal.SIGINT)
    finish(first)


def test_a_stage_waits_for_the_net_that_it_begins_from(wine):
    stages = [{"trainingLength": "40K"}, {"startFrom": "net", "trainingLength": "20K"}]
    Path("recipe.yaml").write_text(yaml.safe_dump(SETTINGS | {"stages": stages}))
    succeed("trainCudaNetwork", "--config", "recipe.yaml", "--name", "linux")
    succeed("trainCudaNetwork", "--config", "recipe.yaml", "--name", "run", "--iterations", 2)
    with held_open(wine, "run/stage1/stage1.bin"):
        process = start(wine, "trainCudaNetwork", "--config", "recipe.yaml", "--name", "run")
        assert any("the next stage waits" in line for line in process.stderr)
    finish(process)
    assert same_bytes("run/stage2/stage2.bin", "linux/stage2/stage2.bin")


def test_a_sweep_stops_its_runs_gently(wine):
    settings = SETTINGS | {"trainingLength": "1B", "saveEvery": 30}
    Path("sweep.yaml").write_text(yaml.safe_dump({"settings": settings, "grid": {"wdl": [0.25]}, "seeds": [1]}))
    process = start(wine, "sweep", "sweep.yaml")
    wait_for(table := Path("sweep/wdl=0.25,seed=1/wdl=0.25,seed=1-progress.tsv"), process)
    while not read_table(table):
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=600)
    assert "Final net" in table.with_name("log.txt").read_text() and list(table.parent.glob("*.ckpt"))


def test_games_are_generated_converted_and_matched_as_on_linux(wine):
    Path("an engine").mkdir()
    script = shutil.copy(ROOT / "tests/experiments/uci_engine.py", "an engine")
    Path("a.net").write_text("900"), Path("b.net").write_text("400")
    for name, engine, run in (
        ("linux", f'"{sys.executable}" "{script}"', succeed),
        ("windows", f'{wine.python} "{windows_path(script)}"', lambda *each: finish(start(wine, *each))),
    ):
        games = "--engine", engine, "--drawAt", "20000,6,20", "--concurrency", 1
        run("generateData", *games, "--games", 6, "--out", f"{name}/games.vf")
        run("convertData", f"{name}/games.vf" if name == "linux" else "windows\\*.vf", "--out", f"{name}/games.dat")
        assert "Games 4:" in run("matchNets", "a.net", "b.net", *games, "--games", 4, "--pgn", f"{name}/match.pgn")
    assert same_bytes("linux/games.vf", "windows/games.vf") and same_bytes("linux/games.dat", "windows/games.dat")
    linux, windows = (Path(name, "match.pgn").read_text().splitlines() for name in ("linux", "windows"))
    assert [line for line in linux if "[Match" not in line] == [line for line in windows if "[Match" not in line]


def test_a_driver_that_does_not_load_is_not_passed_over(wine):
    (driver := Path(wine.variables["WINEPREFIX"], "drive_c/windows/system32/nvcuda.dll")).write_text("damaged")
    try:
        assert "an NVIDIA driver is present but" in finish(start(wine, "trainCudaNetwork", *FLAGS), 1)
    finally:
        driver.unlink()
    assert "nvcuda.dll was not found" in finish(start(wine, "trainCudaNetwork", *FLAGS, "--device", "cuda"), 1)


def test_the_script_of_a_checkout_runs(wine):
    command = ["wine", "cmd", "/c", windows_path(ROOT / "bin/utils.cmd"), "evalNet", "--net", "no such net", "8/8"]
    finished = subprocess.run(command, env=wine.variables, input="", capture_output=True, text=True)
    assert finished.returncode == 1 and "error: no such net" in finished.stderr
