"""Lets a UCI engine play net A against net B, in pairs of games at fixed nodes, and prints A's Elo."""

import argparse
import asyncio
import importlib.util
import os
import shlex
import shutil
import signal
import threading
from collections.abc import Awaitable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli.options import checked
from cudatrainer.device import usable_cores
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.experiments.elo import SPRT_BOUND, Hypotheses, Standing, elo_of
from cudatrainer.experiments.pgn_file import PgnFile
from cudatrainer.settings import SEED
from cudatrainer.support import values
from cudatrainer.support.log import log
from cudatrainer.support.outputs import check_output
from cudatrainer.support.progress import progress

if TYPE_CHECKING:
    import chess

    from cudatrainer.experiments.match import Match

GAMES, SPRT_GAMES, MAX_GAMES = 1000, 20_000, 200_000
RANDOM_PLIES, NODES = 8, 5000


def _hypotheses(text: object) -> Hypotheses:
    bounds = values.several(values.number(-1000, 1000))(text)
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError("a lower and a higher Elo, such as 0,5")
    return Hypotheses(*bounds)


def configure(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, parse: values.Parser, default: object, metavar: str, help: str) -> None:
        help += " (default: %(default)s)" if default is not None else ""
        parser.add_argument(f"--{flag}", type=checked(parse), default=default, metavar=metavar, help=help)

    parser.add_argument("first", type=Path, metavar="A", help="a net file that the engine can load")
    parser.add_argument("second", type=Path, metavar="B", help="another")
    parser.add_argument("--engine", required=True, metavar="COMMAND", help="a UCI engine, with any arguments in quotes")
    option("netOption", str, "EvalFile", "NAME", "its option that takes a net file")
    assignment = checked(values.matching(r"[^=\s][^=\r\n]*=[^\r\n]*", "NAME=VALUE"))
    parser.add_argument("--option", type=assignment, action="append", metavar="NAME=VALUE", help="another UCI option")
    option("nodes", values.count(1, 10**10), None, "N", f"a move (default: {NODES})")
    option("depth", values.integer(1, 255), None, "N", "a move, in place of --nodes")
    option("games", values.integer(2, MAX_GAMES, 2), None, "N", f"at most; else {GAMES}, or {SPRT_GAMES} under --sprt")
    option("sprt", _hypotheses, None, "ELO0,ELO1", "stop once A's Elo is shown to be nearer to one of these")
    parser.add_argument("--openings", type=Path, metavar="FILE", help="a .pgn, or FENs or EPDs; else random moves")
    option("randomPlies", values.integer(0, 40), None, "N", f"of a random opening (default: {RANDOM_PLIES})")
    option("seed", SEED, 1, "N", "decides the openings")
    option("concurrency", values.integer(1, 512), None, "N", "games at once; otherwise one for each core")
    option("timeout", values.number(0, 1e6, above=True), 60, "SECONDS", "after which a silent engine counts as hung")
    parser.add_argument(
        "--pgn", type=Path, default="match.pgn", metavar="FILE", help="gets the games added (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the games that the PGN file already holds")
    parser.add_argument("--trustNets", action="store_true", help="skip the checks that the engine has loaded the nets")


def _engine_command(text: str) -> list[str]:
    """A program's path may hold spaces, so the text is split only if it names no program as it stands."""
    words = [text]
    if not shutil.which(text) and not os.path.exists(text):
        with suppress(ValueError):  # a lone quote
            words = [os.path.expanduser(word) for word in shlex.split(text)] or words
    if not shutil.which(words[0]):
        hint = f"; did you mean ./{text}?" if shutil.which(f"./{words[0]}") else ""
        raise TrainerError(f"--engine {text}: there is no such program, or it may not be run{hint}")
    return words


def _check_files(arguments: argparse.Namespace, nets: list[Path], command: list[str]) -> None:
    for net in nets:
        with file_errors(net, "read the net"):
            if not net.stat().st_size or not net.is_file() or net.suffix.lower() == ".ckpt":
                raise TrainerError(f"{net}: expected a net as the engine loads it, such as a run's .pnn")
    engine = Path(shutil.which(command[0]) or command[0])
    scripts = [Path(word) for word in command[1:] if os.path.isfile(word)]
    inputs = filter(None, [*nets, engine, *scripts, arguments.openings])
    check_output(arguments.pgn, inputs, [".pgn"], overwrite=arguments.overwrite)


def _openings(arguments: argparse.Namespace) -> list["chess.Board"]:
    from cudatrainer.experiments.openings import at_random, from_book

    pairs = (arguments.games or (SPRT_GAMES if arguments.sprt else GAMES)) // 2
    if arguments.openings and arguments.randomPlies is not None:
        raise TrainerError("--openings and --randomPlies both choose the openings; use one of them")
    if arguments.openings:
        source, openings = arguments.openings, from_book(arguments.openings, pairs, arguments.seed)
    else:
        plies = RANDOM_PLIES if arguments.randomPlies is None else arguments.randomPlies
        source, openings = f"--randomPlies {plies}", at_random(plies, pairs, arguments.seed)
    if not openings:
        raise TrainerError(f"{source}: it has no position from which a game could go on")
    if len(openings) < pairs and (arguments.games or not arguments.openings):
        log.warning(
            f"{source} gives only {len(openings):,} different openings, so there are {2 * len(openings):,} games"
        )
    return openings


def _elo(standing: Standing) -> str:
    return "Elo {:+.1f}, 95% interval {:+.1f} to {:+.1f}".format(elo_of(standing.score), *standing.interval())


def _report(standing: Standing, hypotheses: Hypotheses | None) -> None:
    print("Games {:,}: {:,} won, {:,} drawn, {:,} lost".format(sum(standing.games), *standing.games[::-1]), end="")
    print(f", score {standing.score:.1%}")
    print(f"Pairs with 0, 0.5, 1, 1.5 and 2 points: {', '.join(map(str, standing.pairs))}")
    print(_elo(standing))
    if hypotheses:
        accepted, ratio = standing.accepted(hypotheses), standing.log_likelihood_ratio(hypotheses)
        verdict = "undecided" if accepted is None else f"H{hypotheses.index(accepted)} accepted"
        print(
            "SPRT of {:g} against {:g} Elo: ".format(*hypotheses) + f"{verdict}, LLR {ratio:+.2f} of +-{SPRT_BOUND:.2f}"
        )


def _limit(match: "Match") -> str:
    nodes, depth = match.setup.nodes, match.setup.depth
    if match.overrun:
        return f"depth {depth}, since the engine ignores --nodes (it reported {match.overrun.nodes:,} for {nodes:,})"
    return f"depth {depth}" if depth else f"{nodes:,} nodes a move"


async def _play(
    arguments: argparse.Namespace, command: list[str], openings: list["chess.Board"], standing: Standing, pgn: PgnFile
) -> None:
    from cudatrainer.experiments.engine import EngineSetup
    from cudatrainer.experiments.match import Match
    from cudatrainer.experiments.uci_options import options_from

    options = options_from(arguments.option or (), arguments.netOption, any(board.chess960 for board in openings))
    nodes = arguments.nodes or NODES
    setup = EngineSetup(command, arguments.netOption, options, nodes, arguments.depth, arguments.timeout)
    concurrency = min(arguments.concurrency or usable_cores(), len(openings))
    async with Match(setup, [arguments.first, arguments.second], concurrency, arguments.trustNets) as match:
        print(f"{arguments.first} against {arguments.second}, at {_limit(match)}", flush=True)
        with progress(lambda: f"Elo {elo_of(standing.score):+.0f}", 2 * len(openings), "games") as advance:
            async for pair in match.pairs(openings):
                pgn.append(pair.pgn)
                standing.add(*pair.half_points)
                advance(2)
                if arguments.sprt and standing.accepted(arguments.sprt) is not None:
                    return


async def _until_a_signal(work: Awaitable[None]) -> int:
    """Returns the exit status. Only the first signal cancels the work, so that it can still end its engines."""
    task, status = asyncio.ensure_future(work), 0

    def stop(number: int) -> None:
        nonlocal status
        if not status:
            status = 128 + number
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
        if not is_ignored and threading.current_thread() is threading.main_thread():
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with suppress(asyncio.CancelledError):
        await task
    return status


def run(arguments: argparse.Namespace) -> int:
    if not importlib.util.find_spec("chess"):
        raise TrainerError("a match needs python-chess; install the extra cudatrainer[pgn]")
    if arguments.nodes and arguments.depth:
        raise TrainerError("--nodes and --depth both limit a search; use one of them")
    command = _engine_command(arguments.engine)
    _check_files(arguments, [arguments.first, arguments.second], command)
    openings, standing = _openings(arguments), Standing()
    with closing(PgnFile(arguments.pgn, arguments.overwrite)) as pgn:
        try:
            return asyncio.run(_until_a_signal(_play(arguments, command, openings, standing, pgn)))
        finally:  # the games so far count, also after a signal or a crash
            if sum(standing.pairs):
                _report(standing, arguments.sprt)
                if pgn.had_games:
                    print("The PGN file has kept its earlier games, which this report does not count")
                print(f"Wrote {arguments.pgn}")
