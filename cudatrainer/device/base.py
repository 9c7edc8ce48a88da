"""What `network.py` needs of a device. The CPU keeps CUDA's rules: work is asynchronous, and events order it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, Self

from numpy.typing import DTypeLike, NDArray

from kernels import common
from kernels.common import Batch, Buffer, Launchers, Shape


class Event(Protocol):
    """A point in a stream. Waiting for an event that was never recorded does nothing."""

    def synchronize(self) -> None: ...
    def milliseconds_since(self, earlier: Any) -> float: ...


class Stream(common.Stream, Protocol):
    def record(self, event: Any) -> None: ...

    def wait(self, event: Any) -> None:
        """Holds back later work until the event's latest recording is reached."""

    def upload(self, target: Any, source: NDArray[Any]) -> None:
        """The source must stay alive and unchanged until the copy is known to be done."""

    def download(self, target: NDArray[Any], source: Any) -> None: ...
    def copy(self, target: Any, source: Any) -> None: ...
    def synchronize(self) -> None: ...


class Device(ABC):
    """Owns what it allocates and creates, until it is closed."""

    label: str  # as --device spells it
    description: str
    launchers: Launchers
    loader_threads: int

    @abstractmethod
    def allocate(self, count: int, dtype: DTypeLike) -> Buffer:
        """Uninitialised device memory."""

    @abstractmethod
    def allocate_pinned(self, count: int, dtype: DTypeLike) -> NDArray[Any]:
        """Zeroed host memory that the device can copy without the host's help."""

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def event(self, timed: bool = False) -> Event: ...

    def in_use(self) -> AbstractContextManager[None]:
        """Promises that this thread uses no other device within the block, which makes its calls cheaper."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class PinnedBatch(Batch[NDArray[Any]]):
    """A host batch. It may be rewritten once `uploaded` is reached."""

    def __init__(self, device: Device, shape: Shape, capacity: int) -> None:
        super().__init__(shape, capacity, device.allocate_pinned)
        self.uploaded = device.event()
