"""The CUDA kernels of the passes under Numba's simulator, on tiny networks, against the float64 reference."""

import numpy as np
import pytest

from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT, SIXTEEN_BIT_LIMIT
from cudatrainer.diagnostics.harness import random_examples, small_architecture
from cudatrainer.diagnostics.reference import relative_error
from kernels import backward
from kernels.cuda import plans
from kernels.units import in_the_engine, on_floats
from tests.kernels.simulated_case import STREAM, Case
from tests.own_architectures import OTHERS, STACKS

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

# Between them: L1 in bytes with 16 and 32 outputs, L1 in floats with 1 and 16, and heads in integers and in floats.
NETS = {
    "caissa-15": small_architecture(32, 2, 2),
    "wide-dual": small_architecture(32, 1, 1, STACKS["wide-dual"]),
    "caissa-12": small_architecture(32, 2, 1, OTHERS["caissa-12"]),
    "bullet-multilayer": small_architecture(32, 1, 1, OTHERS["bullet-multilayer"]),
}


@pytest.fixture(scope="module", params=NETS)
def case(request):
    return Case(NETS[request.param], random_examples(NETS[request.param], 7))


def limit_of(case):
    return 1e-5 if case.topology.is_rounded else SIXTEEN_BIT_LIMIT


def test_accumulate_and_sum_l1_and_score_as_the_engine(case):
    raw = case.score(in_the_engine(case.topology), case.quantized)
    np.testing.assert_array_equal(raw, reference.engine(case.net, case.examples))


def test_the_same_on_the_float_weights(case):
    expected = reference.forward(case.model, case.examples, quantized=False).logits
    assert relative_error(case.score(on_floats(case.topology), case.floats), expected) < SIXTEEN_BIT_LIMIT


def test_backpropagate_head(case):
    topology, work, groups = case.topology, case.work, case.batch.counts.groups
    assert work.losses.sum() == pytest.approx(reference.loss(case.model, case.examples), limit_of(case))
    assert relative_error(work.l1_deltas, case.backward.l1_deltas.ravel()) < limit_of(case)
    assert groups == topology.output_buckets
    by_group = work.head_parts[: groups * topology.part_starts[-1]].reshape(groups, -1)
    for layout, parts in zip(case.dense_layouts[1:], np.split(by_group, topology.part_starts[1:], 1), strict=False):
        assert relative_error(parts.ravel(), layout.stack_floats(case.backward.gradients)) < limit_of(case)


def test_sum_l1_gradient(case):
    expected = case.dense_layouts[0].stack_floats(case.backward.gradients)
    assert relative_error(case.work.l1_parts[: expected.size], expected) < limit_of(case)


def test_sum_ft_gradient(case):
    rows, width = case.topology.ft.rows, case.topology.width
    plans.prepare_ft_gradient(STREAM, case.batch)
    backward.sum_ft_gradient(STREAM, case.batch, case.l1_weights, case.work)
    found, is_used = case.work.slabs.reshape(-1, width)[:rows], case.batch.row_entries[:rows] > 0
    expected = case.layouts[0].stack_floats(case.backward.gradients).reshape(-1, width)[:rows]
    assert np.isnan(found[~is_used]).all() and not expected[~is_used].any()  # those are never written
    assert relative_error(found[is_used], expected[is_used]) < GRADIENT_LIMIT
