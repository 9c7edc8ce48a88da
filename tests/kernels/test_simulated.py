"""Each CUDA kernel under Numba's simulator, on a tiny network, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.dataset.batches import arrange
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.reference import relative_error
from cudatrainer.diagnostics.rig import lively_model, random_examples
from cudatrainer.model import pack, pack_layer
from kernels import backward, forward, optimizer, plans
from kernels.common import (
    BUCKET_ROWS,
    CHUNK,
    L1_OUTPUTS,
    L1_SUM_UNIT,
    PLAN_WORDS,
    SPECS,
    AdamStep,
    FtLayout,
    FtStep,
    Layers,
    Parameters,
    PlannedBatch,
    RowSchedule,
    Shape,
    Workspace,
)
from tests.kernels.simulator import SimulatedStream, poisoned

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

SHAPE, POSITIONS, LAYOUT = Shape(width=32, buckets=2, variants=2), 11, FtLayout(tiled=False)
RATE, DECAY = 1e-2, 0.1
STREAM = SimulatedStream()


class Case:
    """Inputs in the device's order, and what the reference makes of them."""

    def __init__(self):
        self.model, examples = lively_model(SHAPE), random_examples(SHAPE, POSITIONS)
        self.batch = PlannedBatch(SHAPE, POSITIONS, poisoned)
        self.examples = examples.part(np.argsort(arrange(examples, self.batch)))
        self.weights, self.net = [layer.weights for layer in self.model], pack(self.model)
        self.forward = reference.forward(self.weights, self.examples)
        self.backward = reference.backward(self.forward, self.examples)
        self.mirrors = Layers(LAYOUT.to_device(np.pad(self.net.ft[0], [(0, 1), (0, 0)])), *map(np.ravel, self.net[1:]))
        clamped = np.rint(self.forward.accumulators.clip(0, 1) * 255).astype(np.uint8)
        self.accumulators = LAYOUT.to_device(clamped.reshape(-1, SHAPE.width))
        self.l1_sums = self.without_bias(self.forward.x, self.forward.layers[1]) / L1_SUM_UNIT
        first, second = np.split(clamped.astype(np.int64), 2, axis=2)
        self.engine_sums = self.without_bias((first * second >> 9).reshape(POSITIONS, -1), self.net.l1)

    def without_bias(self, inputs, layer):
        return (reference.dense(inputs, layer, self.examples.variants) - layer[self.examples.variants, -1]).ravel()

    def workspace(self):
        work = Workspace(SHAPE, POSITIONS, SHAPE.slabs, poisoned)
        work.accumulators[:], work.l1_sums[:], work.losses[:] = self.accumulators, self.l1_sums, 0
        return work

    def by_variant(self, parts, spec):
        groups = parts.reshape(-1, *SHAPE.of(spec)[1:])[: self.batch.counts.groups]
        return np.add.reduceat(groups, self.batch.variant_groups[:-1].astype(int))


@pytest.fixture(scope="module")
def case():
    return Case()


@pytest.fixture(scope="module")
def after_head(case):
    work = case.workspace()
    backward.backpropagate_head(STREAM, case.batch, case.mirrors, work)
    return work


@pytest.fixture(scope="module")
def planned(case):
    plans.prepare_ft_gradient(STREAM, case.batch)
    return case.batch


def test_accumulate(case):
    accumulators = poisoned(case.accumulators.size, np.uint8)
    forward.accumulate(STREAM, case.batch, case.mirrors.ft, accumulators)
    assert {0, 255} < set(case.accumulators)
    np.testing.assert_array_equal(accumulators, case.accumulators)


def test_sum_l1(case):
    sums = poisoned(POSITIONS * L1_OUTPUTS, np.float32)
    forward.sum_l1(STREAM, case.batch, case.accumulators, case.mirrors.l1, sums)
    assert relative_error(sums, case.l1_sums) < 1e-6


def test_sum_l1_as_engine(case):
    sums = poisoned(POSITIONS * L1_OUTPUTS, np.int32)
    forward.sum_l1(STREAM, case.batch, case.accumulators, case.mirrors.l1, sums)
    np.testing.assert_array_equal(sums, case.engine_sums)


def test_score_as_engine(case):
    raw = poisoned(POSITIONS, np.int32)
    forward.score(STREAM, case.batch, case.engine_sums.astype(np.int32), case.mirrors, raw)
    np.testing.assert_array_equal(raw, reference.engine(case.net, case.examples))


def test_sum_l1_float_and_score(case):
    sums, logits = poisoned(POSITIONS * L1_OUTPUTS, np.float32), poisoned(POSITIONS, np.float32)
    weights = Layers(LAYOUT.to_device(case.weights[0][0]), *map(np.ravel, case.weights[1:]))
    expected = reference.forward(case.weights, case.examples, quantized=False)
    forward.sum_l1_float(STREAM, case.batch, weights, sums)
    assert relative_error(sums, case.without_bias(expected.x, expected.layers[1])) < 1e-5
    forward.score(STREAM, case.batch, sums, weights, logits)
    assert relative_error(logits, expected.logits) < 1e-5


def test_backpropagate_head(case, after_head):
    assert after_head.losses.sum() == pytest.approx(reference.loss(case.weights, case.examples), 1e-5)
    assert relative_error(after_head.l1_errors, case.backward.l1_errors.ravel()) < 1e-5
    for number in (2, 3):
        gradient = case.by_variant(after_head.gradients[number], SPECS[number])
        assert relative_error(gradient, case.backward.gradients[number]) < 1e-5


def test_sum_l1_gradient(case):
    work = case.workspace()
    work.l1_errors[:] = case.backward.l1_errors.ravel()
    backward.sum_l1_gradient(STREAM, case.batch, work)
    assert relative_error(case.by_variant(work.gradients.l1, SPECS.l1), case.backward.gradients[1]) < 1e-5


def test_rank_rows(case, planned):
    entries = np.bincount(planned.features, minlength=SHAPE.padding)[: SHAPE.inputs]
    assert planned.counts.segments == SHAPE.buckets
    np.testing.assert_array_equal(planned.row_entries[: SHAPE.inputs], entries)
    for bucket, counts in enumerate(entries.reshape(-1, BUCKET_ROWS)):
        ranking = planned.rankings.reshape(-1, BUCKET_ROWS)[bucket]
        assert sorted(ranking & 0x3FF) == list(range(BUCKET_ROWS))
        assert counts[ranking & 0x3FF].tolist() == sorted(counts, reverse=True)


def test_plan_chunks(planned):
    assert planned.counts.chunks == SHAPE.buckets
    for chunk, (first, count, slab, _) in enumerate(planned.chunks.reshape(-1, 4)[: planned.counts.chunks].tolist()):
        expected = {}
        for slot, features in enumerate(planned.features.reshape(-1, 32)[first : first + count].tolist()):
            for feature in set(features) - {SHAPE.padding}:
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
    following = PlannedBatch(SHAPE, POSITIONS, np.zeros)
    following.bucket_spills[:], following.row_entries[:100] = SHAPE.buckets, 1
    schedule, step = RowSchedule.allocated(SHAPE, poisoned), AdamStep.at(5, RATE, 0.9, 0.999, DECAY)
    schedule.turns_taken[:] = taken = np.arange(SHAPE.inputs) % 4
    plans.schedule_rows(STREAM, planned, following, schedule, FtStep(step, turn=3))
    has_gradient = planned.row_entries[: SHAPE.inputs] > 0
    is_due = has_gradient | (np.arange(SHAPE.inputs) < 100)
    np.testing.assert_array_equal(schedule.due, is_due * (4 - taken) | has_gradient << plans.SLABS_SHIFT)
    np.testing.assert_array_equal(schedule.turns_taken, np.where(is_due, 4, taken))
    assert schedule.steps[12:15].tolist() == [step.rate, step.unbias2, step.decay]


def test_sum_ft_gradient(case, planned, after_head):
    backward.sum_ft_gradient(STREAM, planned, case.mirrors.l1, after_head)
    gradient = LAYOUT.from_device(after_head.gradients.ft, SHAPE.width)[: SHAPE.inputs]
    is_used = planned.row_entries[: SHAPE.inputs] > 0
    assert np.isnan(gradient[~is_used]).all()  # never written
    gradient[~is_used] = 0
    float16_rounding = 2**-11
    assert relative_error(gradient, case.backward.gradients[0][0, : SHAPE.inputs]) < float16_rounding


def under_way(layer, spec):
    """With moments, and with some weights at the clip."""
    random = np.random.default_rng(1)
    firsts, roots = (random.normal(0, 0.01, layer.weights.shape).astype(np.float32) for _ in range(2))
    weights = np.where(random.random(firsts.shape) < 0.1, np.float32(spec.weight_clip), layer.weights)
    return replace(layer, weights=weights, first_moments=firsts, second_moments=roots**2, steps=4)


def test_update_ft_and_its_biases(case):
    """Only the first blocks run: they own the biases, and the first eight rows of each bucket and of the factorizer."""
    before, gradient = under_way(case.model.ft, SPECS.ft), case.backward.gradients[0]
    layer = Parameters(*(LAYOUT.to_device(array[0]) for array in before.arrays), case.mirrors.ft.copy())
    work, step = case.workspace(), FtStep(AdamStep.at(5, RATE, 0.9, 0.999, DECAY), turn=0)
    work.gradients.ft[: SHAPE.inputs * SHAPE.width] = LAYOUT.to_device(gradient[0, : SHAPE.inputs])
    work.schedule.due[:] = 1 | 1 << plans.SLABS_SHIFT
    optimizer.update_ft(SimulatedStream(max_blocks=3), case.batch, layer, case.mirrors.l1, work, step)
    found = [LAYOUT.from_device(array, SHAPE.width) for array in layer]
    owned = np.flatnonzero(np.arange(len(found[0])) % BUCKET_ROWS < 8)
    assert gradient[0, owned].any(axis=1).mean() > 0.5
    for array, expected in zip(found, reference.adamw(0, before, gradient, RATE, DECAY), strict=False):
        np.testing.assert_allclose(array[owned], expected[0, owned], rtol=1e-4, atol=1e-7)
    mirrored = owned[owned <= SHAPE.inputs]
    np.testing.assert_array_equal(found[3][mirrored], pack_layer(SPECS.ft, found[0][None])[0, mirrored])


@pytest.mark.parametrize("number", [1, 2, 3])
def test_update_dense(case, number):
    spec, gradient = SPECS[number], case.backward.gradients[number]
    before = under_way(case.model[number], spec)
    layer = Parameters(*(array.flatten() for array in before.arrays), poisoned(gradient.size, np.int32))
    assert case.batch.counts.groups == SHAPE.variants
    parts = gradient.astype(np.float32).ravel()
    optimizer.update_dense(STREAM, case.batch, spec, layer, parts, AdamStep.at(5, RATE, 0.9, 0.999, DECAY))
    for array, expected in zip(layer, reference.adamw(number, before, gradient, RATE, DECAY), strict=False):
        np.testing.assert_allclose(array, expected.ravel(), rtol=1e-4, atol=1e-7)
    np.testing.assert_array_equal(layer.mirror, pack_layer(spec, layer.weights.reshape(gradient.shape)).ravel())
