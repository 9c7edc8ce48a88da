"""Ctrl-C and the other signals that ask a program to end."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from cudatrainer.support.platforms import HANG_UP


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
    endings = signal.SIGINT, signal.SIGTERM, HANG_UP
    return [number for number in endings if is_main and signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def _on_any_signal(react: Callable[[int], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda number, _: react(number)) for number in _heeded_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def interrupted_by_any_signal() -> AbstractContextManager[None]:
    """The KeyboardInterrupt has the signal's number."""

    def interrupt(number: int) -> None:
        raise KeyboardInterrupt(number)

    return _on_any_signal(interrupt)


async def until_a_signal(work: Awaitable[None]) -> int:
    """Returns the exit status. Only the first signal cancels the work, so that it can still clean up."""
    task, loop, status = asyncio.ensure_future(work), asyncio.get_running_loop(), 0

    def stop(number: int) -> None:
        nonlocal status
        if not status:
            status = 128 + number
            loop.call_soon_threadsafe(task.cancel)

    with _on_any_signal(stop), suppress(asyncio.CancelledError):
        await task
    return status
