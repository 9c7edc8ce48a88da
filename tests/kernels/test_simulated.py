"""Each CUDA kernel under Numba's simulator, on a tiny network, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.dataset.batches import arrange
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import lively_model, random_examples, small_architecture
from cudatrainer.diagnostics.reference import relative_error
from cudatrainer.nets.model import Model, pack
from cudatrainer.optimizers import LayerSteps, OptimizerSettings
from cudatrainer.weights_storage import layer_layouts
from kernels import backward, forward, optimizer, plans
from kernels.buffers import (
    CHUNK,
    PLAN_WORDS,
    FtOrder,
    FtStep,
    LayerBuffers,
    Parameters,
    PlannedBatch,
    RowSchedule,
    Workspace,
)
from kernels.formulas import Loss
from kernels.limits import L1_OUTPUTS
from kernels.spec import BUCKET_ROWS
from kernels.units import units_of
from tests.kernels.simulator import SimulatedStream, poisoned

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

SMALL, POSITIONS = small_architecture(32, buckets=2, variants=2), 11
TOPOLOGY = SMALL.topology
FT_LAYOUT, *DENSE_LAYOUTS = LAYOUTS = layer_layouts(TOPOLOGY, FtOrder.BY_ROW)
RATE = 1e-2
RECIPE = OptimizerSettings(decays={tensor.name: 0.1 for tensor in TOPOLOGY.tensors if "biases" not in tensor.name})
STREAM = SimulatedStream()


def fifth_step(layout):
    return LayerSteps(RECIPE, layout.layer, layout is FT_LAYOUT, POSITIONS).at(5, RATE)


def in_pairs(rows):
    """From [row][column] to CUDA's order."""
    return np.stack(np.split(rows, 2, axis=-1), axis=-1).ravel()


class Case:
    """Inputs in the device's order, and what the reference makes of them."""

    def __init__(self):
        self.model, examples = lively_model(SMALL), random_examples(SMALL, POSITIONS)
        self.batch = PlannedBatch(TOPOLOGY, POSITIONS, poisoned)
        self.examples = examples.part(np.argsort(arrange(examples, SMALL, self.batch)))
        self.net = pack(self.model)
        self.forward = reference.forward(self.model, self.examples)
        self.backward = reference.backward(self.forward, self.examples)
        ft, *dense = (layout.stack_quantized(self.net) for layout in LAYOUTS)
        self.quantized = LayerBuffers(ft, tuple(dense))
        clamped = np.rint(self.forward.accumulators.clip(0, 1) * 255).astype(np.uint8)
        self.accumulators = in_pairs(clamped)
        self.l1_sums = self.l1_sums_of(self.forward.inputs[0], self.forward.tensors) / units_of(TOPOLOGY).l1_sum
        first, second = np.split(clamped.astype(np.int64), 2, axis=2)
        self.engine_sums = self.l1_sums_of((first * second >> 9).reshape(POSITIONS, -1), self.net)

    def l1_sums_of(self, inputs, tensors):
        return reference.weighted_sums(inputs, tensors["L1 weights"], self.examples.variants).ravel()

    def workspace(self):
        work = Workspace(TOPOLOGY, POSITIONS, backward.ft_room(TOPOLOGY, POSITIONS), poisoned)
        work.accumulators[:], work.l1_sums[:], work.losses[:] = self.accumulators, self.l1_sums, 0
        return work

    def gradient_error(self, work, number):
        layout, parts = DENSE_LAYOUTS[number], work.gradients.dense[number]
        groups = parts.reshape(-1, *layout.layer.shape[1:])[: self.batch.counts.groups]
        by_variant = np.add.reduceat(groups, self.batch.variant_groups[:-1].astype(int))
        return relative_error(by_variant.ravel(), layout.stack_floats(self.backward.gradients))


@pytest.fixture(scope="module")
def case():
    return Case()


@pytest.fixture(scope="module")
def after_head(case):
    work = case.workspace()
    backward.backpropagate_head(STREAM, case.batch, case.quantized, work, Loss())
    return work


@pytest.fixture(scope="module")
def planned(case):
    plans.prepare_ft_gradient(STREAM, case.batch)
    return case.batch


def test_accumulate(case):
    accumulators = poisoned(case.accumulators.size, np.uint8)
    forward.accumulate(STREAM, case.batch, case.quantized, accumulators)
    assert {0, 255} < set(case.accumulators)
    np.testing.assert_array_equal(accumulators, case.accumulators)


def test_sum_l1(case):
    sums = poisoned(POSITIONS * L1_OUTPUTS, np.float32)
    forward.sum_l1(STREAM, case.batch, case.accumulators, case.quantized.dense[0], sums)
    assert relative_error(sums, case.l1_sums) < 1e-6


def test_sum_l1_as_engine(case):
    sums = poisoned(POSITIONS * L1_OUTPUTS, np.int32)
    forward.sum_l1_as_engine(STREAM, case.batch, case.accumulators, case.quantized.dense[0], sums)
    np.testing.assert_array_equal(sums, case.engine_sums)


def test_score_as_engine(case):
    raw = poisoned(POSITIONS, np.int32)
    forward.score_as_engine(STREAM, case.batch, case.engine_sums.astype(np.int32), case.quantized, raw)
    np.testing.assert_array_equal(raw, reference.engine(case.net, case.examples))


def test_sum_l1_float_and_score(case):
    sums, logits = poisoned(POSITIONS * L1_OUTPUTS, np.float32), poisoned(POSITIONS, np.float32)
    ft, *dense = (layout.stack_floats(case.model.weights) for layout in LAYOUTS)
    weights = LayerBuffers(ft, tuple(dense))
    expected = reference.forward(case.model, case.examples, quantized=False)
    forward.sum_l1_float(STREAM, case.batch, weights, case.accumulators.copy(), sums)
    assert relative_error(sums, case.l1_sums_of(expected.inputs[0], expected.tensors)) < 1e-5
    forward.score_float(STREAM, case.batch, sums, weights, logits)
    assert relative_error(logits, expected.logits) < 1e-5


def test_backpropagate_head(case, after_head):
    assert after_head.losses.sum() == pytest.approx(reference.loss(case.model, case.examples), 1e-5)
    assert relative_error(after_head.l1_deltas, case.backward.l1_deltas.ravel()) < 1e-5
    assert case.gradient_error(after_head, 1) < 1e-5 and case.gradient_error(after_head, 2) < 1e-5


def test_sum_l1_gradient(case):
    work = case.workspace()
    work.l1_deltas[:] = case.backward.l1_deltas.ravel()
    backward.sum_l1_gradient(STREAM, case.batch, case.quantized.dense[0], work)
    assert case.gradient_error(work, 0) < 1e-5


def test_rank_rows(case, planned):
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


def test_schedule_rows(planned):
    following = PlannedBatch(TOPOLOGY, POSITIONS, np.zeros)
    following.bucket_spills[:], following.row_entries[:100] = TOPOLOGY.ft.buckets, 1
    schedule, step = RowSchedule.allocated(TOPOLOGY.ft.rows, poisoned), fifth_step(FT_LAYOUT)
    schedule.turns_taken[:] = taken = np.arange(TOPOLOGY.ft.rows) % 4
    plans.schedule_rows(STREAM, planned, following, schedule, FtStep(step, turn=3))
    has_gradient = planned.row_entries[: TOPOLOGY.ft.rows] > 0
    is_due = has_gradient | (np.arange(TOPOLOGY.ft.rows) < 100)
    np.testing.assert_array_equal(schedule.due, is_due * (4 - taken) | has_gradient << plans.SLABS_SHIFT)
    np.testing.assert_array_equal(schedule.turns_taken, np.where(is_due, 4, taken))
    assert (
        schedule.steps[12:16].tolist()
        == np.float32([step.weights.rate, step.weights.unbias2, step.weights.decay, 0]).tolist()
    )


def test_sum_ft_gradient(case, planned, after_head):
    backward.sum_ft_gradient(STREAM, planned, case.quantized.dense[0], after_head)
    gradient = after_head.gradients.ft.reshape(-1, TOPOLOGY.width)[: TOPOLOGY.ft.rows]
    is_used = planned.row_entries[: TOPOLOGY.ft.rows] > 0
    assert np.isnan(gradient[~is_used]).all()  # never written
    gradient[~is_used] = 0
    float16_rounding = 2**-11
    assert relative_error(gradient.ravel(), in_pairs(case.backward.gradients["FT weights"])) < float16_rounding


def under_way(model):
    """With moments, and with some weights at the clip."""
    random, found = np.random.default_rng(1), Model.untrained(SMALL, {})
    for tensor in TOPOLOGY.tensors:
        weights, firsts, seconds = (arrays[tensor.name] for arrays in found.floats)
        weights[:] = np.where(random.random(tensor.shape) < 0.1, tensor.quantization.clip, model.weights[tensor.name])
        firsts[:], seconds[:] = random.normal(0, 0.01, tensor.shape), random.normal(0, 0.01, tensor.shape) ** 2
    return replace(found, steps=dict.fromkeys(found.steps, 4))


def parameters_of(model, layout, quantized):
    slow_weights = poisoned(layout.float_size, np.float32)
    return Parameters(*map(layout.stack_floats, model.floats), quantized, quantized, slow_weights)


def quantized_after(before, layout, weights):
    return layout.stack_quantized(pack(replace(before, weights=before.weights | layout.unstack_floats(weights))))


def test_update_ft_and_its_biases(case, planned):
    """Only the first blocks run: they own the biases, and the first eight rows of each bucket and of the factorizer."""
    before, gradients = under_way(case.model), case.backward.gradients
    parameters = parameters_of(before, FT_LAYOUT, case.quantized.ft.copy())
    work, step = case.workspace(), FtStep(fifth_step(FT_LAYOUT), turn=0)
    work.gradients.ft[: TOPOLOGY.ft.rows * TOPOLOGY.width] = in_pairs(gradients["FT weights"])
    work.schedule.due[:] = 1 | 1 << plans.SLABS_SHIFT
    optimizer.update_ft(SimulatedStream(max_blocks=3), planned, parameters, case.quantized.dense[0], work, step)
    owned = np.flatnonzero(np.arange(FT_LAYOUT.float_size) // TOPOLOGY.width % BUCKET_ROWS < 8)
    assert FT_LAYOUT.stack_floats(gradients)[owned].reshape(-1, TOPOLOGY.width).any(axis=1).mean() > 0.5
    expected = reference.step(before, FT_LAYOUT.layer, gradients, RATE, RECIPE)
    for found, arrays in zip(parameters.floats, expected, strict=True):
        np.testing.assert_allclose(found[owned], FT_LAYOUT.stack_floats(arrays)[owned], rtol=1e-4, atol=1e-7)
    packed = owned[owned < (TOPOLOGY.ft.rows + 1) * TOPOLOGY.width]
    np.testing.assert_array_equal(
        parameters.quantized[packed], quantized_after(before, FT_LAYOUT, parameters.weights)[packed]
    )


@pytest.mark.parametrize("layout", DENSE_LAYOUTS, ids=lambda layout: layout.layer.name)
def test_update_dense(case, layout):
    before, gradients = under_way(case.model), case.backward.gradients
    parameters = parameters_of(before, layout, poisoned(layout.quantized_size, np.int32))
    assert case.batch.counts.groups == TOPOLOGY.variants
    parts, step = layout.stack_floats(gradients), fifth_step(layout)
    optimizer.update_dense(STREAM, case.batch, layout.layer, range(TOPOLOGY.variants), parameters, parts, step)
    expected = reference.step(before, layout.layer, gradients, RATE, RECIPE)
    for found, arrays in zip(parameters.floats, expected, strict=True):
        np.testing.assert_allclose(found, layout.stack_floats(arrays), rtol=1e-4, atol=1e-7)
    np.testing.assert_array_equal(parameters.quantized, quantized_after(before, layout, parameters.weights))
