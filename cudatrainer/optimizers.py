"""The update rules. The kernels know one formula, `formulas.adamw`, and each rule is a way to choose its constants."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cudatrainer.nets.clipping import within_clips, within_types
from cudatrainer.nets.model import Model
from kernels.formulas import AdamStep, LayerStep, Loss
from kernels.spec import Layer, Tensor, Topology

EPSILON = 1e-8
LOOKAHEAD_STEPS = 6
TRUSTED_SAMPLES = 5  # RAdam ignores a second moment that rests on no more


class Scaling(NamedTuple):
    """A step moves a weight by `rate * (move * m / (sqrt(unbias2 * v) + epsilon) + decay * its decay * w)`."""

    move: float
    unbias2: float
    decay: float


def _bias_corrected(t: int, beta1: float, beta2: float) -> Scaling:
    return Scaling(1 / (1 - beta1**t), 1 / (1 - beta2**t), 1)


def _uncorrected(t: int, beta1: float, beta2: float) -> Scaling:
    return Scaling(1, 1, 1)


def _rectified(t: int, beta1: float, beta2: float) -> Scaling:
    """RAdam. It begins as SGD with momentum, and lets the second moment in as its estimate firms up."""
    most = 2 / (1 - beta2) - 1
    samples, unbias1 = most - 2 * t * beta2**t / (1 - beta2**t), 1 / (1 - beta1**t)
    if samples <= TRUSTED_SAMPLES:
        return Scaling(unbias1 * EPSILON, 0, unbias1)  # the divisor is epsilon alone, and this cancels it
    trust = (samples - 4) / (most - 4) * (samples - 2) / samples * most / (most - 2)
    factor = unbias1 * math.sqrt((1 - beta2**t) * trust)
    return Scaling(factor, 1, factor)


class Rule(NamedTuple):
    name: str
    scaling: Callable[[int, float, float], Scaling]  # of step t, from 1
    is_on_the_mean: bool  # of the batch's loss. The kernels' gradient is that of its sum, so epsilon grows instead
    looks_ahead: bool = False


RULES = {
    rule.name: rule
    for rule in (
        Rule("adamw", _bias_corrected, is_on_the_mean=False),
        Rule("bullet-adamw", _uncorrected, is_on_the_mean=True),
        Rule("ranger", _rectified, is_on_the_mean=True, looks_ahead=True),
    )
}


@dataclass(frozen=True)
class OptimizerSettings:
    """The mappings are by tensor name, and hold only what differs from the usual."""

    rule: Rule = RULES["adamw"]
    loss: Loss = Loss()
    input_cost: float = 0  # the sparsity penalty: what each of L1's inputs adds to the loss, of either perspective
    betas: tuple[float, float] = (0.9, 0.999)
    ft_decay: float = 0.0025
    rates: Mapping[str, float] = field(default_factory=dict)  # factors of the learning rate; 0 freezes
    decays: Mapping[str, float] = field(default_factory=dict)
    clips: Mapping[str, float] = field(default_factory=dict)
    trains_ft: bool = True
    frozen_variants: tuple[int, ...] = ()
    averages: bool = False

    def trains(self, layer: Layer, topology: Topology) -> bool:
        """Whether it takes steps at all. A layer's copies include its factorizer, so it steps whenever that does."""
        if not topology.is_of_the_tables(layer):
            return True
        shared = topology.factorizer_of(layer)
        tensors = (
            each for each in (*layer.tensors, *(shared.tensors if shared else ())) if each not in topology.idle_tensors
        )
        return self.trains_ft and any(self.rates.get(tensor.name, 1) for tensor in tensors)


USUAL = OptimizerSettings()


def as_trained(model: Model, settings: OptimizerSettings) -> Model:
    """The model that the first step finds. The recipe's clips hold for all that it trains, and for nothing else."""
    topology = model.architecture.topology
    idle = topology.idle_tensors
    layers = topology.layers if settings.trains_ft else topology.dense_layers
    trained = [t.name for layer in layers for t in layer.tensors if t not in idle and settings.rates.get(t.name, 1)]
    clips = {name: settings.clips[name] for name in trained if name in settings.clips}
    return within_types(within_clips(model, clips, settings.frozen_variants))


class LayerSteps:
    """Makes the constants of a layer's steps."""

    def __init__(self, settings: OptimizerSettings, layer: Layer, is_ft: bool, batch_size: int) -> None:
        def pace(tensor: Tensor) -> tuple[float, float, float]:
            usual_decay = settings.ft_decay if is_ft and tensor is not layer.biases else 0
            rate, decay = settings.rates.get(tensor.name, 1), settings.decays.get(tensor.name, usual_decay)
            return rate, decay, settings.clips.get(tensor.name, tensor.quantization.clip)

        self._rule, self._betas = settings.rule, settings.betas
        self._epsilon = EPSILON * (batch_size if settings.rule.is_on_the_mean else 1)
        self._paces = [pace(tensor or layer.weights) for tensor in (layer.weights, layer.biases, layer.factorizer)]

    def at(self, t: int, learning_rate: float) -> LayerStep[AdamStep]:
        (beta1, beta2), steps = self._betas, []
        scaling = self._rule.scaling(t, beta1, beta2)
        looks_ahead = self._rule.looks_ahead and t % LOOKAHEAD_STEPS == 0
        for factor, decay, clip in self._paces:
            rate = learning_rate * factor
            changing = rate * scaling.move, scaling.unbias2, rate * scaling.decay * decay, looks_ahead and factor > 0
            steps.append(AdamStep(beta1, beta2, 1 - beta1, 1 - beta2, *changing, self._epsilon, clip))
        return LayerStep(*steps)
