"""What all commands share: the first word, repeated flags and the length of an error."""

import pytest

from cudatrainer import Settings, TrainerError
from cudatrainer.cli import COMMANDS, train
from cudatrainer.support.version import __version__
from cudatrainer.support.yaml_text import MAX_YAML_BYTES
from tests.support import SAMPLE, assert_refused, command, succeed


@pytest.mark.parametrize("word", ["--help", "-h", "help"])
def test_help_lists_every_command(word):
    listed = succeed(word).partition("training:\n")[2].splitlines()
    assert [line.split()[0] for line in listed if line.startswith("  ")] == list(COMMANDS)


def test_version():
    assert command("--version") == (0, f"cudatrainer {__version__}\n", "")


def test_a_mistyped_first_word_is_named():
    assert_refused(command("--hlep"), "'--hlep'", "did you mean --help?")
    assert_refused(command("zzz"), "unknown command 'zzz'", "--help")


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("matchNets a b --engine one --engine other", "--engine"),
        ("matchNets --nodes 5000 a b --engine one --nodes=7", "--nodes"),
        ("evalNet --net one --net other", "--net"),
        ("compareRuns a b --tsv file --tsv", "--tsv"),
    ],
)
def test_a_second_value_for_a_flag_is_refused(arguments, flag):
    outcome = command(*arguments.split())
    assert_refused(outcome, f"{flag} is given twice")
    assert outcome.status == 2


def test_the_same_value_may_be_repeated():
    assert len(succeed("dumpData", SAMPLE / "selfplay-1.dat", "--limit", 2, "--limit=2").splitlines()) == 3


def test_in_training_the_last_value_wins(monkeypatch):
    monkeypatch.setattr(train, "run", lambda arguments: print(arguments.LR))
    assert succeed("trainCudaNetwork", "--LR", "1e-3", "--LR", "2e-3") == "2e-3\n"


@pytest.mark.parametrize("words", [("trainCudaNetwork", "--config"), ("sweep",)])
def test_a_large_file_is_not_parsed_as_yaml(tmp_path, words):
    (path := tmp_path / "data.txt").write_text("#" * MAX_YAML_BYTES + "\n[")
    assert_refused(command(*words, path), path, "too large", "1,048,576 bytes")


@pytest.mark.parametrize("huge", ["x" * 100_000, "x " * 50_000], ids=["word", "words"])
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("trainCudaNetwork", "--config"), "too long"),
        (("trainCudaNetwork", "--LR"), "expected"),
        (("compareRuns",), "too long"),
        ((), "unknown command"),
    ],
)
def test_an_error_does_not_echo_a_huge_value(huge, words, cause):
    outcome = command(*words, huge)
    assert_refused(outcome, cause, "[...]")
    assert len(outcome.err) < (2100 if " " in huge else 600)


def test_a_program_gets_the_short_message_too():
    with pytest.raises(TrainerError, match=r"^x{166}\[\.\.\.\]x{165}: cannot read: File name too long$"):
        Settings.from_config("x" * 100_000)
