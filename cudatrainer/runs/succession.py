"""Whether one checkpoint may take another's place unasked, because it holds the same run at least as far on."""

from pathlib import Path

import numpy as np

from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.nets.likeness import are_kin
from cudatrainer.runs.commands import Command
from cudatrainer.runs.state import RunState


def _state_of(checkpoint: Checkpoint, path: Path) -> RunState:
    return RunState("") if checkpoint.run is None else RunState.from_trailer(path, checkpoint.run)


def is_unpacked_net(checkpoint: Checkpoint) -> bool:
    """Whether it is what converting a packed net gives: no run has begun with it, and it has no Adam state."""
    is_untrained = not checkpoint.positions and not any(checkpoint.model.steps.values())
    return is_untrained and not (checkpoint.run or {}).get("commands")


def _is_same_run(new: Checkpoint, old: Checkpoint, path: Path) -> bool:
    """A run's id changes with its recipe or its data, but it keeps the commands that led to it."""
    ours, theirs = _state_of(new, path), _state_of(old, path)
    if ours.commands or theirs.commands:
        return ours.run_id == theirs.run_id or any(Command(c, c).is_among(ours.commands) for c in theirs.commands)
    # Another trainer's checkpoints and upgraded ones record no commands, so only their weights can tell.
    return are_kin(new.model.architecture.topology, new.model.weights, old.model.weights)


def succeeds(new: Checkpoint, old: Checkpoint, path: Path) -> bool:
    """`old` is the file at `path`."""
    if is_unpacked_net(old) and is_unpacked_net(new):
        return True
    if new.model.architecture.with_factorizer(True) != old.model.architecture.with_factorizer(True):
        return False
    if new.positions < old.positions or (old.run is not None and new.run is None):
        return False
    if any(new.model.steps[layer] < steps for layer, steps in old.model.steps.items()):
        return False
    if new.positions == old.positions > 0:
        has_all = old.model.extras.keys() <= new.model.extras.keys()
        if not has_all or not all(np.array_equal(new.model.weights[n], w) for n, w in old.model.weights.items()):
            return False
    return _is_same_run(new, old, path)
