"""A C header for one architecture. `inference.h.in` has what all share; this writes the loader and the dense layers."""

import bisect
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from string import Template

import numpy as np

from cudatrainer.formats.pnn import file_size, header_of
from cudatrainer.nets.architecture import Architecture, EvalRule
from cudatrainer.nets.evals import MAX_EVAL, is_certain
from cudatrainer.nets.layout import Part
from kernels.spec import FLOAT_HEAD_SCALE, Activation, Tensor, Topology
from kernels.threat_index import BETWEEN, FIRST_ROWS, INDEX_TABLES, NO_THREAT, PAIRS_BEFORE
from kernels.units import MAX_LOGIT

C_TYPES = {"int8": "int8_t", "int16": "int16_t", "int32": "int32_t", "float32": "float"}
# An input of L1, from the accumulators `a` of one side.
L1_INPUTS = {
    Activation.CRELU: "nnue_clamp(a[i], NNUE_ONE)",
    Activation.SCRELU: "nnue_clamp(a[i], NNUE_ONE) * nnue_clamp(a[i], NNUE_ONE)",
    Activation.PAIRWISE: "nnue_clamp(a[i], NNUE_ONE) * nnue_clamp(a[i + NNUE_NEURONS], NNUE_ONE)",
}
WITH_THREATS = "int16_t a[NNUE_WIDTH];\n        nnue_with_threats(net, state, side, a);"
# A hidden layer's output from its clamped sum `h`, where {one} stands for 1.
HIDDEN_OUTPUTS = {Activation.CRELU: "h", Activation.SCRELU: "h * h / {one}"}


def _member(tensor: Tensor) -> str:
    return tensor.name.lower().replace(" ", "_")


def _indices(topology: Topology, tensor: Tensor, variant: object, row: object, output: object) -> str:
    """In memory FT is [row][column], and a dense layer [bucket][output][input]."""
    layer = next(layer for layer in topology.layers if tensor in layer.tensors)
    rows = f"[{row}]" if tensor is layer.weights else ""
    return f"{rows}[{output}]" if layer in topology.table_layers else f"[{variant}][{output}]{rows}"


def _members(topology: Topology) -> Iterator[str]:
    for tensor in topology.packed_tensors:
        sizes = _indices(topology, tensor, *tensor.shape)
        yield f"{C_TYPES[tensor.quantization.dtype]} {_member(tensor)}{sizes};"


def _loop(variable: str, count: int) -> str:
    return f"for (int {variable} = 0; {variable} < {count}; {variable}++)"


def _reading(topology: Topology, part: Part, is_shared: bool) -> Iterator[str]:
    variants, runs, outputs, run = part.shape
    counts = {"b": variants if is_shared else 1, "i": runs, "o": outputs, "k": run}
    order = [name for name in ("ibok" if part.variants_inside else "biok") if counts[name] > 1]
    index = {name: name if name in order else "0" for name in counts}
    row = index["k"] if runs == 1 else "i" if run == 1 else f"{run} * i + k"
    place = _indices(topology, part.tensor, index["b"] if is_shared else "b", row, index["o"])
    for depth, name in enumerate(order):
        yield "    " * depth + _loop(name, counts[name])
    yield "    " * len(order) + f"NNUE_READ(net->{_member(part.tensor)}{place});"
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
    if layout.per_variant:
        yield _loop("b", topology.variants) + " {"
        for part in parts[len(layout.shared) :][: len(layout.per_variant)]:
            yield from ("    " + line for line in _reading(topology, part, is_shared=False))
        yield "}"


def _integer_layers(topology: Topology) -> Iterator[str]:
    if len(topology.dense) == 1:
        yield f"return (int32_t)sums[0] / {topology.l1_divisor} + net->l1_biases[bucket][0];"
        return
    (first, second), (l1, l2, _) = topology.hidden, topology.dense
    yield f"""\
int32_t h1[{l1.outputs}], raw = net->l3_biases[bucket][0];
{_loop("o", l1.outputs)} {{
    int32_t h = nnue_clamp((int32_t)(sums[o] + net->l1_biases[bucket][o]) >> {first.shift}, {first.one});
    h1[o] = {HIDDEN_OUTPUTS[first.activation].format(one=first.one)};
}}
{_loop("o", l2.outputs)} {{
    int32_t h = net->l2_biases[bucket][o];
    {_loop("i", l1.outputs)} h += h1[i] * net->l2_weights[bucket][o][i];
    h = nnue_clamp(h >> {second.shift}, {second.one});
    raw += {HIDDEN_OUTPUTS[second.activation].format(one=second.one)} * net->l3_weights[bucket][0][o];
}}
return raw;"""


def _float_layers(topology: Topology) -> Iterator[str]:
    (l1, l2, _), unit = topology.dense, f"{np.float32(topology.l1_sum_unit):.9e}f"
    first, second = (HIDDEN_OUTPUTS[layer.activation].removesuffix(" / {one}") for layer in (l1, l2))
    yield f"""\
/* Going through double rounds as a fused multiply-add does, on any machine, and so as the trainer does. */
float h1[{l1.outputs}], output = net->l3_biases[bucket][0];
{_loop("o", l1.outputs)} {{
    float h = (float)((double)(float)(int32_t)sums[o] * {unit} + net->l1_biases[bucket][o]);
    h = h < 0 ? 0 : h > 1 ? 1 : h;
    h1[o] = {first};
}}
{_loop("o", l2.outputs)} {{
    float h = net->l2_biases[bucket][o];
    {_loop("i", l1.outputs)} h = (float)((double)h1[i] * net->l2_weights[bucket][o][i] + h);
    h = h < 0 ? 0 : h > 1 ? 1 : h;
    output = (float)((double)({second}) * net->l3_weights[bucket][0][o] + output);
}}
output = output < -{MAX_LOGIT:.0f} ? -{MAX_LOGIT:.0f} : output > {MAX_LOGIT:.0f} ? {MAX_LOGIT:.0f} : output;
return (int32_t)((double)output * {FLOAT_HEAD_SCALE} + (output < 0 ? -0.5 : 0.5));"""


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
        "layers": _float_layers(topology) if topology.has_float_head else _integer_layers(topology),
        "evaluation": _evaluation(architecture),
        "king_map": _table(list(king_map), len(king_map) // 8),
        "output_buckets": (
            "{" + " ".join(_table([row[has_queen] for row in architecture.variant_table], 64)).replace("  ", " ") + "},"
            for has_queen in range(2)
        ),
    }
    l1_input = L1_INPUTS[topology.activation]
    return _filled_in(
        "inference.h.in",
        blocks,
        threats=_threat_functions() if topology.has_threats else "",
        accumulators=WITH_THREATS if topology.has_threats else "const int16_t *a = state->accumulators[side];",
        network=architecture,
        width=topology.width,
        neurons=topology.neurons,
        one=round(topology.ft.weights.scale),
        king_files=len(king_map) // 8,
        least_bytes=file_size(architecture) - (0 if architecture.layout.version else parts[-1].padding),
        l1_outputs=topology.dense[0].outputs,
        l1_input=f"({l1_input}) >> {topology.product_shift}" if topology.product_shift else l1_input,
    )
