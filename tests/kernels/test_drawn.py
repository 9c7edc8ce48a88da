"""Any architecture that a file can describe trains and scores rightly. SEARCH_FACTOR draws more of them."""

import os
import shutil

import numpy as np
import pytest

from cudatrainer.device.cpu import CpuDevice
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import check_kernels, check_steps
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples
from cudatrainer.formats.net_files import write_net
from cudatrainer.nets.model import pack
from tests.drawn_architectures import drawn, drawn_text
from tests.formats.compiled_header import built, outputs_of
from tests.support import eval_net, succeed

pytestmark = pytest.mark.long

FACTOR = int(os.environ.get("SEARCH_FACTOR", 1))
DRAWS = [
    pytest.param(front, seed, marks=pytest.mark.slow if front > 1 else ())
    for front in range(6 * FACTOR)
    for seed in range(5)
]
IN_THE_EMULATOR = [(0, 1), (1, 0), (2, 2), (3, 3), (6, 0), (9, 4)]


def away_from_kinks(model, count):
    """Where a sum lies at a clamp, the last bit of a float decides whether its gradient is zero."""
    examples = random_examples(model.architecture, 4 * count)
    passed, distances = reference.forward(model, examples), []
    for link, top, gain, *_ in (reading for readings in passed.topology.readings for reading in readings):
        z = gain * passed.sums[link.source][:, link.first : link.first + link.length]
        distances += [np.abs(np.abs(z) - kink).min(axis=1) for kink in (0, top, top**0.5, 3)]
    return examples.part(np.flatnonzero(np.min(distances, axis=0) > 5e-4)[:count])


def failed_checks(device, architecture, positions):
    model = lively_model(architecture)
    examples = away_from_kinks(model, positions)
    harness = Harness(device, model, [examples])
    with CpuDevice(threads=3) as peer:
        checks = [*check_kernels(harness, model, examples), *check_steps(harness, model, [examples], peer)]
    assert len(examples.targets) > positions / 2 and harness.first_gradients()["FT weights"].any()
    return [check for check in checks if not check.passed]


@pytest.mark.parametrize(("front", "seed"), DRAWS)
def test_the_cpu_matches_the_reference_and_repeats(front, seed):
    with CpuDevice(threads=2) as device:
        assert failed_checks(device, drawn(front, seed), 150) == [], drawn_text(front, seed)


@pytest.mark.cuda
@pytest.mark.parametrize(("front", "seed"), IN_THE_EMULATOR)
def test_cuda_does_too(front, seed):
    from cudatrainer.device.cuda import CudaDevice

    with CudaDevice(0, 1) as device:
        assert failed_checks(device, drawn(front, seed), 150) == [], drawn_text(front, seed)


@pytest.mark.skipif(not shutil.which("g++"), reason="it needs g++")
@pytest.mark.parametrize(("front", "seed"), DRAWS)
def test_the_c_header_gives_eval_nets_integers(tmp_path, front, seed):
    (arch := tmp_path / "own.yaml").write_text(drawn_text(front, seed))
    write_net(net := tmp_path / "net.bin", pack(lively_model(drawn(front, seed))))
    succeed("exportInference", tmp_path / "nnue.h", "--arch", arch)
    expected = eval_net(net, "--arch", arch, "--device", "cpu")
    found = outputs_of(built(tmp_path), net, (row["fen"] for row in expected))
    assert [line[:2] for line in found] == [[row["raw"], row["eval"]] for row in expected], arch.read_text()
    assert len({row["raw"] for row in expected}) > 3
