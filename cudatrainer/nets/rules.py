"""Which networks can be trained and packed. A broken rule gives its key in the YAML file, and what would work."""

from collections.abc import Iterator
from typing import TypeAlias

from cudatrainer.nets.layout import LEB128, Layout
from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.inputs import INPUT_SETS, ROW_ORDERS
from kernels.limits import (
    MAX_BUCKETS,
    MAX_INPUT_SCALE,
    MAX_INPUTS,
    MAX_L1_OUTPUTS,
    MAX_LISTED_ROWS,
    MAX_OUTPUT_BUCKETS,
    MAX_OUTPUTS,
    MAX_WIDTH,
    WIDTH_MULTIPLE,
)
from kernels.links import Rescale, is_whole
from kernels.spec import SHORT_TOP, Topology

BrokenRules: TypeAlias = Iterator[tuple[str, str]]


def key_of(table: str) -> str:
    """That of a listed table."""
    return table if table in INPUT_SETS else f"inputs.{table}"


def _of_the_shape(topology: Topology) -> BrokenRules:
    ft = topology.ft
    if ft.buckets > MAX_BUCKETS:
        yield "kingMap", f"it has {ft.buckets} buckets; up to {MAX_BUCKETS} would work"
    if () in ft.king_squares:
        yield "kingMap", f"no square has the bucket {ft.king_squares.index(())}; number them from 0 without a gap"
    if ft.factorizer and topology.is_flat:
        yield "FT.factorizer", "one king bucket has nothing to share; leave it out, or give a kingMap with more buckets"
    if topology.width % WIDTH_MULTIPLE or not 0 < topology.width <= MAX_WIDTH:
        yield "width", f"a multiple of {WIDTH_MULTIPLE} up to {MAX_WIDTH} would work"
    if topology.listed_starts[-1] >= MAX_LISTED_ROWS:
        yield (
            "inputs",
            f"that makes {topology.listed_starts[-1]} rows beside FT's; up to {MAX_LISTED_ROWS - 1} would work",
        )
    if topology.output_buckets > MAX_OUTPUT_BUCKETS:
        yield "outputBuckets", f"that makes {topology.output_buckets} buckets; up to {MAX_OUTPUT_BUCKETS} would work"


def _of_the_dense_layers(topology: Topology) -> BrokenRules:
    read = {link.source for layer in topology.dense for link in layer.links} | {link.source for link in topology.output}
    for number, layer in enumerate(topology.dense):
        if layer.outputs > (most := MAX_OUTPUTS if number else MAX_L1_OUTPUTS):
            yield f"{layer.name}.outputs", f"up to {most} would work"
        if number and layer.inputs > MAX_INPUTS:
            yield f"{layer.name}.reads", f"that makes {layer.inputs} inputs; up to {MAX_INPUTS} would work"
        if number not in read:
            yield layer.name, "nothing reads it; name it in a later layer's `reads` or in `output`, or leave it out"
        if layer.factorizer and topology.output_buckets == 1:
            yield f"{layer.name}.factorizer", "one output bucket has nothing to share; leave it out, or give more"
        if layer.factorizer and layer.factorizer.clip > layer.weights.clip:
            yield f"{layer.name}.factorizer.clip", f"up to the weights' clip would work: {layer.weights.clip:g}"


def _of_the_file(topology: Topology, layout: Layout) -> BrokenRules:
    tensors = {tensor.name: tensor for tensor in topology.packed_tensors}
    for field in layout.fields:
        tensor = tensors[field.tensor]
        if field.run and (count := tensor.shape[1] + -tensor.shape[1] % field.input_multiple) % field.run:
            remedy = f"{count} inputs make no blocks of 4; another order would work"
            yield f"{field.tensor.replace(' ', '.')}.order", remedy
        if field.row_order and (obstacle := ROW_ORDERS[field.row_order].obstacle(topology.ft)):
            yield "FT.rows", obstacle
        if field.is_compressed and (field.file_type or tensor.quantization.dtype) == "float32":
            yield "file.tensors", f"a block holds integers, and the {field.tensor} are floats; leave them uncompressed"
    if layout.has_blocks and not layout.container.tells_width:
        yield "file.header", "only `stockfish` has blocks in LEB128; for a whole file, give `compression: leb128`"
    if layout.compression == LEB128 and layout.container.header(topology):
        yield "file.header", "every byte of such a file is LEB128, so only `none` would work"
    if (layout.has_blocks or layout.compression == LEB128) and layout.alignment != 1:
        yield "file.alignment", "LEB128 has no padding, so only 1 would work"


def _of_the_tables(topology: Topology) -> BrokenRules:
    ft, activation = topology.ft, ACCUMULATOR_ACTIVATIONS[topology.activation]
    assert ft.biases
    if not float(ft.weights.scale).is_integer() or not 1 < ft.weights.scale <= SHORT_TOP:
        yield "FT.weights.scale", f"a whole number from 2 to {SHORT_TOP} would work"
    if ft.biases.scale != ft.weights.scale:
        yield "FT.biases.scale", f"they are added to the weights, so only their scale would work: {ft.weights.scale:g}"
    for name, weights in ((key_of(table.name), table.weights) for table in topology.tables[1:]):
        if weights.scale != ft.weights.scale:
            yield (
                f"{name}.weights.scale",
                f"they are added to FT's, so only that scale would work: {ft.weights.scale:g}",
            )
        if round(weights.clip * weights.scale) > 127:
            yield f"{name}.weights.clip", f"the passes read them as bytes, so up to 127 / {weights.scale:g} would work"
    if topology.top != 1 and not activation.has_top:
        yield "ceiling", f"{topology.activation} has none; leave it out"
    if not 1 < topology.whole_top <= SHORT_TOP:
        yield "ceiling", f"the accumulators are int16, so 2 to {SHORT_TOP} steps of FT's scale would work"
    if topology.shift and topology.shift > (most := int(topology.activation_scale).bit_length() - 2):
        yield "shift", f"it would leave nothing of an input of 1; up to {max(most, 0)} would work"


def _fits(rescale: Rescale | None) -> bool:
    return not rescale or max(rescale.multiplier, rescale.divisor, 1 << rescale.shift // 2) < 2**31


def _of_the_integer_scales(topology: Topology) -> BrokenRules:
    """A layer adds its biases to its integer sums as they are, so its scales decide that of its inputs."""
    if not _fits(topology.l1_scales.rescale):
        products = topology.activation_scale * topology.dense[0].weights.scale
        yield "L1.biases.scale", f"one nearer to that of L1's products would work: {products:.9g}"
    for layer, scale in zip(topology.dense[1:], topology.input_scales, strict=False):
        if scale and not 2 <= scale * min(layer.top, 1) <= scale * max(layer.top, 1) <= MAX_INPUT_SCALE:
            low, high = 2 / min(layer.top, 1), MAX_INPUT_SCALE / max(layer.top, 1)
            problem = (
                f"it makes {scale:.6g} of an input of 1; {low:g} to {high:.9g} times the weights' scale would work"
            )
            yield f"{layer.name}.biases.scale", problem
    if topology.psqt and not (is_whole(topology.psqt.scale) and _fits(topology.output_rescale)):
        yield "psqt.scale", "it is the output's, so a whole number near the last layer's bias scale would work"
    if (output := topology.input_scales[-1] or topology.output_scale) < 1 or (
        output > MAX_INPUT_SCALE and any(link.activation != "none" for link in topology.output)
    ):
        yield (
            f"L{topology.output[0].source + 1}.biases.scale",
            f"it is the output's, so 1 to {MAX_INPUT_SCALE} would work",
        )
    for reading in (reading for readings in topology.readings for reading in readings if not _fits(reading.rescale)):
        yield f"L{reading.link.source + 1}.biases.scale", "one nearer to the scale of its readers' inputs would work"


def broken_rules(topology: Topology, layout: Layout) -> BrokenRules:
    """Each may rely on those before it, so only the first counts."""
    yield from _of_the_shape(topology)
    yield from _of_the_dense_layers(topology)
    yield from _of_the_file(topology, layout)
    yield from _of_the_tables(topology)
    yield from _of_the_integer_scales(topology)
