import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.rig import Rig, lively_model
from cudatrainer.errors import TrainerError
from cudatrainer.model import pack
from cudatrainer.ranks.exchange import SumExchange
from cudatrainer.ranks.shards import join, split
from cudatrainer.weights_storage import download, upload
from kernels.common import Shape
from tests.support import sample_examples


def test_the_shards_l1_sums_add_up_to_the_whole():
    model, examples = lively_model(Shape(192)), sample_examples(50)

    def l1_sums(model):
        found = reference.forward([layer.weights for layer in model], examples)
        return reference.dense(found.x, found.layers[1], examples.variants) - found.layers[1][examples.variants, -1]

    np.testing.assert_allclose(sum(map(l1_sums, split(model, 3))), l1_sums(model), atol=1e-12)


def test_joining_undoes_splitting():
    model = lively_model(Shape(192))
    for layer in model:
        layer.first_moments, layer.second_moments, layer.steps = -layer.weights, layer.weights**2, 5
    with CpuDevice(1) as device:
        joined = join([Rig(device, shard, [sample_examples(1)]).network.snapshot() for shard in split(model, 3)])
    for found, layer, packed in zip(joined, model, pack(model), strict=True):
        np.testing.assert_array_equal(found.packed(), packed)
        np.testing.assert_array_equal(found.weights(), layer.weights)
        np.testing.assert_array_equal(found.take_state().arrays, layer.arrays)


@pytest.mark.emulator
@pytest.mark.parametrize("device_name", ["cuda"])
def test_a_cuda_aware_mpi_gets_the_device_buffer_once_it_is_ready(device):
    """No such MPI runs on the emulator. This one doubles the sums from a stream of its own, as a real one may."""
    stream, own_stream, sums = device.stream(), device.stream(), device.allocate(64, np.float32)
    ranks = SimpleNamespace(add_up=lambda buffer: upload(own_stream, buffer, 2 * download(own_stream, buffer)))
    mpi = SimpleNamespace(reads_device_memory=mock.Mock(side_effect=[True, False]))
    with mock.patch.dict("sys.modules", {"cudatrainer.ranks.mpi": mpi}):
        exchange = SumExchange(ranks, device, cuda_aware=True)
        with pytest.raises(TrainerError, match="cannot read device memory"):
            SumExchange(ranks, device, cuda_aware=True)
    stream.upload(sums, np.arange(64, dtype=np.float32))
    exchange(stream, sums)
    assert download(stream, sums).tolist() == list(range(0, 128, 2))
    assert ctypes.CDLL("libcuda.so.1").emulator_take_faults() == 0
