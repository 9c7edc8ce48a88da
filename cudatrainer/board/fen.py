"""FENs to records and back."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cudatrainer.board.records import RECORD, UNKNOWN, Records, as_words
from cudatrainer.errors import TrainerError
from cudatrainer.support.text import read_text, respelled
from kernels.spec import MAX_PIECES

LETTERS = "PNBRQK??pnbrqk"
CASTLING = "KQkq"
NO_EN_PASSANT = 15
HEADING = re.compile(r"(?i)(?<![a-z])(fens?|positions?)(?![a-z])")
EPD_OPERATIONS = re.compile(r"(?<=[-0-9]) +(?![a-h][36]\b)[a-z]\w{1,14}( [^;]{0,255})?;.*")


def _parse_board(placement: str) -> dict[int, int]:
    """Piece codes by square."""
    ranks = placement.split("/")
    if len(ranks) != 8:
        raise ValueError(f"the board has {len(ranks)} ranks, not 8")
    board: dict[int, int] = {}
    for rank, text in zip(range(7, -1, -1), ranks, strict=True):
        if stray := re.search("[^1-8PNBRQKpnbrqk]", text):
            raise ValueError(f"{stray[0]!r} is not a piece")
        squares = re.sub("[1-8]", lambda run: "." * int(run[0]), text)
        if len(squares) != 8:
            raise ValueError(f"rank {rank + 1} has {len(squares)} squares")
        board |= {8 * rank + file: LETTERS.index(c) for file, c in enumerate(squares) if c != "."}
    if placement.count("K") != 1 or placement.count("k") != 1:
        raise ValueError("each side needs one king")
    if len(board) > MAX_PIECES:
        raise ValueError(f"it has {len(board)} pieces")
    return board


def _parse(fen: str) -> tuple:
    fields = fen.split()
    if not 2 <= len(fields) <= 6:
        raise ValueError("it needs a board and a side to move, and has at most 6 fields")
    placement, side, castling, en_passant, clock, fullmove = fields + ["-", "-", "0", "1"][len(fields) - 2 :]
    board = _parse_board(placement)
    for name, value, pattern in (
        ("side to move", side, "[wb]"),
        ("castling field", castling, "-|[KQkqA-Ha-h]{1,4}"),
        ("en passant square", en_passant, "-|[a-h][36]"),
        ("halfmove clock", clock, "[0-9]{1,5}"),
        ("move number", fullmove, "[0-9]{1,5}"),
    ):
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is no {name}")
    codes = [board[square] for square in sorted(board)] + [0] * (MAX_PIECES - len(board))
    # The network ignores castling, so Chess960's file letters are accepted and dropped.
    rights = sum(1 << bit for bit, letter in enumerate(CASTLING) if letter in castling)
    file = NO_EN_PASSANT if en_passant == "-" else ord(en_passant[0]) - ord("a")
    return (
        sum(1 << square for square in board),
        min(int(fullmove), 0xFFFF),
        (side == "b") | min(int(clock), 127) << 1,
        rights | file << 4,
        [low | high << 4 for low, high in zip(codes[::2], codes[1::2], strict=True)],
        0,
        UNKNOWN,
        UNKNOWN,
    )


def parse_fens(fens: Iterable[str]) -> Records:
    """Records without a score or a result, and with the side to move as given."""
    parsed = []
    for fen in fens:
        try:
            parsed.append(_parse(fen))
        except ValueError as error:
            raise TrainerError(f"{fen[:120]!r} is not a FEN: {error}") from None
    return as_words(np.array(parsed, RECORD))


def _likely_fen(line: str) -> str:
    """The first column that looks like a board, which a date or a result does not; or else the first with text."""
    cells = [text for cell in re.split("[\t,;|]", EPD_OPERATIONS.sub("", line)) if (text := cell.strip(' "'))]
    return next((cell for cell in cells if cell.count("/") > 2), cells[0] if cells else "")


def read_fen_list(path: Path) -> list[str]:
    return fens_in(read_text(path), path)


def fens_in(text: str, path: Path) -> list[str]:
    """A FEN or EPD a line. Blank lines, # comments, other columns and a header with titles above are passed over."""
    lines = respelled(text).split("\n")
    preamble = itertools.takewhile(lambda line: line.count("/") <= 2, lines)
    header = max((number for number, line in enumerate(preamble, 1) if HEADING.search(line)), default=0)
    fens = []
    for number, line in enumerate(lines[header:], header + 1):
        if line.lstrip(' \t"').startswith(("#", "```")) or not (fen := _likely_fen(line)):
            continue
        try:
            parse_fens([fen])
        except TrainerError as error:
            raise TrainerError(f"{path}, line {number}: {error}") from None
        fens.append(fen)
    if not fens:
        raise TrainerError(f"{path}: the file holds no FENs")
    return fens


def format_fen(record: np.void) -> str:
    """The FEN of a valid RECORD."""
    occupied, side_and_clock = int(record["occupied"]), int(record["side_and_clock"])
    codes = iter(code for byte in record["pieces"].tolist() for code in (byte & 15, byte >> 4))
    squares = "".join(LETTERS[next(codes)] if occupied >> square & 1 else "." for square in range(64))
    ranks = "/".join(squares[first : first + 8] for first in range(56, -1, -8))
    placement = re.sub(r"\.+", lambda run: str(len(run[0])), ranks)
    file, rights = divmod(int(record["castling_and_en_passant"]), 16)
    castling = "".join(letter for bit, letter in enumerate(CASTLING) if rights >> bit & 1) or "-"
    black = side_and_clock & 1
    en_passant = "abcdefgh"[file] + "63"[black] if file < 8 else "-"
    return f"{placement} {'wb'[black]} {castling} {en_passant} {side_and_clock >> 1} {record['fullmove']}"
