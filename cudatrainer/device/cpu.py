"""The CPU as a device: a stream is a thread that runs its queue in order, and kernels share one thread pool."""

import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import psutil
from numba.core.dispatcher import Dispatcher
from numpy.typing import DTypeLike

from cudatrainer.device.base import Device
from cudatrainer.errors import TrainerError
from cudatrainer.support.compile_cache import cached_cpu_kernel
from cudatrainer.support.platforms import processor_name
from cudatrainer.support.text import plural
from kernels.buffers import FtOrder
from kernels.cpu import byte_l1, flat, float_l1, forward, head, listed, optimizer, plans, psqt
from kernels.launchers import L1Launchers, Launchers, TableLaunchers, nothing

CACHE_LINE = 64

Result = TypeVar("Result")


class CpuEvent:
    def __init__(self) -> None:
        self.reached: Future[float] = Future()
        self.reached.set_result(0.0)

    def synchronize(self) -> None:
        self.reached.result()

    def milliseconds_since(self, earlier: "CpuEvent") -> float:
        return 1000 * (self.reached.result() - earlier.reached.result())


class CpuStream:
    def __init__(self, pool: ThreadPoolExecutor, threads: int) -> None:
        self._pool, self._threads = pool, threads
        self._queue = ThreadPoolExecutor(1, "stream")
        self._failure: Exception | None = None

    def _enqueue(self, operation: Callable[..., Result], *arguments: object) -> Future[Result]:
        def run() -> Result:
            # As in CUDA, a failure sticks, and shows when somebody waits.
            if self._failure:
                raise self._failure
            try:
                return operation(*arguments)
            except Exception as error:
                self._failure = error
                raise

        return self._queue.submit(run)

    def _run_kernel(self, kernel: Dispatcher, tasks: int, arguments: tuple[object, ...]) -> None:
        """The stream's own thread works too, so a short kernel waits for no thread to wake."""
        shared = np.array([0, tasks], np.int64)
        helpers = [self._pool.submit(kernel, shared, *arguments) for _ in range(min(tasks, self._threads) - 1)]
        kernel(shared, *arguments)
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def launch(self, kernel: Dispatcher, blocks: int, *arguments: object) -> None:
        self._enqueue(self._run_kernel, cached_cpu_kernel(kernel), blocks, arguments)

    def zero(self, buffer: np.ndarray) -> None:
        self._enqueue(buffer.fill, 0)

    def upload(self, target: np.ndarray, source: np.ndarray) -> None:
        self._enqueue(np.copyto, target, source, "no")

    download = upload

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        pieces = np.array_split(target, self._threads), np.array_split(source, self._threads)
        self._enqueue(lambda: list(self._pool.map(np.copyto, *pieces)))

    def record(self, event: CpuEvent) -> None:
        event.reached = self._enqueue(time.perf_counter)

    def wait(self, event: CpuEvent) -> None:
        self._enqueue(event.reached.result)

    def synchronize(self) -> None:
        self._enqueue(time.perf_counter).result()

    def abandon(self) -> None:
        self._failure = TrainerError("the device is closed")
        self._queue.shutdown(wait=False)


class CpuDevice(Device):
    label, is_host = "cpu", True
    # A table's update sums its gradient too, so that it steps each part while that is in the cache.
    launchers = Launchers(
        forward.accumulate,
        forward.accumulate,
        L1Launchers(byte_l1.sum_l1, byte_l1.sum_l1_gradient),
        L1Launchers(float_l1.sum_l1, float_l1.sum_l1_gradient),
        head.score,
        head.backpropagate_head,
        psqt.sum_psqt,
        psqt.sum_psqt_gradient,
        TableLaunchers(plans.prepare_ft_gradient, plans.schedule_rows, nothing, optimizer.update_ft),
        TableLaunchers(nothing, nothing, flat.sum_flat_gradient, flat.update_flat),
        TableLaunchers(listed.count_threats, listed.schedule_threat_rows, listed.keep_deltas, listed.update_threats),
        flat.decode_boards,
        listed.list_threats,
        optimizer.update_dense,
        optimizer.quantize_ft,
        optimizer.add_to_mean,
        FtOrder.BY_TILE,
        head.LINE_ROOM,
        optimizer.scratch_sizes,
    )

    def __init__(self, threads: int) -> None:
        self.description = f"{processor_name()}, {threads} {plural('thread', threads)}"
        self.loader_threads = 1 + threads // 16
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "kernel")
        self._streams: list[CpuStream] = []
        self._allocated, self._installed = 0, psutil.virtual_memory().total

    def allocate(self, count: int, dtype: DTypeLike) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        # The system would grant the memory now, and kill the process when it is touched.
        if self._allocated + size > self._installed:
            raise TrainerError(
                f"too little memory: this machine has {self._installed >> 20} MB and the run needs over "
                f"{self._allocated + size >> 20} MB; lower --batchSize, --accumulatorSize or --validationPositions"
            )
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        self._count(size)
        weakref.finalize(memory, self._count, -size)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + size].view(dtype)

    allocate_pinned = allocate

    def _count(self, size: int) -> None:
        self._allocated += size

    def stream(self) -> CpuStream:
        self._streams.append(CpuStream(self._pool, self._threads))
        return self._streams[-1]

    def event(self, timed: bool = False) -> CpuEvent:
        return CpuEvent()

    def close(self) -> None:
        for stream in self._streams:
            stream.abandon()
        self._pool.shutdown()
