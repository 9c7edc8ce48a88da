"""The progress of a long job: a live bar on a terminal, a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from cudatrainer.support.log import STREAM_ERRORS
from cudatrainer.support.values import abbreviated

BAR_SECONDS, LOG_SECONDS = 0.2, 10.0
CENTURY_SECONDS = 100 * 365 * 86400


class ForgivingStream:
    """A stream that never fails. A closed pipe, a lost terminal or a full log disk must not end days of training."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with suppress(*STREAM_ERRORS):
            self._stream.write(text)
            self._stream.flush()

    def isatty(self) -> bool:
        with suppress(*STREAM_ERRORS):
            return self._stream.isatty()
        return False

    def flush(self) -> None:
        pass


@contextmanager
def live_bar(terminal: TextIO, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Gives a function that shows how much is done, and a text. Lines that are printed meanwhile go above the bar."""
    with Progress(
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(file=cast(TextIO, ForgivingStream(terminal)), soft_wrap=True),
        transient=True,
        redirect_stdout=terminal is sys.stdout,
        redirect_stderr=ForgivingStream(sys.stderr).isatty(),
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text)


def _log_line(done: int, text: str) -> None:
    ForgivingStream(sys.stderr).write(f"{text}\n")


def time_left(amount: int, rate: float) -> str:
    """`rate` is the amount that is done in a second."""
    if rate <= 0:
        return "time left unknown"
    seconds = max(amount, 0) / rate
    return f"{timedelta(seconds=round(seconds))} left" if seconds < CENTURY_SECONDS else "over a century left"


def describe(title: str, done: int, total: int | None, unit: str, seconds: float) -> str:
    rate = done / max(seconds, 1e-9)
    speed = f"{rate / 1e6:.2f} MB/s" if unit == "bytes" else f"{abbreviated(rate)} {unit}/s"
    if total is None:
        return f"{title}: {abbreviated(done)} {unit}, {speed}"
    return f"{title}: {min(done / max(total, 1), 1):.0%}, {speed}, {time_left(total - done, rate)}"


@contextmanager
def progress(title: str | Callable[[], str], total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """On stderr. Gives a function to call with each further amount that is done."""
    is_live = sys.stderr.isatty()
    began = shown = time.monotonic()
    done = 0
    with live_bar(sys.stderr, total) if is_live else nullcontext(_log_line) as show:

        def advance(amount: int) -> None:
            nonlocal done, shown
            done, now = done + amount, time.monotonic()
            if now - shown >= (BAR_SECONDS if is_live else LOG_SECONDS):
                shown = now
                show(done, describe(title() if callable(title) else title, done, total, unit, now - began))

        yield advance
