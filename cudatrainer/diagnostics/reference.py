"""The network in plain float64 NumPy, written from the specification and sharing no code with the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer.dataset.features import Examples
from cudatrainer.model import LayerState

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = Sequence[Array]  # one for each layer

A = 255 * 255 / 512
WEIGHT_SCALES = (255, 64, 64, 262144 / A)
BIAS_SCALES = (255, 64 * A, 64 * A, 262144)
WEIGHT_CLIPS = (6, 127 / 64, 127 / 64, 32767 * A / 262144)
BIAS_CLIPS = (6, 64, 64, 64)


def round_away(values: Array) -> Array:
    values = np.asarray(values, np.float64)
    return np.sign(values) * np.floor(np.abs(values) + 0.5)


def by_row(layer: Array, weights: float, biases: float) -> Array:
    return np.array([weights] * (layer.shape[1] - 1) + [biases])[:, None]


def folded(weights: Arrays) -> list[Array]:
    """The layers, with the factorizer added to FT's bucket rows."""
    ft = weights[0][0]
    buckets = ft[:-769].reshape(-1, 768, ft.shape[1]) + ft[-769:-1]
    return [np.concatenate([buckets.reshape(-1, ft.shape[1]), ft[-1:]])[None], *weights[1:]]


def integers(weights: Arrays) -> list[Array]:
    """The packed net. The files hold float32, so that is what is multiplied."""
    return [
        round_away(layer * by_row(layer, *scales).astype(np.float32))
        for layer, *scales in zip(folded(weights), WEIGHT_SCALES, BIAS_SCALES, strict=True)
    ]


def accumulate(table: Array, features: Array) -> Array:
    inputs = len(table) - 1
    return np.array([[table[row[row < inputs]].sum(0) + table[-1] for row in pair] for pair in features])


def dense(inputs: Array, layer: Array, variants: Array) -> Array:
    outputs = np.zeros((len(inputs), layer.shape[2]), np.result_type(inputs, layer))
    for variant, weights in enumerate(layer):
        outputs[variants == variant] = inputs[variants == variant] @ weights[:-1] + weights[-1]
    return outputs


class Activations(NamedTuple):
    layers: list[Array]
    accumulators: Array
    x: Array
    h1: Array
    h2: Array
    logits: Array
    scores: Array


def forward(weights: Arrays, examples: Examples, quantized: bool = True) -> Activations:
    if quantized:
        whole = integers(weights)
        scales = zip(whole, WEIGHT_SCALES, BIAS_SCALES, strict=True)
        layers = [layer / by_row(layer, *scale) for layer, *scale in scales]
        accumulators = accumulate(whole[0][0], examples.features) / 255  # whole sums keep the gates exact
    else:
        layers = folded([layer.astype(np.float64) for layer in weights])
        accumulators = accumulate(layers[0][0], examples.features)
    first, second = np.split(accumulators.clip(0, 1), 2, axis=2)
    x = (first * second).reshape(len(first), -1)
    h1 = dense(x, layers[1], examples.variants).clip(0, 1)
    h2 = dense(h1, layers[2], examples.variants).clip(0, 1)
    logits = dense(h2, layers[3], examples.variants)[:, 0]
    return Activations(layers, accumulators, x, h1, h2, logits, 1 / (1 + np.exp(-logits)))


def loss(weights: Arrays, examples: Examples, quantized: bool = True) -> float:
    return np.sum((forward(weights, examples, quantized).scores - examples.targets) ** 2)


def gate(values: Array) -> Array:
    return (values > 0) & (values < 1)


def dense_backward(inputs: Array, layer: Array, variants: Array, errors: Array) -> tuple[Array, Array]:
    """The layer's gradient and its inputs' errors."""
    gradient, input_errors = np.zeros(layer.shape), np.zeros(inputs.shape)
    for variant, weights in enumerate(layer):
        rows = variants == variant
        gradient[variant] = np.vstack([inputs[rows].T @ errors[rows], errors[rows].sum(0)])
        input_errors[rows] = errors[rows] @ weights[:-1].T
    return gradient, input_errors


class Backward(NamedTuple):
    gradients: list[Array]  # of the summed squared error, shaped like the masters
    l1_errors: Array


def backward(activations: Activations, examples: Examples) -> Backward:
    layers, accumulators, x, h1, h2, _, scores = activations
    errors = (2 * (scores - examples.targets) * scores * (1 - scores))[:, None]
    l3, errors = dense_backward(h2, layers[3], examples.variants, errors)
    l2, errors = dense_backward(h1, layers[2], examples.variants, errors * gate(h2))
    l1_errors = errors * gate(h1)
    l1, errors = dense_backward(x, layers[1], examples.variants, l1_errors)

    first, second = np.split(accumulators.clip(0, 1), 2, axis=2)
    errors = errors.reshape(first.shape)
    errors = np.concatenate([errors * second, errors * first], axis=2) * gate(accumulators)
    inputs = layers[0].shape[1] - 1
    ft = np.zeros((inputs + 769, accumulators.shape[2]))
    for row, error in zip(examples.features.reshape(-1, 32), errors.reshape(-1, ft.shape[1]), strict=True):
        ft[row[row < inputs]] += error
    ft[inputs:-1] = ft[:inputs].reshape(-1, 768, ft.shape[1]).sum(0)
    ft[-1] = errors.sum((0, 1))
    return Backward([ft[None], l1, l2, l3], l1_errors)


def adamw(
    number: int,
    state: LayerState,
    gradient: Array,
    rate: float,
    decay: float = 0.0,
    betas: Sequence[float] = (0.9, 0.999),
) -> tuple[Array, Array, Array]:
    """One step of layer `number`. Returns its weights and both moments."""
    weights, first, second = (array.astype(np.float64) for array in state.arrays)
    t = state.steps + 1
    first = betas[0] * first + (1 - betas[0]) * gradient
    second = betas[1] * second + (1 - betas[1]) * gradient**2
    move = first / (1 - betas[0] ** t) / (np.sqrt(second / (1 - betas[1] ** t)) + 1e-8)
    clips = by_row(weights, WEIGHT_CLIPS[number], BIAS_CLIPS[number]).astype(np.float64)
    if number == 0:
        clips[-769:-1] = 0.99
    weights = weights - rate * move - rate * by_row(weights, decay, 0) * weights
    return weights.clip(-clips, clips), first, second


def engine(net: Arrays, examples: Examples) -> Array:
    """The engine's raw outputs."""
    ft, l1, l2, l3 = (layer.astype(np.int64) for layer in net)
    accumulators = accumulate(ft[0], examples.features).astype(np.int16).astype(np.int64)
    first, second = np.split(accumulators.clip(0, 255), 2, axis=2)
    x = (first * second >> 9).reshape(len(first), -1)
    h1 = (dense(x, l1, examples.variants) >> 6).clip(0, 127)
    h2 = (dense(h1, l2, examples.variants) >> 6).clip(0, 127)
    return dense(h2, l3, examples.variants)[:, 0]


def relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
