"""A trainer for the NNUE network of the Caissa chess engine.

The names below are the public API. Everything else may change between versions.
"""

from typing import TYPE_CHECKING, Any

from cudatrainer.errors import TrainerError
from cudatrainer.settings import Settings

if TYPE_CHECKING:
    from cudatrainer.trainer import Result, Trainer

__version__ = "0.1.0"
__all__ = ["Result", "Settings", "Trainer", "TrainerError"]


def __getattr__(name: str) -> Any:
    # The trainer imports numba, which `--help` should not wait for.
    if name in ("Result", "Trainer"):
        from cudatrainer import trainer

        return getattr(trainer, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
