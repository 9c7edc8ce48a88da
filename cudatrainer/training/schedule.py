"""The learning rate and lambda of an iteration."""

import math

from cudatrainer.settings import Settings

WARMUP_ITERATIONS = 50


def _progress(settings: Settings, positions: int) -> float:
    return min(1.0, positions / (settings.training_length * 1e9))


def learning_rate(settings: Settings, positions: int, iteration: int, warmup_iterations: int) -> float:
    """`positions` were trained before the run's `iteration`, which counts from 0."""
    cosine = (1 + math.cos(math.pi * _progress(settings, positions))) / 2
    warmup = min(1.0, (iteration + 1) / warmup_iterations) if warmup_iterations else 1.0
    return warmup * (settings.end_lr + (settings.lr - settings.end_lr) * cosine)


def score_weight(settings: Settings, positions: int) -> float:
    """Lambda."""
    return settings.start_lambda + (settings.end_lambda - settings.start_lambda) * _progress(settings, positions)
