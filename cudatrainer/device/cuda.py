"""An NVIDIA card as a device, through cuda-python's driver API. Every call is checked.

Kernels are launched by hand, from a parameter block that is laid out once. numba's dispatcher would take up to
0.1 ms a launch, and a step has a dozen.
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self, TypeAlias, cast

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from cudatrainer.device import cuda_compiler
from cudatrainer.device.base import Device, Launches, Stream
from cudatrainer.device.toolkit import OLDEST_MAJOR, ToolkitError, dotted, extra_for, find_toolkit
from cudatrainer.errors import TrainerError
from cudatrainer.support.platforms import DRIVER_LIBRARY, driver_version
from kernels import backward, forward, optimizer
from kernels.buffers import FtOrder
from kernels.cuda import flat, float_l1, head, listed, listed_gradient, plans, psqt
from kernels.cuda.kernel import Kernel
from kernels.launchers import L1Launchers, Launchers, TableLaunchers, nothing

SUCCESS = driver.CUresult.CUDA_SUCCESS
OLDEST_CAPABILITY = 7, 5
MAX_LOADER_THREADS = 16

DriverCall: TypeAlias = Callable[..., tuple[Any, ...]]  # gives a status and then the results


class CudaError(TrainerError):
    def __init__(self, function: DriverCall, status: driver.CUresult) -> None:
        found, text = driver.cuGetErrorString(status)
        super().__init__(
            f"{function.__name__} failed with {status.name}" + (f" ({text.decode()})" if found == SUCCESS else "")
        )
        self.status = status


def check(function: DriverCall, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != SUCCESS:
        raise CudaError(function, status)
    return results[0] if len(results) == 1 else results


class CudaBuffer:
    __slots__ = ("address", "dtype", "size")

    def __init__(self, address: int, size: int, dtype: np.dtype[np.generic]) -> None:
        self.address, self.size, self.dtype = address, size, dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, span: slice) -> Self:
        start, stop, _ = span.indices(self.size)
        return type(self)(self.address + start * self.dtype.itemsize, stop - start, self.dtype)

    def view(self, dtype: DTypeLike) -> Self:
        dtype = np.dtype(dtype)
        return type(self)(self.address, self.nbytes // dtype.itemsize, dtype)


class LoadedKernel:
    """A kernel's function, and the table of pointers to its parameters that a launch takes."""

    def __init__(self, kernel: Kernel, function: driver.CUfunction) -> None:
        self.function, self._kernel = function, kernel
        self._kinds = [(each.dtype, each.is_pointer, each.floats) for each in kernel.parameters]
        codes = "".join(
            "Q" if is_pointer else "f" * floats or np.dtype(dtype).char for dtype, is_pointer, floats in self._kinds
        )
        self._layout = struct.Struct(codes)
        self._values = (ctypes.c_uint64 * len(codes))()
        offsets = (struct.calcsize(codes[: k + 1]) - struct.calcsize(code) for k, code in enumerate(codes))
        self._table = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(self._values) + offset for offset in offsets))

    def parameters(self, arguments: tuple[Any, ...]) -> int:
        """The driver copies the values during the launch call, so the block can be reused at once."""
        values: list[float] = []
        for (dtype, is_pointer, floats), argument in zip(self._kinds, arguments, strict=True):
            if is_pointer and argument.dtype.type is not dtype:
                raise TypeError(f"{self._kernel.name} takes a buffer of {dtype.__name__}, not of {argument.dtype}")
            values += (argument.address,) if is_pointer else argument if floats else (argument,)
        self._layout.pack_into(self._values, 0, *values)
        return ctypes.addressof(self._table)


class CudaEvent:
    def __init__(self, device: "CudaDevice", timed: bool) -> None:
        # Loader threads wait on the untimed events, and should sleep rather than spin.
        flags = driver.CUevent_flags
        untimed = flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC
        self._call = device.call
        self.handle = device.create(driver.cuEventCreate, driver.cuEventDestroy, 0 if timed else int(untimed))

    def synchronize(self) -> None:
        self._call(driver.cuEventSynchronize, self.handle)

    def milliseconds_since(self, earlier: "CudaEvent") -> float:
        return self._call(driver.cuEventElapsedTime, earlier.handle, self.handle)


class CudaStream:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self._call = device, device.call
        non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._handle = device.create(driver.cuStreamCreate, driver.cuStreamDestroy, non_blocking)

    def launch(self, kernel: Kernel, blocks: int, *arguments: object) -> None:
        loaded, grid = self._device.load(kernel), (blocks, 1, 1, kernel.threads, 1, 1)
        try:
            self._call(driver.cuLaunchKernel, loaded.function, *grid, 0, self._handle, loaded.parameters(arguments), 0)
        except CudaError as error:
            error.args = (f"{error}, at the kernel {kernel.name}",)  # its own fault only under CUDA_LAUNCH_BLOCKING=1
            raise

    def zero(self, buffer: CudaBuffer) -> None:
        self._call(driver.cuMemsetD32Async, buffer.address, 0, buffer.nbytes // 4, self._handle)

    def upload(self, target: CudaBuffer, source: np.ndarray) -> None:
        assert source.flags.c_contiguous and (source.dtype, source.size) == (target.dtype, target.size)
        self._call(driver.cuMemcpyHtoDAsync, target.address, source.ctypes.data, source.nbytes, self._handle)

    def download(self, target: np.ndarray, source: CudaBuffer) -> None:
        assert target.flags.c_contiguous and (source.dtype, source.size) == (target.dtype, target.size)
        self._call(driver.cuMemcpyDtoHAsync, target.ctypes.data, source.address, target.nbytes, self._handle)

    def copy(self, target: CudaBuffer, source: CudaBuffer) -> None:
        assert target.nbytes == source.nbytes
        self._call(driver.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, self._handle)

    def record(self, event: CudaEvent) -> None:
        self._call(driver.cuEventRecord, event.handle, self._handle)

    def wait(self, event: CudaEvent) -> None:
        self._call(driver.cuStreamWaitEvent, self._handle, event.handle, 0)

    def synchronize(self) -> None:
        self._call(driver.cuStreamSynchronize, self._handle)

    def capture(self, launches: Launches) -> driver.CUgraphExec:
        """Makes a graph of launches whose kernels are loaded. They do not run now."""
        # The other modes forbid some calls meanwhile, which a loader thread or a finalizer may well make.
        self._call(driver.cuStreamBeginCapture, self._handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            launches(self)
        finally:
            graph = self._device.create(driver.cuStreamEndCapture, driver.cuGraphDestroy, self._handle)
        return self._device.create(driver.cuGraphInstantiate, driver.cuGraphExecDestroy, graph, 0)

    def replay(self, graph: driver.CUgraphExec) -> None:
        self._call(driver.cuGraphLaunch, graph, self._handle)


def device_count() -> int:
    try:
        check(driver.cuInit, 0)
    except RuntimeError as error:
        raise TrainerError(f"{DRIVER_LIBRARY} cannot be loaded; install the driver's libraries") from error
    except CudaError as error:
        raise TrainerError(f"{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES") from error
    return check(driver.cuDeviceGetCount)


def _check_toolkit() -> None:
    newest = driver_version()
    assert newest
    if newest[0] < OLDEST_MAJOR:
        raise TrainerError(f"the driver supports only CUDA {dotted(newest)}; update it to version 525 or later")
    try:
        toolkit = find_toolkit()
    except ToolkitError as error:
        raise TrainerError(f"{error}; {extra_for(newest)}, or set CUDA_HOME to a toolkit") from error
    for name, remedy in toolkit.remedies(newest).items():
        raise TrainerError(f"{name} {dotted(toolkit.versions()[name])} is {remedy}")


@contextmanager
def _borrowing(context: driver.CUcontext) -> Iterator[None]:
    """For finalizers: the collector may run one in the middle of another device's work."""
    previous = driver.cuCtxGetCurrent()[1]
    driver.cuCtxSetCurrent(context)
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(previous or 0)


def _free_pinned(context: driver.CUcontext, address: int) -> None:
    with _borrowing(context):
        driver.cuMemFreeHost(address)


class CudaDevice(Device):
    is_host = False
    launchers = Launchers(
        forward.accumulate,
        forward.accumulate_floats,
        L1Launchers(forward.sum_l1, backward.sum_l1_gradient),
        L1Launchers(float_l1.sum_l1, float_l1.sum_l1_gradient),
        head.score,
        head.backpropagate_head,
        psqt.sum_psqt,
        psqt.sum_psqt_gradient,
        TableLaunchers(plans.prepare_ft_gradient, plans.schedule_rows, backward.sum_ft_gradient, optimizer.update_ft),
        TableLaunchers(nothing, nothing, flat.sum_flat_gradient, flat.update_flat),
        TableLaunchers(
            listed.count_threats,
            listed.schedule_threat_rows,
            listed_gradient.keep_deltas,
            listed_gradient.update_threats,
        ),
        flat.decode_boards,
        listed.list_threats,
        optimizer.update_dense,
        optimizer.quantize_ft,
        optimizer.add_to_mean,
        FtOrder.BY_ROW,
        head.LINE_ROOM,
        backward.scratch_sizes,
    )

    def __init__(self, ordinal: int, threads: int) -> None:
        if ordinal >= (count := device_count()):
            raise TrainerError(f"there is no device {ordinal}; this machine has {count}, numbered from 0")
        self._handle = check(driver.cuDeviceGet, ordinal)
        name = check(driver.cuDeviceGetName, 256, self._handle).split(b"\0")[0].decode()
        self.capability = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < OLDEST_CAPABILITY:
            raise TrainerError("the {} is sm_{}{}; sm_75 or later is needed".format(name, *self.capability))
        _check_toolkit()

        # The primary context is kept for the life of the process, as numba and PyTorch keep it.
        self._context = check(driver.cuDevicePrimaryCtxRetain, self._handle)
        self._user: int | None = None  # the thread that is known to have the context current
        self._owned: list[tuple[DriverCall, object]] = []
        self._pinned: list[ctypes.Array[ctypes.c_uint8]] = []
        self.kernels: dict[Kernel, LoadedKernel] = {}
        self._allocated = 0
        self.label, self.loader_threads = f"cuda:{ordinal}", min(threads, MAX_LOADER_THREADS)
        memory = self.call(driver.cuMemGetInfo)[1]
        self.description = "{}, sm_{}{}, {:.0f} GB".format(name, *self.capability, memory / 2**30)
        try:
            # This proves the whole toolchain before any output is touched.
            self.load(optimizer.dense_update_kernel(False))
        except TrainerError:
            raise
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise TrainerError(f"no kernel compiles for the {name} ({cause}); update the CUDA packages") from error

    def attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(driver.cuDeviceGetAttribute, attribute, self._handle)

    def call(self, function: DriverCall, *arguments: object) -> Any:
        """A checked call in this device's context, from any thread."""
        if self._context is None:
            raise TrainerError("the device is closed")
        if self._user != threading.get_ident():
            check(driver.cuCtxSetCurrent, self._context)
        return check(function, *arguments)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        check(driver.cuCtxSetCurrent, self._context or 0)
        self._user = threading.get_ident()
        try:
            yield
        finally:
            self._user = None

    def create(self, constructor: DriverCall, destructor: DriverCall, *arguments: object) -> Any:
        self._owned.append((destructor, self.call(constructor, *arguments)))
        return self._owned[-1][1]

    def load(self, kernel: Kernel) -> LoadedKernel:
        if kernel not in self.kernels:
            check(driver.cuCtxSetCurrent, self._context)  # numba asks which device is current
            binary = cuda_compiler.build(kernel, self.capability)
            module = self.create(driver.cuModuleLoadData, driver.cuModuleUnload, binary.cubin)
            function = self.call(driver.cuModuleGetFunction, module, binary.entry.encode())
            self.kernels[kernel] = LoadedKernel(kernel, function)
        return self.kernels[kernel]

    def recorded(self, launches: Launches) -> Launches:
        only_loading = SimpleNamespace(launch=lambda kernel, *_: self.load(kernel))
        launches(cast(Stream, only_loading))
        graph = self.stream().capture(launches)
        return lambda stream: cast(CudaStream, stream).replay(graph)

    def allocate(self, count: int, dtype: DTypeLike) -> CudaBuffer:
        buffer = CudaBuffer(0, count, np.dtype(dtype))
        try:
            buffer.address = int(self.create(driver.cuMemAlloc, driver.cuMemFree, buffer.nbytes))
        except CudaError as error:
            if error.status != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            available = self._allocated + self.call(driver.cuMemGetInfo)[0]
            raise TrainerError(
                f"too little device memory: {self.label} has {available >> 20} MB for this run, which needs over "
                f"{self._allocated + buffer.nbytes >> 20} MB; free the card, or lower --batchSize or --accumulatorSize"
            ) from None
        self._allocated += buffer.nbytes
        return buffer

    def allocate_pinned(self, count: int, dtype: DTypeLike) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        address = int(self.call(driver.cuMemHostAlloc, size, 0))
        memory = (ctypes.c_uint8 * size).from_address(address)
        ctypes.memset(address, 0, size)
        # Freed when the device is closed and the last view of it is gone, so that no array ever dangles.
        weakref.finalize(memory, _free_pinned, self._context, address).atexit = False
        self._pinned.append(memory)
        return np.frombuffer(memoryview(memory), dtype)

    def stream(self) -> CudaStream:
        return CudaStream(self)

    def event(self, timed: bool = False) -> CudaEvent:
        return CudaEvent(self, timed)

    def close(self) -> None:
        """Results are not checked here: after a fault every call fails, and would hide the first error."""
        context, self._context = self._context, None
        if context is not None:
            with _borrowing(context):
                driver.cuCtxSynchronize()
                for destructor, handle in reversed(self._owned):
                    destructor(handle)
            self._pinned.clear()
