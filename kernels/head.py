"""The head, written once for both devices: from L1's sums to the output, and in training to the loss and back.

A group's positions go through the stages of `head_program.py` in rounds of as many as the fastest memory holds. Each
stage is cut into items, which the threads take in turn: all of a CUDA block's, or on the CPU just one. Every value
has one owner, and every sum a fixed order, so nothing depends on timing. Integers lie in the lines as their bits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from kernels import formulas
from kernels.activations import ACTIVATIONS
from kernels.formulas import ONE, ZERO, Loss, f32
from kernels.head_program import LINK, PRODUCT, STAGE_WORDS, TO_FLOATS, TO_WHOLES, WHOLE_PRODUCT, Sizes, Stage

Memory: TypeAlias = Any  # whatever the device indexes
Function: TypeAlias = Callable[..., Any]
i32, i64 = cast(type[int], np.int32), cast(type[int], np.int64)
LOWEST, HIGHEST = -(2**31), 2**31 - 1


class Lanes(NamedTuple):
    """How a device holds a line's values for some neighbouring positions."""

    positions: int
    get: Function  # (lines, at)
    put: Function  # (lines, at, values)
    spread: Function  # one number into all lanes
    scaled_add: Function  # (values, one number, sums), fused


class HeadDevice(NamedTuple):
    """All that the head needs of a device."""

    jit: Function
    threads: int
    barrier: Function
    index: Function  # the unsigned type in which an address costs least
    wide: Lanes  # for the products, in which a weight should serve as many positions as possible
    multiply_add: Function  # of three of those
    total: Function  # across the lanes of one
    narrow: Lanes  # on which operators work, and the formulas that `formula` compiles
    formula: Function
    wholes: Lanes  # of int32
    scalar_formula: Function
    to_bits: Function  # an int32 as the float32 that has its bits
    from_bits: Function


class Round(NamedTuple):
    lines: Memory
    bits: int  # the round has 2 ** bits positions
    stride: int
    thread: int
    output_bucket: int
    first: int  # position
    positions: int  # that count. The others are worked on too, but their deltas are zero


def _choice(jit: Function, options: list[Function]) -> Function:
    """Gives the function that calls the option of a certain number. All threads take the same branch."""

    def or_else(later: Function, option: Function) -> Function:
        return jit(lambda number, *arguments: later(number - 1, *arguments) if number else option(*arguments))

    last = options[-1]
    return functools.reduce(or_else, options[-2::-1], jit(lambda number, *arguments: last(*arguments)))


def _product(device: HeadDevice, lanes: Lanes, is_forward: bool) -> Function:
    (width, get, put, spread, scaled_add), threads, index = lanes, device.threads, device.index

    @device.jit
    def multiply(own: Round, stage: Stage, weights: Memory, source: int, target: int) -> None:
        """An item is four results. Forward they are sums, each a chain from its bias. Backward, the inputs' deltas."""
        inputs, outputs, first = stage.length, stage.outputs, stage.weights
        first += own.output_bucket * (inputs + 1) * outputs
        depth, down, results, across = (inputs, outputs, outputs, 1) if is_forward else (outputs, 1, inputs, outputs)
        for item in range(own.thread * width, (results + 3 >> 2) << own.bits, threads * width):
            tile, position = (item >> own.bits) * 4, item & (1 << own.bits) - 1
            last = results - 1 - tile  # beyond it, a lane repeats that result
            at, to_b, to_c, to_d = first + tile * across, min(1, last), min(2, last), min(3, last)
            if is_forward:
                biases = at + inputs * outputs
                a, b = spread(weights[index(biases)]), spread(weights[index(biases + to_b)])
                c, d = spread(weights[index(biases + to_c)]), spread(weights[index(biases + to_d)])
            else:
                a = b = c = d = spread(ZERO)
            for k in range(depth):
                x, row = get(own.lines, index((source + k) * own.stride + position)), at + k * down
                a, b = scaled_add(x, weights[index(row)], a), scaled_add(x, weights[index(row + to_b * across)], b)
                c = scaled_add(x, weights[index(row + to_c * across)], c)
                d = scaled_add(x, weights[index(row + to_d * across)], d)
            for offset, values in ((0, a), (to_b, b), (to_c, c), (to_d, d)):
                put(own.lines, index((target + tile + offset) * own.stride + position), values)

    return multiply


def _gradient(device: HeadDevice) -> Function:
    (width, get, _, spread, _), multiply_add, total = device.wide, device.multiply_add, device.total
    threads, index = device.threads, device.index

    @device.jit
    def sum_gradient(own: Round, stage: Stage, deltas: int, parts: Memory, first: int, is_first_round: bool) -> None:
        """An item is one input, or the biases' 1, times four outputs' deltas. Neighbours take neighbouring outputs."""
        tiles = stage.outputs + 3 >> 2
        for item in range(own.thread, (stage.length + 1) * tiles, threads):
            row = i64(index(item) // index(tiles))
            output, last = item - row * tiles, stage.outputs - 1
            at_b, at_c, at_d = min(output + tiles, last), min(output + 2 * tiles, last), min(output + 3 * tiles, last)
            a = b = c = d = spread(ZERO)
            for position in range(0, own.positions, width):
                line = (stage.source + row) * own.stride + position
                x = get(own.lines, index(line)) if row < stage.length else spread(ONE)
                line = deltas * own.stride + position
                a = multiply_add(x, get(own.lines, index(line + output * own.stride)), a)
                b = multiply_add(x, get(own.lines, index(line + at_b * own.stride)), b)
                c = multiply_add(x, get(own.lines, index(line + at_c * own.stride)), c)
                d = multiply_add(x, get(own.lines, index(line + at_d * own.stride)), d)
            for sums in (total(a), total(b), total(c), total(d)):
                if output <= last:
                    at = index(first + stage.part + row * stage.outputs + output)
                    parts[at] = sums if is_first_round else parts[at] + sums
                output += tiles

    return sum_gradient


def _links(device: HeadDevice) -> tuple[Function, Function]:
    (width, get, put, *_), threads, multiply = device.narrow, device.threads, device.formula(formulas.product_of)
    activate, index = _choice(device.jit, [device.formula(each.forward) for each in ACTIVATIONS.values()]), device.index
    through = _choice(device.jit, [device.formula(each.backward) for each in ACTIVATIONS.values()])

    @device.jit
    def forward(own: Round, stage: Stage) -> None:
        for item in range(own.thread * width, stage.length << own.bits, threads * width):
            place = (item >> own.bits) * own.stride + (item & (1 << own.bits) - 1)
            source, target = stage.source * own.stride + place, index(stage.target * own.stride + place)
            value = activate(stage.activation, get(own.lines, index(source)) * stage.gain, stage.top)
            if stage.gate:
                value = multiply(value, get(own.lines, index(source + stage.gate * own.stride)) * stage.gain)
            put(own.lines, target, get(own.lines, target) + value * f32(stage.sign))

    @device.jit
    def backward(own: Round, stage: Stage, to_deltas: int) -> None:
        """The link's target lines hold their deltas by now."""
        for item in range(own.thread * width, stage.length << own.bits, threads * width):
            place = (item >> own.bits) * own.stride + (item & (1 << own.bits) - 1)
            source, gate = stage.source * own.stride + place, stage.gate * own.stride
            z, at = get(own.lines, index(source)) * stage.gain, source + to_deltas * own.stride
            delta = get(own.lines, index(stage.target * own.stride + place)) * (stage.gain * f32(stage.sign))
            if gate:
                value = activate(stage.activation, z, stage.top)
                put(own.lines, index(at + gate), get(own.lines, index(at + gate)) + delta * value)
                delta = delta * get(own.lines, index(source + gate)) * stage.gain
            put(own.lines, index(at), get(own.lines, index(at)) + through(stage.activation, delta, z, stage.top))

    return forward, backward


def _in_integers(device: HeadDevice) -> Function:
    threads, index, to_bits, from_bits = device.threads, device.index, device.to_bits, device.from_bits
    activate = _choice(device.jit, [device.scalar_formula(each.in_integers) for each in ACTIVATIONS.values()])
    rescaled, gated = device.scalar_formula(formulas.rescaled), device.scalar_formula(formulas.whole_product_of)
    before_truncating = device.scalar_formula(formulas.before_truncating)

    @device.jit
    def at_readers_scale(total: int, stage: Stage) -> int:
        return min(max(rescaled(total, stage.multiplier, stage.divisor, stage.shift), LOWEST), HIGHEST)

    @device.jit
    def convert_or_link(own: Round, stage: Stage) -> None:
        """An item is one value, since the engine's arithmetic between two layers takes 64 bits."""
        for item in range(own.thread, stage.length << own.bits, threads):
            line, position = item >> own.bits, item & (1 << own.bits) - 1
            source = (stage.source + line) * own.stride + position
            target = (stage.target + line) * own.stride + position
            total = i64(from_bits(own.lines[index(source)]))
            if stage.kind == TO_FLOATS:
                own.lines[index(target)] = f32(i32(total)) * stage.gain
            elif stage.kind == TO_WHOLES:
                own.lines[index(target)] = to_bits(i32(before_truncating(own.lines[index(source)], stage.gain)))
            else:
                z = at_readers_scale(total * total if stage.squares_first else total, stage)
                value = activate(stage.activation, z, i64(stage.whole_top), i64(stage.one))
                if stage.gate:
                    gate = i64(from_bits(own.lines[index(source + stage.gate * own.stride)]))
                    value = gated(value, at_readers_scale(gate, stage), i64(stage.one))
                own.lines[index(target)] = to_bits(i32(from_bits(own.lines[index(target)]) + stage.sign * value))

    return convert_or_link


def head_passes(device: HeadDevice) -> tuple[Function, Function]:
    """Gives `backpropagate` and `score`, which take one group each. `reals` is a float view of the program."""
    jit, threads, barrier, index = device[:4]
    (width, get, put, spread, _), total, multiply_add = device.wide, device.total, device.multiply_add
    forward_product, backward_product = (_product(device, device.wide, is_forward) for is_forward in (True, False))
    whole_product, convert_or_link = _product(device, device.wholes, is_forward=True), _in_integers(device)
    (forward_link, backward_link), sum_gradient = _links(device), _gradient(device)
    fused, through_loss = device.scalar_formula(formulas.fused), device.scalar_formula(formulas.error_and_delta)
    rescaled, to_bits, from_bits = device.scalar_formula(formulas.rescaled), device.to_bits, device.from_bits

    @jit
    def sizes_of(program: Memory) -> Sizes:
        front = program[0], program[1], program[2], program[3], program[4]
        return Sizes(*(front + (program[5], program[6], program[7], program[8])))  # noqa: RUF005 (numba lacks that form)

    @jit
    def stage_of(program: Memory, reals: Memory, number: int) -> Stage:
        k = (number + 1) * STAGE_WORDS  # the sizes come first
        shape = program[k], program[k + 1], program[k + 2], program[k + 3], program[k + 4], program[k + 5]
        link = program[k + 6], program[k + 7], program[k + 8], program[k + 9], program[k + 10]
        scales = program[k + 11], program[k + 12], program[k + 13], program[k + 14], program[k + 15]
        return Stage(*(shape + link + scales + (reals[k + 16], reals[k + 17])))

    @jit
    def begin_round(
        lines: Memory, thread: int, sizes: Sizes, groups: Memory, group: int, done: int, psqt: Memory
    ) -> Round:
        """It clears the lines, so that every link can add. The output begins with any sum of PSQT."""
        output_bucket, first = groups[index(4 * group)], groups[index(4 * group + 1)]
        count = groups[index(4 * group + 2)]
        stride, positions = i64(sizes.stride), min(i64(count) - done, 1 << sizes.round_bits)
        bits = i64(sizes.round_bits)
        while 1 << bits - 1 >= max(positions, width):
            bits -= 1
        barrier()
        for at in range(thread * width, sizes.lines * stride, threads * width):
            put(lines, index(at), spread(ZERO))
        barrier()
        for position in range(thread, positions if sizes.has_psqt else 0, threads):
            lines[index(sizes.output * stride + position)] = psqt[index(i64(first) + done + position)]
        return Round(lines, bits, stride, thread, i64(output_bucket), i64(first) + done, positions)

    @jit
    def l1_item(own: Round, l1: Stage, sizes: Sizes, item: int) -> tuple[Any, Any, Any]:
        """The places of one of L1's sums: in the batch's, in the lines, and that of its bias."""
        output, bias_row = item & l1.outputs - 1, own.output_bucket * (l1.length + 1) + l1.length
        in_lines = output * own.stride + (item >> sizes.l1_bits)
        return index(own.first * l1.outputs + item), index(in_lines), index(bias_row * l1.outputs + output)

    @jit
    def backpropagate(
        lines: Memory, thread: int, group: int, inputs: tuple[Memory, ...], outputs: tuple[Memory, ...], loss: Loss
    ) -> None:
        (program, reals, groups, targets, sums, weights), (l1_deltas, psqt, parts, losses) = inputs, outputs
        sizes, l1, done = sizes_of(program), stage_of(program, reals, i64(0)), i64(0)
        while done < groups[index(4 * group + 2)]:
            own = begin_round(lines, thread, sizes, groups, group, done, psqt)
            for item in range(thread, own.positions * l1.outputs, threads):
                in_batch, in_lines, bias = l1_item(own, l1, sizes, item)
                lines[in_lines] = fused(sums[in_batch], l1.gain, weights[bias])
            for number in range(1, sizes.stages):
                barrier()
                stage = stage_of(program, reals, number)
                if stage.kind == LINK:
                    forward_link(own, stage)
                else:
                    forward_product(own, stage, weights, i64(stage.source), i64(stage.target))

            # The output is one line, so each thread has summed its positions' itself, and needs no barrier.
            logits, errors = sizes.output * own.stride, (sizes.output + sizes.to_deltas) * own.stride
            for position in range(thread, 1 << own.bits, threads):
                error = delta = ZERO
                if position < own.positions:
                    found = through_loss(lines[index(logits + position)], targets[index(own.first + position)], loss)
                    error, delta = f32(found[0]), f32(found[1])
                    if sizes.has_psqt:
                        psqt[index(own.first + position)] = delta
                lines[index(errors + position)], lines[index(logits + position)] = error, delta

            for number in range(sizes.stages - 1, 0, -1):
                barrier()
                stage = stage_of(program, reals, number)
                if stage.kind == LINK:
                    backward_link(own, stage, i64(sizes.to_deltas))
                else:
                    deltas = stage.target + sizes.to_deltas
                    sum_gradient(own, stage, deltas, parts, group * sizes.part, done == 0)
                    barrier()  # the inputs' deltas take the inputs' place
                    backward_product(own, stage, weights, deltas, i64(stage.source))
            barrier()
            for item in range(thread, own.positions * l1.outputs, threads):
                in_batch, in_lines, _ = l1_item(own, l1, sizes, item)
                l1_deltas[in_batch] = lines[index(in_lines + sizes.to_deltas * own.stride)]
            if thread == 0:
                squares = spread(ZERO)
                for position in range(0, own.positions, width):
                    squares = multiply_add(get(lines, index(errors + position)), spread(ONE), squares)
                losses[index(group)] += total(squares)
            done += own.positions

    @jit
    def score(lines: Memory, thread: int, group: int, inputs: tuple[Memory, ...], out: Memory) -> None:
        """`out` brings any sums of PSQT. The engine's numbers are int32, though they come and go as floats."""
        program, reals, groups, sums, floats, wholes = inputs
        sizes, l1, done = sizes_of(program), stage_of(program, reals, i64(0)), i64(0)
        while done < groups[index(4 * group + 2)]:
            own = begin_round(lines, thread, sizes, groups, group, done, out)
            for item in range(thread, own.positions * l1.outputs, threads):
                in_batch, in_lines, bias = l1_item(own, l1, sizes, item)
                whole = from_bits(sums[in_batch])
                if l1.kind == WHOLE_PRODUCT:
                    whole_sum = rescaled(i64(whole), l1.multiplier, l1.divisor, l1.shift) + wholes[bias]
                    lines[in_lines] = to_bits(i32(whole_sum))
                else:
                    lines[in_lines] = fused(
                        f32(whole) if l1.kind == TO_FLOATS else sums[in_batch], l1.gain, floats[bias]
                    )
            for number in range(1, sizes.stages):
                barrier()
                stage = stage_of(program, reals, number)
                if stage.kind == LINK:
                    forward_link(own, stage)
                elif stage.kind == PRODUCT:
                    forward_product(own, stage, floats, i64(stage.source), i64(stage.target))
                elif stage.kind == WHOLE_PRODUCT:
                    whole_product(own, stage, wholes, i64(stage.source), i64(stage.target))
                else:
                    convert_or_link(own, stage)
            for position in range(thread, own.positions, threads):  # each thread has summed these outputs itself
                out[index(own.first + position)] = lines[index(sizes.output * own.stride + position)]
            done += own.positions

    return backpropagate, score
