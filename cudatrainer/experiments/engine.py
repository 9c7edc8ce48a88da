"""A UCI engine with one net. Whatever goes wrong with it becomes an error that shows its last output."""

import asyncio
import logging
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import chess
import chess.engine

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.experiments.uci_options import typed
from cudatrainer.support.platforms import kill_with_children
from cudatrainer.support.text import printable

SHOWN_LINES, SHOWN_LETTERS = 8, 200
# An engine that finishes its iteration, or looks at its count only now and then, overruns a limit by less than this.
OVERRUN_FACTOR, OVERRUN_NODES = 20, 100_000
MIDDLEGAME = "r1bq1rk1/pp2bppp/2n1pn2/3p4/2PP4/2N2N2/PP2BPPP/R1BQ1RK1 w - - 0 10"

CRASH, HANG, ILLEGAL_MOVE, LOSS_ON_TIME = FAULT_KINDS = "a crash", "a hang", "an illegal move", "time"

chess.engine.LOGGER.addHandler(logging.NullHandler())  # it warns of each line that is not UCI


Found = tuple[chess.Move, chess.engine.InfoDict]


class EngineSetup(NamedTuple):
    command: Sequence[str]
    net_option: str
    options: Mapping[str, str]
    nodes: int
    depth: int | None  # takes the place of the nodes
    timeout: float  # seconds for any one answer


class EngineFault(TrainerError):
    """Within a game, it loses that game."""

    def __init__(self, message: str, kind: str = CRASH) -> None:
        super().__init__(message)
        self.kind = kind


class Overrun(NamedTuple):
    """What an engine reported in a search that went far beyond its limit."""

    nodes: int
    depth: int  # at which it reached the limit


class _Transcribed(chess.engine.UciProtocol):
    def __init__(self) -> None:
        super().__init__()
        self.output: deque[str] = deque(maxlen=1000)
        self.listener: Callable[[str], None] | None = None
        self._report = ""  # the last with a score, and with an exact one if there has been any

    def _line_received(self, line: str) -> None:
        """python-chess would take longer to parse each of a short search's reports than the engine to write them."""
        self.output.append(line)
        if self.listener:
            self.listener(line)
        if line.startswith("info"):
            is_score = " score " in line and " string " not in line
            if is_score and ("bound" not in line or not self._report or "bound" in self._report):
                self._report = line
            return
        for each in filter(None, (self._report, line)):
            super()._line_received(each)
        self._report = ""


def _abridged(line: str) -> str:
    """A long path often stands before the words that matter, so both ends are kept."""
    half = SHOWN_LETTERS // 2
    return printable(line if len(line) <= SHOWN_LETTERS else f"{line[:half]}[...]{line[-half:]}")


def _count_in(line: str, name: str) -> int:
    found = re.match(rf"\s*info\b(?!.*\bstring\b).*?\b{name} +([0-9]{{1,18}})\b", line)
    return int(found[1]) if found else 0


class Engine:
    def __init__(self, setup: EngineSetup, protocol: _Transcribed) -> None:
        self.setup, self._protocol = setup, protocol
        self.net: Path | None = None  # otherwise its own
        self._lines_at_loading: list[str] = []

    @property
    def name(self) -> str:
        return printable(self._protocol.id.get("name", " ".join(self.setup.command)))

    @property
    def lines_on_net(self) -> list[str]:
        """What it printed while it loaded the net, and any later line that names the file."""
        if not self.net:
            return []
        later = [line for line in self._protocol.output if os.path.abspath(self.net) in line]
        return list(dict.fromkeys(self._lines_at_loading + later))

    def remarks_on_net(self) -> list[str]:
        """The same without the file's name, which may hold any word."""
        net = self.net or Path()
        return [line.replace(os.path.abspath(net), "").replace(net.name, "") for line in self.lines_on_net]

    def error(self, problem: str, lines: Sequence[str] | None = None, kind: str = CRASH) -> EngineFault:
        if lines is None:
            lines = [*self._protocol.output, self._protocol.buffer[1][-SHOWN_LETTERS:].decode(errors="replace")]
        last = [f"  | {_abridged(line)}" for line in lines if line.strip()][-SHOWN_LINES:]
        ending = "\n".join(["Its last output:", *last]) if last else "It printed nothing"
        subject = " ".join(self.setup.command) + (f" with {self.net}" if self.net else "")
        return EngineFault(f"{subject}: {problem}. {ending}", kind)

    @asynccontextmanager
    async def _watched(
        self, task: Callable[[], str], advice: str = "", clock: float | None = None
    ) -> AsyncIterator[None]:
        """`task` describes what went wrong, if anything does."""
        try:
            async with asyncio.timeout(clock or self.setup.timeout):
                yield
        except TimeoutError:
            if clock:
                raise self.error(f"its time has run out {task()}", kind=LOSS_ON_TIME) from None
            problem = f"no answer within the --timeout of {self.setup.timeout:g} s {task()}{advice}"
            raise self.error(problem, kind=HANG) from None
        except chess.engine.EngineTerminatedError:
            status = await self._protocol.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise self.error(f"the engine ended ({cause}) {task()}") from None
        except chess.engine.EngineError as error:
            raise self.error(f"{printable(str(error))}, {task()}", kind=ILLEGAL_MOVE) from None

    async def start(self) -> None:
        protocol = self._protocol
        async with self._watched(lambda: "while starting"):
            await protocol.initialize()
            for name in self.setup.options:  # python-chess would not send what it takes for the default
                protocol.config.pop(name, None)
            await protocol.configure(typed(self.setup.options, protocol.options))
            await protocol.ping()

    async def load(self, net: Path) -> None:
        protocol, option = self._protocol, self.setup.net_option
        if option not in protocol.options:
            texts = ", ".join(name for name, each in protocol.options.items() if each.type == "string") or "none"
            raise TrainerError(
                f"{' '.join(self.setup.command)} has no option {option} for a net. Name the right one with "
                f"--netOption; its options that take text: {printable(texts)}"
            )
        self.net = net
        self._protocol.output.clear()
        async with self._watched(lambda: "while loading the net"):
            await self._protocol.configure({self.setup.net_option: os.path.abspath(net)})
            await self._protocol.ping()
        self._lines_at_loading = [line for line in self._protocol.output if line.strip() not in ("", "readyok")]

    async def overrun(self) -> Overrun | None:
        """Tries one search, and stops it if the engine turns out to ignore the limit on nodes."""
        limit = self.setup.nodes
        nodes = depth = 0
        is_stopped = False

        def stop_beyond(most: int) -> None:
            nonlocal is_stopped
            if nodes > most and not is_stopped:
                is_stopped = True
                self._protocol.send_line("stop")

        def listen(line: str) -> None:
            nonlocal nodes, depth
            if nodes < limit or not depth:
                depth = _count_in(line, "depth") or depth
            nodes = max(nodes, _count_in(line, "nodes"))
            stop_beyond(OVERRUN_FACTOR * limit + OVERRUN_NODES)

        self._protocol.listener = listen
        timer = asyncio.get_running_loop().call_later(self.setup.timeout / 2, stop_beyond, limit)
        try:
            await self.search(chess.Board(MIDDLEGAME), object(), " (if it ignores a limit on nodes, give --depth)")
        finally:
            self._protocol.listener = None
            timer.cancel()
        if is_stopped and not depth:
            raise self.error(f"it ignores the limit of --nodes, and reported {nodes:,} for {limit:,}; give --depth")
        return Overrun(nodes, depth) if is_stopped else None

    async def search(self, board: chess.Board, game: object, advice: str = "") -> Found:
        """A new `game` makes the engine forget the last. `advice` is for the case that no answer comes."""
        depth = self.setup.depth
        limit = chess.engine.Limit(depth=depth) if depth else chess.engine.Limit(nodes=self.setup.nodes)
        return await self.search_in_time(board, game, limit, None, advice)

    async def search_in_time(
        self, board: chess.Board, game: object, limit: chess.engine.Limit, seconds: float | None, advice: str = ""
    ) -> Found:
        if board.chess960 and "UCI_Chess960" not in self._protocol.options:
            raise TrainerError(
                f"{' '.join(self.setup.command)} has no option UCI_Chess960, and so cannot play {board.fen()}"
            )
        async with self._watched(lambda: f"in the position {board.fen()}", advice, seconds):
            result = await self._protocol.play(board, limit, game=game, info=chess.engine.INFO_SCORE)
            if not result.move:
                raise chess.engine.EngineError("it gave no move")
        return result.move, result.info


@asynccontextmanager
async def running(setup: EngineSetup, net: Path | None) -> AsyncIterator[Engine]:
    """Without a net, the engine has its built-in one, if any."""
    with file_errors(Path(setup.command[0]), "start the engine"):
        # In a group of its own, Ctrl-C does not pass for a crash.
        transport, protocol = await _Transcribed.popen(list(setup.command), setpgrp=True, stderr=subprocess.STDOUT)
    try:
        await (engine := Engine(setup, protocol)).start()
        if net:
            await engine.load(net)
        yield engine
    finally:
        protocol.command = None  # nobody waits for its answer
        if not protocol.returncode.done():
            kill_with_children(transport.get_pid())  # it may be a script around the engine
            await asyncio.wait([protocol.returncode], timeout=1)
        transport.close()
