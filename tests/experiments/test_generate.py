import itertools
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, assert_refused, assert_warned, command, in_a_process, same_bytes, succeed, train

chess = pytest.importorskip("chess")

from cudatrainer.experiments.game_files import GameFiles  # noqa: E402
from cudatrainer.experiments.openings import Starts  # noqa: E402

ENGINE = shlex.join([sys.executable, str(Path(__file__).with_name("uci_engine.py"))])
SHORT_GAMES = "--drawAt", "20000,6,20", "--winAt", "none"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def arguments(out, games, *flags):
    return "generateData", "--engine", ENGINE, "--out", out, "--games", games, *SHORT_GAMES, *flags


def positions_of(path):
    succeed("convertData", path, "--out", "dump.txt", "--keepAll", "--noShuffle", "--overwrite")
    lines = (line.split(" | ") for line in Path("dump.txt").read_text().splitlines())
    return [(chess.Board(fen, chess960=True), int(score)) for fen, score, _ in lines]


def test_a_killed_run_carries_on_to_the_files_of_an_undisturbed_one():
    flags = "--holdOut", 0.2, "--chess960", 0.5
    out = succeed(*arguments("whole/games.vf", 60, *flags, "--concurrency", 1))
    assert "Played 60 games" in out and "validation/games.vf has 1" in out.replace("\\", "/")
    process, path = in_a_process(*arguments("cut/games.vf", 60, *flags), cwd="."), Path("cut/games.vf")
    while process.poll() is None and not (path.exists() and path.stat().st_size > 500):
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert 0 < path.stat().st_size < Path("whole/games.vf").stat().st_size
    with open(path, "ab") as file:
        file.write(path.read_bytes()[:39])  # half a game
    assert "games already" in succeed(*arguments(path, 60, *flags))
    assert same_bytes(path, "whole/games.vf") and same_bytes("cut/validation/games.vf", "whole/validation/games.vf")
    assert "Played" not in succeed(*arguments(path, 60, *flags))
    assert "validation" in train("run", data="cut", iterations=1, filters="none").out


def test_the_scores_are_the_engines_for_white_and_lopsided_openings_are_dropped():
    out = succeed(*arguments("games.vf", 6, "--maxOpeningScore", 0, "--randomPlies", 12, "--concurrency", 1))
    assert "Dropped 0 lopsided" not in out
    positions = positions_of("games.vf")
    firsts = [score for (before, _), (board, score) in itertools.pairwise(positions) if board.ply() < before.ply()]
    assert firsts == [0] * 5
    worth = dict(zip("PNBRQKpnbrqk", (1, 3, 3, 5, 9, 0, -1, -3, -3, -5, -9, 0), strict=True))
    for (board, score), (after, _) in itertools.pairwise(positions):
        if after.ply() == board.ply() + 1:
            assert score == 100 * sum(worth[piece.symbol()] for piece in after.piece_map().values())
    assert any(score for _, score in positions)


def test_other_games_are_never_added_to_or_replaced():
    succeed(*arguments("games.vf", 1))
    before = Path("games.vf").read_bytes()
    assert_refused(command(*arguments("games.vf", 2, "--seed", 2, "--nodes", 9)), "another --seed, --nodes")
    Path("theirs.vf").write_bytes(before)
    assert_refused(command(*arguments("theirs.vf", 2)), "no record", "--overwrite")
    assert_refused(command(*arguments("games.dat", 2)), ".vf", "convertData")
    with GameFiles(Path("busy.vf"), {}, 1, 0).open(overwrite=False):
        assert_refused(command(*arguments("busy.vf", 1, "--overwrite")), "another generateData")
    assert Path("games.vf").read_bytes() == Path("theirs.vf").read_bytes() == before


def test_a_game_that_ends_early_waits_through_a_kill_for_its_turn():
    games = [np.full(10, number, np.uint32).tobytes() + bytes(4) for number in (1, 2, 3)]
    with GameFiles(Path("games.vf"), {}, 1, 0).open(overwrite=False) as files:
        files.add(1, games[1])
    with GameFiles(Path("games.vf"), {}, 1, 0).open(overwrite=False) as files:
        assert list(files.missing(3)) == [0, 2]
        files.add(0, games[0])
    assert Path("games.vf").read_bytes() == games[0] + games[1]


def test_an_engines_faults():
    Path("net").write_text("stumbles")
    outcome = command(*arguments("games.vf", 2, "--net", "net", "--concurrency", 1, "--trustNet"))
    assert_warned(outcome, "a game is dropped", "a1a1")
    assert "games.vf has 2 games" in outcome.out
    assert "gives no score" in command(*arguments("mute.vf", 2, "--option", "NoScores=true")).err
    assert "nothing shows" in command(*arguments("deaf.vf", 2, "--net", "net", "--option", "IgnoreNet=true")).err


def test_openings_come_from_the_book_or_from_double_fischer_random():
    boards = [Starts(None, 1, 1.0, 1).of_game(number, 0).root() for number in range(20)]
    ranks = [board.board_fen().split("/") for board in boards]
    assert all(board.is_valid() and board.castling_rights.bit_count() == 4 for board in boards)
    assert len({rank[0] for rank in ranks}) > 15 and any(rank[0].upper() != rank[7] for rank in ranks)
    Path("book.epd").write_text("4k3/pppp4/8/8/8/8/PPPP4/4K3 w - -\n")
    succeed(*arguments("games.vf", 2, "--openings", "book.epd", "--concurrency", 1))
    assert all(board.occupied.bit_count() <= 10 for board, _ in positions_of("games.vf"))
