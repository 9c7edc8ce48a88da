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

HEAD = "backpropagate_head", "score"


def test_removing_any_event_wait_is_caught(monkeypatch, take_faults, tmp_path):
    places, removed = set(), None

    def unless_removed(wait):
        def maybe_wait(*arguments):
            caller = sys._getframe(1)
            place = f"{caller.f_code.co_qualname}:{caller.f_lineno}"
            places.add(place)
            if place != removed:
                wait(*arguments)

        return maybe_wait

    def train(name):
        command(*train_arguments(tmp_path / name, device="cuda", threads=1, batchSize=64, iterations=1))
        return take_faults()

    monkeypatch.setattr(CudaStream, "wait", unless_removed(CudaStream.wait))
    monkeypatch.setattr(CudaEvent, "synchronize", unless_removed(CudaEvent.synchronize))
    assert train("whole") == ""
    assert len(places) == 6
    for removed in sorted(places):
        assert "unordered" in train(removed), removed


@pytest.mark.parametrize(
    ("shape", "least"),  # wide enough for L1's second panel
    [(small_architecture(1568, buckets=2, output_buckets=1), 18), (PRESETS["bullet-simple"].with_width(1056), 7)],
    ids=["caissa-15", "bullet-simple"],
)
def test_removing_any_barrier_is_caught(monkeypatch, take_faults, shape, least):
    model, examples = lively_model(shape), random_examples(shape, 70)  # enough for the head's second round

    def run_every_kernel():
        with CudaDevice(0, 1) as device, suppress(CudaError):
            list(check_kernels(Harness(device, model, [examples]), model, examples))

    launches = count_launches(run_every_kernel)
    assert take_faults() == ""
    # Every net has the same head, in which one of a single output has little for two threads to share.
    launches = {name: each for name, each in launches.items() if len(shape.dense) > 1 or name not in HEAD}
    barriers = [f"{name}:{k}" for name, counts in launches.items() for k in range(counts["barriers"])]
    assert len(barriers) >= least
    for barrier in list(barriers):
        monkeypatch.setenv("EMULATOR_DROP_BARRIER", barrier)
        run_every_kernel()
        if "missing barrier" in take_faults():
            barriers.remove(barrier)
    assert barriers == []
