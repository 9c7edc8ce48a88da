"""All that differs between Linux, macOS and Windows.

bin/environment.py runs this file before anything is installed, so libraries are imported where they are used.
"""

import ctypes
import errno
import glob
import io
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

IS_WINDOWS, IS_MAC = sys.platform == "win32", sys.platform == "darwin"

if sys.platform == "win32":
    import msvcrt

    HANG_UP = signal.SIGBREAK  # Ctrl-Break, or the console's window has been closed
    KERNEL32 = ctypes.WinDLL("kernel32", use_last_error=True)
else:
    import fcntl

    HANG_UP = signal.SIGHUP

VENV_PYTHON = "Scripts/python.exe" if IS_WINDOWS else "bin/python"
DRIVER_LIBRARY = "nvcuda.dll" if IS_WINDOWS else "libcuda.so.1"
NO_DRIVER = "macOS has no CUDA" if IS_MAC else f"no NVIDIA driver is installed ({DRIVER_LIBRARY} was not found)"
BROKEN_PIPE_STATUS = 141  # as if by SIGPIPE
BEYOND_ANY_FILE = 1 << 62  # Windows would keep readers from a locked byte
PATIENCE_SECONDS = 0.01, 0.04, 0.15, 0.3, 0.5


# The machine


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def has_nvidia_driver() -> bool:
    """A driver whose library cannot be loaded, as in some containers, is a fault and not a CPU machine."""
    trace = os.path.expandvars(rf"%SystemRoot%\System32\{DRIVER_LIBRARY}") if IS_WINDOWS else "/dev/nvidiactl"
    return driver_version() is not None or os.path.exists(trace)


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def allowed_cores() -> set[int]:
    import psutil

    return set(range(os.cpu_count() or 1) if IS_MAC else psutil.Process().cpu_affinity())


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Confines the main thread, and those that it starts. macOS has no means to."""
    import psutil

    allowed = sorted(allowed_cores())
    confine = (lambda _: None) if IS_MAC else psutil.Process().cpu_affinity
    confine(allowed[:count])
    try:
        yield
    finally:
        confine(allowed)


def yield_the_core() -> None:
    time.sleep(0) if sys.platform == "win32" else os.sched_yield()


# Files


def by_name(paths: Iterable[Path]) -> list[Path]:
    """Windows would ignore the case, and so train on a folder's files in another order."""
    return sorted(paths, key=lambda path: path.name)


def open_without_waiting(path: Path) -> io.FileIO:
    """For reading. A FIFO in the file's place would wait for a writer."""
    return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))


def is_in_use(error: BaseException | None) -> bool:
    """Windows lets nobody replace or remove a file that is open, and some programs allow no writing either."""
    return IS_WINDOWS and error is not None and (isinstance(error, PermissionError) or is_in_use(error.__cause__))


def replace_durably(temporary: Path, path: Path) -> None:
    for pause in (*PATIENCE_SECONDS, None):  # a virus scanner opens every new file for a moment
        try:
            os.replace(temporary, path)
            break
        except OSError as error:
            if not is_in_use(error):
                raise
            if pause is None:
                raise PermissionError(error.errno, "another program holds it open") from error
            time.sleep(pause)
    if not IS_WINDOWS:  # which cannot open a folder
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked_byte(file: io.FileIO, number: int = 0, is_shared: bool = False, waits: bool = True) -> Iterator[None]:
    """One of a file's locks. Raises BlockingIOError if it is taken and this does not wait."""
    if sys.platform == "win32":
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        overlapped = (ctypes.c_uint64 * 4)(0, 0, BEYOND_ANY_FILE + number, 0)
        if not KERNEL32.LockFileEx(handle, 2 * (not is_shared) + (not waits), 0, 1, 0, overlapped):
            raise BlockingIOError(errno.EAGAIN, ctypes.FormatError(ctypes.get_last_error()))
        try:
            yield
        finally:
            KERNEL32.UnlockFileEx(handle, 0, 1, 0, overlapped)
    else:
        kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
        try:
            fcntl.lockf(file, kind | fcntl.LOCK_NB * (not waits), 1, number)
        except PermissionError as error:  # POSIX allows either
            raise BlockingIOError(*error.args) from None
        try:
            yield
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN, 1, number)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if it is taken. The system frees the lock however the process ends."""
    from filelock import FileLock, Timeout

    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if isinstance(error, BlockingIOError):
                    raise
            else:
                yield
                return
        finally:
            os.close(descriptor)
    try:  # Windows locks no folder, and NFS only what is open for writing
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise BlockingIOError from None
    with lock:
        yield


# Processes and their streams


def split_command(text: str) -> list[str]:
    """On Windows, a backslash belongs to a path."""
    return shlex.split(text.replace("\\", "\\\\") if IS_WINDOWS else text)


def join_command(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if IS_WINDOWS else shlex.join(words)


def own_arguments() -> list[str]:
    """The shells of Windows leave wildcards to the program."""
    if not IS_WINDOWS:
        return sys.argv[1:]
    return [found for word in sys.argv[1:] for found in ("*" in word and sorted(glob.glob(word))) or [word]]


def prepare_streams() -> None:
    """So that a name in any script can be printed. On Windows, a pipe would get the local code page."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if IS_WINDOWS else None, errors="backslashreplace")


def is_broken_pipe(error: BaseException) -> bool:
    is_as_on_windows = IS_WINDOWS and isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or is_as_on_windows


def line_editor() -> Any:
    """None on Windows, whose console edits lines by itself."""
    return None if IS_WINDOWS else __import__("readline")


def shield_from_ctrl_c() -> None:
    """The terminal's Ctrl-C then reaches only this process's parent."""
    if sys.platform == "win32":
        KERNEL32.SetConsoleCtrlHandler(None, True)
    else:
        os.setpgid(0, 0)


def kill_with_children(pid: int) -> None:
    """It must be a child that has not been waited for."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def become(command: list[str]) -> NoReturn:
    """Windows cannot replace a process, so there this one waits, and leaves the signals to the other."""
    if not IS_WINDOWS:
        os.execv(command[0], command)
    for number in (signal.SIGINT, HANG_UP):
        signal.signal(number, lambda *_: None)
    sys.exit(subprocess.call(command))
