"""The first weights of a grown net, whose new neurons must compute from the start and yet change no eval.

Float weights that read them begin at zero. But a rounded pass sends no gradient back through a weight until that has
crept half a step away, and any run may round. So before integer weights the new neurons begin as twins, with opposite
weights. Those cancel exactly, and they give the twins opposite gradients, which part them in the first step.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from cudatrainer.nets.growth import Growth, Places
from cudatrainer.nets.model import EXTRAS, FloatArray, Model
from kernels.spec import BUCKET_ROWS, Tensor, Topology

COLUMN_SPREAD = 0.05  # so that about a quarter of the new pairs pass a shift
UNIT_BIAS = 0.25  # with half the usual spread of weights, it keeps a new unit open in most positions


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


def _drawn(random: np.random.Generator, shape: tuple[int, ...], spread: float, tensor: Tensor) -> FloatArray:
    clip = tensor.quantization.clip
    return (spread * random.standard_normal(shape, np.float32)).clip(-clip, clip)


def _is_read_rounded(topology: Topology, reader: int) -> bool:
    return not topology.dense[reader].weights.is_float


def _families(old_places: Places, count: int, has_twins: bool) -> Places:
    """A number for each of a layer's neurons, which twins share. The old ones' are negative. An odd one makes three."""
    families, new = -1 - np.arange(count), np.setdiff1d(np.arange(count), old_places)
    ranks = np.arange(len(new))
    families[new] = np.minimum(ranks, max(len(new) - 2, 0)) // 2 if has_twins else ranks
    return families


def _origins(topology: Topology, reader: int, families: list[Places]) -> Iterator[Hashable]:
    """For each input of a layer, what it is made of. `families` are those of the accumulators and the layers after."""
    if not reader:
        yield from ((side, family) for side in range(topology.perspectives) for family in families[0])
    for place in range(topology.dense[reader].inputs if reader else 0):
        terms = ((link, link.first + place - link.place) for link in topology.dense[reader].links)
        yield tuple(
            (link, *families[1 + link.source][[output, output + link.gate]])
            for link, output in terms
            if link.first <= output < link.first + link.length
        )


def _cancelling(random: np.random.Generator, count: int, spread: float, tensor: Tensor) -> np.ndarray:
    """[output bucket][twin][output]: whole steps, none of them 0, that add up to nothing. One alone gets zeros."""
    scale, shape = tensor.quantization.scale, (tensor.shape[0], 1, tensor.shape[2])
    drawn = _drawn(random, shape, spread, tensor) * scale
    steps = np.copysign(np.abs(drawn).round().clip(1, max(tensor.quantization.clip * scale // 2, 1)), drawn)
    return steps * np.array([1] * (count - 1) + [1 - count])[:, None] / scale


def grown(model: Model, growth: Growth, seed: int) -> Model:
    """With the Adam state of its old parts."""
    result = _folded(model.without(*EXTRAS), growth).changed(growth.new, growth.placed)
    topology, random = growth.new.topology, np.random.default_rng([seed, growth.new.width, 2])
    families = [_families(np.arange(growth.old.topology.neurons), topology.neurons, _is_read_rounded(topology, 0))]
    # All king buckets start alike, since a rare one would keep its noise for long.
    ft, is_new = topology.table_layers[0], families[0] >= 0
    tensor = ft.factorizer if ft.factorizer and topology.ft.is_factorized else ft.weights
    by_neuron = result.weights[tensor.name].reshape(-1, BUCKET_ROWS, 1 + topology.is_paired, topology.neurons)
    by_neuron[..., is_new] = _drawn(random, by_neuron.shape[1:], COLUMN_SPREAD, tensor)[..., families[0][is_new]]

    for number, layer in enumerate(topology.dense_layers):
        (weights, biases), (_, inputs, outputs) = (result.weights[t.name] for t in layer.tensors), layer.weights.shape
        spread, alike, old_inputs = (2 * inputs) ** -0.5, defaultdict[Hashable, list[int]](list), growth.inputs[number]
        for place, origin in enumerate(_origins(topology, number, families)):
            alike[origin] += [place] * (place not in old_inputs)
        for twins in filter(None, alike.values()) if _is_read_rounded(topology, number) else ():
            weights[:, twins] = _cancelling(random, len(twins), spread, layer.weights)

        readers = (k for k, dense in enumerate(topology.dense) if any(link.source == number for link in dense.links))
        families.append(_families(growth.outputs[number], outputs, any(_is_read_rounded(topology, k) for k in readers)))
        is_new = families[-1] >= 0
        weights[..., is_new] = _drawn(random, (inputs, outputs), spread, layer.weights)[:, families[-1][is_new]]
        biases[..., is_new] = min(UNIT_BIAS, layer.tensors[-1].quantization.clip)
    return result
