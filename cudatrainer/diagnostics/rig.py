"""A network with fixed batches and no run around it, and made-up inputs that reach every branch of the kernels."""

import itertools
from collections.abc import Sequence

import numpy as np

from cudatrainer.dataset.batches import arrange
from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, PinnedBatch
from cudatrainer.initialization import random_model
from cudatrainer.model import Floats, Model, shape_of
from cudatrainer.network import Network, Optimizer, Totals
from kernels.common import BUCKET_ROWS, MAX_PIECES, OWN_KING_ROWS, Shape


class Rig:
    def __init__(self, device: Device, model: Model, batches: Sequence[Examples], trains_ft: bool = True) -> None:
        shape, size = shape_of(model), len(batches[0].targets)
        self.network = Network(device, shape, size, Optimizer(trains_ft=trains_ft))
        self.network.load(model)
        self.batches = [PinnedBatch(device, shape, size) for _ in batches]
        self.places = [arrange(examples, batch) for examples, batch in zip(batches, self.batches, strict=True)]
        self._upcoming = itertools.cycle(self.batches)

    def enqueue(self, steps: int, rate: float = 1e-4) -> None:
        """Takes the batches in turn."""
        for _ in range(steps):
            self.network.train(next(self._upcoming), rate)

    def train(self, steps: int, rate: float = 1e-4) -> Totals:
        """A whole iteration, from the first batch on."""
        self._upcoming = itertools.cycle(self.batches)
        self.enqueue(steps, rate)
        return self.network.finish()

    def first_gradients(self) -> list[Floats]:
        """One step from zero moments leaves them in the first moments."""
        return [layer.first_moments / np.float32(1 - Optimizer().betas[0]) for layer in self.network.read_model()]


def lively_model(shape: Shape, seed: int = 1) -> Model:
    """Unlike a new net, it has biases, a factorizer and unequal variants, and its gates are open, shut and full."""
    model, random = random_model(shape, seed, ft_deviation=0.1), np.random.default_rng(seed)
    model.ft.weights[0, shape.inputs :] += random.normal(0.01, 0.04, (BUCKET_ROWS + 1, shape.width))
    model.ft.weights[0, -1] += 0.2
    for layer in model[1:]:
        layer.weights += random.normal(0, layer.weights.std(), layer.weights.shape)
        layer.weights[:, -1] += 0.3
        layer.weights.clip(-1.9, 1.9, out=layer.weights)
    return model


def random_examples(shape: Shape, count: int, seed: int = 1) -> Examples:
    """Lists of every length. As in real games, a few buckets, variants and rows take most of the entries."""
    random = np.random.default_rng(seed)

    def skewed(choices: int, size: int | tuple[int, ...]) -> np.ndarray:
        return (random.random(size) ** 3 * choices).astype(np.int64)

    buckets = skewed(shape.buckets, (count, 2))
    others = np.setdiff1d(np.arange(BUCKET_ROWS), OWN_KING_ROWS + np.arange(64))
    rows = others[np.argsort(random.random((count, 2, len(others))) * np.arange(1, len(others) + 1))[..., :MAX_PIECES]]
    rows[..., 0] = OWN_KING_ROWS + buckets // 4 * 8 + buckets % 4
    is_present = np.arange(MAX_PIECES) < random.integers(2, MAX_PIECES + 1, (count, 1, 1))
    features = np.where(is_present, BUCKET_ROWS * buckets[..., None] + rows, shape.padding)
    variants = skewed(shape.variants, count).astype(np.uint8)
    return Examples(features.astype(np.uint16), variants, random.random(count, np.float32))
