"""A match's games as PGN. Their tags are all that the same command needs to carry on."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import chess
import chess.engine
import chess.pgn

from cudatrainer.errors import file_errors
from cudatrainer.experiments.engine import FAULT_KINDS
from cudatrainer.experiments.match import Pair, Terms
from cudatrainer.support.text import printable

HALF_POINTS = {"1-0": 2, "1/2-1/2": 1, "0-1": 0}  # White's
TAG = re.compile(rb'\[(Round|Result|Ending|Match) "(.*)"\]')


class Outcome(NamedTuple):
    """Of a game, for the first side."""

    half_points: int
    fault: str | None  # the loser's


def outcome_of(is_second: bool, result: str, ending: str) -> Outcome:
    return Outcome(abs(2 * is_second - HALF_POINTS[result]), ending if ending in FAULT_KINDS else None)


def identity(facts: object, files: Iterable[Path]) -> str:
    """A net or an engine that has changed under its name makes another match."""
    digest = hashlib.sha256(ascii(facts).encode())
    for path in files:
        with file_errors(path, "read"), open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _comment(info: chess.engine.InfoDict) -> str:
    """The mover's score and the depth, as match runners write them and convertData reads them."""
    if "score" not in info:
        return ""
    score, mate = info["score"].relative.score(mate_score=0), info["score"].relative.mate()
    text = f"{score / 100:+.2f}" if mate is None else f"+M{2 * mate - 1}" if mate > 0 else f"-M{-2 * mate}"
    return f"{text}/{info.get('depth', 0)}"


def _tag(text: object) -> str:
    return printable(str(text)).replace("\\", "\\\\").replace('"', '\\"')


def as_pgn(pair: Pair, names: Sequence[str], event: str, terms: Terms, match: str) -> str:
    texts = []
    for white, played in enumerate(pair.games):
        game = chess.pgn.Game.from_board(pair.opening)
        node = game.end()
        for move, info in played.plies:
            node = node.add_variation(move, comment=_comment(info))
        tags = {"Event": event, "Date": f"{date.today():%Y.%m.%d}", "Round": f"{pair.number}.{white + 1}"}
        tags |= {"White": names[white], "Black": names[1 - white], "Result": played.result, "Ending": played.ending}
        tags |= {"TimeControl": str(terms.control or "-"), "Match": match}
        game.headers.update({name: _tag(value) for name, value in tags.items()})
        texts.append(game.accept(chess.pgn.StringExporter()) + "\n\n")
    return "".join(texts)


def _games_of(path: Path, match: str) -> Iterator[dict[str, str]]:
    """Their tags, of which `Match` is the last."""
    tags = {}
    with file_errors(path, "read"), open(path, "rb") as file:
        for found in filter(None, map(TAG.match, file)):
            tags[found[1].decode()] = found[2].decode(errors="replace")
            if "Match" in tags:
                if tags.pop("Match") == match and len(tags) == 3 and tags["Result"] in HALF_POINTS:
                    yield tags
                tags = {}


def recorded_pairs(path: Path, match: str) -> dict[int, tuple[Outcome, Outcome]]:
    """By their numbers. One that is there twice counts once."""
    games: dict[int, dict[str, Outcome]] = defaultdict(dict)
    for tags in _games_of(path, match) if path.exists() else ():
        if found := re.fullmatch(r"([0-9]{1,9})\.([12])", tags["Round"]):
            games[int(found[1])][found[2]] = outcome_of(found[2] == "2", tags["Result"], tags["Ending"])
    return {number: (both["1"], both["2"]) for number, both in sorted(games.items()) if len(both) == 2}
