"""Lists a perspective's rows in all the listed tables, written once for both devices.

A perspective's FT features are its board, already flipped and turned as that side sees it: a feature's place in its
bucket is `64 * kind + square`, with the own PNBRQK as the kinds 0 to 5. So the host need send nothing more.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kernels.spec import BUCKET_ROWS, MAX_PIECES, InputSet, Toolkit

i64 = cast(type[int], np.int64)

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(TYPES := 6)
LETTERS = "PNBRQK"


class Board(NamedTuple):
    """A bitboard, an int64, has a bit for each square."""

    features: Any
    first: int  # the place of its pieces among those
    pieces: int
    bucket_row: int  # what each feature has more than `64 * kind + square`
    occupied: int
    # These are a bitboard for each bit of the squares' kinds, so that a thread needs no array.
    ones: int
    twos: int
    fours: int
    eights: int


def index_tables(sets: Sequence[InputSet]) -> NDArray[np.int64]:
    return np.concatenate([each.index_tables for each in sets])


def lister(sets: Sequence[InputSet], device: Toolkit) -> Callable[..., int]:
    jit = device.jit
    table_starts = itertools.accumulate((len(each.index_tables) for each in sets), initial=0)
    *first_rows, filling = itertools.accumulate((each.rows for each in sets), initial=0)

    def then(earlier: Callable[..., int], later: Callable[..., int]) -> Callable[..., int]:
        return jit(lambda board, tables, rows, end: later(board, tables, rows, earlier(board, tables, rows, end)))

    places = zip(sets, table_starts, first_rows, strict=False)
    append_rows = functools.reduce(then, [each.lister(device, *place) for each, *place in places])

    @jit
    def write_list(features: Any, first: int, pad: int, tables: Any, rows: Any, start: int) -> int:
        """From the features at `first`, into `rows` from `start` on. Returns the list's length without its filling."""
        bucket_row = i64(features[first]) // BUCKET_ROWS * BUCKET_ROWS
        pieces = occupied = ones = twos = fours = eights = i64(0)
        while pieces < MAX_PIECES and features[first + pieces] != pad:
            piece = i64(features[first + pieces]) - bucket_row
            square, pieces = piece & 63, pieces + 1
            occupied |= i64(1) << square
            ones, twos = ones | (piece >> 6 & 1) << square, twos | (piece >> 7 & 1) << square
            fours, eights = fours | (piece >> 8 & 1) << square, eights | (piece >> 9 & 1) << square
        board = Board(features, first, pieces, bucket_row, occupied, ones, twos, fours, eights)
        length = append_rows(board, tables, rows, i64(start)) - start
        for entry in range(length, (length + 3) & ~3):
            rows[start + entry] = filling
        return length

    return write_list


def c_array(name: str, numbers: Sequence[int], columns: int) -> str:
    lines = (" ".join(f"{each}," for each in numbers[at : at + columns]) for at in range(0, len(numbers), columns))
    return f"static const int32_t {name}[{len(numbers)}] = {{\n    " + "\n    ".join(lines) + "\n};"
