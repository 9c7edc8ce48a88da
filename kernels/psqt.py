"""PSQT, written once for both devices: narrow tables beside the others, with a column for each output bucket.

Half of what the side to move sums in its bucket's column, less the other side's, is added to the net's output. A device
has these tables end to end, so a listed row counts on from FT's last. Their gradient is summed in int64, which gives
the same in any order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kernels.buffers import Batch
from kernels.formulas import f32
from kernels.inputs.listing import i64
from kernels.spec import MAX_PIECES

GRADIENT_UNIT = f32(2.0**-32)
PER_HALF_UNIT = f32(0.5 / GRADIENT_UNIT)


class Rows(NamedTuple):
    """Where each slot's rows are listed."""

    features: Any
    listed: Any
    starts: Any
    lengths: Any
    ft_rows: int
    has_lists: int


def rows_of(batch: Batch) -> Rows:
    """A net without lists gives other buffers of their type, which nothing reads."""
    listed, starts, lengths = batch.lists or (batch.slots,) * 3
    return Rows(batch.features, listed, starts, lengths, batch.topology.ft.rows, int(batch.topology.has_lists))


def row_walker(jit: Callable[[Any], Any], visit: Callable[[Any, int, Any], Any]) -> Callable[..., Any]:
    """Gives the function that passes a value through `visit(memory, place, value)` for each of a slot's rows."""

    @jit
    def walk(rows: Rows, slot: int, memory: Any, first: int, stride: int, value: Any) -> Any:
        for entry in range(MAX_PIECES):
            row = i64(rows.features[i64(slot) * MAX_PIECES + entry])
            if row >= rows.ft_rows:
                break
            value = visit(memory, i64(first) + row * stride, value)
        if rows.has_lists:
            start = i64(rows.starts[slot])
            for entry in range(start, start + i64(rows.lengths[slot])):
                value = visit(memory, i64(first) + (i64(rows.ft_rows) + i64(rows.listed[entry])) * stride, value)
        return value

    return walk


def halved(difference: int) -> int:
    """Towards zero, as the engine does it."""
    return (difference + (difference < 0)) >> 1
