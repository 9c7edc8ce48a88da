"""Small generated files in the layouts that engine authors have, each beside the records that it should give."""

from pathlib import Path

import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")
pytest.importorskip("xopen", reason="xopen is not installed")

from tests.dataset.importers.converting import dump
from tests.support import assert_refused, command

INPUTS = Path(__file__).with_name("inputs")
NAMES = sorted(path.name.removesuffix(".expected.tsv") for path in INPUTS.glob("*.expected.tsv"))
OPTIONS = {
    "scores-for-white.pgn": ("--scoresFor", "white"),
    "scores-for-mover.txt": ("--scoresFor", "mover"),
    "results-minus1-0-1.txt": ("--resultCodes", "-1,0,1"),
}


def attempt(output, name, *flags):
    start = ("pgnToTrainingData",) if name == "games.pgn.bz2" else ("convertData", "--out")
    return command(*start, output, "--noShuffle", "--keepAll", *flags, INPUTS / name)


@pytest.mark.parametrize("name", NAMES)
def test_each_gives_its_records(tmp_path, name):
    outcome = attempt(tmp_path / "out.dat", name, *OPTIONS.get(name, ()))
    assert (outcome.status, outcome.err) == (0, "")
    expected = (INPUTS / f"{name}.expected.tsv").read_text().replace("\tany\t", "\t0\t").splitlines()[1:]
    assert [row.rpartition("\t")[0] for row in dump(tmp_path / "out.dat")] == expected


@pytest.mark.parametrize("name", OPTIONS)
def test_without_its_option_it_is_refused(tmp_path, name):
    assert_refused(attempt(tmp_path / "out.dat", name), name, OPTIONS[name][0])
    assert not (tmp_path / "out.dat").exists()
