"""PSQT on the CPU."""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels import psqt
from kernels.buffers import Batch, Buffer, Workspace
from kernels.cpu.blocks import read_entry
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, advance, peek, prefetch
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.formulas import HALF
from kernels.launchers import LaunchStream
from kernels.psqt import GRADIENT_UNIT, PER_HALF_UNIT, Rows, row_walker, rows_of
from kernels.spec import MAX_PIECES

AHEAD = 8  # perspectives


@inline
def _prefetch_lists(rows: Rows, slots: Memory, perspective: int, end: int) -> None:
    """The positions' slots lie all over the batch. Where a list begins must be fetched before the list can be."""
    near, far = peek(slots, min(perspective + AHEAD, end - 1)), peek(slots, min(perspective + 2 * AHEAD, end - 1))
    prefetch(rows.features, near * MAX_PIECES)
    prefetch(rows.starts, far)
    prefetch(rows.lengths, far)
    for entry in range(0, 48 * rows.has_lists, 16):
        prefetch(rows.listed, peek(rows.starts, near) + entry)


@kernel_factory
def _sum_kernel(as_engine: bool) -> Dispatcher:
    number = np.int32 if as_engine else np.float32
    halved = inline(psqt.halved if as_engine else lambda both: HALF * both)
    add_rows = row_walker(inline, inline(lambda table, at, total: number(total + peek(table, at))))

    @kernel
    def _sum_psqt(
        tasks: Memory, groups: Memory, slots: Memory, rows: Rows, table: Memory, out: Memory, columns: int
    ) -> None:
        """A task is a group."""
        for group in claimed(tasks):
            output_bucket, first, count = read_entry(groups, group)
            for position in range(first, first + count):
                for side in range(2):
                    _prefetch_lists(rows, slots, 2 * position + side, 2 * (first + count))
                own = add_rows(rows, peek(slots, 2 * position), table, output_bucket, columns, number(0))
                other = add_rows(rows, peek(slots, 2 * position + 1), table, output_bucket, columns, number(0))
                out[position] = halved(number(own - other))

    return _sum_psqt


def sum_psqt(stream: LaunchStream, batch: Batch, table: Buffer, out: Buffer) -> None:
    chosen, lists = _sum_kernel(table.dtype.kind == "i"), (batch.groups, batch.slots, rows_of(batch))
    stream.launch(chosen, batch.counts.groups, *lists, table, out, batch.topology.output_buckets)


@inline
def _add_amount(sums: Memory, at: int, amount: int) -> int:
    sums[at] += amount
    return amount


_add_to_rows = row_walker(inline, _add_amount)


@kernel
def _sum_psqt_gradient(
    tasks: Memory, lists: Memory, rows: Rows, deltas: Memory, sums: Memory, gradient: Memory
) -> None:
    """A task is an output bucket. It keeps its column's sums together, and leaves them at zero for the next step."""
    (groups, output_bucket_groups, slots), columns = lists, tasks[1]
    for column in claimed(tasks):
        own = advance(sums, column * (sums.size // columns))
        for group in range(peek(output_bucket_groups, column), peek(output_bucket_groups, column + 1)):
            _, first, count = read_entry(groups, group)
            for perspective in range(2 * first, 2 * (first + count)):
                _prefetch_lists(rows, slots, perspective, 2 * (first + count))
                amount = np.int64(peek(deltas, perspective >> 1) * PER_HALF_UNIT)
                _add_to_rows(rows, peek(slots, perspective), own, 0, 1, -amount if perspective & 1 else amount)
        for row in range(sums.size // columns):
            gradient[row * columns + column], own[row] = np.float32(own[row]) * GRADIENT_UNIT, 0


def sum_psqt_gradient(stream: LaunchStream, batch: Batch, work: Workspace) -> None:
    lists, buffers = (batch.groups, batch.output_bucket_groups, batch.slots), (work.psqt_sums, work.psqt_gradient)
    stream.launch(_sum_psqt_gradient, batch.topology.output_buckets, lists, rows_of(batch), work.psqt, *buffers)
