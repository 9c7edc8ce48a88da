"""Lets a UCI engine play itself on all cores, and writes the games as viriformat. The same command carries on."""

import argparse
import asyncio
import signal
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli import engine_options
from cudatrainer.cli.engine_options import NODES, add_option, engine_command, files_of_command
from cudatrainer.cli.options import checked
from cudatrainer.device import usable_cores
from cudatrainer.errors import TrainerError
from cudatrainer.experiments.game_rules import Adjudication, Streak
from cudatrainer.support import values
from cudatrainer.support.interrupts import interrupted_by_any_signal, until_a_signal
from cudatrainer.support.outputs import check_output
from cudatrainer.support.progress import progress

if TYPE_CHECKING:
    from cudatrainer.experiments.game_files import GameFiles
    from cudatrainer.experiments.self_play import SelfPlay

USUAL = Adjudication(Streak(2000, 5), Streak(10, 10, 70), 500)
RANDOM_PLIES, PLIES_AFTER_A_BOOK = 8, 2
DECIDING = "netOption", "depth", "chess960", "maxOpeningScore", "winAt", "drawAt", "seed", "holdOut"


def configure(parser: argparse.ArgumentParser) -> None:
    engine_options.add_engine(parser)
    parser.add_argument(
        "--net", type=Path, metavar="FILE", help="for the engine to load; otherwise it plays with its own"
    )
    games = values.count(1, 10**9)
    parser.add_argument("--games", type=checked(games), required=True, metavar="N", help="in all, such as 20K")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.vf")
    add_option(parser, "holdOut", values.number(1e-4, 0.5), None, "SHARE", "of the games go into the folder validation")
    lengths = f"or one more, in each opening (default: {RANDOM_PLIES}, or {PLIES_AFTER_A_BOOK} after a book's)"
    add_option(parser, "randomPlies", values.integer(1, 40), None, "N", lengths)
    add_option(
        parser, "chess960", values.number(0, 1), 0.0, "SHARE", "of the games begin as double Fischer random chess"
    )
    most = values.or_none(values.integer(0, 100_000))
    add_option(parser, "maxOpeningScore", most, USUAL.lopsided, "N", "an opening with a larger score is dropped")
    engine_options.add_games(parser, USUAL)
    parser.add_argument("--overwrite", action="store_true", help="begin anew, in place of any games that are there")
    parser.add_argument("--trustNet", action="store_true", help="skip the check that the engine has loaded --net")


def _generate(playing: "SelfPlay", files: "GameFiles", games: int) -> int:
    from cudatrainer.dataset.exporters.viriformat import encode

    if had := sum(file.games for file in files.files):
        print(
            f"{files.paths[0]} has {had:,} games already{', with those held out' * (len(files.files) > 1)}", flush=True
        )
    positions, status = 0, 0
    try:
        with (
            progress("Playing", games - had, "games") as advance,
            closing(playing.games(files.missing(games))) as played,
            interrupted_by_any_signal(),
        ):
            for number, entries in played:
                files.add(number, encode(entries)[0])
                positions += len(entries)
                advance(1)
    except KeyboardInterrupt as interrupt:
        status = 128 + next(iter(interrupt.args), signal.SIGINT)
    finally:
        counts = playing.counts
        if counts["games"]:
            print(f"Played {counts['games']:,} games with {positions:,} positions")
            print(f"Dropped {counts['lopsided']:,} lopsided openings and {counts['faults']:,} games with a fault")
            print(*(f"{file.path} has {file.games:,} games" for file in files.files), sep="\n")
    return status


def run(arguments: argparse.Namespace) -> int:
    engine_options.check_usage(arguments)
    from cudatrainer.experiments.books import read_book
    from cudatrainer.experiments.engine import EngineSetup
    from cudatrainer.experiments.game_files import GameFiles
    from cudatrainer.experiments.match_record import identity
    from cudatrainer.experiments.openings import Starts
    from cudatrainer.experiments.self_play import Player, SelfPlay, try_out
    from cudatrainer.experiments.uci_options import options_from

    command, net, book = engine_command(arguments.engine), arguments.net, arguments.openings
    if net:
        engine_options.check_net(net)
    if arguments.out.suffix.lower() != ".vf":
        raise TrainerError(
            f"{arguments.out}: the games are viriformat, so name a .vf file; convertData makes others of it"
        )
    inputs = {
        "--engine": files_of_command(command),
        "--net": [net] if net else [],
        "--openings": [book] if book else [],
    }
    options = options_from([arguments.option], arguments.netOption, arguments.chess960 > 0)
    plies, nodes = arguments.randomPlies or (PLIES_AFTER_A_BOOK if book else RANDOM_PLIES), arguments.nodes or NODES
    settings = {f"--{flag}": getattr(arguments, flag) for flag in DECIDING} | {"--option": options, "--nodes": nodes}
    settings |= {flag: identity(command[1:] * (flag == "--engine"), paths) for flag, paths in inputs.items()}
    files = GameFiles(arguments.out, settings | {"--randomPlies": plies}, arguments.seed, arguments.holdOut or 0)
    for path in files.paths:
        check_output(path, (each for paths in inputs.values() for each in paths), overwrite=True, needs_folder=False)
    if not arguments.overwrite:
        files.require_own()
    starts = Starts(read_book(book) if book else None, plies, arguments.chess960, arguments.seed)
    setup = EngineSetup(command, arguments.netOption, options, nodes, arguments.depth, arguments.timeout)
    player = Player(setup, net, Adjudication(arguments.winAt, arguments.drawAt, arguments.maxOpeningScore))
    if status := asyncio.run(until_a_signal(try_out(player, arguments.trustNet, arguments.chess960 > 0))):
        return status
    with files.open(arguments.overwrite):
        return _generate(SelfPlay(player, starts, arguments.concurrency or usable_cores()), files, arguments.games)
