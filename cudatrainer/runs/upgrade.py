"""Takes a stored net or checkpoint to a preset with more variants."""

from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.reshaping import Net, upgraded, variant_sources
from cudatrainer.runs.identity import digest
from cudatrainer.runs.state import RunState
from cudatrainer.settings import frozen_variants_of


def upgrade_net(net: Net, preset: Architecture, source: Path) -> Net:
    try:
        return upgraded(net, preset)
    except ValueError as error:
        raise TrainerError(f"{source}: {net.architecture.name} cannot become {preset.name}: {error}") from None


def upgrade_checkpoint(checkpoint: Checkpoint, preset: Architecture, source: Path) -> Checkpoint:
    """Each new variant takes over its source's Adam state. The run goes on from the same place, as a new run."""
    old = checkpoint.model.architecture
    if old.name == preset.name:
        return checkpoint
    model = upgrade_net(checkpoint.model, preset, source)
    if checkpoint.run is None:
        return Checkpoint(model, checkpoint.positions)
    state = RunState.from_trailer(source, checkpoint.run)
    settings = state.recorded_settings()
    frozen = [new for new, was in enumerate(variant_sources(old, preset)) if was in frozen_variants_of(settings)]
    state.record(settings.changed(arch=preset.name, frozen_variants=frozen), state.fingerprints)
    state.run_id, state.commands, state.is_best = digest(state.run_id, checkpoint.positions, preset.name), [], False
    return Checkpoint(model, checkpoint.positions, state.as_trailer())
