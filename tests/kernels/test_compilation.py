"""Every CUDA kernel, compiled to a cubin without a driver."""

import re
from dataclasses import replace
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
from tests.own_architectures import STACKS
from tests.support import ROOT

pytestmark = pytest.mark.long

NETS = [*PRESETS.values(), CAISSA_15.with_factorizer(False)]
# These have the forms of L1 that take the most registers, in bytes and in floats.
WIDE = STACKS["wide-dual"]
WIDEST = [WIDE, *(replace(WIDE, activation="SCReLU", is_rounded=is_rounded) for is_rounded in (True, False))]


def launched_kernels(nets):
    """Those that a step and a validation of any of the nets would launch. The launchers run, and the kernels do not."""
    device, stream = mock.MagicMock(launchers=CudaDevice.launchers), mock.Mock()
    device.allocate = device.allocate_pinned = np.zeros
    device.stream.return_value = stream
    device.event.return_value.milliseconds_since.return_value = 0
    device.recorded = lambda launches: launches
    for net in nets:
        architecture = net.with_width(32)
        examples = random_examples(architecture, 2)
        harness = Harness(device, Model.untrained(architecture, {}), [examples], OptimizerSettings(averages=True))
        for _ in range(2):
            harness.train(2)
            harness.network.add_to_average()
        Validation(harness.network, examples).begin()
    return list(dict.fromkeys(call.args[0] for call in stream.launch.call_args_list))


KERNELS = launched_kernels(NETS)
USUAL = launched_kernels([CAISSA_15])
ALL = [pytest.param(each, marks=() if each in USUAL else pytest.mark.slow) for each in launched_kernels(NETS + WIDEST)]


def test_every_kernel_in_the_source_is_among_them():
    sources = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert set(re.findall(r"@kernel\(.*\n\s*def (\w+)", sources)) == {kernel.function.__name__ for kernel in KERNELS}


def built(kernel):
    """For each card. The one for sm_90 comes from the compile cache, which the emulator's tests share."""
    with mock.patch("numba.cuda.dispatcher.get_current_device") as current:
        current.return_value.compute_capability = 9, 0
        binary = cuda_compiler.build(kernel, (9, 0))
    return {(9, 0): binary} | {card: cuda_compiler.link(binary.ptx, card) for card in [(7, 5), (8, 6), (12, 0)]}


def test_a_failed_link_says_why():
    with pytest.raises(RuntimeError, match="line 1"):
        cuda_compiler.link(".version nonsense", (9, 0))


def test_a_repeated_link_still_gives_the_report():
    ptx = ".version 8.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() { ret; }"
    assert all("registers" in cuda_compiler.link(ptx, (9, 0)).report for _ in range(2))


@pytest.mark.parametrize("kernel", ALL, ids=lambda kernel: kernel.name)
def test_no_float64_no_float_atomics_and_no_spills(kernel):
    for card, binary in built(kernel).items():
        assert not re.findall(r"(?:\.f64|\b(?:atom|red)\S*\.f32|\.local|\bcall\b).*", binary.ptx)
        assert binary.cubin.startswith(b"\x7fELF")
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", binary.report)) == {"0"}, (card, kernel.choices)
