"""Paths and small helpers that many tests use."""

import csv
import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cudatrainer.cli import main
from cudatrainer.dataset.bits import random_key
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.records import as_words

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


def train(name, **flags):
    outcome = command(*train_arguments(name, **flags))
    assert outcome.status == 0, outcome.err
    return outcome


def assert_refused(outcome, *words):
    """One clear line on stderr, which holds all these words."""
    errors = [line for line in outcome.err.splitlines() if not line.startswith("warning:")]
    assert outcome.status != 0
    assert len(errors) == 1 and errors[0].startswith("error: "), outcome.err
    for word in words:
        assert str(word) in errors[0]


def read_table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def sample_records(count):
    return as_words(np.fromfile(SAMPLE / "selfplay-1.dat", np.uint8, 32 * count))


def sample_examples(count, bucket_leak=0.0):
    return make_examples(sample_records(count), Labelling(1.0, bucket_leak, True, random_key("tests")))
