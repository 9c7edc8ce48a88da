"""The threats of a feature list, by walking the board. It shares no table with the kernels."""

import functools

import numpy as np

from kernels.spec import BUCKET_ROWS, MAX_THREATS, THREAT_ROWS, Topology

LETTERS = "PNBRQK"
# By attacker: its victims, how many pairs of squares it can join, and its first row.
ATTACKERS = {
    "P": ("PNR", 84, 0),
    "N": ("PNBRQ", 336, 504),
    "B": ("PNBR", 560, 3864),
    "R": ("PNBR", 896, 8344),
    "Q": ("PNBRQ", 1456, 15512),
}


def _reaches(piece: str, is_enemy: int, source: int, target: int) -> bool:
    ranks, files = target // 8 - source // 8, target % 8 - source % 8
    if piece == "P":
        return 8 <= source < 56 and abs(files) == 1 and ranks == (-1 if is_enemy else 1)
    is_diagonal, is_straight = abs(files) == abs(ranks) != 0, (files == 0) != (ranks == 0)
    return {"N": abs(files * ranks) == 2, "B": is_diagonal, "R": is_straight, "Q": is_diagonal or is_straight}[piece]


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


@functools.lru_cache(1 << 13)
def _rows(pieces: tuple[int, ...]) -> list[int]:
    board, rows = {piece % 64: (piece // 384, LETTERS[piece // 64 % 6]) for piece in pieces}, []
    for source, (is_enemy, attacker) in board.items():
        victims, pairs, start = ATTACKERS.get(attacker, ("", 0, 0))
        for target, (number, between) in _pairs(attacker, is_enemy)[source].items() if victims else ():
            hits_enemy, victim = board.get(target, (0, "-"))
            is_repeat = victim == attacker and source < target and (attacker != "P" or hits_enemy != is_enemy)
            if victim in victims and not is_repeat and board.keys().isdisjoint(between):
                slot = victims.index(victim) + len(victims) * hits_enemy
                rows.append(THREAT_ROWS // 2 * is_enemy + start + pairs * slot + number)
    return rows


def threats(topology: Topology, features: np.ndarray) -> np.ndarray:
    """[position][side][entry], filled up with a row that TI does not have."""
    found = np.full((len(features), 2, MAX_THREATS), THREAT_ROWS)
    for place in np.ndindex(found.shape[:2]):
        rows = _rows(tuple((features[place][features[place] < topology.ft.rows] % BUCKET_ROWS).tolist()))
        found[place][: len(rows)] = rows
    return found
