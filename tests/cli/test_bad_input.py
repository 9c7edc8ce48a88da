"""Bad input gets one clear line, before any output is touched."""

import os
import re
import resource
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from cudatrainer.board.records import as_fields
from cudatrainer.errors import TrainerError
from cudatrainer.training import loader
from tests.dataset.positions import KEPT, records_of
from tests.support import (
    GOLDEN,
    SAMPLE,
    assert_refused,
    assert_same_state,
    command,
    in_a_process,
    sample_records,
    train,
    train_arguments,
)


@pytest.fixture
def refused(tmp_path):
    def check(*words, **flags):
        assert_refused(command(*train_arguments(tmp_path / "run", **{"iterations": 1} | flags)), *words)
        assert not (tmp_path / "run").exists()

    return check


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    train(folder, iterations=1)
    return folder


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("LR", value) for value in ("nan", "inf", "-1", "fast", "")),
        *(("batchSize", value) for value in (0, 1.5, "1B")),
        *(("accumulatorSize", value) for value in (0, 44, 10**6)),
        ("startLambda", 1.01),
        ("beta2", 1),
        ("trainingLength", 0),
        ("seed", -1),
        ("threads", 0),
        ("device", "gpu"),
        ("positionsPerIteration", "2X"),
        ("bestBy", "loss"),
        ("arch", "caissa-16"),
        ("factorizer", "maybe"),
        *(("frozenVariants", value) for value in ("16", "1;2", "0-3", "-1")),
        ("noSuchFlag", 1),
        ("iter", 1),
    ],
)
def test_bad_options(refused, flag, value):
    refused(f"--{flag}", **{flag: value})


def test_options_that_contradict_each_other(refused, trained):
    refused("--restartSchedule", "--resume", restartSchedule=True)
    refused("--net", "--resume", net=trained / "run.pnn", resume=trained / "run.ckpt")
    refused("--accumulatorSize 64", "32 wide", resume=trained / "run.ckpt", accumulatorSize=64)
    refused("--net", resume=trained / "run.pnn")
    refused("--resume auto", "checkpoint", resume="auto")
    refused("--resume best", resume="best")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seed: 1\nendlr: 1e-3", ["line 2", "endlr", "endLR"]),
        ("endLR: .nan", ["line 1", "endLR"]),
        ("seed: 1\nseed: 2", ["twice"]),
        ("seed: [", ["not valid YAML"]),
        ("- seed", ["expected lines"]),
    ],
)
def test_bad_configs(refused, tmp_path, text, words):
    (tmp_path / "bad.yaml").write_text(text)
    refused("bad.yaml", *words, config=tmp_path / "bad.yaml")


def test_missing_and_empty_data(refused, data):
    refused(data / "missing", "No such file", data=data / "missing")
    refused(data, "no .dat or .bin", data=data)
    refused(data, "no .dat or .bin", validationData=data)
    (data / "empty.dat").touch()
    refused(data, "no records", data=data)


@pytest.mark.parametrize(
    "content", [(GOLDEN / "records.txt").read_bytes(), np.random.default_rng(1).bytes(40000)], ids=len
)
def test_a_foreign_file_among_the_data(refused, data, content):
    sample_records(5000).tofile(data / "good.dat")
    (data / "other.bin").write_bytes(content)
    refused(data / "other.bin", data=data)


def test_data_that_the_rules_reject_entirely(refused, data):
    records_of(count=100, score=32000).tofile(data / "mates.dat")
    refused(data, "reject all", data=data)


@pytest.mark.parametrize(("flag", "name"), [("net", "run.pnn"), ("resume", "run.ckpt")])
def test_damaged_nets_and_checkpoints(refused, trained, tmp_path, flag, name):
    content, path = (trained / name).read_bytes(), tmp_path / name
    refused(path, "No such file", **{flag: path})
    path.write_bytes(content[:100000])
    refused(path, "truncated", **{flag: path})
    path.write_bytes(content[:4] + b"\x63" + content[5:])
    refused(path, "unsupported", "version 99", **{flag: path})


def test_too_little_memory(refused, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=4 << 20))
    refused("memory", "4 MB")


def test_invalid_records_are_skipped_and_counted(data, tmp_path):
    records = sample_records(3000)
    records[10] = records_of()
    fields = as_fields(records)
    fields["pieces"][10, 0] = 0x03  # White's king becomes a pawn
    fields["pieces"][500, 0] = 0x77
    fields["occupied"][2999] = 2**64 - 1
    (data / "flawed.dat").write_bytes(records.tobytes() + b"stray")
    warnings = train(tmp_path / "run", data=data, iterations=8).err
    assert "5 bytes" in warnings and re.search("record 10 .*king", warnings)
    assert re.search("flawed.dat.* 3 invalid", warnings)


def test_upper_case_extensions_read_only_data_and_black_to_move(data, tmp_path):
    """A position with Black to move trains exactly as its mirror image with White to move."""
    white, black = "r3k2r/ppp2ppp/2n5/8/8/4B3/PPP2PPP/R3K2R w", "r3k2r/ppp2ppp/4b3/8/8/2N5/PPP2PPP/R3K2R b"
    for name, fen, score, result in (("white", white, 70, 1), ("black", black, -70, 2)):
        (data / name).mkdir()
        records_of(fen, 50, score=score, result=result).tofile(data / name / "GAMES.DAT")
        (data / name / "GAMES.DAT").chmod(0o444)
        train(tmp_path / name, data=data / name, iterations=1, startLambda=0.5)
    assert_same_state(tmp_path / "white" / "white.ckpt", tmp_path / "black" / "black.ckpt")


def test_an_error_in_a_loader_thread_ends_the_run(monkeypatch, tmp_path):
    arrange, calls = loader.arrange, iter(range(10))

    def failing_later(*arguments):
        if next(calls, None) is None:
            raise TrainerError("the disk is gone")
        arrange(*arguments)

    monkeypatch.setattr(loader, "arrange", failing_later)
    assert_refused(command(*train_arguments(tmp_path / "run")), "the disk is gone")


def test_more_files_than_descriptors(data, tmp_path):
    shutil.copy(SAMPLE / "selfplay-1.dat", data / "0.dat")
    for number in range(1, 500):
        os.link(data / "0.dat", data / f"{number}.dat")
    arguments = train_arguments(tmp_path / "run", data=data, iterations=1)
    process = in_a_process(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    assert "in 500 files" in process.communicate()[0] and process.returncode == 0


def test_eval_net(trained, tmp_path):
    net = "--net", trained / "run.pnn"
    assert command("evalNet", *net, KEPT).out.splitlines()[1].startswith(f"{KEPT}\t5\t")
    (tmp_path / "fens.txt").write_text(f"{KEPT}\n8/8/8/8/8/8/8/8 w\n")
    for arguments, words in (([], ["no positions"]), (["--fens", tmp_path / "fens.txt"], ["line 2", "king"])):
        outcome = command("evalNet", *net, *arguments)
        assert_refused(outcome, *words)
        assert outcome.out == ""
