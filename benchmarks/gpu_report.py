"""Runs selfTest, the benchmark, the GPU tests, compute-sanitizer and the PyTorch peer, and writes one report.

It goes on past a failure, and ends within the time limit. Its status is 1 if any step failed or ran out of time.
"""

import argparse
import importlib.util
import os
import shlex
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
from cudatrainer.nets.presets import DEFAULT_PRESET
from cudatrainer.settings import Settings
from cudatrainer.support.values import number
from cudatrainer.support.version import __version__

ROOT = Path(__file__).parent.parent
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


def steps_for(width: int, batch_size: int) -> list[Step]:
    """The short and the most telling come first, and pass on the time that they leave."""
    trainer, on_card = [sys.executable, "-m", "cudatrainer"], ["--device", "cuda"]
    wide = [*on_card, "--accumulatorSize", str(width)]
    timed = [*wide, "--batchSize", str(batch_size), "--seconds", "1"]
    small = [*trainer, "selfTest", *on_card, "--accumulatorSize", "96", "--batchSize", "600"]
    # cuda-python asks the driver for calls that it may not have, and the trainer checks its own.
    sanitizer, strictly = (
        _find_sanitizer(),
        ["--report-api-errors", "no", "--launch-timeout", "0", "--error-exitcode", "1"],
    )
    no_sanitizer = "" if sanitizer else "compute-sanitizer is not installed"
    peer = [sys.executable, "-m", "benchmarks.against_pytorch", *timed]
    tests = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "--tb=short", "-p", "no:cacheprovider"]
    return [
        Step("the card", ["nvidia-smi"], 0.1, "" if shutil.which("nvidia-smi") else "nvidia-smi is not installed"),
        Step("selfTest", [*trainer, "selfTest", *wide], 3),
        Step("benchmark", [*trainer, "benchmark", *timed], 2),
        Step("beside PyTorch", peer, 1.5, _without("torch")),
        *(
            Step(tool, [sanitizer, "--tool", tool, *strictly, *small], 1, no_sanitizer)
            for tool in ("memcheck", "racecheck")
        ),
        Step("GPU tests", tests, 3, _without("pytest")),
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
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with all that it has started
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
            print(f"$ {shlex.join(step.command)}", file=report, flush=True)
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
    add_setting(parser, "accumulator_size", DEFAULT_PRESET.width, "FT width")
    add_setting(parser, "batch_size", Settings().batch_size, "positions a step")
    arguments = parser.parse_args()
    path = arguments.folder / time.strftime("gpu-report-%Y%m%d-%H%M%S.txt")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # not under nohup
            signal.signal(ending, signal.default_int_handler)  # so that the running step ends too
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        with open(path, "a") as report:
            print(f"cudatrainer {__version__} {_commit()}, {len(os.sched_getaffinity(0))} cores", file=report)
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
