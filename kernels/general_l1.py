"""L1 in CUDA, for any activation, for 1 or 16 outputs, and for rounded or unrounded weights.

Caissa's own L1 multiplies bytes, and has its kernels in `forward.py` and `backward.py`. A thread here works on a quad:
four neighbouring columns of a position's accumulators. They are four inputs of L1, or two if they are paired.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from kernels.buffers import GROUP, Batch, Buffer, Workspace
from kernels.cuda_types import U32, F32s, Floats, Four, I32s, U32s, Words, i32, u32
from kernels.definition import (
    TEAM,
    WARP,
    Kernel,
    byte,
    device_formula,
    device_function,
    fold_across_lanes,
    kernel,
    kernel_factory,
)
from kernels.formulas import ACCUMULATOR_ACTIVATIONS, ZERO, f32
from kernels.intrinsics import bits_float, float_bits, load2, load4, pack_float16s, shuffle_xor, store
from kernels.launchers import LaunchStream
from kernels.spec import BYTE_ONE, ceil_div
from kernels.units import MAX_FLOAT16_TERM, L1Pass

THREADS = 256
OWNED_POSITIONS = 4
PANEL_WORDS = 8192


@device_function
def _byte_quad(accumulators: Words, quad: int) -> Four[int]:
    word = accumulators[u32(quad)]
    return byte(word, 0), byte(word, 1), byte(word, 2), byte(word, 3)


@device_function
def _short_quad(accumulators: Words, quad: int) -> Four[int]:
    front, back = load2(accumulators, 2 * quad)
    return u32(front & 0xFFFF), u32(front >> 16), u32(back & 0xFFFF), u32(back >> 16)


def _quad_reader(l1: L1Pass) -> Callable[[Words, int], Four[int]]:
    return _byte_quad if l1.one <= BYTE_ONE else _short_quad


def _quad_inputs(l1: L1Pass) -> int:
    return 2 if l1.is_paired else 4


def _activation(l1: L1Pass) -> Callable[[Four[int], int], float]:
    """Gives a quad's k-th input, unscaled."""
    forward, stride = device_formula(ACCUMULATOR_ACTIVATIONS[l1.activation].forward), 4 // _quad_inputs(l1)
    shift = l1.shift

    @device_function
    def as_engine(quad: Four[int], k: int) -> float:
        return i32(i32(forward(quad[k * stride], quad[k * stride ^ 1])) >> shift)

    @device_function
    def as_float(quad: Four[int], k: int) -> float:
        return forward(f32(quad[k * stride]), f32(quad[k * stride ^ 1]))

    return as_engine if l1.as_engine else as_float


def gated_backward(l1: L1Pass) -> Callable[[float, int, int], float]:
    """From the delta at an input to that at its accumulator `own`, unscaled. It is zero where that was clamped."""
    backward, one = device_formula(ACCUMULATOR_ACTIVATIONS[l1.activation].backward), l1.one

    @device_function
    def through_activation(delta: float, own: int, partner: int) -> float:
        return backward(delta, f32(own), f32(partner)) if u32(own - 1) < one - 1 else ZERO

    return through_activation


@device_function
def deltas_unit(slot_unit: float) -> float:
    """Of the float16 accumulator deltas: the next power of two, so that changing the unit rounds nothing."""
    return bits_float(u32((float_bits(slot_unit) + 0x7FFFFF) & 0x7F800000))


def _owner_lanes(l1: L1Pass) -> int:
    """With one output there is little to add up at the end, so more lanes can share the positions."""
    return WARP if l1.outputs == 1 else TEAM


def _block_positions(l1: L1Pass) -> int:
    return THREADS // _owner_lanes(l1) * OWNED_POSITIONS


@kernel_factory
def _sum_kernel(l1: L1Pass) -> Kernel:
    read_quad, activate, outputs, inputs = _quad_reader(l1), _activation(l1), l1.outputs, _quad_inputs(l1)
    lanes, block_positions = _owner_lanes(l1), _block_positions(l1)
    number, unit = (i32, i32(1)) if l1.as_engine else (f32, f32(l1.input_unit * l1.weight_unit))
    quad_weights, lane_sums = inputs * outputs, OWNED_POSITIONS * outputs
    stride = quad_weights + (4 if outputs > 1 else 0)  # so that a team's lanes use different banks
    panel_quads = PANEL_WORDS // max(quad_weights, 16)
    panel_words = panel_quads * stride
    load_weights: Any = load2 if l1.is_paired else load4
    Weights: Any = F32s if l1.has_float_weights else I32s
    Sums: Any = I32s if l1.as_engine else F32s

    @device_function
    def add_to_one_output(sums: Floats, x: NDArray[np.float32], panel: Floats, quad: int) -> None:
        some = load_weights(panel, inputs * quad)
        for k in range(inputs):
            for p in range(OWNED_POSITIONS):
                sums[p] += x[p, k] * some[k]

    @device_function
    def add_input(sums: Floats, x: NDArray[np.float32], panel: Floats, quad: int, k: int) -> None:
        for output in range(0, outputs, 4):
            four = load4(panel, quad * stride + k * outputs + output)
            for p in range(OWNED_POSITIONS):
                for i in range(4):
                    sums[p * outputs + output + i] += x[p, k] * four[i]

    @device_function
    def add_to_outputs(sums: Floats, x: NDArray[np.float32], panel: Floats, quad: int) -> None:
        """NVVM would leave a loop this long rolled, and the sums in local memory."""
        add_input(sums, x, panel, quad, 0)
        add_input(sums, x, panel, quad, 1)
        if inputs == 4:
            add_input(sums, x, panel, quad, 2)
            add_input(sums, x, panel, quad, 3)

    @device_function
    def write_one_output(out: Floats, first: int, count: int, sums: Floats, lane: int) -> None:
        for p in range(OWNED_POSITIONS):
            total = sums[p]
            for step in range(5):
                total = number(total + shuffle_xor(total, 1 << step))
            if lane == p and p < count:
                out[u32(first + p)] = total * unit

    @device_function
    def write_outputs(out: Floats, first: int, count: int, sums: Floats, lane: int) -> None:
        fold_across_lanes(sums, 32, lane, 4)
        fold_across_lanes(sums, 16, lane, 2)
        fold_across_lanes(sums, 8, lane, 1)
        if lane // 2 < count:
            for k in range(0, 8, 4):
                four = sums[k] * unit, sums[k + 1] * unit, sums[k + 2] * unit, sums[k + 3] * unit
                store(out, first * outputs + 8 * lane + k, four)

    add_quad, write = (add_to_one_output, write_one_output) if outputs == 1 else (add_to_outputs, write_outputs)

    @kernel(THREADS, resident=2, suffix="_as_engine" if l1.as_engine else "")
    def _sum_general_l1(groups: U32s, accumulators: U32s, weights: Weights, out: Sums, quads: U32) -> None:
        """Multiplies the activated accumulators by their variant's weights.

        A block takes a group, or a quarter of one, and stages the weights in shared memory, a panel at a time. A team
        or a warp owns four positions, and its lanes take the quads in turn, so a weight that is fetched once serves
        four positions. At the end the lanes add up their sums by shuffles.
        """
        panel = cuda.shared.array(panel_words, number, alignment=16)
        sums = cuda.local.array(lane_sums, number)
        x = cuda.local.array((OWNED_POSITIONS, inputs), number)
        thread, block_first = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x * block_positions)
        variant, first, count, _ = load4(groups, 4 * (block_first // GROUP))
        if block_first % GROUP >= count:
            return
        lane, owned = u32(thread % lanes), u32(block_first % GROUP + thread // lanes * OWNED_POSITIONS)
        first_weight = u32(variant * (quads * quad_weights + outputs))
        for k in range(lane_sums):
            sums[k] = 0

        start = u32(0)
        while start < quads:
            length, word = min(u32(quads - start), u32(panel_quads)), thread
            if start:
                cuda.syncthreads()
            while word < length * quad_weights:
                weight = weights[u32(first_weight + start * quad_weights + word)]
                panel[u32(word // quad_weights * stride + word % quad_weights)] = number(weight)
                word = u32(word + THREADS)
            cuda.syncthreads()
            quad = lane
            while quad < length and owned < count:
                for p in range(OWNED_POSITIONS):
                    position = first + min(u32(owned + p), u32(count - 1))
                    columns = read_quad(accumulators, u32(position * quads + start + quad))
                    for k in range(inputs):
                        x[p, k] = activate(columns, k)
                add_quad(sums, x, panel, quad)
                quad = u32(quad + lanes)
            start = u32(start + panel_quads)
        write(out, u32(first + owned), i32(count - owned), sums, lane)

    return _sum_general_l1


def sum_l1(stream: LaunchStream, batch: Batch, l1: L1Pass, accumulators: Buffer, weights: Buffer, sums: Buffer) -> None:
    blocks, buffers = batch.counts.groups * GROUP // _block_positions(l1), (accumulators.view(u32), weights, sums)
    stream.launch(_sum_kernel(l1), blocks, batch.groups, *buffers, batch.topology.width // 2)


def _block_quads(l1: L1Pass) -> int:
    """With one output a block takes few quads, and splits the positions among its threads instead."""
    return 16 if l1.outputs == 1 else GROUP


@kernel_factory
def _backward_kernel(l1: L1Pass, writes_deltas: bool) -> Kernel:
    read_quad, activate, through_activation = _quad_reader(l1), _activation(l1), gated_backward(l1)
    outputs, inputs, block_quads = l1.outputs, _quad_inputs(l1), _block_quads(l1)
    quad_weights, group_deltas, phases = inputs * outputs, GROUP * outputs, GROUP // block_quads
    input_unit, slope_unit = l1.input_unit, l1.slope_unit
    Weights: Any = F32s if l1.has_float_weights else I32s

    @device_function
    def pair_deltas(at_inputs: Floats, columns: Four[int], k: int) -> int:
        """Of the columns k and k + 1, as two float16. Only a hidden L1 beyond its clip can reach the limit."""
        first = through_activation(at_inputs[k * inputs // 4], columns[k], columns[k + 1])
        second = through_activation(at_inputs[(k + 1) * inputs // 4], columns[k + 1], columns[k])
        limit = MAX_FLOAT16_TERM
        return pack_float16s(min(max(first, -limit), limit), min(max(second, -limit), limit))

    @device_function
    def write_sums(parts: Floats, at: int, sums: Floats, thread: int) -> None:
        for k in range(0, quad_weights, 4):
            store(parts, at + k, (sums[k], sums[k + 1], sums[k + 2], sums[k + 3]))

    @device_function
    def add_up_and_write_sums(parts: Floats, at: int, sums: Floats, thread: int) -> None:
        shares = cuda.shared.array((inputs, GROUP), f32)
        for k in range(inputs):
            shares[k, thread] = sums[k]
        cuda.syncthreads()
        if thread < inputs * block_quads:
            total, k = ZERO, thread // block_quads
            for phase in range(phases):
                total += shares[k, phase * block_quads + thread % block_quads]
            parts[u32(at + k)] = total

    write = write_sums if phases == 1 else add_up_and_write_sums

    @kernel(GROUP, resident=8 if outputs == 1 else 2)
    def _backpropagate_l1(
        groups: U32s,
        slots: U32s,
        accumulators: U32s,
        weights: Weights,
        l1_deltas: F32s,
        slot_units: F32s,
        parts: F32s,
        accumulator_deltas: U32s,
        quads: U32,
    ) -> None:
        """Sums a group's part of L1's gradient, and takes the deltas back to the accumulators on the same read.

        A block takes some quads of a group, and stages the group's deltas in shared memory. A thread owns one quad. It
        keeps that quad's weights and the sums of their gradient in registers while it walks through the positions.
        The accumulator deltas are written as float16, each position's in the unit that the head has chosen for it.
        """
        deltas = cuda.shared.array(group_deltas, f32, alignment=16)
        scales = cuda.shared.array(GROUP, f32)
        own_weights, sums = cuda.local.array(quad_weights, f32), cuda.local.array(quad_weights, f32)
        x, at_inputs = cuda.local.array(inputs, f32), cuda.local.array(inputs, f32)
        thread, block = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
        spans, size = u32((quads + block_quads - 1) // block_quads), u32(quads * quad_weights + outputs)
        group, quad = u32(block // spans), u32(u32(block % spans) * block_quads + thread % block_quads)
        variant, first, count, _ = load4(groups, 4 * group)
        if count == 0:
            return
        for k in range(thread, count * outputs, GROUP):
            deltas[k] = l1_deltas[u32(first * outputs + k)]
        if writes_deltas and thread < count:
            scales[thread] = slope_unit / deltas_unit(slot_units[slots[u32(2 * (first + thread))]])
        cuda.syncthreads()

        if block % spans == 0 and thread < outputs:
            bias_gradient = ZERO
            for position in range(count):
                bias_gradient += deltas[position * outputs + thread]
            parts[u32((group + 1) * size - outputs + thread)] = bias_gradient
        if quad >= quads:  # never in a block of 16 quads, which has a barrier to come
            return
        for k in range(quad_weights):
            own_weights[k], sums[k] = f32(weights[u32(variant * size + quad * quad_weights + k)]), ZERO
        position = u32(thread // block_quads)
        following = read_quad(accumulators, u32((first + min(position, u32(count - 1))) * quads + quad))
        while position < count:
            columns = following
            # Fetched one position ahead, so that the multiply-adds hide the wait.
            ahead = min(u32(position + phases), u32(count - 1))
            following = read_quad(accumulators, u32((first + ahead) * quads + quad))
            for k in range(inputs):
                x[k], at_inputs[k] = activate(columns, k) * input_unit, ZERO
            for output in range(outputs):
                delta = deltas[position * outputs + output]
                for k in range(inputs):
                    sums[k * outputs + output] += x[k] * delta
                    at_inputs[k] += own_weights[k * outputs + output] * delta
            if writes_deltas:
                for k in range(inputs):
                    at_inputs[k] *= scales[position]
                words = pair_deltas(at_inputs, columns, 0), pair_deltas(at_inputs, columns, 2)
                store(accumulator_deltas, 2 * ((first + position) * quads + quad), words)
            position = u32(position + phases)
        write(parts, u32(group * size + quad * quad_weights), sums, thread)

    return _backpropagate_l1


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_seen: Buffer, work: Workspace) -> None:
    l1, quads, deltas = L1Pass.in_training(batch.topology), batch.topology.width // 2, work.accumulator_deltas
    inputs = batch.groups, batch.slots, work.accumulators.view(u32), l1_seen, work.l1_deltas, work.slot_units
    outputs = work.gradients.dense[0], batch.slots if deltas is None else deltas  # the stand-in is never written
    blocks = batch.counts.groups * ceil_div(quads, _block_quads(l1))
    stream.launch(_backward_kernel(l1, deltas is not None), blocks, *inputs, *outputs, quads)
