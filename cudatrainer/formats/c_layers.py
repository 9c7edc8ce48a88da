"""A net's dense layers as C. The kernels' own formulas write it: on a `C`, their arithmetic gives text."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kernels import formulas
from kernels.activations import ACCUMULATOR_ACTIVATIONS, ACTIVATIONS
from kernels.links import Reading, Rescale
from kernels.spec import Dense, Tensor, Topology
from kernels.units import in_the_engine


def c_type(dtype: str) -> str:
    return "float" if dtype == "float32" else f"{dtype}_t"


def c_float(value: float) -> str:
    return f"{np.float32(value)!s}f"


def member(tensor: Tensor) -> str:
    return tensor.name.lower().replace(" ", "_")


def loop(variable: str, count: int) -> str:
    return f"for (int {variable} = 0; {variable} < {count}; {variable}++)"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return ("    " + line for line in lines)


def _text(operand: object) -> str:
    return c_float(float(operand)) if isinstance(operand, float | np.floating) else str(operand)


class C(str):
    """An expression."""

    def __mul__(self, other: object) -> "C":
        return self if other == 1 else C(f"({self} * {_text(other)})")

    def __add__(self, other: object) -> "C":
        return C(f"({self} + {_text(other)})")

    def __rshift__(self, other: object) -> "C":
        return C(f"({self} >> {other})") if other else self


def _call(name: str) -> Callable[..., C]:
    return lambda *operands: C(f"{name}({', '.join(map(_text, operands))})")


_in_c: Callable[[Any], Callable[..., C]] = formulas.formula_compiler(
    lambda formula: formula,
    clamp=_call("NNUE_CLAMP"),
    larger=_call("NNUE_MAX"),
    smaller=_call("NNUE_MIN"),
    quotient=lambda value, divisor: C(f"({value} / {divisor})"),
    multiply=C.__mul__,
)


def l1_input(topology: Topology) -> str:
    """From the accumulators `a` of one side."""
    own, partner = (C(f"NNUE_CLAMP(a[{place}], 0, NNUE_TOP)") for place in ("i", "i + NNUE_NEURONS"))
    activation = ACCUMULATOR_ACTIVATIONS[topology.activation]
    return own * (_in_c(activation.factor)(own, partner) if activation.degree > 1 else 1) >> topology.l1_scales.shift


def l1_product(topology: Topology) -> str:
    weight = "net->l1_weights[bucket][o][is_other * NNUE_NEURONS + i]"
    if not topology.dense[0].weights.is_float:
        return f"inputs[i] * {weight}"
    unit = c_float(in_the_engine(topology).input_unit)
    return f"(int32_t)((float)inputs[i] * ({weight} * {unit})) /* in fixed point, which adds up alike in any order */"


def _tensor(layer: Dense, part: str, place: str, in_floats: bool) -> C:
    quantization, value = getattr(layer, part), C(f"net->{layer.name.lower()}_{part}[bucket]{place}")
    return C(f"(float){value}") * (1 / quantization.scale) if in_floats and not quantization.is_float else value


def _rescaled(value: C, rescale: Rescale) -> C:
    return _in_c(formulas.rescaled)(value, *rescale)


def _link(topology: Topology, reading: Reading, inputs: str, scale: float | None) -> Iterator[str]:
    link, activation = reading.link, ACTIVATIONS[reading.link.activation]
    source_scale = topology.sum_scales[link.source]

    def read(first: int, is_squared: bool) -> str:
        total = C(f"l{link.source + 1}[{f'{first} + ' if first else ''}i]")
        if not reading.rescale:
            return f"nnue_fma((float){total}, {c_float(1 / source_scale)}, 0)" if source_scale else total
        total = C(f"(int64_t){total if source_scale else _call('nnue_whole')(total, scale)}")
        return f"nnue_saturated({_rescaled(total * total if is_squared else total, reading.rescale)})"

    z, gate = C("z"), f", gate = {read(link.first + link.gate, False)}" if link.gate else ""
    if reading.rescale:
        value = _in_c(activation.in_integers)(z, reading.whole_top, reading.one)
        value = _in_c(formulas.whole_product_of)(value, "gate", reading.one) if link.gate else value
    else:
        value = _in_c(activation.forward)(z, float(reading.top)) * ("gate" if link.gate else 1)
    place = f"{inputs}[{f'{link.place} + ' if link.place else ''}i]"
    added = f"(int32_t)({place} {'+-'[link.sign < 0]} {value})" if scale else f"nnue_fma({value}, {link.sign}, {place})"
    yield f"{loop('i', link.length)} {{ /* {link.activation} of L{link.source + 1} */"
    yield f"    {'int64_t' if scale else 'float'} z = {read(link.first, activation.squares_first)}{gate};"
    yield f"    {place} = {added};"
    yield "}"


def dense_layers(topology: Topology) -> Iterator[str]:
    """From L1's `sums` to the output."""
    l1, (_, unit, rescale, _) = topology.dense[0], topology.l1_scales
    bias = _tensor(l1, "biases", "[o]", in_floats=not rescale)
    if rescale:
        total = f"(int32_t){_rescaled(C('(int64_t)(int32_t)sums[o]'), rescale) + bias}"
    else:
        total = f"nnue_fma((float)(int32_t)sums[o], {c_float(unit)}, {bias})"
    yield f"{'int32_t' if rescale else 'float'} l1[{l1.outputs}];"
    yield f"{loop('o', l1.outputs)} l1[o] = {total};"
    for layer, readings, scale in zip(topology.dense[1:], topology.readings, topology.input_scales, strict=False):
        name, weight = layer.name.lower(), _tensor(layer, "weights", "[o][i]", in_floats=not scale)
        yield f"{'int32_t' if scale else 'float'} {name}_inputs[{layer.inputs}] = {{0}}, {name}[{layer.outputs}];"
        for reading in readings:
            yield from _link(topology, reading, f"{name}_inputs", scale)
        step = f"(int32_t)({name}[o] + (int64_t){name}_inputs[i] * {weight})"
        yield loop("o", layer.outputs) + " {"
        yield f"    {name}[o] = {_tensor(layer, 'biases', '[o]', in_floats=not scale)};"
        fused = f"nnue_fma({name}_inputs[i], {weight}, {name}[o])"
        yield f"    {loop('i', layer.inputs)} {name}[o] = {step if scale else fused};"
        yield "}"
    yield f"{'int32_t' if (scale := topology.input_scales[-1]) else 'float'} output[1] = {{0}};"
    for reading in topology.readings[-1]:
        yield from _link(topology, reading, "output", scale)
    total = "output[0]" if scale else f"nnue_whole(output[0], {c_float(topology.output_scale)})"
    if topology.psqt:
        positional = _rescaled(C(f"(int64_t){total}"), topology.output_rescale)
        total = f"(int32_t)(nnue_saturated({positional}) + (int32_t)psqt / 2)"
    yield f"return {total};"
