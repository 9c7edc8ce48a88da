"""The one exchange of a pass: every rank's share of L1's sums."""

import numpy as np

from cudatrainer.device.base import Device, Stream
from cudatrainer.errors import TrainerError
from cudatrainer.support.ranks import Ranks
from kernels.buffers import Buffer


class SumExchange:
    """A `network.CompleteSums`. The host waits for the sums, and the stream goes on once they are whole."""

    def __init__(self, ranks: Ranks, device: Device, cuda_aware: bool) -> None:
        self._ranks, self._device = ranks, device
        self._is_direct = cuda_aware or device.is_host
        self._ready = device.event(timed=True)  # the host spins on a timed event, and so wakes sooner
        self._staging: dict[tuple[Stream, int, np.dtype[np.generic]], np.ndarray] = {}
        if cuda_aware and not device.is_host:
            from cudatrainer.support.mpi import reads_device_memory

            if not reads_device_memory():
                raise TrainerError("--cudaAwareMpi: this MPI says that it cannot read device memory")

    def __call__(self, stream: Stream, sums: Buffer) -> None:
        if self._is_direct:
            self._add_up(stream, sums)
            return
        # A buffer stays with one stream, whose order keeps the next download behind this upload.
        key = stream, sums.size, sums.dtype
        if key not in self._staging:
            self._staging[key] = self._device.allocate_pinned(sums.size, sums.dtype)
        stream.download(self._staging[key], sums)
        self._add_up(stream, self._staging[key])
        stream.upload(sums, self._staging[key])

    def _add_up(self, stream: Stream, buffer: Buffer) -> None:
        stream.record(self._ready)
        self._ready.synchronize()
        self._ranks.add_up(buffer)
