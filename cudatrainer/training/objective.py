"""From a run's settings to what its steps minimise, and how: the loss, the update rule, and each tensor's pace."""

from collections.abc import Iterable
from typing import cast

from cudatrainer.errors import TrainerError
from cudatrainer.optimizers import RULES, OptimizerSettings
from cudatrainer.settings import OPTIONS, Settings, architecture_of, frozen_variants_of, win_curve_of
from kernels.formulas import Loss, f32
from kernels.spec import Topology

USUAL_POWERS = {"sigmoid": 2.0, "nnue-pytorch": 2.5}


def loss_of(settings: Settings) -> Loss:
    power, curve = f32(settings.loss_power or USUAL_POWERS[settings.loss]), win_curve_of(settings)
    if not curve:
        return Loss(power)
    eval_scale = architecture_of(settings).eval_scale
    return Loss(power, f32(eval_scale / curve.eval_spread), f32(curve.offset / curve.eval_spread))


def _tensor_groups(topology: Topology) -> dict[str, list[str]]:
    """The tensors that each name in an option stands for. A narrower name comes later."""
    groups = {"all": [tensor.name for tensor in topology.tensors]}
    for layer in topology.layers:  # a layer includes its factorizer, and a table its PSQT
        owner, *kind = layer.name.split()
        for name in dict.fromkeys([owner, *(word for word in kind if word == "psqt"), layer.name.replace(" ", ".")]):
            groups[name] = groups.get(name, []) + [tensor.name for tensor in layer.tensors]
    return groups | {tensor.name.replace(" ", "."): [tensor.name] for tensor in topology.tensors}


def _by_tensor(settings: Settings, option: str) -> dict[str, float]:
    """Reads entries such as `FT.weights=0.1`. An entry without a number gives 0."""
    architecture, entries = architecture_of(settings), cast(Iterable[str], getattr(settings, option))
    groups = _tensor_groups(architecture.topology)
    numbers = {name: float(number or 0) for name, _, number in (entry.partition("=") for entry in entries)}
    if unknown := numbers.keys() - map(str.lower, groups):
        raise TrainerError(
            f"--{OPTIONS[option].flag}: {architecture.name} has no {min(unknown)}; it has {', '.join(groups)}"
        )
    named = (name for name in groups if name.lower() in numbers)
    return {tensor: numbers[name.lower()] for name in named for tensor in groups[name]}


def optimizer_of(settings: Settings) -> OptimizerSettings:
    topology = architecture_of(settings).topology
    rates = _by_tensor(settings, "tensor_rates") | _by_tensor(settings, "frozen_tensors")
    clips = _by_tensor(settings, "tensor_clips")
    for tensor in topology.tensors:
        if clips.get(tensor.name, 0) > (widest := tensor.quantization.clip):
            raise TrainerError(
                f"--tensorClips: the architecture clips the {tensor.name} at {widest:g}, and a recipe can only lower "
                "that; printArch gives a file in which to raise it"
            )
    tables = filter(topology.is_of_the_tables, topology.layers)
    of_tables = (tensor for layer in tables for tensor in layer.tensors if tensor not in topology.idle_tensors)
    return OptimizerSettings(
        rule=RULES[settings.optimizer],
        loss=loss_of(settings),
        input_cost=(settings.sparsity_penalty or 0) / (2 * topology.neurons),
        betas=(settings.beta1, settings.beta2),
        ft_decay=settings.ft_decay,
        rates=rates,
        decays=_by_tensor(settings, "tensor_decays"),
        clips=clips,
        trains_ft=not settings.freeze_feature_transformer and any(rates.get(each.name, 1) for each in of_tables),
        frozen_variants=frozen_variants_of(settings),
        averages=settings.average_from is not None,
    )
