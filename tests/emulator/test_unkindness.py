"""The emulator takes the liberties that a card may take."""

import numpy as np
import pytest
from numba import cuda

from cudatrainer.device.base import constant, download
from kernels.cuda.intrinsics import fetch_and_add, reciprocal, square_root
from kernels.cuda.kernel import WARP, kernel
from kernels.cuda.types import F32s, U32s, u32

pytestmark = [pytest.mark.emulator, pytest.mark.quick, pytest.mark.parametrize("device_name", ["cuda"])]


@kernel(4 * WARP)
def _arrive(counter: U32s, turns: U32s, values: F32s, roots: F32s, inverses: F32s):
    thread = u32(cuda.grid(1))
    turns[thread] = fetch_and_add(counter, 0, 1)
    roots[thread], inverses[thread] = square_root(values[thread]), reciprocal(values[thread])


def launched(device, values):
    stream, outputs = device.stream(), [device.allocate(len(values), dtype) for dtype in (u32, np.float32, np.float32)]
    counter, given = (constant(device, stream, each) for each in (np.zeros(1, u32), values))
    stream.launch(_arrive, len(values) // _arrive.threads, counter, outputs[0], given, *outputs[1:])
    return [download(stream, each) for each in outputs]


def test_approximate_instructions_miss_by_a_unit_or_two_and_always_alike(device):
    values = np.random.default_rng(1).uniform(0.1, 10, 1024).astype(np.float32)
    _, roots, inverses = launched(device, values)
    assert set(roots.view(np.int32) - np.sqrt(values).view(np.int32)) == {-2, -1, 1, 2}
    assert set(inverses.view(np.int32) - (1 / values).view(np.int32)) == {-1, 1}
    np.testing.assert_array_equal(launched(device, values[::-1].copy())[1], roots[::-1])


def test_blocks_and_warps_run_in_another_order_each_time(device):
    first, second = (launched(device, np.ones(2048, np.float32))[0][::WARP].reshape(-1, 4) for _ in range(2))
    assert len({tuple(np.argsort(warps)) for warps in first}) > 4
    orders = {tuple(np.argsort(turns[:, 0])) for turns in (first, second)}
    assert len(orders | {tuple(range(len(first)))}) == 3
