"""The first weights of a grown net. Its new neurons are alive and unheard: they compute, and nothing reads them yet."""

from dataclasses import replace

import numpy as np

from cudatrainer.nets.growth import Growth, Places
from cudatrainer.nets.model import EXTRAS, FloatArray, Model
from kernels.spec import BUCKET_ROWS, Tensor

COLUMN_SPREAD = 0.05  # so that about a quarter of the new pairs pass a shift
UNIT_BIAS = 0.25  # with half the usual spread of weights, it keeps a new unit open in most positions
UNDER_HALF_A_STEP, AT_THE_EDGE = 0.49999, 0.1


def _folded(model: Model, growth: Growth) -> Model:
    """A factorizer that the new net lacks, or whose squares it sees otherwise, goes into the weights that share it."""
    topology, weights = model.architecture.topology, dict(model.weights)
    kept = {tensor.name for tensor in growth.new.topology.tensors}
    for shared in (
        each for each in topology.tensors if "factorizer" in each.name and each not in topology.idle_tensors
    ):
        name = shared.name.replace(" factorizer", "").replace("factorizer", "FT weights")
        if shared.name not in kept or (growth.flips and name.startswith("FT")):
            by_bucket = weights[name].reshape(-1, *shared.shape[1:]) + weights[shared.name]
            weights[name], weights[shared.name] = by_bucket.reshape(weights[name].shape), 0 * weights[shared.name]
    return replace(model, weights=weights)


def _others(places: Places, count: int) -> Places:
    return np.setdiff1d(np.arange(count), places)


def _drawn(random: np.random.Generator, shape: tuple[int, ...], spread: float, tensor: Tensor) -> FloatArray:
    return (spread * random.standard_normal(shape, np.float32)).clip(
        -tensor.quantization.clip, tensor.quantization.clip
    )


def _unheard(random: np.random.Generator, shape: tuple[int, ...], tensor: Tensor) -> np.ndarray:
    """Weights that round to zero.

    Rounded passes send no gradient back through those. From zero itself they would take many steps to be heard, and
    then all at once. So they lie anywhere between two steps, as trained ones do, and some at the very edge.
    """
    steps = random.uniform(-0.5, 0.5, shape) / (1 - AT_THE_EDGE)
    return steps.clip(-UNDER_HALF_A_STEP, UNDER_HALF_A_STEP) / tensor.quantization.scale


def grown(model: Model, growth: Growth, seed: int) -> Model:
    """With the Adam state of its old parts."""
    result = _folded(model.without(*EXTRAS), growth).changed(growth.new, growth.placed)
    topology, random = growth.new.topology, np.random.default_rng([seed, growth.new.width, 2])
    ft, columns = topology.table_layers[0], _others(growth.columns, topology.width)
    # All king buckets start alike, since a rare one would keep its noise for long.
    tensor = ft.factorizer if ft.factorizer and topology.ft.is_factorized else ft.weights
    by_bucket = result.weights[tensor.name].reshape(-1, BUCKET_ROWS, topology.width)
    by_bucket[..., columns] = _drawn(random, (BUCKET_ROWS, len(columns)), COLUMN_SPREAD, tensor)
    for layer, old_inputs, old_outputs in zip(topology.dense_layers, growth.inputs, growth.outputs, strict=True):
        weights, biases = (result.weights[t.name] for t in layer.tensors)
        buckets, inputs, outputs = layer.weights.shape
        new_inputs, new_outputs = _others(old_inputs, inputs), _others(old_outputs, outputs)
        if topology.is_rounded and not layer.weights.quantization.is_float:
            weights[:, new_inputs] = _unheard(random, (buckets, len(new_inputs), outputs), layer.weights)
        weights[..., new_outputs] = _drawn(random, (inputs, len(new_outputs)), (2 * inputs) ** -0.5, layer.weights)
        biases[..., new_outputs] = min(UNIT_BIAS, layer.tensors[-1].quantization.clip)
    return result
