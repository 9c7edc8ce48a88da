"""The emulator reports each kind of mistake, in kernels that are wrong on purpose."""

import subprocess
import sys

import numpy as np
import pytest
from numba import cuda

from cudatrainer.device.base import download
from cudatrainer.device.cuda import CudaDevice, CudaError
from kernels.cuda.intrinsics import load4, shuffle_xor
from kernels.cuda.kernel import kernel
from kernels.cuda.types import U32, U32s, u32
from tests.support import ROOT

pytestmark = [pytest.mark.emulator, pytest.mark.quick]


@kernel(32)
def _sum_fours(source: U32s, target: U32s, offset: U32):
    a, b, c, d = load4(source, 4 * cuda.threadIdx.x + offset)
    target[cuda.threadIdx.x] = a + b + c + d


@kernel(32)
def _read_shared(source: U32s, target: U32s, offset: U32):
    shared = cuda.shared.array(33, u32)
    shared[cuda.threadIdx.x] = source[cuda.threadIdx.x]
    cuda.syncthreads()
    target[cuda.threadIdx.x] = shared[cuda.threadIdx.x + offset]


@kernel(32)
def _shuffle_some_lanes(source: U32s, target: U32s, offset: U32):
    if cuda.threadIdx.x >= offset:
        target[cuda.threadIdx.x] = shuffle_xor(source[cuda.threadIdx.x], 1)


@pytest.fixture
def launch():
    with CudaDevice(0, 1) as device:

        def run(kernel, offset, size=128, written=128, blocks=1):
            stream, source, target = device.stream(), device.allocate(size, u32), device.allocate(32, u32)
            stream.upload(source[:written], np.arange(written, dtype=u32))
            stream.launch(kernel, blocks, source, target, offset)
            return download(stream, target)

        yield run


def test_a_correct_kernel_runs(launch, take_faults):
    assert launch(_sum_fours, 0).tolist() == list(range(6, 512, 16))
    assert take_faults() == ""


@pytest.mark.parametrize(
    ("kernel", "arguments", "fault"),
    [
        (_sum_fours, {"offset": 4}, "out of bounds"),
        (_sum_fours, {"offset": 2, "size": 132, "written": 132}, "misaligned"),
        (_sum_fours, {"offset": 0, "written": 127}, "unwritten"),
        (_sum_fours, {"offset": 0, "blocks": 2}, "race between blocks"),
        (_read_shared, {"offset": 1}, "unwritten"),
        (_read_shared, {"offset": 33}, "out of bounds"),
        (_shuffle_some_lanes, {"offset": 5}, "divergent"),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_wrong_kernel_is_reported(launch, take_faults, kernel, arguments, fault):
    with pytest.raises(CudaError):
        launch(kernel, **arguments)
    report = take_faults()
    assert report.startswith(f"emulator: {fault}") and kernel.name in report


def test_a_fault_fails_the_command_even_if_it_is_ignored():
    script = "import ctypes; from cudatrainer.device.cuda import *; CudaDevice(0, 1); driver.cuStreamSynchronize(0)"
    finished = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 70 and "default stream" in finished.stderr
