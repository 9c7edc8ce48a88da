"""Opening books: PGN, or a FEN or EPD a line, also compressed or in an archive."""

import re
import zipfile
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, cast

from cudatrainer.board.fen import fens_in
from cudatrainer.dataset.importers.pgn import split_games
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.dataset.importers.unpacking import PACKED_SUFFIXES, open_input, sources_in
from cudatrainer.errors import TrainerError
from cudatrainer.support.text import MAX_BYTES, decoded, printable, respelled

BOOK_SUFFIXES = ".pgn", ".epd", ".fen"
# Comments are matched only so that nothing is found within them.
GAME_START = re.compile(r"\{[^}]*\}?|;.*|^[%#].*|(?P<tag>\[[^\]\n]*\]?)|(?<!\S)(?P<move>1\.?)(?=\s*[a-hKQRBNO])", re.M)


class Entry(NamedTuple):
    """An opening as text, since a match needs few of a book's millions."""

    path: Path
    place: str
    fen: str | None
    moves: str = ""


def _sources(path: Path) -> Iterator[Source]:
    with open_input(path) as file:
        if path.suffix.lower() != ".zip":
            yield from sources_in(path, file)
            return
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not member.is_dir() and not Path(member.filename).name.startswith("."):
                    name = Path(f"{path}/{printable(member.filename)}")
                    yield from sources_in(name, cast(BufferedReader, archive.open(member)))


def _contents(path: Path) -> list[tuple[Path, bytes]]:
    contents, room = [], MAX_BYTES
    try:
        for source in _sources(path):
            contents.append((source.path, content := source.read(room + 1)))
            if (room := room - len(content)) < 0:
                raise TrainerError(f"{path}: too large for a book (over {MAX_BYTES:,} bytes of text)")
            if source.is_cut:
                raise TrainerError(f"{source.path}: the file is cut short")
    except TrainerError:
        raise
    except Exception as error:  # zipfile passes on the errors of each compression's library
        raise TrainerError(f"{path}: cannot unpack: {error}") from None
    return contents


def _suffix(path: Path) -> str:
    """That of the text within, such as .pgn for book.pgn.gz."""
    return _suffix(Path(path.stem)) if path.suffix.lower() in PACKED_SUFFIXES else path.suffix.lower()


def _with_every_game_ended(text: str) -> str:
    """A book's games need no result, so a game also ends where another first move follows it, and with the file."""
    if not re.search(r"[\[{(]|(?<!\S)[0-9]+[.\s]", text):  # bare moves make an opening a line
        return text.replace("\n", " *\n") + " *"
    has_moves = False

    def mark(found: re.Match[str]) -> str:
        nonlocal has_moves
        ends_a_game = has_moves and found["move"]
        has_moves = bool(found["move"] or (has_moves and not found["tag"]))
        return f"* {found[0]}" if ends_a_game else found[0]

    return GAME_START.sub(mark, text) + "\n*"


def _games(path: Path, text: str) -> Iterator[Entry]:
    tally = Tally(path, "game", is_quiet=True)
    for game in split_games(Source(path, [_with_every_game_ended(respelled(text)).encode()]), tally):
        moves = " ".join(token for token in game.tokens if token[0] != "{")
        if game.comment or game.depth:
            raise TrainerError(f"{path}, line {game.line}: a comment or a variation of this game is never closed")
        if moves or game.tags:
            yield Entry(path, f"line {game.line}", game.tags.get("FEN"), moves)
    if tally.is_cut:
        raise TrainerError(f"{path}: the file ends within a comment or a variation")


def read_book(path: Path) -> list[Entry]:
    """An archive's other files, such as a licence, are passed over if any is named as a book."""
    contents, entries = _contents(path), list[Entry]()
    for name, content in [each for each in contents if _suffix(each[0]) in BOOK_SUFFIXES] or contents:
        text = decoded(content, name)
        if _suffix(name) == ".pgn":
            entries += _games(name, text)
        else:
            entries += (Entry(name, fen, fen) for fen in fens_in(text, name))
    return entries
