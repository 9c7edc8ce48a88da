import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from cudatrainer.device.base import download, upload
from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.errors import TrainerError
from cudatrainer.nets.model import pack
from cudatrainer.training.shards import join, split
from cudatrainer.training.sum_exchange import SumExchange
from tests.support import assert_same_model, assert_same_tensors, caissa, sample_examples


def test_the_shards_l1_sums_add_up_to_the_whole():
    model, examples = lively_model(caissa(192)), sample_examples(50)

    def l1_sums(model):
        found = reference.forward(model, examples)
        return reference.weighted_sums(found.inputs[0], found.tensors["L1 weights"], examples.output_buckets)

    np.testing.assert_allclose(sum(map(l1_sums, split(model, 3))), l1_sums(model), atol=1e-12)


def test_joining_undoes_splitting():
    model = lively_model(caissa(192))
    for name, weights in model.weights.items():
        model.first_moments[name], model.second_moments[name] = -weights, weights**2
    with CpuDevice(1) as device:
        joined = join(
            [Harness(device, shard, [sample_examples(1)]).network.copy_to_host() for shard in split(model, 3)]
        )
    assert_same_tensors(joined.packed().tensors, pack(model).tensors)
    assert_same_tensors(joined.weights(), model.weights)
    assert_same_model(joined.take_model(), model)


@pytest.mark.emulator
@pytest.mark.parametrize("device_name", ["cuda"])
def test_a_cuda_aware_mpi_gets_the_device_buffer_once_it_is_ready(device):
    """No such MPI runs on the emulator. This one doubles the sums from a stream of its own, as a real one may."""
    stream, own_stream, sums = device.stream(), device.stream(), device.allocate(64, np.float32)
    ranks = SimpleNamespace(add_up=lambda buffer: upload(own_stream, buffer, 2 * download(own_stream, buffer)))
    mpi = SimpleNamespace(reads_device_memory=mock.Mock(side_effect=[True, False]))
    with mock.patch.dict("sys.modules", {"cudatrainer.support.mpi": mpi}):
        exchange = SumExchange(ranks, device, cuda_aware=True)
        with pytest.raises(TrainerError, match="--cudaAwareMpi"):
            SumExchange(ranks, device, cuda_aware=True)
    stream.upload(sums, np.arange(64, dtype=np.float32))
    exchange(stream, sums)
    assert download(stream, sums).tolist() == list(range(0, 128, 2))
    assert ctypes.CDLL("libcuda.so.1").emulator_take_faults() == 0
