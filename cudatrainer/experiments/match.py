"""Plays pairs of games between two nets, several at once.

Pairs count in the order of their openings, not as they end. So the result does not depend on the timing, and the SPRT
does not see the short, decisive games first.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack
from datetime import date
from pathlib import Path
from typing import NamedTuple, Self

import chess
import chess.engine
import chess.pgn

from cudatrainer.experiments.engine import Engine, EngineSetup, Overrun, running
from cudatrainer.experiments.net_checks import check_nets, refuse_complaints
from cudatrainer.support.text import printable

PAIRS_AHEAD = 8  # for each table, so that one long pair keeps no other table waiting
HALF_POINTS = {"1-0": 2, "1/2-1/2": 1, "0-1": 0}  # White's

Table = Sequence[Engine]  # with the first net and with the second


class Pair(NamedTuple):
    """The first net has White in the first game."""

    half_points: tuple[int, int]  # the first net's
    pgn: str


def _ending(board: chess.Board) -> tuple[str, str] | None:
    """The result and its reason. python-chess would also claim a draw that the next move only could bring."""
    if outcome := board.outcome():
        return outcome.result(), outcome.termination.name.lower().replace("_", " ")
    if board.is_fifty_moves() or board.is_repetition():
        return "1/2-1/2", "fifty moves" if board.is_fifty_moves() else "threefold repetition"
    return None


def _comment(info: chess.engine.InfoDict) -> str:
    """The mover's score and the depth, as match runners write them and convertData reads them."""
    if "score" not in info:
        return ""
    score, mate = info["score"].relative.score(mate_score=0), info["score"].relative.mate()
    text = f"{score / 100:+.2f}" if mate is None else f"+M{2 * mate - 1}" if mate > 0 else f"-M{-2 * mate}"
    return f"{text}/{info.get('depth', 0)}"


def _tag(text: object) -> str:
    return printable(str(text)).replace("\\", "\\\\").replace('"', '\\"')


async def _play(white: Engine, black: Engine, opening: chess.Board, number: str) -> chess.pgn.Game:
    board, game = opening.copy(), chess.pgn.Game.from_board(opening)
    node = game.end()
    while not (ending := _ending(board)):
        move, info = await (white if board.turn == chess.WHITE else black).search(board, game)
        node = node.add_variation(move, comment=_comment(info))
        board.push(move)
    tags = {"Event": white.name, "Date": f"{date.today():%Y.%m.%d}", "Round": number}
    tags |= {"White": str(white.net), "Black": str(black.net), "Result": ending[0], "Ending": ending[1]}
    game.headers.update({name: _tag(value) for name, value in tags.items()})
    return game


class Match:
    def __init__(self, setup: EngineSetup, nets: Sequence[Path], concurrency: int, trusts_nets: bool) -> None:
        self.setup, self._nets, self._concurrency, self._trusts_nets = setup, nets, concurrency, trusts_nets
        self.overrun: Overrun | None = None
        self._free_tables: asyncio.Queue[Table] = asyncio.Queue()
        self._under_way: deque[asyncio.Task[Pair]] = deque()

    async def _try_out(self, table: Table) -> None:
        """An engine that ignores the limit on nodes plays at a fixed depth, which is as fair and as repeatable."""
        if not self.setup.depth and (overrun := await table[0].overrun()):
            self.overrun, self.setup = overrun, self.setup._replace(depth=overrun.depth)
            for engine in table:
                engine.setup = self.setup
        if not self._trusts_nets:
            await check_nets(table)

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for number in range(self._concurrency):
                table = [await stack.enter_async_context(running(self.setup, net)) for net in self._nets]
                if not self._trusts_nets:
                    for engine in table:
                        refuse_complaints(engine)
                if not number:
                    await self._try_out(table)
                self._free_tables.put_nowait(table)
            self._engines = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._engines:
            for task in self._under_way:
                task.cancel()
            await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _play_pair(self, number: int, opening: chess.Board) -> Pair:
        first, second = table = await self._free_tables.get()
        games = await _play(first, second, opening, f"{number}.1"), await _play(second, first, opening, f"{number}.2")
        self._free_tables.put_nowait(table)  # not after a failure
        as_white, as_black = (HALF_POINTS[game.headers["Result"]] for game in games)
        texts = (game.accept(chess.pgn.StringExporter()) + "\n\n" for game in games)
        return Pair((as_white, 2 - as_black), "".join(texts))

    async def pairs(self, openings: Iterable[chess.Board]) -> AsyncIterator[Pair]:
        for number, opening in enumerate(openings, 1):
            self._under_way.append(asyncio.create_task(self._play_pair(number, opening)))
            if len(self._under_way) == PAIRS_AHEAD * self._concurrency:
                yield await self._under_way.popleft()
        while self._under_way:
            yield await self._under_way.popleft()
