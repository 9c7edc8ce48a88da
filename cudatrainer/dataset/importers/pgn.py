"""PGN with scores in its comments.

python-chess reads the positions and the moves. The text is split here, because its game reader passes over what it
does not understand (it takes a figurine knight's move for a pawn's), knows no line numbers and has no size limit.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import chess
import chess.pgn
import numpy as np

from cudatrainer.board.fen import NO_EN_PASSANT
from cudatrainer.board.records import BLACK_WINS, DRAW, NOT_A_SCORE, UNKNOWN, WHITE_WINS
from cudatrainer.dataset.importers.entries import ENTRY, NO_MOVE_NUMBER, NO_RESULT, NOISY_MOVE, Entries
from cudatrainer.dataset.importers.lines import read_blocks
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally

MAX_GAME = 1 << 20  # characters
RESULTS = {"1-0": WHITE_WINS, "0-1": BLACK_WINS, "1/2-1/2": DRAW, "1/2": DRAW, "*": UNKNOWN}
TAG = re.compile(r'\s*\[\s*(\w+)\s*["\u201c](.*?)["\u201d]\s*\]')
TAG_END = re.compile(r'["\u201d]\s*\]')
TOKEN = re.compile(r"\{[^}]*\}?|;.*|[()]|[^\s{;()]+")
DECORATION = re.compile(r"^[0-9]*[.\u2026]+|^[0-9]+$|\$[0-9]+|(?<![!?])[!?]+$|e\.p\.$|^(\+/?-|-/?\+|=|\+/?=|=/?\+)$")
# A bare number could be a time or prose, so a score needs a depth after it, or else a sign.
# Without a fraction it could be centipawns, or the 1/2 of a draw.
WITH_DEPTH = re.compile(
    r"\{\s*(?P<sign>[+-]?)(?P<mate>M|(?=[0-9]+[.,]|0/))(?P<size>[0-9]{1,9}([.,][0-9]+)?)/[0-9]+(?=[\s,;}])"
)
WITHOUT_DEPTH = re.compile(
    r"\{\s*(?P<sign>[+-]|(?=0\.00|M))(?P<mate>M|(?=[0-9]+\.))(?P<size>[0-9]{1,9}(\.[0-9]+)?)(?=[\s,;}])"
)
EVAL = re.compile(r"\[%eval\s+(?P<mate>#?)(?P<sign>[+-]?)(?P<size>[0-9]{1,9}(\.[0-9]+)?)(,[0-9]+)?\s*\]")


@dataclass
class Game:
    line: int
    tags: dict[str, str] = field(default_factory=dict)
    tokens: list[str] = field(default_factory=list)  # the main line's moves and comments
    ending: str = ""
    size: int = 0
    depth: int = 0  # of variations
    comment: list[str] = field(default_factory=list)  # the lines of one that is still open

    def _keep(self, token: str) -> None:
        if not self.depth and self.size <= MAX_GAME:
            self.tokens.append(token)

    def add(self, line: str, at: int) -> int:
        """Takes the movetext from `at` on. Returns where the game ends, or the line."""
        if self.comment:
            closing = line.find("}", at)
            if self.size <= MAX_GAME:
                self.comment.append(line[at:] if closing < 0 else line[at : closing + 1])
            if closing < 0:
                return len(line)
            self._keep(" ".join(self.comment))
            at, self.comment = closing + 1, []
        for found in TOKEN.finditer(line, at):
            token = found[0]
            if token[0] == "{" and token[-1] != "}":
                self.comment = [token]
            elif token == "(" or (token == ")" and self.depth):
                self.depth += 1 if token == "(" else -1
            elif token in RESULTS and not self.depth:
                self.ending = token
                return found.end()
            else:
                self._keep("{" + token[1:] + "}" if token[0] == ";" else token)
        return len(line)


def _split_games(source: Source, tally: Tally) -> Iterator[Game]:
    """A line may hold thousands of tags or games, so it is never sliced, and never searched twice to its end."""
    game: Game | None = None
    for first, text in read_blocks(source, tally):
        for number, line in enumerate(text.split("\n"), first):
            at, end = 0, len(line.rstrip(" \t\x1a"))
            tags_end = max((found.end() for found in TAG_END.finditer(line)), default=0)
            while at < end and (line[at] not in "%#" or (game and game.comment)):
                tag = TAG.match(line, at, tags_end)
                if tag and game and (game.tokens or game.comment or game.depth or tag[1] == "Event" in game.tags):
                    if game.tags or "1" in "".join(token[0] for token in game.tokens):  # else a title, not a game
                        yield game
                    game = None
                game = game or Game(number)
                if tag and game.size <= MAX_GAME:
                    game.tags[tag[1]] = tag[2].strip()
                following = tag.end() if tag else game.add(line, at)
                game.size, at = game.size + following - at, following
                if game.ending:
                    yield game
                    game = None
    if game and (game.tags or any(token[0] != "{" for token in game.tokens)):
        tally.cut(f"in the game at line {game.line}")


def _score(found: re.Match[str]) -> int:
    size = float(found["size"].replace(",", "."))
    units = NOT_A_SCORE - 2 * min(max(int(size), 1), 500) + 1 if found["mate"] else int(100 * size + 0.5)
    return min(units, NOT_A_SCORE - 1) * (-1 if found["sign"] == "-" else 1)


def _first_board(tags: dict[str, str]) -> chess.Board:
    headers = chess.pgn.Headers({}, **{name: tags[name] for name in ("FEN", "Variant") if name in tags})
    board = headers.board()
    if type(board) is not chess.Board:
        raise ValueError(f"{tags['Variant']} is not chess")
    if board.status() & ~(chess.STATUS_BAD_CASTLING_RIGHTS | chess.STATUS_INVALID_EP_SQUARE):
        raise ValueError("its FEN is not a legal position")
    return board


def _unlabelled(board: chess.Board) -> dict[str, int | None]:
    planes = board.knights | board.rooks | board.kings, board.bishops | board.rooks, board.queens | board.kings
    words = (word - (word >> 63 << 64) for word in (board.occupied, *planes, board.occupied_co[chess.BLACK]))
    rights = 0
    if board.castling_rights:
        for shift, colour in ((0, chess.WHITE), (2, chess.BLACK)):
            sides = board.has_kingside_castling_rights(colour) + 2 * board.has_queenside_castling_rights(colour)
            rights |= sides << shift
    file = board.ep_square % 8 if board.ep_square and board.has_legal_en_passant() else NO_EN_PASSANT
    counters = min(board.fullmove_number, 0xFFFF), min(board.halfmove_clock, 0xFFFF)
    values = *words, None, *counters, board.turn == chess.BLACK, rights, file, UNKNOWN, UNKNOWN, 0
    return dict(zip(ENTRY.names or (), values, strict=True))


def _entries(game: Game) -> Entries:
    if game.size > MAX_GAME:
        raise ValueError(f"it is over {MAX_GAME >> 20} MiB long")
    if not game.ending:
        raise ValueError("its moves do not end with a result")
    results = {RESULTS[game.ending], RESULTS.get(game.tags.get("Result", "*"), UNKNOWN)} - {UNKNOWN}
    if len(results) > 1:
        raise ValueError(f"it ends with {game.ending}, but its Result tag says {game.tags['Result']}")
    board = _first_board(game.tags)
    positions = [_unlabelled(board)]
    for token in game.tokens:
        if token[0] == "{":
            if found := EVAL.search(token):
                positions[-1]["score"] = _score(found)
            if len(positions) > 1 and (found := WITH_DEPTH.match(token) or WITHOUT_DEPTH.match(token)):
                positions[-2]["score"] = _score(found) * (-1 if positions[-2]["black_to_move"] else 1)
        elif text := DECORATION.sub("", token):
            try:
                move = board.parse_san(text)
            except ValueError:
                move = chess.Move.null()
            if not move:
                raise ValueError(f"{text[:20]!r} is not a legal move at move {board.fullmove_number}")
            positions[-1]["drop"] = NOISY_MOVE * bool(move.promotion or board.is_capture(move))
            board.push(move)
            positions.append(_unlabelled(board))
    entries = np.array([tuple(fields.values()) for fields in positions if fields["score"] is not None], ENTRY)
    if 0 < len(game.tags.get("FEN", "").split()) < 6:
        entries["fullmove"] = NO_MOVE_NUMBER
    if results:
        entries["result"] = results.pop()
    else:
        entries["drop"] = NO_RESULT
    return entries


def read(source: Source, tally: Tally) -> Iterator[Entries]:
    unscored = 0
    for game in _split_games(source, tally):
        try:
            entries = _entries(game)
        except ValueError as error:
            tally.reject(f"line {game.line}", str(error)[:160])
            continue
        tally.good += 1
        unscored += not len(entries)
        yield entries
    if unscored:
        tally.remark(f"{unscored:,} of {tally.good:,} games have no scores in their comments")
