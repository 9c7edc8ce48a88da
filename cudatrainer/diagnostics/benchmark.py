"""The speed of each part of training, on real batches. docs/performance.md explains the figures."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cudatrainer.dataset.features import Examples, Labelling, make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.loader import pinned_ring
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.device import open_device, usable_cores
from cudatrainer.device.base import Device
from cudatrainer.diagnostics.profile import profile_step
from cudatrainer.diagnostics.rig import Rig
from cudatrainer.evaluation import Validation
from cudatrainer.initialization import random_model
from cudatrainer.model import Model
from cudatrainer.settings import Settings
from cudatrainer.supply import Supply
from cudatrainer.values import paths
from kernels.common import ENGINE_WIDTH, Shape

BATCHES = 4
COPY_BYTES = 1 << 28  # larger than any cache


def median_milliseconds(work: Callable[[], Any], seconds: float) -> float:
    """Runs `work` once to warm up, and then for about `seconds`, but at least three times."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def step_milliseconds(rig: Rig, seconds: float) -> float:
    """The wall time of a step with its upload, in bursts of up to an iteration: the last step of each is slower."""
    burst = min(64, max(1, round(1000 * seconds / 3 / median_milliseconds(lambda: rig.train(1), 0))))
    return median_milliseconds(lambda: rig.train(burst), seconds) / burst


def host_milliseconds(rig: Rig, steps: int) -> float:
    """The processor time that the training thread spends on enqueueing a step."""
    began = time.thread_time()
    rig.enqueue(steps)
    seconds = time.thread_time() - began
    rig.network.finish()
    return 1000 * seconds / steps


def copy_bandwidth(device: Device) -> float:
    """Bytes read and written a second."""
    stream, (source, target) = device.stream(), (device.allocate(COPY_BYTES // 4, np.uint32) for _ in range(2))
    stream.zero(source)

    def copy_twice() -> None:
        stream.copy(target, source)
        stream.copy(source, target)
        stream.synchronize()

    return 4 * COPY_BYTES * 1000 / median_milliseconds(copy_twice, 0.3)


@contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """Confines this thread, and those that it starts."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def loader_rate(supply: Supply, device: Device, shape: Shape, batch_size: int, threads: int, seconds: float) -> float:
    """Accepted positions a second, from the files to finished batches, with all of the work on `threads` cores."""
    ring = pinned_ring(device, shape, batch_size, threads)
    with _on_cores(threads), supply.loader(ring, threads, 0, Cursor()) as loader:

        def take() -> None:
            for _ in range(8 * len(ring)):
                with loader.next_batch():
                    pass

        return 8 * len(ring) * batch_size * 1000 / median_milliseconds(take, seconds)


class Benchmark:
    def __init__(self, settings: Settings, warn: Callable[[str], None], seconds: float = 3) -> None:
        """`seconds` is about what each of the shorter measurements takes."""
        self._settings, self._seconds = settings, seconds
        self._supply = supply = Supply(settings, DataSet(map(Path, paths(settings.data)), warn), None, warn)
        self.shape = Shape(settings.accumulator_size or ENGINE_WIDTH)
        self.model: Model = random_model(self.shape, settings.seed, settings.ft_init)
        records = np.split(supply.draw("benchmark", BATCHES * settings.batch_size), BATCHES)
        self.batches: list[Examples] = [make_examples(batch, Labelling(symmetries=True)) for batch in records]

    def _open(self, threads: int | None = None) -> Device:
        return open_device(self._settings.device, threads or self._settings.threads)[0]

    def _step(self, threads: int | None = None, trains_ft: bool = True) -> float:
        with self._open(threads) as device:
            return step_milliseconds(Rig(device, self.model, self.batches, trains_ft), self._seconds)

    def _iteration(self, rig: Rig, validation: Validation) -> float:
        """As the trainer runs it."""
        device, settings = rig.network.device, self._settings
        ring = pinned_ring(device, self.shape, settings.batch_size, device.loader_threads)
        times: list[float] = []
        with self._supply.loader(ring, device.loader_threads, 0, Cursor()) as loader:
            while sum(times) < self._seconds:
                began = time.perf_counter()
                validation.begin()
                for _ in range(settings.batches_per_iteration):
                    with loader.next_batch() as batch:
                        rig.network.train(batch, settings.lr)
                validation.result()
                rig.network.finish()
                times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times)

    def _whole(self) -> dict[str, Any]:
        with self._open() as device:
            rig = Rig(device, self.model, self.batches)
            validation = Validation(rig.network, self._supply.validation)

            def validate() -> None:
                validation.begin()
                validation.result()

            step = step_milliseconds(rig, self._seconds)
            return {
                "device": f"{device.label}, {device.description}",
                "step_ms": step,
                "host_ms": host_milliseconds(rig, self._steps_in(self._seconds / 4, step)),
                "validation_ms": median_milliseconds(validate, self._seconds / 2),
                "iteration_ms": self._iteration(rig, validation),
            }

    @staticmethod
    def _steps_in(seconds: float, step_ms: float) -> int:
        return min(64, max(3, round(1000 * seconds / step_ms)))

    def run(self) -> dict[str, Any]:
        """Each part opens the device anew, so that only one network is in its memory at a time."""
        settings = self._settings
        sizes = {"width": self.shape.width, "batch_size": settings.batch_size}
        sizes |= {"iteration_size": settings.iteration_size, "validation_size": settings.validation_positions}
        results = sizes | self._whole() | {"frozen_step_ms": self._step(trains_ft=False)}
        with self._open() as device:
            times = profile_step(device, self.model, self.batches, self._steps_in(self._seconds, results["step_ms"]))
            results["kernels"] = [kernel._asdict() for kernel in times]
        with self._open() as device:
            results["copy_bytes_per_second"] = copy_bandwidth(device)
            loading = self._supply, device, self.shape, settings.batch_size
            results["loader"] = [
                {"threads": threads, "positions_per_second": loader_rate(*loading, threads, self._seconds / 2)}
                for threads in sorted({1, settings.threads or usable_cores()})
            ]
        if device.label == "cpu":
            results["one_thread_step_ms"] = self._step(threads=1)
        return results
