"""Tables whose cells are separated by spaces."""

import pytest

from tests.dataset.importers.converting import attempt, convert
from tests.support import assert_refused

ROWS = [
    ("rnbqkb1r/ppppp1pp/8/3n1p2/1P1PP3/5P2/P1P3PP/RNBQKBNR w KQkq -", "1 5", 704, "1.0"),
    ("r3k2r/8/8/3pP3/8/8/8/R3K2R w - -", "0 40", 0, "0.5"),
    ("r3k2r/8/8/3pP3/8/8/8/4K2R w - -", "3 41", -487, "0.0"),
]
EXPECTED = [
    f"{fen} {counters}\t{score}\t{code}" for (fen, counters, score, _), code in zip(ROWS, (1, 0, 2), strict=True)
]


def text_of(layout):
    return "".join(layout.format(*row) + "\n" for row in ROWS)


def rows_of(folder, text, *flags):
    converted = convert(folder, text, "--keepAll", *flags, name="data.txt")
    return [row.rpartition("\t")[0] for row in converted.rows], converted.warnings


@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        ("{0} {1} {2} {3}", "fen,score,result"),
        ("{0} {1} {3} {2}", "fen,result,score"),
        ('"{0} {1}"   {3}  {2} # a remark', "fen,result,score"),
        ("{0} {1}\t{2} {3}", "fen,score,result"),
    ],
)
def test_the_labels_are_read_in_either_order(tmp_path, layout, columns):
    assert rows_of(tmp_path, text_of(layout)) == (EXPECTED, [])
    assert rows_of(tmp_path, text_of(layout), "--columns", columns) == (EXPECTED, [])


def test_other_orders_are_read_by_their_header_or_columns(tmp_path):
    text = text_of("{3} {0} {1} {2}")
    assert rows_of(tmp_path, f"# wdl fen eval\n{text}") == (EXPECTED, [])
    assert rows_of(tmp_path, text_of("7 {3} {0} {1} {2}"), "--columns", "id,result,fen,score") == (EXPECTED, [])


def test_a_fen_may_lack_its_counters(tmp_path):
    assert rows_of(tmp_path, text_of("{0} {2} {3}")) == rows_of(tmp_path, text_of("{0} | {2} | {3}"))


@pytest.mark.parametrize("layout", ["{0} 0 37", "{0} {1} 0 1", "{0} {1} {2} 25"])
def test_labels_are_not_guessed(tmp_path, layout):
    assert_refused(attempt(tmp_path, text_of(layout)), "--columns")


@pytest.mark.parametrize("rest", ["0 1", "0 1 704"])
def test_counters_do_not_stand_in_for_lost_labels(tmp_path, rest):
    rows, (warning,) = rows_of(tmp_path, f"{ROWS[0][0]} {rest}\n" + text_of("{0} {1} {3} {2}"))
    assert rows == EXPECTED and "line 1: skipping" in warning


def test_words_around_another_header_do_not_replace_it(tmp_path):
    text = "FEN position evaluation\nfen,result,score\n# fen score result\n" + text_of("{0} {1},{3},{2}")
    assert rows_of(tmp_path, text) == (EXPECTED, [])
