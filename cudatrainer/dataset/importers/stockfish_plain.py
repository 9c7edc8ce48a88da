"""Stockfish's text: `key value` lines, and a line `e` after each position."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cudatrainer.board.fen import NO_EN_PASSANT
from cudatrainer.board.moves import Move
from cudatrainer.dataset.importers.catalogue import Dialect
from cudatrainer.dataset.importers.entries import (
    FAULTS,
    NO_MOVE_NUMBER,
    NOISY_MOVE,
    UNREADABLE_LINE,
    Entries,
    move_code,
    turn_results,
    turn_scores,
)
from cudatrainer.dataset.importers.lines import OVERLONG_LINE, read_blocks
from cudatrainer.dataset.importers.one_line import LineParser
from cudatrainer.dataset.importers.source import Source
from cudatrainer.dataset.importers.tally import Tally

KEYS = "fen", "score", "result", "move", "ply"
REQUIRED_KEYS = KEYS[:3]
RESULT_CODES = -1.0, 0.0, 1.0
RESULT = re.compile(r"[+-]?[01](\.0+)?")
MOVE = re.compile("([a-h][1-8])([a-h][1-8])([nbrq]?)|0000|none|null|[(]none[)]|")
SQUARES = {file + rank: 8 * r + f for r, rank in enumerate("12345678") for f, file in enumerate("abcdefgh")}
PLY = re.compile("[0-9]{0,5}")


class Record(NamedTuple):
    line: int
    text: str  # in bullet's layout, but with labels for the side to move
    origin: int  # 0 and 0 without a move
    target: int
    promotion: int
    fullmove: int


def _record(line: int, values: dict[str, str]) -> Record:
    """Stockfish would fill in a missing key from the record before, which mislabels the position."""
    for key in REQUIRED_KEYS:
        if key not in values:
            raise ValueError(f"it has no {key}")
    move, ply = MOVE.fullmatch(values.get("move", "").lower()), values.get("ply", "")
    for key, is_valid in (("result", RESULT.fullmatch(values["result"])), ("move", move), ("ply", PLY.fullmatch(ply))):
        if not is_valid:
            raise ValueError(f"{values[key][:20]!r} is no {key}")
    text = f"{values['fen']} | {values['score']} | {values['result']}"
    if "#" in text:
        raise ValueError("a stray #")
    origin, target, promotion = move.groups() if move and move[1] else ("a1", "a1", "")
    fullmove = int(ply) // 2 + 1 if ply else NO_MOVE_NUMBER
    return Record(line, text, SQUARES[origin], SQUARES[target], " nbrq".index(promotion or " "), fullmove)


def _entries(records: list[Record], parser: LineParser) -> Entries:
    lines, texts, *columns = zip(*records, strict=True)
    entries, good = parser.parse("\n".join(texts), lines)
    origin, target, promotion, fullmove = np.array(columns, np.int64)[:, good]
    black = entries["black_to_move"] == 1
    turn_scores(entries)
    turn_results(entries)
    entries["fullmove"] = np.where(entries["fullmove"] == NO_MOVE_NUMBER, fullmove, entries["fullmove"])
    enemies = np.where(black, entries["occupied"] ^ entries["black"], entries["black"])
    by_pawn = (entries["ones"] | entries["twos"] | entries["fours"]) >> origin & 1 == 0
    en_passant = (
        by_pawn & (entries["en_passant"] != NO_EN_PASSANT) & (target == 40 - 24 * black + entries["en_passant"])
    )
    entries["drop"][(origin != target) & ((enemies >> target & 1 == 1) | en_passant | (promotion > 0))] = NOISY_MOVE
    castles = ((entries["ones"] & entries["fours"]) >> origin & 1 == 1) & (np.abs(target - origin) == 2)
    target = np.where(castles, origin & 56 | 7 * (target > origin), target)
    entries["move"] = move_code.py_func(Move(origin, target, promotion, castles))
    return entries


def read(source: Source, tally: Tally, _: Dialect) -> Iterator[Entries]:
    values: dict[str, str] = {}
    start, parser = 0, LineParser(tally, RESULT_CODES)
    for first, text in read_blocks(source, tally):
        records = []
        for number, line in enumerate(text.split("\n"), first):
            key, *value = line.split(None, 1) or [""]
            key = key.lower()
            if key in KEYS and value:
                if key == "fen" and "/" not in line and not start:  # a header
                    continue
                if key in values:
                    tally.reject(f"line {start}", "no line `e` closes it")
                    values = {}
                start, values[key] = start if values else number, value[0].rstrip()
            elif key == "e":
                try:
                    records.append(_record(start, values))
                except ValueError as error:
                    tally.reject(f"line {start if values else number}", str(error))
                values = {}
            elif key == OVERLONG_LINE:
                tally.reject(f"line {number}", FAULTS[UNREADABLE_LINE])
        if records:
            yield _entries(records, parser)
    if values:
        tally.cut(f"in the record at line {start}")
