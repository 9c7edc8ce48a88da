"""The rows of the listed tables, by walking the board. It shares no table with the kernels."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from kernels.spec import BUCKET_ROWS, Table

LETTERS = "PNBRQK"
Board: TypeAlias = dict[int, tuple[int, str]]  # by square: whether the piece is the opponent's, and its letter


def _reaches(piece: str, is_enemy: int, source: int, target: int) -> bool:
    ranks, files = target // 8 - source // 8, target % 8 - source % 8
    if piece == "P":
        return 8 <= source < 56 and abs(files) == 1 and ranks == (-1 if is_enemy else 1)
    is_diagonal, is_straight = abs(files) == abs(ranks) != 0, (files == 0) != (ranks == 0)
    by_piece = (
        abs(files * ranks) == 2,
        is_diagonal,
        is_straight,
        is_diagonal or is_straight,
        max(files**2, ranks**2) == 1,
    )
    return by_piece["NBRQK".index(piece)]


@functools.cache
def _pairs(piece: str, is_enemy: int) -> list[dict[int, tuple[int, range]]]:
    """[source][target]: the pair's number, and the squares between the two."""
    pairs, count = [dict[int, tuple[int, range]]() for _ in range(64)], 0
    for source, target in np.ndindex(64, 64):
        if _reaches(piece, is_enemy, source, target):
            distance = 1 if piece == "N" else max(abs(target // 8 - source // 8), abs(target % 8 - source % 8))
            step = (target - source) // distance
            pairs[source][target], count = (count, range(source + step, target, step)), count + 1
    return pairs


@functools.cache
def _attackers(all_victims: tuple[str, ...]) -> tuple[dict[str, tuple[str, int, int]], int]:
    """By attacker: its victims, how many pairs of squares it can join, and its first row. Then the rows of one side."""
    attackers, start = {}, 0
    for attacker, victims in zip(LETTERS, (each.replace("none", "") for each in all_victims), strict=True):
        pairs = sum(map(len, _pairs(attacker, 0)))
        attackers[attacker] = victims, pairs, start
        start += 2 * len(victims) * pairs
    return attackers, start


def _threats(board: Board, inputs: Any) -> list[int]:
    (attackers, side_rows), rows = _attackers(inputs.victims), []
    for source, (is_enemy, attacker) in board.items():
        victims, pairs, start = attackers[attacker]
        for target, (number, between) in _pairs(attacker, is_enemy)[source].items():
            hits_enemy, victim = board.get(target, (0, "-"))
            is_repeat = victim == attacker and source < target and (attacker != "P" or hits_enemy != is_enemy)
            if victim in victims and not is_repeat and board.keys().isdisjoint(between):
                slot = victims.index(victim) + len(victims) * hits_enemy
                rows.append(side_rows * is_enemy + start + pairs * slot + number)
    return rows


def _pawn_pairs(board: Board, inputs: Any) -> list[int]:
    pawns = (
        48 * is_enemy + square - 8 for square, (is_enemy, piece) in board.items() if piece == "P" and 8 <= square < 56
    )
    return [j * (j - 1) // 2 + i for i, j in itertools.combinations(sorted(pawns), 2) if abs(i % 8 - j % 8) < 2]


LISTERS: dict[str, Callable[[Board, Any], list[int]]] = {"TI": _threats, "PP": _pawn_pairs}


@functools.lru_cache(1 << 14)
def _rows(table: Table, pieces: tuple[int, ...]) -> np.ndarray:
    board = {piece % 64: (piece // 384, LETTERS[piece // 64 % 6]) for piece in pieces}
    return np.array(LISTERS[table.name](board, table.inputs), int)


def listed_rows(table: Table, features: np.ndarray) -> np.ndarray:
    """From the features of one perspective, without their filling."""
    return _rows(table, tuple((features % BUCKET_ROWS).tolist()))
