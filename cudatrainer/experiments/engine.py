"""A UCI engine with one net. Whatever goes wrong with it becomes an error that shows its last output."""

import asyncio
import logging
import os
import re
import signal
import subprocess
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import chess
import chess.engine

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.support.text import printable

SHOWN_LINES, SHOWN_LETTERS = 8, 200
# UCI has no way to refuse an option. Engines say so in words, and most then play on with another net or none.
COMPLAINT = re.compile(
    r"\b(fail|error|can ?not|can't|could ?n[o']t|unable|invalid|unsupported|incompatible|mismatch|not found|no such)",
    re.IGNORECASE,
)

chess.engine.LOGGER.addHandler(logging.NullHandler())  # it warns of each line that is not UCI


class EngineSetup(NamedTuple):
    path: str
    net_option: str
    options: Mapping[str, str]
    nodes: int
    timeout: float  # seconds for any one answer


class _Transcribed(chess.engine.UciProtocol):
    def __init__(self) -> None:
        super().__init__()
        self.output: deque[str] = deque(maxlen=1000)

    def line_received(self, line: str) -> None:
        self.output.append(line)


class Engine:
    def __init__(self, setup: EngineSetup, net: Path, protocol: _Transcribed) -> None:
        self._setup, self.net, self._protocol = setup, net, protocol

    @property
    def name(self) -> str:
        return printable(self._protocol.id.get("name", self._setup.path))

    def _error(self, problem: str) -> TrainerError:
        lines = [*self._protocol.output, self._protocol.buffer[1][-SHOWN_LETTERS:].decode(errors="replace")]
        last = [f"  | {printable(line[:SHOWN_LETTERS])}" for line in lines if line.strip()][-SHOWN_LINES:]
        ending = "\n".join(["Its last output:", *last]) if last else "It printed nothing"
        return TrainerError(f"{self._setup.path} with {self.net}: {problem}. {ending}")

    @asynccontextmanager
    async def _watched(self, task: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._setup.timeout):
                yield
        except TimeoutError:
            raise self._error(f"no answer within the --timeout of {self._setup.timeout:g} s {task}") from None
        except chess.engine.EngineTerminatedError:
            status = await self._protocol.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise self._error(f"the engine ended ({cause}) {task}") from None
        except chess.engine.EngineError as error:
            raise self._error(f"{printable(str(error))}, {task}") from None

    async def load(self) -> None:
        protocol, option, path = self._protocol, self._setup.net_option, os.path.abspath(self.net)
        async with self._watched("while starting"):
            await protocol.initialize()
            await protocol.configure(self._setup.options)
            await protocol.ping()
        if option not in protocol.options:
            texts = ", ".join(name for name, each in protocol.options.items() if each.type == "string") or "none"
            raise TrainerError(
                f"{self._setup.path} has no option {option} for a net. Name the right one with --netOption; "
                f"its options that take text: {printable(texts)}"
            )
        protocol.output.clear()
        async with self._watched("while loading the net"):
            await protocol.configure({option: path})
            await protocol.ping()
        if any(COMPLAINT.search(line.replace(path, "").replace(self.net.name, "")) for line in protocol.output):
            raise self._error("the engine refuses the net")

    async def search(self, board: chess.Board, game: object) -> tuple[chess.Move, chess.engine.InfoDict]:
        """A new `game` makes the engine forget the last."""
        limit = chess.engine.Limit(nodes=self._setup.nodes)
        async with self._watched(f"in the position {board.fen()}"):
            result = await self._protocol.play(board, limit, game=game, info=chess.engine.INFO_SCORE)
            if not result.move:
                raise chess.engine.EngineError("it gave no move")
        return result.move, result.info


@asynccontextmanager
async def running(setup: EngineSetup, net: Path) -> AsyncIterator[Engine]:
    with file_errors(Path(setup.path), "start the engine"):
        # In a group of its own, Ctrl-C does not pass for a crash, and a wrapper script ends with its children.
        transport, protocol = await _Transcribed.popen(setup.path, setpgrp=True, stderr=subprocess.STDOUT)
    try:
        await (engine := Engine(setup, net, protocol)).load()
        yield engine
    finally:
        protocol.command = None  # nobody waits for its answer
        if not protocol.returncode.done():
            with suppress(ProcessLookupError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
            await asyncio.wait([protocol.returncode], timeout=1)
        transport.close()
