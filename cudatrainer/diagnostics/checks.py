"""Each kernel of a device against the float64 reference, through the code that training uses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, download
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.diagnostics.reference import Array, relative_error, stacked, worst
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.model import AVERAGE, SLOW, FloatTensors, Model, pack
from cudatrainer.nets.presets import DEFAULT_PRESET
from cudatrainer.network import Network
from cudatrainer.optimizers import LOOKAHEAD_STEPS, RULES, USUAL, OptimizerSettings, as_trained
from cudatrainer.training.scoring import ResidentPositions
from kernels.formulas import Loss, f32
from kernels.spec import Topology
from kernels.units import on_floats

GRADIENT_LIMIT = 1e-3
ROUNDING_LIMIT = 1e-5
# Float accumulators are kept in steps of 1/65535. Their mean is about a quarter, and SCReLU doubles an error.
SIXTEEN_BIT_LIMIT = 4 * 2 * 0.5 / 65535
SIGMOID_ERROR = 2.0**-22  # a card's exponential and its division may each be two units off in the last place
RATE = 1e-3
WHOLE_STEPS = 3
# It leaves the usual path of the kernels wherever a recipe can.
UNUSUAL = OptimizerSettings(
    rule=RULES["ranger"],
    loss=Loss(f32(2.5), f32(0.6), f32(0.8)),
    betas=(0.95, 0.9),
    rates={"FT weights": 0.5, "factorizer": 2, "L1 biases": 0, "L2 weights": 3, "TI weights": 0.7},
    decays={"FT biases": 0.5, "factorizer": 1, "L1 weights": 2, "TI weights": 0.2, "FT psqt": 0.1},
    clips={"FT weights": 0.2, "L3 weights": 0.3, "PP weights": 0.05},
    averages=True,
)
UNUSUAL_INPUT_COST = 0.01  # it moves FT about as much as the loss does


class Check(NamedTuple):
    kernel: str
    subject: str
    error: float  # relative L2, or with a limit of 0 the number of values that differ
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def _gradient_kernels(topology: Topology) -> list[str]:
    """The name of the kernel that sums each layer's gradient."""
    of_tables = ["sum_flat_gradient" if topology.is_flat else "sum_ft_gradient"]
    of_tables += ["update_threats" for _ in topology.tables[1:]]
    small = {"sum_l1_gradient": lambda layer: layer.weights.neuron_axis, "sum_psqt_gradient": topology.is_of_the_tables}
    return of_tables + [
        next((kernel for kernel, sums in small.items() if sums(layer)), "backpropagate_head")
        for layer in topology.small_layers
    ]


def _differing(found: Array, expected: Array) -> int:
    return int(np.count_nonzero(found != expected))


def _differing_state(first: Model, second: Model) -> int:
    """Bit for bit, so that even the sign of a zero counts."""
    copies = ((*model.floats, *model.extras.values()) for model in (first, second))
    pairs = ((a[name], b[name]) for a, b in zip(*copies, strict=True) for name in a)
    return sum(_differing(a.view(np.uint32), b.view(np.uint32)) for a, b in pairs)


def _steps(topology: Topology) -> tuple[float, float]:
    """The step of the float accumulators, which grows with the top of their clamp, and the error that it may cause."""
    top = on_floats(topology).float_top or 1
    return top / 65535, SIXTEEN_BIT_LIMIT * max(top, 1)


def _check_scoring(network: Network, model: Model, examples: Examples) -> Iterator[Check]:
    stream, count = network.fork(), len(examples.targets)
    positions = ResidentPositions.beside(network, examples, [count])
    raw = positions.evaluate(stream, network.quantized)
    yield Check("score", "the engine's outputs", _differing(raw, reference.engine(pack(model), examples)), 0)
    logits = network.device.allocate(count, np.float32)
    positions.score_float(stream, network.weights, logits)
    step, limit = _steps(model.architecture.topology)
    expected = reference.forward(model, examples, quantized=False, step=step).logits
    error = relative_error(download(stream, logits)[positions.order], expected)
    yield Check("score", "the unquantized outputs", error, limit)


def _check_passes(harness: Harness, model: Model, examples: Examples, gradients: FloatTensors) -> Iterator[Check]:
    """Also hands back the device's own gradients."""
    topology = model.architecture.topology
    expected = reference.forward(model, examples, step=_steps(topology)[0])
    backward = reference.backward(expected, examples, harness.optimizer.loss, harness.optimizer.input_cost)
    loss, stream, work = harness.train(1, RATE).squared_error, harness.network.fork(), harness.network.work
    gradients |= harness.first_gradients()

    # Each device orders the accumulators its own way. Their order is proven by the sums that follow.
    l1, limit = work.l1.form, ROUNDING_LIMIT if topology.is_rounded else _steps(topology)[1]
    scale = l1.top / work.l1.float_top if work.l1.float_top else topology.ft.weights.scale
    clamped = np.rint(expected.accumulators * scale).clip(0, l1.top).astype(l1.accumulator_type)
    clamped = np.pad(clamped, [(0, 0), (0, 0), (0, topology.padded_width - topology.width)])
    found, wanted = (np.sort(each, axis=None, kind="stable") for each in (download(stream, work.accumulators), clamped))
    if topology.is_rounded:
        yield Check("accumulate", "the accumulators, sorted", _differing(found, wanted), 0)
    else:
        yield Check("accumulate", "the accumulators, sorted", relative_error(found / scale, wanted / scale), limit)
    own = harness.places[0], slice(topology.dense[0].outputs)
    sums, deltas = (download(stream, each).reshape(-1, l1.outputs)[own] for each in (work.l1_sums, work.l1_deltas))
    l1_weights = expected.tensors[topology.dense_layers[0].weights.name]
    unbiased = reference.weighted_sums(expected.inputs[0], l1_weights, examples.output_buckets)
    yield Check("sum_l1", "L1's sums", relative_error(sums * work.l1.sum_unit, unbiased), limit)
    misses = np.abs(reference.misses(expected, examples, harness.optimizer.loss)[0])
    expected_loss = np.sum(misses**2)
    of_the_sigmoid = float(2 * SIGMOID_ERROR * misses.sum() / expected_loss)  # it counts only if all misses are tiny
    yield Check("backpropagate_head", "the loss", relative_error(loss, expected_loss), max(limit, of_the_sigmoid))
    yield Check("backpropagate_head", "L1's deltas", relative_error(deltas, backward.l1_deltas), GRADIENT_LIMIT)
    for layer, kernel in reversed(list(zip(topology.layers, _gradient_kernels(topology), strict=True))):
        # Tensor by tensor, or a wrong bias would hide among the many weights.
        trained = (tensor.name for tensor in layer.tensors if backward.gradients[tensor.name].any())
        error = worst(relative_error(gradients[name], backward.gradients[name]) for name in trained)
        yield Check(kernel, f"{layer.name}'s gradient", error, GRADIENT_LIMIT)


def _check_optimizer(harness: Harness, model: Model, gradients: FloatTensors, batch_size: int) -> Iterator[Check]:
    """The same gradients again, but into moments that are under way, so that no term of the rule drops out."""
    topology, recipe = model.architecture.topology, harness.optimizer
    slow = {name: np.float32(0.999) * weights for name, weights in model.weights.items() if recipe.rule.looks_ahead}
    before = replace(
        model,
        first_moments={name: np.roll(gradient, 1) for name, gradient in gradients.items()},
        second_moments={name: np.roll(gradient, 2) ** 2 + np.float32(1e-6) for name, gradient in gradients.items()},
        steps=dict.fromkeys(model.steps, 2 * LOOKAHEAD_STEPS - 1),
        extras={SLOW: slow} if slow else {},
    )
    harness.network.load(before)
    harness.train(1, RATE)
    copy = harness.network.copy_to_host()
    quantized, after = copy.packed(), copy.take_model()
    packed = pack(after)
    for layer in (layer for layer in topology.layers if recipe.trains(layer, topology)):
        of_table = "update_flat" if topology.is_flat else "update_ft"
        kernel = (
            "update_dense" if layer not in topology.table_layers else of_table if layer.biases else "update_threats"
        )
        expected = [stacked(each, layer) for each in reference.step(before, layer, gradients, RATE, recipe, batch_size)]
        found, old_weights = [stacked(arrays, layer) for arrays in after.floats], stacked(before.weights, layer)
        error = worst(map(relative_error, found[1:], expected[1:]))
        yield Check(kernel, f"{layer.name}'s moments", error, ROUNDING_LIMIT)
        # Where there is only decay, a move is a few of the last bits of its weight. So both must be float32.
        error = relative_error(found[0] - old_weights, expected[0].astype(np.float32) - old_weights)
        yield Check(kernel, f"{layer.name}'s move", error, GRADIENT_LIMIT)
        if layer.packed_tensors:
            error = _differing(stacked(quantized.tensors, layer), stacked(packed.tensors, layer))
            yield Check(kernel, f"{layer.name}'s quantized copy", error, 0)


def check_kernels(harness: Harness, model: Model, examples: Examples) -> Iterator[Check]:
    """`examples` are the harness's first batch, and `model` has no moments yet."""
    gradients: FloatTensors = {}
    harness.network.load(model)
    yield from _check_scoring(harness.network, model, examples)
    yield from _check_passes(harness, model, examples, gradients)
    yield from _check_optimizer(harness, model, gradients, len(examples.targets))


def check_unusual_recipe(device: Device, architecture: Architecture, positions: int) -> Iterator[Check]:
    """The kernels again, with another loss and another rule, and then the average of a few iterations."""
    model, examples = as_trained(lively_model(architecture), UNUSUAL), random_examples(architecture, positions)
    input_cost = UNUSUAL_INPUT_COST * (len(architecture.dense) > 1)
    harness = Harness(device, model, [examples], replace(UNUSUAL, input_cost=input_cost))
    for check in check_kernels(harness, model, examples):
        if check.kernel.startswith(("backpropagate", "update", "sum_ft_gradient")):
            yield check._replace(subject=f"{check.subject}, with Ranger, a power loss and a penalty")
    harness.network.load(model)
    ends = []
    for _ in range(WHOLE_STEPS):
        harness.train(LOOKAHEAD_STEPS, 10 * RATE)
        harness.network.add_to_average()
        ends.append(harness.network.read_model())
    means = {name: np.mean([end.weights[name] for end in ends], axis=0, dtype=np.float64) for name in model.weights}
    error = worst(relative_error(ends[-1].extras[AVERAGE][name], mean) for name, mean in means.items())
    yield Check("add_to_mean", "the average", error, ROUNDING_LIMIT)


def _whole_steps(harness: Harness, model: Model) -> tuple[float, Model]:
    harness.network.load(model)
    return harness.train(WHOLE_STEPS, RATE).squared_error, harness.network.read_model()


def check_steps(harness: Harness, model: Model, batches: list[Examples], peer: Device) -> Iterator[Check]:
    """Whole steps: twice on the harness, which holds `batches`, and once on another device."""
    name = f"{WHOLE_STEPS} steps"
    loss, first = _whole_steps(harness, model)
    yield Check(name, "a repeat", _differing_state(first, _whole_steps(harness, model)[1]), 0)
    del first
    peer_loss, _ = _whole_steps(Harness(peer, model, batches), model)
    yield Check(name, f"the loss on {peer.label} ({peer.description})", relative_error(loss, peer_loss), GRADIENT_LIMIT)


def check_catch_up(
    device: Device, steps: int, like: Architecture = DEFAULT_PRESET, recipe: OptimizerSettings = USUAL
) -> Check:
    """One long iteration, in which idle FT rows wait, against iterations of one step, in which none does.

    The batches are so small that rows are idle for one step, for many, and for all.
    """
    architecture = small_architecture(32, buckets=2, output_buckets=min(like.topology.output_buckets, 2), like=like)
    model, batches = lively_model(architecture), [random_examples(architecture, 4, seed) for seed in range(23)]
    harness, results = Harness(device, model, batches, replace(recipe, averages=False)), []
    for is_dense in (False, True):
        harness.network.load(model)
        for step in range(steps):
            harness.network.train(harness.batches[step % len(batches)], RATE / (1 + step % 5))
            if is_dense or step == steps - 1:
                harness.network.finish()
        results.append(harness.network.read_model())
    return Check(
        f"{steps} steps", f"rows that catch up, against dense {recipe.rule.name}", _differing_state(*results), 0
    )
