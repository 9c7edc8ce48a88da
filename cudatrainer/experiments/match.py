"""Plays pairs of games between two sides, several at once.

Pairs count in the order of their openings, not as they end. So the result does not depend on the timing, and the SPRT
does not see the short, decisive games first.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple, Self

import chess

from cudatrainer.experiments.engine import Engine, EngineSetup, Overrun, running
from cudatrainer.experiments.game import Played, play
from cudatrainer.experiments.game_rules import Adjudication, TimeControl
from cudatrainer.experiments.net_checks import check_nets, refuse_complaints

PAIRS_AHEAD = 8  # for each table, so that one long pair keeps no other table waiting


class Side(NamedTuple):
    name: str
    setup: EngineSetup
    net: Path | None  # otherwise the engine's own


class Terms(NamedTuple):
    adjudication: Adjudication
    control: TimeControl | None
    trusts_nets: bool


class Pair(NamedTuple):
    """The first side has White in the first game."""

    number: int  # from 1
    opening: chess.Board
    games: tuple[Played, Played]


class Table:
    """An engine for each side."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self._lives = terms, [AsyncExitStack(), AsyncExitStack()]
        self.engines: list[Engine] = []

    async def seat(self, place: int, setup: EngineSetup, net: Path | None) -> None:
        await self._lives[place].aclose()
        self.engines[place : place + 1] = [await self._lives[place].enter_async_context(running(setup, net))]
        if not self._terms.trusts_nets:
            refuse_complaints(self.engines[place])

    async def aclose(self) -> None:
        for life in self._lives:
            await life.aclose()

    async def play(self, white: int, opening: chess.Board) -> Played:
        by_colour = {chess.WHITE: self.engines[white], chess.BLACK: self.engines[1 - white]}
        game = await play(by_colour, opening, self._terms.adjudication, self._terms.control)
        if game.fault:  # nobody knows what state that engine is in
            loser = white ^ (game.result == "1-0")
            await self.seat(loser, self.engines[loser].setup, self.engines[loser].net)
        return game


class Match:
    def __init__(self, sides: Sequence[Side], terms: Terms, concurrency: int) -> None:
        self.sides, self._terms, self._concurrency = list(sides), terms, concurrency
        self.overrun: Overrun | None = None
        self.event = ""  # the first engine's name
        self._free_tables: asyncio.Queue[Table] = asyncio.Queue()
        self._under_way: deque[asyncio.Task[Pair]] = deque()

    async def _limit_the_searches(self, engines: Sequence[Engine]) -> None:
        """An engine that ignores the limit on nodes plays itself at a fixed depth, which is as fair."""
        is_one_engine = engines[0].setup == engines[1].setup
        for engine in engines[: 2 - is_one_engine]:
            if not engine.setup.depth and (overrun := await engine.overrun()):
                if not (is_one_engine or self._terms.control):
                    raise engine.error("it ignores the limit of --nodes; give --depth or --tc")
                self.overrun = overrun
                for each in engines if is_one_engine else [engine]:
                    each.setup = each.setup._replace(depth=overrun.depth)
        self.sides = [side._replace(setup=engine.setup) for side, engine in zip(self.sides, engines, strict=True)]

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for number in range(self._concurrency):
                stack.push_async_callback((table := Table(self._terms)).aclose)
                for place, side in enumerate(self.sides):
                    await table.seat(place, side.setup, side.net)
                if not number:
                    self.event = table.engines[0].name
                    await self._limit_the_searches(table.engines)
                    if not self._terms.trusts_nets:
                        await check_nets(table.engines)
                self._free_tables.put_nowait(table)
            self._tables = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._tables:
            for task in self._under_way:
                task.cancel()
            await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _play_pair(self, number: int, opening: chess.Board) -> Pair:
        table = await self._free_tables.get()
        games = await table.play(0, opening), await table.play(1, opening)
        self._free_tables.put_nowait(table)  # not if an engine could not be started again
        return Pair(number, opening, games)

    async def pairs(self, openings: Iterable[tuple[int, chess.Board]]) -> AsyncIterator[Pair]:
        for number, opening in openings:
            self._under_way.append(asyncio.create_task(self._play_pair(number, opening)))
            if len(self._under_way) == PAIRS_AHEAD * self._concurrency:
                yield await self._under_way.popleft()
        while self._under_way:
            yield await self._under_way.popleft()
