import gzip
import lzma
import zipfile

import pytest

pytest.importorskip("chess")

from cudatrainer.errors import TrainerError
from cudatrainer.experiments import books
from cudatrainer.experiments.openings import from_book

FEN = "6k1/5ppp/8/8/8/8/8/R3K3 w Q - 0 1"
LINES = ["d2d4 d7d5", "e2e4 e7e5"]
PGN = b"1. e4 e5 *\n\n1. d4 d5 *\n"


def lines_of(path):
    return sorted(" ".join(move.uci() for move in board.move_stack) for board in from_book(path, 9, 1))


@pytest.mark.parametrize(
    "text",
    [
        '[Event "?"]\n\n1. e4 e5\n\n[Event "?"]\n\n1. d4 d5',
        '[Event "1. e4 {"]\n\n{or 1. c4} 1. e4 e5\n\n[Event "?"]\n\n1. d4 d5 ; 1. e4',
        "1. e4 e5\n\n1. d4 d5\n",
        "1.e4 ( 1. c4 ) 1. ... e5\n1.d4\n\nd5",
        "1. e4 e5 1-0\n1. d4 d5",
        "e4 e5\nd2d4 d7d5\n",
    ],
)
def test_games_need_no_result_and_no_tags(tmp_path, warnings, text):
    (path := tmp_path / "book.pgn").write_text(text)
    assert (lines_of(path), warnings) == (LINES, [])


@pytest.mark.parametrize("opening", ["{", "("])
def test_a_bracket_that_would_swallow_games_is_refused(tmp_path, opening):
    (path := tmp_path / "book.pgn").write_text(f"1. e4 {opening} e5\n1. d4 d5\n")
    with pytest.raises(TrainerError, match="comment or a variation"):
        lines_of(path)


def test_packed_books(tmp_path):
    (tmp_path / "book.pgn.xz").write_bytes(lzma.compress(PGN))
    assert lines_of(tmp_path / "book.pgn.xz") == LINES
    (tmp_path / "book.epd.gz").write_bytes(gzip.compress(FEN.encode()))
    assert [board.fen() for board in from_book(tmp_path / "book.epd.gz", 9, 1)] == [FEN]
    with zipfile.ZipFile(tmp_path / "book.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"LICENSE": "free", "__MACOSX/._a.pgn": "\0", "a.pgn": PGN, "more/b.epd": FEN}.items():
            archive.writestr(name, content)
    assert lines_of(tmp_path / "book.zip") == ["", *LINES]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("book.zip", b"PK\3\4 and no more", "cannot unpack"),
        ("book.pgn.gz", gzip.compress(PGN)[:-12], "cut short"),
        ("book.pgn.gz", gzip.compress(100 * PGN), "too large"),
    ],
    ids=["damaged", "cut", "large"],
)
def test_a_packed_book_that_cannot_be_read_whole_is_refused(tmp_path, monkeypatch, name, content, words):
    monkeypatch.setattr(books, "MAX_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TrainerError, match=words):
        lines_of(tmp_path / name)
