"""What `network.py` needs of a device. The CPU keeps CUDA's rules: work is asynchronous, and events order it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from kernels.buffers import Batch, Buffer
from kernels.bursts import Burst
from kernels.launchers import Launchers, LaunchStream
from kernels.spec import Topology

# A stream takes only its own device's buffers and events.
OwnBuffer = TypeVar("OwnBuffer", contravariant=True)
OwnEvent = TypeVar("OwnEvent", contravariant=True)


class Event(Protocol[OwnEvent]):
    """A point in a stream. Waiting for an event that was never recorded does nothing."""

    def synchronize(self) -> None: ...
    def milliseconds_since(self, earlier: OwnEvent) -> float: ...


class Stream(LaunchStream, Protocol[OwnBuffer, OwnEvent]):
    def record(self, event: OwnEvent) -> None: ...

    def wait(self, event: OwnEvent) -> None:
        """Holds back later work until the event's latest recording is reached."""

    def upload(self, target: OwnBuffer, source: np.ndarray) -> None:
        """The source must stay alive and unchanged until the copy is known to be done."""

    def download(self, target: np.ndarray, source: OwnBuffer) -> None: ...
    def copy(self, target: OwnBuffer, source: OwnBuffer) -> None: ...
    def zero(self, buffer: OwnBuffer) -> None: ...
    def synchronize(self) -> None: ...


Launches: TypeAlias = Callable[[Stream], None]


class Device(ABC):
    """Owns what it allocates and creates, until it is closed."""

    label: str  # as --device spells it
    is_host: bool  # its buffers are NumPy arrays
    description: str
    launchers: Launchers
    loader_threads: int

    @abstractmethod
    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        """Uninitialised device memory."""

    @abstractmethod
    def allocate_pinned(self, count: int, dtype: DTypeLike) -> np.ndarray:
        """Zeroed host memory that the device can copy without the host's help."""

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def event(self, timed: bool = False) -> Event: ...

    def recorded(self, launches: Launches) -> Launches:
        """Launches that will be the same every time, in the form that is cheapest to enqueue again."""
        return launches

    def in_use(self) -> AbstractContextManager[None]:
        """Promises that this thread uses no other device within the block, which makes its calls cheaper."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def upload(stream: Stream, target: Buffer, source: np.ndarray) -> None:
    """Copies from ordinary host memory, and waits."""
    stream.upload(target, source)
    stream.synchronize()


def constant(device: Device, stream: Stream, values: np.ndarray) -> Buffer:
    upload(stream, buffer := device.allocate(values.size, values.dtype), values)
    return buffer


def download(stream: Stream, source: Buffer) -> np.ndarray:
    """Copies to ordinary host memory, and waits."""
    target = np.empty(source.size, source.dtype)
    stream.download(target, source)
    stream.synchronize()
    return target


class PinnedBatch(Batch[np.ndarray]):
    """A host batch. It may be rewritten once `uploaded` is reached."""

    steps = 1

    def __init__(self, device: Device, topology: Topology, capacity: int) -> None:
        super().__init__(topology, capacity, device.allocate_pinned)
        self.uploaded = device.event()


class PinnedBurst(Burst[np.ndarray]):
    """The same for a flat net. Only its first `steps` batches count."""

    def __init__(self, device: Device, topology: Topology, capacity: int) -> None:
        super().__init__(topology, capacity, device.allocate_pinned)
        self.steps, self.uploaded = 0, device.event()


Pinned: TypeAlias = PinnedBatch | PinnedBurst
