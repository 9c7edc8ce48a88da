"""What the engine makes of a packed net's raw output."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture, EvalRule

MAX_EVAL = 19999


def score_of(raw: NDArray[np.int32], architecture: Architecture) -> NDArray[np.float64]:
    """The expected result, from 0 to 1."""
    scale, one = architecture.eval_ratio
    unit = scale / one / architecture.ten_to_one
    with np.errstate(over="ignore"):
        return 1 / (1 + 10.0 ** (raw * -unit))


def is_certain(raw: NDArray[np.int32], architecture: Architecture) -> NDArray[np.bool_]:
    return np.abs(score_of(raw, architecture) - 0.5) > 0.5 - 1e-5


def eval_of(raw: NDArray[np.int32], architecture: Architecture) -> NDArray[np.int64]:
    """The evaluation, in the engine's internal units."""
    scale, one = architecture.eval_ratio
    scaled = np.abs(raw.astype(np.int64)) * scale
    if architecture.eval_rule is not EvalRule.CAISSA:
        return np.sign(raw) * (scaled // one)
    size = (scaled + one // 2) // one
    return np.sign(raw) * np.where(is_certain(raw, architecture), MAX_EVAL, size)
