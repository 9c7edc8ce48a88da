"""The listeners that write no file. The others are `tables.ProgressTable` and `saver.Saver`."""

import math

from cudatrainer.dataset.hold_out import Worth
from cudatrainer.runs.console import Console
from cudatrainer.runs.run import Run
from cudatrainer.runs.tables import TEST_LABELS
from cudatrainer.support.log import log, only_reporting
from cudatrainer.support.text import flowed, plural
from cudatrainer.support.values import abbreviated
from cudatrainer.training.iteration import Iteration, Listener

REPORT_SECONDS = 10
MEMORISING_PASSES = 4
MEMORISING_RISE = 1.05  # of a held-out error over its lowest, while the training error is at its lowest


class ConsoleReport(Listener):
    """A few lines after the first iteration, after the last, and now and then between."""

    def __init__(self, run: Run, console: Console) -> None:
        self._run, self._console = run, console
        self._reported_at, self._reported_positions = 0.0, run.positions

    def after(self, iteration: Iteration) -> None:
        self._console.show_error(iteration.train_rmse)
        seconds = iteration.elapsed_s - self._reported_at
        if iteration.number > 0 and not iteration.is_last and seconds < REPORT_SECONDS:
            return
        evals = self._run.test_evals()  # all ranks take part
        with only_reporting():
            self._report(iteration, seconds, evals)

    def _report(self, iteration: Iteration, seconds: float, evals: list[int]) -> None:
        validation = iteration.validation
        overall = (iteration.positions - self._reported_positions) / seconds
        self._reported_at, self._reported_positions = iteration.elapsed_s, iteration.positions
        tasks = {
            "training": (iteration.size, iteration.train_ms),
            "loading": (iteration.size, iteration.loader_ms),
            "validation": (self._run.validation.size, validation.milliseconds),
        }
        speeds = (f"{task} {abbreviated(1000 * n / max(ms, 1e-3))}" for task, (n, ms) in tasks.items())
        limit = max(tasks, key=lambda task: tasks[task][1])
        labelled = (f"{label} {value:+}" for label, value in zip(TEST_LABELS, evals, strict=True))
        of_what = "on training data" if self._run.worth == Worth.TRAINING else "validation"
        lines = (
            f"Iteration {iteration.number}: {self._console.how_far(iteration.positions, overall)}",
            f"  rate {iteration.learning_rate:.3g}, lambda {iteration.score_weight:.3f}",
            f"  train RMSE {iteration.train_rmse:.5f}, {of_what} {validation.packed:.5f} "
            f"(subset: float {validation.float_subset:.5f}, packed {validation.packed_subset:.5f})",
            flowed("  positions/s: ", [f"{abbreviated(overall)} overall", *speeds, f"limited by {limit}"]),
            flowed("  test positions: ", labelled),
        )
        self._console.say("\n".join(lines))


class DataWarnings(Listener):
    def __init__(self, run: Run) -> None:
        self._records, self._damage = run.start.data.training.records, run.training_data.damage
        # Large sets are also passed over many times, but they outnumber the weights.
        self._may_memorise = self._records < math.prod(run.architecture.topology.table_layers[0].shape)
        self._can_tell, self._lowest, self._lowest_in_training = run.worth != Worth.TRAINING, math.inf, math.inf

    def after(self, iteration: Iteration) -> None:
        error = iteration.validation.packed
        has_risen = error > MEMORISING_RISE * self._lowest and iteration.train_rmse < self._lowest_in_training
        self._lowest = min(self._lowest, error)
        self._lowest_in_training = min(self._lowest_in_training, iteration.train_rmse)
        if self._may_memorise and iteration.passes >= MEMORISING_PASSES and (has_risen or not self._can_tell):
            self._may_memorise = False
            sign = f"its validation error has risen from {self._lowest:.4f} to {error:.4f}" if self._can_tell else ""
            log.warning(
                f"the data has only {self._records:,} positions and has been seen {iteration.passes} times: the net is "
                f"memorising it, and {sign or 'no held-out data shows how much'}. Add data, or shorten the run"
            )

    def end(self) -> None:
        for (path, unit), count in self._damage.by_file.items():
            log.warning(f"{path}: skipped {count} invalid {plural(unit, count)}")


class StartError(Listener):
    """Keeps the error of the trained net that a run begins from, to stand beside the final one."""

    def __init__(self, run: Run) -> None:
        self._is_due = run.positions == 0 and bool(run.settings.net or run.settings.resume)
        self.rmse: float | None = None

    def after(self, iteration: Iteration) -> None:
        if self._is_due and iteration.number == 0:
            self.rmse = iteration.validation.packed


class BestChoice(Listener):
    """Keeps the metric of --bestBy in the run's state, and says whether a snapshot is the best yet.

    A net is judged by its own validation error. The training error is too noisy for that, and so counts by its mean
    since the last snapshot, as the validation error does in a run of release 0.2.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    def after(self, iteration: Iteration) -> None:
        state, settings = self._run.state, self._run.settings
        state.interval_total += iteration.validation.packed if settings.best_by == "val_rmse" else iteration.train_rmse
        state.interval_iterations += 1
        state.metric, state.is_best = state.interval_total / state.interval_iterations, False
        if iteration.milestone(settings.checkpoint_interval) is not None:
            metric = state.metric = self._run.metric()
            if metric is not None and (state.best_metric is None or metric < state.best_metric):
                state.best_metric, state.is_best = metric, True
            state.interval_total, state.interval_iterations = 0.0, 0
