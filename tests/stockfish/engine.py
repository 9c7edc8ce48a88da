"""Debian's Stockfish, which is 15.1."""

import functools
import os
import re
import shutil
import subprocess

import pytest

PATH = shutil.which("stockfish", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/games"]))
PAWN = 361  # in the engine's units


def answer(*commands):
    lines = "\n".join([*commands, "quit\n"])
    return subprocess.run([PATH], input=lines, text=True, capture_output=True, check=True).stdout


@functools.cache
def _is_installed():
    return bool(PATH) and answer().startswith("Stockfish 15.1")


needs_engine = pytest.mark.skipif(not _is_installed(), reason="it needs Stockfish 15.1; .ci/run installs Debian's")


def printed_evals(net, fens):
    """In pawns, for White. A position in check has none."""
    evaluations = (command for fen in fens for command in (f"position fen {fen}", "eval"))
    answers = answer(f"setoption name EvalFile value {net}", *evaluations).split("Final evaluation")[:-1]
    return [(found := re.search(r"NNUE evaluation +([-+0-9.]+)", each)) and float(found[1]) for each in answers]


def as_printed(row):
    """A row of evalNet."""
    return round(int(row["eval"]) * (1 if row["fen"].split()[1] == "w" else -1) / PAWN, 2)
