import pytest

pytest.importorskip("chess", reason="python-chess is not installed; the extra pgn has it")

from cudatrainer.dataset.importers.lines import BLOCK_BYTES, MAX_LINE
from tests.dataset.importers.converting import attempt, convert
from tests.dataset.importers.games import expected_row, plies_of, random_games
from tests.dataset.importers.writers import WRITERS
from tests.support import assert_refused

GAMES = random_games(4, 4, plies=20)
BOARD = "r3k2r/8/8/3pP3/8/8/8/R3K2R"
FEN = f"{BOARD} w KQkq d6 3 40"
GOOD = f"{FEN} [1.0] 25\n"
AS_SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n\n"),
    "spaces": lambda text: "  " + text.replace(" ", " \t ").replace("\n", "  \n "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "header": lambda text: "fen result score\n" + text,
    "comment": lambda text: "# made on 1/2/2026\n" + text,
    "no final newline": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("name", ["caissa-text", "bullet-text", "plain", "pgn"])
@pytest.mark.parametrize("way", AS_SAVED)
def test_text_as_people_save_it_gives_the_same_records(tmp_path, name, way):
    converted = convert(tmp_path, AS_SAVED[way](WRITERS[name](GAMES).decode()), "--keepAll")
    assert (converted.rows, converted.warnings) == (list(map(expected_row, plies_of(GAMES))), [])


@pytest.mark.parametrize("layout", ["{} [{}] -7", "{} [ {} ]-7", "{} | -7 | {}", "{}|-7.0|[{}]", "{} | -7 | {} | "])
def test_every_spelling_of_a_result(tmp_path, layout):
    spellings = {1: "1.0 1 1-0 1.000000", 0: "0.5 1/2 1/2-1/2 0,5 \xbd-\xbd", 2: "0.0 0 0-1"}
    pairs = [(code, text) for code, texts in spellings.items() for text in texts.split()]
    converted = convert(tmp_path, "".join(layout.format(FEN, text) + "\n" for _, text in pairs))
    assert converted.rows == [f"{FEN}\t-7\t{code}\t255" for code, _ in pairs]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("w KQkq d6", "w KQkq d6 0 54"),
        ("w", "w - - 0 54"),
        ("w Kq - 7", "w Kq - 7 54"),
        ("w HAa - 300 70000", "w KQq - 127 65535"),
    ],
)
def test_missing_and_unusual_fields_of_a_fen(tmp_path, given, stored):
    assert convert(tmp_path, f"{BOARD} {given} [1] +25").rows == [f"{BOARD} {stored}\t25\t1\t255"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD.replace("3pP3", "3pP4"), "board"),
        (GOOD.replace("/8/R", "/R"), "board"),
        (GOOD.replace("3pP3", "3pK3"), "king"),
        (GOOD.replace("8/8/8", "PPPPPPPP/pppppppp/PPPPPPPP").replace("/8/", "/pppppppp/"), "over 32"),
        (GOOD.replace(" w ", " white "), "side to move"),
        (GOOD.replace("KQkq", "KX"), "castling"),
        (GOOD.replace("d6", "d3"), "en passant"),
        (GOOD.replace(" 3 ", " -3 "), "counters"),
        (GOOD.replace("1.0", "2"), "result"),
        (GOOD.replace("1.0]", "1.0"), "result"),
        (GOOD.replace("25", "0.25"), "score"),
        (GOOD.replace("25", "1.000"), "score"),
        (GOOD.replace("25", "1,250"), "score"),
        (GOOD.replace("25", "32768"), "score"),
        (GOOD.replace("25", "9" * 30), "score"),
        (GOOD.replace("25", ""), "score"),
        (GOOD.replace("25", "1 250"), "neither"),
        (f"{FEN} | 1.0 | 25\n", "result"),
        (f"{FEN}\n", "neither"),
        pytest.param(GOOD.replace("25", "25" + " " * MAX_LINE), "over 1 MiB", id="long"),
        pytest.param("x" * 3 * MAX_LINE + "\n", "over 1 MiB", id="longer"),
    ],
)
def test_a_bad_line_is_named_and_skipped(tmp_path, line, cause):
    converted = convert(tmp_path, GOOD + "\n" + line + GOOD)
    assert converted.rows == [f"{FEN}\t25\t1\t255"] * 2
    assert len(converted.warnings) == 1 and "line 3: " in converted.warnings[0] and cause in converted.warnings[0]


@pytest.mark.parametrize(("encoding", "stray"), [("utf-8", b"\xe9\x81\x90\xff"), ("utf-16", b"\0\xd8")])
def test_a_stray_byte_costs_only_its_line(tmp_path, encoding, stray):
    content = (GOOD.replace("1.0", "\xbd") * 3).encode(encoding)
    assert len(convert(tmp_path, content[:20] + stray + content[20:]).rows) == 2


def test_lines_are_counted_across_blocks_even_if_one_splits_a_crlf(tmp_path):
    text = GOOD.rstrip().ljust(BLOCK_BYTES - 1) + "\r\n" + GOOD + "oops\n"
    assert "line 3: " in convert(tmp_path, text).warnings[0]


@pytest.mark.parametrize("layout", ["{},25,1", "{}\t25\t1", "1 | 25 | {}"])
def test_a_table_of_another_layout_is_not_guessed(tmp_path, layout):
    assert_refused(attempt(tmp_path, layout.format(FEN) + "\n"), "hold FENs", "for White")


def test_a_mostly_bad_file_is_refused_after_a_few_warnings(tmp_path):
    outcome = attempt(tmp_path, GOOD + "oops\n" * 500)
    assert_refused(outcome, "500 of 501 lines", "line 2")
    assert len(outcome.err.splitlines()) == 21


def test_a_result_that_may_have_lost_its_fraction_is_pointed_out(tmp_path):
    assert "line 2 " in convert(tmp_path, f"{FEN} | 1 | 0.5\n{FEN} | 1 | 0").warnings[0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (f"fen {FEN}\nresult 1\ne\n", "no score"),
        (f"fen {FEN}\nscore 1\nresult 2\ne\n", "'2'"),
        (f"fen {FEN}\nscore 1\nresult 1\nmove e9e4\ne\n", "'e9e4'"),
        (f"fen {FEN}\nscore x\nresult 1\ne\n", "score"),
        (f"fen {FEN}\nscore 1\nresult 1\n", "no line `e`"),
    ],
)
def test_a_bad_plain_record_borrows_nothing_from_its_neighbours(tmp_path, record, cause):
    good = f"fen {BOARD} b - -\nresult -1\nother key\nply 41\nscore 9\ne\n"
    converted = convert(tmp_path, good + record + good)
    assert converted.rows == ["r3k2r/8/8/8/3Pp3/8/8/R3K2R w - - 0 21\t9\t2\t255"] * 2
    assert len(converted.warnings) == 1 and "line 7: " in converted.warnings[0] and cause in converted.warnings[0]


def test_dummy_move_numbers_are_pointed_out_and_can_be_replaced(tmp_path):
    text = f"{BOARD} w - - 0 1 | 5 | 1.0\n" * 100
    assert "--estimateMoveNumbers" in convert(tmp_path, text).warnings[0]
    converted = convert(tmp_path, text, "--estimateMoveNumbers")
    assert (set(converted.rows), converted.warnings) == ({f"{BOARD} w - - 0 54\t5\t1\t255"}, [])
