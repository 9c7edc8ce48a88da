import os
import resource
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT, assert_refused, assert_warned, command, in_a_process, succeed

chess = pytest.importorskip("chess")
pytest.importorskip("chess.pgn")

# White can mate at once, and otherwise the fifty moves soon run out.
BOOK = [f"6k1/5ppp/8/8/8/{row}/8/R3K3 w - - 96 70" for row in ("1P6", "2P5", "3P4", "4P3", "5P2", "6P1", "7P", "8")]
ENGINE = shlex.join([sys.executable, str(Path(__file__).with_name("uci_engine.py"))])


@pytest.fixture
def match(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "an engine"
    script.write_text(f"#!/bin/sh\nexec {ENGINE}\n")
    script.chmod(0o755)
    Path("book.epd").write_text("\n".join(BOOK))

    def play(
        first, second, *flags, openings=("--openings", "book.epd"), names=("a.pnn", "b.pnn"), engine=script, by=command
    ):
        for name, net in zip(names, (first, second), strict=True):
            Path(name).write_text(str(net).ljust(20))
        one_at_once = () if "--concurrency" in flags else ("--concurrency", 1)
        return by("matchNets", *names, "--engine", engine, *one_at_once, *openings, *flags)

    return play


def apart(*arguments, **options):
    """Python must write no bytecode, which a limit on file sizes would cut short."""
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    return in_a_process(*arguments, cwd=".", env=variables, **options)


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
    flags = "--sprt", "-100,190", "--sprtModel", "logistic"
    assert "-100 against 190 logistic Elo: H1 accepted" in match(900, 400, *flags).out and len(games_in()) < 16
    assert "H0 accepted" in match(400, 900, *flags).out
    assert "-1 against 1 normalized Elo: undecided" in match(900, 900, "--sprt", "-1,1", "--games", 2).out


def test_names_stay_text(match):
    assert match(900, 400, "--games", 2, names=('error "] [x.pnn', "棋.pnn")).status == 0
    assert '[White "error \\"] [x.pnn"]\n[Black "棋.pnn"]' in Path("match.pgn").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("net", "problem", "last_output"),
    [
        ("hang", "no answer within the --timeout of 3 s", "info string thinking"),
        ("refuse", "refuses the net", "Failed to load: wrong size"),
        ("illegal", "a1a1", "bestmove a1a1"),
    ],
)
def test_an_engine_that_fails_before_the_games_is_an_error_with_its_last_output(match, net, problem, last_output):
    Path("match.pgn").write_text("an earlier match")
    outcome = match(400, net, "--overwrite", "--timeout", 3 if net == "hang" else 60)
    error, *lines = outcome.err.splitlines()
    assert outcome.status == 1 and error.startswith("error: ") and "b.pnn" in error and problem in error
    assert f"  | {last_output}" in lines[-2:]
    assert Path("match.pgn").read_text() == "an earlier match"


def test_a_fault_loses_its_game_and_is_counted(match):
    outcome = match(400, "stumbles", "--games", 4)
    assert_warned(outcome, "pair 1 is forfeited", "a1a1")
    assert "Games 4: 1 won, 1 drawn, 2 lost" in outcome.out and "b.pnn has lost 1 by an illegal move" in outcome.out
    assert [game.headers["Ending"] for game in games_in()][:2] == ["an illegal move", "checkmate"]


def test_many_faults_end_the_match_with_the_cause_and_no_elo(match):
    outcome = match(400, "crash")
    assert outcome.status == 1 and "b.pnn has lost 5 by a crash" in outcome.out and "interval" not in outcome.out
    last = outcome.err.partition("error: too many games have been forfeited")[2]
    assert "the engine ended (Terminated)" in last and "assertion failed: accumulator" in last


def test_the_clocks_run_and_a_flag_loses(match):
    outcome = match(400, "slow", "--games", 2, "--tc", "40/0.5+0.25", "--optionA", "Log=a.log")
    assert "at a time control of 40/0.5+0.25" in outcome.out and "b.pnn has lost 1 by time" in outcome.out
    assert "go wtime 500 btime 500 winc 250 binc 250 movestogo 40" in Path("a.log").read_text()
    assert "b.pnn" not in Path("a.log").read_text()
    match(400, 400, "--games", 2, "--tc", "100+10", "--optionB", "Log=b.log")
    clocks = [int(line.split()[2]) for line in Path("b.log").read_text().splitlines() if line.startswith("go wtime")]
    assert 105_000 < clocks[0] < 110_000 and 115_000 < clocks[1] < 120_000  # White has moved once, and then twice


def test_each_side_has_its_own_engine_and_must_load_its_net(match):
    assert "1 won" in match(900, 400, "--games", 2, "--engineB", ENGINE).out
    assert_refused(match(900, 400, "--engineB", ENGINE, "--optionB", "IgnoreNet=true"), "b.pnn", "nothing shows")
    assert "1 won" in match(900, 400, "--games", 2, names=("builtin", "b.pnn")).out


def test_adjudication_ends_a_game_by_its_scores(match):
    match(400, 400, "--games", 2, "--winAt", "200,3")
    assert [(g.headers["Result"], g.headers["Ending"], len(list(g.mainline()))) for g in games_in()] == 2 * [
        ("1-0", "adjudication", 3)
    ]
    match(400, 400, "--games", 2, "--drawAt", "400,2", "--overwrite")
    assert {(game.headers["Result"], game.headers["Ending"]) for game in games_in()} == {("1/2-1/2", "adjudication")}


def test_the_same_command_carries_on_and_a_changed_net_does_not(match):
    whole = match(900, 400, "--games", 8, "--pgn", "whole.pgn").out
    match(900, 400, "--games", 4)
    second = match(900, 400, "--games", 8).out
    assert "has 4 games of this match already" in second and second.splitlines()[2:-1] == whole.splitlines()[1:-1]
    assert Path("match.pgn").read_text() == Path("whole.pgn").read_text()
    assert "Games 8: 4 won" in match(900, 400, "--games", 8).out and len(games_in()) == 8
    assert "Games 2:" in match(901, 400, "--games", 2).out and len(games_in()) == 10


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
    assert_refused(match(900, 400, engine="absent"), "no such program")
    assert_refused(match(900, 400, "--nodes", 9, "--depth", 2), "one of them")
    assert_refused(match(900, 400, "--games", 3), "--games")
    assert_refused(match(900, 400, "--sprt", "5,0"), "--sprt")
    assert_refused(match(900, 400, "--randomPlies", 4), "one of them")
    assert_refused(match(900, 400, "--pgn", "a.pnn"), "replace the input")
    assert_refused(match(900, 400, names=("a.ckpt", "b.pnn")), "a.ckpt", ".pnn")
    assert "Hash" in match(900, 400, "--option", "Hash=1").err
    assert "exit status 0" in match(900, 400, engine="true").err


def test_games_are_added_to_a_file_unless_it_is_to_be_overwritten(match):
    Path("match.pgn").write_text('[White "earlier"]\n\n1. e4 *')
    assert "kept its earlier games" in match(900, 400, "--games", 2).out
    assert [game.headers["White"] for game in games_in()] == ["earlier", "a.pnn", "b.pnn"]
    assert "earlier" not in match(900, 400, "--games", 2, "--overwrite").out
    assert [game.headers["White"] for game in games_in()] == ["a.pnn", "b.pnn"]


def test_matches_share_a_file_and_none_overwrites_another(match):
    from cudatrainer.experiments.pgn_file import PgnFile

    ours = PgnFile(Path("match.pgn"), overwrite=True)
    ours.append('[White "first"]\n\n*\n\n')
    assert match(900, 400, "--games", 2, "--trustNets", by=apart).wait() == 0
    assert "another match is writing" in match(900, 400, "--overwrite", "--trustNets", by=apart).communicate()[1]
    ours.append('[White "last"]\n\n*\n\n')
    ours.close()
    assert [game.headers["White"] for game in games_in()] == ["first", "a.pnn", "b.pnn", "last"]


def test_a_full_disk_leaves_whole_pairs(match):
    def with_little_room(*arguments):
        return apart(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500)))

    out, err = match(900, 400, "--trustNets", by=with_little_room).communicate()
    assert "match.pgn: cannot write" in err and "Games 2:" in out
    assert len(games_in()) == 2 and Path("match.pgn").read_text().endswith("1/2-1/2\n\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_engines_and_reports_the_games(match, number):
    def with_default_signals(*arguments):
        return apart(*arguments, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))

    process, busy = match(400, "tires", "--trustNets", by=with_default_signals), Path("busy.pid")
    while process.poll() is None and not (busy.exists() and busy.read_text()):
        time.sleep(0.02)
    process.send_signal(number)
    out, err = process.communicate()
    assert (process.returncode, err) == (128 + number, "")
    assert f"Games {len(games_in())}:" in out and out.endswith("Wrote match.pgn\n")
    with pytest.raises(ProcessLookupError):
        os.kill(int(busy.read_text()), 0)


@pytest.mark.parametrize(
    ("line", "is_a_complaint"),
    [
        ("loaded, 0 errors", False),
        ("loaded without errors", False),
        ("errors: 0, warnings: 2", False),
        ("quantization error 0.002", False),
        ("loaded, 10 errors", True),
        ("error: 0 bytes read", True),
        ("0 errors in the header, but the weights are truncated", True),
    ],
)
def test_what_counts_as_a_complaint(line, is_a_complaint):
    from cudatrainer.experiments.net_checks import is_complaint

    assert is_complaint(line) == is_a_complaint


def test_an_engine_that_only_seems_to_complain_plays(match):
    assert "1 won" in match(900, 400, "--games", 2, "--option", "Says=, 0 errors").out
    flags = "--games", 2, "--option", "Says=, cannot use large pages"
    assert "refuses the net (--trustNets" in match(900, 400, *flags).err
    assert "1 won" in match(900, 400, *flags, "--trustNets").out


def test_an_engine_without_scores_is_checked_by_its_moves(match):
    flags = "--games", 2, "--option", "NoScores=true"
    assert_refused(match(900, 400, *flags, "--option", "IgnoreNet=true"), "exactly alike")
    assert "1 won" in match(900, 400, *flags).out


def test_an_engine_that_plays_another_net_in_place_of_one_is_refused(match):
    assert_refused(match(400, "skipped"), "with b.pnn", "has not loaded the net")
    error, line = match("unfit", 400).err.splitlines()
    assert "with a.pnn: the engine has not loaded" in error and line.endswith("a.pnn has 48 bytes, needs 64")
    assert not Path("match.pgn").exists()
    assert "1 won" in match(900, 400, "--games", 2, "--option", "LoadsOnce=true").out


def test_an_engine_that_ignores_the_nodes_plays_at_the_depth_that_reaches_them(match):
    outcome = match(900, 400, "--games", 2, "--option", "IgnoreNodes=true", "--timeout", 10)
    assert "at depth 3, since the engine ignores --nodes (it reported 3,000,000 for 5,000)" in outcome.out
    assert "1 won" in outcome.out
    assert "at depth 7\n" in match(900, 400, "--games", 2, "--option", "IgnoreNodes=true", "--depth", 7).out


def test_a_switch_is_turned_off_by_any_usual_word(match):
    flags = "--option", "IgnoreNet=False", "--option", "NoScores=0", "--option", "ignorenodes=off"
    assert "at 5,000 nodes a move\nGames 2: 1 won" in match(900, 400, "--games", 2, *flags).out
    assert games_in()[0].next().comment.endswith("/1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["IgnoreNet=maybe"], "true or false"),
        (["Says=a", "says=b"], "given twice"),
        (["evalfile=c.pnn"], "gets the nets"),
        (["Ponder=true"], "does not ponder"),
        (["MultiPV=3"], "one line"),
    ],
)
def test_options_that_would_not_hold_are_refused(match, options, words):
    assert_refused(match(900, 400, *(f"--option={option}" for option in options)), words)


def test_chess960_takes_the_options_that_other_match_runners_need(match):
    Path("book.epd").write_text("6k1/5ppp/8/8/8/8/8/1R1K4 w Q - 96 70")
    assert "1 won" in match(900, 400, "--option", "UCI_Chess960=true", "--option", "Ponder=false").out
    assert games_in()[0].headers["Variant"].lower() == "chess960"
    assert_refused(match(900, 400, "--option", "UCI_Chess960=false"), "as its openings are")


def test_the_engine_may_be_a_command_with_arguments(match):
    assert "1 won" in match(900, 400, "--games", 2, engine=ENGINE).out
