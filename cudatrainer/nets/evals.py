"""What the engine makes of a packed net's raw output."""

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.architecture import Architecture

MAX_EVAL = 19999


def score_of(raw: NDArray[np.int32], architecture: Architecture) -> NDArray[np.float64]:
    """The expected result, from 0 to 1."""
    output_scale = architecture.dense[-1].biases.scale
    return 1 / (1 + 10.0 ** (raw * (-architecture.eval_scale / output_scale / architecture.ten_to_one)))


def eval_of(raw: NDArray[np.int32], architecture: Architecture) -> NDArray[np.int64]:
    """The evaluation, in the engine's internal units."""
    output_scale = round(architecture.dense[-1].biases.scale)
    size = (np.abs(raw.astype(np.int64)) * architecture.eval_scale + output_scale // 2) // output_scale
    is_certain = np.abs(score_of(raw, architecture) - 0.5) > 0.5 - 1e-5
    return np.sign(raw) * np.where(is_certain, MAX_EVAL, size)
