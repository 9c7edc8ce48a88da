"""Where compiled code is kept.

numba's own cache misses an edit to a helper in another file. Here the folder's name is a hash of every source
that can go into the code, so a stale kernel cannot be served.
"""

import functools
import gc
import hashlib
import os
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numba
from filelock import FileLock
from numba.core import config
from numba.core.caching import Cache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

import kernels

KERNELS = Path(kernels.__file__).parent
PACKAGE = Path(__file__).parent.parent
ALL_KERNELS = set(KERNELS.rglob("*.py"))
OWN_INPUTS = set(PACKAGE.glob("nets/own_inputs/*.py"))  # a user's function itself is in its kernel's name
CPU_KERNELS = ALL_KERNELS - set(KERNELS.glob("cuda/*"))
SOURCES = {
    "cuda": ALL_KERNELS - set(KERNELS.glob("cpu/*")) | {PACKAGE / "device" / "cuda_compiler.py", *OWN_INPUTS},
    "cpu": CPU_KERNELS | OWN_INPUTS,
    "dataset": CPU_KERNELS | {*PACKAGE.glob("board/*.py"), *PACKAGE.glob("dataset/**/*.py")},
}

LONGEST_COMPILING_SECONDS = 60

Function = TypeVar("Function", bound=Callable[..., object])


@functools.cache
def cache_folder(part: str) -> Path | None:
    """None if there is nowhere to write; the code is then compiled in every process."""
    digest = hashlib.sha256(f"{numba.__version__} {config.BOUNDSCHECK}".encode())
    for source in sorted(SOURCES[part]):
        digest.update(source.read_bytes())
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("CUDATRAINER_CACHE") or os.path.join(user_caches, "cudatrainer")
    folder = Path(root, f"{part}-{digest.hexdigest()[:16]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


@contextmanager
def one_process_at_a_time(lock: Path) -> Iterator[None]:
    """Ranks, or a sweep's runs, then compile a function only once. One that has been suspended is not waited for."""
    with ExitStack() as held:
        if gc.isenabled():  # collecting numba's many small objects again and again would add a tenth
            gc.disable()
            held.callback(gc.enable)
        with suppress(OSError):
            held.enter_context(FileLock(lock, timeout=LONGEST_COMPILING_SECONDS))
        yield


def _taking_turns(compile: Callable[..., object], lock: Path) -> Callable[..., object]:
    """Also, two processes that saved different signatures at once could take one file name, and load the wrong code."""

    def locked(signature: object) -> object:
        with global_compiler_lock, one_process_at_a_time(lock):  # in this order, or two threads could cross
            return compile(signature)

    return locked


def _recompile_if_damaged(cache: Cache) -> None:
    """numba trusts its files, and a crash or a full disk can leave anything in them. zlib adds a checksum."""
    files = cache._cache_file
    load_index, load_data, save_data = files._load_index, files._load_data, files._save_data

    def index_or_nothing() -> object:
        with suppress(Exception):
            return dict(load_index())
        return {}

    def data_or_nothing(name: str) -> object:
        with suppress(Exception):
            return pickle.loads(zlib.decompress(load_data(name)))
        return None

    files._load_index, files._load_data = index_or_nothing, data_or_nothing
    files._save_data = lambda name, data: save_data(name, zlib.compress(files._dump(data), 1))


def enable_cache(dispatcher: Dispatcher, part: str) -> Dispatcher:
    if folder := cache_folder(part):
        previous, config.CACHE_DIR = config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            config.CACHE_DIR = previous
        # numba's key includes a closure's values, and a compiled formula among them differs in every process.
        # The name of a kernel from a factory already tells what it was made for.
        dispatcher._cache._index_key = lambda signature, codegen: (signature, codegen.magic_tuple())
        _recompile_if_damaged(dispatcher._cache)
        dispatcher.compile = _taking_turns(dispatcher.compile, folder / f"{dispatcher._cache._impl.filename_base}.lock")
    return dispatcher


@functools.cache
def cached_cpu_kernel(kernel: Dispatcher) -> Dispatcher:
    return enable_cache(kernel, "cpu")


def compiled(function: Function) -> Function:
    """Cached, and releasing the GIL. Its helpers must lie in its own file or among the sources of "dataset"."""
    return enable_cache(numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function), "dataset")
