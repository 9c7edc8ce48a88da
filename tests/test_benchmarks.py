"""The instruments work. No test judges a time; the emulator's counts are exact, so some are held here."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.nets.presets import CAISSA_15, PRESETS
from tests.support import assert_same_model, caissa, command, sample_examples


def test_the_benchmark_times_every_part(device_name):
    flags = ["--device", device_name, "--accumulatorSize", 32, "--batchSize", 64, "--positionsPerIteration", 128]
    flags += ["--validationPositions", 64, "--seconds", 0.01]
    results = json.loads(command("benchmark", *flags, "--json").out)
    assert len(results["kernels"]) == (8 if device_name == "cpu" else 9)  # there update_ft also sums FT's gradient
    assert min(kernel["bytes"] for kernel in results["kernels"]) > 0
    assert min(results[f"{part}_ms"] for part in ("step", "frozen_step", "validation", "iteration")) > 0
    assert results["share"] == pytest.approx(2 * results["step_ms"] / results["iteration_ms"])
    if device_name == "cpu":
        assert "loader, 1 thread" in command("benchmark", *flags).out


@pytest.mark.cuda
@pytest.mark.parametrize("device_name", ["cuda"])
def test_the_plain_kernels_compute_the_same_sums(device):
    from benchmarks.plain_kernels import PlainKernels

    model, examples = lively_model(caissa(64)), sample_examples(100)
    plain = PlainKernels(device, model, examples)
    expected = reference.forward(model, examples).accumulators
    np.testing.assert_allclose(plain.accumulators.ravel(), expected.ravel(), atol=1e-6)
    gradient = np.zeros((CAISSA_15.topology.ft.padding + 1, 64))
    np.add.at(gradient, examples.features.reshape(200, 32), plain.errors.reshape(200, 1, 64))
    np.testing.assert_array_equal(plain.gradient(), gradient[:-2])


@pytest.mark.emulator
@pytest.mark.parametrize("device_name", ["cuda"])
def test_the_counts_stay_within_their_budgets(device):
    """A sixth of the width, for speed. The heavy kernels' work is proportional to the width."""
    from benchmarks.counts import count_step, targets

    examples = sample_examples(65536)
    harness = Harness(device, lively_model(caissa(256)), [examples.part(slice(k, k + 32768)) for k in (0, 32768)])
    counts = count_step(device, harness)
    heavy = [counts[name] for name in ("accumulate", "sum_l1_gradient", "sum_ft_gradient", "update_ft")]
    assert 6 * sum(kernel["global_bytes"] for kernel in heavy) <= 7e9
    assert all(kernel["distinct_bytes"] >= 0.9 * 32 * kernel["sectors"] for kernel in heavy)
    assert min(kernel[sm]["resident_warps"] for kernel in heavy for sm in ("sm_86", "sm_90")) >= 16
    assert not any(kernel["global_atomics"] for kernel in counts.values())
    for subject, found, limit in targets(harness, counts):
        if found is not None and not subject.startswith(("global", "least")):  # those have parts of a fixed size
            assert found * (6 if subject.endswith(("MB", "M")) else 1) <= limit, subject


@pytest.mark.emulator
@pytest.mark.parametrize("device_name", ["cuda"])
@pytest.mark.parametrize("is_rounded", [True, False])
def test_a_flat_net_fills_the_card_and_spares_the_host(device, is_rounded):
    from benchmarks.counts import count_step, flat_targets

    architecture = PRESETS["bullet-simple"].with_rounding(is_rounded)
    harness = Harness(device, lively_model(architecture), [sample_examples(16384, architecture=architecture)])
    blocks, calls, uploaded = flat_targets(harness, count_step(device, harness))
    assert blocks.found >= 512 and calls.found < 1 and uploaded.found < 33


@pytest.mark.emulator
def test_a_choice_changes_the_kernel_and_not_the_step():
    from benchmarks.choices import CHOICES, Choice, harness_under
    from benchmarks.counts import count_launches
    from cudatrainer.device.cuda import CudaDevice

    inputs, counts, models = SimpleNamespace(model=lively_model(caissa(96)), batches=[sample_examples(600)]), [], []
    other_order = next(choice for choice in CHOICES["caissa-15"] if "other order" in choice.subject)
    for choice in (other_order, Choice("as it is", lambda *_: None)):
        with harness_under(choice, CudaDevice(0, 1), inputs) as harness:
            counts.append(count_launches(lambda: harness.train(1))["accumulate"]["instructions"])
            models.append(harness.network.read_model())
    assert counts[0] != counts[1]
    assert_same_model(*models)
