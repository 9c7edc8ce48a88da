"""Whether an engine really plays with the two nets.

UCI has no way to refuse an option. Some engines say so in words, and most then play on with another net or none.
"""

import filecmp
import functools
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import chess

from cudatrainer.errors import TrainerError
from cudatrainer.experiments.engine import Engine, EngineFault, running
from cudatrainer.experiments.openings import at_random
from cudatrainer.formats.net_files import container_of
from cudatrainer.support.file_kinds import head_of
from cudatrainer.support.log import log

COMPLAINT = re.compile(
    r"\b(fail|error|can ?not|can't|could ?n[o']t|unable|invalid|unsupported|incompatible|mismatch|no such|wrong"
    r"|corrupt|truncated|not (found|loaded)|too (short|small|large|big)|fall(ing)? back)",
    re.IGNORECASE,
)
_FAULTS = r"(errors?|fail(ed|ures?)|mismatch(es)?)"
# These only sound like complaints: "0 errors", "errors: none" and "rounding error 0.002".
REASSURANCE = re.compile(
    rf"(?<![\w.])(0|no|zero|without( any)?) {_FAULTS}\b|\b{_FAULTS} ?[:=] ?(0|none)(?= *($|[,;)]|\w+ ?[:=]))"
    r"|\b(rounding|quanti[sz]ation|max|mean|rms) error\b",
    re.IGNORECASE,
)
# In each, White is to move and has a queen more, and then a queen less.
QUEEN_PROBES = (
    ("rnb1kbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w - - 0 1", "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNB1KBNR w - - 0 1"),
    (
        "3r2k1/pp3ppp/2p1pn2/8/8/2P1PN2/PP2QPPP/3R2K1 w - - 0 20",
        "2r3k1/pp2qppp/2p1pn2/8/8/2P1PN2/PP3PPP/3R2K1 w - - 0 20",
    ),
)
# A few equal scores prove that two engines have one net, but it takes many equal moves.
SCORED_PROBES, RANDOM_PROBES, PROBE_PLIES = 5, 100, 30
JUNK_BYTES = 41
WAY_ROUND = " (--trustNets plays all the same)"


@functools.cache
def _probes() -> list[chess.Board]:
    """The first is level, since Stockfish up to 15.1 does not ask its net where one side is far ahead."""
    played = (chess.Board(board.fen()) for board in at_random(PROBE_PLIES, RANDOM_PROBES, seed=1))
    return [chess.Board(), *(chess.Board(fen) for fens in QUEEN_PROBES for fen in fens), *played]


async def _search_alike(one: Engine, other: Engine) -> bool:
    scored = 0
    for board in _probes():
        (move, info), (other_move, other_info) = [await engine.search(board, object()) for engine in (one, other)]
        if (move, info.get("score")) != (other_move, other_info.get("score")):
            return False
        if (scored := scored + ("score" in info)) == SCORED_PROBES:
            break
    return True


def is_complaint(line: str) -> bool:
    return bool(COMPLAINT.search(REASSURANCE.sub("", line)))


def refuse_complaints(engine: Engine, way_round: str = WAY_ROUND) -> None:
    if any(map(is_complaint, engine.remarks_on_net())):
        raise engine.error(f"the engine refuses the net{way_round}", engine.lines_on_net)


async def _values_a_queen(engine: Engine) -> bool:
    searches = [[await engine.search(chess.Board(fen), object()) for fen in fens] for fens in QUEEN_PROBES]
    scores = [[info["score"].white() for _, info in pair if "score" in info] for pair in searches]
    return not any(len(pair) == 2 and pair[0] <= pair[1] for pair in scores)


async def _stays_with(kept: Engine, offered: Engine) -> bool:
    """Whether an engine with the net of `kept` searches as before after it is given that of `offered`."""
    with suppress(TrainerError):  # an engine need not survive a second net
        async with running(kept.setup, kept.net) as trial:
            assert offered.net
            await trial.load(offered.net)
            return await _search_alike(trial, kept)
    return False


async def _plays_its_own_net(engine: Engine) -> bool:
    with suppress(TrainerError):  # an engine need not have a net of its own
        async with running(engine.setup, None) as bare:
            return await _search_alike(bare, engine)
    return False


def _wording(engine: Engine) -> set[str]:
    """What it says of its net, without the sizes, times and hashes."""
    return {re.sub(r"\w*\d\w*", "", line) for line in engine.remarks_on_net()}


async def _ignored(table: Sequence[Engine]) -> Engine | None:
    """The one that lacks its net. To search like the built-in net proves nothing alone: the file may be that net."""
    stays = [await _stays_with(kept, offered) for offered, kept in (table, table[::-1])]
    if sum(stays) == 1:  # if both stay, the engine loads only one net in its life
        return table[stays.index(True)]
    for engine, other in (table, table[::-1]):
        if _wording(engine) - _wording(other) and await _plays_its_own_net(engine):
            return engine
    return None


async def _would_tell(engine: Engine) -> bool:
    """Whether a file that is no net makes any difference to what it says or plays, or ends it."""
    assert engine.net
    with tempfile.TemporaryDirectory() as folder, suppress(EngineFault):
        (junk := Path(folder, engine.net.name)).write_bytes(bytes(JUNK_BYTES))
        async with running(engine.setup, junk) as trial:
            return not await _search_alike(trial, engine) or _wording(trial) != _wording(engine)
    return True


async def check_loaded(engine: Engine, way_round: str = WAY_ROUND) -> None:
    """For an engine that has no twin to compare it with. The file may be its built-in net, so that proves nothing."""
    is_as_without = await _plays_its_own_net(engine)
    refuse_complaints(engine, way_round)
    if is_as_without and not await _would_tell(engine):
        raise engine.error(
            f"nothing shows that the engine has loaded the net, since it plays as without{way_round}",
            engine.lines_on_net,
        )


async def _check_twins(table: Sequence[Engine]) -> None:
    first, second = table
    if await _search_alike(first, second):
        problem = f"{first.name} searches exactly alike with {first.net} and {second.net}: either it has not loaded "
        problem += f"them, or they give the same evals{WAY_ROUND}"
        raise first.error(problem, first.lines_on_net) if first.lines_on_net else TrainerError(problem)
    if ignored := await _ignored(table):
        raise ignored.error(
            f"the engine has not loaded the net, and plays with another{WAY_ROUND}", ignored.lines_on_net
        )


async def check_nets(table: Sequence[Engine]) -> None:
    first, second = table
    nets = [engine.net for engine in table if engine.net]
    is_one_build = len(nets) == 2 and first.setup.command == second.setup.command
    # A compressed net has no certain size, and its engine checks the header's hash.
    tells_width = is_one_build and (container := container_of(head_of(nets[0]))) and container.tells_width
    if is_one_build and nets[0].stat().st_size != nets[1].stat().st_size and not tells_width:
        log.warning(f"{first.net} and {second.net} differ in size: does one build of the engine read both?")
    for engine in (each for each in table if each.net):
        is_sane = await _values_a_queen(engine)
        refuse_complaints(engine)  # some engines load a net only when they first search
        if not is_sane:
            log.warning(f"with {engine.net}, the engine does not value a queen: is it built for this architecture?")
    if is_one_build and first.setup == second.setup and not filecmp.cmp(nets[0], nets[1], shallow=False):
        return await _check_twins(table)
    for engine in (each for each in table if each.net):
        await check_loaded(engine)
