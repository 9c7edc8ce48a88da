"""Compressed files, archives and pipes give what the plain files give."""

import bz2
import gzip
import io
import lzma
import subprocess
import tarfile

import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")
pytest.importorskip("xopen", reason="xopen is not installed")

from tests.dataset.importers.converting import attempt, convert, dump
from tests.dataset.importers.games import random_games, with_steady_scores
from tests.dataset.importers.writers import WRITERS
from tests.support import assert_refused, in_a_process

GAMES = list(map(with_steady_scores, random_games(5, 6, plies=60)))
MEMBERS = {
    "a/one.pgn.bz2": bz2.compress(WRITERS["pgn"](GAMES[:2])),
    "a/._one.pgn.bz2": b"\0\5\26\7",  # macOS adds these
    "two.binpack.xz": lzma.compress(WRITERS["binpack"](GAMES[2:4])),
    "three.vf": WRITERS["viri"](GAMES[4:]),
}


def tar_of(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture
def expected(tmp_path):
    return convert(tmp_path, WRITERS["viri"](GAMES)).rows


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_an_archive_of_compressed_files(tmp_path, expected, pack):
    assert convert(tmp_path, pack(tar_of(MEMBERS)))[::2] == (expected, [])


def test_a_cut_archive_gives_what_came_before_and_says_so(tmp_path, expected):
    content = tar_of(MEMBERS)
    for cut in (content.index(b"three.vf") + 100, content.index(MEMBERS["three.vf"]) + 100):
        rows, _, warnings = convert(tmp_path, content[:cut])
        assert 0 < len(rows) < len(expected) and rows == expected[: len(rows)]
        assert any("cut short" in line for line in warnings)


def test_a_damaged_archive_is_refused(tmp_path):
    assert_refused(attempt(tmp_path, tar_of(MEMBERS).replace(b"three.vf", b"thr3e.vf")), "cannot unpack")


def test_standard_input(tmp_path, expected):
    flags = "--out", tmp_path / "piped.dat", "--noShuffle"
    with in_a_process("convertData", *flags, "-", stdin=subprocess.PIPE, text=False) as process:
        errors = process.communicate(gzip.compress(tar_of(MEMBERS)))[1]
    assert (process.returncode, errors, dump(tmp_path / "piped.dat")) == (0, b"", expected)
