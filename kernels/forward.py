"""The forward pass in CUDA.

FT tables keep a pair's two columns side by side: one word of the mirror, or one uint16 of the accumulators, is
one pair. Accumulators are stored as [perspective][pair], so a position's row is L1's inputs in order.
"""

import functools
from typing import Any

import numpy as np
from numba import cuda

from kernels.common import (
    BUCKET_ROWS,
    FT_SCALE,
    GROUP,
    HIDDEN_MAX,
    HIDDEN_SHIFT,
    L1_OUTPUTS,
    L2_OUTPUTS,
    L2_SIZE,
    L2_WEIGHTS,
    L3_SIZE,
    MAX_PIECES,
    PRODUCT_SHIFT,
    Batch,
    Buffer,
    Layers,
    Stream,
    ceil_div,
)
from kernels.definition import (
    U32,
    ZERO,
    F32s,
    I32s,
    Kernel,
    U8s,
    U32s,
    add4,
    byte,
    crelu,
    device_function,
    f32,
    i32,
    kernel,
    pack_bytes,
    u32,
)
from kernels.intrinsics import add_high_half, dot4_unsigned, load4, shuffle_xor, store

TEAM = 8  # lanes that share a row: at 16 bytes each, they read one 128-byte line
FEATURE_WORDS = MAX_PIECES // 2

FT_THREADS = 512
FT_RUN = 512  # slots a block
FT_PAIRS = 4 * TEAM


@device_function
def _add_pairs(words: Any, highs: Any, a: Any, b: Any) -> Any:
    """Adds two int16 at a time. Whole words give the low sums; the high halves are summed again without carries."""
    words = (
        u32(words[0] + a[0] + b[0]),
        u32(words[1] + a[1] + b[1]),
        u32(words[2] + a[2] + b[2]),
        u32(words[3] + a[3] + b[3]),
    )
    return words, _add_high_halves(_add_high_halves(highs, a), b)


@device_function
def _add_high_halves(sums: Any, row: Any) -> Any:
    """One instruction each, either way. Two of each kind keep the multiply and the integer pipe equally busy."""
    return (
        add_high_half(row[0], sums[0]),
        add_high_half(row[1], sums[1]),
        u32(sums[2] + (row[2] >> 16)),
        u32(sums[3] + (row[3] >> 16)),
    )


@device_function
def _add_rows(words: Any, highs: Any, mirror: Any, features: Any, pairs: Any, pair: Any) -> Any:
    """Adds the rows of the two features in one word."""
    first, second = load4(mirror, (features & 0xFFFF) * pairs + pair), load4(mirror, (features >> 16) * pairs + pair)
    return _add_pairs(words, highs, first, second)


@device_function
def _clamped_pairs(words: Any, highs: Any, k: int) -> Any:
    return pack_bytes(_clamped(words[k]), _clamped(highs[k]), _clamped(words[k + 1]), _clamped(highs[k + 1]))


@device_function
def _clamped(total: Any) -> Any:
    return min(max(i32(np.int16(total)), i32(0)), i32(FT_SCALE))


@kernel(FT_THREADS, resident=2)
def _accumulate(features: U32s, perspectives: U32s, mirror: U32s, out: U32s, slots: U32, pairs: U32, pad: U32) -> None:
    """A block takes 32 pairs of a run of slots. A team owns one slot at a time, and each of its lanes four pairs.

    The run lies in one king bucket or two, so the block keeps reading the same few hundred lines, from L1.
    """
    thread, block, tiles = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x), u32((pairs + FT_PAIRS - 1) // FT_PAIRS)
    pair, first = u32(block % tiles) * FT_PAIRS + thread % TEAM * 4, u32(block // tiles) * FT_RUN
    if pair >= pairs:
        return
    biases = load4(mirror, (pad - 1) * pairs + pair)
    slot, end = u32(first + thread // TEAM), min(u32(first + FT_RUN), slots)
    while slot < end:
        perspective = perspectives[slot]
        words, highs = biases, (u32(biases[0] >> 16), u32(biases[1] >> 16), u32(biases[2] >> 16), u32(biases[3] >> 16))
        word = u32(0)
        while word < FEATURE_WORDS:
            a, b, c, d = load4(features, slot * FEATURE_WORDS + word)
            if a & 0xFFFF == pad:
                break
            words, highs = _add_rows(words, highs, mirror, a, pairs, pair)
            words, highs = _add_rows(words, highs, mirror, b, pairs, pair)
            if c & 0xFFFF == pad:
                break
            words, highs = _add_rows(words, highs, mirror, c, pairs, pair)
            words, highs = _add_rows(words, highs, mirror, d, pairs, pair)
            word = u32(word + 4)
        clamped = _clamped_pairs(words, highs, 0), _clamped_pairs(words, highs, 2)
        store(out, perspective * (pairs >> 1) + (pair >> 1), clamped)
        slot = u32(slot + FT_THREADS // TEAM)


def accumulate(stream: Stream, batch: Batch, ft_mirror: Buffer, accumulators: Buffer) -> None:
    shape, slots = batch.shape, 2 * batch.counts.positions
    blocks = ceil_div(slots, FT_RUN) * ceil_div(shape.pairs, FT_PAIRS)
    buffers = batch.features.view(u32), batch.perspectives, ft_mirror.view(u32), accumulators.view(u32)
    stream.launch(_accumulate, blocks, *buffers, slots, shape.pairs, shape.padding)


TEAM_POSITIONS = 4
L1_THREADS = GROUP // TEAM_POSITIONS * TEAM
LANE_SUMS = TEAM_POSITIONS * L1_OUTPUTS
PANEL = 1536  # inputs whose weights are in shared memory at once; a lane's share of them cannot overflow int32
OCTET_WORDS = 2 * L1_OUTPUTS + 4  # eight inputs' weights, padded so that a team's lanes use different banks
PANEL_WORDS = PANEL // 8 * OCTET_WORDS


@device_function
def _stage_l1_panel(panel: Any, mirror: Any, first_row: Any, inputs: Any, thread: Any) -> None:
    """Packs the weights as bytes, four inputs of one output to a word."""
    item = thread
    while item < inputs:
        quad, output = item >> 2, (item & 3) * 4
        at = (first_row + 4 * quad) * L1_OUTPUTS + output
        a, b = load4(mirror, at), load4(mirror, at + L1_OUTPUTS)
        c, d = load4(mirror, at + 2 * L1_OUTPUTS), load4(mirror, at + 3 * L1_OUTPUTS)
        low = pack_bytes(a[0], b[0], c[0], d[0]), pack_bytes(a[1], b[1], c[1], d[1])
        high = pack_bytes(a[2], b[2], c[2], d[2]), pack_bytes(a[3], b[3], c[3], d[3])
        store(panel, (quad >> 1) * OCTET_WORDS + (quad & 1) * L1_OUTPUTS + output, low + high)
        item = u32(item + L1_THREADS)


@device_function
def _fold_across_lanes(values: Any, count: int, lane: Any, distance: int) -> None:
    """Two lanes add their `2 * count` values. The lower lane keeps the first half of the sums, the upper the second."""
    is_upper = lane & distance != 0
    for k in range(count):
        low, high = values[k], values[count + k]
        values[k] = (high if is_upper else low) + shuffle_xor(low if is_upper else high, distance)


@functools.cache
def _sum_l1_kernel(as_engine: bool) -> Kernel:
    number = i32 if as_engine else f32
    Sums: Any = I32s if as_engine else F32s

    @device_function
    def products(word: Any) -> Any:
        """Two pairs' products as two uint16."""
        both = u32(byte(word, 0) * byte(word, 1) + u32(word & 0xFF0000) * byte(word, 3))
        return u32(both >> PRODUCT_SHIFT & 0x7F007F) if as_engine else both

    @kernel(L1_THREADS, resident=2, variant="_as_engine" * as_engine)
    def _sum_l1(groups: U32s, accumulators: U32s, mirror: I32s, out: Sums, width: U32) -> None:
        """A block takes a group. A team owns four positions, and each lane every eighth octet of their inputs.

        The products are 16-bit and the weights 8-bit, so dp2a does two exact multiply-adds an instruction.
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
            _stage_l1_panel(panel, mirror, variant * (width + 1) + start, length, thread)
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
            _fold_across_lanes(sums, 32, lane, 4)
            _fold_across_lanes(sums, 16, lane, 2)
            _fold_across_lanes(sums, 8, lane, 1)
            for k in range(8):
                totals[k] += sums[k]
            start = u32(start + PANEL)

        if first_position + lane // 2 < count:
            at = (first + first_position) * L1_OUTPUTS + 8 * lane
            store(out, at, (totals[0], totals[1], totals[2], totals[3]))
            store(out, at + 4, (totals[4], totals[5], totals[6], totals[7]))

    return _sum_l1


def sum_l1(stream: Stream, batch: Batch, accumulators: Buffer, mirror: Buffer, sums: Buffer) -> None:
    buffers = batch.groups, accumulators.view(u32), mirror, sums
    stream.launch(_sum_l1_kernel(sums.dtype == np.int32), batch.counts.groups, *buffers, batch.shape.width)


@device_function
def _engine_activation(total: Any) -> Any:
    return min(max(i32(i32(total) >> HIDDEN_SHIFT), i32(0)), i32(HIDDEN_MAX))


@functools.cache
def _score_kernel(as_engine: bool) -> Kernel:
    number, activation = (i32, _engine_activation) if as_engine else (f32, crelu)
    Numbers: Any = I32s if as_engine else F32s

    @kernel(GROUP, variant="_as_engine" * as_engine)
    def _score(groups: U32s, sums: Numbers, l1: Numbers, l2: Numbers, l3: Numbers, out: Numbers, width: U32) -> None:
        """A block takes a group, and a thread a position. All lanes read the same weights, which L1 broadcasts."""
        h1 = cuda.local.array(L1_OUTPUTS, number)
        variant, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)
        if cuda.threadIdx.x >= count:
            return
        position = first + u32(cuda.threadIdx.x)
        for output in range(0, L1_OUTPUTS, 4):
            biases = load4(l1, (variant * (width + 1) + width) * L1_OUTPUTS + output)
            z1 = add4(load4(sums, position * L1_OUTPUTS + output), biases)
            for k in range(4):
                h1[output + k] = activation(z1[k])
        total = l3[variant * L3_SIZE + L2_OUTPUTS]
        for output in range(L2_OUTPUTS):
            z2 = l2[variant * L2_SIZE + L2_WEIGHTS + output]
            for k in range(L1_OUTPUTS):
                z2 = number(z2 + h1[k] * l2[variant * L2_SIZE + k * L2_OUTPUTS + output])
            total = number(total + activation(z2) * l3[variant * L3_SIZE + output])
        out[position] = total

    return _score


def score(stream: Stream, batch: Batch, sums: Buffer, layers: Layers[Buffer], outputs: Buffer) -> None:
    buffers = batch.groups, sums, *layers[1:], outputs
    stream.launch(_score_kernel(sums.dtype == np.int32), batch.counts.groups, *buffers, batch.shape.width)


FLOAT_THREADS = 128
SHARE_STRIDE = L1_OUTPUTS + 1
FLOAT_SHARES = FLOAT_THREADS * SHARE_STRIDE


@device_function
def _float_products(ft: Any, features: Any, slot: Any, column: Any, width: Any, inputs: Any) -> Any:
    """Two pairs' products, from the master weights."""
    sums = load4(ft, (inputs + BUCKET_ROWS) * width + column)
    for entry in range(MAX_PIECES):
        feature = u32(features[slot * FEATURE_WORDS + entry // 2] >> 16 * (entry % 2) & 0xFFFF)
        if feature >= inputs:
            break
        shared_part = load4(ft, (inputs + feature % BUCKET_ROWS) * width + column)
        sums = add4(sums, add4(load4(ft, feature * width + column), shared_part))
    return crelu(sums[0]) * crelu(sums[1]), crelu(sums[2]) * crelu(sums[3])


@kernel(FLOAT_THREADS, resident=4)
def _sum_l1_float(
    features: U32s, slots: U32s, halves: U8s, ft: F32s, l1: F32s, out: F32s, width: U32, inputs: U32
) -> None:
    """A block takes a position. Each thread sums a share of L1's inputs; then a thread an output adds the shares."""
    shares = cuda.shared.array(FLOAT_SHARES, f32)
    sums = cuda.local.array(L1_OUTPUTS, f32)
    thread, position = u32(cuda.threadIdx.x), u32(cuda.blockIdx.x)
    variant = u32(halves[slots[2 * position]] >> 1)
    for output in range(L1_OUTPUTS):
        sums[output] = ZERO
    for side in range(2):
        slot, column = slots[2 * position + side], u32(4 * thread)
        while column < width:
            x = _float_products(ft, features, slot, column, width, inputs)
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


def sum_l1_float(stream: Stream, batch: Batch, weights: Layers[Buffer], sums: Buffer) -> None:
    lists, sizes = (batch.features.view(u32), batch.slots, batch.halves), (batch.shape.width, batch.shape.inputs)
    stream.launch(_sum_l1_float, batch.counts.positions, *lists, weights.ft, weights.l1, sums, *sizes)
