"""The time of each launcher within real steps, and the bytes that it cannot avoid moving."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, Event, PinnedBatch, Stream
from cudatrainer.diagnostics.harness import Harness
from cudatrainer.nets.listed_rows import rows_by_table
from cudatrainer.nets.model import Model
from cudatrainer.optimizers import USUAL, OptimizerSettings
from kernels.buffers import MAX_STEPS_SINCE_SYNC
from kernels.bursts import BOARD_WORDS
from kernels.launchers import L1Launchers, TableLaunchers
from kernels.spec import BUCKET_ROWS, MAX_PIECES
from kernels.units import in_training

REPORTED_AS = {"accumulate_floats": "accumulate", "keep_deltas": "update_threats"}


class KernelTime(NamedTuple):
    kernel: str
    milliseconds: float
    bytes: int


def _timed(launchers: Any, device: Device, spans: list[tuple[str, Event, Event]]) -> Any:
    """The same tuple of launchers, with each between two events."""

    def timed(launcher: Callable[..., None]) -> Callable[..., None]:
        def launch(stream: Stream, *arguments: object) -> None:
            began, ended = device.event(timed=True), device.event(timed=True)
            stream.record(began)
            launcher(stream, *arguments)
            stream.record(ended)
            spans.append((REPORTED_AS.get(launcher.__name__, launcher.__name__), began, ended))

        return launch

    groups = {
        name: _timed(each, device, spans)
        for name, each in launchers._asdict().items()
        if isinstance(each, L1Launchers | TableLaunchers)
    }
    single = {
        name: timed(each) for name, each in launchers._asdict().items() if callable(each) and name != "scratch_sizes"
    }
    return launchers._replace(**groups, **single)


def _slab_rows(batch: PinnedBatch) -> int:
    """How many rows of all the slabs have a gradient."""
    chunks = batch.chunks.reshape(-1, 4)[: batch.counts.chunks]
    slabs = np.repeat(chunks[:, 2], chunks[:, 1] * MAX_PIECES)
    return len(
        np.unique((slabs * BUCKET_ROWS + batch.features % BUCKET_ROWS)[batch.features != batch.topology.ft.padding])
    )


def _due(rows: int, *used: np.ndarray) -> int:
    """The rows that a step updates on average, from those of its batch and the next. At a sync every row is due."""
    due = int(np.count_nonzero(np.union1d(*used) < rows))
    return due + (rows - due) // MAX_STEPS_SINCE_SYNC


def due_weights(batch: PinnedBatch, following: PinnedBatch) -> int:
    """Of all the tables."""
    topology, ft = batch.topology, batch.topology.ft
    rows = _due(ft.rows, batch.features, following.features) + BUCKET_ROWS * ft.is_factorized + 1
    return (rows + _due(topology.listed_starts[-1], *map(_listed_rows, (batch, following)))) * topology.padded_width


def least_traffic(batch: PinnedBatch, following: PinnedBatch, keeps_slabs: bool) -> dict[str, int]:
    """The bytes of each launcher, if every buffer that it needs crossed the memory bus exactly once.

    Without `keeps_slabs`, as on the CPU, `update_ft` does the work of `sum_ft_gradient` too, and needs no slabs.
    """
    topology, (positions, groups, *_) = batch.topology, batch.counts
    dense = [4 * layer.padded_size for layer in topology.dense_layers]
    l1_parts, *head_parts = (groups * size // topology.output_buckets for size in dense)
    if not keeps_slabs:
        l1_parts = dense[0]  # the CPU sums it by output bucket
    l1, copy_bytes = in_training(topology).form, 2 if topology.is_rounded else 4
    columns, deltas = 2 * positions * topology.padded_width, 4 * positions * l1.outputs
    accumulators = columns * l1.accumulator_type.itemsize
    # CUDA's L1 in floats leaves the accumulator deltas in memory, as float16.
    written_deltas = 2 * columns if keeps_slabs and not (l1.is_bytes or topology.is_flat) else 0
    slabs = 4 * _slab_rows(batch) * topology.padded_width
    plans = int(np.count_nonzero(batch.features != topology.ft.padding))
    # A due row's three floats are read and written, and its copy is written.
    due = _due(topology.ft.rows, batch.features, following.features)
    ft_rows = int((24 + copy_bytes) * due + 24 * (BUCKET_ROWS * topology.ft.is_factorized + 1)) * topology.padded_width
    ft_gradient = (written_deltas or accumulators) + deltas + plans
    used_rows = len(np.unique(batch.features))
    traffic = {
        "accumulate": batch.features.nbytes + copy_bytes * used_rows * topology.padded_width + accumulators,
        "sum_l1": accumulators + dense[0] + deltas,
        "backpropagate_head": 3 * deltas + sum(head_parts),
        "sum_l1_gradient": accumulators + deltas + l1_parts + written_deltas,
        "update_dense": l1_parts + sum(head_parts) + 7 * sum(dense),
    }
    if topology.is_flat:
        gradient = batch.features.nbytes + accumulators + deltas
        return traffic | {
            "decode_boards": 4 * BOARD_WORDS * positions + batch.features.nbytes,
            "sum_flat_gradient": gradient if keeps_slabs else batch.features.nbytes + plans,
            "update_flat": ft_rows + (0 if keeps_slabs else ft_gradient),
        }
    traffic |= {
        "prepare_ft_gradient": batch.features.nbytes + plans,
        "schedule_rows": 4 * 5 * topology.ft.rows,
        "sum_ft_gradient": ft_gradient + slabs if keeps_slabs else 0,
        "update_ft": ft_rows + (slabs if keeps_slabs else ft_gradient),
    }
    if psqt := 4 * sum(layer.padded_size for layer in topology.psqt_layers):
        lists = batch.features.nbytes + 4 * _listed_rows(batch).size
        traffic |= {"sum_psqt": lists + psqt, "sum_psqt_gradient": lists + 5 * psqt}
        traffic["update_dense"] += 10 * psqt
    if topology.has_lists:
        for name, size in _threat_traffic(batch, following, accumulators + deltas, keeps_slabs).items():
            traffic[name] = traffic.get(name, 0) + size
    return traffic


def _listed_rows(batch: PinnedBatch) -> np.ndarray:
    """All the batch's entries in the listed tables."""
    topology = batch.topology
    tables = zip(topology.tables[1:], rows_by_table(batch.features, topology)[1:], topology.listed_starts, strict=False)
    return np.concatenate([np.empty(0, np.uint32), *(rows[rows < table.rows] + first for table, rows, first in tables)])


def _threat_traffic(batch: PinnedBatch, following: PinnedBatch, delta_inputs: int, on_cuda: bool) -> dict[str, int]:
    """What the listed tables add. CUDA computes the deltas again to keep them, and gives each entry a factor."""
    topology, own, slots = batch.topology, _listed_rows(batch), batch.features.size // MAX_PIECES
    rows, used, lists = topology.listed_starts[-1], len(np.unique(own)), 4 * own.size + 8 * slots
    due = _due(rows, own, _listed_rows(following))
    kept, by_row = 2 * slots * topology.padded_width, 4 * own.size
    return {
        "list_threats": batch.features.nbytes + lists,
        "count_threats": lists + 4 * rows,
        "schedule_threat_rows": 4 * 6 * rows + lists + by_row,
        "accumulate": lists + used * topology.padded_width * (1 if topology.is_rounded else 4),
        "update_threats": 25 * due * topology.padded_width + on_cuda * (delta_inputs + 3 * by_row) + 2 * kept + by_row,
    }


def profile_step(
    device: Device, model: Model, batches: list[Examples], steps: int, optimizer: OptimizerSettings = USUAL
) -> list[KernelTime]:
    """Medians over `steps`. All the work goes to one stream here, so that no launcher is timed beside another."""
    spans: list[tuple[str, Event, Event]] = []
    serial, stream = copy.copy(device), device.stream()
    launchers = _timed(device.launchers, device, spans)
    vars(serial).update(stream=lambda: stream, launchers=launchers, recorded=lambda launches: launches)
    harness = Harness(serial, model, batches, optimizer)
    harness.train(2)  # compiles, and touches every page
    spans.clear()
    harness.train(steps)  # in one go, so that the device never waits for the host
    times = defaultdict(list)
    for name, began, ended in spans:
        times[name].append(ended.milliseconds_since(began))
    traffic = least_traffic(harness.batches[0], harness.batches[1 % len(batches)], keeps_slabs=not device.is_host)
    by_step = {
        name: np.reshape(launches, (steps, -1)).sum(axis=1) for name, launches in times.items() if name in traffic
    }
    return [KernelTime(name, float(np.median(each)), traffic[name]) for name, each in by_step.items()]
