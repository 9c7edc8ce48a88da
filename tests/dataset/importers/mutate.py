"""Feeds damaged files to every reader. Run with NUMBA_BOUNDSCHECK=1; an argument sets the rounds for each format."""

import random
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from cudatrainer.board.records import find_faults
from cudatrainer.dataset.importers.catalogue import FORMATS
from cudatrainer.dataset.importers.entries import ENTRY, RULES
from cudatrainer.dataset.importers.evidence import Evidence
from cudatrainer.dataset.importers.normalise import Treatment, normalise
from cudatrainer.dataset.importers.readers import read_entries
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError
from tests.dataset.importers.games import random_games
from tests.dataset.importers.writers import WRITERS


def mutated(content, generator):
    data = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 5, 30])):
        at, length, kind = generator.randrange(len(data) + 1), generator.randrange(1, 40), generator.randrange(12)
        if kind < 6 and at < len(data):
            data[at] ^= 1 << generator.randrange(8)
        elif kind < 8:
            data[at : at + length] = generator.choice([bytes(length), b"\xff" * length, generator.randbytes(length)])
        elif kind < 10:
            data[at:at] = generator.choice([content[-at:][:length], bytes([generator.choice(b'\n\0 /|[]{}()"#e-')])])
        else:
            del data[at : at + length if kind == 10 else None]
    return bytes(data)


def read(format, content):
    """Returns how many positions came through, and whether anything was reported."""
    tally, by_rule = Tally(Path("mutant"), format.unit, is_quiet=True), np.zeros(len(RULES), np.int64)
    with suppress(TrainerError):
        for entries in read_entries(format, Source(Path("mutant"), [content]), tally):
            Evidence().add(entries)
            for keep_all in (False, True):
                assert not find_faults(normalise(entries, Treatment(keep_all), by_rule)).any()
    return by_rule.sum(), bool(tally.bad or tally.is_cut)


def main(rounds):
    with pytest.raises(IndexError):  # so the checks are on
        normalise(np.zeros(1, ENTRY), Treatment(True), np.zeros(0, np.int64))
    contents = {name: write(random_games(2, 6, plies=20)) for name, write in WRITERS.items()}
    for name, format in FORMATS.items():
        generator = random.Random(name)
        mutants = [mutated(contents[name], generator) for _ in range(rounds // 5 if name == "pgn" else rounds)]
        outcomes = [read(format, content) for content in [*mutants, *contents.values(), generator.randbytes(9999)]]
        print(name, sum(count > 0 for count, _ in outcomes), sum(reported for _, reported in outcomes), len(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
