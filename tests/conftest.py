"""Some tests need another process than this one: README.md says which, and `test_stand_ins.py` starts them."""

import ctypes
import os

import pytest

import cudatrainer.device.toolkit  # noqa: F401 (before numba.cuda looks for the system's CUDA libraries)

pytest.register_assert_rewrite("tests.support")


def _environments():
    if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        from tests.kernels.simulator import accept_compiler_hints

        accept_compiler_hints()
        return {"simulator"}
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return set()
    return {"cuda", "emulator"} if hasattr(driver, "emulator_take_faults") else {"cuda"}


UNAVAILABLE = {"cuda", "emulator", "simulator"} - _environments()


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist starts with the files that have the most tests, not the longest


def _rank(item):
    mark = item.get_closest_marker("long")
    return mark.kwargs.get("rank", 1) if mark else 0


def pytest_itemcollected(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"cuda", "emulator"} and "quick" not in marks:  # compiling for CUDA takes most of their time
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    elsewhere = [item for item in items if any(mark.name in UNAVAILABLE for mark in item.iter_markers())]
    config.hook.pytest_deselected(items=elsewhere)
    # The longest first, so that both workers end together.
    items[:] = sorted((i for i in items if i not in elsewhere), key=_rank, reverse=True)


@pytest.fixture(autouse=True, scope="session")
def no_progress_lines():
    """Whether one appears on stderr would depend on how long compiling takes."""
    from cudatrainer.support import progress

    progress.LOG_SECONDS = float("inf")


@pytest.fixture
def warnings(monkeypatch):
    """The lines that the trainer warns of, where a test calls it from within."""
    lines = []
    monkeypatch.setattr("cudatrainer.support.log.log.warning", lines.append)
    return lines


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device_name(request):
    return request.param


@pytest.fixture
def device(device_name):
    from cudatrainer.device import open_device

    with open_device(device_name, 2)[0] as opened:
        yield opened
