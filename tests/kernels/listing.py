"""Asks a device for the rows of a net's listed tables."""

import numpy as np

from cudatrainer.dataset.batches import arrange
from cudatrainer.device.base import constant, download, upload
from kernels.buffers import Batch, Lists
from kernels.inputs.listing import index_tables


def lists_on(device, architecture, examples):
    """[position][side] the sorted rows. A later table's count on from an earlier one's."""
    count, stream, topology = len(examples.targets), device.stream(), architecture.topology
    host, batch = (Batch(topology, count, allocate) for allocate in (np.zeros, device.allocate))
    positions = arrange(examples, architecture, host)
    batch.counts, batch.lists = host.counts, Lists.allocated(topology, count, device.allocate)
    upload(stream, batch.memory, host.memory)
    stream.zero(batch.lists.rows)
    device.launchers.list_threats(stream, batch, constant(device, stream, index_tables(topology.input_sets)))
    rows, starts, lengths = (download(stream, buffer) for buffer in batch.lists)
    by_slot = [rows[start:][:length] for start, length in zip(starts, lengths, strict=True)]
    return [[sorted(by_slot[slot].tolist()) for slot in slots] for slots in host.slots.reshape(-1, 2)[positions]]
