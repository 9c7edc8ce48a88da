"""Every CUDA kernel, compiled to a cubin without a driver."""

import functools
import re
from unittest import mock

import pytest

from cudatrainer.device import cuda_compiler
from kernels import backward, forward, optimizer, plans
from kernels.definition import Kernel

pytestmark = pytest.mark.long

MODULES = forward, backward, optimizer, plans
KERNELS = [
    *(value for module in MODULES for value in vars(module).values() if type(value) is Kernel),
    *map(forward._sum_l1_kernel, (False, True)),
    *map(forward._score_kernel, (False, True)),
]


@functools.cache
def ptx_of(kernel, capability):
    with mock.patch("numba.cuda.dispatcher.get_current_device") as current:
        current.return_value.compute_capability = capability
        return cuda_compiler.compile_ptx(kernel, capability)


def test_a_failed_link_says_why():
    with pytest.raises(RuntimeError, match="line 1"):
        cuda_compiler.link(".version nonsense", (9, 0))


def test_a_repeated_link_still_gives_the_report():
    ptx = ".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() { ret; }"
    assert all("registers" in cuda_compiler.link(ptx, (9, 0)).report for _ in range(2))


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_no_float64_no_float_atomics_and_no_spills(kernel, capability):
    ptx = ptx_of(kernel, min(capability, cuda_compiler.NEWEST_PTX_TARGET))
    assert not re.findall(r".*(?:\.f64|\b(?:atom|red)\S*\.f32|\.local|\bcall\b).*", ptx)
    binary = cuda_compiler.link(ptx, capability)
    assert binary.cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", binary.report)) == {"0"}
