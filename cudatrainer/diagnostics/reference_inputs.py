"""The rows of the listed tables, by walking the board. It shares no table with the kernels."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from kernels.spec import BUCKET_ROWS, Table

LETTERS = "PNBRQK"
Board: TypeAlias = dict[int, tuple[int, str]]  # by square: whether the piece is the opponent's, and its letter
Threat: TypeAlias = tuple[int, str, int, str, int, int]  # the attacker and the victim as on a board, and their squares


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
def _targets(piece: str, is_enemy: int) -> list[dict[int, range]]:
    """[source][target]: the squares between the two."""
    targets = [dict[int, range]() for _ in range(64)]
    for source, target in itertools.product(range(64), repeat=2):
        if _reaches(piece, is_enemy, source, target):
            distance = 1 if piece == "N" else max(abs(target // 8 - source // 8), abs(target % 8 - source % 8))
            step = (target - source) // distance
            targets[source][target] = range(source + step, target, step)
    return targets


@functools.cache
def _threat_rows(all_victims: tuple[str, ...], order: str) -> dict[Threat, int]:
    """Every threat that there can be, numbered in the order of the rows."""
    victims = dict(zip(LETTERS, (each.replace("none", "") for each in all_victims), strict=True))
    threats = [
        (is_enemy, attacker, hits_enemy, victim, source, target)
        for is_enemy, attacker, hits_enemy in itertools.product((0, 1), LETTERS, (0, 1))
        for victim in victims[attacker]
        for source in range(64)
        for target in _targets(attacker, is_enemy)[source]
    ]
    if order == "by-square":
        threats.sort(key=lambda t: (LETTERS.index(t[1]), t[0], t[4], victims[t[1]].index(t[3]), t[2], t[5]))
    return {threat: row for row, threat in enumerate(threats)}


def _threats(board: Board, inputs: Any) -> list[int]:
    row_of, rows = _threat_rows(inputs.victims, inputs.order), []
    for source, (is_enemy, attacker) in board.items():
        for target, between in _targets(attacker, is_enemy)[source].items():
            hits_enemy, victim = board.get(target, (0, "-"))
            is_repeat = victim == attacker and source < target and (attacker != "P" or hits_enemy != is_enemy)
            row = row_of.get((is_enemy, attacker, hits_enemy, victim, source, target))
            if row is not None and board.keys().isdisjoint(between) and not (is_repeat and inputs.mutual == "once"):
                rows.append(row)
    return rows


def _pawn_pairs(board: Board, inputs: Any) -> list[int]:
    pawns = (
        48 * is_enemy + square - 8 for square, (is_enemy, piece) in board.items() if piece == "P" and 8 <= square < 56
    )
    return [j * (j - 1) // 2 + i for i, j in itertools.combinations(sorted(pawns), 2) if abs(i % 8 - j % 8) < 2]


def _own(board: Board, inputs: Any) -> list[int]:
    """The user's function as Python runs it."""
    own, enemy = (
        tuple(sum(1 << square for square, piece in board.items() if piece == (side, letter)) for letter in LETTERS)
        for side in range(2)
    )
    return list(inputs.program.in_python(own, enemy))


LISTERS: dict[str, Callable[[Board, Any], list[int]]] = {"TI": _threats, "PP": _pawn_pairs}


@functools.lru_cache(1 << 14)
def _rows(table: Table, pieces: tuple[int, ...]) -> np.ndarray:
    board = {piece % 64: (piece // 384, LETTERS[piece // 64 % 6]) for piece in pieces}
    return np.array(LISTERS.get(table.name, _own)(board, table.inputs), int)


def listed_rows(table: Table, features: np.ndarray) -> np.ndarray:
    """From the features of one perspective, without their filling."""
    return _rows(table, tuple((features % BUCKET_ROWS).tolist()))
