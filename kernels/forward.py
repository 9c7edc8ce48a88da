"""The forward pass in CUDA, as far as L1's sums. `cuda/float_l1.py` has the L1 that is not in bytes.

FT tables keep a pair's two columns side by side: one word of the quantized copy, or one uint16 of the accumulators, is
one pair. Accumulators are stored as [perspective][pair], so a position's row is L1's inputs in order. In a net without
pairs, any two neighbouring columns count as one here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from kernels import formulas
from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.buffers import GROUP, Batch, Buffer, PassWeights
from kernels.cuda.intrinsics import add_high_half, dot4_unsigned, load2, load4, store
from kernels.cuda.kernel import (
    NOTHING,
    TEAM,
    Kernel,
    add4,
    byte,
    device_formula,
    device_function,
    fold_across_team,
    kernel,
    kernel_factory,
    pack_bytes,
    pack_shorts,
)
from kernels.cuda.listed_sums import add_listed_floats, add_listed_rows, list_inputs
from kernels.cuda.types import U32, F32s, Floats, Four, I32s, U32s, Words, i32, u32
from kernels.formulas import f32
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS, BYTE_TOP, MAX_PIECES, ceil_div
from kernels.units import L1Form, L1Pass

FEATURE_WORDS = MAX_PIECES // 2

ACCUMULATE_THREADS = 512
TEAMS = ACCUMULATE_THREADS // TEAM
BLOCK_SLOTS, FEWEST_BLOCKS = 512, 512  # a small net's blocks take fewer slots, so that there are enough to fill a card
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
    first = load4(quantized, (features & 0xFFFF) * pairs + pair)
    second = load4(quantized, (features >> 16) * pairs + pair)
    return _add_pairs(words, highs, first, second)


@device_function
def _span_and_run(spans: int, has_lists: bool) -> tuple[int, int]:
    """A block's columns and slots. All runs share the listed rows, so a span of them is finished while in L2."""
    block = u32(cuda.blockIdx.x)
    if has_lists:
        runs = u32(u32(cuda.gridDim.x) // spans)
        return u32(block // runs), u32(block % runs)
    return u32(block % spans), u32(block // spans)


@kernel_factory
def _accumulate_kernel(top: int, has_lists: bool) -> Kernel:
    @device_function
    def clamped(total: int) -> int:
        return min(max(i32(np.int16(total)), i32(0)), i32(top))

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

    keep = keep_bytes if top <= BYTE_TOP else keep_shorts

    @kernel(ACCUMULATE_THREADS, resident=2, suffix="_with_threats" if has_lists else "")
    def _accumulate(
        features: U32s,
        perspectives: U32s,
        quantized: U32s,
        listed: U32s,
        starts: U32s,
        lengths: U32s,
        listed_table: U32s,
        out: U32s,
        slots: U32,
        block_slots: U32,
        pairs: U32,
        pad: U32,
    ) -> None:
        """Sums the rows of each perspective's features. This reads more bytes than the rest of a step together.

        A block takes 32 pairs of a run of 512 slots. A team owns one slot at a time, and each of its lanes four pairs,
        so the team reads a row's share as one whole line. Slots are sorted by king bucket, so the run lies in one
        bucket or two. The block therefore keeps reading the same few hundred lines, and finds them in the SM's cache.
        """
        thread, spans = u32(cuda.threadIdx.x), u32((pairs + SPAN_PAIRS - 1) // SPAN_PAIRS)
        span, run = _span_and_run(spans, has_lists)
        pair, first = span * SPAN_PAIRS + thread % TEAM * 4, run * block_slots
        if pair >= pairs:
            return
        biases = load4(quantized, (pad - 1) * pairs + pair)
        slot, end = u32(first + thread // TEAM), min(u32(first + block_slots), slots)
        while slot < end:
            perspective, words, word = perspectives[slot], biases, u32(0)
            highs = u32(biases[0] >> 16), u32(biases[1] >> 16), u32(biases[2] >> 16), u32(biases[3] >> 16)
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
            if has_lists:
                words, highs = add_listed_rows(
                    words, highs, listed, starts[slot], lengths[slot], listed_table, pairs, pair
                )
            keep(out, perspective, pairs, pair, words, highs)
            slot = u32(slot + TEAMS)

    return _accumulate


def accumulate(stream: LaunchStream, batch: Batch, l1: L1Pass, weights: PassWeights, out: Buffer) -> None:
    topology, slots, pairs = batch.topology, 2 * batch.counts.positions, batch.topology.padded_width // 2
    spans = ceil_div(pairs, SPAN_PAIRS)
    block_slots = min(TEAMS * max(slots * spans // (TEAMS * FEWEST_BLOCKS), 1), BLOCK_SLOTS)
    blocks = ceil_div(slots, block_slots) * spans
    lists = batch.features.view(u32), batch.perspectives
    tables = weights.tables[0].view(u32), *list_inputs(batch, weights, np.uint32)
    chosen = _accumulate_kernel(l1.form.top, topology.has_lists)
    stream.launch(chosen, blocks, *lists, *tables, out.view(u32), slots, block_slots, pairs, topology.ft.padding)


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
def _add_folded_rows(sums: Four[float], table: FloatTable, features: Words, slot: int) -> Four[float]:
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
def _accumulate_floats_kernel(top: float, is_folded: bool, has_lists: bool) -> Kernel:
    add_rows, per_top = _add_folded_rows if is_folded else _add_weight_rows, f32(1 / top)
    kept = device_function(lambda total: i32(in_16_bits(total * per_top)))
    suffix = ("" if is_folded else "_of_weights") + ("_with_threats" if has_lists else "")

    @kernel(ACCUMULATE_THREADS, resident=2, suffix=suffix)
    def _accumulate_floats(
        features: U32s,
        perspectives: U32s,
        rows: F32s,
        listed: U32s,
        starts: U32s,
        lengths: U32s,
        listed_table: F32s,
        out: U32s,
        slots: U32,
        width: U32,
        inputs: U32,
        bias_row: U32,
        is_factorized: U32,
    ) -> None:
        """As `_accumulate`, with 32 float32 columns to a line. Keeping the sums in 16 bits halves later reads."""
        thread, (span, run) = u32(cuda.threadIdx.x), _span_and_run(u32(width // SPAN_FLOATS), has_lists)
        column = u32(span * SPAN_FLOATS + thread % TEAM * 4)
        first, table = run * FLOAT_BLOCK_SLOTS, FloatTable(rows, width, column, inputs, is_factorized)
        biases = load4(rows, bias_row * width + column)
        slot, end = u32(first + thread // TEAM), min(u32(first + FLOAT_BLOCK_SLOTS), slots)
        while slot < end:
            at = u32(perspectives[slot] * (width >> 1) + (column >> 1))
            sums = add_rows(biases, table, features, slot)
            if has_lists:
                sums = add_listed_floats(sums, listed, starts[slot], lengths[slot], listed_table, width, column)
            store(out, at, (pack_shorts(kept(sums[0]), kept(sums[1])), pack_shorts(kept(sums[2]), kept(sums[3]))))
            slot = u32(slot + ACCUMULATE_THREADS // TEAM)

    return _accumulate_floats


def accumulate_floats(stream: LaunchStream, batch: Batch, l1: L1Pass, weights: PassWeights, out: Buffer) -> None:
    topology, slots, width = batch.topology, 2 * batch.counts.positions, batch.topology.padded_width
    ft, blocks = topology.ft, ceil_div(slots, FLOAT_BLOCK_SLOTS) * width // SPAN_FLOATS
    lists, bias_row = (batch.features.view(u32), batch.perspectives), topology.layers[0].shape[1] - 1
    tables = weights.tables[0], *list_inputs(batch, weights, np.float32)
    sizes = slots, width, ft.rows, ft.rows if weights.is_folded else bias_row, ft.is_factorized
    chosen = _accumulate_floats_kernel(l1.float_top or 1, weights.is_folded, topology.has_lists)
    stream.launch(chosen, blocks, *lists, *tables, out.view(u32), *sizes)


LANE_SUMS = 64
PANEL_WEIGHTS = 1536 * 16  # in shared memory at once; a lane's share of them cannot overflow int32


def byte_inputs(form: L1Form) -> Callable[[int, int], int]:
    """Gives the function that makes L1's k-th input from one word of the accumulators."""
    factor = device_formula(ACCUMULATOR_ACTIVATIONS[form.activation].factor)
    stride, shift = 2 // form.pair_inputs, form.shift

    @device_function
    def input_of(word: int, k: int) -> int:
        own = byte(word, stride * k)
        return u32(u32(own * factor(own, byte(word, stride * k ^ 1))) >> shift)

    return input_of


def _octet_reader(form: L1Form) -> Callable[[Words, int], Four[int]]:
    """Gives the function that makes eight neighbouring inputs, as uint16."""
    input_of, shift = byte_inputs(form), form.shift
    mask = (0xFFFF >> shift) * 0x10001

    @device_function
    def two_pairs(word: int) -> int:
        both = u32(byte(word, 0) * byte(word, 1) + u32(word & 0xFF0000) * byte(word, 3))
        return u32((both >> shift) & mask)

    @device_function
    def of_pairs(accumulators: Words, first: int) -> Four[int]:
        a, b, c, d = load4(accumulators, first >> 1)
        return two_pairs(a), two_pairs(b), two_pairs(c), two_pairs(d)

    @device_function
    def of_columns(accumulators: Words, first: int) -> Four[int]:
        a, b = load2(accumulators, first >> 2)
        front = pack_shorts(input_of(a, 0), input_of(a, 1)), pack_shorts(input_of(a, 2), input_of(a, 3))
        back = pack_shorts(input_of(b, 0), input_of(b, 1)), pack_shorts(input_of(b, 2), input_of(b, 3))
        return front + back

    return of_pairs if form.is_paired else of_columns


@kernel_factory
def _sum_l1_kernel(form: L1Form) -> Kernel:
    read_octet, outputs, number = _octet_reader(form), form.outputs, i32 if form.as_engine else f32
    positions, panel_inputs, quad_items = LANE_SUMS // outputs, PANEL_WEIGHTS // outputs, outputs // 4
    octet_words = 2 * outputs + 4  # eight inputs' weights, padded so that a team's lanes use different banks
    threads, panel_words = GROUP // positions * TEAM, panel_inputs // 8 * octet_words
    Sums: Any = I32s if form.as_engine else F32s

    @device_function
    def stage_panel(panel: Words, quantized: Words, first_row: int, inputs: int, thread: int) -> None:
        """Packs the weights as bytes, four inputs of one output to a word."""
        item = thread
        while item < inputs * (quad_items // 4):
            quad, output = item // quad_items, item % quad_items * 4
            at = (first_row + 4 * quad) * outputs + output
            a, b = load4(quantized, at), load4(quantized, at + outputs)
            c, d = load4(quantized, at + 2 * outputs), load4(quantized, at + 3 * outputs)
            low = pack_bytes(a[0], b[0], c[0], d[0]), pack_bytes(a[1], b[1], c[1], d[1])
            high = pack_bytes(a[2], b[2], c[2], d[2]), pack_bytes(a[3], b[3], c[3], d[3])
            store(panel, (quad >> 1) * octet_words + (quad & 1) * outputs + output, low + high)
            item = u32(item + threads)

    @kernel(threads, resident=512 // threads, suffix="_as_engine" if form.as_engine else "")
    def _sum_l1(groups: U32s, accumulators: U32s, quantized: I32s, out: Sums, rows: U32) -> None:
        """Multiplies a group's activated accumulators by its output bucket's L1 weights.

        A block takes a group, and so needs one output bucket's weights, which it stages in shared memory. A team owns
        four positions, or two if there are 32 outputs. Each of its lanes takes every eighth octet of their inputs, so a
        weight that is fetched once serves all those positions. The inputs are 16-bit and the weights 8-bit, so dp2a
        does two exact multiply-adds an instruction. At the end the team's lanes add up their sums by shuffles.
        """
        panel = cuda.shared.array(panel_words, u32, alignment=16)
        exact, sums = cuda.local.array(LANE_SUMS, i32), cuda.local.array(LANE_SUMS, number)
        inputs, thread = cuda.local.array((positions, 4), u32), u32(cuda.threadIdx.x)
        lane, first_position = thread % TEAM, thread // TEAM * positions
        output_bucket, first, count, _ = load4(groups, 4 * cuda.blockIdx.x)

        start = u32(0)
        while start < rows:
            length = min(u32(rows - start), u32(panel_inputs))
            if start:
                cuda.syncthreads()
            stage_panel(panel, quantized, output_bucket * (rows + 1) + start, length, thread)
            cuda.syncthreads()
            for k in range(LANE_SUMS):
                exact[k] = 0
            octet = u32(lane)
            while 8 * octet < length and first_position < count:
                for p in range(positions):
                    position = first + min(u32(first_position + p), u32(count - 1))
                    eight = read_octet(accumulators, position * rows + start + 8 * octet)
                    inputs[p, 0], inputs[p, 1], inputs[p, 2], inputs[p, 3] = eight
                for quad in range(2):
                    for output in range(0, outputs, 4):
                        weights = load4(panel, octet * octet_words + quad * outputs + output)
                        for p in range(positions):
                            low, high = inputs[p, 2 * quad], inputs[p, 2 * quad + 1]
                            for k in range(4):
                                at = p * outputs + output + k
                                exact[at] = dot4_unsigned(low, high, weights[k], exact[at])
                octet = u32(octet + TEAM)

            for k in range(LANE_SUMS):
                sums[k] = exact[k]
            fold_across_team(sums, lane)
            if first_position + 8 * lane // outputs < count:
                at = (first + first_position) * outputs + 8 * lane
                for k in range(0, 8, 4):  # no registers are left for the earlier panels' sums, so those wait in `out`
                    before = load4(out, at + k) if start else (number(0), number(0), number(0), number(0))
                    store(out, at + k, add4(before, (sums[k], sums[k + 1], sums[k + 2], sums[k + 3])))
            start = u32(start + panel_inputs)

    return _sum_l1


def sum_l1(stream: LaunchStream, batch: Batch, l1: L1Pass, accumulators: Buffer, weights: Buffer, sums: Buffer) -> None:
    buffers = batch.groups, accumulators.view(u32), weights, sums
    stream.launch(_sum_l1_kernel(l1.form), batch.counts.groups, *buffers, 2 * batch.topology.padded_neurons)
