"""A network with fixed batches and no run around it, and made-up inputs that reach every branch of the kernels."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cudatrainer.board.records import BLACK, KING, KNIGHT, PAWN, RECORD, UNKNOWN, Records, as_words
from cudatrainer.dataset.batches import arrange, arrange_boards
from cudatrainer.dataset.features import Examples, Labelling, make_examples
from cudatrainer.device.base import Device, Pinned, PinnedBatch, PinnedBurst
from cudatrainer.flat_network import network_type
from cudatrainer.nets.architecture import Architecture, by_material
from cudatrainer.nets.initialization import random_model
from cudatrainer.nets.model import FloatTensors, Model
from cudatrainer.nets.presets import DEFAULT_PRESET
from cudatrainer.network import StepTotals
from cudatrainer.optimizers import USUAL, OptimizerSettings
from kernels.spec import BUCKET_ROWS, MAX_PIECES, OWN_KING_ROWS


class Harness:
    def __init__(
        self, device: Device, model: Model, batches: Sequence[Examples], optimizer: OptimizerSettings = USUAL
    ) -> None:
        architecture, size = model.architecture, len(batches[0].targets)
        self.network = network_type(architecture)(device, architecture, size, optimizer)
        self.optimizer = optimizer
        self.network.load(model)
        self.batches = [PinnedBatch(device, architecture.topology, size) for _ in batches]
        self.places = [arrange(each, architecture, batch) for each, batch in zip(batches, self.batches, strict=True)]
        self._upcoming = itertools.cycle(self.batches)
        self.bursts = [
            PinnedBurst(device, architecture.topology, size) for _ in range(2 * architecture.topology.is_flat)
        ]
        for burst in self.bursts:
            for batch, examples in zip(burst.batches, itertools.cycle(batches)):
                arrange_boards(examples.boards, batch)

    def enqueue(self, steps: int, rate: float = 1e-4) -> None:
        """Takes the batches in turn. A flat net's bursts each begin with the first."""
        while steps:
            pinned: Pinned = next(self._upcoming)
            if self.bursts:
                self.bursts.reverse()
                pinned = self.bursts[0]
                pinned.steps = min(steps, len(pinned.batches))
            self.network.train(pinned, rate)
            steps -= pinned.steps

    def train(self, steps: int, rate: float = 1e-4) -> StepTotals:
        """A whole iteration, from the first batch on."""
        self._upcoming = itertools.cycle(self.batches)
        self.enqueue(steps, rate)
        return self.network.finish()

    def first_gradients(self) -> FloatTensors:
        """One step from zero moments leaves them in the first moments."""
        gain = np.float32(1 - self.optimizer.betas[0])
        return {name: moments / gain for name, moments in self.network.read_model().first_moments.items()}


def small_architecture(
    width: int, buckets: int, output_buckets: int, like: Architecture = DEFAULT_PRESET
) -> Architecture:
    """An architecture with other counts. Its buckets have several king squares each."""
    in_own_order = tuple(replace(field, row_order=None) for field in like.layout.shared)  # any other needs its map
    return replace(
        like,
        layout=replace(like.layout, shared=in_own_order),
        name=f"{buckets} buckets and {output_buckets} variants",
        pieces=replace(like.pieces, king_map=tuple(square % buckets for square in range(32))),
        width=width,
        output_bucket_table=by_material(lambda pieces, has_queen: pieces % output_buckets),
    )


def lively_model(architecture: Architecture, seed: int = 1) -> Model:
    """Unlike a new net, it has biases, a factorizer and unequal output buckets, and open, shut and full gates."""
    usual_spreads = replace(architecture, initial_deviations=(None,) * len(architecture.initial_deviations))
    model = replace(random_model(usual_spreads, seed, ft_deviation=0.1), architecture=architecture)
    random = np.random.default_rng(seed)
    _, *others = (model.weights[tensor.name] for tensor in architecture.topology.table_layers[0].tensors)
    for values, mean in zip(others, (0.01, 0.21) if architecture.pieces.factorizer else (0.31,), strict=True):
        values += random.normal(mean, 0.04, values.shape)
    for layer in architecture.topology.table_layers[1:]:
        values, clip = model.weights[layer.weights.name], layer.weights.quantization.clip
        (10 * values).clip(-clip, clip, out=values)
    for layer in architecture.topology.dense_layers:
        deviation = model.weights[layer.weights.name].std()
        for tensor in layer.tensors:
            values, clip = model.weights[tensor.name], min(1.9, tensor.quantization.clip)
            values += random.normal(0.3 if tensor is layer.biases else 0, deviation, tensor.shape)
            values.clip(-clip, clip, out=values)
        shared = architecture.topology.factorizer_of(layer)
        for own, tensor in zip(layer.tensors, shared.tensors if shared else (), strict=False):
            model.weights[tensor.name] += (model.weights[own.name][:1] / 4).clip(
                -tensor.quantization.clip, tensor.quantization.clip
            )
            model.weights[own.name] *= 0.75
    for tensor in (tensor for tensor in architecture.topology.tensors if tensor.name.endswith(" psqt")):
        values, clip = model.weights[tensor.name], tensor.quantization.clip / 2
        (values / 20 + random.normal(0, 0.02, tensor.shape)).clip(-clip, clip, out=values)
    return model


def _random_records(count: int, random: np.random.Generator) -> Records:
    """Boards with any number of pieces, some without pawns, and with a score for a target."""
    records, pieces = np.zeros(count, RECORD), random.integers(2, MAX_PIECES + 1, (count, 1))
    is_occupied = random.random((count, 64)).argsort(axis=1) < pieces
    records["occupied"] = np.packbits(is_occupied, axis=1, bitorder="little").view("<u8")[:, 0]
    is_present, shape = np.arange(MAX_PIECES) < pieces, (count, MAX_PIECES)
    kinds = random.integers(random.integers(PAWN, KNIGHT + 1, (count, 1)), KING, shape)
    codes = is_present * (kinds + BLACK * random.integers(2, size=shape))
    kings = np.where(is_present, random.random(shape), 1).argsort(axis=1)[:, :2]
    np.put_along_axis(codes, kings, np.array([KING, BLACK + KING]), axis=1)
    records["pieces"] = codes[:, ::2] | codes[:, 1::2] << 4
    records["side_and_clock"], records["score"] = random.integers(2, size=count), random.integers(-900, 900, count)
    records["result"] = records["tablebase"] = UNKNOWN
    return as_words(records)


def random_examples(architecture: Architecture, count: int, seed: int = 1) -> Examples:
    """Lists of every length. As in real games, a few buckets, output buckets and rows take most of the entries."""
    random, topology = np.random.default_rng(seed), architecture.topology
    if topology.is_flat or topology.has_lists:  # its device needs real boards
        return make_examples(_random_records(count, random), architecture, Labelling(symmetries=True, key=seed))

    def skewed(choices: int, size: int | tuple[int, ...]) -> np.ndarray:
        return (random.random(size) ** 3 * choices).astype(np.int64)

    kings = [(bucket, square) for bucket, squares in enumerate(topology.ft.king_squares) for square in squares]
    buckets, king_squares = np.moveaxis(np.array(kings)[skewed(len(kings), (count, 2))], 2, 0)
    others = np.setdiff1d(np.arange(BUCKET_ROWS), OWN_KING_ROWS + np.arange(64))
    rows = others[np.argsort(random.random((count, 2, len(others))) * np.arange(1, len(others) + 1))[..., :MAX_PIECES]]
    rows[..., 0] = OWN_KING_ROWS + king_squares
    is_present = np.arange(MAX_PIECES) < random.integers(2, MAX_PIECES + 1, (count, 1, 1))
    features = np.where(is_present, BUCKET_ROWS * buckets[..., None] + rows, topology.ft.padding)
    output_buckets = skewed(topology.output_buckets, count).astype(np.uint8)
    return Examples(features.astype(np.uint16), output_buckets, random.random(count, np.float32))
