"""Warnings go to the logger `cudatrainer`, which prints them on stderr unless a program gives it other handlers."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A standard stream may be broken, closed, unable to encode a name, or None.
STREAM_ERRORS = OSError, ValueError, AttributeError


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, since a progress bar replaces it. A lost terminal must not end a run."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(*STREAM_ERRORS):
            sys.stderr.write(f"{record.levelname.lower()}: {record.getMessage()}\n")
            sys.stderr.flush()


log = logging.getLogger("cudatrainer")
log.addHandler(_StderrHandler())
log.propagate = False


@contextmanager
def only_reporting() -> Iterator[None]:
    """For work that merely informs the user. No fault in it is worth a run."""
    try:
        yield
    except Exception as error:
        log.warning(f"a report failed, and the run goes on: {error!r}")
