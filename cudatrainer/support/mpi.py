"""`Ranks` on mpi4py."""

import ctypes
import sys
import time
from collections.abc import Iterable
from typing import TypeVar, cast

import mpi4py
import numpy as np

from kernels.buffers import Buffer

mpi4py.rc.thread_level = "funneled"

from mpi4py import MPI  # noqa: E402 (this initialises MPI)
from mpi4py.util import pkl5  # noqa: E402

from cudatrainer.support.platforms import allowed_cores, yield_the_core  # noqa: E402
from cudatrainer.support.ranks import Ranks  # noqa: E402

T = TypeVar("T")

GRACE_SECONDS = 2


def reads_device_memory() -> bool:
    """An MPI that cannot be asked gets the benefit of the doubt."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is None or bool(query())


def _wait(request: MPI.Request) -> None:
    """MPI's own wait spins, and would take the core from the kernel and loader threads that it is waiting for."""
    while not request.Test():
        yield_the_core()


class MpiRanks(Ranks):
    def __init__(self) -> None:
        self._world = pkl5.Intracomm(MPI.COMM_WORLD)  # sends shards without copying them
        self._failures = MPI.COMM_WORLD.Dup()  # apart, since the other ranks may be inside any collective
        self.rank, self.count = self._world.rank, self._world.size
        machine, own = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED, self.rank), allowed_cores()
        assert isinstance(machine, MPI.Intracomm)
        self.local_rank = machine.rank
        self.cores = max(1, len(own) // sum(bool(own & other) for other in machine.allgather(own)))

    def share(self, value: T | None) -> T:
        _wait(self._world.Ibarrier())
        return cast(T, MPI.COMM_WORLD.bcast(value))

    def add_up(self, buffer: Buffer) -> None:
        """MPI promises every rank the same bits, which keeps the replicated layers identical."""
        if isinstance(buffer, np.ndarray):
            _wait(self._world.Iallreduce(MPI.IN_PLACE, buffer))
        else:  # not every CUDA-aware MPI takes device memory in a non-blocking reduction
            memory = MPI.buffer.fromaddress(buffer.address, buffer.nbytes)  # type: ignore[attr-defined]
            self._world.Allreduce(MPI.IN_PLACE, [memory, MPI.FLOAT if buffer.dtype == np.float32 else MPI.INT32_T])

    def from_all(self, value: T) -> list[T]:
        _wait(self._world.Ibarrier())
        return MPI.COMM_WORLD.allgather(value)

    def collect(self, value: T) -> list[T]:
        _wait(self._world.Ibarrier())
        return self._world.gather(value) or []

    def deal(self, values: Iterable[T]) -> T:
        if not self.leads:
            return self._world.recv(source=0)
        remaining = iter(values)  # one at a time, to spare the leader's memory
        own = next(remaining)
        for rank, value in enumerate(remaining, 1):
            self._world.send(value, rank)
        return own

    def fail(self, message: str) -> None:
        """Most errors strike all ranks alike. Those are printed once, and need no abort."""
        everyone, deadline = self._failures.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not (all_failed := everyone.Test()) and time.monotonic() < deadline:
            time.sleep(0.01)
        messages = self._failures.allgather(message) if all_failed else []
        if message not in messages[: self.rank]:
            is_common = messages.count(message) == self.count
            print(message if is_common else f"{message} (rank {self.rank})", file=sys.stderr, flush=True)
        if not all_failed:
            time.sleep(0.2)  # or the launcher may drop the message
            self._world.Abort(1)
