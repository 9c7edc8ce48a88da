"""The order of a flat net's steps. They are so short that it trains a whole burst for each upload and each launch.

main   for each batch: decoding, forward, head, the two gradients and the two updates. On CUDA a burst is one graph
aux    validation
copy   uploads, one burst ahead
"""

import functools
import itertools
from collections import deque

import numpy as np

from cudatrainer.dataset.batches import cut_evenly
from cudatrainer.device.base import Launches, Pinned, PinnedBurst, Stream, upload
from cudatrainer.nets.architecture import Architecture
from cudatrainer.network import Network, already_complete
from kernels.buffers import Batch, Buffer, FtStep, PlannedBatch
from kernels.bursts import BoardBatch, Burst


class FlatNetwork(Network):
    def _allocate_batches(self, batch_size: int) -> None:
        """One burst trains while the next arrives. All their batches are decoded into the same lists."""
        topology, allocate = self.architecture.topology, self.device.allocate
        self._bursts = deque(Burst(topology, batch_size, allocate) for _ in range(2))
        self._lists, on_host = PlannedBatch(topology, batch_size, allocate), Batch(topology, batch_size, np.zeros)
        cut_evenly(on_host)
        self._lists.counts = on_host.counts
        upload(self._main, self._lists.memory, on_host.memory)
        self._recordings: dict[tuple[Burst[Buffer], int], Launches] = {}

    def train(self, pinned: Pinned, rate: float) -> None:
        """Enqueues the burst's upload and its steps."""
        assert isinstance(pinned, PinnedBurst)
        self._bursts.rotate()
        burst, used = self._bursts[0], slice(pinned.steps * pinned.step_bytes)
        with self.device.in_use():
            self._write_constants(pinned, rate)
            launches = self._recording(burst, pinned.steps)
            self._upload(burst.memory[used], pinned.memory[used], pinned.uploaded)
            with self._timed(pinned.uploaded):
                self._join()
                launches(self._main)

    def _write_constants(self, pinned: PinnedBurst, rate: float) -> None:
        pinned.uploaded.synchronize()  # a caller may give the same burst again
        for batch in pinned.batches[: pinned.steps]:
            ft, l1 = self._layers
            [l1_step] = l1.next_steps(rate)
            [ft_step] = ft.next_steps(rate) if ft.trains else [l1_step]  # which nothing reads
            batch.constants[:] = list(itertools.chain(*ft_step, *l1_step))

    def _recording(self, burst: Burst[Buffer], steps: int) -> Launches:
        if (burst, steps) not in self._recordings:
            launches = functools.partial(self._take_steps, burst.batches[:steps])
            is_alone = self.complete_sums is already_complete  # ranks meet on the host in every step
            self._recordings[burst, steps] = self.device.recorded(launches) if is_alone else launches
        return self._recordings[burst, steps]

    def _take_steps(self, steps: list[BoardBatch[Buffer]], stream: Stream) -> None:
        for step in steps:
            batch = step.with_lists_of(self._lists)
            self.device.launchers.decode_boards(stream, step.boards, batch)
            self._forward_and_back_to_l1(stream, batch)
            of_tables = [FtStep([step.ft_step], steps_since_sync=0) for _ in self._trained_tables]
            self._update(stream, batch, of_tables, dict.fromkeys(self._trained_small, step.l1_step))


def network_type(architecture: Architecture) -> type[Network]:
    return FlatNetwork if architecture.topology.is_flat else Network
