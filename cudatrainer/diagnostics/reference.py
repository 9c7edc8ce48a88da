"""The network in plain float64 NumPy. It reads the architecture, and shares no arithmetic with the kernels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.diagnostics.reference_inputs import listed_rows
from cudatrainer.nets.model import SLOW, Model, PackedNet
from cudatrainer.optimizers import USUAL, OptimizerSettings
from kernels.links import Link, Reading, Rescale
from kernels.spec import Layer, Topology

Array: TypeAlias = np.ndarray
Tensors: TypeAlias = Mapping[str, Array]
Loss: TypeAlias = tuple[float, float, float]  # the power of the error; the slope and the offset of the curve


class Curve(NamedTuple):
    value: Callable[[Array, float], Array]  # the second argument is the top
    slope: Callable[[Array, float], Array]
    as_engine: Callable[[Array, int, int], Array]  # on integers, with the top and with what stands for 1


def divided(values: Array, divisor: int) -> Array:
    """Towards zero."""
    return np.where(values < 0, -(-values // divisor), values // divisor)


def within(values: Array, top: float) -> Array:
    return (values > 0) & (values < top)


CURVES = {
    "none": Curve(lambda z, top: z, lambda z, top: np.ones_like(z), lambda z, top, one: z),
    "ReLU": Curve(lambda z, top: z.clip(0), lambda z, top: z > 0, lambda z, top, one: z.clip(0)),
    "CReLU": Curve(lambda z, top: z.clip(0, top), within, lambda z, top, one: z.clip(0, top)),
    "SCReLU": Curve(
        lambda z, top: z.clip(0, top) ** 2,
        lambda z, top: 2 * z * within(z, top),
        lambda z, top, one: z.clip(0, top) ** 2 // one,
    ),
    # In integers its sum comes squared already.
    "square": Curve(
        lambda z, top: (z**2).clip(0, top), lambda z, top: 2 * z * (z**2 < top), lambda z, top, one: z.clip(0, top)
    ),
    "hardSwish": Curve(
        lambda z, top: z * (z + 3).clip(0, 6) * z.dtype.type(1 / 6),
        lambda z, top: np.select([z <= -3, z < 3], [0, (2 * z + 3) / 6], 1),
        lambda z, top, one: divided(z * (z + 3 * one).clip(0, 6 * one), 6 * one),
    ),
}


def _top(topology: Topology) -> float:
    return np.inf if topology.activation == "SqrReLU" else topology.top


def activated(topology: Topology, accumulators: Array, top: float) -> Array:
    """L1's inputs, [position][input]."""
    clamped = np.minimum(accumulators[:, : topology.perspectives].clip(0), top).astype(accumulators.dtype)
    first, second = np.split(clamped, 2, axis=2)
    outputs = {"CReLU": clamped, "SCReLU": clamped**2, "SqrReLU": clamped**2, "pairwise": first * second}
    return outputs[topology.activation].reshape(len(clamped), -1)


def _at_accumulators(topology: Topology, accumulators: Array, top: float, at_inputs: Array, input_cost: float) -> Array:
    at_sides = np.full((len(accumulators), 2, topology.neurons), float(input_cost))
    at_sides[:, : topology.perspectives] += at_inputs.reshape(len(accumulators), -1, topology.neurons)
    at_sides *= topology.l1_scales.gain
    if topology.activation != "pairwise":
        return at_sides * within(accumulators, top) * (1 if topology.activation == "CReLU" else 2 * accumulators)
    first, second = np.split(accumulators.clip(0, top), 2, axis=2)
    return np.concatenate([at_sides * second, at_sides * first], axis=2) * within(accumulators, top)


def _places(link: Link) -> tuple[slice, slice, slice]:
    """Where a link's sums lie, those that gate them, and the inputs that it makes."""
    sums, gates, inputs = (
        slice(first, first + link.length) for first in (link.first, link.first + link.gate, link.place)
    )
    return sums, gates, inputs


def _joined(readings: Iterable[Reading], value_of: Callable[[Reading], Array]) -> Array:
    values = [(reading.link, value_of(reading)) for reading in readings]
    inputs = np.zeros((len(values[0][1]), max(link.place + link.length for link, _ in values)), values[0][1].dtype)
    for link, value in values:
        inputs[:, _places(link)[2]] += link.sign * value
    return inputs


def _float_value(reading: Reading, sums: Array) -> Array:
    own, gates, _ = _places(reading.link)
    value = CURVES[reading.link.activation].value(reading.gain * sums[:, own], reading.top)
    return value * (reading.gain * sums[:, gates]) if reading.link.gate else value


def round_away(values: Array) -> Array:
    values = np.asarray(values, np.float64)
    return np.sign(values) * np.floor(np.abs(values) + 0.5)


def _small_factorizers(topology: Topology) -> list[str]:
    """That of PSQT is on or off with FT's."""
    names = (tensor.name for tensor in topology.tensors if " factorizer " in tensor.name)
    return [name for name in names if topology.ft.is_factorized or not name.endswith("psqt")]


def folded(topology: Topology, weights: Tensors) -> dict[str, Array]:
    """The tensors that the engine has, with each factorizer added to the weights of every bucket."""
    tensors = {tensor.name: weights[tensor.name] for tensor in topology.packed_tensors}
    ft = topology.table_layers[0]
    if ft.factorizer and topology.ft.is_factorized:
        by_bucket = weights[ft.weights.name].reshape(topology.ft.buckets, -1, topology.width)
        tensors[ft.weights.name] = (by_bucket + weights[ft.factorizer.name]).reshape(ft.weights.shape)
    for name in _small_factorizers(topology):
        tensors[name.replace(" factorizer", "")] = weights[name.replace(" factorizer", "")] + weights[name]
    return tensors


def integers(model: Model) -> dict[str, Array]:
    """The packed net. The files hold float32, so that is what is multiplied."""
    topology = model.architecture.topology
    tensors = folded(topology, model.weights)
    for tensor in topology.packed_tensors:
        scaled = tensors[tensor.name] * np.float32(tensor.quantization.scale)
        tensors[tensor.name] = scaled.astype(np.float64) if tensor.quantization.is_float else round_away(scaled)
    return tensors


def _of_layer(tensors: Tensors, layer: Layer) -> list[Array]:
    return [tensors[tensor.name] for tensor in layer.packed_tensors]


def _lists(topology: Topology, examples: Examples) -> Iterator[list[Array]]:
    """For each table, the rows that each perspective has in it."""
    pieces = [rows[rows < topology.ft.rows] for rows in np.concatenate(examples.features)]
    yield pieces
    yield from ([listed_rows(table, each) for each in pieces] for table in topology.tables[1:])


def _sum_of_rows(topology: Topology, tables: Iterable[Array], examples: Examples) -> Array:
    """[position][side][column]"""
    by_table = zip((table.reshape(-1, table.shape[2]) for table in tables), _lists(topology, examples), strict=True)
    sums = np.sum([[table[rows].sum(0) for rows in lists] for table, lists in by_table], axis=0)
    return sums.reshape(-1, 2, sums.shape[1])


def accumulate(topology: Topology, tensors: Tensors, examples: Examples) -> Array:
    sums = _sum_of_rows(topology, (tensors[layer.weights.name] for layer in topology.table_layers), examples)
    return sums + _of_layer(tensors, topology.table_layers[0])[1][0]


def psqt_difference(topology: Topology, tensors: Tensors, examples: Examples) -> Array:
    """The sum of the side to move less the other's, in each position's output bucket."""
    if not topology.psqt:
        return np.zeros(len(examples.output_buckets), np.int64)
    sums = _sum_of_rows(topology, (tensors[layer.weights.name] for layer in topology.psqt_layers), examples)
    return (sums[:, 0] - sums[:, 1])[np.arange(len(sums)), examples.output_buckets]


def weighted_sums(inputs: Array, weights: Array, output_buckets: Array) -> Array:
    """A dense layer's sums, without its biases."""
    sums = np.zeros((len(inputs), weights.shape[2]), np.result_type(inputs, weights))
    for output_bucket, own in enumerate(weights):
        sums[output_buckets == output_bucket] = inputs[output_buckets == output_bucket] @ own
    return sums


class Forward(NamedTuple):
    topology: Topology
    tensors: Tensors  # as the pass saw them
    accumulators: Array
    top: float  # of those
    inputs: list[Array]  # of each dense layer
    sums: list[Array]  # of each dense layer, with its biases
    logits: Array

    @property
    def scores(self) -> Array:
        return 1 / (1 + np.exp(-self.logits))


def forward(model: Model, examples: Examples, quantized: bool = True, step: float | None = None) -> Forward:
    """The training pass. Without `quantized` it reads the floats, and rounds the accumulators to any `step`."""
    topology = model.architecture.topology
    if quantized and topology.is_rounded:
        whole = integers(model)
        tensors = {t.name: whole[t.name] / t.quantization.scale for t in topology.packed_tensors}
        exact, scale, cut = accumulate(topology, whole, examples), topology.ft.weights.scale, 2**topology.shift
        accumulators, top = exact / scale, np.rint(_top(topology) * scale) / scale  # whole sums keep the gates exact
        values = activated(topology, exact, np.rint(top * scale)) // cut * cut / topology.activation_scale
    else:
        tensors = folded(topology, {name: array.astype(np.float64) for name, array in model.weights.items()})
        accumulators, top = accumulate(topology, tensors, examples), _top(topology)
        values = activated(topology, np.rint(accumulators / step) * step if step else accumulators, top)
    inputs, sums = [values * topology.l1_scales.gain], list[Array]()
    for layer, readings in zip(topology.dense_layers, topology.readings, strict=True):
        weights, biases = _of_layer(tensors, layer)
        sums.append(weighted_sums(inputs[-1], weights, examples.output_buckets) + biases[examples.output_buckets, 0])
        inputs.append(_joined(readings, lambda reading: _float_value(reading, sums[reading.link.source])))
    logits = inputs[-1][:, 0] + psqt_difference(topology, tensors, examples) / 2
    return Forward(topology, tensors, accumulators, top, inputs[:-1], sums, logits)


def misses(passed: Forward, examples: Examples, kind: Loss = USUAL.loss) -> tuple[Array, Array]:
    """Each expected score less its target, and that score's derivative by the logit."""
    _, slope, offset = map(float, kind)
    win, loss = (1 / (1 + np.exp(offset - side * slope * passed.logits)) for side in (1, -1))
    return (1 + win - loss) / 2 - examples.targets, slope * (win * (1 - win) + loss * (1 - loss)) / 2


def loss(model: Model, examples: Examples, quantized: bool = True, kind: Loss = USUAL.loss) -> float:
    return float(np.sum(np.abs(misses(forward(model, examples, quantized), examples, kind)[0]) ** float(kind[0])))


class Backward(NamedTuple):
    gradients: dict[str, Array]  # of the summed loss, by tensor
    l1_deltas: Array


def backward(passed: Forward, examples: Examples, kind: Loss = USUAL.loss, input_cost: float = 0) -> Backward:
    topology, power, (errors, slopes) = passed.topology, float(kind[0]), misses(passed, examples, kind)
    gradients = {tensor.name: np.zeros(tensor.shape) for tensor in topology.tensors}
    at_inputs = at_output = (power * np.sign(errors) * np.abs(errors) ** (power - 1) * slopes)[:, None]
    at_sums = [np.zeros(sums.shape) for sums in passed.sums]
    for number, layer in reversed(list(enumerate(topology.dense_layers))):
        for link, top, gain, *_ in topology.readings[number]:
            (own, gates, place), curve = _places(link), CURVES[link.activation]
            z, at_value = gain * passed.sums[link.source], link.sign * at_inputs[:, place]
            at_sums[link.source][:, own] += (
                gain * at_value * curve.slope(z[:, own], top) * (z[:, gates] if link.gate else 1)
            )
            if link.gate:
                at_sums[link.source][:, gates] += gain * at_value * curve.value(z[:, own], top)
        inputs, deltas, at_inputs = passed.inputs[number], at_sums[number], np.zeros(passed.inputs[number].shape)
        weight_gradient, bias_gradient = _of_layer(gradients, layer)
        for output_bucket, weights in enumerate(passed.tensors[layer.weights.name]):
            is_own = examples.output_buckets == output_bucket
            weight_gradient[output_bucket] = inputs[is_own].T @ deltas[is_own]
            bias_gradient[output_bucket] = deltas[is_own].sum(0)
            at_inputs[is_own] = deltas[is_own] @ weights.T
    for layer, lists in zip(topology.psqt_layers, _lists(topology, examples), strict=False):
        by_row = gradients[layer.weights.name].reshape(-1, topology.output_buckets)
        for perspective, rows in enumerate(lists):
            position, is_other = divmod(perspective, 2)
            np.add.at(by_row[:, examples.output_buckets[position]], rows, at_output[position, 0] * (0.5 - is_other))
    for name in _small_factorizers(topology):
        gradients[name][0] = gradients[name.replace(" factorizer", "")].sum(0)

    at_columns = _at_accumulators(topology, passed.accumulators, passed.top, at_inputs, input_cost)
    ft = topology.table_layers[0]
    weight_gradient, bias_gradient = _of_layer(gradients, ft)
    for table, lists in zip(topology.table_layers, _lists(topology, examples), strict=True):
        for rows, columns in zip(lists, np.concatenate(at_columns), strict=True):
            np.add.at(gradients[table.weights.name][0], rows, columns)  # a user's function may list a row twice
    bias_gradient[:] = at_columns.sum((0, 1))
    if ft.factorizer and topology.ft.is_factorized:
        gradients[ft.factorizer.name][0] = weight_gradient.reshape(topology.ft.buckets, -1, topology.width).sum(0)
    return Backward(gradients, at_sums[0])


def _direction(rule: str, t: int, betas: tuple[float, float], first: Array, second: Array) -> tuple[float, Array]:
    """The factor of the learning rate, and what a weight moves against."""
    bias1, bias2 = (1 - beta**t for beta in betas)
    if rule == "adamw":
        return 1, first / bias1 / (np.sqrt(second / bias2) + 1e-8)
    if rule == "bullet-adamw":
        return 1, first / (np.sqrt(second) + 1e-8)
    top = 2 / (1 - betas[1]) - 1
    n = top - 2 * t * (1 - bias2) / bias2
    if n <= 5:
        return 1 / bias1, first
    rectifier = bias2 * (n - 4) * (n - 2) * top / ((top - 4) * (top - 2) * n)
    return np.sqrt(rectifier) / bias1, first / (np.sqrt(second) + 1e-8)


def step(
    model: Model, layer: Layer, gradients: Tensors, rate: float, recipe: OptimizerSettings = USUAL, batch_size: int = 1
) -> list[dict[str, Array]]:
    """Steps one layer, and returns its weights and both moments."""
    topology, (beta1, beta2), rule = model.architecture.topology, recipe.betas, recipe.rule.name
    t, after = model.steps[layer.name] + 1, list[dict[str, Array]]([{}, {}, {}])
    count = 1 if rule == "adamw" else batch_size  # bullet's rules see the mean loss, and the moments are of the sum
    for tensor in layer.tensors:
        name, decays = tensor.name, layer is topology.layers[0] and tensor is not layer.biases
        weights, first, second = (arrays[name].astype(np.float64) for arrays in model.floats)
        if tensor not in topology.idle_tensors:
            first = beta1 * first + (1 - beta1) * gradients[name]
            second = beta2 * second + (1 - beta2) * gradients[name] ** 2
            if own_rate := rate * recipe.rates.get(name, 1):
                factor, direction = _direction(rule, t, recipe.betas, first / count, second / count**2)
                decay = recipe.decays.get(name, recipe.ft_decay * decays)
                clip = recipe.clips.get(name, tensor.quantization.clip)
                moved = weights - own_rate * factor * (direction + decay * weights)
                weights = moved.clip(np.minimum(weights, -clip), np.maximum(weights, clip))
                if rule == "ranger" and t % 6 == 0:
                    weights = (weights + model.extras[SLOW][name]) / 2
        if shared := topology.factorizer_of(layer):  # it moves first, and the clip holds for the sum too
            other, clip = name.replace(" ", " factorizer "), recipe.clips.get(name, tensor.quantization.clip)
            total = weights + step(model, shared, gradients, rate, recipe, batch_size)[0][other]
            before = folded(topology, model.weights)[name]
            weights = weights + total.clip(np.minimum(before, -clip), np.maximum(before, clip)) - total
        for arrays, array in zip(after, (weights, first, second), strict=True):
            arrays[name] = array
    return after


def _fused(a: Array, b: Array | float, c: Array) -> Array:
    return (a.astype(np.float64) * b + c).astype(np.float32)


def _wrapped(values: Array) -> Array:
    return values.astype(np.int32).astype(np.int64)


def _rescaled(values: Array, rescale: Rescale) -> Array:
    return divided(values * rescale.multiplier, rescale.divisor) // 2**rescale.shift


def _whole(values: Array, scale: float) -> Array:
    return round_away((values * np.float32(scale)).clip(-2047 * 2**20, 2047 * 2**20)).astype(np.int64)


def _engine_inputs(topology: Topology, reader: int, sums: list[Array]) -> Array:
    """Integers are int64 here, and floats are float32."""
    scale = topology.input_scales[reader]

    def value_of(reading: Reading) -> Array:
        link, source_scale = reading.link, topology.sum_scales[reading.link.source]
        if not scale or not reading.rescale:
            return _float_value(reading, sums[link.source].astype(np.float32) * np.float32(1 / (source_scale or 1)))
        (own, gates, _), whole = _places(link), sums[link.source] if source_scale else _whole(sums[link.source], scale)
        z, gate = whole[:, own] ** (2 if link.activation == "square" else 1), whole[:, gates]
        z, gate = (_rescaled(each, reading.rescale).clip(-(2**31), 2**31 - 1) for each in (z, gate))
        value = CURVES[link.activation].as_engine(z, reading.whole_top, reading.one)
        return divided(value * gate, reading.one) if link.gate else value

    inputs = _joined(topology.readings[reader], value_of)
    return _wrapped(inputs) if scale else inputs


def engine(net: PackedNet, examples: Examples) -> Array:
    """The engine's raw outputs. In floats, each sum is a chain of fused multiply-adds in the order of its inputs."""
    topology, output_buckets = net.architecture.topology, examples.output_buckets
    shift, unit, rescale, _ = net.architecture.topology.l1_scales
    tensors = {name: array.astype(np.int64) for name, array in net.tensors.items() if array.dtype.kind == "i"}
    floats = {
        t.name: net[t.name].astype(np.float32) * np.float32(1 / t.quantization.scale)
        for each in topology.dense_layers
        for t in each.tensors
    }
    accumulators = accumulate(topology, tensors, examples).astype(np.int16).astype(np.int64)
    inputs = activated(topology, accumulators, np.rint(_top(topology) * topology.ft.weights.scale)) // 2**shift
    if "L1 weights" in tensors:
        products = _wrapped(weighted_sums(inputs, tensors["L1 weights"], output_buckets))
    else:  # each product is cut to a whole number of the unit
        weights = net["L1 weights"] * np.float32(2**shift / topology.activation_scale / unit)
        terms = (
            own.astype(np.float32)[:, None] * weights[output_bucket]
            for own, output_bucket in zip(inputs, output_buckets, strict=True)
        )
        products = _wrapped(np.array([each.astype(np.int64).sum(0) for each in terms]))
    if rescale:
        sums = [_wrapped(_rescaled(products, rescale) + tensors["L1 biases"][output_buckets, 0])]
    else:
        sums = [_fused(products.astype(np.float32), np.float32(unit).item(), floats["L1 biases"][output_buckets, 0])]
    for reader, layer in enumerate(topology.dense_layers[1:]):
        inputs = _engine_inputs(topology, reader, sums)
        weights, biases = _of_layer(tensors if topology.input_scales[reader] else floats, layer)
        sums.append(biases[output_buckets, 0])
        if topology.input_scales[reader]:
            sums[-1] = _wrapped(sums[-1] + weighted_sums(inputs, weights, output_buckets))
        for k in range(0 if topology.input_scales[reader] else inputs.shape[1]):
            sums[-1] = _fused(inputs[:, k, None], weights[output_buckets, k], sums[-1])
    output = _engine_inputs(topology, -1, sums)[:, 0]
    output = output if topology.input_scales[-1] else _whole(output, topology.output_scale)
    positional = _rescaled(output, topology.output_rescale).clip(-(2**31), 2**31 - 1)
    return _wrapped(positional + divided(_wrapped(psqt_difference(topology, tensors, examples)), 2))


def stacked(tensors: Tensors, layer: Layer) -> Array:
    """All of a layer's values in one row, for comparing."""
    return np.concatenate([tensors[tensor.name].ravel() for tensor in layer.tensors if tensor.name in tensors])


def relative_error(found: Array | float, expected: Array | float) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def worst(errors: Iterable[float]) -> float:
    """Python's `max` would pass over a NaN, unless it came first."""
    return float(np.max([0.0, *errors]))
