"""What the CPU's two forms of L1 share: the walk through the slots and the tiles, and L1's deltas by slot."""

from collections.abc import Callable

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import CHUNK, Batch, Buffer, Workspace
from kernels.cpu import simd
from kernels.cpu.blocks import STRIP, fill_with_zeros, read_entry, strip_row
from kernels.cpu.inlining import inline
from kernels.cpu.simd import Memory, advance, convert, load, peek, scratch, store
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.launchers import LaunchStream
from kernels.spec import TILE, ceil_div
from kernels.units import MAX_SHORT, TINY, L1Form, L1Pass

RUN_SLOTS = CHUNK + 8  # a last block reaches past a run's end
SPREAD_VALUES = 1 << 17  # a task's; fewer would not pay for waking a thread


def sum_kernel(form: L1Form, add_strip: Callable[..., None]) -> Dispatcher:
    """With one output, each of 16 lanes sums its own columns."""
    outputs, pair_inputs, lanes = form.outputs, form.pair_inputs, max(form.outputs, STRIP)
    number = np.int32 if form.as_engine else np.float32
    room = RUN_SLOTS * lanes

    @kernel
    def _sum_l1(
        tasks: Memory,
        lists: tuple[Memory, ...],
        accumulators: Memory,
        weights: Memory,
        out: Memory,
        sizes: tuple[int, ...],
        unit: float,
    ) -> None:
        """A task is one side's slots in a chunk. Those of one L1 half share their weights, and lie side by side."""
        (chunks, l1_halves, perspectives), (side, slots, tiles, shift), sums = lists, sizes, scratch(number, room)
        for chunk in claimed(tasks):
            end, count, _ = read_entry(chunks, chunk)
            chunk_end = end + count
            while end < chunk_end:
                first, l1_half = end, peek(l1_halves, end)
                while end < chunk_end and peek(l1_halves, end) == l1_half:
                    end += 1
                if l1_half % 2 != side:
                    continue
                fill_with_zeros(sums, 0, (end - first + 8) * lanes)
                for strip in range(tiles * pair_inputs):
                    in_tile = advance(accumulators, (strip // pair_inputs * slots + first) * TILE)
                    own_weights = advance(weights, strip_row(l1_half, strip, tiles * pair_inputs) * outputs)
                    add_strip(sums, in_tile, strip % pair_inputs, end - first, slots * TILE, own_weights, shift, unit)
                for slot in range(first, end):
                    position, own = peek(perspectives, slot) // 2, load(sums, (slot - first) * lanes, lanes)
                    if outputs == 1:
                        out[position] = simd.total(own) + out[position] if side else simd.total(own)
                    else:
                        store(out, position * lanes, load(out, position * lanes, lanes) + own if side else own)

    return _sum_l1


def launch_sum(chosen: Dispatcher, stream: LaunchStream, batch: Batch, l1: L1Pass, *buffers: Buffer) -> None:
    lists, tiles = (batch.chunks, batch.l1_halves, batch.perspectives), batch.topology.padded_width // TILE
    for side in range(2):  # the second adds to what the first has written
        sizes = side, 2 * batch.counts.positions, tiles, l1.form.shift
        stream.launch(chosen, batch.counts.chunks, lists, *buffers, sizes, l1.input_unit)


def compiled_for(form: L1Form) -> L1Form:
    """The CPU's kernels take the top and the shift as arguments, so nets that differ in those share their code."""
    return form._replace(
        top=np.iinfo(form.accumulator_type).max, shift=int(form.shift > 0 or form.as_engine or form.is_bytes)
    )


@kernel_factory
def _spread_kernel(outputs: int, is_bytes: bool) -> Dispatcher:
    @inline
    def as_shorts(deltas: Memory) -> tuple[Memory, float]:
        """Each position has its own unit, so its largest delta keeps 15 bits. That also carries any NaN."""
        scale = MAX_SHORT / max(simd.largest(simd.magnitude(deltas)), TINY)
        return simd.reinterpret(convert(simd.rounded(deltas * scale), np.int16), np.int32), 1 / scale + simd.total(
            deltas * 0
        )

    for_slots = as_shorts if is_bytes else inline(lambda deltas: (simd.reinterpret(deltas, np.int32), 1))
    slot_words = outputs // 2 if is_bytes else outputs

    @kernel
    def _spread_deltas(
        tasks: Memory, slots: Memory, deltas: Memory, out: Memory, units: Memory, count: int, unit: float
    ) -> None:
        for task in claimed(tasks):
            for position in range(task * count // tasks[1], (task + 1) * count // tasks[1]):
                words, own_unit = for_slots(load(deltas, position * outputs, outputs))
                for side in range(2):
                    slot = peek(slots, 2 * position + side)
                    store(out, slot * slot_words, words)
                    if is_bytes:
                        units[slot] = own_unit * unit

    return _spread_deltas


def spread_deltas(stream: LaunchStream, batch: Batch, work: Workspace) -> None:
    """Copies each position's L1 deltas to its two slots."""
    form, positions = work.l1.form, batch.counts.positions
    buffers = batch.slots, work.l1_deltas, work.slot_deltas, work.slot_units
    tasks = ceil_div(positions * form.outputs, SPREAD_VALUES)
    stream.launch(_spread_kernel(form.outputs, form.is_bytes), tasks, *buffers, positions, work.l1.slope_unit)
