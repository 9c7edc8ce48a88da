"""The network in plain float64 NumPy. It reads the architecture, and shares no arithmetic with the kernels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.diagnostics.reference_threats import threats
from cudatrainer.nets.model import SLOW, Model, PackedNet
from cudatrainer.optimizers import USUAL, OptimizerSettings
from kernels.spec import Activation, Layer, Tensor, Topology

Array: TypeAlias = np.ndarray
Tensors: TypeAlias = Mapping[str, Array]
Loss: TypeAlias = tuple[float, float, float]  # the power of the error; the slope and the offset of the curve


class Curve(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array], Array]  # at the input
    as_engine: Callable[[Array, int], Array]  # on integers, in which the second argument stands for 1


def gate(values: Array) -> Array:
    return (values > 0) & (values < 1)


CURVES = {
    Activation.NONE: Curve(lambda z: z, np.ones_like, lambda z, one: z),
    Activation.CRELU: Curve(lambda z: z.clip(0, 1), gate, lambda z, one: z.clip(0, one)),
    Activation.SCRELU: Curve(
        lambda z: z.clip(0, 1) ** 2, lambda z: 2 * z * gate(z), lambda z, one: z.clip(0, one) ** 2 // one
    ),
}


def activated(topology: Topology, accumulators: Array, one: int = 1) -> Array:
    """L1's inputs, [position][input]."""
    clamped = accumulators.clip(0, one)
    first, second = np.split(clamped, 2, axis=2)
    outputs = {Activation.CRELU: clamped, Activation.SCRELU: clamped**2, Activation.PAIRWISE: first * second}
    return outputs[topology.activation].reshape(len(clamped), -1)


def _at_accumulators(topology: Topology, accumulators: Array, at_inputs: Array) -> Array:
    at_inputs = at_inputs.reshape(len(accumulators), 2, -1)
    if topology.activation is not Activation.PAIRWISE:
        return at_inputs * CURVES[topology.activation].slope(accumulators)
    first, second = np.split(accumulators.clip(0, 1), 2, axis=2)
    return np.concatenate([at_inputs * second, at_inputs * first], axis=2) * gate(accumulators)


def round_away(values: Array) -> Array:
    values = np.asarray(values, np.float64)
    return np.sign(values) * np.floor(np.abs(values) + 0.5)


def folded(topology: Topology, weights: Tensors) -> dict[str, Array]:
    """The tensors that the engine has, with the factorizer added to the rows of every bucket."""
    tensors = {tensor.name: weights[tensor.name] for tensor in topology.packed_tensors}
    ft = topology.table_layers[0]
    if ft.factorizer and topology.ft.is_factorized:
        by_bucket = weights[ft.weights.name].reshape(topology.ft.buckets, -1, topology.width)
        tensors[ft.weights.name] = (by_bucket + weights[ft.factorizer.name]).reshape(ft.weights.shape)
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


def _lists(topology: Topology, examples: Examples) -> Iterator[tuple[Tensor, list[Array]]]:
    """Each table's weights, and the rows that each perspective has in them."""
    for layer in topology.table_layers:
        lists = examples.features if layer.biases else threats(topology, examples.features)
        yield layer.weights, [rows[rows < layer.weights.shape[1]] for rows in np.concatenate(lists)]


def accumulate(topology: Topology, tensors: Tensors, examples: Examples) -> Array:
    """[position][side][column]"""
    sums = _of_layer(tensors, topology.table_layers[0])[1][0]
    for weights, lists in _lists(topology, examples):
        sums = sums + np.array([tensors[weights.name][0, rows].sum(0) for rows in lists])
    return sums.reshape(-1, 2, topology.width)


def weighted_sums(inputs: Array, weights: Array, variants: Array) -> Array:
    """Of a dense layer, without its biases."""
    sums = np.zeros((len(inputs), weights.shape[2]), np.result_type(inputs, weights))
    for variant, own in enumerate(weights):
        sums[variants == variant] = inputs[variants == variant] @ own
    return sums


class Forward(NamedTuple):
    topology: Topology
    tensors: Tensors  # as the pass saw them
    accumulators: Array
    inputs: list[Array]  # of each dense layer
    sums: list[Array]  # of each dense layer, with its biases

    @property
    def logits(self) -> Array:
        return self.sums[-1][:, 0]

    @property
    def scores(self) -> Array:
        return 1 / (1 + np.exp(-self.logits))


def forward(model: Model, examples: Examples, quantized: bool = True) -> Forward:
    """As in training, or without `quantized` on the float weights in any case."""
    topology = model.architecture.topology
    if quantized and topology.is_rounded:
        whole = integers(model)
        tensors = {t.name: whole[t.name] / t.quantization.scale for t in topology.packed_tensors}
        accumulators = accumulate(topology, whole, examples) / topology.ft.weights.scale  # whole sums keep gates exact
    else:
        tensors = folded(topology, {name: array.astype(np.float64) for name, array in model.weights.items()})
        accumulators = accumulate(topology, tensors, examples)
    values, inputs, sums = activated(topology, accumulators), [], []
    for dense, layer in zip(topology.dense, topology.dense_layers, strict=True):
        weights, biases = _of_layer(tensors, layer)
        inputs.append(values)
        sums.append(weighted_sums(values, weights, examples.variants) + biases[examples.variants, 0])
        values = CURVES[dense.activation].value(sums[-1])
    return Forward(topology, tensors, accumulators, inputs, sums)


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


def backward(passed: Forward, examples: Examples, kind: Loss = USUAL.loss) -> Backward:
    topology, power, (errors, slopes) = passed.topology, float(kind[0]), misses(passed, examples, kind)
    gradients = {tensor.name: np.zeros(tensor.shape) for tensor in topology.tensors}
    at_outputs = (power * np.sign(errors) * np.abs(errors) ** (power - 1) * slopes)[:, None]
    layers = zip(topology.dense, topology.dense_layers, passed.inputs, passed.sums, strict=True)
    for dense, layer, inputs, sums in reversed(list(layers)):
        deltas, at_outputs = at_outputs * CURVES[dense.activation].slope(sums), np.zeros(inputs.shape)
        weight_gradient, bias_gradient = _of_layer(gradients, layer)
        for variant, weights in enumerate(passed.tensors[layer.weights.name]):
            own = examples.variants == variant
            weight_gradient[variant], bias_gradient[variant] = inputs[own].T @ deltas[own], deltas[own].sum(0)
            at_outputs[own] = deltas[own] @ weights.T

    at_columns = _at_accumulators(topology, passed.accumulators, at_outputs)
    ft = topology.table_layers[0]
    weight_gradient, bias_gradient = _of_layer(gradients, ft)
    for table, lists in _lists(topology, examples):
        for rows, columns in zip(lists, np.concatenate(at_columns), strict=True):
            gradients[table.name][0, rows] += columns
    bias_gradient[:] = at_columns.sum((0, 1))
    if ft.factorizer and topology.ft.is_factorized:
        gradients[ft.factorizer.name][0] = weight_gradient.reshape(topology.ft.buckets, -1, topology.width).sum(0)
    return Backward(gradients, deltas)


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
    """Of one layer. Returns its weights and both moments."""
    topology, (beta1, beta2), rule = model.architecture.topology, recipe.betas, recipe.rule.name
    t, after = model.steps[layer.name] + 1, list[dict[str, Array]]([{}, {}, {}])
    count = 1 if rule == "adamw" else batch_size  # bullet's rules see the mean loss, and the moments are of the sum
    for tensor in layer.tensors:
        name, decays = tensor.name, layer is topology.layers[0] and tensor is not layer.biases
        weights, first, second = (arrays[name].astype(np.float64) for arrays in model.floats)
        if tensor is not layer.factorizer or topology.ft.is_factorized:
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
        for arrays, array in zip(after, (weights, first, second), strict=True):
            arrays[name] = array
    return after


def _float_head(net: PackedNet, sums: Array, variants: Array) -> Array:
    """In float32, where each sum is a chain of fused multiply-adds in the order of its inputs."""

    def fused(a: Array, b: Array, c: Array) -> Array:
        return (a.astype(np.float64) * b + c).astype(np.float32)

    topology = net.architecture.topology
    unit = np.array(topology.l1_sum_unit, np.float32)
    values = fused(sums.astype(np.float32), unit, net.of_layer(topology.dense_layers[0])[1][variants, 0])
    for before, layer in zip(topology.dense, topology.dense_layers[1:], strict=False):
        inputs, (weights, biases) = CURVES[before.activation].value(values), net.of_layer(layer)
        values = biases[variants, 0]
        for k in range(inputs.shape[1]):
            values = fused(inputs[:, k, None], weights[variants, k], values)
    return round_away(values[:, 0].clip(-2047, 2047) * topology.output_scale).astype(np.int64)


def engine(net: PackedNet, examples: Examples) -> Array:
    """The engine's raw outputs."""
    topology, variants = net.architecture.topology, examples.variants
    tensors = {name: array.astype(np.int64) for name, array in net.tensors.items() if array.dtype.kind == "i"}
    accumulators = accumulate(topology, tensors, examples).astype(np.int16).astype(np.int64)
    values = activated(topology, accumulators, round(topology.ft.weights.scale))
    if topology.has_float_head or len(topology.dense) == 1:
        l1 = topology.dense_layers[0]
        sums = weighted_sums(values, tensors[l1.weights.name], variants).astype(np.int32).astype(np.int64)
        if topology.has_float_head:
            return _float_head(net, sums, variants)
        return np.trunc(sums[:, 0] / topology.l1_divisor).astype(np.int64) + _of_layer(tensors, l1)[1][variants, 0, 0]
    values //= topology.l1_divisor
    for number, (dense, layer) in enumerate(zip(topology.dense, topology.dense_layers, strict=True), 1):
        weights, biases = _of_layer(tensors, layer)
        values = weighted_sums(values, weights, variants) + biases[variants, 0]
        if number < len(topology.dense):
            one = round(topology.dense[number].input_scale)
            values = CURVES[dense.activation].as_engine(values // round(dense.weights.scale), one)
    return values[:, 0]


def stacked(tensors: Tensors, layer: Layer) -> Array:
    """All of a layer's values in one row, for comparing."""
    return np.concatenate([tensors[tensor.name].ravel() for tensor in layer.tensors if tensor.name in tensors])


def relative_error(found: Array | float, expected: Array | float) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def worst(errors: Iterable[float]) -> float:
    """Python's `max` would pass over a NaN, unless it came first."""
    return float(np.max([0.0, *errors]))
