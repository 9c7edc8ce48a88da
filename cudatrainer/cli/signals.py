"""The first signal asks a command to stop, and the second ends it."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cudatrainer.support.platforms import HANG_UP

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
SHOW_CURSOR = b"\x1b[?25h"


def _exit_at_once(number: int, _: object) -> None:
    with suppress(OSError):
        os.write(1, SHOW_CURSOR * os.isatty(1))  # the progress bar hides it
    os._exit(128 + number)


@contextmanager
def stopping_on_signals(stop: Callable[[], None], says_so: bool = True) -> Iterator[None]:
    def first(number: int, _: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, _exit_at_once)
        stop()
        if says_so:
            with suppress(OSError):
                os.write(2, b"\nFinishing the iteration and saving; a second signal exits at once\n")

    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, HANG_UP)}
    for number in STOP_SIGNALS:
        signal.signal(number, first)
    if handlers[HANG_UP] == signal.SIG_DFL:  # not under nohup
        signal.signal(HANG_UP, lambda *_: stop())
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
