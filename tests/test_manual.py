"""Every command of the README and the manual works, in the order of reading and in one folder, at a small size."""

import lzma
import multiprocessing
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml

from cudatrainer.diagnostics.harness import lively_model
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import pack
from cudatrainer.nets.presets import PRESETS
from tests.formats.test_bullet_state import write_state
from tests.manual import examples_of, pages, run_in_bash, with_flags
from tests.support import GOLDEN, ROOT, SAMPLE, command

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*fork")]

NARROW = ["--accumulatorSize", 32, "--device", "cpu"]
SHORT = {"batchSize": 256, "positionsPerIteration": 1024, "validationPositions": 512}
SHORT_FLAGS = [word for flag, value in SHORT.items() for word in (f"--{flag}", value)]
SMALLER = {
    "trainCudaNetwork": [*NARROW, *SHORT_FLAGS],
    "benchmark": [*NARROW, *SHORT_FLAGS, "--seconds", 0.01],
    "selfTest": [*NARROW, "--batchSize", 64],
    "matchNets": ["--games", 2, "--concurrency", 1, "--openings", "short-games.epd"],
    "generateData": ["--games", 2, "--concurrency", 1, "--drawAt", "20000,2"],
    "permuteNet": ["--maxPositions", 2000],
    "inspectNet": ["--maxPositions", 2000],
    "plotRuns": ["--plots", "errors"],
}


def smaller(arguments):
    added = list(SMALLER.get(arguments[0], []))
    if arguments[0] == "trainCudaNetwork":
        config = Path(arguments[arguments.index("--config") + 1]).read_text() if "--config" in arguments else ""
        added += ["--trainingLength", "4K"] if "stages:" in config else ["--iterations", 4]
    return with_flags(arguments, added)


def write_the_readers_data():
    from tests.dataset.importers.games import plies_of, random_games, with_steady_scores
    from tests.dataset.importers.writers import WRITERS

    for name, source in (("DATA", "selfplay-1.dat"), ("selfplay", "selfplay-2.bin"), ("FOLDER", "selfplay-1.dat")):
        Path(name).mkdir()
        Path(name, source).write_bytes((SAMPLE / source).read_bytes()[: 32 * 20_000])
    shutil.copytree(SAMPLE / "validation", "held-out")
    games = list(map(with_steady_scores, random_games(1, 100)))
    formats = {"public.binpack": "binpack", "own.vf": "viri", "baseline.data": "bullet", "games.pgn": "pgn"}
    for name, format in (
        formats | {"positions.txt": "bullet-text", "positions.epd": "epd", "evals.csv": "csv"}
    ).items():
        Path(name).write_bytes(WRITERS[format](games))
    Path("games.binpack.xz").write_bytes(lzma.compress(Path("public.binpack").read_bytes()))
    with tarfile.open("games.pgn.tar", "w") as archive:
        archive.add("games.pgn")
    lines = (f"{p.board.fen()} | {p.score * (2 * p.board.turn - 1)} | {2 * p.points - 1:g}\n" for p in plies_of(games))
    Path("other.txt").write_text("".join(lines))


def write_the_readers_files():
    shutil.copytree(ROOT / "data", "data")
    sweep = yaml.safe_load(Path("data/sweeps/example.yaml").read_text())
    sweep["settings"] |= SHORT | {"accumulatorSize": 32, "trainingLength": "4K"}
    Path("data/sweeps/example.yaml").write_text(yaml.safe_dump(sweep | {"seeds": [1], "devices": ["cpu"]}))
    write_the_readers_data()
    shutil.copy(GOLDEN / "bullet/simple.bin", "quantised.bin")
    write_net(Path("official.nnue"), pack(lively_model(PRESETS["stockfish-16"].with_width(32))))
    sizes = {"l0w": 768 * 32, "l0b": 32, "l1w": 64, "l1b": 1}
    write_state(Path("checkpoints/1_simple-20/optimiser_state"), {k: np.full(n, 0.01) for k, n in sizes.items()})
    Path("short-games.epd").write_text("6k1/5ppp/8/8/8/1P6/8/R3K3 w - - 96 70\n")
    Path("caissa").write_text(f"#!/bin/sh\nexec '{sys.executable}' '{ROOT / 'tests/experiments/uci_engine.py'}'\n")
    os.chmod("caissa", 0o755)


@pytest.mark.slow
def test_every_command_works_in_the_order_of_reading(tmp_path, tmp_path_factory, monkeypatch):
    pytest.importorskip("chess"), pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    write_the_readers_files()
    box, commands, errors, failures = tmp_path_factory.mktemp("box"), [], [], []

    def utils(arguments):
        commands.append(arguments[0])
        with mock.patch("multiprocessing.get_context", return_value=multiprocessing.get_context("fork")):
            outcome = command(*smaller(arguments))  # a fork has the kernels loaded
        errors.append(outcome.err)
        return outcome

    for example in (example for page in pages() for example in examples_of(page)):
        if example.is_python:
            exec(example.text.replace("accumulator_size=256", "accumulator_size=32, device='cpu', iterations=4"), {})
        elif bool(run_in_bash(example.text, box, utils)) != example.fails:
            failures.append(f"{example.page}: {example.text}\n{errors[-1]}")
    assert not failures, "\n".join(failures)
    assert commands.count("trainCudaNetwork") > 25 and {"sweep", "matchNets", "convertData"} < set(commands)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "tests/README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (page, name)


def test_the_readmes_first_net_knows_a_queen_and_reports_a_held_out_error(tmp_path, monkeypatch):
    first = next(examples_of("README.md")).text.splitlines()[0]
    assert first == "bin/utils trainCudaNetwork --name eval --data data/trainingData --recipe auto"
    monkeypatch.chdir(ROOT)
    outcome = command(*first.split()[1:], "--name", tmp_path / "eval", "--accumulatorSize", 64, "--device", "cpu")
    assert outcome.status == 0 and "memorising" not in outcome.err
    assert 0.14 < float(outcome.out.split()[-1]) < 0.165  # its training error is about 0.1
    board = "r4rk1/pp3ppp/2n{}1n2/3p4/3P4/2N{}1N2/PP3PPP/R4RK1 w"
    fens = [board.format(*queens).replace("11", "2") for queens in ("1Q", "qQ", "q1")]
    table = command("evalNet", "--net", tmp_path / "eval/eval.pnn", *fens).out
    ahead, level, behind = (int(line.split("\t")[3]) for line in table.splitlines()[1:])
    assert ahead > 150 and behind < -150 and abs(level) < 100
