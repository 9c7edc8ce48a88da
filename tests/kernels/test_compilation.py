"""Every CUDA kernel, compiled to a cubin without a driver."""

import re
from unittest import mock

import numpy as np
import pytest

from cudatrainer.device import cuda_compiler
from cudatrainer.device.cuda import CudaDevice
from cudatrainer.diagnostics.harness import Harness, random_examples
from cudatrainer.nets.model import Model
from cudatrainer.nets.presets import CAISSA_15, PRESETS
from cudatrainer.optimizers import OptimizerSettings
from cudatrainer.training.validation import Validation
from tests.support import ROOT

pytestmark = pytest.mark.long


def launched_kernels():
    """Those that a step and a validation of any preset would launch. The launchers run, and the kernels do not."""
    device, stream = mock.MagicMock(launchers=CudaDevice.launchers), mock.Mock()
    device.allocate = device.allocate_pinned = np.zeros
    device.stream.return_value = stream
    device.event.return_value.milliseconds_since.return_value = 0
    device.recorded = lambda launches: launches
    for preset in (*PRESETS.values(), CAISSA_15.with_factorizer(False)):
        architecture = preset.with_width(32)
        examples = random_examples(architecture, 2)
        harness = Harness(device, Model.untrained(architecture, {}), [examples], OptimizerSettings(averages=True))
        for _ in range(2):
            harness.train(2)
            harness.network.add_to_average()
        Validation(harness.network, examples).begin()
    return list(dict.fromkeys(call.args[0] for call in stream.launch.call_args_list))


KERNELS = launched_kernels()


def test_every_kernel_in_the_source_is_among_them():
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    assert set(re.findall(r"@kernel\(.*\n\s*def (\w+)", sources)) == {kernel.function.__name__ for kernel in KERNELS}


def built(kernel, capability):
    """Through the compile cache, which the emulator's tests share."""
    ptx_target = min(capability, cuda_compiler.NEWEST_PTX_TARGET)
    with mock.patch("numba.cuda.dispatcher.get_current_device") as current:
        current.return_value.compute_capability = ptx_target
        binary = cuda_compiler.build(kernel, ptx_target)
    return binary if capability == ptx_target else cuda_compiler.link(binary.ptx, capability)


def test_a_failed_link_says_why():
    with pytest.raises(RuntimeError, match="line 1"):
        cuda_compiler.link(".version nonsense", (9, 0))


def test_a_repeated_link_still_gives_the_report():
    ptx = ".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() { ret; }"
    assert all("registers" in cuda_compiler.link(ptx, (9, 0)).report for _ in range(2))


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_no_float64_no_float_atomics_and_no_spills(kernel, capability):
    binary = built(kernel, capability)
    assert not re.findall(r"(?:\.f64|\b(?:atom|red)\S*\.f32|\.local|\bcall\b).*", binary.ptx)
    assert binary.cubin.startswith(b"\x7fELF")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", binary.report)) == {"0"}
