"""Builds exportInference's header into a program, and runs that on a net."""

import re
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("evaluate.c")
STRICTLY = "-Wall", "-Wextra", "-pedantic", "-Werror"


def _as_numbers(fen):
    placement, side = fen.split()[:2]
    ranks = re.sub(r"\d", lambda digit: "." * int(digit[0]), placement).split("/")
    return " ".join(str("PNBRQKpnbrqk".find(letter)) for letter in "".join(reversed(ranks))) + f" {int(side == 'b')}\n"


def built(folder, *options):
    """From the folder's nnue.h."""
    subprocess.run(
        ["g++", "-xc", "-std=c99", *STRICTLY, *options, "-I", folder, SOURCE, "-o", folder / "evaluate"], check=True
    )
    return folder / "evaluate"


def outputs_of(program, net, fens):
    """For each FEN: the raw output, the eval, and whether the king's move needs a refresh."""
    boards = "".join(map(_as_numbers, fens))
    finished = subprocess.run([program, net], input=boards, text=True, capture_output=True, check=True)
    return [line.split() for line in finished.stdout.splitlines()]
