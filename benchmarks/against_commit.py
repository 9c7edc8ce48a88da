"""Times this checkout's step and an earlier commit's in turn, on the same batches. Other flags are `benchmark`'s."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parent.parent
RELEASE = "d0f1221"

# It runs in both trees. For each line of input it times one burst of steps.
TIMER = """
import argparse, sys, time
from cudatrainer.cli import benchmark
from cudatrainer.device import open_device
from cudatrainer.diagnostics import benchmark as timing

parser = argparse.ArgumentParser()
benchmark.configure(parser)
arguments = parser.parse_args()
inputs = timing.Benchmark(benchmark.settings_of(arguments))
with open_device(arguments.device, arguments.threads)[0] as device:
    harness = timing.Harness(device, inputs.model, inputs.batches)
    for line in sys.stdin:
        began = time.perf_counter()
        harness.train(int(line))
        print(1000 * (time.perf_counter() - began) / int(line), flush=True)
"""


class Timer(subprocess.Popen[str]):
    def __init__(self, tree: Path, flags: list[str]) -> None:
        command, environment = [sys.executable, "-P", "-c", TIMER, *flags], os.environ | {"PYTHONPATH": str(tree)}
        super().__init__(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def step_milliseconds(self, steps: int) -> float:
        assert self.stdin and self.stdout
        print(steps, file=self.stdin, flush=True)
        return float(self.stdout.readline() or sys.exit("error: a timing process has ended"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--commit", default=RELEASE, help=f"(default: {RELEASE})")
    parser.add_argument("--rounds", type=int, default=7, metavar="N")
    parser.add_argument("--steps", type=int, default=64, metavar="N", help="in each burst (default: 64, an iteration)")
    arguments, flags = parser.parse_known_args()
    archive = subprocess.run(["git", "archive", "--", arguments.commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"error: git cannot export {arguments.commit}")

    with ExitStack() as stack:
        earlier = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        timers = [stack.enter_context(Timer(tree, flags)) for tree in (ROOT, earlier)]
        for timer in timers:
            timer.step_milliseconds(2)  # compiles, and touches every page
        rounds = [[timer.step_milliseconds(arguments.steps) for timer in timers] for _ in range(arguments.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = [theirs / ours for ours, theirs in rounds]
    print(f"A step takes {ours:.2f} ms, and {theirs:.2f} ms at {arguments.commit}")
    print(f"That is {statistics.median(ratios):.2f} times as fast (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
