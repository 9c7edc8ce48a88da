"""Times a net's step with the built-in pawn pairs, and with the same rows from a user's function, in turn."""

import statistics
import tempfile
from pathlib import Path

import yaml

from benchmarks.against_commit import ROOT
from benchmarks.verdicts import Row, print_rows
from cudatrainer.cli.benchmark import CHECKOUT_SAMPLE
from cudatrainer.device import open_device
from cudatrainer.diagnostics.benchmark import Benchmark
from cudatrainer.diagnostics.harness import Harness
from cudatrainer.settings import Settings

ROUNDS, STEPS = 7, 8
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
    with tempfile.TemporaryDirectory() as folder:
        built_in, own = ROOT / "data" / "architectures" / "plentychess.yaml", Path(folder, "own.yaml")
        keys = yaml.safe_load(built_in.read_text().replace("PP weights", "pairs weights"))
        table = {"file": "pairs.py", "function": "pawn_pairs", "rows": 4560, "maxActive": 219} | keys.pop("PP")
        own.write_text(yaml.safe_dump(keys | {"inputs": {"pairs": table}}))
        Path(folder, "pairs.py").write_text(FUNCTION)
        nets = [Benchmark(Settings(arch=each, data=CHECKOUT_SAMPLE)) for each in (built_in, own)]
    with open_device("auto", None)[0] as device:
        harnesses = [Harness(device, net.model, net.batches) for net in nets]
        _, *rounds = ([each.train(STEPS).train_ms / STEPS for each in harnesses] for _ in range(ROUNDS + 1))
    details = "{:.4g} ms against {:.4g} ms".format(*map(statistics.median, reversed(list(zip(*rounds, strict=True)))))
    ratios = [own / built_in for built_in, own in rounds]
    print_rows([Row("a step with the function against the built-in set", ratios, None, details=details)])


if __name__ == "__main__":
    main()
