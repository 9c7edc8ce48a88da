"""Checks and times a net of each kind on the GPU, tries the choices that only a card can settle, and writes one report.

It goes on past a failure, and ends within the time limit. Its status is 1 if any step failed or ran out of time.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from cuda.pathfinder import find_nvidia_binary_utility

from cudatrainer.cli.options import add_setting, checked
from cudatrainer.device import toolkit  # noqa: F401 (it points NVIDIA's search at the system's toolkit)
from cudatrainer.settings import Settings
from cudatrainer.support.platforms import HANG_UP, allowed_cores, join_command, kill_with_children
from cudatrainer.support.values import number
from cudatrainer.support.version import __version__

ROOT = Path(__file__).parent.parent
TIMED_NETS = "caissa-15", "stockfish-19", "bullet-simple"
RESERVE = 0.05  # of the time limit, for starting and for ending a step that overruns


class Step(NamedTuple):
    name: str
    command: list[str]
    share: float  # of the time, against the other steps
    lacks: str = ""  # why it cannot run here


def _without(module: str) -> str:
    return "" if importlib.util.find_spec(module) else f"{module} is not installed"


def _find_sanitizer() -> str:
    with suppress(OSError):
        return shutil.which("compute-sanitizer") or find_nvidia_binary_utility("compute-sanitizer") or ""
    return ""


def steps_for(width: int | None, batch_size: int) -> list[Step]:
    """The short and the most telling come first, and pass on the time that they leave."""
    module, on_card = [sys.executable, "-m"], ["--device", "cuda"]
    wide = [*on_card, *(["--accumulatorSize", str(width)] if width else [])]
    sized = [*wide, "--batchSize", str(batch_size)]
    timed = [*module, "cudatrainer", "benchmark", *sized, "--seconds", "0.5", "--arch"]
    small = [*module, "cudatrainer", "selfTest", *on_card, "--accumulatorSize", "96", "--batchSize", "600", "--arch"]
    # cuda-python asks the driver for calls that it may not have, and the trainer checks its own.
    strictly = ["--report-api-errors", "no", "--launch-timeout", "0", "--error-exitcode", "1"]
    no_sanitizer = "" if (sanitizer := _find_sanitizer()) else "compute-sanitizer is not installed"
    peer = [*module, "benchmarks.against_pytorch", *sized, "--seconds", "0.5", "--arch", "caissa-15"]
    tests = [*module, "pytest", "-m", "cuda and quick", "-v", "--tb=short", "-p", "no:cacheprovider"]
    return [
        Step("the card", ["nvidia-smi"], 0.1, "" if shutil.which("nvidia-smi") else "nvidia-smi is not installed"),
        Step("selfTest", [*module, "benchmarks.self_tests", *wide], 6),
        *(Step(f"benchmark of {arch}", [*timed, arch], 1.5) for arch in TIMED_NETS),
        Step("the choices", [*module, "benchmarks.choices", *sized], 4),
        Step("beside PyTorch", peer, 1, _without("torch")),
        *(  # this net has every kernel of king buckets too
            Step(tool, [sanitizer, "--tool", tool, *strictly, *small, "stockfish-19"], 1, no_sanitizer)
            for tool in ("memcheck", "racecheck")
        ),
        Step("GPU tests", tests, 1, _without("pytest")),
    ]


def _run(command: list[str], seconds: float, report: TextIO) -> str:
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=report,
            stderr=report,
            start_new_session=True,
        )
    except OSError as error:
        return f"FAILED to start: {error.strerror}"
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        if process.returncode is None:
            kill_with_children(process.pid)
        with suppress(subprocess.TimeoutExpired):  # a hung card may not let go of it
            process.wait(2)
    return f"FAILED with status {status}" if status else "ok"


def run_steps(steps: list[Step], seconds: float, report: TextIO) -> bool:
    """Each step may take its share of the time that is left. The report is whole up to there at every moment."""
    deadline, summary = time.monotonic() + seconds, []
    for index, step in enumerate(steps):
        began, outcome = time.monotonic(), f"skipped: {step.lacks}"
        print(f"\n===== {step.name}", file=report, flush=True)
        if not step.lacks:
            print(f"$ {join_command(step.command)}", file=report, flush=True)
            shares = sum(later.share for later in steps[index:] if not later.lacks)
            outcome = _run(step.command, (deadline - began) * step.share / shares, report)
            outcome += f" ({time.monotonic() - began:.0f} s)"
        summary.append(f"{step.name}: {outcome}")
        for output in (report, sys.stdout):
            print(summary[-1], file=output, flush=True)
    print("\n===== summary", *summary, sep="\n", file=report)
    return not any(": FAILED" in line for line in summary)


def _commit() -> str:
    with suppress(OSError):
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
        return described.stdout.strip()
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="bin/gpu-report", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="where to leave the report")
    parser.add_argument("--minutes", type=checked(number(0, 600, above=True)), default=10, help="(default: 10)")
    add_setting(parser, "accumulator_size", None, "FT width; else each net's own")
    add_setting(parser, "batch_size", Settings().batch_size, "positions a step")
    arguments = parser.parse_args()
    path = arguments.folder / time.strftime("gpu-report-%Y%m%d-%H%M%S.txt")
    for ending in (signal.SIGTERM, HANG_UP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # not under nohup
            signal.signal(ending, signal.default_int_handler)  # so that the running step ends too
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8") as report:
            print(f"cudatrainer {__version__} {_commit()}, {len(allowed_cores())} cores", file=report)
            steps = steps_for(arguments.accumulatorSize, arguments.batchSize)
            passed = run_steps(steps, 60 * arguments.minutes * (1 - RESERVE), report)
    except OSError as error:
        sys.exit(f"error: cannot write {path}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(f"error: interrupted; the report so far is {path}")
    print(f"The report is {path}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
