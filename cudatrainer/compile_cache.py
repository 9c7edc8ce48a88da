"""Where compiled code is kept.

numba's own cache misses an edit to a helper in another file. Here the folder's name is a hash of every source
that can go into the code, so a stale kernel cannot be served.
"""

import fcntl
import functools
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import config

import kernels

KERNELS = Path(kernels.__file__).parent
SOURCES = {
    "cuda": [*sorted(KERNELS.glob("*.py")), Path(__file__).parent / "device" / "cuda_compiler.py"],
    "cpu": [KERNELS / "common.py", *sorted(KERNELS.glob("cpu/*.py"))],
    "dataset": [
        KERNELS / "common.py",
        KERNELS / "cpu" / "simd.py",
        *sorted(Path(__file__).parent.glob("dataset/**/*.py")),
    ],
}


@functools.cache
def cache_folder(part: str) -> Path | None:
    """None if there is nowhere to write; the code is then compiled in every process."""
    digest = hashlib.sha256(f"{numba.__version__} {config.BOUNDSCHECK}".encode())
    for source in SOURCES[part]:
        digest.update(source.read_bytes())
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("CUDATRAINER_CACHE") or os.path.join(user_caches, "cudatrainer")
    folder = Path(root, f"{part}-{digest.hexdigest()[:16]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def _one_at_a_time(save: Callable[..., None], folder: Path) -> Callable[..., None]:
    """Two processes that save different signatures at once could take the same file name, and load the wrong code."""

    def locked(*arguments: Any) -> None:
        with suppress(OSError), open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            save(*arguments)

    return locked


def enable_cache(dispatcher: Any, part: str) -> Any:
    if folder := cache_folder(part):
        previous, config.CACHE_DIR = config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            config.CACHE_DIR = previous
        dispatcher._cache.save_overload = _one_at_a_time(dispatcher._cache.save_overload, folder)
    return dispatcher


def compiled(function: Any) -> Any:
    """Cached, and releasing the GIL. Its helpers must lie in its own file or among the sources of "dataset"."""
    return enable_cache(numba.njit(nogil=True, error_model="numpy")(function), "dataset")
