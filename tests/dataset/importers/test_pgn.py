import sys

import pytest

from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from tests.support import assert_warned

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

import chess

from cudatrainer.dataset.importers import pgn
from tests.dataset.importers.converting import attempt, convert
from tests.dataset.importers.games import Ply, expected_row
from tests.support import assert_refused

GOOD = '[Event "x"]\n[Result "1-0"]\n\n1. e4 {+0.31/12 0.1s} e5 {-0.20/11} 1-0\n\n'


def row(moves, score, points=1):
    board = chess.Board()
    for move in moves.split():
        board.push_san(move)
    return expected_row(Ply(board, chess.Move.null(), score, points))


GOOD_ROWS = [row("", 31), row("e4", 20)]


@pytest.mark.parametrize(
    ("comment", "score"),
    [
        ("+1.24/18 0.3s", 124),
        ("-0.29/7, tl=9.1s, n=1000", -29),
        ("0.00/30 0.1s, Draw by 3-fold repetition", 0),
        ("+0.57", 57),
        ("-M3", -31995),
        ("+M1/245 0.001s", 31999),
        ("+999.99/3", 31999),
        ("book", None),
        ("0.5s", None),
        ("3 pawns for the knight", None),
        ("1/2-1/2 was offered", None),
        ("1/2 point is enough", None),
        ("+1.5s", None),
        ("+35/12", None),
    ],
)
def test_an_engine_comment_is_the_movers_and_labels_the_position_before(tmp_path, comment, score):
    converted = convert(tmp_path, f"1. d4 {{+0.10/1}} d5 {{{comment}}} 1-0")
    assert converted.rows == [row("", 10)] + ([] if score is None else [row("d4", -score)])


def test_an_eval_is_whites_and_labels_the_position_after(tmp_path):
    moves = "1. e4 { [%eval 0.17] [%clk 0:03:00] } 1... d5?! { [%eval 0.6,24] } 2. exd5 { [%eval #-4] } "
    converted = convert(tmp_path, f'[Result "0-1"]\n\n{moves} 2... Nf6 {{[%clk 0:01:00] [%eval -1.5]}} 0-1\n')
    assert converted.rows == [row("e4", 17, 0), row("e4 d5 exd5", -31993, 0), row("e4 d5 exd5 Nf6", -150, 0)]
    assert converted.report["dropped, capture or promotion"] == "1"


def test_variations_glyphs_and_wrapped_comments_change_nothing(tmp_path):
    moves = "1.e4! $1 {+0.31/12\n\n[a (note] 0-1\n} (1. d4 {+9.99/1} (1. c4) d5)\n% escaped\n1...e5 ; -0.20/11\n1-0"
    converted = convert(tmp_path, f'[White "A \\"B\\" [2]"] [Result "1-0"]\n{moves} {GOOD}')
    assert (converted.rows, converted.warnings) == (GOOD_ROWS * 2, [])


def test_a_game_without_a_result_is_dropped(tmp_path):
    text = GOOD.replace("1-0", "*") + GOOD
    converted = convert(tmp_path, text)
    assert (converted.rows, converted.report["dropped, no game result"]) == (GOOD_ROWS, "2")
    assert [line.split("\t")[2] for line in convert(tmp_path, text, "--keepAll").rows] == ["255", "255", "1", "2"]


@pytest.mark.parametrize(
    ("game", "cause"),
    [
        (GOOD.replace("e5", "e4"), "'e4'"),
        (GOOD.replace("e5", "\u265ef6"), "legal"),
        (GOOD.replace("e5", "--"), "legal"),
        (GOOD.replace("} 1-0", "} 0-1"), "1-0"),
        (GOOD.replace("} 1-0", "}"), "result"),
        (GOOD.replace("11}", "11"), "result"),
        (GOOD.replace("]\n\n", ']\n[Variant "Atomic"]\n'), "Atomic"),
        (GOOD.replace("]\n\n", ']\n[FEN "8/8/8/8/8/8/4P3/8 w - - 0 1"]\n'), "FEN"),
        (GOOD.replace("]\n\n", ']\n[FEN "8/8"]\n'), "8/8"),
        pytest.param(GOOD.replace("0.1s", ("words " * 999 + "\n") * 200), "over 1 MiB", id="long"),
    ],
)
def test_a_bad_game_is_named_and_skipped(tmp_path, game, cause):
    converted = convert(tmp_path, GOOD + game + GOOD)
    assert converted.rows == GOOD_ROWS * 2
    assert len(converted.warnings) == 1 and "line 6: " in converted.warnings[0] and cause in converted.warnings[0]


def test_games_without_scores_are_explained(tmp_path):
    outcome = attempt(tmp_path, '[Result "1-0"]\n\n1. e4 e5 1-0\n')
    assert_refused(outcome, "input.bin", "score")
    assert_warned(outcome, "1 of 1", "score")


def test_without_python_chess_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "chess", None)
    monkeypatch.delitem(sys.modules, "cudatrainer.dataset.importers.pgn", raising=False)
    assert_refused(attempt(tmp_path, GOOD), "pip install chess")


@pytest.mark.parametrize(
    "line",
    [
        "1. e4" + "!" * 900_000 + "x *",
        '[a "b"] ' * 110_000 + "1. e4 *",
        "* " * 450_000,
        '[a " * ' * 130_000,
    ],
    ids=["decorations", "tags", "games", "open tags"],
)
@pytest.mark.slow
def test_a_long_line_is_read_in_one_pass(tmp_path, line):
    """No clock is needed: in time that grows with the square of the line, each would take from minutes to hours."""
    tally = Tally(tmp_path, "game", is_quiet=True)
    text = "1. e4 {+0.31/12} e5 {-0.20/11} 1-0\n" + line + "\n"
    games = list(pgn.split_games(Source(tmp_path, [text.encode()]), tally))
    assert len(pgn._entries(games[0], [])) == 2 and all(game.ending for game in games)
    assert all(pgn.DECORATION.sub("", token) in ("", "e4", token) for token in games[1].tokens)
