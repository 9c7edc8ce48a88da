"""Which networks can be trained and packed. A broken rule gives its key in the YAML file, and what would work."""

import math
from collections.abc import Iterator
from typing import TypeAlias

from kernels.formulas import ACCUMULATOR_ACTIVATIONS, ACTIVATIONS
from kernels.limits import L1_OUTPUTS, L2_OUTPUTS, MAX_BUCKETS, MAX_FT_SCALE, MAX_VARIANTS, MAX_WIDTH, WIDTH_MULTIPLE
from kernels.spec import BUCKET_ROWS, MAX_PIECES, THREAT_ROWS, Activation, Topology

BrokenRules: TypeAlias = Iterator[tuple[str, str]]

MAX_HIDDEN_ONE = 32767  # its square must fit int32


def _is_whole(value: float) -> bool:
    return round(value) >= 1 and math.isclose(value, round(value), rel_tol=1e-6)


def _is_power_of_two(value: float) -> bool:
    return _is_whole(value) and round(value).bit_count() == 1


def _of_the_shape(topology: Topology) -> BrokenRules:
    ft, dense = topology.ft, topology.dense
    # A plan numbers a bucket's rows in 10 bits, and a feature list is one 64-byte line.
    others = [table.rows for table in topology.tables[1:]]
    if others not in ([], [THREAT_ROWS]) or ft.rows != ft.buckets * BUCKET_ROWS or ft.max_active != MAX_PIECES:
        yield "FT", f"the kernels take one table with {BUCKET_ROWS} rows a king bucket, and one of threats"
    if ft.buckets > MAX_BUCKETS:
        yield "kingMap", f"it has {ft.buckets} buckets; up to {MAX_BUCKETS} would work"
    if () in ft.king_squares:
        yield "kingMap", f"no square has the bucket {ft.king_squares.index(())}; number them from 0 without a gap"
    if ft.factorizer and topology.is_flat:
        yield "FT.factorizer", "one king bucket has nothing to share; leave it out, or give a kingMap with more buckets"
    if topology.width % WIDTH_MULTIPLE or not 0 < topology.width <= MAX_WIDTH:
        yield "width", f"a multiple of {WIDTH_MULTIPLE} up to {MAX_WIDTH} would work"
    if topology.activation not in ACCUMULATOR_ACTIVATIONS:
        yield "activation", f"{' or '.join(known.value for known in ACCUMULATOR_ACTIVATIONS)} would work"
    if topology.variants > MAX_VARIANTS:
        yield "outputBuckets", f"that makes {topology.variants} variants; up to {MAX_VARIANTS} would work"
    outputs = [1] if len(dense) == 1 else [L1_OUTPUTS, L2_OUTPUTS, 1]
    for layer, wanted in zip(dense, outputs, strict=False):
        if len(dense) != len(outputs) or layer.outputs != wanted:
            yield (
                f"{layer.name}.outputs",
                f"L1 alone with 1 would work, or L1, L2 and L3 with {L1_OUTPUTS}, {L2_OUTPUTS} and 1",
            )
        if layer is dense[-1] and layer.activation is not Activation.NONE:
            yield f"{layer.name}.activation", "the last layer has none; leave it out"
        if layer is not dense[-1] and layer.activation not in ACTIVATIONS:
            yield f"{layer.name}.activation", f"{' or '.join(known.value for known in ACTIVATIONS)} would work"


def _of_the_types(topology: Topology) -> BrokenRules:
    ft, l1 = topology.ft, topology.dense[0]
    assert ft.biases
    for part, quantization in (("weights", ft.weights), ("biases", ft.biases)):
        if quantization.dtype != "int16":
            yield f"FT.{part}.type", "the accumulators are int16, so only int16 would work"
    if not float(ft.weights.scale).is_integer() or not 1 < ft.weights.scale <= MAX_FT_SCALE:
        yield "FT.weights.scale", f"a whole number from 2 to {MAX_FT_SCALE} would work"
    if ft.biases.scale != ft.weights.scale:
        yield "FT.biases.scale", f"they are added to the weights, so only their scale would work: {ft.weights.scale:g}"
    for ti in topology.tables[1:]:
        if ti.weights.dtype != "int8":
            yield "TI.weights.type", "only int8 would work"
        if round(ti.weights.clip * ti.weights.scale) > 127:
            yield "TI.weights.clip", f"the passes read them as bytes, so up to 127 / {ti.weights.scale:g} would work"
        if ti.weights.scale != ft.weights.scale:
            yield "TI.weights.scale", f"they are added to FT's, so only that scale would work: {ft.weights.scale:g}"
    if l1.weights.dtype not in ("int8", "int16"):
        yield "L1.weights.type", "L1's sums are int32, so int8 or int16 would work"
    later = {f"{each.name}.{part}": getattr(each, part) for each in topology.dense for part in ("weights", "biases")}
    del later["L1.weights"]
    for key, quantization in later.items():
        if quantization.is_float != topology.has_float_head:
            choice = "in a net of one layer" if len(topology.dense) == 1 else "unless all after L1.weights are float32"
            yield f"{key}.type", f"only an integer type would work {choice}"
        if quantization.is_float and quantization.scale != 1:
            yield f"{key}.scale", "float32 is stored as it is, so only 1 would work"


def _of_the_integer_scales(topology: Topology) -> BrokenRules:
    """The engine adds each layer's biases to its integer sums as they are."""
    l1, *others = topology.dense
    products = topology.activation_scale * l1.weights.scale
    if not others and not _is_whole(products / l1.biases.scale):
        usual = topology.ft.weights.scale * l1.weights.scale
        yield "L1.biases.scale", f"{products:.9g} divided by a whole number would work, such as {usual:.9g}"
    if others and not (_is_power_of_two(products / l1.biases.scale) and l1.input_scale <= MAX_HIDDEN_ONE):
        limit = MAX_HIDDEN_ONE * l1.weights.scale
        yield "L1.biases.scale", f"{products:.9g} divided by a power of two would work, up to {limit:.9g}"
    for layer in topology.dense[:-1]:
        if not _is_power_of_two(layer.weights.scale):
            yield f"{layer.name}.weights.scale", "the engine divides by shifting, so a power of two would work"
    for layer in others:
        if not math.isclose(layer.input_scale, l1.input_scale, rel_tol=1e-6):
            fitting = l1.input_scale * layer.weights.scale
            yield f"{layer.name}.biases.scale", f"only the scale of the layer's sums would work: {fitting:.9g}"


def broken_rules(topology: Topology) -> BrokenRules:
    """Each may rely on those before it, so only the first counts."""
    yield from _of_the_shape(topology)
    yield from _of_the_types(topology)
    if not topology.has_float_head:
        yield from _of_the_integer_scales(topology)
