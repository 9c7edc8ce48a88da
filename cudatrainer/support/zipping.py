"""Compressed streams, by xopen. Training on plain files does without that package."""

from pathlib import Path
from typing import Any, BinaryIO

from cudatrainer.errors import TrainerError


def zipped(path: Path, file: BinaryIO, mode: str, method: str) -> Any:
    try:
        from xopen import xopen
    except ImportError:
        raise TrainerError(f"{path}: compressed data needs a package: pip install xopen") from None
    return xopen(file, mode, threads=0, format=method)  # type: ignore[call-overload]
