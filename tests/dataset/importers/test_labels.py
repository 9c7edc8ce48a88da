"""Scores and results are read for the right side and in the right units, or the file is refused."""

import numpy as np
import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.board.records import as_fields
from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.importers.comments import looks_like_a_score, scores_in
from cudatrainer.nets.presets import DEFAULT_PRESET
from tests.dataset.importers.converting import attempt, convert
from tests.dataset.importers.games import expected_row, plies_of, random_games, with_steady_scores
from tests.support import assert_refused, assert_warned

PLIES = plies_of(list(map(with_steady_scores, random_games(3, 40))))
EXPECTED = list(map(expected_row, PLIES))
FEN = "r3k2r/8/8/3pP3/8/8/8/R3K2R w - - 3 40"
MOVES = ["e4", "e5", "Nf3", "Nc6", "Bb5", "a6", "Ba4", "Nf6"]


def lines(score=lambda ply: ply.score, result=lambda ply: ply.points, layout="{} | {} | {}\n"):
    return "".join(layout.format(ply.board.fen(), score(ply), result(ply)) for ply in PLIES)


def movers_score(ply):
    return ply.score if ply.board.turn else -ply.score


def movers_result(ply):
    return ply.points if ply.board.turn else 1 - ply.points


def game_with(comments):
    moves = " ".join(f"{move} {{{comment}}}" for move, comment in zip(MOVES, comments, strict=False))
    return f'[Event "?"]\n[Result "1/2-1/2"]\n\n{moves} 1/2-1/2\n\n'


@pytest.mark.parametrize("codes", [(-1, 0, 1), (0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("layout", ["{} | {} | {}\n", "{0} [{2}] {1}\n", '{{"fen": "{}", "cp": {}, "result": {}}}\n'])
def test_other_result_codes_need_their_option(tmp_path, codes, layout):
    text = lines(result=lambda ply: codes[int(2 * ply.points)], layout=layout)
    assert_refused(attempt(tmp_path, text), "--resultCodes")
    assert convert(tmp_path, text, "--keepAll", "--resultCodes", ",".join(map(str, codes))).rows == EXPECTED


def test_scores_for_the_mover_need_their_option(tmp_path):
    assert_refused(attempt(tmp_path, lines(movers_score)), "--scoresFor")
    assert_refused(attempt(tmp_path, lines(), "--scoresFor", "mover"), "--scoresFor")
    assert convert(tmp_path, lines(movers_score), "--keepAll", "--scoresFor", "mover").rows == EXPECTED


def test_results_can_be_the_movers_too(tmp_path):
    flags = "--keepAll", "--scoresFor", "mover", "--resultsFor", "mover"
    assert convert(tmp_path, lines(movers_score, movers_result), *flags).rows == EXPECTED


def test_the_summary_tells_how_well_scores_predict_results(tmp_path):
    report = convert(tmp_path, lines(), "--keepAll").report
    for colour, turn in (("White", True), ("Black", False)):
        decisive = [ply for ply in PLIES if ply.board.turn == turn and ply.points != 0.5]
        share = np.mean([(ply.score > 0) == (ply.points == 1) for ply in decisive])
        found = float(report[f"scores that favour the winner, {colour} to move"].rstrip("%"))
        assert found == pytest.approx(100 * share, abs=2)  # it looks at a sample
    errors = [1 / (1 + 10 ** (-ply.score / 400)) - ply.points for ply in PLIES]
    rmse = float(report["RMSE of the results against the scores of bullet text"])
    assert rmse == pytest.approx(np.sqrt(np.mean(np.square(errors))), abs=1e-3)


def test_a_table_without_a_header_needs_its_columns(tmp_path):
    text = lines(layout="7,{2},{0},{1}\n")
    assert_refused(attempt(tmp_path, text), "--columns")
    assert convert(tmp_path, text, "--keepAll", "--columns", "id,result,fen,score").rows == EXPECTED


@pytest.mark.parametrize("weight", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    ("text", "target"),
    [(f'{FEN} c9 "1-0";\n', 1), (f"{FEN} [0.5]\n", 0.5), (f"fen,eval\n{FEN},400\n", 10 / 11)],
    ids=["epd", "book", "csv"],
)
def test_one_label_alone_is_the_target_whatever_lambda_is(tmp_path, text, target, weight):
    convert(tmp_path, text)
    records = np.fromfile(tmp_path / "out.dat", np.int64).reshape(-1, 4)
    assert abs(as_fields(records)["score"]) < 32000, "or it would be skipped"
    assert make_examples(records, DEFAULT_PRESET, Labelling(weight)).targets == pytest.approx([target])


@pytest.mark.parametrize(
    ("comment", "score"),
    [
        ("+0.35/12 0.1s", 35),
        ("-35/9", -35),
        ("(Nf3) -1.20/15 3", -120),
        ("+0,35/12", 35),
        ("+0.35/12/20 5041", 35),
        ("+0.\n35/12", 35),
        ("-M3/20", -31995),
        ("d=20, sd=31, wv=-0.35, R50=49", -35),
        ("[%eval -35,12]", -35),
        ("[%eval 0.35] [%clk 0:01:00]", 35),
        ("[%eval #2]", 31997),
    ],
)
def test_the_forms_of_a_score(comment, score):
    assert [[each.value for each in found] for found in scores_in([f"{{{comment}}}"] * 2)] == [[score]] * 2


@pytest.mark.parametrize("comment", ["book", "0.031s", "[%clk 0:01:00]", "White resigns, 0-1", "1/2-1/2"])
def test_other_comments_are_no_scores(comment):
    assert scores_in([f"{{{comment}}}"] * 2) == [[], []] and not looks_like_a_score(f"{{{comment}}}")


def test_scores_that_are_not_understood_are_counted_and_quoted(tmp_path):
    some, most = (game_with(["+0.10/5"] * good + ["score: 31 at depth 5"] * (8 - good)) for good in (6, 2))
    assert_warned(attempt(tmp_path, some), "2 of 8", "score: 31 at depth 5")
    assert_refused(attempt(tmp_path, most), "6 of 8", "score: 31 at depth 5")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (game_with(["+0.10/5"] * 2) + game_with(["book"] * 8) * 30, "have a score"),
        (f"{FEN} | 32002 | 0.5\n" * 200 + f"{FEN} | 5 | 0.5\n", "placeholder score"),
        (f"{FEN} | 5 | 0.5\n" + "# nothing\n" * 10_000, "give only 1 positions"),
    ],
    ids=["unscored", "dropped", "padded"],
)
def test_a_file_that_gives_few_positions_is_refused_with_the_cause(tmp_path, text, cause):
    assert_refused(attempt(tmp_path, text), cause, "--allowFew")
    assert not (tmp_path / "out.dat").exists()
    assert cause in convert(tmp_path, text, "--allowFew").warnings[-1]
