"""PSQT in CUDA. A block takes a group, and a thread one perspective of a position."""

from typing import Any

from numba import cuda

from kernels import psqt
from kernels.buffers import GROUP, Batch, Buffer, Workspace
from kernels.cuda.intrinsics import fetch_and_add, load4, shuffle_xor
from kernels.cuda.kernel import Kernel, device_function, kernel, kernel_factory
from kernels.cuda.types import U32, F32s, I32s, I64s, U16s, U32s, i32, u32
from kernels.formulas import HALF, f32
from kernels.inputs.listing import i64
from kernels.launchers import LaunchStream
from kernels.psqt import GRADIENT_UNIT, PER_HALF_UNIT, Rows, row_walker, rows_of
from kernels.spec import ceil_div

THREADS = 2 * GROUP


@kernel_factory
def _sum_kernel(as_engine: bool) -> Kernel:
    number: Any = i32 if as_engine else f32
    halved = device_function(psqt.halved if as_engine else lambda both: HALF * both)
    add_rows = row_walker(device_function, device_function(lambda table, at, total: number(total + table[u32(at)])))
    Numbers: Any = I32s if as_engine else F32s

    @kernel(THREADS, resident=4, suffix="_as_engine" if as_engine else "")
    def _sum_psqt(
        groups: U32s,
        slots: U32s,
        features: U16s,
        listed: U32s,
        starts: U32s,
        lengths: U32s,
        ft_rows: U32,
        has_lists: U32,
        table: Numbers,
        out: Numbers,
        columns: U32,
    ) -> None:
        thread, (output_bucket, first, count, _) = u32(cuda.threadIdx.x), load4(groups, 4 * cuda.blockIdx.x)
        position = u32(first + min(u32(thread // 2), u32(count - 1)))  # spare threads stay for the shuffle
        rows, slot = Rows(features, listed, starts, lengths, ft_rows, has_lists), slots[u32(2 * position + thread % 2)]
        own = add_rows(rows, slot, table, output_bucket, i64(columns), number(0))
        other = shuffle_xor(own, 1)
        if thread % 2 == 0 and thread // 2 < count:
            out[position] = halved(number(own - other))

    return _sum_psqt


def sum_psqt(stream: LaunchStream, batch: Batch, table: Buffer, out: Buffer) -> None:
    chosen, lists = _sum_kernel(table.dtype.kind == "i"), (batch.groups, batch.slots, *rows_of(batch))
    stream.launch(chosen, batch.counts.groups, *lists, table, out, batch.topology.output_buckets)


@device_function
def _add_amount(sums: I64s, at: int, amount: int) -> int:
    fetch_and_add(sums, at, amount)
    return amount


_add_to_rows = row_walker(device_function, _add_amount)


@kernel(THREADS, resident=4)
def _sum_psqt_gradient(
    groups: U32s,
    slots: U32s,
    features: U16s,
    listed: U32s,
    starts: U32s,
    lengths: U32s,
    ft_rows: U32,
    has_lists: U32,
    deltas: F32s,
    sums: I64s,
    columns: U32,
) -> None:
    thread, (output_bucket, first, count, _) = u32(cuda.threadIdx.x), load4(groups, 4 * cuda.blockIdx.x)
    if thread // 2 < count:
        rows, slot = Rows(features, listed, starts, lengths, ft_rows, has_lists), slots[u32(2 * first + thread)]
        amount = i64(deltas[u32(first + thread // 2)] * PER_HALF_UNIT)
        _add_to_rows(rows, slot, sums, output_bucket, i64(columns), -amount if thread % 2 else amount)


@kernel(THREADS, resident=4)
def _take_psqt_gradient(sums: I64s, gradient: F32s, size: U32) -> None:
    """It leaves the sums at zero for the next step."""
    at = u32(cuda.grid(1))
    if at < size:
        total = sums[at]
        gradient[at] = f32(total) * GRADIENT_UNIT
        if total:
            sums[at] = 0


def sum_psqt_gradient(stream: LaunchStream, batch: Batch, work: Workspace) -> None:
    lists, size = (batch.groups, batch.slots, *rows_of(batch)), work.psqt_sums.size
    stream.launch(
        _sum_psqt_gradient, batch.counts.groups, *lists, work.psqt, work.psqt_sums, batch.topology.output_buckets
    )
    stream.launch(_take_psqt_gradient, ceil_div(size, THREADS), work.psqt_sums, work.psqt_gradient, size)
