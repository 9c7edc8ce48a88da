"""What is said of a valid file that a command cannot take, and of a flag that it cannot use."""

import struct
from pathlib import Path

import pytest

from cudatrainer import TrainerError, load_net, read_run
from cudatrainer.formats.bullet_state import FILES
from cudatrainer.nets.presets import architecture_spelled, preset_text, spelling
from tests.own_architectures import OWN, OWN_TEXTS, edited
from tests.support import GOLDEN, assert_refused, assert_warned, command, succeed, train, train_arguments

SIMPLE = GOLDEN / "bullet/simple.bin"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("size", "facts"),
    [
        (30848, ["width 20", "multiple of 8"]),
        (49344, ["one perspective", "width 32", "perspectives: 1"]),
        (49000, ["truncated"]),
    ],
)
def test_a_size_that_fits_no_net_is_explained(size, facts):
    Path("net.bin").write_bytes(bytes(size))
    assert_refused(command(*train_arguments("run", net="net.bin", arch="bullet-simple")), *facts)


def test_a_state_with_factorised_inputs_needs_a_factorizer():
    sizes = {b"l0w": 11 * 768 * 32, b"l0b": 32, b"l1w": 8 * 64, b"l1b": 8}
    content = b"".join(name + b"\n" + struct.pack("<Q", size) + bytes(4 * size) for name, size in sizes.items())
    Path("own.yaml").write_text(edited("bullet-buckets", FT__factorizer=None))
    for name in FILES:
        Path(name).write_bytes(content)
    assert_refused(command("convertCheckpoint", ".", "x.bin", "--to", "bin", "--arch", "own.yaml"), "Factorised")


def test_a_checkpoint_as_net_and_a_net_as_checkpoint():
    train("run", arch="bullet-simple", iterations=0)
    for arch in (None, "bullet-simple"):
        assert_refused(command(*train_arguments("new", net="run/run.ckpt", arch=arch)), "a checkpoint", "--resume")
    assert_refused(command(*train_arguments("new", resume="run/run.bin")), "--net")


@pytest.mark.parametrize("flag", ["--positions", "--batchSize"])
def test_bullets_flags_are_refused_where_they_would_do_nothing(flag):
    flags = "--arch", "bullet-simple", flag, 1024
    assert_refused(command("convertCheckpoint", SIMPLE, "out", "--to", "caissa", *flags), flag, "optimiser_state")
    assert_refused(command("convertCheckpoint", ".", "out", "--to", "bin", *flags), flag, "--to bin")


def test_a_conversion_says_that_it_keeps_the_width():
    Path("own.yaml").write_text(preset_text("bullet-simple"))
    outcome = command("convertCheckpoint", SIMPLE, "out", "--to", "bin", "--arch", "own.yaml")
    assert_warned(outcome, "own.yaml says width 128", "32 wide")
    assert command("convertCheckpoint", SIMPLE, "out", "--to", "bin", "--arch", "bullet-simple").err == ""


@pytest.mark.parametrize("name", ["own.yaml", "own"])
def test_print_arch_reads_an_architecture_file(name):
    Path(name).write_text(OWN_TEXTS["unmirrored-deep"])
    Path("printed.yaml").write_text(succeed("printArch", name))
    assert architecture_spelled(spelling("printed.yaml")) == OWN["unmirrored-deep"]


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        (edited("caissa-15", L1__activation="pairwise"), "L1.activation: expected none or ReLU or CReLU or"),
        (edited("bullet-simple", L1__activation="dual"), "L1.activation: the last layer has none"),
        (edited("bullet-simple", activation="gate"), "expected CReLU or SCReLU or pairwise or SqrReLU, not"),
        (preset_text("bullet-simple").replace("kingMap: none", "kingMap:"), "line 3: kingMap: it has no value"),
        (preset_text("bullet-buckets").replace(" {clip: 0.99}", ""), "line 23: FT.factorizer: it has no value"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_architecture_file_is_offered_only_what_would_work(text, fact):
    Path("own.yaml").write_text(text)
    assert_refused(command("printArch", "own.yaml"), fact)


def test_a_key_that_is_none_is_not_stored():
    """So a checkpoint whose file once had a blank key holds none, and keeps its name."""
    Path("own.yaml").write_text(edited("bullet-simple", evalScale=200, kingMap=None, FT__factorizer=None))
    stored = spelling("own.yaml")
    assert "kingMap" not in stored and "factorizer" not in stored
    assert architecture_spelled(stored).name == "custom-9a442c77"


@pytest.mark.parametrize("function", [load_net, read_run])
@pytest.mark.parametrize("value", [None, 3, b"run"])
def test_the_api_refuses_what_is_no_path(function, value):
    with pytest.raises(TrainerError, match="expected a path"):
        function(value)
