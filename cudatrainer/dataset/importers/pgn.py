"""PGN with scores in its comments.

python-chess reads the positions and the moves. The text is split here, because its game reader passes over what it
does not understand (it takes a figurine knight's move for a pawn's), knows no line numbers and has no size limit.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import chess
import chess.pgn
import numpy as np

from cudatrainer.board.fen import NO_EN_PASSANT
from cudatrainer.board.moves import Move
from cudatrainer.board.records import BLACK_WINS, DRAW, UNKNOWN, WHITE_WINS
from cudatrainer.dataset.importers.catalogue import Dialect
from cudatrainer.dataset.importers.comments import DECIMAL_COMMA, looks_like_a_score, scores_in
from cudatrainer.dataset.importers.entries import (
    ENTRY,
    KEPT,
    NO_MOVE_NUMBER,
    NO_RESULT,
    NOISY_MOVE,
    Entries,
    castling_rights,
    inner_rooks,
    move_code,
)
from cudatrainer.dataset.importers.lines import read_blocks
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally
from cudatrainer.errors import TrainerError

MAX_GAME = 1 << 20  # characters
RESULTS = {"1-0": WHITE_WINS, "0-1": BLACK_WINS, "1/2-1/2": DRAW, "1/2": DRAW, "*": UNKNOWN}
TAG = re.compile(r'\s*\[\s*(\w+)\s*["\u201c](.*?)["\u201d]\s*\]')
TAG_END = re.compile(r'["\u201d]\s*\]')
TOKEN = re.compile(r"\{[^}]*\}?|;.*|[()]|[^\s{;()]+")
DECORATION = re.compile(r"^[0-9]*[.\u2026]+|^[0-9]+$|\$[0-9]+|(?<![!?])[!?]+$|e\.p\.$|^(\+/?-|-/?\+|=|\+/?=|=/?\+)$")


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
            self._keep("\n".join(map(str.strip, self.comment)))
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


def split_games(source: Source, tally: Tally) -> Iterator[Game]:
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


def first_board(tags: dict[str, str]) -> chess.Board:
    headers = chess.pgn.Headers({}, **{name: tags[name] for name in ("FEN", "Variant") if name in tags})
    board = headers.board()
    if type(board) is not chess.Board:
        raise ValueError(f"{tags['Variant']} is not chess")
    if board.status() & ~(chess.STATUS_BAD_CASTLING_RIGHTS | chess.STATUS_INVALID_EP_SQUARE):
        raise ValueError("its FEN is not a legal position")
    return board


def legal_move(board: chess.Board, text: str) -> chess.Move:
    with suppress(ValueError):
        if move := board.parse_san(text):
            return move
    raise ValueError(f"{text[:20]!r} is not a legal move at move {board.fullmove_number}")


def entry_fields(board: chess.Board) -> dict[str, int | None]:
    """Without a score, a result or a move."""
    planes = board.knights | board.rooks | board.kings, board.bishops | board.rooks, board.queens | board.kings
    words = (word - (word >> 63 << 64) for word in (board.occupied, *planes, board.occupied_co[chess.BLACK]))
    rooks = board.clean_castling_rights()
    file = board.ep_square % 8 if board.ep_square and board.has_legal_en_passant() else NO_EN_PASSANT
    counters = min(board.fullmove_number, 0xFFFF), min(board.halfmove_clock, 0xFFFF)
    state = board.turn == chess.BLACK, castling_rights.py_func(rooks), file
    values = *words, None, *counters, *state, UNKNOWN, UNKNOWN, 0, KEPT, 0, 0, inner_rooks.py_func(rooks)
    return dict(zip(ENTRY.names or (), values, strict=True))


def move_fields(board: chess.Board, move: chess.Move) -> dict[str, int]:
    target, castles = move.to_square, board.is_castling(move)
    if castles and not board.rooks >> target & 1:  # in standard chess, python-chess names the king's square
        target = target & 56 | 7 * (target > move.from_square)
    code = move_code.py_func(Move(move.from_square, target, (move.promotion or chess.PAWN) - chess.PAWN, castles))
    return {"move": code, "drop": NOISY_MOVE * bool(move.promotion or board.is_capture(move))}


def _entries(game: Game, unread: list[str]) -> Entries:
    """Adds to `unread` the comments that look like the score which their move lacks."""
    if game.size > MAX_GAME:
        raise ValueError(f"it is over {MAX_GAME >> 20} MiB long")
    if not game.ending:
        raise ValueError("its moves do not end with a result")
    results = {RESULTS[game.ending], RESULTS.get(game.tags.get("Result", "*"), UNKNOWN)} - {UNKNOWN}
    if len(results) > 1:
        raise ValueError(f"it ends with {game.ending}, but its Result tag says {game.tags['Result']}")
    board = first_board(game.tags)
    positions = [entry_fields(board)]
    scores = iter(scores_in([token for token in game.tokens if token[0] == "{"]))
    doubtful: dict[int, str] = {}  # by ply
    scored = {0}
    for token in game.tokens:
        if token[0] == "{":
            ply, found = len(positions) - 1, next(scores)
            for score in (each for each in found if ply or each.is_after_the_move):
                position = positions[ply if score.is_after_the_move else ply - 1]
                position["score"] = -score.value if score.is_movers and position["black_to_move"] else score.value
                position["was_movers"] = score.is_movers
                scored.add(ply)
            if not found and looks_like_a_score(token):
                doubtful[ply] = token
        elif text := DECORATION.sub("", token):
            move = legal_move(board, text)
            positions[-1].update(move_fields(board, move))
            board.push(move)
            positions.append(entry_fields(board))
    unread += [comment for ply, comment in doubtful.items() if ply not in scored]
    entries = np.array([tuple(fields.values()) for fields in positions if fields["score"] is not None], ENTRY)
    if 0 < len(game.tags.get("FEN", "").split()) < 6:
        entries["fullmove"] = NO_MOVE_NUMBER
    if results:
        entries["result"] = results.pop()
    else:
        entries["drop"] = NO_RESULT
    return entries


def _quoted(comment: str) -> str:
    return repr(" ".join(comment[:100].split()))


def read(source: Source, tally: Tally, _: Dialect) -> Iterator[Entries]:
    unscored_games = scores = plies = unread = 0
    example = ""
    for game in split_games(source, tally):
        if comma := next(filter(DECIMAL_COMMA.search, game.tokens), None):
            raise TrainerError(
                f"{source.path}, line {game.line}: {_quoted(comma)} seems to have a decimal comma, but a comma there "
                "stands between centipawns and a depth; replace such commas with points"
            )
        comments: list[str] = []
        try:
            entries = _entries(game, comments)
        except ValueError as error:
            tally.reject(f"line {game.line}", str(error)[:160])
            continue
        tally.good += 1
        unscored_games, scores, unread = (
            unscored_games + (not len(entries)),
            scores + len(entries),
            unread + len(comments),
        )
        plies += sum(token[0] != "{" and token[-1] != "." for token in game.tokens)
        example = example or next((f"{_quoted(each)} in the game at line {game.line}" for each in comments), "")
        yield entries
    if unread:
        problem = (
            f"{unread:,} of {unread + scores:,} comments that look like scores are not understood, such as {example}"
        )
        if unread > scores:
            raise TrainerError(f"{source.path}: {problem}")
        tally.remark(problem)
    if unscored_games:
        tally.remark(f"{unscored_games:,} of {tally.good:,} games have no scores in their comments")
    tally.unlabelled = max(plies - scores, 0)
