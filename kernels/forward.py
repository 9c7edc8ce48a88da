"""The forward pass in CUDA. `general_l1.py` and `heads.py` have the parts in which other nets differ from Caissa's.

FT tables keep a pair's two columns side by side: one word of the quantized copy, or one uint16 of the accumulators, is
one pair. Accumulators are stored as [perspective][pair], so a position's row is L1's inputs in order. In a net without
pairs, any two neighbouring columns count as one here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from kernels import formulas, general_l1, heads
from kernels.buffers import GROUP, Batch, Buffer, LayerBuffers
from kernels.cuda_types import U32, F32s, Floats, Four, I32s, U8s, U32s, Words, i32, u32
from kernels.definition import (
    NOTHING,
    TEAM,
    Kernel,
    add4,
    byte,
    device_formula,
    device_function,
    fold_across_lanes,
    kernel,
    kernel_factory,
    pack_bytes,
    pack_shorts,
)
from kernels.formulas import ACTIVATIONS, ZERO, f32
from kernels.intrinsics import add_high_half, dot4_unsigned, load4, store
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, L2_SIZE, L2_WEIGHTS, L3_SIZE
from kernels.spec import BUCKET_ROWS, BYTE_ONE, MAX_PIECES, Hidden, ceil_div
from kernels.threat_sums import add_float_threat_rows, add_threat_rows, threat_inputs
from kernels.units import L1Pass

FEATURE_WORDS = MAX_PIECES // 2

ACCUMULATE_THREADS = 512
BLOCK_SLOTS = 512
SPAN_PAIRS = 4 * TEAM  # what one block takes of each row


@device_function
def _add_pairs(words: Four[int], highs: Four[int], a: Four[int], b: Four[int]) -> tuple[Four[int], Four[int]]:
    """Adds two int16 at a time. Whole words give the low sums; the high halves are summed again without carries."""
    words = (
        u32(words[0] + a[0] + b[0]),
        u32(words[1] + a[1] + b[1]),
        u32(words[2] + a[2] + b[2]),
        u32(words[3] + a[3] + b[3]),
    )
    return words, _add_high_halves(_add_high_halves(highs, a), b)


@device_function
def _add_high_halves(sums: Four[int], row: Four[int]) -> Four[int]:
    """One instruction each, either way. Two of each kind keep the multiply and the integer pipe equally busy."""
    return (
        add_high_half(row[0], sums[0]),
        add_high_half(row[1], sums[1]),
        u32(sums[2] + (row[2] >> 16)),
        u32(sums[3] + (row[3] >> 16)),
    )


@device_function
def _add_rows(
    words: Four[int], highs: Four[int], quantized: Words, features: int, pairs: int, pair: int
) -> tuple[Four[int], Four[int]]:
    """Adds the rows of the two features in one word."""
    first, second = (
        load4(quantized, (features & 0xFFFF) * pairs + pair),
        load4(quantized, (features >> 16) * pairs + pair),
    )
    return _add_pairs(words, highs, first, second)


@device_function
def _span_and_run(spans: int, has_threats: bool) -> tuple[int, int]:
    """A block's columns and slots. All runs share TI's rows, so one span of them is finished while it is in L2."""
    block = u32(cuda.blockIdx.x)
    if has_threats:
        runs = u32(u32(cuda.gridDim.x) // spans)
        return u32(block // runs), u32(block % runs)
    return u32(block % spans), u32(block // spans)


@kernel_factory
def _accumulate_kernel(one: int, has_threats: bool) -> Kernel:
    @device_function
    def clamped(total: int) -> int:
        return min(max(i32(np.int16(total)), i32(0)), i32(one))

    @device_function
    def keep_bytes(out: Words, perspective: int, pairs: int, pair: int, lows: Four[int], highs: Four[int]) -> None:
        front = pack_bytes(clamped(lows[0]), clamped(highs[0]), clamped(lows[1]), clamped(highs[1]))
        back = pack_bytes(clamped(lows[2]), clamped(highs[2]), clamped(lows[3]), clamped(highs[3]))
        store(out, perspective * (pairs >> 1) + (pair >> 1), (front, back))

    @device_function
    def keep_shorts(out: Words, perspective: int, pairs: int, pair: int, lows: Four[int], highs: Four[int]) -> None:
        front = pack_shorts(clamped(lows[0]), clamped(highs[0])), pack_shorts(clamped(lows[1]), clamped(highs[1]))
        back = pack_shorts(clamped(lows[2]), clamped(highs[2])), pack_shorts(clamped(lows[3]), clamped(highs[3]))
        store(out, perspective * pairs + pair, front + back)

    keep = keep_bytes if one <= BYTE_ONE else keep_shorts

    @kernel(ACCUMULATE_THREADS, resident=2, suffix="_with_threats" * has_threats)
    def _accumulate(
        features: U32s,
        perspectives: U32s,
        quantized: U32s,
        threats: U32s,
        lengths: U32s,
        ti: U32s,
        out: U32s,
        slots: U32,
        pairs: U32,
        pad: U32,
    ) -> None:
        """Sums the rows of each perspective's features. This reads more bytes than the rest of a step together.

        A block takes 32 pairs of a run of 512 slots. A team owns one slot at a time, and each of its lanes four pairs,
        so the team reads a row's share as one whole line. Slots are sorted by king bucket, so the run lies in one
        bucket or two. The block therefore keeps reading the same few hundred lines, and finds them in the SM's cache.
        """
        thread, (span, run) = (
            u32(cuda.threadIdx.x),
            _span_and_run(u32((pairs + SPAN_PAIRS - 1) // SPAN_PAIRS), has_threats),
        )
        pair, first = span * SPAN_PAIRS + thread % TEAM * 4, run * BLOCK_SLOTS
        if pair >= pairs:
            return
        biases = load4(quantized, (pad - 1) * pairs + pair)
        slot, end = u32(first + thread // TEAM), min(u32(first + BLOCK_SLOTS), slots)
        while slot < end:
            perspective = perspectives[slot]
            words, highs = (
                biases,
                (u32(biases[0] >> 16), u32(biases[1] >> 16), u32(biases[2] >> 16), u32(biases[3] >> 16)),
            )
            word = u32(0)
            while word < FEATURE_WORDS:
                a, b, c, d = load4(features, slot * FEATURE_WORDS + word)
                if a & 0xFFFF == pad:
                    break
                words, highs = _add_rows(words, highs, quantized, a, pairs, pair)
                words, highs = _add_rows(words, highs, quantized, b, pairs, pair)
                if c & 0xFFFF == pad:
                    break
                words, highs = _add_rows(words, highs, quantized, c, pairs, pair)
                words, highs = _add_rows(words, highs, quantized, d, pairs, pair)
                word = u32(word + 4)
            if has_threats:
                words, highs = add_threat_rows(words, highs, threats, lengths[slot], slot, ti, pairs, pair)
            keep(out, perspective, pairs, pair, words, highs)
            slot = u32(slot + ACCUMULATE_THREADS // TEAM)

    return _accumulate


def accumulate_as_engine(stream: LaunchStream, batch: Batch, quantized: LayerBuffers, accumulators: Buffer) -> None:
    ft, slots, pairs = batch.topology.ft, 2 * batch.counts.positions, batch.topology.width // 2
    blocks = ceil_div(slots, BLOCK_SLOTS) * ceil_div(pairs, SPAN_PAIRS)
    inputs = (
        batch.features.view(u32),
        batch.perspectives,
        quantized.ft.view(u32),
        *threat_inputs(batch, quantized.ti, np.uint32),
    )
    chosen = _accumulate_kernel(round(ft.weights.scale), batch.topology.has_threats)
    stream.launch(chosen, blocks, *inputs, accumulators.view(u32), slots, pairs, ft.padding)


FLOAT_BLOCK_SLOTS = 256
SPAN_FLOATS = 4 * TEAM
in_16_bits = device_formula(formulas.in_16_bits)


class FloatTable(NamedTuple):
    """The four columns of FT that one lane reads."""

    rows: Floats
    width: int
    column: int
    inputs: int
    is_factorized: int


@device_function
def _add_float_rows(sums: Four[float], table: FloatTable, features: int) -> Four[float]:
    """Adds the rows of the two features in one word."""
    first = load4(table.rows, (features & 0xFFFF) * table.width + table.column)
    return add4(add4(sums, first), load4(table.rows, (features >> 16) * table.width + table.column))


@device_function
def _add_seen_rows(sums: Four[float], table: FloatTable, features: Words, slot: int) -> Four[float]:
    pad, word = u32(table.inputs + 1), u32(0)
    while word < FEATURE_WORDS:
        a, b, c, d = load4(features, slot * FEATURE_WORDS + word)
        if a & 0xFFFF == pad:
            break
        sums = _add_float_rows(_add_float_rows(sums, table, a), table, b)
        if c & 0xFFFF == pad:
            break
        sums = _add_float_rows(_add_float_rows(sums, table, c), table, d)
        word = u32(word + 4)
    return sums


@device_function
def _add_weight_rows(sums: Four[float], table: FloatTable, features: Words, slot: int) -> Four[float]:
    """From the optimizer's own weights, which have the factorizer apart and no row for the padding."""
    rows, width, column, inputs, is_factorized = table
    for entry in range(MAX_PIECES):
        feature = u32(features[slot * FEATURE_WORDS + entry // 2] >> 16 * (entry % 2) & 0xFFFF)
        if feature >= inputs:
            break
        shared_part = load4(rows, (inputs + feature % BUCKET_ROWS) * width + column) if is_factorized else NOTHING
        sums = add4(sums, add4(load4(rows, feature * width + column), shared_part))
    return sums


@kernel_factory
def _accumulate_floats_kernel(is_seen: bool, has_threats: bool) -> Kernel:
    add_rows = _add_seen_rows if is_seen else _add_weight_rows

    @kernel(ACCUMULATE_THREADS, resident=2, suffix="_of_weights" * (not is_seen) + "_with_threats" * has_threats)
    def _accumulate_floats(
        features: U32s,
        perspectives: U32s,
        rows: F32s,
        threats: U32s,
        lengths: U32s,
        ti: F32s,
        out: U32s,
        slots: U32,
        width: U32,
        inputs: U32,
        bias_row: U32,
        is_factorized: U32,
    ) -> None:
        """As `_accumulate`, with 32 float32 columns to a line. Keeping the sums in 16 bits halves later reads."""
        thread, (span, run) = u32(cuda.threadIdx.x), _span_and_run(u32(width // SPAN_FLOATS), has_threats)
        column = u32(span * SPAN_FLOATS + thread % TEAM * 4)
        first, table = run * FLOAT_BLOCK_SLOTS, FloatTable(rows, width, column, inputs, is_factorized)
        biases = load4(rows, bias_row * width + column)
        slot, end = u32(first + thread // TEAM), min(u32(first + FLOAT_BLOCK_SLOTS), slots)
        while slot < end:
            at = u32(perspectives[slot] * (width >> 1) + (column >> 1))
            sums = add_rows(biases, table, features, slot)
            if has_threats:
                sums = add_float_threat_rows(sums, threats, lengths[slot], slot, ti, width, column)
            a, b, c, d = sums
            front = pack_shorts(i32(in_16_bits(a)), i32(in_16_bits(b)))
            store(out, at, (front, pack_shorts(i32(in_16_bits(c)), i32(in_16_bits(d)))))
            slot = u32(slot + ACCUMULATE_THREADS // TEAM)

    return _accumulate_floats


def _launch_accumulate_floats(
    stream: LaunchStream, batch: Batch, rows: LayerBuffers, out: Buffer, is_seen: bool
) -> None:
    topology, slots = batch.topology, 2 * batch.counts.positions
    ft, blocks = topology.ft, ceil_div(slots, FLOAT_BLOCK_SLOTS) * topology.width // SPAN_FLOATS
    bias_row = ft.rows if is_seen else topology.table_layers[0].shape[1] - 1
    buffers = (
        batch.features.view(u32),
        batch.perspectives,
        rows.ft,
        *threat_inputs(batch, rows.ti, np.float32),
        out.view(u32),
    )
    sizes = slots, topology.width, ft.rows, bias_row, ft.is_factorized
    stream.launch(_accumulate_floats_kernel(is_seen, topology.has_threats), blocks, *buffers, *sizes)


def accumulate(stream: LaunchStream, batch: Batch, seen: LayerBuffers, accumulators: Buffer) -> None:
    if batch.topology.is_rounded:
        accumulate_as_engine(stream, batch, seen, accumulators)
    else:
        _launch_accumulate_floats(stream, batch, seen, accumulators, is_seen=True)


TEAM_POSITIONS = 4
L1_THREADS = GROUP // TEAM_POSITIONS * TEAM
LANE_SUMS = TEAM_POSITIONS * L1_OUTPUTS
PANEL = 1536  # inputs whose weights are in shared memory at once; a lane's share of them cannot overflow int32
OCTET_WORDS = 2 * L1_OUTPUTS + 4  # eight inputs' weights, padded so that a team's lanes use different banks
PANEL_WORDS = PANEL // 8 * OCTET_WORDS


@device_function
def _stage_l1_panel(panel: Words, quantized: Words, first_row: int, inputs: int, thread: int) -> None:
    """Packs the weights as bytes, four inputs of one output to a word."""
    item = thread
    while item < inputs:
        quad, output = item >> 2, (item & 3) * 4
        at = (first_row + 4 * quad) * L1_OUTPUTS + output
        a, b = load4(quantized, at), load4(quantized, at + L1_OUTPUTS)
        c, d = load4(quantized, at + 2 * L1_OUTPUTS), load4(quantized, at + 3 * L1_OUTPUTS)
        low = pack_bytes(a[0], b[0], c[0], d[0]), pack_bytes(a[1], b[1], c[1], d[1])
        high = pack_bytes(a[2], b[2], c[2], d[2]), pack_bytes(a[3], b[3], c[3], d[3])
        store(panel, (quad >> 1) * OCTET_WORDS + (quad & 1) * L1_OUTPUTS + output, low + high)
        item = u32(item + L1_THREADS)


@kernel_factory
def _sum_l1_kernel(as_engine: bool, product_shift: int) -> Kernel:
    product_mask = (0xFFFF >> product_shift) * 0x10001
    number = i32 if as_engine else f32
    Sums: Any = I32s if as_engine else F32s

    @device_function
    def products(word: int) -> int:
        """Two pairs' products as two uint16."""
        both = u32(byte(word, 0) * byte(word, 1) + u32(word & 0xFF0000) * byte(word, 3))
        return u32((both >> product_shift) & product_mask) if as_engine else both

    @kernel(L1_THREADS, resident=2, suffix="_as_engine" if as_engine else "")
    def _sum_l1(groups: U32s, accumulators: U32s, quantized: I32s, out: Sums, width: U32) -> None:
        """Multiplies a group's pair products by its variant's L1 weights.

        A block takes a group, and so needs one variant's weights, which it stages in shared memory. A team owns four
        positions, and each of its lanes takes every eighth octet of their inputs, so a weight that is fetched once
        serves four positions. The products are 16-bit and the weights 8-bit, so dp2a does two exact multiply-adds an
        instruction. At the end the team's lanes add up their sums by shuffles.
        """
        panel = cuda.shared.array(PANEL_WORDS, u32, alignment=16)
        exact = cuda.local.array(LANE_SUMS, i32)
        sums = cuda.local.array(LANE_SUMS, number)
        totals = cuda.local.array(8, number)
        inputs = cuda.local.array((TEAM_POSITIONS, 4), u32)
        thread = u32(cuda.threadIdx.x)
        lane, first_position = thread % TEAM, thread // TEAM * TEAM_POSITIONS
        variant, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)
        for k in range(8):
            totals[k] = 0

        start = u32(0)
        while start < width:
            length = min(u32(width - start), u32(PANEL))
            if start:
                cuda.syncthreads()
            _stage_l1_panel(panel, quantized, variant * (width + 1) + start, length, thread)
            cuda.syncthreads()
            for k in range(LANE_SUMS):
                exact[k] = 0
            octet = u32(lane)
            while 8 * octet < length and first_position < count:
                for p in range(TEAM_POSITIONS):
                    position = first + min(u32(first_position + p), u32(count - 1))
                    words = load4(accumulators, position * (width >> 1) + (start >> 1) + 4 * octet)
                    for k in range(4):
                        inputs[p, k] = products(words[k])
                for quad in range(2):
                    for output in range(0, L1_OUTPUTS, 4):
                        weights = load4(panel, octet * OCTET_WORDS + quad * L1_OUTPUTS + output)
                        for p in range(TEAM_POSITIONS):
                            low, high = inputs[p, 2 * quad], inputs[p, 2 * quad + 1]
                            for k in range(4):
                                at = p * L1_OUTPUTS + output + k
                                exact[at] = dot4_unsigned(low, high, weights[k], exact[at])
                octet = u32(octet + TEAM)

            for k in range(LANE_SUMS):
                sums[k] = exact[k]
            fold_across_lanes(sums, 32, lane, 4)
            fold_across_lanes(sums, 16, lane, 2)
            fold_across_lanes(sums, 8, lane, 1)
            for k in range(8):
                totals[k] += sums[k]
            start = u32(start + PANEL)

        if first_position + lane // 2 < count:
            at = (first + first_position) * L1_OUTPUTS + 8 * lane
            store(out, at, (totals[0], totals[1], totals[2], totals[3]))
            store(out, at + 4, (totals[4], totals[5], totals[6], totals[7]))

    return _sum_l1


def sum_l1(stream: LaunchStream, batch: Batch, accumulators: Buffer, seen: Buffer, sums: Buffer) -> None:
    topology = batch.topology
    if not topology.has_byte_l1:
        return general_l1.sum_l1(stream, batch, L1Pass.in_training(topology), accumulators, seen, sums)
    buffers = batch.groups, accumulators.view(u32), seen, sums
    stream.launch(_sum_l1_kernel(False, 0), batch.counts.groups, *buffers, topology.width)


def sum_l1_as_engine(stream: LaunchStream, batch: Batch, accumulators: Buffer, quantized: Buffer, sums: Buffer) -> None:
    topology, buffers = batch.topology, (batch.groups, accumulators.view(u32), quantized, sums)
    if not topology.has_byte_l1:
        return general_l1.sum_l1(stream, batch, L1Pass.in_the_engine(topology), accumulators, quantized, sums)
    stream.launch(_sum_l1_kernel(True, topology.product_shift), batch.counts.groups, *buffers, topology.width)


def _engine_activation(hidden: Hidden) -> Callable[[float], float]:
    activate, shift, one = device_formula(ACTIVATIONS[hidden.activation].as_engine), hidden.shift, i32(hidden.one)

    @device_function
    def shift_and_activate(total: float) -> float:
        return activate(i32(i32(total) >> shift), one)

    return shift_and_activate


def _float_activation(hidden: Hidden) -> Callable[[float], float]:
    return device_formula(ACTIVATIONS[hidden.activation].forward)


@kernel_factory
def _score_kernel(as_engine: bool, hidden: tuple[Hidden, ...]) -> Kernel:
    number = i32 if as_engine else f32
    activate_l1, activate_l2 = map(_engine_activation if as_engine else _float_activation, hidden)
    Numbers: Any = I32s if as_engine else F32s

    @kernel(GROUP, suffix="_as_engine" if as_engine else "_float")
    def _score(groups: U32s, sums: Numbers, l1: Numbers, l2: Numbers, l3: Numbers, out: Numbers, inputs: U32) -> None:
        """A block takes a group, and a thread a position. All lanes read the same weights, which is one broadcast."""
        h1 = cuda.local.array(L1_OUTPUTS, number)
        variant, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)
        if cuda.threadIdx.x >= count:
            return
        position = first + u32(cuda.threadIdx.x)
        for output in range(0, L1_OUTPUTS, 4):
            biases = load4(l1, (variant * (inputs + 1) + inputs) * L1_OUTPUTS + output)
            z1 = add4(load4(sums, position * L1_OUTPUTS + output), biases)
            for k in range(4):
                h1[output + k] = activate_l1(z1[k])
        total = l3[variant * L3_SIZE + L2_OUTPUTS]
        for output in range(L2_OUTPUTS):
            z2 = l2[variant * L2_SIZE + L2_WEIGHTS + output]
            for k in range(L1_OUTPUTS):
                z2 = number(z2 + h1[k] * l2[variant * L2_SIZE + k * L2_OUTPUTS + output])
            total = number(total + activate_l2(z2) * l3[variant * L3_SIZE + output])
        out[position] = total

    return _score


def score_as_engine(stream: LaunchStream, batch: Batch, sums: Buffer, quantized: LayerBuffers, raw: Buffer) -> None:
    topology, buffers = batch.topology, (batch.groups, sums, *quantized.dense, raw)
    if len(topology.dense) == 1:
        return heads.score_one_layer(stream, batch, sums, quantized, raw, as_engine=True)
    if topology.has_float_head:
        return heads.score_float_head(stream, batch, sums, quantized, raw)
    stream.launch(_score_kernel(True, topology.hidden), batch.counts.groups, *buffers, 2 * topology.neurons)


def score_float(stream: LaunchStream, batch: Batch, sums: Buffer, weights: LayerBuffers, logits: Buffer) -> None:
    topology, buffers = batch.topology, (batch.groups, sums, *weights.dense, logits)
    if len(topology.dense) == 1:
        return heads.score_one_layer(stream, batch, sums, weights, logits, as_engine=False)
    stream.launch(_score_kernel(False, topology.hidden), batch.counts.groups, *buffers, 2 * topology.neurons)


FLOAT_THREADS = 128
SHARE_STRIDE = L1_OUTPUTS + 1
FLOAT_SHARES = FLOAT_THREADS * SHARE_STRIDE
crelu = device_formula(formulas.crelu)


@kernel(FLOAT_THREADS, resident=4)
def _sum_l1_float(
    features: U32s,
    slots: U32s,
    matrices: U8s,
    ft: F32s,
    threats: U32s,
    lengths: U32s,
    ti: F32s,
    l1: F32s,
    out: F32s,
    width: U32,
    inputs: U32,
    bias_row: U32,
    is_factorized: U32,
    has_threats: U32,
) -> None:
    """A block takes a position. Each thread sums a share of L1's inputs; then a thread an output adds the shares."""
    shares = cuda.shared.array(FLOAT_SHARES, f32)
    sums = cuda.local.array(L1_OUTPUTS, f32)
    thread, position = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
    variant = u32(matrices[slots[2 * position]] >> 1)
    for output in range(L1_OUTPUTS):
        sums[output] = ZERO
    for side in range(2):
        slot, column = slots[2 * position + side], u32(4 * thread)
        while column < width:
            table, length = (
                FloatTable(ft, width, column, inputs, is_factorized),
                lengths[slot] if has_threats else u32(0),
            )
            four = _add_weight_rows(load4(ft, bias_row * width + column), table, features, slot)
            four = add_float_threat_rows(four, threats, length, slot, ti, width, column)
            x = crelu(four[0]) * crelu(four[1]), crelu(four[2]) * crelu(four[3])
            at = (variant * (width + 1) + ((side * width + column) >> 1)) * L1_OUTPUTS
            for output in range(0, L1_OUTPUTS, 4):
                a, b = load4(l1, at + output), load4(l1, at + L1_OUTPUTS + output)
                for k in range(4):
                    sums[output + k] += x[0] * a[k] + x[1] * b[k]
            column = u32(column + 4 * FLOAT_THREADS)
    for output in range(L1_OUTPUTS):
        shares[thread * SHARE_STRIDE + output] = sums[output]
    cuda.syncthreads()

    if thread < L1_OUTPUTS:
        total = ZERO
        for k in range(FLOAT_THREADS):
            total += shares[k * SHARE_STRIDE + thread]
        out[position * L1_OUTPUTS + thread] = total


def sum_l1_float(stream: LaunchStream, batch: Batch, weights: LayerBuffers, accumulators: Buffer, sums: Buffer) -> None:
    topology, lists = batch.topology, (batch.features.view(u32), batch.slots, batch.matrices)
    if not topology.has_byte_l1:
        _launch_accumulate_floats(stream, batch, weights, accumulators, is_seen=False)
        return general_l1.sum_l1(stream, batch, L1Pass.on_floats(topology), accumulators, weights.dense[0], sums)
    sizes = topology.width, topology.ft.rows, topology.table_layers[0].shape[1] - 1, topology.ft.is_factorized
    layers = weights.ft, *threat_inputs(batch, weights.ti, np.float32), weights.dense[0]
    stream.launch(_sum_l1_float, batch.counts.positions, *lists, *layers, sums, *sizes, topology.has_threats)
