"""What follows L1's sums in CUDA, in the nets that differ from Caissa's there: with one layer, or with a float head.

In each kernel a block takes a group, and a thread a position.
"""

from typing import Any

from numba import cuda

from kernels.buffers import GROUP, Batch, Buffer, LayerBuffers, Workspace
from kernels.cuda_types import U32, F32s, Floats, GivenLoss, I32s, U32s, i32, u32
from kernels.definition import WARP, Kernel, device_formula, device_function, kernel, kernel_factory, quantize
from kernels.formulas import ACTIVATIONS, ONE, ZERO, Loss, error_and_delta, f32
from kernels.intrinsics import load2, load4, multiply_add, shuffle_xor
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, L2_SIZE, L2_WEIGHTS, L3_SIZE
from kernels.spec import FLOAT_HEAD_SCALE, Hidden
from kernels.units import MAX_LOGIT, MAX_SHORT, TINY, Units, seen_l1_clip, trains_on_floats, units_of

GROUP_WARPS = GROUP // WARP


@kernel_factory
def _one_layer_score_kernel(as_engine: bool, divisor: int) -> Kernel:
    Numbers: Any = I32s if as_engine else F32s

    @kernel(GROUP, suffix="_as_engine" if as_engine else "_float")
    def _score_one_layer(groups: U32s, sums: Numbers, l1: Numbers, out: Numbers, inputs: U32) -> None:
        variant, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)
        if cuda.threadIdx.x < count:
            position = u32(first + cuda.threadIdx.x)
            total, bias = sums[position], l1[u32(variant * (inputs + 1) + inputs)]
            if as_engine:  # which divides towards zero
                quotient = i32(u32(-total if total < 0 else total) // u32(divisor))
                out[position] = bias + (-quotient if total < 0 else quotient)
            else:
                out[position] = bias + total

    return _score_one_layer


def score_one_layer(
    stream: LaunchStream, batch: Batch, sums: Buffer, layers: LayerBuffers, out: Buffer, as_engine: bool
) -> None:
    chosen = _one_layer_score_kernel(as_engine, batch.topology.l1_divisor if as_engine else 1)
    stream.launch(chosen, batch.counts.groups, batch.groups, sums, *layers.dense, out, 2 * batch.topology.neurons)


@kernel_factory
def _one_layer_head_kernel(units: Units, has_floats: bool, clip: float) -> Kernel:
    through_loss = device_formula(error_and_delta)
    Weights: Any = F32s if has_floats else I32s

    @device_function
    def excess_over_clip(l1: Floats, first: int, inputs: int, lane: int) -> float:
        """The unit of the float16 deltas has room for weights within the clip. It must grow by this for the others."""
        largest = ZERO
        for k in range(lane, inputs, WARP):
            largest = max(largest, abs(f32(l1[u32(first + k)])))
        for step in range(5):
            largest = max(largest, shuffle_xor(largest, 1 << step))
        return largest / clip if largest > clip else ONE

    @kernel(GROUP)
    def _backpropagate_one_layer(
        groups: U32s,
        slots: U32s,
        targets: F32s,
        sums: F32s,
        l1: Weights,
        l1_deltas: F32s,
        slot_units: F32s,
        losses: F32s,
        loss: GivenLoss,
        inputs: U32,
    ) -> None:
        warp_losses = cuda.shared.array(GROUP_WARPS, f32)
        thread, group, error = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), ZERO
        variant, first, count, _ = load4(groups, 4 * group)
        excess = excess_over_clip(l1, u32(variant * (inputs + 1)), inputs, u32(thread % WARP))
        if thread < count:
            position = u32(first + thread)
            logit = sums[position] + f32(l1[u32(variant * (inputs + 1) + inputs)]) * units.l1_bias
            error, delta = through_loss(logit, targets[position], loss)
            l1_deltas[position] = delta
            for slot in load2(slots, 2 * position):
                slot_units[slot] = max(abs(delta), TINY) * (units.accumulator_delta / MAX_SHORT) * excess
        for step in range(5):
            error += shuffle_xor(error, 1 << step)
        if thread % WARP == 0:
            warp_losses[thread // WARP] = error
        cuda.syncthreads()
        if thread == 0:
            for warp in range(GROUP_WARPS):
                losses[group] += warp_losses[warp]

    return _backpropagate_one_layer


def backpropagate_one_layer(
    stream: LaunchStream, batch: Batch, seen: LayerBuffers, work: Workspace, loss: Loss
) -> None:
    topology, inputs = batch.topology, (batch.groups, batch.slots, batch.targets, work.l1_sums, *seen.dense)
    chosen = _one_layer_head_kernel(units_of(topology), trains_on_floats(topology), seen_l1_clip(topology))
    outputs = work.l1_deltas, work.slot_units, work.losses
    stream.launch(chosen, batch.counts.groups, *inputs, *outputs, loss, 2 * topology.neurons)


@kernel_factory
def _float_head_kernel(l1_unit: float, hidden: tuple[Hidden, ...]) -> Kernel:
    activate_l1, activate_l2 = (device_formula(ACTIVATIONS[each.activation].forward) for each in hidden)

    @kernel(GROUP)
    def _score_float_head(groups: U32s, sums: I32s, l1: F32s, l2: F32s, l3: F32s, out: I32s, inputs: U32) -> None:
        """Every sum is a chain of fused multiply-adds in the order of its inputs, so all devices agree to the bit."""
        h1 = cuda.local.array(L1_OUTPUTS, f32)
        variant, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)
        if cuda.threadIdx.x >= count:
            return
        position = first + u32(cuda.threadIdx.x)
        for output in range(0, L1_OUTPUTS, 4):
            biases = load4(l1, (variant * (inputs + 1) + inputs) * L1_OUTPUTS + output)
            totals = load4(sums, position * L1_OUTPUTS + output)
            for k in range(4):
                h1[output + k] = activate_l1(multiply_add(f32(totals[k]), l1_unit, biases[k]))
        logit = l3[variant * L3_SIZE + L2_OUTPUTS]
        for output in range(L2_OUTPUTS):
            z2 = l2[variant * L2_SIZE + L2_WEIGHTS + output]
            for k in range(L1_OUTPUTS):
                z2 = multiply_add(h1[k], l2[variant * L2_SIZE + k * L2_OUTPUTS + output], z2)
            logit = multiply_add(activate_l2(z2), l3[variant * L3_SIZE + output], logit)
        out[position] = quantize(min(max(logit, -MAX_LOGIT), MAX_LOGIT), f32(FLOAT_HEAD_SCALE))

    return _score_float_head


def score_float_head(stream: LaunchStream, batch: Batch, sums: Buffer, quantized: LayerBuffers, raw: Buffer) -> None:
    topology, buffers = batch.topology, (batch.groups, sums, *quantized.dense, raw)
    chosen = _float_head_kernel(f32(topology.l1_sum_unit), topology.hidden)
    stream.launch(chosen, batch.counts.groups, *buffers, 2 * topology.neurons)
