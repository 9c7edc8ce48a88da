"""The best net of a run that has no snapshot yet. A short run never gets one, and may pass its best on the way."""

from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.run import Run
from cudatrainer.runs.writer import Save
from cudatrainer.training.iteration import Iteration, Listener
from cudatrainer.weights_storage import HostCopy


class EarlyBest(Listener):
    """Judges each iteration's net, and keeps the best on the host until the saver next writes."""

    def __init__(self, run: Run, folder: RunFolder, is_asked_for: bool) -> None:
        self._run, self._unsaved = run, list[HostCopy]()
        names = ".ckpt", run.start.net_suffix
        has_snapshot, has_net = run.ranks.share([folder.file(f"-best{suffix}").exists() for suffix in names])
        # It costs a validation in each iteration, or a download in many, so a run that does not ask goes without.
        was_asked_for = run.settings.best_by == "val_rmse" and not (
            run.state.terms and "bestBy" in run.state.terms.chosen
        )
        is_wanted = is_asked_for or was_asked_for or run.state.early_best is not None
        self._is_active = is_wanted and not has_snapshot
        if not has_net:
            run.state.early_best = None

    def after(self, iteration: Iteration) -> None:
        run, state = self._run, self._run.state
        self._is_active &= iteration.positions < run.settings.checkpoint_interval
        if not self._is_active:
            state.early_best, self._unsaved = None, []
            return
        # The iteration's own val_rmse is that of the net which it found, and that one is gone.
        by_validation = run.settings.best_by == "val_rmse"
        metric = run.validation.error_of(run.network.quantized) if by_validation else iteration.train_rmse
        if state.early_best is None or metric < state.early_best:
            copy = run.copy_to_host(Save(iteration.positions, net=True).extent(run.architecture.topology))
            state.early_best, self._unsaved = metric, [copy] if copy else []

    def take_unsaved(self) -> HostCopy | None:
        return self._unsaved.pop() if self._unsaved else None
