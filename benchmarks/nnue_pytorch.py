"""The time of a step of nnue-pytorch itself, by its own train.py. Its default net is Stockfish 19's."""

import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 5  # it reports five times an epoch
WARM_UP = 2  # reports; the first step compiles


def step_milliseconds(checkout: Path, batch_size: int, threads: int, is_host: bool) -> list[float]:
    """The checkout has its loader built, and its packages in `.venv`. It trains on its own small binpack."""
    steps_a_report = 1 if is_host else 100
    python, marks, lines = checkout.absolute() / ".venv" / "bin" / "python", [], []
    if not python.exists():
        sys.exit(f"error: {python} is missing; set nnue-pytorch's packages up there")
    with tempfile.TemporaryDirectory() as logs:
        flags = {
            **{
                "accelerator": "cpu" if is_host else "cuda",
                "threads": threads,
                "num-workers": 1 if is_host else threads,
            },
            **{"batch-size": batch_size, "epoch-size": STEPS * steps_a_report * batch_size, "max-epochs": 1},
            **{"default-root-dir": logs, "save-last-network": False},
        }
        command = [
            str(python),
            "-E",
            "train.py",
            ".pgo/small.binpack",
            *(f"--{k}={value}" for k, value in flags.items()),
        ]
        with subprocess.Popen(
            command, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as run:
            for line in run.stdout or ():
                lines.append(line)
                if re.search(r"\(Train\): .*it/s", line):
                    marks.append(time.perf_counter())
    if len(marks) < STEPS:
        sys.exit(f"error: nnue-pytorch has ended early:\n{''.join(lines[-20:])}")
    return [1000 * (end - began) / steps_a_report for began, end in itertools.pairwise(marks[WARM_UP - 1 : STEPS])]
