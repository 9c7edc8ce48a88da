"""The learning rate and lambda of an iteration."""

import math
from collections.abc import Callable

from cudatrainer.settings import Settings, schedule_positions


def _progress(settings: Settings, positions: int) -> float:
    return min(1.0, positions / (float(settings.training_length) * 1e9))


def _cosine(settings: Settings, positions: int) -> float:
    height = (1 + math.cos(math.pi * _progress(settings, positions))) / 2
    return settings.end_lr + (settings.lr - settings.end_lr) * height


def _linear(settings: Settings, positions: int) -> float:
    return settings.lr + (settings.end_lr - settings.lr) * _progress(settings, positions)


def _exponential(settings: Settings, positions: int) -> float:
    progress = _progress(settings, positions)
    return settings.lr ** (1 - progress) * settings.end_lr**progress


def _step(settings: Settings, positions: int) -> float:
    assert settings.lr_step
    drops = min(positions, max(schedule_positions(settings) - 1, 0)) // settings.lr_step
    return settings.lr * settings.lr_gamma**drops


SCHEDULES: dict[str, Callable[[Settings, int], float]] = {
    "cosine": _cosine,
    "linear": _linear,
    "exponential": _exponential,
    "step": _step,
    "constant": lambda settings, positions: settings.lr,
}


def learning_rate(settings: Settings, positions: int, iteration: int, warmup_iterations: int) -> float:
    """`positions` were trained before the run's `iteration`, which counts from 0."""
    warmup = min(1.0, (iteration + 1) / warmup_iterations) if warmup_iterations else 1.0
    return warmup * SCHEDULES[settings.lr_schedule](settings, positions)


def score_weight(settings: Settings, positions: int) -> float:
    """Lambda."""
    return settings.start_lambda + (settings.end_lambda - settings.start_lambda) * _progress(settings, positions)
