"""Random weights: for a new network, and for the dead neurons of an old one."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import FloatArray, Model, Stored, stored_form
from kernels.spec import Tensor, Topology

MOST_DRAWS = 100
PIECE_LOGITS = np.array([126, 781, 825, 1276, 2538, 0]) / 600  # Stockfish's values, with which PSQT starts
UNIFORM_BOUND = math.sqrt(3)  # of a uniform distribution whose deviation is 1


def _draw(
    random: np.random.Generator, shape: tuple[int, ...], deviation: float, tensor: Tensor, is_uniform: bool = False
) -> FloatArray:
    values = random.random(shape, np.float32) if is_uniform else random.standard_normal(shape, np.float32)
    if is_uniform:
        values -= 0.5
    values *= 2 * UNIFORM_BOUND * deviation if is_uniform else deviation
    return values.clip(-tensor.quantization.clip, tensor.quantization.clip, out=values)


def initial_deviations(architecture: Architecture, is_uniform: bool = False) -> list[float]:
    """The spreads of the tables' and the dense layers' weights. nnue-pytorch's lie within 1 / sqrt(inputs)."""
    topology = architecture.topology
    if not is_uniform:
        layers = zip(topology.layers, architecture.initial_deviations, strict=False)
        return [deviation or math.sqrt(2 / layer.weights.shape[1]) for layer, deviation in layers]
    tables = [layer.weights for layer in topology.table_layers]
    rows = sum(part.shape[1] * part.shape[3] for part in architecture.layout.parts(topology) if part.tensor in tables)
    inputs = *(rows for _ in tables), *(layer.weights.shape[1] for layer in topology.dense_layers)
    return [1 / math.sqrt(count) / UNIFORM_BOUND for count in inputs]


def random_model(
    architecture: Architecture,
    seed: int,
    ft_deviation: float,
    factorizer_deviation: float = 0,
    listed_deviation: float | None = None,
    is_uniform: bool = False,
) -> Model:
    """The biases start from zero. A uniform start draws all but the last, and makes the output buckets equal."""
    model, topology = Model.untrained(architecture, {}), architecture.topology
    deviations = [ft_deviation, *initial_deviations(architecture, is_uniform)[1:]]
    if listed_deviation is not None:
        deviations[1 : len(topology.tables)] = [listed_deviation] * len(topology.input_sets)
    first_axis = int(architecture.output_buckets_start_equal or is_uniform)
    for number, (layer, deviation) in enumerate(zip(topology.layers, deviations, strict=False)):
        random, has_biases = np.random.default_rng([seed, number]), is_uniform and number < len(deviations) - 1
        for tensor in layer.packed_tensors[: 1 + has_biases]:
            model.weights[tensor.name][:] = _draw(random, tensor.shape[first_axis:], deviation, tensor, is_uniform)
        if (shared := layer.factorizer) and factorizer_deviation:
            model.weights[shared.name][:] = _draw(random, shared.shape, factorizer_deviation, shared, is_uniform)
    for tensor in (layer.weights for layer in topology.psqt_layers[:1]):
        by_row, clip = np.repeat([PIECE_LOGITS, -PIECE_LOGITS], 64), tensor.quantization.clip
        model.weights[tensor.name][:] = by_row.clip(-clip, clip)[:, None]
    return model


def _outgoing(topology: Topology, source: int, neuron: int) -> Iterator[tuple[Tensor, int, bool]]:
    """The rows of later weights that a neuron feeds, and whether it has each to itself."""
    for dense, layer in zip(topology.dense, topology.dense_layers, strict=True):
        for link in (link for link in dense.links if link.source == source):
            for offset in {neuron - link.first, neuron - link.first - link.gate} & set(range(link.length)):
                row = link.place + offset
                feeders = [each for each in dense.links if each.place <= row < each.place + each.length]
                yield layer.weights, row, len(feeders) == 1 and not link.gate


def dead_neurons(topology: Topology, source: int, packed: Mapping[str, Stored]) -> NDArray[np.bool_]:
    """[output bucket][neuron] of a dense layer. One that the output reads, or that nothing reads, does not count."""
    weights, biases = (packed[tensor.name] for tensor in topology.dense_layers[source].tensors)
    dead = ~weights.any(axis=1) & (biases[:, 0] <= 0)
    summed = {link.first + gate for link in topology.output if link.source == source for gate in (0, link.gate)}
    for neuron in range(dead.shape[1]):
        are_used = [packed[tensor.name][:, row].any(axis=1) for tensor, row, _ in _outgoing(topology, source, neuron)]
        dead[:, neuron] = dead[:, neuron] | ~np.any(are_used, axis=0) if are_used and neuron not in summed else False
    return dead


def _fold_dense_factorizers(model: Model) -> None:
    """No eval changes, and each output bucket's weights then stand by themselves."""
    topology = model.architecture.topology
    for layer in topology.dense_layers:
        factorizer = topology.factorizer_of(layer)
        for own, shared in zip(layer.tensors, factorizer.tensors if factorizer else (), strict=False):
            model.weights[own.name] += model.weights[shared.name]
            model.weights[shared.name][:] = 0


def revive_dead_neurons(model: Model, seed: int) -> dict[str, int]:
    """Redraws the dead neurons of each hidden layer in turn, in place. Returns how many each had."""
    topology, counts = model.architecture.topology, {}
    tensors = [tensor for layer in topology.dense_layers for tensor in layer.tensors]
    _fold_dense_factorizers(model)
    for source, layer in enumerate(topology.dense_layers[:-1]):
        random = np.random.default_rng([seed, topology.layers.index(layer), 1])
        (weights, biases), inputs = (model.weights[tensor.name] for tensor in layer.tensors), layer.weights.shape[1]
        packed = {tensor.name: stored_form(model.weights[tensor.name], tensor.quantization) for tensor in tensors}
        dead = np.argwhere(dead_neurons(topology, source, packed))
        for output_bucket, neuron in dead:
            weights[output_bucket, :, neuron] = _draw(random, (inputs,), math.sqrt(2 / inputs), layer.weights)
            biases[output_bucket, 0, neuron] = 0
            for tensor, row, is_alone in _outgoing(topology, source, neuron):
                outgoing, deviation = model.weights[tensor.name][output_bucket, row], math.sqrt(2 / tensor.shape[1])
                if is_alone or not packed[tensor.name][output_bucket, row].any():
                    _draw_audible(random, outgoing, deviation, tensor)
        counts[layer.name] = len(dead)
    return counts


def _draw_audible(random: np.random.Generator, row: FloatArray, deviation: float, tensor: Tensor) -> None:
    """None of the new weights rounds to zero, unless the tensor's scale or clip leaves little else."""
    row[:] = 0
    for _ in range(MOST_DRAWS):
        if (silent := stored_form(row, tensor.quantization) == 0).any():
            row[silent] = _draw(random, (int(silent.sum()),), deviation, tensor)
