"""Times this checkout and an earlier commit in turn, on the CPU: whole iterations, frozen tables and the loader.

It also holds each preset's whole iteration against its own steps. All four parts take about a quarter of an hour.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.loader import linked_files, own_contents
from benchmarks.verdicts import Row, print_rows
from cudatrainer.cli.benchmark import CHECKOUT_SAMPLE
from cudatrainer.device import open_device
from cudatrainer.diagnostics.benchmark import Benchmark
from cudatrainer.diagnostics.profile import profile_step
from cudatrainer.nets.presets import PRESET_NAMES
from cudatrainer.optimizers import OptimizerSettings
from cudatrainer.settings import Settings

ROOT = Path(__file__).parent.parent
VALIDATION = CHECKOUT_SAMPLE / "validation"
RELEASE = "d0f1221"
ITERATION_TARGETS = {
    "threats": 1.6,
    "bullet-multilayer": 1.4,
    "caissa-15": 1.2,
    "caissa-12": None,
    "bullet-simple": None,
}
SHARE_TARGET, LOADER_TARGET = 0.92, 1.5
TABLE_KERNELS = "prepare_ft", "sum_ft", "schedule_", "count_threats", "update_ft", "update_threats", "sum_psqt_gradient"

# These run in both trees. For each line of input they print the seconds of one round.
ITERATIONS = """
import logging, sys, tempfile, time
from cudatrainer import Settings, Trainer

def wait_for_a_turn(_):
    global began
    print(time.perf_counter() - began, flush=True)
    if not sys.stdin.readline():
        trainer.stop()
    began = time.perf_counter()

logging.disable()  # so little data is learnt by heart
arch, data, validation, is_frozen = sys.argv[1:]
# A larger validation set would repeat positions, which not every commit scores again.
sizes = dict(batch_size=32768, positions_per_iteration=1 << 21, validation_positions=16384, training_length=1)
with tempfile.TemporaryDirectory() as folder:
    given = dict(name=folder + "/run", arch=arch, data=data, validation_data=validation, device="cpu", bucket_leak=0)
    with Trainer(Settings(**given, **sizes, freeze_feature_transformer=is_frozen == "True"), quiet=True) as trainer:
        began = time.perf_counter()
        sys.stdin.readline()
        trainer.run(wait_for_a_turn)
"""
LOADING = """
import pathlib, sys
from benchmarks.loader import measure
from cudatrainer import Settings

for _ in sys.stdin:
    print(1 / measure(Settings(arch=sys.argv[1]), pathlib.Path(sys.argv[2]), 1)[2], flush=True)
"""


class Timer(subprocess.Popen[str]):
    def __init__(self, tree: Path, program: str, *arguments: object) -> None:
        command = [sys.executable, "-P", "-c", program, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(tree)}
        super().__init__(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def seconds(self) -> float:
        assert self.stdin and self.stdout
        print(file=self.stdin, flush=True)
        return float(self.stdout.readline() or sys.exit("error: a timing process has ended"))


def in_turn(timers: list[Timer], rounds: int) -> list[tuple[float, ...]]:
    """Each timer's seconds."""
    with ExitStack() as stack:
        for timer in timers:
            stack.enter_context(timer)
        return list(zip(*([timer.seconds() for timer in timers] for _ in range(rounds)), strict=True))


def ratios(ours: tuple[float, ...], theirs: tuple[float, ...]) -> list[float]:
    return [other / own for own, other in zip(ours, theirs, strict=True)]


class Comparison:
    def __init__(self, earlier: Path, commit: str, rounds: int, chosen: list[str] | None) -> None:
        self._trees, self._commit, self._rounds, self._chosen = (ROOT, earlier), commit, rounds, chosen

    def _of_iterations(self, arch: str, target: float | None, is_frozen: bool = False) -> Row:
        timers = [Timer(tree, ITERATIONS, arch, CHECKOUT_SAMPLE, VALIDATION, is_frozen) for tree in self._trees]
        ours, theirs = (each[1:] for each in in_turn(timers, 1 + self._rounds))  # the first compiles
        details = f"{statistics.median(ours):.2f} s against {statistics.median(theirs):.2f} s"
        subject = f"whole iterations against {self._commit}: {arch}{', frozen tables' * is_frozen}"
        return Row(subject, ratios(ours, theirs), target, details=details)

    def iterations(self) -> Iterator[Row]:
        for arch in self._chosen or ITERATION_TARGETS:
            yield self._of_iterations(arch, ITERATION_TARGETS.get(arch))

    def shares(self) -> Iterator[Row]:
        for arch in self._chosen or PRESET_NAMES:
            settings = Settings(arch=arch, data=CHECKOUT_SAMPLE, device="cpu")
            whole = Benchmark(settings).whole()
            details = f"a step takes {whole['step_ms']:.1f} ms, and validation {whole['validation_ms']:.0f} ms"
            yield Row(f"a whole iteration against its steps: {arch}", [whole["share"]], SHARE_TARGET, "{:.0%}", details)

    def frozen(self) -> Iterator[Row]:
        for arch in self._chosen or ["threats"]:
            yield self._of_iterations(arch, None, is_frozen=True)
            inputs = Benchmark(Settings(arch=arch, data=CHECKOUT_SAMPLE))
            with open_device("cpu", None)[0] as device:
                times = profile_step(device, inputs.model, inputs.batches, 8, OptimizerSettings(trains_ft=False))
            spent = sum(time.milliseconds for time in times if time.kernel.startswith(TABLE_KERNELS))
            details = f"of {sum(time.milliseconds for time in times):.1f} ms"
            yield Row(f"frozen tables' plans, gradients and updates: {arch}", [spent], 0, "{:.1f} ms", details, True)

    def loader(self) -> Iterator[Row]:
        contents, nets = own_contents(), ("caissa-15", "stockfish-19")
        for name in ("binpack", "viri"):
            with linked_files(contents[name], 10**11) as folder:
                timers = [Timer(ROOT, LOADING, arch, folder) for arch in nets]
                *ours, theirs = in_turn([*timers, Timer(self._trees[1], LOADING, nets[0], folder)], self._rounds)
            for arch, own in zip(nets, ours, strict=True):
                rates = (1e-6 / statistics.median(each) for each in (own, theirs))
                details = "{:.1f} million accepted positions/s against {:.1f}".format(*rates)
                subject = f"the loader on one thread against {self._commit}: {name}, {arch}"
                yield Row(subject, ratios(own, theirs), LOADER_TARGET, details=details)


PARTS = "iterations", "shares", "frozen", "loader"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--commit", default=RELEASE, help=f"(default: {RELEASE})")
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="(default: 3)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="(default: all)")
    parser.add_argument("--arch", nargs="+", metavar="NAME", help="other nets than each part's own")
    arguments = parser.parse_args()
    archive = subprocess.run(["git", "archive", "--", arguments.commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"error: git cannot export {arguments.commit}")
    with tempfile.TemporaryDirectory() as earlier:
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        comparison = Comparison(Path(earlier), arguments.commit, arguments.rounds, arguments.arch)
        print_rows(row for part in arguments.parts for row in getattr(comparison, part)())


if __name__ == "__main__":
    main()
