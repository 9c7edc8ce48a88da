"""The speed of each part of training, on real batches. docs/performance.md explains the figures."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.device import open_device, usable_cores
from cudatrainer.device.base import Device
from cudatrainer.diagnostics.harness import Harness
from cudatrainer.diagnostics.profile import profile_step
from cudatrainer.nets.initialization import random_model
from cudatrainer.nets.model import Model
from cudatrainer.optimizers import OptimizerSettings
from cudatrainer.settings import Settings, architecture_of, for_random_weights
from cudatrainer.support.platforms import on_cores
from cudatrainer.support.values import paths
from cudatrainer.training.data import TrainingData
from cudatrainer.training.loader import pinned_ring
from cudatrainer.training.recipes import is_worth_rounding
from cudatrainer.training.validation import Validation
from kernels.spec import Topology

BATCHES = 4
COPY_BYTES = 1 << 28  # larger than any cache

Results: TypeAlias = dict[str, Any]  # what `benchmark --json` prints


def median_milliseconds(work: Callable[[], object], seconds: float) -> float:
    """Runs `work` once to warm up, and then for about `seconds`, but at least three times."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def step_milliseconds(harness: Harness, seconds: float) -> float:
    """The wall time of a step with its upload, in bursts of up to an iteration: the last step of each is slower."""
    burst = min(64, max(1, round(1000 * seconds / 3 / median_milliseconds(lambda: harness.train(1), 0))))
    return median_milliseconds(lambda: harness.train(burst), seconds) / burst


def host_milliseconds(harness: Harness, steps: int) -> float:
    """The processor time that the training thread spends on enqueueing a step."""
    began = time.thread_time()
    harness.enqueue(steps)
    seconds = time.thread_time() - began
    harness.network.finish()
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


def loader_rate(
    data: TrainingData, device: Device, topology: Topology, batch_size: int, threads: int, seconds: float
) -> float:
    """Accepted positions a second, from the files to finished batches, with all of the work on `threads` cores."""
    ring = pinned_ring(device, topology, batch_size, threads)
    with on_cores(threads), data.loader(ring, threads, 0, Cursor()) as loader:

        def take() -> None:
            for _ in range(8 * len(ring)):
                with loader.next_batch() as batch:
                    steps.append(batch.steps)

        steps: list[int] = []
        milliseconds = median_milliseconds(take, seconds)
        return 8 * len(ring) * statistics.mean(steps) * batch_size * 1000 / milliseconds


class Benchmark:
    def __init__(self, settings: Settings, seconds: float = 3) -> None:
        """`seconds` is about what each of the shorter measurements takes."""
        rounded = (
            True if settings.rounded is None and is_worth_rounding(architecture_of(settings)) else settings.rounded
        )
        self._settings, self._seconds = settings.changed(rounded=rounded), seconds  # as a new run has it
        self._data = data = TrainingData(self._settings, DataSet(map(Path, paths(settings.data))), None)
        self.architecture = architecture_of(settings).with_rounding(rounded)
        self.model: Model = random_model(self.architecture, settings.seed, for_random_weights(settings).ft_init)
        records = np.split(data.draw("benchmark", BATCHES * settings.batch_size), BATCHES)
        self.batches = [make_examples(batch, self.architecture, Labelling(symmetries=True)) for batch in records]

    def _open(self, threads: int | None = None) -> Device:
        return open_device(self._settings.device, threads or self._settings.threads)[0]

    def _step(self, threads: int | None = None, trains_ft: bool = True) -> float:
        with self._open(threads) as device:
            harness = Harness(device, self.model, self.batches, OptimizerSettings(trains_ft=trains_ft))
            return step_milliseconds(harness, self._seconds)

    def _iteration(self, harness: Harness, validation: Validation) -> tuple[float, float]:
        """The milliseconds of one as the trainer runs it, and of a bare step. They take at least three turns."""
        network, settings = harness.network, self._settings
        threads, count = network.device.loader_threads, settings.batches_per_iteration
        ring = pinned_ring(network.device, self.architecture.topology, settings.batch_size, threads)
        marks: list[list[float]] = []
        with self._data.loader(ring, threads, 0, Cursor()) as loader:
            network.back_up()  # the first one also takes its memory from the system
            harness.train(1)  # and these compile
            validation.begin()
            validation.result()
            while len(marks) < 3 or marks[-1][-1] - marks[0][0] < 2 * self._seconds:
                marks.append([time.perf_counter()])
                harness.train(count)
                marks[-1].append(time.perf_counter())
                validation.begin()
                network.back_up()
                steps = 0
                while steps < count:
                    with loader.next_batch() as batch:
                        network.train(batch, settings.lr)
                        steps += batch.steps
                validation.result()
                network.finish()
                network.has_diverged()
                loader.wait()  # or it would work on during the bare steps
                marks[-1].append(time.perf_counter())
        bare, whole = 1000 * np.median(np.diff(marks), axis=0)
        return whole, bare / count

    def whole(self) -> Results:
        with self._open() as device:
            harness = Harness(device, self.model, self.batches)
            validation = Validation(harness.network, self._data.validation)

            def validate() -> None:
                validation.begin()
                validation.result()

            iteration, step = self._iteration(harness, validation)
            return {
                "device": f"{device.label}, {device.description}",
                "step_ms": step,
                "host_ms": host_milliseconds(harness, self._steps_in(self._seconds / 4, step)),
                "validation_ms": median_milliseconds(validate, self._seconds / 2),
                "iteration_ms": iteration,
                "share": self._settings.batches_per_iteration * step / iteration,
            }

    @staticmethod
    def _steps_in(seconds: float, step_ms: float) -> int:
        return min(64, max(3, round(1000 * seconds / step_ms)))

    def run(self) -> Results:
        """Each part opens the device anew, so that only one network is in its memory at a time."""
        settings = self._settings
        sizes: Results = {
            "arch": self.architecture.name,
            "width": self.architecture.width,
            "batch_size": settings.batch_size,
        }
        sizes |= {"iteration_size": settings.iteration_size, "validation_size": settings.validation_positions}
        results = sizes | self.whole() | {"frozen_step_ms": self._step(trains_ft=False)}
        with self._open() as device:
            times = profile_step(device, self.model, self.batches, self._steps_in(self._seconds, results["step_ms"]))
            results["kernels"] = [kernel._asdict() for kernel in times]
        with self._open() as device:
            results["copy_bytes_per_second"] = copy_bandwidth(device)
            loading = self._data, device, self.architecture.topology, settings.batch_size
            results["loader"] = [
                {"threads": threads, "positions_per_second": loader_rate(*loading, threads, self._seconds / 2)}
                for threads in sorted({1, settings.threads or usable_cores()})
            ]
        if device.is_host:
            results["one_thread_step_ms"] = self._step(threads=1)
        return results
