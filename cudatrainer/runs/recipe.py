"""The checks of a recipe that need the net, or the settings that a checkpoint supplies."""

from dataclasses import replace
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import require_architecture
from cudatrainer.nets.initialization import random_model
from cudatrainer.nets.model import SLOW, Model
from cudatrainer.nets.own_inputs.input_set import own_sets
from cudatrainer.optimizers import RULES
from cudatrainer.runs.identity import as_text
from cudatrainer.settings import (
    UNIFORM,
    Settings,
    architecture_of,
    asked_architecture,
    frozen_variants_of,
    with_architecture,
)
from cudatrainer.support.log import log
from cudatrainer.training.objective import optimizer_of


def fit_together(settings: Settings, model: Model, source: Path) -> tuple[Settings, Model]:
    """A loaded model decides the architecture and the width. The settings decide whether the factorizer counts."""
    found = model.architecture
    require_architecture(asked_architecture(settings), found, source)
    if settings.accumulator_size not in (None, found.width):
        raise TrainerError(
            f"--accumulatorSize {settings.accumulator_size}: {source} is {found.width} wide; "
            "--restartSchedule can widen it"
        )
    factorizer = found.topology.table_layers[0].factorizer
    if settings.factorizer != found.topology.ft.is_factorized and factorizer and model.weights[factorizer.name].any():
        log.warning(
            f"{source} has a trained factorizer, so turning it {'on' if settings.factorizer else 'off'} changes the "
            "net's evals. To keep them, start from its packed net with --net"
        )
    settings = with_architecture(settings, found)
    return settings, replace(model, architecture=architecture_of(settings))


def new_model(settings: Settings) -> Model:
    architecture = architecture_of(settings)
    if settings.factorizer_init and not architecture.topology.ft.is_factorized:
        raise TrainerError(f"--factorizerInit: {architecture.name} has no factorizer, or it is off")
    if not settings.ft_init and not settings.factorizer_init:
        raise TrainerError("--ftInit 0 needs a --factorizerInit above 0, or no gradient would ever reach FT")
    spreads, is_uniform = (settings.ft_init, settings.factorizer_init, settings.threat_init), settings.init == UNIFORM
    model = random_model(architecture, settings.seed, *spreads, is_uniform)
    if RULES[settings.optimizer].looks_ahead and not is_uniform:
        # As in bullet, the slow weights begin at 0, which halves the first ones. Otherwise they begin at the weights.
        model.extras[SLOW] = Model.untrained(architecture, {}).weights
    return model


def check_recipe(settings: Settings, revives: bool) -> None:
    architecture, frozen = architecture_of(settings), frozen_variants_of(settings)
    if revives and len(architecture.dense) == 1:
        raise TrainerError(f"--reviveDeadNeurons: {architecture.name} has no hidden layer after FT")
    if settings.sparsity_penalty is not None and len(architecture.dense) == 1:
        raise TrainerError(f"--sparsityPenalty: {architecture.name} has one dense layer, and no sparse L1 to speed up")
    for inputs in own_sets(architecture.topology):
        inputs.require_function()
    if settings.lr_schedule == "step" and not settings.lr_step:
        raise TrainerError("--lrSchedule step needs --lrStep, the positions between its drops")
    if settings.lr_schedule == "exponential" and not settings.lr * settings.end_lr:
        raise TrainerError("--lrSchedule exponential needs an --LR and an --endLR above 0")
    optimizer = optimizer_of(settings)
    topology = architecture.topology
    dense = (
        tensor.name for layer in topology.layers if not topology.is_of_the_tables(layer) for tensor in layer.tensors
    )
    if not optimizer.trains_ft and not any(optimizer.rates.get(name, 1) for name in dense):
        raise TrainerError("--frozenTensors, --tensorRates: every tensor is frozen, so nothing would be trained")
    if not frozen:
        return
    output_buckets, flag = architecture.topology.output_buckets, f"--frozenVariants {as_text(frozen)}"
    if max(frozen) >= output_buckets:
        raise TrainerError(f"{flag}: {architecture.name} has only the output buckets 0 to {output_buckets - 1}")
    if len(frozen) == output_buckets:
        raise TrainerError(f"{flag}: that is every output bucket of {architecture.name}, so nothing would be trained")
    if optimizer.trains_ft:
        raise TrainerError(f"{flag} needs --freezeFeatureTransformer, or their evals would move with FT")
    if revives:
        raise TrainerError(f"{flag} excludes --reviveDeadNeurons, which would redraw weights in them")
