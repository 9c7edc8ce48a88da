"""The progress of a long job over data, on stderr: a live bar on a terminal, a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from cudatrainer.values import abbreviated

BAR_SECONDS, LOG_SECONDS = 0.2, 10.0


def describe(title: str, done: int, total: int, unit: str, seconds: float) -> str:
    rate = done / max(seconds, 1e-9)
    speed = f"{rate / 1e6:.2f} MB/s" if unit == "bytes" else f"{abbreviated(rate)} {unit}/s"
    left = f"{timedelta(seconds=round(max(total - done, 0) / rate))} left" if done else "time left unknown"
    return f"{title}: {min(done / max(total, 1), 1):.0%}, {speed}, {left}"


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each further amount that is done."""
    is_live = sys.stderr.isatty()
    began = shown = time.monotonic()
    done = 0
    bar = Progress(
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(title, total=total)

    def advance(amount: int) -> None:
        nonlocal done, shown
        done, now = done + amount, time.monotonic()
        if now - shown >= (BAR_SECONDS if is_live else LOG_SECONDS):
            shown, text = now, describe(title, done, total, unit, now - began)
            if is_live:
                bar.update(task, completed=done, description=text)
            else:
                print(text, file=sys.stderr, flush=True)

    with bar if is_live else nullcontext():
        yield advance
