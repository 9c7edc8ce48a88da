"""Random weights: for a new network, and for the dead neurons of an old one."""

import math

import numpy as np
from numpy.typing import NDArray

from cudatrainer.model import Floats, LayerState, Model, pack_layer, quantize
from kernels.common import SPECS, Layers, LayerSpec, Shape


def _draw(random: np.random.Generator, shape: tuple[int, ...], deviation: float, spec: LayerSpec) -> Floats:
    values = random.standard_normal(shape, np.float32)
    values *= deviation
    return values.clip(-spec.weight_clip, spec.weight_clip, out=values)


def random_model(shape: Shape, seed: int, ft_deviation: float) -> Model:
    layers = []
    for number, (spec, size) in enumerate(zip(SPECS, shape.layers, strict=True)):
        inputs = shape.inputs if spec == SPECS.ft else size[1] - 1
        deviation = ft_deviation if spec == SPECS.ft else math.sqrt(2 / inputs)
        weights = np.zeros(size, np.float32)
        weights[:, :inputs] = _draw(np.random.default_rng([seed, number]), (inputs, size[2]), deviation, spec)
        layers.append(LayerState.untrained(weights))
    return Layers(*layers)


def dead_neurons(packed: NDArray[np.int32], next_packed: NDArray[np.int32]) -> NDArray[np.bool_]:
    """[variant][neuron] of L1 or L2, from its packed integers and those of the layer after it."""
    never_fires = ~packed[:, :-1].any(axis=1) & (packed[:, -1] <= 0)
    return never_fires | ~next_packed[:, :-1].any(axis=2)


def revive_dead_neurons(model: Model, seed: int) -> list[int]:
    """Redraws the dead neurons of L1, then L2, in place. Returns how many each had."""
    counts = []
    for number in (1, 2):
        random = np.random.default_rng([seed, number, 1])
        spec, next_spec = SPECS[number], SPECS[number + 1]
        weights, next_weights = model[number].weights, model[number + 1].weights
        inputs, neurons = weights.shape[1] - 1, weights.shape[2]
        dead = np.argwhere(dead_neurons(pack_layer(spec, weights), pack_layer(next_spec, next_weights)))
        for variant, neuron in dead:
            weights[variant, :-1, neuron] = _draw(random, (inputs,), math.sqrt(2 / inputs), spec)
            weights[variant, -1, neuron] = 0
            outgoing = next_weights[variant, neuron]
            outgoing[:] = 0
            while (silent := quantize(outgoing, next_spec.weight_scale) == 0).any():
                outgoing[silent] = _draw(random, (int(silent.sum()),), math.sqrt(2 / neurons), next_spec)
        counts.append(len(dead))
    return counts
