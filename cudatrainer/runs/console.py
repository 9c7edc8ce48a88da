"""What a run prints: a live bar on a terminal, plain lines in a log."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cudatrainer.nets.summaries import LayerSummary
from cudatrainer.support.progress import ForgivingStream, live_bar, time_left
from cudatrainer.support.ranks import ALONE, Ranks
from cudatrainer.support.values import abbreviated


class Console:
    def __init__(self, quiet: bool = False, ranks: Ranks = ALONE) -> None:
        self._quiet = quiet or not ranks.leads
        self._may_draw = ranks.count == 1  # Open MPI gives its ranks terminals even when it writes to a log
        self._bar: Callable[[int, str], None] | None = None
        self._goal, self._time_left = 1, "time left unknown"
        self._error = ""

    def say(self, text: str) -> None:
        if not self._quiet:
            ForgivingStream(sys.stdout).write(f"{text}\n")

    @contextmanager
    def progress(self, positions: int, goal: int) -> Iterator[None]:
        self._goal = max(goal, 1)
        if self._quiet or not (self._may_draw and ForgivingStream(sys.stdout).isatty()):
            yield
            return
        with live_bar(sys.stdout, self._goal) as self._bar:
            self.advance(positions)
            yield
        self._bar = None

    def advance(self, positions: int) -> None:
        if self._bar:
            text = f"{abbreviated(positions)} of {abbreviated(self._goal)} positions, {self._error}{self._time_left}"
            self._bar(positions, text)

    def show_error(self, train_rmse: float) -> None:
        self._error = f"train RMSE {train_rmse:.5f}, "

    def how_far(self, positions: int, rate: float) -> str:
        """Says how far the run is, and puts the time left on the bar. `rate` is in positions a second."""
        self._time_left = time_left(self._goal - positions, rate)
        share = min(positions / self._goal, 1)
        return f"{abbreviated(positions)} of {abbreviated(self._goal)} positions ({share:.1%}), {self._time_left}"

    def weights(self, summaries: Iterable[LayerSummary]) -> None:
        for name, *parts in summaries:
            for tensor, part in zip(("weights", "biases"), parts, strict=True):
                self.say("  {} {:7} {:8.4f} to {:7.4f}, mean {:7.4f}, sd {:6.4f}".format(name, tensor, *part))
