import shlex
import sys
from pathlib import Path

import pytest

from tests.support import assert_refused, assert_warned, command, succeed

chess = pytest.importorskip("chess")
pytest.importorskip("chess.pgn")

# White can mate at once, and otherwise the fifty moves soon run out.
BOOK = [f"6k1/5ppp/8/8/8/{row}/8/R3K3 w - - 96 70" for row in ("1P6", "2P5", "3P4", "4P3", "5P2", "6P1", "7P", "8")]


@pytest.fixture
def match(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = tmp_path / "an engine"
    engine.write_text(
        f"#!/bin/sh\nexec {shlex.join([sys.executable, str(Path(__file__).with_name('uci_engine.py'))])}\n"
    )
    engine.chmod(0o755)
    Path("book.epd").write_text("\n".join(BOOK))

    def play(first, second, *flags, openings=("--openings", "book.epd"), names=("a.pnn", "b.pnn")):
        for name, net in zip(names, (first, second), strict=True):
            Path(name).write_text(str(net).ljust(20))
        return command("matchNets", *names, "--engine", engine, "--concurrency", 1, *openings, *flags)

    return play


def games_in(path="match.pgn"):
    with open(path, encoding="utf-8") as file:
        return list(iter(lambda: chess.pgn.read_game(file), None))


def test_each_opening_is_played_with_both_colours(match):
    outcome = match(900, 400)
    assert (outcome.status, outcome.err) == (0, "")
    assert "Games 16: 8 won, 8 drawn, 0 lost, score 75.0%" in outcome.out
    assert "points: 0, 0, 0, 8, 0" in outcome.out and "Elo +190.8, 95% interval +" in outcome.out
    games = games_in()
    assert [(g.headers["White"], g.headers["Result"]) for g in games] == [("a.pnn", "1-0"), ("b.pnn", "1/2-1/2")] * 8
    assert sorted(game.headers["FEN"] for game in games) == sorted(2 * BOOK)
    assert [game.headers["Ending"] for game in games[:2]] == ["checkmate", "threefold repetition"]
    assert "Elo -190.8" in match(400, 900).out


def test_whole_games_do_not_depend_on_how_many_are_played_at_once(match):
    for concurrency in (1, 2):
        flags = "--games", 4, "--concurrency", concurrency, "--pgn", f"{concurrency}.pgn"
        assert match(900, 950, *flags, openings=("--randomPlies", 6)).status == 0
    assert Path("1.pgn").read_text() == Path("2.pgn").read_text()
    openings = [tuple(game.mainline_moves())[:6] for game in games_in("1.pgn")]
    assert openings[0] == openings[1] != openings[2] == openings[3]
    assert all(not game.errors and game.end().board().is_game_over(claim_draw=True) for game in games_in("1.pgn"))
    succeed("convertData", "1.pgn", "--out", "games.dat")
    assert Path("games.dat").stat().st_size


def test_the_sprt_stops_the_match(match):
    assert "H1 accepted" in match(900, 400, "--sprt", "0,100").out and len(games_in()) < 16
    assert "H0 accepted" in match(400, 900, "--sprt", "0,100").out
    assert "undecided" in match(900, 900, "--sprt", "-1,1", "--games", 2).out


def test_names_stay_text(match):
    assert match(900, 400, "--games", 2, names=('error "] [x.pnn', "棋.pnn")).status == 0
    assert '[White "error \\"] [x.pnn"]\n[Black "棋.pnn"]' in Path("match.pgn").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("net", "problem", "last_output"),
    [
        ("crash", "the engine ended (Killed) in the position", "assertion failed: accumulator"),
        ("hang", "no answer within the --timeout of 3 s", "info string thinking"),
        ("refuse", "refuses the net", "Failed to load: wrong size"),
        ("illegal", "a1a1", "bestmove a1a1"),
    ],
)
def test_a_failing_engine_is_an_error_with_its_last_output(match, net, problem, last_output):
    Path("match.pgn").write_text("an earlier match")
    outcome = match(400, net, "--timeout", 3 if net == "hang" else 60)
    error, *lines = outcome.err.splitlines()
    assert outcome.status == 1 and error.startswith("error: ") and "b.pnn" in error and problem in error
    assert f"  | {last_output}" in lines[-2:]
    assert Path("match.pgn").read_text() == "an earlier match"


def test_an_engine_that_ignores_or_misreads_a_net_is_noticed(match):
    assert_refused(match(900, 400, "--option", "IgnoreNet=true"), "exactly alike", "not loaded")
    assert_warned(match(900, -900, "--games", 2), "b.pnn", "queen")
    assert_warned(match(900, "400".ljust(21), "--games", 2), "a.pnn", "b.pnn", "differ in size")


def test_books(match):
    from cudatrainer.experiments.openings import at_random, from_book

    Path("book.pgn").write_text(
        '[Event "?"]\r\n\r\n1. e4 {best} e5 (1... c5) 2. Nf3! *\r\n1. Nf3 e5 2. e4 *\n1.d4 *', "utf-16"
    )
    assert sorted(board.ply() for board in from_book(Path("book.pgn"), 9, 1)) == [1, 3]
    Path("book.epd").write_text('6k1/5ppp/8/8/8/8/8/R3K3 w KQ - bm Ra8#; id "a, b";\n' + BOOK[0] + " ce 10;")
    assert {board.fen() for board in from_book(Path("book.epd"), 9, 1)} == {
        "6k1/5ppp/8/8/8/8/8/R3K3 w Q - 0 1",
        BOOK[0],
    }
    assert len(at_random(1, 99, 1)) == 20 and at_random(8, 3, 1) == at_random(8, 3, 1) != at_random(8, 3, 2)
    assert_warned(match(900, 400, "--games", 100), "only 2 different openings")
    Path("book.pgn").write_text("1. e4 *\n\n1. e5 *")
    assert_refused(match(900, 400, openings=("--openings", "book.pgn")), "line 3", "e5")


def test_bad_requests(match):
    assert_refused(match(900, 400, "--netOption", "Net"), "no option Net", "EvalFile")
    assert_refused(match(900, 400, "--engine", "absent"), "no such program")
    assert_refused(match(900, 400, "--games", 3), "--games")
    assert_refused(match(900, 400, "--sprt", "5,0"), "--sprt")
    assert_refused(match(900, 400, "--randomPlies", 4), "one of them")
    assert_refused(match(900, 400, "--pgn", "a.pnn"), "replace the input")
    assert_refused(match(900, 400, names=("a.ckpt", "b.pnn")), "a.ckpt", ".pnn")
    assert "Hash" in match(900, 400, "--option", "Hash=1").err
    assert "exit status 0" in match(900, 400, "--engine", "true").err
