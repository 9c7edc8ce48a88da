"""An architecture's C header. `inference.h.in` has what all share, this file the loader, and `c_layers.py` the rest."""

import bisect
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from string import Template

import numpy as np

from cudatrainer.formats.c_layers import c_float, c_type, dense_layers, l1_input, l1_product, loop, member
from cudatrainer.formats.pnn import file_size, header_of
from cudatrainer.nets.architecture import Architecture, EvalRule
from cudatrainer.nets.evals import MAX_EVAL, is_certain
from cudatrainer.nets.layout import Part
from kernels.inputs.threats import BETWEEN, FIRST_ROWS, INDEX_TABLES, NO_THREAT, PAIRS_BEFORE
from kernels.spec import Tensor, Topology

WITH_THREATS = "int16_t a[NNUE_WIDTH];\n        nnue_with_threats(net, state, side, a);"


def _indices(topology: Topology, tensor: Tensor, output_bucket: object, row: object, output: object) -> str:
    """In memory FT is [row][column], and a dense layer [bucket][output][input]."""
    layer = next(layer for layer in topology.layers if tensor in layer.tensors)
    rows = f"[{row}]" if tensor is layer.weights else ""
    return f"{rows}[{output}]" if layer in topology.table_layers else f"[{output_bucket}][{output}]{rows}"


def _members(topology: Topology) -> Iterator[str]:
    for tensor in topology.packed_tensors:
        sizes = _indices(topology, tensor, *tensor.shape)
        yield f"{c_type(tensor.quantization.dtype)} {member(tensor)}{sizes};"


def _reading(topology: Topology, part: Part, is_shared: bool) -> Iterator[str]:
    output_buckets, runs, outputs, run = part.shape
    counts = {"b": output_buckets if is_shared else 1, "i": runs, "o": outputs, "k": run}
    order = [name for name in ("ibok" if part.output_buckets_inside else "biok") if counts[name] > 1]
    index = {name: name if name in order else "0" for name in counts}
    row = index["k"] if runs == 1 else "i" if run == 1 else f"{run} * i + k"
    place = _indices(topology, part.tensor, index["b"] if is_shared else "b", row, index["o"])
    for depth, name in enumerate(order):
        yield "    " * depth + loop(name, counts[name])
    target, scale = f"net->{member(part.tensor)}{place}", part.tensor.quantization.scale
    value = f"nnue_whole(value, {c_float(scale)})" if part.is_rounded_on_loading else "value"
    in_file, in_engine = c_type(part.file_type), c_type(part.tensor.quantization.dtype)
    read = f"{{ {in_file} value; NNUE_READ(value); {target} = ({in_engine}){value}; }}"
    yield "    " * len(order) + (f"NNUE_READ({target});" if part.file_type == part.tensor.quantization.dtype else read)
    if part.padding:
        yield f"at += {part.padding};"


def _loader(architecture: Architecture) -> Iterator[str]:
    layout, topology, header = architecture.layout, architecture.topology, header_of(architecture)
    parts = list(layout.parts(topology))
    if header:
        version = "".join(f"\\{byte:03o}" for byte in header[4:8])
        yield f'if (memcmp(at, "{header[:4].decode()}{version}", 8)) return 0; /* format {layout.version} */'
        yield f"at += {len(header)};"
    for part in parts[: len(layout.shared)]:
        yield from _reading(topology, part, is_shared=True)
    if layout.per_output_bucket:
        yield loop("b", topology.output_buckets) + " {"
        for part in parts[len(layout.shared) :][: len(layout.per_output_bucket)]:
            yield from ("    " + line for line in _reading(topology, part, is_shared=False))
        yield "}"


def _evaluation(architecture: Architecture) -> Iterator[str]:
    scale, one = round(architecture.eval_scale), round(architecture.topology.output_scale)
    if architecture.eval_rule is EvalRule.TRUNCATE:
        yield f"return (int)(raw * {scale} / {one});"
        return
    for sign, beyond in ((1, ">="), (-1, "<=")):

        def is_decided(size: int, sign: int = sign) -> bool:
            return bool(is_certain(np.array([sign * size]), architecture)[0])

        least = bisect.bisect_left(range(2**31), True, key=is_decided)
        yield f"if (raw {beyond} {sign * least}) return {sign * MAX_EVAL};"
    yield f"return (int)((raw * {scale} + (raw < 0 ? -{one // 2} : {one // 2})) / {one});"


def _table(numbers: list[int], columns: int) -> Iterator[str]:
    for first in range(0, len(numbers), columns):
        yield " ".join(f"{number:2}," for number in numbers[first : first + columns])


def _filled_in(name: str, blocks: Mapping[str, Iterable[str]], **values: object) -> str:
    indented = {key: textwrap.indent("\n".join(lines), "    ") for key, lines in blocks.items()}
    return Template(Path(__file__).with_name(name).read_text()).substitute(indented, **values)


def _threat_functions() -> str:
    first_rows = INDEX_TABLES[FIRST_ROWS:].reshape(12, -1, 2)[:, :12].ravel().tolist()
    blocks = {
        "pairs_before": _table(INDEX_TABLES[PAIRS_BEFORE:BETWEEN].tolist(), 16),
        "first_rows": _table(first_rows, 12),
    }
    return _filled_in("threats.h.in", blocks, rows=NO_THREAT)


def c_header(architecture: Architecture) -> str:
    topology, king_map = architecture.topology, architecture.pieces.king_map
    parts = list(architecture.layout.parts(topology))
    blocks = {
        "members": _members(topology),
        "loader": _loader(architecture),
        "layers": dense_layers(topology),
        "evaluation": _evaluation(architecture),
        "king_map": _table(list(king_map), len(king_map) // 8),
        "output_buckets": (
            "{"
            + " ".join(_table([row[has_queen] for row in architecture.output_bucket_table], 64)).replace("  ", " ")
            + "},"
            for has_queen in range(2)
        ),
    }
    return _filled_in(
        "inference.h.in",
        blocks,
        threats=_threat_functions() if topology.has_threats else "",
        accumulators=WITH_THREATS if topology.has_threats else "const int16_t *a = state->accumulators[side];",
        network=architecture,
        width=topology.width,
        neurons=topology.neurons,
        top=topology.whole_top,
        perspectives=topology.perspectives,
        king_files=len(king_map) // 8,
        least_bytes=file_size(architecture) - (0 if architecture.layout.version else parts[-1].padding),
        l1_outputs=topology.dense[0].outputs,
        l1_input=l1_input(topology),
        l1_product=l1_product(topology),
    )
