"""Random weights: for a new network, and for the dead neurons of an old one."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import FloatArray, Integers, Model, quantize
from kernels.spec import Layer, Tensor, Topology


def _draw(random: np.random.Generator, shape: tuple[int, ...], deviation: float, tensor: Tensor) -> FloatArray:
    values = random.standard_normal(shape, np.float32)
    values *= deviation
    return values.clip(-tensor.quantization.clip, tensor.quantization.clip, out=values)


def random_model(architecture: Architecture, seed: int, ft_deviation: float) -> Model:
    """All variants start from one draw, and the biases and the factorizer from zero."""
    model, topology = Model.untrained(architecture, {}), architecture.topology
    for number, layer in enumerate(topology.layers):
        _, inputs, outputs = layer.weights.shape
        deviation = ft_deviation if layer in topology.table_layers else math.sqrt(2 / inputs)
        random = np.random.default_rng([seed, number])
        model.weights[layer.weights.name][:] = _draw(random, (inputs, outputs), deviation, layer.weights)
    return model


def hidden_layers(topology: Topology) -> Iterator[tuple[Layer, Layer]]:
    """Each dense layer but the last, with the one after it."""
    return itertools.pairwise(topology.dense_layers)


def dead_neurons(weights: Integers, biases: Integers, outgoing: Integers) -> NDArray[np.bool_]:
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
        dead = np.argwhere(dead_neurons(*(quantize(model.weights[t.name], t.quantization.scale) for t in tensors)))
        for variant, neuron in dead:
            weights[variant, :, neuron] = _draw(random, (inputs,), math.sqrt(2 / inputs), layer.weights)
            biases[variant, 0, neuron] = 0
            outgoing = next_weights[variant, neuron]
            outgoing[:] = 0
            while (silent := quantize(outgoing, following.weights.quantization.scale) == 0).any():
                outgoing[silent] = _draw(random, (int(silent.sum()),), math.sqrt(2 / neurons), following.weights)
        counts[layer.name] = len(dead)
    return counts
