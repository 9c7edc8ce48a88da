"""The accumulators on the CPU. They are stored as [tile][slot][column in tile]."""

import numpy as np
from numba.core.dispatcher import Dispatcher

from kernels import formulas
from kernels.buffers import TILE_PAIRS, Batch, Buffer, PassWeights
from kernels.cpu import simd
from kernels.cpu.blocks import TILE_SPAN, read_entry, tile_span
from kernels.cpu.inlining import inline
from kernels.cpu.lists import (
    CHUNK_SUMS,
    SUMS_STRIDE,
    WIDE_LANES,
    ListInputs,
    add_listed_floats,
    list_inputs,
    listed_summer,
)
from kernels.cpu.operations import vector_formula
from kernels.cpu.simd import Memory, Vec, advance, convert, load, peek, prefetch, scratch
from kernels.cpu.tasks import claimed, kernel, kernel_factory
from kernels.launchers import LaunchStream
from kernels.spec import BUCKET_ROWS, MAX_PIECES, TILE, ceil_div
from kernels.units import L1Pass

FEW_SLOTS = 200  # use so few of a bucket's rows that it pays to prefetch only those


@inline
def _sum_folded_rows(table: Memory, features: Memory, pad: int, rows: int, is_factorized: bool) -> Vec:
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
def _accumulate_kernel(float_top: float | None, is_folded: bool, has_lists: bool) -> Dispatcher:
    """Without a `float_top`, the table is of int16. Only floats can have lists here."""
    sum_rows, row_lines = _sum_folded_rows if is_folded else _sum_weight_rows, 2 if float_top else 1
    per_top = np.float32(1 / (float_top or 1))
    of_floats = inline(lambda sums, top: convert(in_16_bits(sums * per_top), np.int32))
    clamped = of_floats if float_top else inline(lambda sums, top: simd.clamp(sums, 0, top))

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
        lists: ListInputs,
        listed: Memory,
        out: Memory,
        slots: int,
        tiles: int,
        pad: int,
        top: int,
        is_factorized: bool,
    ) -> None:
        """Sums the rows of each perspective's features.

        A task is one segment in a few tiles. One bucket's rows of one tile are 48 KB, or twice that as floats, so they
        stay in the cache while all the segment's slots gather from them. Meanwhile the task prefetches the same rows
        of its next tile.

        All segments share the listed rows. With those, a task is therefore one tile, and the segments take it in turn.
        """
        rows = tables.size // (tiles * TILE)
        for task in claimed(tasks):
            segment, first_tile, end_tile = tile_span(task, tiles)
            if has_lists:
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
                    if has_lists:
                        sums = add_listed_floats(sums, advance(listed, tile * (listed.size // tiles)), lists, slot)
                    simd.store_past_cache(out, (tile * slots + slot) * TILE, convert(clamped(sums, top), out))

    return _accumulate


@kernel_factory
def _accumulate_with_threats_kernel(lanes: int) -> Dispatcher:
    sum_listed_rows = listed_summer(lanes)

    @kernel
    def _accumulate_with_threats(
        tasks: Memory,
        chunks: Memory,
        features: Memory,
        tables: Memory,
        lists: ListInputs,
        listed: Memory,
        out: Memory,
        slots: int,
        tiles: int,
        pad: int,
        top: int,
    ) -> None:
        """In integers. A task is a chunk in a few tiles. It sums the listed rows by slot, and then FT's by tile."""
        rows, listed_sums = tables.size // (tiles * TILE), scratch(np.int16, CHUNK_SUMS)
        for task in claimed(tasks):
            chunk, first_tile, end_tile = tile_span(task, tiles)
            first, count, _ = read_entry(chunks, chunk)
            own_table, columns = advance(listed, first_tile * TILE), (end_tile - first_tile) * TILE
            sum_listed_rows(listed_sums, own_table, tiles * TILE, columns, lists, first, first + count)
            first_row = peek(features, first * MAX_PIECES) // BUCKET_ROWS * BUCKET_ROWS
            for tile in range(first_tile, end_tile):
                table = advance(tables, tile * rows * TILE)
                for k in range(count):
                    for row in range(4 * k, min(4 * k + 4, BUCKET_ROWS)):  # the bucket's rows in the next tile
                        prefetch(table, (rows + first_row + row) * TILE)
                    sums = _sum_folded_rows(table, advance(features, (first + k) * MAX_PIECES), pad, rows, False)
                    sums += load(listed_sums, k * SUMS_STRIDE + (tile - first_tile) * TILE, TILE)
                    simd.store_past_cache(
                        out, (tile * slots + first + k) * TILE, convert(simd.clamp(sums, 0, top), out)
                    )

    return _accumulate_with_threats


def accumulate(stream: LaunchStream, batch: Batch, l1: L1Pass, weights: PassWeights, out: Buffer) -> None:
    """It takes integers and floats alike."""
    topology, ft, tiles = batch.topology, batch.topology.ft, batch.topology.padded_width // TILE
    buffers = batch.chunks, batch.features, weights.tables[0], list_inputs(batch), weights.tables[-1], out
    spans, sizes = ceil_div(tiles, TILE_SPAN), (2 * batch.counts.positions, tiles, ft.padding, l1.form.top)
    if topology.has_lists and not l1.float_top:
        chosen = _accumulate_with_threats_kernel(TILE if topology.padded_width % WIDE_LANES else WIDE_LANES)
        return stream.launch(chosen, batch.counts.chunks * spans, *buffers, *sizes)
    chosen = _accumulate_kernel(l1.float_top, weights.is_folded, topology.has_lists)
    tasks = batch.counts.segments * (tiles if topology.has_lists else spans)
    stream.launch(chosen, tasks, batch.segments, *buffers, *sizes, ft.is_factorized)
