"""The forward pass on the CPU. Accumulators are stored as [tile][slot][column in tile]."""

from collections.abc import Callable

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels import formulas
from kernels.buffers import GROUP, TILE, TILE_PAIRS, Batch, Buffer, LayerBuffers
from kernels.cpu import general_l1, heads
from kernels.cpu.operations import vector_formula
from kernels.cpu.pieces import (
    BLOCK,
    BLOCK_ROWS,
    TILE_SPAN,
    fill_with_zeros,
    l1_biases,
    multiply_block,
    read_entry,
    tile_span,
)
from kernels.cpu.simd import (
    Memory,
    Vec,
    advance,
    broadcast_each,
    clamp,
    convert,
    dot_pairs,
    inline,
    load,
    part,
    peek,
    prefetch,
    reinterpret,
    repeat,
    scratch,
    store,
    store_past_cache,
    total,
    zeros,
)
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.cpu.threat_lists import ThreatInputs, threat_inputs
from kernels.cpu.threat_sums import CHUNK_SUMS, SUMS_STRIDE, WIDE_LANES, add_float_threat_rows, threat_summer
from kernels.formulas import ACTIVATIONS
from kernels.launchers import LaunchStream
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, L2_SIZE, L2_WEIGHTS, L3_SIZE
from kernels.spec import BUCKET_ROWS, MAX_PIECES, Hidden, ceil_div
from kernels.units import L1Pass

FEW_SLOTS = 200  # use so few of a bucket's rows that it pays to prefetch only those
GROUP_INPUTS = GROUP * TILE
GROUP_SUMS = GROUP * L1_OUTPUTS
TILE_WEIGHTS = TILE_PAIRS * L1_OUTPUTS  # of one matrix
PRODUCT_WORDS = TILE_PAIRS // 2  # a slot's products in one tile, as words of two int16
GROUP_PRODUCT_WORDS = GROUP * PRODUCT_WORDS
# A product is a uint16 and `dot_pairs` takes int16, so products are stored less this, and the sums make up for it.
PRODUCT_OFFSET = 1 << 15


@inline
def _sum_seen_rows(table: Memory, features: Memory, pad: int, rows: int, is_factorized: bool) -> Vec:
    sums = load(table, (pad - 1) * TILE, TILE)
    for entry in range(0, MAX_PIECES, 4):
        if peek(features, entry) == pad:
            break
        for k in range(4):
            sums += load(table, peek(features, entry + k) * TILE, TILE)
    return sums


@inline
def _sum_weight_rows(table: Memory, features: Memory, pad: int, rows: int, is_factorized: bool) -> Vec:
    """From the optimizer's own weights, which have the factorizer apart and no row for the padding."""
    sums = load(table, (rows - 1) * TILE, TILE)
    for entry in range(MAX_PIECES):
        feature = peek(features, entry)
        if feature == pad:
            break
        row = load(table, feature * TILE, TILE)
        if is_factorized:
            row += load(table, (pad - 1 + feature % BUCKET_ROWS) * TILE, TILE)
        sums += row
    return sums


in_16_bits = vector_formula(formulas.in_16_bits)


@kernel_factory
def _accumulate_kernel(one: int | None, is_seen: bool, has_threats: bool) -> Dispatcher:
    """`one` is the scale of a table of int16, and None for floats. Only floats can have threats here."""
    sum_rows, row_lines = _sum_seen_rows if is_seen else _sum_weight_rows, 1 if one else 2
    clamped = inline(lambda sums: clamp(sums, 0, one) if one else convert(in_16_bits(sums), np.int32))

    @inline
    def prefetch_row(table: Memory, row: int) -> None:
        for line in range(row_lines):
            prefetch(table, row * TILE + line * TILE_PAIRS)

    @inline
    def prefetch_rows(table: Memory, features: Memory, pad: int) -> None:
        for entry in range(0, MAX_PIECES, 4):
            if peek(features, entry) == pad:
                break
            for k in range(4):
                prefetch_row(table, peek(features, entry + k))

    @kernel
    def _accumulate(
        tasks: Memory,
        segments: Memory,
        chunks: Memory,
        features: Memory,
        tables: Memory,
        threats: ThreatInputs,
        ti: Memory,
        out: Memory,
        slots: int,
        tiles: int,
        pad: int,
        is_factorized: bool,
    ) -> None:
        """Sums the rows of each perspective's features.

        A task is one segment in a few tiles. One bucket's rows of one tile are 48 KB, or twice that as floats, so they
        stay in the cache while all the segment's slots gather from them. Meanwhile the task prefetches the same rows
        of its next tile.

        All segments share TI's rows. With threats, a task is therefore one tile, and the segments take it in turn.
        """
        rows = tables.size // (tiles * TILE)
        for task in claimed(tasks):
            segment, first_tile, end_tile = tile_span(task, tiles)
            if has_threats:
                first_tile, segment = divmod(task, tasks[1] // tiles)
                end_tile = first_tile + 1
            _, first_chunk, chunk_count = read_entry(segments, segment)
            if chunk_count == 0:
                continue
            first, last_chunk = peek(chunks, 4 * first_chunk), first_chunk + chunk_count - 1
            end = peek(chunks, 4 * last_chunk) + peek(chunks, 4 * last_chunk + 1)
            first_row, rows_a_slot = peek(segments, 4 * segment + 3) * BUCKET_ROWS, BUCKET_ROWS // (end - first) + 1
            for tile in range(first_tile, end_tile):
                table, row = advance(tables, tile * rows * TILE), 0
                next_table = advance(table, rows * TILE)
                for slot in range(first, end):
                    own_features = advance(features, slot * MAX_PIECES)
                    if end - first < FEW_SLOTS:
                        prefetch_rows(next_table, own_features, pad)
                    elif row < BUCKET_ROWS:
                        for _ in range(rows_a_slot):
                            prefetch_row(next_table, first_row + row)
                            row += 1
                    sums = sum_rows(table, own_features, pad, rows, is_factorized)
                    if has_threats:
                        sums = add_float_threat_rows(sums, advance(ti, tile * (ti.size // tiles)), threats, slot)
                    store_past_cache(out, (tile * slots + slot) * TILE, convert(clamped(sums), out))

    return _accumulate


@kernel_factory
def _accumulate_with_threats_kernel(one: int, lanes: int) -> Dispatcher:
    sum_threat_rows = threat_summer(lanes)

    @kernel
    def _accumulate_with_threats(
        tasks: Memory,
        chunks: Memory,
        features: Memory,
        tables: Memory,
        threats: ThreatInputs,
        ti: Memory,
        out: Memory,
        slots: int,
        tiles: int,
        pad: int,
    ) -> None:
        """In integers. A task is a chunk in a few tiles. It sums TI's rows slot by slot, and then FT's tile by tile."""
        rows, threat_sums = tables.size // (tiles * TILE), scratch(np.int16, CHUNK_SUMS)
        for task in claimed(tasks):
            chunk, first_tile, end_tile = tile_span(task, tiles)
            first, count, _ = read_entry(chunks, chunk)
            own_ti, columns = advance(ti, first_tile * TILE), (end_tile - first_tile) * TILE
            sum_threat_rows(threat_sums, own_ti, tiles * TILE, columns, threats, first, first + count)
            first_row = peek(features, first * MAX_PIECES) // BUCKET_ROWS * BUCKET_ROWS
            for tile in range(first_tile, end_tile):
                table = advance(tables, tile * rows * TILE)
                for k in range(count):
                    for row in range(4 * k, min(4 * k + 4, BUCKET_ROWS)):  # the bucket's rows in the next tile
                        prefetch(table, (rows + first_row + row) * TILE)
                    sums = _sum_seen_rows(table, advance(features, (first + k) * MAX_PIECES), pad, rows, False)
                    sums += load(threat_sums, k * SUMS_STRIDE + (tile - first_tile) * TILE, TILE)
                    store_past_cache(out, (tile * slots + first + k) * TILE, convert(clamp(sums, 0, one), out))

    return _accumulate_with_threats


def _launch_accumulate(
    stream: LaunchStream, batch: Batch, one: int | None, is_seen: bool, tables: LayerBuffers, out: Buffer
) -> None:
    topology, ft, tiles = batch.topology, batch.topology.ft, batch.topology.width // TILE
    buffers = batch.chunks, batch.features, tables.ft, *threat_inputs(batch, tables.ti, tables.ft), out
    spans, sizes = ceil_div(tiles, TILE_SPAN), (2 * batch.counts.positions, tiles, ft.padding)
    if one and topology.has_threats:
        chosen = _accumulate_with_threats_kernel(one, TILE if topology.width % WIDE_LANES else WIDE_LANES)
        return stream.launch(chosen, batch.counts.chunks * spans, *buffers, *sizes)
    chosen = _accumulate_kernel(one, is_seen, topology.has_threats)
    tasks = batch.counts.segments * (tiles if topology.has_threats else spans)
    stream.launch(chosen, tasks, batch.segments, *buffers, *sizes, ft.is_factorized)


def accumulate_as_engine(stream: LaunchStream, batch: Batch, quantized: LayerBuffers, accumulators: Buffer) -> None:
    l1 = L1Pass.in_the_engine(batch.topology)
    _launch_accumulate(stream, batch, l1.one, True, quantized, accumulators.view(l1.accumulator_type))


def accumulate(stream: LaunchStream, batch: Batch, seen: LayerBuffers, accumulators: Buffer) -> None:
    if batch.topology.is_rounded:
        accumulate_as_engine(stream, batch, seen, accumulators)
    else:
        _launch_accumulate(stream, batch, None, True, seen, accumulators)


@inline
def offset_products(accumulators: Memory, slot: int, shift: int) -> Vec:
    """One slot's products in one tile, less PRODUCT_OFFSET."""
    firsts = convert(load(accumulators, slot * TILE, TILE_PAIRS), np.uint16)
    seconds = convert(load(accumulators, slot * TILE + TILE_PAIRS, TILE_PAIRS), np.uint16)
    return (firsts * seconds >> shift) ^ PRODUCT_OFFSET


@inline
def pack_shorts(low: Vec, high: Vec) -> Vec:
    return low & 0xFFFF | high << 16


@inline
def dot_block(left: Memory, row_stride: int, step: int, right: Memory, depth: int, offset_sums: Vec) -> Vec:
    """BLOCK_ROWS rows of the matrix product of offset products and right[depth][L1_OUTPUTS], in int16 pairs.

    `offset_sums` are the column sums of `right` times PRODUCT_OFFSET. The sums may wrap on the way, but not in the end.
    """
    sums = repeat(offset_sums, BLOCK_ROWS)
    for k in range(depth):
        row = repeat(load(right, k * L1_OUTPUTS, L1_OUTPUTS), BLOCK_ROWS)
        sums += dot_pairs(broadcast_each(left, k * step, row_stride, BLOCK_ROWS, L1_OUTPUTS), row)
    return sums


@inline
def l1_tile(matrix: int, tile: int, width: int) -> int:
    """Where the [pair][output] weights begin that one matrix has in one tile."""
    return (matrix // 2 * (width + 1) + matrix % 2 * (width // 2) + tile * TILE_PAIRS) * L1_OUTPUTS


@inline
def _pack_l1_tile(weights: Memory, l1: Memory) -> Vec:
    """Fills weights[two pairs][output]. Returns their `offset_sums`."""
    column_sums = zeros(np.int32, L1_OUTPUTS)
    for k in range(PRODUCT_WORDS):
        even, odd = load(l1, 2 * k * L1_OUTPUTS, L1_OUTPUTS), load(l1, (2 * k + 1) * L1_OUTPUTS, L1_OUTPUTS)
        store(weights, k * L1_OUTPUTS, pack_shorts(even, odd))
        column_sums += even + odd
    return column_sums * PRODUCT_OFFSET


@inline
def _add_tile(sums: Memory, accumulators: Memory, count: int, next_tile: int, l1: Memory, shift: int) -> None:
    """Adds one tile's share, which is exact, to the L1 sums of `count` slots."""
    weights, products = scratch(np.int32, TILE_WEIGHTS), scratch(np.int32, GROUP_PRODUCT_WORDS)
    offset_sums = _pack_l1_tile(weights, l1)
    for slot in range(count + -count % BLOCK_ROWS):
        shorts = offset_products(accumulators, min(slot, count - 1), shift)
        store(products, slot * PRODUCT_WORDS, reinterpret(shorts, np.int32))
    for slot in range(0, count, BLOCK_ROWS):
        for k in range(0, BLOCK_ROWS, 2):
            prefetch(accumulators, next_tile + (slot + k) * TILE)
        share = dot_block(
            advance(products, slot * PRODUCT_WORDS), PRODUCT_WORDS, 1, weights, PRODUCT_WORDS, offset_sums
        )
        before = load(sums, slot * L1_OUTPUTS, BLOCK)
        store(sums, slot * L1_OUTPUTS, before + convert(share, before))


@kernel
def _sum_l1(
    tasks: Memory,
    matrix_starts: Memory,
    perspectives: Memory,
    accumulators: Memory,
    quantized: Memory,
    out: Memory,
    side: int,
    variants: int,
    width: int,
    shift: int,
) -> None:
    """A task is the slots of one bucket, variant and side. They share their weights, and lie side by side in a tile."""
    sums, tile_size = scratch(out, GROUP_SUMS), peek(matrix_starts, matrix_starts.size - 1) * TILE
    for task in claimed(tasks):
        matrix, end = 2 * (task % variants) + side, peek(matrix_starts, 2 * task + side + 1)
        for first in range(peek(matrix_starts, 2 * task + side), end, GROUP):
            count = min(GROUP, end - first)
            fill_with_zeros(sums, 0, GROUP_SUMS)
            for tile in range(width // TILE):
                in_tile, weights = (
                    advance(accumulators, tile * tile_size + first * TILE),
                    advance(quantized, l1_tile(matrix, tile, width)),
                )
                _add_tile(sums, in_tile, count, tile_size, weights, shift)
            for k in range(count):
                at, own = peek(perspectives, first + k) // 2 * L1_OUTPUTS, load(sums, k * L1_OUTPUTS, L1_OUTPUTS)
                store(out, at, load(out, at, L1_OUTPUTS) + own if side else own)


def _launch_sum_l1(stream: LaunchStream, batch: Batch, shift: int, *buffers: Buffer) -> None:
    topology, lists = batch.topology, (batch.matrix_starts, batch.perspectives)
    tasks, sizes = topology.ft.buckets * topology.variants, (topology.variants, topology.width)
    for side in range(2):  # the second adds to what the first has written
        stream.launch(_sum_l1, tasks, *lists, *buffers, side, *sizes, shift)


def sum_l1(stream: LaunchStream, batch: Batch, accumulators: Buffer, seen: Buffer, sums: Buffer) -> None:
    if not batch.topology.has_byte_l1:
        return general_l1.sum_l1(stream, batch, L1Pass.in_training(batch.topology), accumulators, seen, sums)
    _launch_sum_l1(stream, batch, 0, accumulators, seen, sums)


def sum_l1_as_engine(stream: LaunchStream, batch: Batch, accumulators: Buffer, quantized: Buffer, sums: Buffer) -> None:
    if not batch.topology.has_byte_l1:
        return general_l1.sum_l1(stream, batch, L1Pass.in_the_engine(batch.topology), accumulators, quantized, sums)
    _launch_sum_l1(stream, batch, batch.topology.product_shift, accumulators, quantized, sums)


@inline
def _l2_sums(h1: Vec, l2: Memory, variant: int) -> Vec:
    inputs = scratch(l2, L1_OUTPUTS)
    store(inputs, 0, h1)
    sums = load(l2, variant * L2_SIZE + L2_WEIGHTS, L2_OUTPUTS)
    for k in range(L1_OUTPUTS):
        sums += load(l2, variant * L2_SIZE + k * L2_OUTPUTS, L2_OUTPUTS) * inputs[k]
    return sums


@inline
def _l3_sum(h2: Vec, l3: Memory, variant: int) -> float:
    return total(h2 * load(l3, variant * L3_SIZE, L2_OUTPUTS)) + l3[variant * L3_SIZE + L2_OUTPUTS]


def _engine_activation(hidden: Hidden) -> Callable[[Vec], Vec]:
    activate, shift, one = vector_formula(ACTIVATIONS[hidden.activation].as_engine), hidden.shift, hidden.one
    return inline(lambda sums: activate(sums >> shift, one))


def _float_activation(hidden: Hidden) -> Callable[[Vec], Vec]:
    return vector_formula(ACTIVATIONS[hidden.activation].forward)


@kernel_factory
def _score_kernel(as_engine: bool, hidden: tuple[Hidden, ...]) -> Dispatcher:
    activate_l1, activate_l2 = map(_engine_activation if as_engine else _float_activation, hidden)

    @kernel
    def _score(
        tasks: Memory, groups: Memory, sums: Memory, l1: Memory, l2: Memory, l3: Memory, out: Memory, inputs: int
    ) -> None:
        for group in claimed(tasks):
            variant, first, count = read_entry(groups, group)
            for position in range(first, first + count):
                z1 = load(sums, position * L1_OUTPUTS, L1_OUTPUTS) + l1_biases(l1, variant, inputs)
                z2 = _l2_sums(activate_l1(z1), l2, variant)
                out[position] = _l3_sum(activate_l2(z2), l3, variant)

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


@inline
def _add_float_tile(
    sums: Memory, products: Memory, count: int, l1: Memory, variant: int, tile: int, width: int
) -> None:
    for side in range(2):
        weights = advance(l1, l1_tile(2 * variant + side, tile, width))
        for position in range(0, count, BLOCK_ROWS):
            share = multiply_block(advance(products, position * TILE + side * TILE_PAIRS), TILE, 1, weights, TILE_PAIRS)
            store(sums, position * L1_OUTPUTS, load(sums, position * L1_OUTPUTS, BLOCK) + share)


@kernel
def _sum_l1_float(
    tasks: Memory,
    groups: Memory,
    slots: Memory,
    features: Memory,
    ft: Memory,
    threats: ThreatInputs,
    ti: Memory,
    l1: Memory,
    out: Memory,
    width: int,
    pad: int,
    is_factorized: bool,
    has_threats: bool,
) -> None:
    rows = ft.size // width
    products, sums = scratch(np.float32, GROUP_INPUTS), scratch(np.float32, GROUP_SUMS)
    fill_with_zeros(products, 0, GROUP_INPUTS)
    for group in claimed(tasks):
        variant, first, count = read_entry(groups, group)
        fill_with_zeros(sums, 0, GROUP_SUMS)
        for tile in range(width // TILE):
            table = advance(ft, tile * rows * TILE)
            for k in range(2 * count):
                slot = peek(slots, 2 * first + k)
                active = _sum_weight_rows(table, advance(features, slot * MAX_PIECES), pad, rows, is_factorized)
                if has_threats:
                    active = add_float_threat_rows(active, advance(ti, tile * TILE * (ti.size // width)), threats, slot)
                active = clamp(active, 0, 1)
                store(products, k * TILE_PAIRS, part(active, 0, TILE_PAIRS) * part(active, TILE_PAIRS, TILE_PAIRS))
            _add_float_tile(sums, products, count, l1, variant, tile, width)
        for k in range(count):
            store(out, (first + k) * L1_OUTPUTS, load(sums, k * L1_OUTPUTS, L1_OUTPUTS))


def sum_l1_float(stream: LaunchStream, batch: Batch, weights: LayerBuffers, accumulators: Buffer, sums: Buffer) -> None:
    topology, lists = batch.topology, (batch.groups, batch.slots, batch.features)
    if not topology.has_byte_l1:
        _launch_accumulate(stream, batch, None, False, weights, accumulators.view(np.uint16))
        return general_l1.sum_l1(stream, batch, L1Pass.on_floats(topology), accumulators, weights.dense[0], sums)
    sizes = topology.width, topology.ft.padding, topology.ft.is_factorized, topology.has_threats
    layers = weights.ft, *threat_inputs(batch, weights.ti, weights.ft), weights.dense[0]
    stream.launch(_sum_l1_float, batch.counts.groups, *lists, *layers, sums, *sizes)
