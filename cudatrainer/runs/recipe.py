"""The checks of a recipe that need the net, or the settings that a checkpoint supplies."""

from dataclasses import replace
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import require_architecture
from cudatrainer.nets.model import Model
from cudatrainer.runs.identity import as_text
from cudatrainer.settings import Settings, architecture_of, asked_architecture, frozen_variants_of, with_architecture
from cudatrainer.support.log import log


def fit_together(settings: Settings, model: Model, source: Path) -> tuple[Settings, Model]:
    """A loaded model decides the architecture and the width. The settings decide whether the factorizer counts."""
    found = model.architecture
    require_architecture(asked_architecture(settings), found, source)
    if settings.accumulator_size not in (None, found.width):
        raise TrainerError(f"--accumulatorSize {settings.accumulator_size}: {source} is {found.width} wide")
    factorizer = found.topology.table_layers[0].factorizer
    if settings.factorizer != found.topology.ft.is_factorized and factorizer and model.weights[factorizer.name].any():
        log.warning(
            f"{source} has a trained factorizer, so turning it {'on' if settings.factorizer else 'off'} changes the "
            "net's evals. To keep them, start from its packed net with --net"
        )
    settings = with_architecture(settings, found)
    return settings, replace(model, architecture=architecture_of(settings))


def check_recipe(settings: Settings, revives: bool) -> None:
    architecture, frozen = architecture_of(settings), frozen_variants_of(settings)
    if revives and len(architecture.dense) == 1:
        raise TrainerError(f"--reviveDeadNeurons: {architecture.name} has no hidden layer after FT")
    if not frozen:
        return
    variants, flag = architecture.topology.variants, f"--frozenVariants {as_text(frozen)}"
    if max(frozen) >= variants:
        raise TrainerError(f"{flag}: {architecture.name} has only the variants 0 to {variants - 1}")
    if len(frozen) == variants:
        raise TrainerError(f"{flag}: that is every variant of {architecture.name}, so nothing would be trained")
    if not settings.freeze_feature_transformer:
        raise TrainerError(f"{flag} needs --freezeFeatureTransformer, or their evals would move with FT")
    if revives:
        raise TrainerError(f"{flag} excludes --reviveDeadNeurons, which would redraw weights in them")
