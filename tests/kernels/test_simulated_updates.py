"""The CUDA kernels that plan and take the optimizer's step, under Numba's simulator, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import random_examples, small_architecture
from cudatrainer.nets.model import Model, pack
from cudatrainer.optimizers import LayerSteps, OptimizerSettings
from kernels import backward, optimizer
from kernels.buffers import CHUNK, PLAN_WORDS, DenseCopies, FtStep, PlannedBatch, Workspace
from kernels.cuda import plans
from kernels.dense_update import DenseUpdate
from kernels.spec import BUCKET_ROWS
from tests.kernels.simulated_case import STREAM, Case
from tests.kernels.simulator import SimulatedStream, poisoned

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

SMALL, POSITIONS, RATE = small_architecture(32, buckets=2, output_buckets=2), 11, 1e-2
TOPOLOGY = SMALL.topology
RECIPE = OptimizerSettings(decays={tensor.name: 0.1 for tensor in TOPOLOGY.tensors if "biases" not in tensor.name})


def fifth_step(number):
    return LayerSteps(RECIPE, TOPOLOGY.layers[number], number == 0, POSITIONS).at(5, RATE)


@pytest.fixture(scope="module")
def case():
    return Case(SMALL, random_examples(SMALL, POSITIONS))


@pytest.fixture(scope="module")
def planned(case):
    plans.prepare_ft_gradient(STREAM, case.batch)
    return case.batch


@pytest.fixture
def work():
    return Workspace(TOPOLOGY, POSITIONS, backward.scratch_sizes(TOPOLOGY, POSITIONS), poisoned)


def test_rank_rows(planned):
    entries = np.bincount(planned.features, minlength=TOPOLOGY.ft.padding)[: TOPOLOGY.ft.rows]
    assert planned.counts.segments == TOPOLOGY.ft.buckets
    np.testing.assert_array_equal(planned.row_entries[: TOPOLOGY.ft.rows], entries)
    for bucket, counts in enumerate(entries.reshape(-1, BUCKET_ROWS)):
        ranking = planned.rankings.reshape(-1, BUCKET_ROWS)[bucket]
        assert sorted(ranking & 0x3FF) == list(range(BUCKET_ROWS))
        assert counts[ranking & 0x3FF].tolist() == sorted(counts, reverse=True)


def test_plan_chunks(planned):
    assert planned.counts.chunks == TOPOLOGY.ft.buckets
    for chunk, (first, count, slab, _) in enumerate(planned.chunks.reshape(-1, 4)[: planned.counts.chunks].tolist()):
        expected = {}
        for slot, features in enumerate(planned.features.reshape(-1, 32)[first : first + count].tolist()):
            for feature in set(features) - {TOPOLOGY.ft.padding}:
                expected.setdefault(feature % BUCKET_ROWS, []).append(slot)
        plan, lists = planned.plans[chunk * PLAN_WORDS :], {}
        for index, descriptor in enumerate(plan[plans.HOT_LISTS : plans.COLD_LISTS + plan[0]].tolist()):
            if index < plans.ROUNDS * plans.TEAMS:
                row = planned.rankings[slab * BUCKET_ROWS + plans.hot_rank.fn(*divmod(index, plans.TEAMS))] & 0x3FF
            else:
                assert descriptor & plans.FIRST_VISIT
                row = descriptor >> 18 & 0x3FF
            if quads := descriptor >> 12 & 0x3F:
                lists.setdefault(row, []).extend(plan[descriptor & 0xFFF :][:quads].view(np.uint8).tolist())
        assert lists == {row: slots + [CHUNK] * (-len(slots) % 4) for row, slots in expected.items()}


def test_schedule_rows(planned, work):
    following = PlannedBatch(TOPOLOGY, POSITIONS, np.zeros)
    following.bucket_spills[:], following.row_entries[:100] = TOPOLOGY.ft.buckets, 1
    schedule, step = work.schedule, fifth_step(0)
    schedule.steps_applied[:] = taken = np.arange(TOPOLOGY.ft.rows) % 4
    plans.schedule_rows(STREAM, planned, following, work, FtStep([step], steps_since_sync=3))
    has_gradient = planned.row_entries[: TOPOLOGY.ft.rows] > 0
    is_due = has_gradient | (np.arange(TOPOLOGY.ft.rows) < 100)
    np.testing.assert_array_equal(schedule.due, is_due * (4 - taken) | has_gradient << plans.SLABS_SHIFT)
    np.testing.assert_array_equal(schedule.steps_applied, np.where(is_due, 4, taken))
    assert (
        schedule.steps[12:16].tolist()
        == np.float32([step.weights.rate, step.weights.unbias2, step.weights.decay, 0]).tolist()
    )


def under_way(model):
    """With moments, and with some weights at the clip."""
    random, found = np.random.default_rng(1), Model.untrained(SMALL, {})
    for tensor in TOPOLOGY.tensors:
        weights, firsts, seconds = (arrays[tensor.name] for arrays in found.floats)
        weights[:] = np.where(random.random(tensor.shape) < 0.1, tensor.quantization.clip, model.weights[tensor.name])
        firsts[:], seconds[:] = random.normal(0, 0.01, tensor.shape), random.normal(0, 0.01, tensor.shape) ** 2
    return replace(found, steps=dict.fromkeys(found.steps, 4))


def packed_after(before, layout, weights):
    return pack(replace(before, weights=before.weights | layout.unstack_floats(weights)))


def test_update_ft_and_its_biases(case, planned, work):
    """Only the first blocks run: they own the biases, and the first eight rows of each bucket and of the factorizer."""
    before, gradients, layout = under_way(case.model), case.backward.gradients, case.layouts[0]
    parameters, size = case.parameters(before, 0), TOPOLOGY.ft.rows * TOPOLOGY.width
    work.slabs[:size], work.schedule.due[:] = layout.stack_floats(gradients)[:size], 1 | 1 << plans.SLABS_SHIFT
    optimizer.update_ft(
        SimulatedStream(max_blocks=3), planned, parameters, None, work, FtStep([fifth_step(0)], steps_since_sync=0)
    )
    owned = np.flatnonzero(np.arange(layout.float_size) // TOPOLOGY.width % BUCKET_ROWS < 8)
    assert layout.stack_floats(gradients)[owned].reshape(-1, TOPOLOGY.width).any(axis=1).mean() > 0.5
    expected = reference.step(before, layout.layers[0], gradients, RATE, RECIPE)
    for found, arrays in zip(parameters.floats, expected, strict=True):
        np.testing.assert_allclose(found[owned], layout.stack_floats(arrays)[owned], rtol=1e-4, atol=1e-7)
    packed, net = owned[owned < size + TOPOLOGY.width], packed_after(before, layout, parameters.weights)
    np.testing.assert_array_equal(parameters.quantized[packed], layout.stack_quantized(net)[packed])


@pytest.mark.parametrize("number", [1, 2, 3], ids="L{}".format)
def test_update_dense(case, work, number):
    before, gradients, layout = under_way(case.model), case.backward.gradients, case.layouts[number]
    assert case.batch.counts.groups == TOPOLOGY.output_buckets
    parts = [each.stack_floats(gradients).reshape(TOPOLOGY.output_buckets, -1) for each in case.dense_layouts]
    work.l1_parts, work.head_parts = parts[0].ravel(), np.hstack(parts[1:]).ravel()
    parameters, copies = case.parameters(before, number), DenseCopies(*(poisoned(c.size, c.dtype) for c in case.copies))
    update = DenseUpdate(
        TOPOLOGY,
        layout.layers[0],
        range(TOPOLOGY.output_buckets),
        {layout.layers[0].name: parameters},
        copies,
        work,
        None,
    )
    optimizer.update_dense(STREAM, case.batch, update, fifth_step(number))
    expected = reference.step(before, layout.layers[0], gradients, RATE, RECIPE)
    for found, arrays in zip(parameters.floats, expected, strict=True):
        np.testing.assert_allclose(found, layout.stack_floats(arrays), rtol=1e-4, atol=1e-7)
    start = TOPOLOGY.small_starts[layout.layers[0].name]
    own, net = slice(start, start + layout.float_size), packed_after(before, layout, parameters.weights)
    np.testing.assert_array_equal(copies.quantized[own], layout.stack_quantized(net))
    np.testing.assert_array_equal(copies.rounded[own], layout.stack_rounded(net))
    np.testing.assert_array_equal(copies.unrounded[own], parameters.weights)


def test_add_to_mean():
    mean = np.float32([1, 2, 3])
    optimizer.add_to_mean(STREAM, mean, np.float32([5, 2, -1]), 0.25)
    assert mean.tolist() == [2, 2, 2]
