"""Trains a run's iterations, each of them wholly or not at all."""

import copy
import math
import time

from cudatrainer.errors import TrainerError
from cudatrainer.runs.console import Console
from cudatrainer.runs.run import Run
from cudatrainer.runs.state import RunState
from cudatrainer.support.log import log
from cudatrainer.training import schedule
from cudatrainer.training.iteration import Iteration
from cudatrainer.training.loader import Loader


class SharedFailure(TrainerError):
    """Every rank raises it at the same point, so they can still save together."""


class Iterations:
    def __init__(self, run: Run, loader: Loader, console: Console) -> None:
        self._run, self._loader, self._console = run, loader, console
        self.count = 0
        self._began, self._has_room = time.monotonic(), True
        self._backup: tuple[int, RunState] | None = None  # the positions and the state that go with the network's

    def roll_back(self) -> None:
        """Makes the run whole again after a failure, if the iteration began with a backup."""
        run = self._run
        if not run.is_whole and all(run.ranks.from_all(self._backup is not None)):
            assert self._backup
            run.network.roll_back()
            (run.positions, run.state), run.is_whole = self._backup, True

    def _back_up(self) -> None:
        run = self._run
        try:
            run.network.back_up()
        except TrainerError as error:
            self._has_room = False
            log.warning(f"there is no backup of the weights, so a failure loses all since the last save: {error}")
        else:
            self._backup = run.positions, copy.deepcopy(run.state)

    def _take_steps(self, rate: float) -> tuple[int, str]:
        """Returns how many of them it has enqueued, and why that is not all."""
        run, settings, step = self._run, self._run.settings, 0
        try:
            while step < settings.batches_per_iteration:
                self._console.advance(run.positions + step * settings.batch_size)
                with self._loader.next_batch() as batch:
                    run.network.train(batch, rate)
                    step += batch.steps
        except TrainerError as error:
            return step, str(error)
        return step, ""

    def _agree_on(self, failure: str) -> None:
        failures = self._run.ranks.from_all(failure)
        for rank, each in enumerate(failures):
            if each:
                raise SharedFailure(each if len(set(failures)) == 1 else f"{each} (rank {rank})")

    def train_one(self, is_last: bool, is_saved: bool) -> Iteration:
        run, loader, settings, state = self._run, self._loader, self._run.settings, self._run.state
        rate = schedule.learning_rate(settings, run.positions, state.iterations, run.warmup_iterations)
        score_weight = schedule.score_weight(settings, run.positions)
        loader_seconds, self._backup = loader.busy_seconds, None

        run.validation.begin()
        if self.count and not is_saved and self._has_room:
            self._back_up()
        run.is_whole = False
        steps, failure = self._take_steps(rate)
        errors = run.validation.result()  # while the device works through the last steps
        totals = run.network.finish()
        run.network.sit_out(settings.batches_per_iteration - steps)
        try:
            run.network.check_lists()
            run.validation.check_lists()
        except TrainerError as error:
            failure = failure or str(error)

        train_rmse = math.sqrt(totals.squared_error / settings.iteration_size)
        if not failure and not math.isfinite(train_rmse + errors.float_subset):
            failure = f"the loss is NaN or infinite in the iteration after {run.positions:,} positions"
        if not failure and run.network.has_diverged():
            failure = f"a gradient is NaN or infinite in the iteration after {run.positions:,} positions"
        self._agree_on(failure)
        try:
            run.check_replicas()
        except TrainerError as error:
            raise SharedFailure(str(error)) from None
        if settings.average_from is not None and run.positions + settings.iteration_size >= settings.average_from:
            run.network.add_to_average()
        run.positions += settings.iteration_size
        state.iterations += 1
        state.cursor, self.count, run.is_whole = list(loader.cursor), self.count + 1, True
        return Iteration(
            number=self.count - 1,
            is_last=is_last,
            size=settings.iteration_size,
            positions=run.positions,
            elapsed_s=run.ranks.share(time.monotonic() - self._began),
            learning_rate=rate,
            score_weight=score_weight,
            train_rmse=train_rmse,
            validation=errors,
            train_ms=totals.train_ms,
            device_ms=totals.device_ms,
            loader_ms=1000 * (loader.busy_seconds - loader_seconds),
            passes=loader.passes,
        )
