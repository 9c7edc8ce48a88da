"""Lets a UCI engine play net A against net B, in pairs of games at fixed nodes, and prints A's Elo."""

import argparse
import asyncio
import importlib.util
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli.options import checked
from cudatrainer.device import usable_cores
from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.experiments.elo import SPRT_BOUND, Hypotheses, Standing, elo_of
from cudatrainer.settings import SEED
from cudatrainer.support import values
from cudatrainer.support.log import log
from cudatrainer.support.outputs import check_output
from cudatrainer.support.progress import progress

if TYPE_CHECKING:
    import chess

GAMES, SPRT_GAMES, MAX_GAMES = 1000, 20_000, 200_000
RANDOM_PLIES = 8


def _hypotheses(text: object) -> Hypotheses:
    bounds = values.several(values.number(-1000, 1000))(text)
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError("a lower and a higher Elo, such as 0,5")
    return Hypotheses(*bounds)


def configure(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, parse: values.Parser, default: object, metavar: str, help: str) -> None:
        help += " (default: %(default)s)" * (default is not None)
        parser.add_argument(f"--{flag}", type=checked(parse), default=default, metavar=metavar, help=help)

    parser.add_argument("first", type=Path, metavar="A", help="a net file that the engine can load")
    parser.add_argument("second", type=Path, metavar="B", help="another")
    parser.add_argument("--engine", required=True, metavar="PATH", help="a UCI engine")
    option("netOption", str, "EvalFile", "NAME", "its option that takes a net file")
    assignment = checked(values.matching(r"[^=\s][^=\r\n]*=[^\r\n]*", "NAME=VALUE"))
    parser.add_argument("--option", type=assignment, action="append", metavar="NAME=VALUE", help="another UCI option")
    option("nodes", values.count(1, 10**10), 5000, "N", "a move")
    option("games", values.integer(2, MAX_GAMES, 2), None, "N", f"at most; else {GAMES}, or {SPRT_GAMES} under --sprt")
    option("sprt", _hypotheses, None, "ELO0,ELO1", "stop once A's Elo is shown to be nearer to one of these")
    parser.add_argument("--openings", type=Path, metavar="FILE", help="a .pgn, or FENs or EPDs; else random moves")
    option("randomPlies", values.integer(0, 40), None, "N", f"of a random opening (default: {RANDOM_PLIES})")
    option("seed", SEED, 1, "N", "decides the openings")
    option("concurrency", values.integer(1, 512), None, "N", "games at once; otherwise one for each core")
    option("timeout", values.number(0, 1e6, above=True), 60, "SECONDS", "after which a silent engine counts as hung")
    parser.add_argument("--pgn", type=Path, default="match.pgn", metavar="FILE", help="(default: %(default)s)")


def _check_files(arguments: argparse.Namespace, nets: list[Path]) -> None:
    for net in nets:
        with file_errors(net, "read the net"):
            if not net.stat().st_size or not net.is_file() or net.suffix.lower() == ".ckpt":
                raise TrainerError(f"{net}: expected a net as the engine loads it, such as a run's .pnn")
    if not (engine := shutil.which(arguments.engine)):
        hint = f"; did you mean ./{arguments.engine}?" * bool(shutil.which(f"./{arguments.engine}"))
        raise TrainerError(f"--engine {arguments.engine}: there is no such program, or it may not be run{hint}")
    check_output(arguments.pgn, filter(None, [*nets, Path(engine), arguments.openings]), [".pgn"])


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


async def _play(arguments: argparse.Namespace, openings: list["chess.Board"], standing: Standing) -> None:
    from cudatrainer.experiments.engine import EngineSetup
    from cudatrainer.experiments.match import Match

    options = {name.strip(): value.strip() for name, _, value in (o.partition("=") for o in arguments.option or ())}
    setup = EngineSetup(arguments.engine, arguments.netOption, options, arguments.nodes, arguments.timeout)
    concurrency = min(arguments.concurrency or usable_cores(), len(openings))
    async with Match(setup, [arguments.first, arguments.second], concurrency) as match:
        print(f"{arguments.first} against {arguments.second}, at {arguments.nodes:,} nodes a move", flush=True)
        with progress(lambda: f"Elo {elo_of(standing.score):+.0f}", 2 * len(openings), "games") as advance:
            async for pair in match.pairs(openings):
                with (
                    file_errors(arguments.pgn, "write"),
                    open(arguments.pgn, "a" if sum(standing.pairs) else "w", encoding="utf-8") as file,
                ):
                    file.write(pair.pgn)
                standing.add(*pair.half_points)
                advance(2)
                if arguments.sprt and standing.accepted(arguments.sprt) is not None:
                    return


def run(arguments: argparse.Namespace) -> None:
    if not importlib.util.find_spec("chess"):
        raise TrainerError("a match needs python-chess; install the extra cudatrainer[pgn]")
    _check_files(arguments, [arguments.first, arguments.second])
    standing = Standing()
    try:
        asyncio.run(_play(arguments, _openings(arguments), standing))
    finally:  # the games so far count, also after Ctrl-C or a crash
        if sum(standing.pairs):
            _report(standing, arguments.sprt)
            print(f"Wrote {arguments.pgn}")
