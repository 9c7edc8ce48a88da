"""What follows L1's sums on the CPU, in the nets that differ from Caissa's there: with one layer, or with a float head.

In each kernel a task is a group.
"""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels.buffers import Batch, Buffer, LayerBuffers, Workspace
from kernels.cpu.operations import vector_formula
from kernels.cpu.pieces import l1_biases, quantize, read_entry
from kernels.cpu.simd import Memory, clamp, convert, fma, load, peek, scratch, store
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.formulas import ACTIVATIONS, Loss, error_and_delta, f32
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, L2_SIZE, L2_WEIGHTS, L3_SIZE
from kernels.spec import FLOAT_HEAD_SCALE, Hidden
from kernels.units import MAX_LOGIT, units_of

through_loss = vector_formula(error_and_delta)


@kernel
def _score_one_layer(
    tasks: Memory, groups: Memory, sums: Memory, l1: Memory, out: Memory, inputs: int, divisor: int
) -> None:
    """A divisor of 0 stands for the float pass. The engine divides towards zero."""
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        bias = peek(l1, variant * (inputs + 1) + inputs)
        for position in range(first, first + count):
            own = peek(sums, position)
            out[position] = bias + (np.sign(own) * (abs(own) // divisor) if divisor else own)


def score_one_layer(
    stream: LaunchStream, batch: Batch, sums: Buffer, layers: LayerBuffers, out: Buffer, as_engine: bool
) -> None:
    sizes = 2 * batch.topology.neurons, batch.topology.l1_divisor if as_engine else 0
    stream.launch(_score_one_layer, batch.counts.groups, batch.groups, sums, *layers.dense, out, *sizes)


@kernel
def _backpropagate_one_layer(
    tasks: Memory,
    groups: Memory,
    slots: Memory,
    targets: Memory,
    sums: Memory,
    l1: Memory,
    l1_deltas: Memory,
    slot_deltas: Memory,
    losses: Memory,
    loss: Loss,
    inputs: int,
    bias_unit: float,
) -> None:
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        bias, error = np.float32(peek(l1, variant * (inputs + 1) + inputs)) * bias_unit, 0.0
        for position in range(first, first + count):
            own_error, delta = through_loss(peek(sums, position) + bias, peek(targets, position), loss)
            error, l1_deltas[position] = error + own_error, delta
            slot_deltas[peek(slots, 2 * position)] = slot_deltas[peek(slots, 2 * position + 1)] = delta
        losses[group] += error


def backpropagate_one_layer(
    stream: LaunchStream, batch: Batch, seen: LayerBuffers, work: Workspace, loss: Loss
) -> None:
    inputs = batch.groups, batch.slots, batch.targets, work.l1_sums, *seen.dense
    outputs = work.l1_deltas, work.slot_deltas.view(np.float32), work.losses
    constants = loss, 2 * batch.topology.neurons, units_of(batch.topology).l1_bias
    stream.launch(_backpropagate_one_layer, batch.counts.groups, *inputs, *outputs, *constants)


@kernel_factory
def _float_head_kernel(l1_unit: float, hidden: tuple[Hidden, ...]) -> Dispatcher:
    activate_l1, activate_l2 = (vector_formula(ACTIVATIONS[each.activation].forward) for each in hidden)

    @kernel
    def _score_float_head(
        tasks: Memory, groups: Memory, sums: Memory, l1: Memory, l2: Memory, l3: Memory, out: Memory, inputs: int
    ) -> None:
        """Every sum is a chain of fused multiply-adds in the order of its inputs, so all devices agree to the bit."""
        h1, h2 = scratch(np.float32, L1_OUTPUTS), scratch(np.float32, L2_OUTPUTS)
        for group in claimed(tasks):
            variant, first, count = read_entry(groups, group)
            for position in range(first, first + count):
                totals = convert(load(sums, position * L1_OUTPUTS, L1_OUTPUTS), np.float32)
                store(h1, 0, activate_l1(fma(totals, l1_unit, l1_biases(l1, variant, inputs))))
                z2 = load(l2, variant * L2_SIZE + L2_WEIGHTS, L2_OUTPUTS)
                for k in range(L1_OUTPUTS):
                    z2 = fma(load(l2, variant * L2_SIZE + k * L2_OUTPUTS, L2_OUTPUTS), h1[k], z2)
                store(h2, 0, activate_l2(z2))
                logit = load(l3, variant * L3_SIZE + L2_OUTPUTS, 1)
                for k in range(L2_OUTPUTS):
                    logit = fma(load(l3, variant * L3_SIZE + k, 1), h2[k], logit)
                store(out, position, quantize(clamp(logit, -MAX_LOGIT, MAX_LOGIT), FLOAT_HEAD_SCALE))

    return _score_float_head


def score_float_head(stream: LaunchStream, batch: Batch, sums: Buffer, quantized: LayerBuffers, raw: Buffer) -> None:
    topology, buffers = batch.topology, (batch.groups, sums, *quantized.dense, raw)
    chosen = _float_head_kernel(f32(topology.l1_sum_unit), topology.hidden)
    stream.launch(chosen, batch.counts.groups, *buffers, 2 * topology.neurons)
