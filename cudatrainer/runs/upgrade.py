"""Takes a stored net or checkpoint to more output buckets or another kind of file, or over from another trainer."""

import zlib
from pathlib import Path

import numpy as np

from cudatrainer.errors import TrainerError
from cudatrainer.formats.checkpoint import Checkpoint, is_told_by_shapes
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.growth import Growth, output_bucket_sources, table_factor
from cudatrainer.nets.model import Model
from cudatrainer.nets.presets import spelling_of
from cudatrainer.nets.reshaping import Net, upgraded
from cudatrainer.runs.identity import digest
from cudatrainer.runs.state import RunState
from cudatrainer.settings import Settings, frozen_variants_of, with_architecture
from cudatrainer.support.log import log


def upgrade_net(net: Net, preset: Architecture, source: Path) -> Net:
    old = net.architecture
    try:
        result = upgraded(net, preset)
    except ValueError as error:
        raise TrainerError(f"{source}: {old.name} cannot become {preset.name}: {error}") from None
    for change in Growth(old, result.architecture).changes_of_evals() if table_factor(old, preset) > 1 else ():
        log.warning(f"{source}: its evals change slightly, since {change}")
    return result


def adopted(model: Model, positions: int, **recipe: object) -> Checkpoint:
    """A model that no run of ours has trained. It gets a trailer only for what its shapes cannot tell."""
    if is_told_by_shapes(model.architecture) and not recipe:
        return Checkpoint(model, positions)
    settings = {"arch": spelling_of(model.architecture), "bestBy": Settings().best_by, **recipe}
    content = [zlib.crc32(np.ascontiguousarray(array).data) for array in model.weights.values()]
    return Checkpoint(model, positions, RunState(digest(content, positions), settings, ["", ""]).as_trailer())


def upgrade_checkpoint(checkpoint: Checkpoint, preset: Architecture, source: Path) -> Checkpoint:
    """Each new output bucket takes over its source's Adam state. The run goes on from the same place, as a new run."""
    old = checkpoint.model.architecture
    if old.name == preset.name:
        return checkpoint
    model = upgrade_net(checkpoint.model, preset, source)
    if checkpoint.run is None:
        return adopted(model, checkpoint.positions)
    state = RunState.from_trailer(source, checkpoint.run)
    settings = state.recorded_settings()
    frozen = [
        new for new, (was,) in enumerate(output_bucket_sources(old, preset)) if was in frozen_variants_of(settings)
    ]
    state.record(with_architecture(settings, model.architecture).changed(frozen_variants=frozen), state.fingerprints)
    state.run_id, state.commands, state.is_best = digest(state.run_id, checkpoint.positions, preset.name), [], False
    return Checkpoint(model, checkpoint.positions, state.as_trailer())
