"""Each kernel of a device against the float64 reference, through the code that training uses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.reference import Array, relative_error
from cudatrainer.diagnostics.rig import Rig, lively_model, random_examples
from cudatrainer.evaluation import ResidentPositions
from cudatrainer.model import Model, pack, pack_layer
from cudatrainer.network import Network, Optimizer
from cudatrainer.weights_storage import download
from kernels.common import FT_SCALE, L1_OUTPUTS, L1_SUM_UNIT, SPECS, Layers, Shape

GRADIENT_LIMIT = 1e-3
ROUNDING_LIMIT = 1e-5
RATE = 1e-3
WHOLE_STEPS = 3
GRADIENT_KERNELS = Layers("sum_ft_gradient", "sum_l1_gradient", "backpropagate_head", "backpropagate_head")


class Check(NamedTuple):
    kernel: str
    subject: str
    error: float  # relative L2, or with a limit of 0 the number of values that differ
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def _differing(found: Array, expected: Array) -> int:
    return int(np.count_nonzero(found != expected))


def _differing_state(first: Model, second: Model) -> int:
    """Bit for bit, so that even the sign of a zero counts."""
    arrays = (zip(a.arrays, b.arrays, strict=True) for a, b in zip(first, second, strict=True))
    return sum(_differing(a.view(np.uint32), b.view(np.uint32)) for layer in arrays for a, b in layer)


def _check_scoring(network: Network, model: Model, examples: Examples) -> Iterator[Check]:
    stream, count = network.fork(), len(examples.targets)
    positions = ResidentPositions.beside(network, examples, [count])
    raw = positions.evaluate(stream, network.mirrors)
    yield Check("score", "the engine's outputs", _differing(raw, reference.engine(pack(model), examples)), 0)
    logits = network.device.allocate(count, np.float32)
    positions.score_float(stream, network.weights, logits)
    expected = reference.forward([layer.weights for layer in model], examples, quantized=False).logits
    error = relative_error(download(stream, logits)[positions.order], expected)
    yield Check("sum_l1_float", "the unquantized outputs", error, ROUNDING_LIMIT)


def _check_passes(rig: Rig, model: Model, examples: Examples, gradients: list[Array]) -> Iterator[Check]:
    """Also hands back the device's own gradients."""
    expected = reference.forward([layer.weights for layer in model], examples)
    backward = reference.backward(expected, examples)
    loss, stream, work = rig.train(1, RATE).squared_error, rig.network.fork(), rig.network.work
    gradients += rig.first_gradients()

    # Each device orders the accumulators its own way. Their order is proven by the sums that follow.
    clamped = np.rint(expected.accumulators.clip(0, 1) * FT_SCALE).astype(np.uint8)
    histograms = (
        np.bincount(values.ravel(), minlength=256) for values in (download(stream, work.accumulators), clamped)
    )
    yield Check("accumulate", "the accumulators' histogram", _differing(*histograms), 0)
    sums, errors = (download(stream, b).reshape(-1, L1_OUTPUTS)[rig.places[0]] for b in (work.l1_sums, work.l1_errors))
    l1 = expected.layers[1]
    unbiased = reference.dense(expected.x, l1, examples.variants) - l1[examples.variants, -1]
    yield Check("sum_l1", "L1's sums", relative_error(sums * L1_SUM_UNIT, unbiased), ROUNDING_LIMIT)
    expected_loss = np.sum((expected.scores - examples.targets) ** 2)
    yield Check("backpropagate_head", "the loss", relative_error(loss, expected_loss), ROUNDING_LIMIT)
    yield Check("backpropagate_head", "L1's errors", relative_error(errors, backward.l1_errors), GRADIENT_LIMIT)
    for number in (3, 2, 1, 0):
        error = relative_error(gradients[number], backward.gradients[number])
        yield Check(GRADIENT_KERNELS[number], f"{SPECS[number].name}'s gradient", error, GRADIENT_LIMIT)


def _check_optimizer(rig: Rig, model: Model, gradients: list[Array]) -> Iterator[Check]:
    """The same gradients again, but into moments that are under way, so that no term of AdamW drops out."""
    under_way = Layers(
        *(
            replace(layer, first_moments=np.roll(gradient, 1), second_moments=np.roll(gradient, 2) ** 2 + 1e-6, steps=9)
            for layer, gradient in zip(model, gradients, strict=True)
        )
    )
    rig.network.load(under_way)
    rig.train(1, RATE)
    for number, (spec, before, snapshot) in enumerate(zip(SPECS, under_way, rig.network.snapshot(), strict=True)):
        kernel, decay = ("update_dense", 0.0) if number else ("update_ft", Optimizer().ft_decay)
        after, expected = snapshot.take_state(), reference.adamw(number, before, gradients[number], RATE, decay)
        error = max(map(relative_error, after.arrays[1:], expected[1:]))
        yield Check(kernel, f"{spec.name}'s moments", error, ROUNDING_LIMIT)
        error = relative_error(after.weights - before.weights, expected[0] - before.weights)
        yield Check(kernel, f"{spec.name}'s move", error, GRADIENT_LIMIT)
        yield Check(kernel, f"{spec.name}'s mirror", _differing(snapshot.packed(), pack_layer(spec, after.weights)), 0)


def check_kernels(rig: Rig, model: Model, examples: Examples) -> Iterator[Check]:
    """`examples` are the rig's first batch, and `model` has no moments yet."""
    gradients: list[Array] = []
    rig.network.load(model)
    yield from _check_scoring(rig.network, model, examples)
    yield from _check_passes(rig, model, examples, gradients)
    yield from _check_optimizer(rig, model, gradients)


def _whole_steps(rig: Rig, model: Model) -> tuple[float, Model]:
    rig.network.load(model)
    return rig.train(WHOLE_STEPS, RATE).squared_error, rig.network.read_model()


def check_steps(rig: Rig, model: Model, batches: list[Examples], peer: Device) -> Iterator[Check]:
    """Whole steps: twice on the rig, which holds `batches`, and once on another device."""
    name = f"{WHOLE_STEPS} steps"
    loss, first = _whole_steps(rig, model)
    yield Check(name, "a repeat", _differing_state(first, _whole_steps(rig, model)[1]), 0)
    del first
    peer_loss, _ = _whole_steps(Rig(peer, model, batches), model)
    yield Check(name, f"the loss on {peer.label} ({peer.description})", relative_error(loss, peer_loss), GRADIENT_LIMIT)


def check_catch_up(device: Device, steps: int) -> Check:
    """One long iteration, in which idle FT rows wait, against iterations of one step, in which none does.

    The batches are so small that rows are idle for one step, for many, and for all.
    """
    shape = Shape(32, buckets=2, variants=1)
    model, batches = lively_model(shape), [random_examples(shape, 4, seed) for seed in range(23)]
    rig, results = Rig(device, model, batches), []
    for is_dense in (False, True):
        rig.network.load(model)
        for step in range(steps):
            rig.network.train(rig.batches[step % len(batches)], RATE / (1 + step % 5))
            if is_dense or step == steps - 1:
                rig.network.finish()
        results.append(rig.network.read_model())
    return Check(f"{steps} steps", "rows that catch up, against dense AdamW", _differing_state(*results), 0)
