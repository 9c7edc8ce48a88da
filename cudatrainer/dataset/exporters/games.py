"""Finds the games among entries. A game goes on for as long as each move leads to the next entry."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.board.moves import State, can_reach, play
from cudatrainer.dataset.importers.entries import ENTRY, Entries, move_of, state_of
from cudatrainer.support.compile_cache import compiled
from kernels.cpu.inlining import inline

Marks: TypeAlias = NDArray[np.bool_]

LONGEST_GAME = 0xFFFF  # positions; a longer one is cut, since binpack counts them in 16 bits
BLOCK = 1 << 15  # entries


@inline
def _is_same(one: State, other: State) -> bool:
    return one.board == other.board and one[1:] == other[1:]


@compiled
def trace(entries: Entries) -> tuple[Marks, Marks]:
    """Which entries begin a game, and which have a legal move."""
    begins, can_move, length = np.ones(len(entries), np.bool_), np.zeros(len(entries), np.bool_), 0
    for index in range(len(entries)):
        length = 1 if begins[index] else length + 1
        state, move = state_of(entries[index]), move_of(entries[index])
        if move.origin != move.target:
            after, can_move[index] = play(state, move, can_reach(state, move))
            if can_move[index] and index + 1 < len(entries) and length < LONGEST_GAME:
                following = entries[index + 1]
                begins[index + 1] = following.result != entries[index].result or not _is_same(
                    after, state_of(following)
                )
    return begins, can_move


def joined(blocks: Iterable[Entries]) -> Entries:
    """A copy. NumPy would make it field by field."""
    return np.concatenate([np.ascontiguousarray(block).view(np.int64) for block in blocks]).view(ENTRY)


def _last_beginning(entries: Entries) -> int:
    """0 if there is only one game. It looks at no more than it must."""
    for tail in (1024, len(entries)):
        if later := np.flatnonzero(trace(entries[-tail:])[0])[-1]:
            return int(max(len(entries) - tail, 0) + later)
    return 0


def in_whole_games(blocks: Iterable[Entries]) -> Iterator[Entries]:
    """The same entries in new blocks of about BLOCK, which are the caller's to keep and end where games do."""
    pending: list[Entries] = []
    count, wanted = 0, BLOCK
    for block in blocks:
        while len(block):
            pending.append(joined([block[: wanted - count]]))
            block, count = block[wanted - count :], count + len(pending[-1])
            if count == wanted:
                whole, rest = np.split(entries := joined(pending), [_last_beginning(entries)])
                pending, count = [rest], len(rest)
                wanted = BLOCK if count < BLOCK // 2 else count + BLOCK
                if len(whole):
                    yield whole
    if count:
        yield joined(pending)
