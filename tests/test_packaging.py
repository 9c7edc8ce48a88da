import configparser
import re
import subprocess
import sys

import pytest

from cudatrainer.cli import COMMANDS
from cudatrainer.diagnostics.versions import SUPPORTED
from cudatrainer.settings import NAMES
from tests.support import ROOT, command


def test_self_test_knows_the_declared_versions():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    assert set(SUPPORTED) <= set(config["options"]["install_requires"].replace(";", "").split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_a_place_in_the_readme(name):
    assert command(name, "--help").out.startswith(f"usage: cudatrainer {name}")
    assert f"`{name}`" in (ROOT / "README.md").read_text()


def test_help_does_not_wait_for_numba():
    modules = ", ".join(f"cudatrainer.cli.{module}" for module, _ in COMMANDS.values())
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'numba' not in sys.modules"], check=True)


def test_the_help_has_every_option_once_and_the_common_ones_first():
    listed = re.findall(r"^  --(\w+)", command("trainCudaNetwork", "--help").out, re.MULTILINE)
    assert sorted(listed) == sorted([*NAMES, "config", "wdl"]) and listed[:4] == ["config", "name", "data", "arch"]


def test_every_option_is_in_the_manual():
    assert set(NAMES) <= set(re.findall(r"--(\w+)", (ROOT / "docs" / "training.md").read_text()))
