"""Fits a run's iteration, warm-up and end to the length of its schedule."""

from cudatrainer.settings import CAISSA, Settings, schedule_positions
from kernels.spec import ceil_div

FEWEST_ITERATIONS = 32  # the rate changes once an iteration, and a run ends only with one
WARMUP_ITERATIONS = 50  # of a run that begins from trained weights, unless it says otherwise


def fitting_iteration(length: int, batch_size: int) -> int:
    """The usual one, unless the schedule would then have too few."""
    return min(max(length // FEWEST_ITERATIONS // batch_size, 1) * batch_size, Settings.positions_per_iteration)


def _iterations(settings: Settings) -> int:
    return ceil_div(schedule_positions(settings), settings.iteration_size)


def usual_warmup(settings: Settings) -> int:
    return min(WARMUP_ITERATIONS, _iterations(settings) // 10)


def within_the_schedule(settings: Settings) -> Settings:
    """Shortens an iteration or a warm-up that would outlast the whole schedule."""
    length = schedule_positions(settings)
    if settings.iteration_size > max(length, settings.batch_size):
        settings = settings.changed(positions_per_iteration=fitting_iteration(length, settings.batch_size))
    if (settings.warmup_iterations or 0) > _iterations(settings):
        settings = settings.changed(warmup_iterations=usual_warmup(settings))
    return settings


def end_of(asked: Settings, settings: Settings, is_stage: bool, is_released: bool) -> int | None:
    """Where the run stops, if anywhere. A new length takes the place of the `stopAt` that went with the old one."""
    if asked.stop_at is not None:
        return schedule_positions(settings) if asked.is_outdated("stop_at") and not is_released else asked.stop_at
    return schedule_positions(settings) if is_stage or settings.recipe not in (None, CAISSA) else None
