"""The manual's way from an engine to a decided match, at a small size."""

import subprocess
from pathlib import Path

import pytest

from tests.manual import FIRST_PAGE, examples_of, run_in_bash, with_flags
from tests.stockfish.engine import PATH, needs_engine
from tests.support import command

pytestmark = [needs_engine, pytest.mark.slow]

SMALLER = {
    "generateData": ["--games", 80, "--nodes", 300, "--holdOut", 0.1],
    "trainCudaNetwork": ["--device", "cpu"],
}


def smaller(arguments):
    if "--sprt" in arguments:
        return with_flags(arguments, ["--tc", "0.5+0.02", "--sprt", "-100,300", "--games", 60])
    match = ["--games", 2, "--nodes", 300]
    return with_flags(arguments, match if arguments[0] == "matchNets" else SMALLER.get(arguments[0], []))


def test_the_first_page_leads_to_a_decided_match(tmp_path, tmp_path_factory, monkeypatch):
    pytest.importorskip("chess")
    monkeypatch.chdir(tmp_path)
    box, printed = tmp_path_factory.mktemp("box"), {}

    def utils(arguments):
        outcome = command(*smaller(arguments))
        assert outcome.status == 0, outcome.err
        printed.setdefault(arguments[0], []).append(outcome.out)
        return outcome

    for example in examples_of(FIRST_PAGE):
        assert run_in_bash(example.text.replace("/usr/games/stockfish", PATH), box, utils) == 0
    assert int(printed["evalNet"][0].split()[-1]) > 1000
    assert "H0 accepted" in printed["matchNets"][0] and "Elo" in printed["matchNets"][1]
    assert Path("first/first.nnue").read_bytes() != Path("second/second.nnue").read_bytes()
    subprocess.run(["g++", "-fsyntax-only", "-x", "c++", "nnue.h"], check=True)
