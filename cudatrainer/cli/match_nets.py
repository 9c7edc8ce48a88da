"""Lets net A play net B in a UCI engine, in pairs of games, and prints A's Elo. The same command carries on."""

import argparse
import asyncio
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from cudatrainer.cli import engine_options
from cudatrainer.cli.engine_options import NODES, add_option, add_uci_option, engine_command, files_of_command
from cudatrainer.device import usable_cores
from cudatrainer.errors import TrainerError
from cudatrainer.experiments.elo import Standing, elo_of
from cudatrainer.experiments.game_rules import Adjudication, time_control
from cudatrainer.experiments.pgn_file import PgnFile
from cudatrainer.experiments.sprt import BOUND, MODELS, NORMALIZED, Sprt
from cudatrainer.support import values
from cudatrainer.support.interrupts import until_a_signal
from cudatrainer.support.log import log
from cudatrainer.support.outputs import check_output
from cudatrainer.support.progress import progress

if TYPE_CHECKING:
    import chess

    from cudatrainer.experiments.match import Match, Side, Terms
    from cudatrainer.experiments.match_record import Outcome

GAMES, SPRT_GAMES, MAX_GAMES = 1000, 20_000, 200_000
RANDOM_PLIES, BUILT_IN = 8, "builtin"
MOST_ELO = 500


def _bounds(text: object) -> tuple[float, ...]:
    bounds = values.several(values.number(-MOST_ELO, MOST_ELO))(text)
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError("a lower and a higher Elo, such as 0,5")
    return bounds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help=f"a net file that the engine can load, or {BUILT_IN} for its own")
    parser.add_argument("second", metavar="B", help="another")
    engine_options.add_engine(parser)
    add_option(
        parser, "tc", time_control, None, "SECONDS+INCREMENT", "a time control, such as 8+0.08, in place of those"
    )
    parser.add_argument(
        "--engineB", metavar="COMMAND", help="another engine for B, such as a build for its architecture"
    )
    for side in "AB":
        add_uci_option(parser, f"option{side}", f"a UCI option for {side} alone")
    games = values.integer(2, MAX_GAMES, 2)
    add_option(parser, "games", games, None, "N", f"at most; else {GAMES}, or {SPRT_GAMES} under --sprt")
    add_option(parser, "sprt", _bounds, None, "ELO0,ELO1", "stop once A's Elo is shown to be nearer to one of these")
    add_option(parser, "sprtModel", values.word_of(MODELS), None, "|".join(MODELS), f"of those; else {NORMALIZED}")
    add_option(
        parser, "randomPlies", values.integer(0, 40), None, "N", f"of a random opening (default: {RANDOM_PLIES})"
    )
    engine_options.add_games(parser, Adjudication())
    parser.add_argument(
        "--pgn", type=Path, default="match.pgn", metavar="FILE", help="gets the games added (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the games that the PGN file already holds")
    parser.add_argument("--trustNets", action="store_true", help="skip the checks that the engine has loaded the nets")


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


def _sides(arguments: argparse.Namespace, commands: list[list[str]], has_chess960: bool) -> list["Side"]:
    from cudatrainer.experiments.engine import EngineSetup
    from cudatrainer.experiments.match import Side
    from cudatrainer.experiments.uci_options import options_from

    names, net_option, sides = (arguments.first, arguments.second), arguments.netOption, []
    limits = arguments.nodes or NODES, arguments.depth, arguments.timeout
    for letter, name, command, own in zip("AB", names, commands, (arguments.optionA, arguments.optionB), strict=True):
        options = options_from([arguments.option, own], net_option, has_chess960)
        label = f"{name} ({letter})" if names[0] == names[1] else name
        sides.append(Side(label, EngineSetup(command, net_option, options, *limits), _net_named(name)))
    return sides


def _net_named(name: str) -> Path | None:
    return None if name == BUILT_IN else Path(name)


def _limit(match: "Match", terms: "Terms") -> str:
    nodes, depth = match.sides[0].setup.nodes, match.sides[0].setup.depth
    if terms.control:
        return f"a time control of {terms.control}"
    if match.overrun:
        return f"depth {depth}, since the engine ignores --nodes (it reported {match.overrun.nodes:,} for {nodes:,})"
    return f"depth {depth}" if depth else f"{nodes:,} nodes a move"


class _Contest:
    """A match's games so far, from its PGN file and as they are played."""

    def __init__(self, sides: list["Side"], terms: "Terms", sprt: Sprt | None, identity: str) -> None:
        self._sides, self._terms, self._sprt, self._identity = sides, terms, sprt, identity
        self.standing, self.played = Standing(), 0
        self._names = [side.name for side in sides]

    @property
    def is_decided(self) -> bool:
        return self._sprt is not None and self._sprt.accepted(self.standing.pairs) is not None

    def count(self, games: tuple["Outcome", ...]) -> None:
        self.standing.add(*(game.half_points for game in games))
        self.standing.faults.update((game.half_points > 0, game.fault) for game in games if game.fault)

    async def play(self, openings: dict[int, "chess.Board"], concurrency: int, pgn: PgnFile) -> None:
        from cudatrainer.experiments.match import Match
        from cudatrainer.experiments.match_record import as_pgn, outcome_of

        standing = self.standing
        async with Match(self._sides, self._terms, min(concurrency, len(openings))) as match:
            print(f"{' against '.join(self._names)}, at {_limit(match, self._terms)}", flush=True)
            with progress(lambda: f"Elo {elo_of(standing.score):+.0f}", 2 * len(openings), "games") as advance:
                async for pair in match.pairs(openings.items()):
                    pgn.append(as_pgn(pair, self._names, match.event, self._terms, self._identity))
                    self.count(tuple(outcome_of(bool(k), g.result, g.ending) for k, g in enumerate(pair.games)))
                    self.played += 2
                    advance(2)
                    for fault in filter(None, (game.fault for game in pair.games)):
                        if standing.has_too_many_faults:
                            raise TrainerError(f"too many games have been forfeited. The last: {fault}")
                        log.warning(f"a game of pair {pair.number} is forfeited: {fault}")
                    if self.is_decided:
                        return

    def report(self) -> None:
        standing, sprt = self.standing, self._sprt
        print("Games {:,}: {:,} won, {:,} drawn, {:,} lost".format(sum(standing.games), *standing.games[::-1]), end="")
        print(f", score {standing.score:.1%}")
        for (side, kind), count in sorted(standing.faults.items()):
            print(f"Of those, {self._names[side]} has lost {count:,} by {kind}")
        print(f"Pairs with 0, 0.5, 1, 1.5 and 2 points: {', '.join(map(str, standing.pairs))}")
        if standing.is_void:
            return print("So many forfeits say nothing of the nets' Elo")
        print("Elo {:+.1f}, 95% interval {:+.1f} to {:+.1f}".format(elo_of(standing.score), *standing.interval()))
        if sprt:
            accepted, ratio = sprt.accepted(standing.pairs), sprt.log_likelihood_ratio(standing.pairs)
            verdict = "undecided" if accepted is None else f"H{accepted} accepted"
            bounds = f"{sprt.elo0:g} against {sprt.elo1:g} {sprt.model} Elo"
            print(f"SPRT of {bounds}: {verdict}, LLR {ratio:+.2f} of +-{BOUND:.2f}")


def run(arguments: argparse.Namespace) -> int:
    engine_options.check_usage(arguments)
    from cudatrainer.experiments.match import Terms
    from cudatrainer.experiments.match_record import identity, recorded_pairs

    if arguments.sprtModel and not arguments.sprt:
        raise TrainerError("--sprtModel has no effect without --sprt")
    commands = [engine_command(arguments.engine), engine_command(arguments.engineB or arguments.engine, "--engineB")]
    nets = [net for net in map(_net_named, (arguments.first, arguments.second)) if net]
    for net in nets:
        engine_options.check_net(net)
    inputs = [
        *nets,
        *(path for each in commands for path in files_of_command(each)),
        *filter(None, [arguments.openings]),
    ]
    check_output(arguments.pgn, inputs, [".pgn"], overwrite=arguments.overwrite)
    openings = dict(enumerate(_openings(arguments), 1))
    sides = _sides(arguments, commands, any(board.chess960 for board in openings.values()))
    terms = Terms(Adjudication(arguments.winAt, arguments.drawAt), arguments.tc, arguments.trustNets)
    facts = (
        [(side.name, side.setup._replace(timeout=0)) for side in sides],
        terms,
        arguments.seed,
        arguments.randomPlies,
    )
    sprt = arguments.sprt and Sprt(arguments.sprt[0], arguments.sprt[1], arguments.sprtModel or NORMALIZED)
    contest = _Contest(sides, terms, sprt, match := identity(facts, inputs))
    for number, games in ({} if arguments.overwrite else recorded_pairs(arguments.pgn, match)).items():
        if openings.pop(number, None) is not None:
            contest.count(games)
    if earlier := sum(contest.standing.games):
        print(f"{arguments.pgn} has {earlier:,} games of this match already")
    with closing(PgnFile(arguments.pgn, arguments.overwrite)) as pgn:
        try:
            if not openings or (earlier and contest.is_decided):
                return 0
            return asyncio.run(until_a_signal(contest.play(openings, arguments.concurrency or usable_cores(), pgn)))
        finally:  # the games so far count, also after a signal or a crash
            if sum(contest.standing.pairs):
                contest.report()
            if contest.played:
                if pgn.had_games and not earlier:
                    print("The PGN file has kept its earlier games, which this report does not count")
                print(f"Wrote {arguments.pgn}")
