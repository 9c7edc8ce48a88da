"""The scores in a game's PGN comments, as GUIs and match runners write them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cudatrainer.board.records import NOT_A_SCORE
from cudatrainer.dataset.importers.entries import mate_score

_SCORE = r"(?P<sign>[+-]?)(?P<mate>[M#]?)(?P<late_sign>[+-]?)(?P<size>[0-9]{1,9})(?P<fraction>%s[0-9]{1,20})?"
_WITH_POINT, _WITH_POINT_OR_COMMA = _SCORE % r"\.", _SCORE % "[.,]"
_START = r"\{\s*+(?:\([^()]*+\)\s*+)?"  # the move that the engine expected, or its line, may come first
_END = r"(?=[\s,;}])"
WITH_DEPTH = re.compile(rf"{_START}{_WITH_POINT_OR_COMMA}(?P<depth>/[0-9]+)(?:/[0-9.]+[kM]?)?{_END}")
# A bare number could be a time or prose.
WITHOUT_DEPTH = re.compile(rf"{_START}(?=[+-]?M|[+-][0-9]+\.|0\.00){_WITH_POINT}(?P<depth>){_END}")
WHITE_VALUE = re.compile(rf"\bwv=\s*+{_WITH_POINT}(?P<depth>){_END}")
EVAL = re.compile(rf"\[%eval\s*+{_WITH_POINT}(?P<depth>[,/]-?[0-9]+)?\s*+\]")

WRAPPED_NUMBER = re.compile(r"(?<=[-+./,#])\n(?=[0-9])|\n(?=[0-9.,]{0,12}[/\]])")
DECIMAL_COMMA = re.compile(r"\[%eval\s*+(-0,[0-9]|-?[0-9]{1,9},0[0-9])")
PROSE = re.compile(r"\s+[A-Za-z]")
NO_SCORE = re.compile(
    r"^\{\s*book\b.*|\[%(?!eval)[^\][]*+\]|1/2-1/2|\b(1-0|0-1)\b|\b[0-9.,]{1,20}\s?m?s(ec)?\b", re.I | re.S
)
LIKE_A_SCORE = re.compile(
    r"(?<![\w+-])[+-][0-9]|[0-9][.,/][0-9]|\b(eval|score|cp|wv|ev)\W{1,3}[0-9#M]|^\{\s*+[0-9]++\s*+\}"
)


class Score(NamedTuple):
    value: int  # a pawn is 100
    is_movers: bool  # else White's
    is_after_the_move: bool


def _value(found: re.Match[str], is_in_pawns: bool) -> int:
    size = float(found["size"] + (found["fraction"] or "").replace(",", "."))
    units = mate_score(int(size)) if found["mate"] else int(size * (100 if is_in_pawns else 1) + 0.5)
    return min(units, NOT_A_SCORE - 1) * (-1 if "-" in found["sign"] + found["late_sign"] else 1)


def _is_whole(found: re.Match[str]) -> bool:
    """So that its unit is in doubt."""
    return not found["fraction"] and not found["mate"] and int(found["size"]) != 0


def _engine_score(comment: str) -> re.Match[str] | None:
    """Exporters wrap lines anywhere, even within a number."""
    unwrapped = WRAPPED_NUMBER.sub("", comment) if "\n" in comment else comment
    found = WITH_DEPTH.match(unwrapped) or WITHOUT_DEPTH.match(unwrapped) or WITHOUT_DEPTH.match(comment)
    is_prose = found and _is_whole(found) and not found["sign"] and PROSE.match(unwrapped, found.end())
    return None if is_prose and found and found[0].endswith("1/2") else found


def scores_in(comments: Sequence[str]) -> list[list[Score]]:
    """The scores in each comment of a game. A whole number is in centipawns, unless the game has fractions of pawns."""
    joined = [comment.replace("\n", "") for comment in comments]
    by_engines, evals = list(map(_engine_score, comments)), list(map(EVAL.search, joined))
    engines_use_pawns, evals_use_pawns = (
        any(found and found["fraction"] for found in each) for each in (by_engines, evals)
    )
    is_lone_number = sum(map(bool, by_engines)) == 1  # which could be a date or a round
    scores: list[list[Score]] = [[] for _ in comments]
    for text, by_engine, evaluation, found in zip(joined, by_engines, evals, scores, strict=True):
        if by_engine and not (
            _is_whole(by_engine) and (engines_use_pawns or (is_lone_number and not by_engine["sign"]))
        ):
            found.append(Score(_value(by_engine, engines_use_pawns), True, False))
        elif "wv=" in text and (value := WHITE_VALUE.search(text)) and not _is_whole(value):
            found.append(Score(_value(value, True), False, False))
        if evaluation and (not _is_whole(evaluation) or evaluation["depth"] or evals_use_pawns):
            is_in_pawns = bool(evaluation["fraction"] or not evaluation["depth"])
            found.append(Score(_value(evaluation, is_in_pawns), False, True))
    return scores


def looks_like_a_score(comment: str) -> bool:
    return bool(LIKE_A_SCORE.search(NO_SCORE.sub("", comment)))
