"""--rounded changes how a run steps, and nothing about its net."""

import pytest

from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.presets import PRESETS
from tests.own_architectures import edited
from tests.support import assert_same_state, assert_same_tensors, same_bytes, train

NET = "bullet-multilayer"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(name, **flags):
    return train(name, **{"arch": NET, "iterations": 3, "trainingLength": "10K"} | flags)


def test_a_new_run_of_a_preset_trains_rounded_and_stays_that_preset():
    assert "--rounded true" in " ".join(run("usual").out.split())
    run("on", rounded="on")
    run("off", rounded="off")
    assert same_bytes("usual/usual.bin", "on/on.bin") and not same_bytes("usual/usual.bin", "off/off.bin")
    assert read_any("usual/usual.ckpt").model.architecture.name.startswith(NET)
    assert read_any("usual/usual.ckpt").model.architecture == PRESETS[NET].with_width(32)


@pytest.mark.parametrize("flags", [{"recipe": "bullet"}, {"arch": "own.yaml"}], ids=["bullet's recipe", "an own file"])
def test_floats_stay_where_they_were_asked_for(tmp_path, flags):
    (tmp_path / "own.yaml").write_text(edited(NET, evalScale=300))
    run("usual", **flags)
    run("off", rounded="off", **flags)
    assert same_bytes("usual/usual.bin", "off/off.bin")


def test_the_flag_does_what_the_key_does(tmp_path):
    (tmp_path / "own.yaml").write_text(edited(NET, rounded=True))
    run("key", arch="own.yaml", recipe="bullet")
    run("flag", rounded="on", recipe="bullet")
    assert_same_tensors(*(read_any(f"{name}/{name}.ckpt").model.weights for name in ("key", "flag")))


@pytest.mark.parametrize("flags", [{}, {"rounded": "off"}], ids=["chosen", "given"])
def test_a_resumed_run_keeps_it(flags):
    run("whole", **flags)
    run("parts", iterations=1, **flags)
    train("parts", resume="auto", iterations=2)
    assert_same_state("whole/whole.ckpt", "parts/parts.ckpt")
