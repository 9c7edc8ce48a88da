"""The trainer's writers against those of `writers.py`, which share no code with them."""

import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.dataset.exporters import games as blocks
from tests.dataset.importers import writers
from tests.dataset.importers.converting import convert
from tests.dataset.importers.games import broken_rule, expected_row, plies_of, random_games
from tests.dataset.importers.writers import WRITERS
from tests.support import SAMPLE, assert_refused, command, succeed

GAMES = random_games(29, 32)


def written(folder, content, name, *flags):
    (folder / "input").write_bytes(content)
    succeed("convertData", folder / "input", "--out", folder / name, "--noShuffle", "--overwrite", *flags)
    return (folder / name).read_bytes()


@pytest.mark.parametrize("source", ["viri", "binpack", "pgn", "plain", "bin"])
def test_games_stay_games(tmp_path, source):
    assert written(tmp_path, WRITERS[source](GAMES), "out.vf") == WRITERS["viri"](GAMES)
    assert written(tmp_path, WRITERS[source](GAMES), "out.binpack") == writers.binpack(GAMES, len(GAMES))


@pytest.mark.parametrize(("name", "format"), [("a.bf", "bullet"), ("a.marlin", "marlin"), ("a.txt", "bullet-text")])
def test_positions_are_written_by_suffix_or_flag_and_filtered(tmp_path, name, format):
    content, quiet = WRITERS["viri"](GAMES), [[ply for ply in plies_of(GAMES) if not broken_rule(ply, True)]]
    assert written(tmp_path, content, name, "--keepAll") == WRITERS[format](GAMES)
    assert written(tmp_path, content, "other.data", "--to", format) == WRITERS[format](quiet)


def test_chess960_survives_where_the_format_has_it(tmp_path):
    games = random_games(29, 32, True)
    content = WRITERS["viri"](games)
    assert written(tmp_path, WRITERS["pgn"](games), "out.vf") == content
    assert written(tmp_path, content, "out.marlin", "--keepAll") == WRITERS["marlin"](games)
    rows = convert(tmp_path, written(tmp_path, content, "out.binpack"), "--keepAll").rows
    expected = map(expected_row, plies_of(games))
    assert [(row.split()[0], row.split()[6:]) for row in rows] == [
        (row.split()[0], row.split()[6:]) for row in expected
    ]


def test_no_game_is_cut_where_a_block_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 50)
    assert written(tmp_path, WRITERS["binpack"](GAMES), "out.vf") == WRITERS["viri"](GAMES)


def test_positions_without_moves_become_binpack_but_not_viriformat(tmp_path):
    content = WRITERS["marlin"](GAMES)
    assert convert(tmp_path, written(tmp_path, content, "out.binpack")).rows == convert(tmp_path, content).rows
    assert_refused(command("convertData", SAMPLE, "--out", tmp_path / "out.vf"), "without moves", ".bf")
    assert not (tmp_path / "out.vf").exists()


def test_no_file_is_replaced_unasked(tmp_path):
    (own := tmp_path / "own.vf").write_bytes(content := WRITERS["viri"](GAMES))
    (other := tmp_path / "other.binpack").write_bytes(b"weeks of games")
    assert_refused(command("convertData", own, "--out", own, "--overwrite"), "replace the input")
    assert_refused(command("convertData", own, "--out", other), "--overwrite")
    assert_refused(command("convertData", own, "--out", tmp_path / "a.bf", "--to", "viri"), "its name stands for")
    assert (own.read_bytes(), other.read_bytes()) == (content, b"weeks of games")
