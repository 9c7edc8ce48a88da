"""A net's tensors in C: their members of `nnue_net`, and the statements that read them from the engine's file."""

import itertools
from collections.abc import Iterator

from cudatrainer.formats.c_layers import c_float, c_type, indented, loop, member
from cudatrainer.formats.net_files import blocks_of
from cudatrainer.nets.layout import LEB128, LEB128_MAGIC, Layout, Part, c_expectation
from kernels.inputs import ROW_ORDERS
from kernels.spec import Tensor, Topology

LEB128_READER = """\
/* Seven bits a byte, the lowest first. Returns where the value ends, or NULL if it does not. */
static inline const unsigned char *nnue_leb128(const unsigned char *at, const unsigned char *end, int is_signed,
                                               int64_t *value) {
    *value = 0;
    for (int bits = 0; bits < 35 && at < end; bits += 7) {
        *value |= (int64_t)(*at & 127) << bits;
        if (*at++ < 128) {
            if (is_signed) *value -= (int64_t)(at[-1] & 64) << (bits + 1);
            return at;
        }
    }
    return NULL;
}"""


def _indices(topology: Topology, tensor: Tensor, output_bucket: object, row: object, output: object) -> str:
    """In memory a table and its PSQT are [row][column], and a dense layer is [bucket][output][input]."""
    layer = next(layer for layer in topology.layers if tensor in layer.tensors)
    rows = f"[{row}]" if tensor is layer.weights else ""
    return f"{rows}[{output}]" if topology.is_of_the_tables(layer) else f"[{output_bucket}][{output}]{rows}"


def members(topology: Topology) -> Iterator[str]:
    for layer in topology.layers:
        for tensor in layer.packed_tensors:
            buckets, rows, outputs = tensor.shape
            sizes = _indices(
                topology, tensor, buckets, rows * buckets if layer in topology.psqt_layers else rows, outputs
            )
            yield f"{c_type(tensor.quantization.dtype)} {member(tensor)}{sizes};"


def _value(part: Part, is_leb128: bool) -> Iterator[str]:
    yield f"{c_type(part.file_type)} value;"
    if not is_leb128:
        yield "NNUE_READ(value);"
        return
    is_float = part.file_type == "float32"
    yield from ("int64_t whole;", f"if (!(at = nnue_leb128(at, end, {int(not is_float)}, &whole))) return 0;")
    yield "memcpy(&value, &whole, sizeof(value));"


def _reading(layout: Layout, topology: Topology, part: Part, is_shared: bool) -> Iterator[str]:
    (output_buckets, runs, outputs, run), field, quantization = part.shape, part.field, part.tensor.quantization
    counts = {"b": output_buckets if is_shared else 1, "i": runs, "o": outputs, "k": run}
    order = [name for name in ("ibok" if field.output_buckets_inside else "biok") if counts[name] > 1]
    index = {name: name if name in order else "0" for name in counts}
    row = index["k"] if runs == 1 else "i" if run == 1 else f"{run} * i + k"
    rows = [f"nnue_row_in_memory({row}, {is_second})" for is_second in range(2)] if field.row_order else [row]
    places = (_indices(topology, part.tensor, index["b"] if is_shared else "b", each, index["o"]) for each in rows)
    targets = " = ".join(f"net->{member(part.tensor)}{place}" for place in places)
    value = f"nnue_whole(value, {c_float(quantization.scale)})" if part.is_rounded_on_loading else "value"
    unless_padding = f"if ({row} < {part.tensor.shape[1]}) " if field.input_multiple > 1 else ""
    loops = " ".join([*(loop(name, counts[name]) for name in order), "{"])
    yield from (loops, *indented(_value(part, field.is_compressed or layout.compression == LEB128)))
    yield from (f"    {unless_padding}{targets} = ({c_type(quantization.dtype)}){value};", "}")


def _lot(
    layout: Layout, topology: Topology, before: bytes, parts: list[Part], is_shared: bool, is_last: bool
) -> Iterator[str]:
    if before:
        yield c_expectation(before)
    for block in blocks_of(parts):
        if block[0].field.is_compressed:
            yield from (f'NNUE_EXPECT("{LEB128_MAGIC.decode()}");', "NNUE_SKIP(4); /* the block's size */")
        for part in block:
            yield from _reading(layout, topology, part, is_shared)
    if padding := parts[-1].padding:
        yield f"NNUE_SKIP({f'NNUE_MIN({padding}, end - at)' if is_last else padding});"


def loader(layout: Layout, topology: Topology) -> Iterator[str]:
    """A file may lack its last padding."""
    shared, *by_bucket = itertools.islice(layout.lots(topology), 2)
    yield from layout.container.c_header_reader(topology)
    yield from _lot(layout, topology, *shared, is_shared=True, is_last=not by_bucket)
    for first in by_bucket:
        yield loop("b", topology.output_buckets) + " {"
        yield from indented(_lot(layout, topology, *first, is_shared=False, is_last=True))
        yield "}"


def loader_functions(layout: Layout) -> Iterator[str]:
    if layout.has_blocks or layout.compression == LEB128:
        yield LEB128_READER
    yield from (ROW_ORDERS[name].c_text for name in {field.row_order for field in layout.fields} if name)
