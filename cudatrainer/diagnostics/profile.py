"""The time of each launcher within real steps, and the bytes that it cannot avoid moving."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, Event, PinnedBatch, Stream
from cudatrainer.diagnostics.rig import Rig
from cudatrainer.model import Model
from kernels.common import BUCKET_ROWS, L1_OUTPUTS


class KernelTime(NamedTuple):
    kernel: str
    milliseconds: float
    bytes: int


class _Timed:
    """Stands in for a module of launchers, and puts each launcher between two events."""

    def __init__(self, launchers: Any, device: Device, spans: list[tuple[str, Event, Event]]) -> None:
        self._launchers, self._device, self._spans = launchers, device, spans

    def __getattr__(self, name: str) -> Callable[..., None]:
        def launch(stream: Stream, *arguments: Any) -> None:
            began, ended = self._device.event(timed=True), self._device.event(timed=True)
            stream.record(began)
            getattr(self._launchers, name)(stream, *arguments)
            stream.record(ended)
            self._spans.append((name, began, ended))

        return launch


def least_traffic(batch: PinnedBatch, clears_slabs: bool) -> dict[str, int]:
    """The bytes of each launcher, if every buffer that it needs crossed the memory bus exactly once."""
    shape, (positions, groups, _, segments) = batch.shape, batch.counts
    ft, *dense = (4 * math.prod(size) for size in shape.layers)
    l1_parts, *head_parts = (groups * size // shape.variants for size in dense)
    accumulators, errors = 2 * positions * shape.width, 4 * positions * L1_OUTPUTS
    slabs, plans = 4 * segments * BUCKET_ROWS * shape.width, int(np.count_nonzero(batch.features != shape.padding))
    return {
        "prepare_ft_gradient": batch.features.nbytes + plans + slabs * clears_slabs,
        "accumulate": batch.features.nbytes + 2 * len(np.unique(batch.features)) * shape.width + accumulators,
        "sum_l1": accumulators + dense[0] + errors,
        "backpropagate_head": 4 * errors + sum(head_parts),
        "sum_l1_gradient": accumulators + errors + l1_parts,
        "sum_ft_gradient": accumulators + 2 * errors + plans + slabs,
        "update_dense": l1_parts + sum(head_parts) + 7 * sum(dense),
        "update_ft": slabs + 6 * ft + 2 * shape.inputs * shape.width,
    }


def profile_step(device: Device, model: Model, batches: list[Examples], steps: int) -> list[KernelTime]:
    """Medians over `steps`. All the work goes to one stream here, so that no launcher is timed beside another."""
    spans: list[tuple[str, Event, Event]] = []
    serial, stream = copy.copy(device), device.stream()
    timed = (_Timed(module, device, spans) for module in device.launchers[:3])
    vars(serial).update(stream=lambda: stream, launchers=device.launchers._make([*timed, device.launchers.ft_layout]))
    rig = Rig(serial, model, batches)
    rig.train(2)  # compiles, and touches every page
    spans.clear()
    rig.train(steps)  # in one go, so that the device never waits for the host
    totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * steps)
    for index, (name, began, ended) in enumerate(spans):
        totals[name][index * steps // len(spans)] += ended.milliseconds_since(began)
    traffic = least_traffic(rig.batches[0], clears_slabs=device.label != "cpu")
    return [KernelTime(name, statistics.median(times), traffic[name]) for name, times in totals.items()]
