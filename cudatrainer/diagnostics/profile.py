"""The time of each launcher within real steps, and the bytes that it cannot avoid moving."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, Event, PinnedBatch, Stream
from cudatrainer.diagnostics.rig import Rig
from cudatrainer.model import Model
from kernels.common import BUCKET_ROWS, L1_OUTPUTS, MAX_PIECES, MAX_TURNS, Launchers


class KernelTime(NamedTuple):
    kernel: str
    milliseconds: float
    bytes: int


class _Timed:
    """Stands in for a module of launchers, and puts each launcher between two events."""

    def __init__(self, launchers: Any, device: Device, spans: list[tuple[str, Event, Event]]) -> None:
        self._launchers, self._device, self._spans = launchers, device, spans

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def launch(stream: Stream, *arguments: Any) -> None:
            began, ended = self._device.event(timed=True), self._device.event(timed=True)
            stream.record(began)
            getattr(self._launchers, name)(stream, *arguments)
            stream.record(ended)
            self._spans.append((name, began, ended))

        return launch


def _slab_rows(batch: PinnedBatch) -> int:
    """How many rows of all the slabs have a gradient."""
    chunks = batch.chunks.reshape(-1, 4)[: batch.counts.chunks]
    slabs = np.repeat(chunks[:, 2], chunks[:, 1] * MAX_PIECES)
    return len(np.unique((slabs * BUCKET_ROWS + batch.features % BUCKET_ROWS)[batch.features != batch.shape.padding]))


def least_traffic(batch: PinnedBatch, following: PinnedBatch, keeps_slabs: bool) -> dict[str, int]:
    """The bytes of each launcher, if every buffer that it needs crossed the memory bus exactly once.

    Without `keeps_slabs`, as on the CPU, `update_ft` does the work of `sum_ft_gradient` too, and needs no slabs.
    """
    shape, (positions, groups, *_) = batch.shape, batch.counts
    dense = [4 * math.prod(size) for size in shape.layers[1:]]
    l1_parts, *head_parts = (groups * size // shape.variants for size in dense)
    accumulators, errors = 2 * positions * shape.width, 4 * positions * L1_OUTPUTS
    slabs, plans = 4 * _slab_rows(batch) * shape.width, int(np.count_nonzero(batch.features != shape.padding))
    # Once in MAX_TURNS steps every row is due. A row's three floats are read and written, and its mirror is written.
    due = np.count_nonzero(np.union1d(batch.features, following.features) != shape.padding)
    due += (shape.inputs - due) // MAX_TURNS
    ft_rows = int(26 * due + 24 * (BUCKET_ROWS + 1)) * shape.width
    ft_gradient = accumulators + errors + plans
    return {
        "prepare_ft_gradient": batch.features.nbytes + plans,
        "schedule_rows": 4 * 5 * shape.inputs,
        "accumulate": batch.features.nbytes + 2 * len(np.unique(batch.features)) * shape.width + accumulators,
        "sum_l1": accumulators + dense[0] + errors,
        "backpropagate_head": 3 * errors + sum(head_parts),
        "sum_l1_gradient": accumulators + errors + l1_parts,
        "sum_ft_gradient": ft_gradient + slabs if keeps_slabs else 0,
        "update_ft": ft_rows + (slabs if keeps_slabs else ft_gradient),
        "update_dense": l1_parts + sum(head_parts) + 7 * sum(dense),
    }


def profile_step(device: Device, model: Model, batches: list[Examples], steps: int) -> list[KernelTime]:
    """Medians over `steps`. All the work goes to one stream here, so that no launcher is timed beside another."""
    spans: list[tuple[str, Event, Event]] = []
    serial, stream = copy.copy(device), device.stream()
    forward, backward, optimizer, plans = (_Timed(module, device, spans) for module in device.launchers[:4])
    launchers = Launchers(forward, backward, optimizer, plans, *device.launchers[4:])
    vars(serial).update(stream=lambda: stream, launchers=launchers)
    rig = Rig(serial, model, batches)
    rig.train(2)  # compiles, and touches every page
    spans.clear()
    rig.train(steps)  # in one go, so that the device never waits for the host
    times = defaultdict(list)
    for name, began, ended in spans:
        times[name].append(ended.milliseconds_since(began))
    traffic = least_traffic(rig.batches[0], rig.batches[1 % len(batches)], keeps_slabs=device.label != "cpu")
    by_step = {name: np.reshape(launches, (steps, -1)).sum(axis=1) for name, launches in times.items()}
    return [KernelTime(name, float(np.median(each)), traffic[name]) for name, each in by_step.items()]
