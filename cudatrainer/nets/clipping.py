"""Brings loaded weights within the limits that no training step would bring them within."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cudatrainer.nets.model import SLOW, FloatArray, FloatTensors, Model
from cudatrainer.support.log import log
from kernels.spec import Tensor

ROUNDING_MARGIN = 1 - 2**-22  # float32 must not round a bound outwards


def within_clips(model: Model, clips: Mapping[str, float], frozen_variants: Sequence[int]) -> Model:
    """`clips` are by tensor name. Ranger's slow weights are clipped too, or they would pull the others back out."""
    topology = model.architecture.topology
    of_output_buckets = {tensor.name for layer in topology.dense_layers for tensor in layer.tensors}

    def clipped(arrays: FloatTensors) -> FloatTensors:
        changed = {name: arrays[name].clip(-clip, clip) for name, clip in clips.items()}
        for name in of_output_buckets.intersection(changed):
            changed[name][list(frozen_variants)] = arrays[name][list(frozen_variants)]
        return arrays | changed

    extras = {name: clipped(arrays) if name == SLOW else arrays for name, arrays in model.extras.items()}
    return replace(model, weights=clipped(model.weights), extras=extras)


def _within_type(tensor: Tensor, values: FloatArray, addend: float | FloatArray) -> FloatArray:
    """`addend` is the most that packing can add to a value. A value within its clip stays, whatever its type."""
    quantization = tensor.quantization
    if quantization.is_float:
        return values
    limits, unit = np.iinfo(quantization.dtype), ROUNDING_MARGIN / quantization.scale
    low = np.minimum((limits.min - 0.25) * unit + addend, -quantization.clip).astype(np.float32)
    high = np.maximum((limits.max + 0.25) * unit - addend, quantization.clip).astype(np.float32)
    if low.max() <= values.min() and values.max() <= high.min():
        return values
    by_bucket = values.reshape(-1, *low.shape[1:])
    cut = by_bucket.clip(low, high).reshape(values.shape)
    if count := np.count_nonzero(cut != values):
        log.warning(
            f"{count:,} of the {tensor.name} are beyond their clip and would overflow {quantization.dtype}, "
            "so they are cut to what it holds"
        )
    return cut


def within_types(model: Model) -> Model:
    """Cuts each value that is beyond both its clip and its type. `can_overflow` can then go by the clips alone."""
    topology, weights = model.architecture.topology, dict(model.weights)
    for layer in topology.layers:
        addends: dict[Tensor, float | FloatArray] = {}
        if (shared := layer.factorizer) and topology.ft.is_factorized:
            weights[shared.name] = _within_type(shared, weights[shared.name], layer.weights.quantization.clip)
            addends[layer.weights] = np.maximum(np.abs(weights[shared.name]), shared.quantization.clip)
        for tensor in layer.packed_tensors:
            weights[tensor.name] = _within_type(tensor, weights[tensor.name], addends.get(tensor, 0.0))
    return replace(model, weights=weights)
