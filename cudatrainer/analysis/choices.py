"""The nets that the shell offers: those of one folder, or of all the runs in it."""

from pathlib import Path

from cudatrainer.analysis.history import read_histories, runs_within
from cudatrainer.analysis.lineage import last_stages
from cudatrainer.analysis.ranking import final_errors
from cudatrainer.analysis.setups import validated_alike
from cudatrainer.errors import TrainerError
from cudatrainer.runs.saved_nets import model_files, preferred


def nets_within(folder: Path) -> list[Path]:
    return model_files(folder) or [path for run in runs_within(folder) for path in model_files(run)]


def _last_stage(folder: Path) -> Path | None:
    """The last run of a folder whose runs have each begun from another of them, but for the first."""
    last, *others = last_stages(read_histories(list(runs_within(folder))))
    return None if others else last.stem.parent


def best_net(folder: Path) -> Path:
    """The one that a run chose by --bestBy, or else the final or averaged net with the lowest validation error.

    Errors on different validation sets cannot be compared, so it takes the set that the ranking puts first.
    """
    if chosen := [path for path in model_files(folder) if path.stem.endswith("-best")]:
        return min(chosen, key=lambda path: path.suffix == ".ckpt")
    nets = {path.with_suffix(""): path for path in nets_within(folder) if path.suffix != ".ckpt"}
    runs = [run for run in read_histories(list(runs_within(folder))) if final_errors(run)]
    for group in validated_alike(runs):
        errors = {
            nets[stem]: error
            for run in map(runs.__getitem__, group)
            for net, error in final_errors(run).items()
            if (stem := run.stem.with_name(run.stem.name + net)) in nets
        }
        if errors:
            return min(errors, key=errors.__getitem__)
    raise TrainerError(f"{folder}: no net is named -best, and no run has a net with a validation error")


def usual_net(folder: Path) -> Path:
    if model_files(folder) or not nets_within(folder):
        return preferred(folder)
    last = _last_stage(folder)
    return preferred(last) if last and model_files(last) else best_net(folder)
