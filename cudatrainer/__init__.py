"""A trainer for the NNUE network of the Caissa chess engine.

The names below are the public API. Everything else may change between versions.
"""

from typing import TYPE_CHECKING

from cudatrainer.errors import TrainerError
from cudatrainer.settings import Settings
from cudatrainer.support.version import __version__

if TYPE_CHECKING:
    from cudatrainer.trainer import Result, Trainer

__all__ = ["Result", "Settings", "Trainer", "TrainerError", "__version__"]


def __getattr__(name: str) -> type:
    # The trainer imports numba, which `--help` should not wait for.
    if name in ("Result", "Trainer"):
        from cudatrainer import trainer

        return getattr(trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
