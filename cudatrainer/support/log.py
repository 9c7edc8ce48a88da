"""Warnings go to the logger `cudatrainer`, which prints them on stderr unless a program gives it other handlers."""

import logging
import sys
from contextlib import suppress


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, since a progress bar replaces it. A lost terminal must not end a run."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr, flush=True)


log = logging.getLogger("cudatrainer")
log.addHandler(_StderrHandler())
log.propagate = False
