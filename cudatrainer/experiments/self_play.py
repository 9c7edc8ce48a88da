"""An engine plays itself in worker processes. One process could not keep up with the engines of many cores."""

import asyncio
import multiprocessing
import signal
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, cast

import chess
import numpy as np

from cudatrainer.dataset.importers.entries import ENTRY, Entries
from cudatrainer.dataset.importers.pgn import RESULTS, entry_fields, move_fields
from cudatrainer.errors import TrainerError
from cudatrainer.experiments.elo import are_too_many
from cudatrainer.experiments.engine import EngineSetup, running
from cudatrainer.experiments.game import UNPLAYED, Played, play
from cudatrainer.experiments.game_rules import Adjudication
from cudatrainer.experiments.net_checks import check_loaded
from cudatrainer.experiments.openings import Starts
from cudatrainer.support.log import log
from cudatrainer.support.platforms import kill_with_children

MOST_ATTEMPTS = 1000  # at one game's opening


class Player(NamedTuple):
    setup: EngineSetup
    net: Path | None
    rules: Adjudication


class Answer(NamedTuple):
    """A worker's. Without entries, the game needs another opening."""

    entries: Entries | None = None
    fault: str = ""  # of the engine, which has been started again
    error: str = ""  # that has ended the worker


def _entries(opening: chess.Board, game: Played) -> Entries:
    board, rows = opening.copy(stack=False), []
    for ply in game.plies:
        if ply.score is None:
            raise TrainerError(f"the engine gives no score for {board.fen()}, and training data needs one")
        fields = (
            entry_fields(board) | move_fields(board, ply.move) | {"score": ply.score, "result": RESULTS[game.result]}
        )
        rows.append(tuple(fields.values()))
        board.push(ply.move)
    return np.array(rows, ENTRY)


async def _serve(player: Player, connection: Connection) -> None:
    while True:
        async with running(player.setup, player.net) as engine:
            while True:
                opening = await asyncio.to_thread(connection.recv)
                game = await play(dict.fromkeys(chess.COLORS, engine), opening, player.rules)
                if game.fault:
                    connection.send(Answer(fault=str(game.fault)))
                    break
                connection.send(Answer(None if game.result == UNPLAYED else _entries(opening, game)))


def _work(player: Player, connection: Connection) -> None:
    """It ends, with its engine, once the other end of its pipe has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    with suppress(EOFError, ConnectionError):
        try:
            asyncio.run(_serve(player, connection))
        except TrainerError as error:
            connection.send(Answer(error=str(error)))


async def try_out(player: Player, trusts_net: bool, needs_chess960: bool) -> None:
    async with running(player.setup, player.net) as engine:
        if not player.setup.depth and (overrun := await engine.overrun()):
            raise engine.error(f"it ignores the limit of --nodes, which it reaches at about --depth {overrun.depth}")
        if needs_chess960:
            await engine.search(chess.Board(chess960=True), object())
        if player.net and not trusts_net:
            await check_loaded(engine, " (--trustNet plays all the same)")


def _end(process: multiprocessing.process.BaseProcess) -> None:
    if process.is_alive() and process.pid:
        kill_with_children(process.pid)
    process.join()


class SelfPlay:
    def __init__(self, player: Player, starts: Starts, concurrency: int) -> None:
        self._player, self._starts, self._concurrency = player, starts, concurrency
        self.counts = Counter[str]()
        self._under_way: dict[Connection, tuple[int, int]] = {}  # each worker's game, and the attempt at its opening

    def _start_worker(self, stack: ExitStack) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        (process := context.Process(target=_work, args=(self._player, theirs), daemon=True)).start()
        theirs.close()
        stack.callback(_end, process)
        return stack.enter_context(ours)

    def _order(self, worker: Connection, number: int, first_attempt: int) -> None:
        for attempt in range(first_attempt, MOST_ATTEMPTS):
            if not (opening := self._starts.of_game(number, attempt)).is_game_over(claim_draw=True):
                self._under_way[worker] = number, attempt
                with suppress(ConnectionError):  # its last answer will say why
                    worker.send(opening)
                return
        raise TrainerError(f"{MOST_ATTEMPTS} openings in a row were lopsided or over; raise --maxOpeningScore")

    def _answer_of(self, worker: Connection) -> Answer:
        try:
            answer = worker.recv()
        except (EOFError, ConnectionError):
            raise TrainerError("a worker process has ended; the same command carries on") from None
        if answer.error:
            raise TrainerError(answer.error)
        self.counts["faults" if answer.fault else "lopsided" if answer.entries is None else "games"] += 1
        if answer.fault:
            if are_too_many(self.counts["faults"], self.counts["games"]):
                raise TrainerError(f"the engine has failed in too many games. The last: {answer.fault}")
            log.warning(f"a game is dropped: {answer.fault}")
        return answer

    def games(self, numbers: Iterator[int]) -> Generator[tuple[int, Entries], None, None]:
        """As they end."""
        with ExitStack() as stack:
            for _, number in zip(range(self._concurrency), numbers, strict=False):
                self._order(self._start_worker(stack), number, 0)
            while self._under_way:
                for worker in cast(list[Connection], wait(self._under_way)):
                    (number, attempt), answer = self._under_way.pop(worker), self._answer_of(worker)
                    if answer.entries is None:
                        self._order(worker, number, attempt + 1)
                        continue
                    if (following := next(numbers, None)) is not None:
                        self._order(worker, following, 0)
                    yield number, answer.entries
