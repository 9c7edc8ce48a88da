"""Which Python the scripts of a checkout choose."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest

from bin import environment


@pytest.fixture
def server(monkeypatch, tmp_path):
    """This Python as somebody else's: it knows no package by name, and lacks the modules that the test adds."""
    lacking, find_spec = {"chess", "zstandard", "matplotlib", "mpi4py", "xdist"}, importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in lacking else find_spec(name))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda **_: iter(()))
    monkeypatch.setattr(environment, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(environment, "update_venv", mock.Mock())
    return lacking


def test_the_python_at_hand_serves_without_the_metapackage_and_the_extras(server):
    assert environment.interpreter_for(["selfTest"]) == environment.interpreter_for_tests() == Path(sys.executable)
    environment.update_venv.assert_not_called()


@pytest.mark.parametrize("module", ["numba_cuda", "cuda.bindings", "yaml"])
def test_without_a_dependency_it_does_not(server, module):
    server.add(module)
    assert environment.interpreter_for(["selfTest"]) == environment.VENV_PYTHON


def test_only_the_tests_need_a_compiler(server, monkeypatch):
    monkeypatch.setattr(environment, "has_compiler", lambda: False)
    assert environment.interpreter_for(["selfTest"]) == Path(sys.executable)
    assert environment.interpreter_for_tests() == environment.VENV_PYTHON
