"""One game between engines: its clocks, its rules and its adjudication."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import chess
import chess.engine

from cudatrainer.dataset.importers.entries import mate_score
from cudatrainer.experiments.engine import Engine, EngineFault
from cudatrainer.experiments.game_rules import Adjudication, Streak, TimeControl

WINS, DRAWN, UNPLAYED = {chess.WHITE: "1-0", chess.BLACK: "0-1"}, "1/2-1/2", "*"
TIME_MARGIN = 0.1  # seconds by which an answer may be late, since it passes through a pipe and this program
LARGEST_SCORE = 30000  # below the mates


class Ply(NamedTuple):
    move: chess.Move
    info: chess.engine.InfoDict

    @property
    def score(self) -> int | None:
        """White's, as the readers of data have it."""
        if "score" not in self.info:
            return None
        own = self.info["score"].white()
        if (moves := own.mate()) is None:
            return min(max(own.score(mate_score=0), -LARGEST_SCORE), LARGEST_SCORE)
        return mate_score(abs(moves)) * (1 if own > chess.engine.Cp(0) else -1)


class Played(NamedTuple):
    plies: list[Ply]
    result: str
    ending: str
    fault: EngineFault | None = None  # of the loser


def _by_the_rules(board: chess.Board) -> tuple[str, str] | None:
    """The result and its reason. python-chess would also claim a draw that the next move only could bring."""
    if outcome := board.outcome():
        return outcome.result(), outcome.termination.name.lower().replace("_", " ")
    if board.is_fifty_moves() or board.is_repetition():
        return DRAWN, "fifty moves" if board.is_fifty_moves() else "threefold repetition"
    return None


def _recent(scores: list[int | None], streak: Streak, ply: int) -> list[int]:
    """None of them, unless the streak is whole."""
    recent = [score for score in scores[-streak.plies :] if score is not None]
    return recent if len(recent) == streak.plies and ply >= streak.from_ply else []


def _by_the_scores(scores: list[int | None], ply: int, rules: Adjudication) -> tuple[str, str] | None:
    if rules.lopsided is not None and len(scores) == 1 and abs(scores[0] or 0) > rules.lopsided:
        return UNPLAYED, "lopsided"
    win, draw = rules.win, rules.draw
    if win and (recent := _recent(scores, win, ply)) and max(min(recent), -max(recent)) >= max(win.score, 1):
        return WINS[recent[0] > 0], "adjudication"
    if draw and (recent := _recent(scores, draw, ply)) and max(map(abs, recent)) <= draw.score:
        return DRAWN, "adjudication"
    return None


class Clocks:
    def __init__(self, control: TimeControl) -> None:
        self._control = control
        self._left, self._moves = dict.fromkeys(chess.COLORS, control.seconds), dict.fromkeys(chess.COLORS, 0)

    async def search(self, engine: Engine, board: chess.Board, game: object) -> Ply:
        (seconds, increment, moves), side, left = self._control, board.turn, self._left
        limit = chess.engine.Limit(white_clock=left[chess.WHITE], black_clock=left[chess.BLACK])
        limit.white_inc = limit.black_inc = increment
        limit.remaining_moves = moves - self._moves[side] % moves if moves else None
        began = time.perf_counter()
        ply = Ply(*await engine.search_in_time(board, game, limit, left[side] + TIME_MARGIN))
        self._moves[side] += 1
        left[side] = max(left[side] - (time.perf_counter() - began), 0) + increment
        left[side] += seconds * (limit.remaining_moves == 1)
        return ply


async def play(
    engines: Mapping[chess.Color, Engine], opening: chess.Board, rules: Adjudication, control: TimeControl | None = None
) -> Played:
    """An engine's fault loses it the game."""
    board, game, clocks = opening.copy(), object(), control and Clocks(control)
    plies: list[Ply] = []
    scores: list[int | None] = []
    while not (ending := _by_the_rules(board) or _by_the_scores(scores, board.ply(), rules)):
        engine = engines[board.turn]
        try:
            plies.append(await clocks.search(engine, board, game) if clocks else Ply(*await engine.search(board, game)))
        except EngineFault as fault:
            return Played(plies, WINS[not board.turn], fault.kind, fault)
        scores.append(plies[-1].score)
        board.push(plies[-1].move)
        if not board.halfmove_clock:
            board.clear_stack()  # no earlier position can come again, and the engine need not replay those moves
    return Played(plies, *ending)
