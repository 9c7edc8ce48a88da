"""Every event wait and every barrier of the trainer is needed, and the emulator notices when it is gone."""

import sys
from contextlib import suppress

import pytest

from benchmarks.counts import count_launches
from cudatrainer.device.cuda import CudaDevice, CudaError, CudaEvent, CudaStream
from cudatrainer.diagnostics.checks import check_kernels
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.nets.presets import PRESETS
from tests.support import command, train_arguments

pytestmark = pytest.mark.emulator


def test_removing_any_event_wait_is_caught(monkeypatch, take_faults, tmp_path):
    seen, removed = set(), None

    def unless_removed(wait):
        def maybe_wait(*arguments):
            caller = sys._getframe(1)
            place = f"{caller.f_code.co_qualname}:{caller.f_lineno}"
            seen.add(place)
            if place != removed:
                wait(*arguments)

        return maybe_wait

    def train(name):
        command(*train_arguments(tmp_path / name, device="cuda", threads=1, batchSize=64, iterations=1))
        return take_faults()

    monkeypatch.setattr(CudaStream, "wait", unless_removed(CudaStream.wait))
    monkeypatch.setattr(CudaEvent, "synchronize", unless_removed(CudaEvent.synchronize))
    assert train("whole") == ""
    assert len(seen) == 6
    for removed in sorted(seen):
        assert "unordered" in train(removed), removed


@pytest.mark.parametrize(
    ("shape", "least"),  # wide enough for L1's second panel
    [(small_architecture(1568, buckets=2, variants=1), 13), (PRESETS["bullet-simple"].with_width(1056), 8)],
    ids=["caissa-15", "bullet-simple"],
)
def test_removing_any_barrier_is_caught(monkeypatch, take_faults, shape, least):
    model, examples = lively_model(shape), random_examples(shape, 40)

    def run_every_kernel():
        with CudaDevice(0, 1) as device, suppress(CudaError):
            list(check_kernels(Harness(device, model, [examples]), model, examples))

    launches = count_launches(run_every_kernel)
    assert take_faults() == ""
    barriers = [f"{name}:{k}" for name, counts in launches.items() for k in range(counts["barriers"])]
    assert len(barriers) >= least
    for barrier in barriers:
        monkeypatch.setenv("EMULATOR_DROP_BARRIER", barrier)
        run_every_kernel()
        assert "missing barrier" in take_faults(), barrier
