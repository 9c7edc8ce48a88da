"""From an engine's bare net to a fine-tuned one."""

import re
import shutil

import pytest

from tests.support import ROOT, assert_refused, assert_warned, command, train

FEN = "8/5k2/6R1/3K1P2/6P1/8/4r3/8 w"
ENGINES = ROOT / "data" / "architectures"


def final_error(outcome):
    return re.search(r"Final net: .*RMSE (\S+)", outcome.out)[1]


@pytest.fixture
def bare_net(tmp_path):
    """With its architecture file and its validation error."""
    arch = tmp_path / "narrow.yaml"
    arch.write_text((ENGINES / "clover.yaml").read_text().replace("width: 1280", "width: 32"))
    outcome = train(tmp_path / "first", arch=arch, iterations=2, recipe="caissa")
    return shutil.copy(tmp_path / "first/first.bin", tmp_path / "engine.net"), arch, final_error(outcome)


def test_a_net_that_fits_only_at_another_width_is_doubted(bare_net, tmp_path):
    (net, own, _), other = bare_net, ENGINES / "clover.yaml"
    assert command("evalNet", "--net", net, "--arch", own, FEN).err == ""
    assert_warned(command("evalNet", "--net", net, "--arch", other, FEN), "width 32", "says 1280")
    assert_warned(train(tmp_path / "tuned", net=net, arch=other, iterations=1), "width 32", "says 1280")
    assert command("evalNet", "--net", tmp_path / "tuned/tuned.bin", "--arch", other, FEN).err == ""


def test_mistakes_lead_to_the_engines_files(bare_net):
    evaluate = "evalNet", "--net", bare_net[0], FEN
    assert_refused(command(*evaluate), "data/architectures/", "--arch")
    assert "data/architectures/" in command(*evaluate, "--arch", "clover").err
    assert_refused(command(*evaluate, "--arch", ENGINES / "renegade.yaml"), "its own width of 1600 has 34460864")


def test_a_run_ends_with_the_old_nets_error_and_says_if_it_is_unfinished(bare_net, tmp_path):
    net, arch, error = bare_net
    flags = {"net": net, "arch": arch, "recipe": "caissa", "stopAt": 4096}
    unfinished = train(tmp_path / "tuned", **flags, iterations=2).out.splitlines()
    assert unfinished[-3].startswith(f"The run began from a net of validation RMSE {error}")
    assert unfinished[-2] == "The run ends at 4,096 positions; repeat the command to continue it"
    finished = train(tmp_path / "tuned", **flags).out
    assert "4,096 positions, validation" in finished and "repeat the command" not in finished


def test_a_width_that_the_nets_header_tells_is_not_doubted(tmp_path):
    train(tmp_path / "first", iterations=1)
    net = shutil.copy(tmp_path / "first/first.pnn", tmp_path / "engine.pnn")
    outcome = command("evalNet", "--net", net, "--arch", ENGINES / "clover.yaml", FEN)
    assert_refused(outcome, "is caissa-15")
    assert "warning" not in outcome.err
