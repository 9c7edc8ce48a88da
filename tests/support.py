"""Paths and small helpers that many tests use."""

import csv
import hashlib
import io
import itertools
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from cudatrainer import Settings
from cudatrainer.board.bits import random_key
from cudatrainer.board.fen import parse_fens
from cudatrainer.board.records import as_words
from cudatrainer.cli import main
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.formats.exchange import read_any
from cudatrainer.nets.presets import CAISSA_15
from cudatrainer.training.loader import Loader

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
SAMPLE = ROOT / "data" / "trainingData"
# Reference files that cannot be shipped. Tests that need them skip without them.
SHARED = ROOT.parent / "shared"

# A run of a few hundredths of a second an iteration.
TINY_RUN = {
    "data": SAMPLE,
    "device": "cpu",
    "accumulatorSize": 32,
    "batchSize": 256,
    "positionsPerIteration": 1024,
    "validationPositions": 512,
    "LR": 1e-3,
}
PROCESS_COLUMNS = {"iteration", "elapsed_s", "train_ms", "gpu_ms", "loader_ms", "validation_ms"}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    """Runs a cudatrainer command in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def train_arguments(name, **flags):
    """The command line of a tiny run. True gives a bare switch, and None leaves a flag out."""
    arguments = ["trainCudaNetwork", "--name", str(name)]
    for flag, value in (TINY_RUN | flags).items():
        if value is not None:
            arguments += [f"--{flag}"] if value is True else [f"--{flag}", str(value)]
    return arguments


def tiny(name, **flags):
    return Settings.from_flags(TINY_RUN | {"name": name} | flags)


def train(name, **flags):
    outcome = command(*train_arguments(name, **flags))
    assert outcome.status == 0, outcome.err
    return outcome


def succeed(*arguments):
    """The output of a command that must work."""
    outcome = command(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out


def eval_net(net, *flags, fens=GOLDEN / "evals.tsv"):
    return list(csv.DictReader(io.StringIO(succeed("evalNet", "--net", net, "--fens", fens, *flags)), delimiter="\t"))


def assert_refused(outcome, *facts):
    """One clear line on stderr, which holds all these facts."""
    errors = [line for line in outcome.err.splitlines() if not line.startswith("warning:")]
    assert outcome.status != 0
    assert len(errors) == 1 and errors[0].startswith("error: "), outcome.err
    for fact in facts:
        assert str(fact) in errors[0]


def assert_warned(outcome, *facts):
    """One warning holds all these facts."""
    warnings = [line for line in outcome.err.splitlines() if line.startswith("warning: ")]
    assert any(all(str(fact) in line for fact in facts) for line in warnings), outcome.err


def read_table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def sample_records(count):
    return as_words(np.fromfile(SAMPLE / "selfplay-1.dat", np.uint8, 32 * count))


def caissa(width):
    return CAISSA_15.with_width(width)


def sample_examples(count, bucket_leak=0.0, architecture=CAISSA_15):
    return make_examples(sample_records(count), architecture, Labelling(1.0, bucket_leak, True, random_key("tests")))


def golden_evals(architecture=CAISSA_15):
    """The rows of `golden/evals.tsv`, and their positions as examples."""
    rows = read_table(GOLDEN / "evals.tsv")
    return rows, make_examples(parse_fens(row["fen"] for row in rows), architecture)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], name)


def assert_same_model(first, second):
    assert (first.architecture, first.steps) == (second.architecture, second.steps)
    assert (first.extras.keys(), first.averaged) == (second.extras.keys(), second.averaged)
    extras = ((first.extras[name], second.extras[name]) for name in first.extras)
    for a, b in (*zip(first.floats, second.floats, strict=True), *extras):
        assert_same_tensors(*({name: array.view(np.uint32) for name, array in each.items()} for each in (a, b)))


def assert_same_state(first, second):
    """Two checkpoint files hold the same weights, moments and counters, bit for bit."""
    first, second = read_any(first), read_any(second)
    assert first.positions == second.positions
    assert_same_model(first.model, second.model)


def same_bytes(*paths):
    return len({Path(path).read_bytes() for path in paths}) == 1


@contextmanager
def before_step(number, accident):
    """Calls `accident` once, before that step of the runs within the block. A flat net's burst counts as one step."""
    steps, real = itertools.count(), Loader.next_batch

    def next_batch(loader):
        if next(steps) == number:
            accident()
        return real(loader)

    with mock.patch.object(Loader, "next_batch", next_batch):
        yield


def results(folder):
    """A run's three tables, without the columns that belong to a process."""
    tables = (read_table(folder / f"{folder.name}-{name}.tsv") for name in ("progress", "weights", "test-positions"))
    return [[{k: v for k, v in row.items() if k not in PROCESS_COLUMNS} for row in table] for table in tables]


def contents(folder):
    """Not by CRC-32, which is the same for all checkpoints, since each ends in its own."""
    return {path.name: hashlib.sha1(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def in_a_process(*arguments, **options):
    """Starts a cudatrainer command in a process of its own."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT} | options
    return subprocess.Popen([sys.executable, "-m", "cudatrainer", *map(str, arguments)], **options)
