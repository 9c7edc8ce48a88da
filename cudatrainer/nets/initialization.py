"""Random weights: for a new network, and for the dead neurons of an old one."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import FloatArray, Model, Stored, stored_form
from kernels.spec import Layer, Tensor, Topology


def _draw(random: np.random.Generator, shape: tuple[int, ...], deviation: float, tensor: Tensor) -> FloatArray:
    values = random.standard_normal(shape, np.float32)
    values *= deviation
    return values.clip(-tensor.quantization.clip, tensor.quantization.clip, out=values)


def initial_deviations(architecture: Architecture) -> list[float]:
    """Of each layer's weights."""
    layers = zip(architecture.topology.layers, architecture.initial_deviations, strict=True)
    return [deviation or math.sqrt(2 / layer.weights.shape[1]) for layer, deviation in layers]


def random_model(
    architecture: Architecture,
    seed: int,
    ft_deviation: float,
    factorizer_deviation: float = 0,
    ti_deviation: float | None = None,
) -> Model:
    """The biases start from zero."""
    model, deviations = Model.untrained(architecture, {}), [ft_deviation, *initial_deviations(architecture)[1:]]
    if ti_deviation is not None and architecture.topology.has_threats:
        deviations[1] = ti_deviation
    for number, (layer, deviation) in enumerate(zip(architecture.topology.layers, deviations, strict=True)):
        shape = layer.weights.shape[1:] if architecture.variants_start_equal else layer.weights.shape
        random = np.random.default_rng([seed, number])
        model.weights[layer.weights.name][:] = _draw(random, shape, deviation, layer.weights)
        if layer.factorizer and factorizer_deviation:
            shared = layer.factorizer
            model.weights[shared.name][:] = _draw(random, shared.shape, factorizer_deviation, shared)
    return model


def hidden_layers(topology: Topology) -> Iterator[tuple[Layer, Layer]]:
    """Each dense layer but the last, with the one after it."""
    return itertools.pairwise(topology.dense_layers)


def dead_neurons(weights: Stored, biases: Stored, outgoing: Stored) -> NDArray[np.bool_]:
    """[variant][neuron] of a hidden layer, from its packed integers and the weights of the layer after it."""
    never_fires = ~weights.any(axis=1) & (biases[:, 0] <= 0)
    return never_fires | ~outgoing.any(axis=2)


def revive_dead_neurons(model: Model, seed: int) -> dict[str, int]:
    """Redraws the dead neurons of each hidden layer in turn, in place. Returns how many each had."""
    topology, counts = model.architecture.topology, {}
    for layer, following in hidden_layers(topology):
        random = np.random.default_rng([seed, topology.layers.index(layer), 1])
        tensors = *layer.tensors, following.weights
        weights, biases, next_weights = (model.weights[tensor.name] for tensor in tensors)
        _, inputs, neurons = layer.weights.shape
        dead = np.argwhere(dead_neurons(*(stored_form(model.weights[t.name], t.quantization) for t in tensors)))
        for variant, neuron in dead:
            weights[variant, :, neuron] = _draw(random, (inputs,), math.sqrt(2 / inputs), layer.weights)
            biases[variant, 0, neuron] = 0
            outgoing = next_weights[variant, neuron]
            outgoing[:] = 0
            while (silent := stored_form(outgoing, following.weights.quantization) == 0).any():
                outgoing[silent] = _draw(random, (int(silent.sum()),), math.sqrt(2 / neurons), following.weights)
        counts[layer.name] = len(dead)
    return counts
