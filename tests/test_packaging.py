import configparser
import re
import subprocess
import sys

import pytest

from cudatrainer.cli import COMMANDS
from cudatrainer.diagnostics.versions import SUPPORTED
from cudatrainer.settings import NAMES
from cudatrainer.support import compile_cache
from tests.support import ROOT, command


def test_self_test_knows_the_declared_versions():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert set(SUPPORTED) <= set(config["options"]["install_requires"].split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_a_place_in_the_readme(name):
    assert command(name, "--help").out.startswith(f"usage: cudatrainer {name}")
    assert f"`{name}`" in (ROOT / "README.md").read_text()


def test_help_does_not_wait_for_numba():
    modules = ", ".join(f"cudatrainer.cli.{module}" for module, _ in COMMANDS.values())
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'numba' not in sys.modules"], check=True)


def test_every_option_is_in_the_manual():
    assert set(NAMES) <= set(re.findall(r"--(\w+)", (ROOT / "docs" / "training.md").read_text()))


@pytest.mark.parametrize("part", compile_cache.SOURCES)
def test_editing_any_source_changes_the_cache_folder(monkeypatch, tmp_path, part):
    monkeypatch.setenv("CUDATRAINER_CACHE", str(tmp_path))
    sources, folder_of = compile_cache.SOURCES[part], compile_cache.cache_folder.__wrapped__
    folders = {folder_of(part)}
    for source in sources:
        (tmp_path / "edited.py").write_text(source.read_text() + "#")
        edited = [tmp_path / "edited.py" if other == source else other for other in sources]
        monkeypatch.setitem(compile_cache.SOURCES, part, edited)
        folders.add(folder_of(part))
    assert len(folders) == len(sources) + 1
