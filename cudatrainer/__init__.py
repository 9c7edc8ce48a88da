"""A trainer for the NNUE networks of chess engines.

The names below, and those of `bitboards`, are the public API. Everything else may change between versions.
"""

import importlib
from typing import TYPE_CHECKING

from cudatrainer.errors import TrainerError
from cudatrainer.settings import Settings
from cudatrainer.support.version import __version__

if TYPE_CHECKING:
    from cudatrainer.analysis.net import load_net
    from cudatrainer.analysis.run_tables import read_run
    from cudatrainer.trainer import Record, Result, Trainer

__all__ = ["Record", "Result", "Settings", "Trainer", "TrainerError", "__version__", "load_net", "read_run"]

# Most of these import numba, which `--help` should not wait for.
_MODULES = dict.fromkeys(("Record", "Result", "Trainer"), "trainer")
_MODULES |= {"load_net": "analysis.net", "read_run": "analysis.run_tables"}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
