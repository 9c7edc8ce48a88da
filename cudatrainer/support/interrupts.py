"""Ctrl-C and the other signals that ask a program to end."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def deferring_interrupt(stop: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C calls `stop`, and is raised when the block has ended. A second is raised at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def first(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()

    signal.signal(signal.SIGINT, first)
    try:
        yield
    finally:
        was_interrupted = signal.signal(signal.SIGINT, signal.default_int_handler) is not first
    if was_interrupted:
        raise KeyboardInterrupt


def _heeded_signals() -> list[signal.Signals]:
    """Under nohup one of them is ignored, and only the main thread gets any."""
    is_main = threading.current_thread() is threading.main_thread()
    endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    return [number for number in endings if is_main and signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def interrupted_by_any_signal() -> Iterator[None]:
    """The KeyboardInterrupt has the signal's number."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    before = {number: signal.signal(number, interrupt) for number in _heeded_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


async def until_a_signal(work: Awaitable[None]) -> int:
    """Returns the exit status. Only the first signal cancels the work, so that it can still clean up."""
    task, status = asyncio.ensure_future(work), 0

    def stop(number: int) -> None:
        nonlocal status
        if not status:
            status = 128 + number
            task.cancel()

    for number in _heeded_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with suppress(asyncio.CancelledError):
        await task
    return status
