"""L1 in CUDA where it is not in bytes: with float or wide weights, with wide accumulators, or with one output.

A thread here works on a quad: four neighbouring columns of a position's accumulators. They are four inputs of L1, or
two if they are paired.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.buffers import GROUP, Batch, Buffer, Workspace
from kernels.cuda import intrinsics
from kernels.cuda.intrinsics import bits_float, float_bits, load2, load4, shuffle_xor, store
from kernels.cuda.kernel import (
    TEAM,
    WARP,
    Kernel,
    byte,
    device_formula,
    device_function,
    fold_across_team,
    kernel,
    kernel_factory,
    largest_size,
)
from kernels.cuda.types import F32, U32, F32s, Floats, Four, I32s, U32s, Words, i32, u32
from kernels.formulas import ZERO, f32
from kernels.launchers import LaunchStream
from kernels.spec import BYTE_TOP, ceil_div
from kernels.units import TINY, L1Form, L1Pass

THREADS = 256
GROUP_WARPS = GROUP // WARP
PANEL_WORDS = 8192
MAX_FLOAT16_TERM = f32(65504 / 4)  # four of them can be added in float16


@device_function
def _byte_quad(accumulators: Words, quad: int) -> Four[int]:
    word = accumulators[u32(quad)]
    return byte(word, 0), byte(word, 1), byte(word, 2), byte(word, 3)


@device_function
def _short_quad(accumulators: Words, quad: int) -> Four[int]:
    front, back = load2(accumulators, 2 * quad)
    return u32(front & 0xFFFF), u32(front >> 16), u32(back & 0xFFFF), u32(back >> 16)


def _activation(form: L1Form) -> Callable[[Four[int], int], float]:
    """Gives a quad's k-th input, unscaled."""
    factor, stride = device_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor), 2 // form.pair_inputs
    shift = form.shift
    number = f32 if form.has_float_weights else i32

    @device_function
    def in_integers(quad: Four[int], k: int) -> float:
        return number(i32(i32(quad[k * stride] * factor(quad[k * stride], quad[k * stride ^ 1])) >> shift))

    @device_function
    def in_floats(quad: Four[int], k: int) -> float:
        return f32(quad[k * stride]) * f32(factor(quad[k * stride], quad[k * stride ^ 1]))

    return in_integers if form.as_engine or shift else in_floats


def gated_backward(form: L1Form) -> Callable[[float, int, int], float]:
    """From the delta at an input to that at its accumulator `own`, unscaled. It is zero where that was clamped."""
    factor, top = device_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor), form.top
    return device_function(
        lambda delta, own, partner: delta * f32(factor(own, partner)) if u32(own - 1) < top - 1 else ZERO
    )


@device_function
def deltas_unit(slot_unit: float) -> float:
    """The float16 deltas' unit is the next power of two, so that changing it rounds nothing."""
    return bits_float(u32((float_bits(slot_unit) + 0x7FFFFF) & 0x7F800000))


def _owners(form: L1Form) -> tuple[int, int]:
    """How many lanes share how many positions. With one output there is little to add up at the end."""
    return (WARP, 4) if form.outputs == 1 else (TEAM, 64 // form.outputs)


@kernel_factory
def _sum_kernel(form: L1Form) -> Kernel:
    read_quad, activate = _byte_quad if form.top <= BYTE_TOP else _short_quad, _activation(form)
    outputs, inputs, (lanes, positions) = form.outputs, 2 * form.pair_inputs, _owners(form)
    quad_weights, lane_sums, block_positions = inputs * outputs, positions * outputs, THREADS // lanes * positions
    stride = quad_weights + (4 if outputs > 1 else 0)  # so that a team's lanes use different banks
    panel_quads = PANEL_WORDS // max(quad_weights, 16)
    panel_words, is_fixed_point = panel_quads * stride, form.as_engine and form.has_float_weights
    number, operand = i32 if form.as_engine else f32, f32 if form.has_float_weights else i32
    product = device_function(
        (lambda x, w: i32(intrinsics.multiply_rounded(x, w))) if is_fixed_point else lambda x, w: x * w
    )
    load_weights: Any = load2 if form.is_paired else load4
    Weights: Any = F32s if form.has_float_weights else I32s
    Sums: Any = I32s if form.as_engine else F32s

    @device_function
    def add_to_one_output(sums: Floats, x: NDArray[np.float32], panel: Floats, quad: int) -> None:
        some = load_weights(panel, inputs * quad)
        for k in range(inputs):
            for p in range(positions):
                sums[p] += product(x[p, k], some[k])

    @device_function
    def add_input(sums: Floats, x: NDArray[np.float32], panel: Floats, quad: int, k: int) -> None:
        for output in range(0, outputs, 4):
            four = load4(panel, quad * stride + k * outputs + output)
            for p in range(positions):
                for i in range(4):
                    sums[p * outputs + output + i] += product(x[p, k], four[i])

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
        for p in range(positions):
            total = sums[p]
            for step in range(5):
                total = number(total + shuffle_xor(total, 1 << step))
            if lane == p and p < count:
                out[u32(first + p)] = total

    @device_function
    def write_outputs(out: Floats, first: int, count: int, sums: Floats, lane: int) -> None:
        fold_across_team(sums, lane)
        if i32(8 * lane // outputs) < count:
            for k in range(0, 8, 4):
                store(out, first * outputs + 8 * lane + k, (sums[k], sums[k + 1], sums[k + 2], sums[k + 3]))

    add_quad, write = (add_to_one_output, write_one_output) if outputs == 1 else (add_to_outputs, write_outputs)

    @kernel(THREADS, resident=2, suffix="_as_engine" if form.as_engine else "")
    def _sum_float_l1(groups: U32s, accumulators: U32s, weights: Weights, out: Sums, unit: F32, quads: U32) -> None:
        """Multiplies the activated accumulators by their output bucket's weights.

        A block takes a group, or a part of one, and stages the weights in shared memory, a panel at a time. A team
        or a warp owns a few positions, and its lanes take the quads in turn, so a weight that is fetched once serves
        all of those. At the end the lanes add up their sums by shuffles.
        """
        panel = cuda.shared.array(panel_words, operand, alignment=16)
        sums = cuda.local.array(lane_sums, number)
        x = cuda.local.array((positions, inputs), operand)
        thread, block_first = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x * block_positions)
        output_bucket, first, count, _ = load4(groups, 4 * (block_first // GROUP))
        if block_first % GROUP >= count:
            return
        lane, owned = u32(thread % lanes), u32(block_first % GROUP + thread // lanes * positions)
        first_weight = u32(output_bucket * (quads * quad_weights + outputs))
        for k in range(lane_sums):
            sums[k] = 0

        start = u32(0)
        while start < quads:
            length, word = min(u32(quads - start), u32(panel_quads)), thread
            if start:
                cuda.syncthreads()
            while word < length * quad_weights:
                weight = weights[u32(first_weight + start * quad_weights + word)]
                at = u32(word // quad_weights * stride + word % quad_weights)
                panel[at] = intrinsics.multiply_rounded(weight, unit) if is_fixed_point else weight
                word = u32(word + THREADS)
            cuda.syncthreads()
            quad = lane
            while quad < length and owned < count:
                for p in range(positions):
                    position = first + min(u32(owned + p), u32(count - 1))
                    columns = read_quad(accumulators, u32(position * quads + start + quad))
                    for k in range(inputs):
                        x[p, k] = activate(columns, k)
                add_quad(sums, x, panel, quad)
                quad = u32(quad + lanes)
            start = u32(start + panel_quads)
        write(out, u32(first + owned), i32(count - owned), sums, lane)

    return _sum_float_l1


def sum_l1(stream: LaunchStream, batch: Batch, l1: L1Pass, accumulators: Buffer, weights: Buffer, sums: Buffer) -> None:
    (lanes, positions), buffers = _owners(l1.form), (batch.groups, accumulators.view(u32), weights, sums)
    blocks = batch.counts.groups * GROUP // (THREADS // lanes * positions)
    stream.launch(_sum_kernel(l1.form), blocks, *buffers, l1.input_unit, batch.topology.padded_width // 2)


@kernel(GROUP, resident=8)
def _choose_units(
    groups: U32s,
    slots: U32s,
    weights: F32s,
    l1_deltas: F32s,
    slot_units: F32s,
    bound: F32,
    penalty: F32,
    rows: U32,
    outputs: U32,
) -> None:
    """A block takes a group. It gives each position a unit in which no accumulator delta exceeds a float16 term."""
    largests, thread = cuda.shared.array(GROUP_WARPS, f32), u32(cuda.threadIdx.x)
    output_bucket, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)
    share, total = u32(rows * outputs // GROUP_WARPS), TINY
    start = u32(output_bucket * (rows + 1) * outputs + thread // WARP * share)
    largest = largest_size(weights, start, u32(start + share), thread % WARP)
    if thread % WARP == 0:
        largests[thread // WARP] = largest
    cuda.syncthreads()
    if thread < count:
        for output in range(outputs):
            total += abs(l1_deltas[u32((first + thread) * outputs + output)])
        largest = max(largests[0], largests[1], largests[2], largests[3], f32(1e-6))
        for slot in load2(slots, 2 * (first + thread)):
            slot_units[slot] = (total * largest + penalty) * bound


def _block_quads(form: L1Form) -> int:
    """With one output a block takes few quads, and splits the positions among its threads instead."""
    return 16 if form.outputs == 1 else GROUP


def _splits(form: L1Form) -> int:
    """Where a quad's weights and their sums would not fit the registers, each of its halves counts as one."""
    return 2 if form.planes > 2 else 1


@kernel_factory
def _backward_kernel(form: L1Form, writes_deltas: bool) -> Kernel:
    read_whole, activate, splits = _byte_quad if form.top <= BYTE_TOP else _short_quad, _activation(form), _splits(form)
    outputs, inputs, block_quads = form.outputs, 2 * form.pair_inputs // splits, _block_quads(form)
    quad_weights, group_deltas, phases = inputs * outputs, GROUP * outputs, GROUP // block_quads
    through_activation, pair_inputs, back = gated_backward(form), form.pair_inputs, 2 if splits == 1 else 0

    @device_function
    def read_quad(accumulators: Words, quad: int) -> Four[int]:
        a, b, c, d = read_whole(accumulators, quad // splits)
        return (c, d, c, d) if quad % splits else (a, b, c, d)

    @device_function
    def pair_deltas(at_inputs: Floats, columns: Four[int], k: int) -> int:
        """Returns the float16 deltas of the columns k and k + 1."""
        first = through_activation(at_inputs[k * pair_inputs // 2], columns[k], columns[k + 1])
        return intrinsics.pack_float16s(
            first, through_activation(at_inputs[(k + 1) * pair_inputs // 2], columns[k + 1], columns[k])
        )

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
        weights: F32s,
        l1_deltas: F32s,
        slot_units: F32s,
        parts: F32s,
        accumulator_deltas: U32s,
        input_unit: F32,
        slope_unit: F32,
        penalty: F32,
        quads: U32,
    ) -> None:
        """Sums a group's part of L1's gradient, and takes the deltas back to the accumulators on the same read.

        A block takes some quads of a group, and stages the group's deltas in shared memory. A thread owns one quad. It
        keeps that quad's weights and the sums of their gradient in registers while it walks through the positions.
        The accumulator deltas are written as float16, each position's in the unit that has been chosen for it.
        """
        deltas = cuda.shared.array(group_deltas, f32, alignment=16)
        scales = cuda.shared.array(GROUP, f32)
        own_weights, sums = cuda.local.array(quad_weights, f32), cuda.local.array(quad_weights, f32)
        x, at_inputs = cuda.local.array(inputs, f32), cuda.local.array(inputs, f32)
        thread, block = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
        spans, size = u32((quads + block_quads - 1) // block_quads), u32(quads * quad_weights + outputs)
        group, quad = u32(block // spans), u32(u32(block % spans) * block_quads + thread % block_quads)
        output_bucket, first, count, _ = load4(groups, 4 * group)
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
            own_weights[k], sums[k] = weights[u32(output_bucket * size + quad * quad_weights + k)], ZERO
        position = u32(thread // block_quads)
        following = read_quad(accumulators, u32((first + min(position, u32(count - 1))) * quads + quad))
        while position < count:
            columns = following
            # Fetched one position ahead, so that the multiply-adds hide the wait.
            ahead = min(u32(position + phases), u32(count - 1))
            following = read_quad(accumulators, u32((first + ahead) * quads + quad))
            for k in range(inputs):
                x[k], at_inputs[k] = activate(columns, k) * input_unit, penalty
            for output in range(outputs):
                delta = deltas[position * outputs + output]
                for k in range(inputs):
                    sums[k * outputs + output] += x[k] * delta
                    at_inputs[k] += own_weights[k * outputs + output] * delta
            if writes_deltas:
                for k in range(inputs):
                    at_inputs[k] *= scales[position]
                at, front = u32((first + position) * quads + quad), pair_deltas(at_inputs, columns, 0)
                if splits == 1:
                    store(accumulator_deltas, 2 * at, (front, pair_deltas(at_inputs, columns, back)))
                else:
                    accumulator_deltas[at] = front
            position = u32(position + phases)
        write(parts, u32(group * size + quad * quad_weights), sums, thread)

    return _backpropagate_l1


def sum_l1_gradient(stream: LaunchStream, batch: Batch, l1_weights: Buffer, work: Workspace) -> None:
    (form, _, input_unit, _, slope_unit, penalty), topology, deltas = work.l1, batch.topology, work.accumulator_deltas
    if deltas is not None:
        buffers = batch.groups, batch.slots, l1_weights, work.l1_deltas, work.slot_units
        bound = slope_unit * form.largest_factor / MAX_FLOAT16_TERM
        sizes = 2 * topology.padded_neurons, form.outputs
        stream.launch(_choose_units, batch.counts.groups, *buffers, bound, penalty, *sizes)
    inputs = batch.groups, batch.slots, work.accumulators.view(u32), l1_weights, work.l1_deltas, work.slot_units
    outputs = work.l1_parts, batch.slots if deltas is None else deltas  # the stand-in is never written
    quads, chosen = topology.padded_width // 2 * _splits(form), _backward_kernel(form, deltas is not None)
    blocks = batch.counts.groups * ceil_div(quads, _block_quads(form))
    stream.launch(chosen, blocks, *inputs, *outputs, input_unit, slope_unit, penalty, quads)
