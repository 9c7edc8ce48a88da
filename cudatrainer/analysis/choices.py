"""The nets that the shell offers: those of one folder, or of all the runs in it."""

from pathlib import Path

from cudatrainer.analysis.history import read_histories, runs_within
from cudatrainer.analysis.ranking import final_errors
from cudatrainer.errors import TrainerError
from cudatrainer.runs.catalogue import model_files, preferred


def nets_within(folder: Path) -> list[Path]:
    return model_files(folder) or [path for run in runs_within(folder) for path in model_files(run)]


def best_net(folder: Path) -> Path:
    """The one that a run chose by --bestBy, or else the final or averaged net with the lowest validation error."""
    if chosen := [path for path in model_files(folder) if path.stem.endswith("-best")]:
        return min(chosen, key=lambda path: path.suffix == ".ckpt")
    nets = {path.with_suffix(""): path for path in nets_within(folder) if path.suffix != ".ckpt"}
    errors = {
        nets[stem]: error
        for run in read_histories(list(runs_within(folder)))
        for net, error in final_errors(run).items()
        if (stem := run.stem.with_name(run.stem.name + net)) in nets
    }
    if not errors:
        raise TrainerError(f"{folder}: no net is named -best, and no run has a net with a validation error")
    return min(errors, key=errors.__getitem__)


def usual_net(folder: Path) -> Path:
    return best_net(folder) if nets_within(folder) and not model_files(folder) else preferred(folder)
