"""Times a net's step with the built-in pawn pairs, and with the same rows from a user's function, in turn."""

import statistics
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.against_commit import ROOT, Timer

ROUNDS, STEPS = 15, 8
FUNCTION = """
from cudatrainer.bitboards import PAWN, squares

NEAR = [sum(0x0101010101010101 << file for file in range(8) if abs(file - at) <= 1) for at in range(8)]

def partners(pawns, number, first):
    for square in squares(pawns):
        yield number * (number - 1) // 2 + first + square

def pawn_pairs(own, enemy):
    for square in squares(own[PAWN]):
        yield from partners(own[PAWN] & NEAR[square % 8] & (1 << square) - 1, square - 8, -8)
    for square in squares(enemy[PAWN]):
        yield from partners(own[PAWN] & NEAR[square % 8], square + 40, -8)
        yield from partners(enemy[PAWN] & NEAR[square % 8] & (1 << square) - 1, square + 40, 40)
"""


def main() -> None:
    """Any arguments are `benchmark`'s."""
    with tempfile.TemporaryDirectory() as folder:
        built_in, own = ROOT / "data" / "architectures" / "plentychess.yaml", Path(folder, "own.yaml")
        keys = yaml.safe_load(built_in.read_text().replace("PP weights", "pairs weights"))
        table = {"file": "pairs.py", "function": "pawn_pairs", "rows": 4560, "maxActive": 219} | keys.pop("PP")
        own.write_text(yaml.safe_dump(keys | {"inputs": {"pairs": table}}))
        Path(folder, "pairs.py").write_text(FUNCTION)
        first, second = (Timer(ROOT, ["--arch", str(each), *sys.argv[1:]]) for each in (built_in, own))
        with first, second:
            _, *rounds = ([timer.step_milliseconds(STEPS) for timer in (first, second)] for _ in range(ROUNDS + 1))
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    ratios = [ours / theirs for theirs, ours in rounds]
    print(f"A step takes {ours:.2f} ms with the function, and {theirs:.2f} ms with the built-in set")
    print(f"That is {statistics.median(ratios):.2f} times as long (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
