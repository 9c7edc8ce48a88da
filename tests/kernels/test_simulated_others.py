"""The CUDA kernels that format 15 does not use, under Numba's simulator, against the float64 reference."""

import numpy as np
import pytest

from cudatrainer.dataset.batches import arrange, arrange_boards, cut_evenly
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT, SIXTEEN_BIT_LIMIT
from cudatrainer.diagnostics.harness import lively_model, random_examples, small_architecture
from cudatrainer.diagnostics.reference import relative_error
from cudatrainer.nets.model import pack, quantize
from cudatrainer.optimizers import LayerSteps, OptimizerSettings
from cudatrainer.weights_storage import layer_layouts
from kernels import backward, flat, forward, optimizer, plans
from kernels.buffers import FtOrder, LayerBuffers, Parameters, PlannedBatch, Workspace
from kernels.bursts import Burst
from kernels.formulas import LayerStep, Loss
from kernels.spec import MAX_PIECES
from tests.kernels.simulator import SimulatedStream, poisoned
from tests.own_architectures import OTHERS

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

POSITIONS, STREAM = 7, SimulatedStream()
FLAT = OTHERS["bullet-simple"]
NETS = {name: small_architecture(32, 2, 1, OTHERS[name]) for name in ("caissa-12", "bullet-multilayer")}


class Case:
    """A batch that has been through the kernels as far as L1's gradient."""

    def __init__(self, architecture):
        self.topology = topology = architecture.topology
        self.model, examples = lively_model(architecture), random_examples(architecture, POSITIONS)
        self.batch = PlannedBatch(topology, POSITIONS, poisoned)
        self.examples = examples.part(np.argsort(arrange(examples, architecture, self.batch)))
        if topology.is_flat:
            self.decode()
        self.layouts, self.net = layer_layouts(topology, FtOrder.BY_ROW), pack(self.model)
        self.quantized = self.stacked(lambda layout: layout.stack_quantized(self.net))
        self.weights = self.stacked(lambda layout: layout.stack_floats(self.model.weights))
        folded = self.weights._replace(ft=self.layouts[0].stack_folded(self.model.weights))
        self.seen = seen = self.quantized if topology.is_rounded else folded
        self.forward = reference.forward(self.model, self.examples)
        self.gradients = reference.backward(self.forward, self.examples).gradients

        self.work = work = Workspace(topology, POSITIONS, backward.ft_room(topology, POSITIONS), poisoned)
        work.losses[:] = 0
        forward.accumulate(STREAM, self.batch, seen, work.accumulators)
        forward.sum_l1(STREAM, self.batch, work.accumulators, seen.dense[0], work.l1_sums)
        backward.backpropagate_head(STREAM, self.batch, seen, work, Loss())
        backward.sum_l1_gradient(STREAM, self.batch, seen.dense[0], work)

    def stacked(self, stack):
        ft, *dense = map(stack, self.layouts)
        return LayerBuffers(ft, tuple(dense))

    def decode(self):
        step = Burst(self.topology, POSITIONS, np.zeros).batches[0]
        arrange_boards(self.examples.boards, step)
        lists = PlannedBatch(self.topology, POSITIONS, poisoned)
        cut_evenly(lists)
        self.batch = step.with_lists_of(lists)
        flat.decode_boards(STREAM, step.boards, self.batch)


@pytest.fixture(scope="module")
def flat_case():
    return Case(FLAT)


@pytest.fixture(scope="module", params=NETS)
def case(request):
    return Case(NETS[request.param])


def test_the_passes_give_the_loss_and_the_dense_gradients(case):
    expected_loss = reference.loss(case.model, case.examples)
    assert case.work.losses.sum() == pytest.approx(expected_loss, SIXTEEN_BIT_LIMIT)
    for layout, parts in zip(case.layouts[1:], case.work.gradients.dense, strict=True):
        assert relative_error(parts[: layout.float_size], layout.stack_floats(case.gradients)) < GRADIENT_LIMIT


def test_sum_ft_gradient_from_stored_deltas(case):
    plans.prepare_ft_gradient(STREAM, case.batch)
    backward.sum_ft_gradient(STREAM, case.batch, case.seen.dense[0], case.work)
    size = case.topology.ft.rows * case.topology.width
    found, expected = case.work.gradients.ft[:size], case.layouts[0].stack_floats(case.gradients)[:size]
    assert relative_error(np.nan_to_num(found), expected) < GRADIENT_LIMIT  # rows without entries are never written


def test_the_engines_pass(case):
    accumulators, sums = case.work.accumulators.copy(), poisoned(case.work.l1_sums.size, np.int32)
    forward.accumulate_as_engine(STREAM, case.batch, case.quantized, accumulators)
    forward.sum_l1_as_engine(STREAM, case.batch, accumulators, case.quantized.dense[0], sums)
    forward.score_as_engine(STREAM, case.batch, sums, case.quantized, raw := poisoned(POSITIONS, np.int32))
    np.testing.assert_array_equal(raw, reference.engine(case.net, case.examples))


def test_the_float_pass(case):
    accumulators, sums = poisoned(case.work.accumulators.size, np.uint16), poisoned(case.work.l1_sums.size, np.float32)
    forward.sum_l1_float(STREAM, case.batch, case.weights, accumulators, sums)
    forward.score_float(STREAM, case.batch, sums, case.weights, logits := poisoned(POSITIONS, np.float32))
    expected = reference.forward(case.model, case.examples, quantized=False).logits
    assert relative_error(logits, expected) < SIXTEEN_BIT_LIMIT


def test_decode_boards(flat_case):
    batch = flat_case.batch
    lists = batch.features.reshape(-1, MAX_PIECES)[batch.slots]
    np.testing.assert_array_equal(lists, flat_case.examples.features.reshape(lists.shape))
    np.testing.assert_array_equal(batch.perspectives[batch.slots], np.arange(2 * POSITIONS))
    np.testing.assert_array_equal(batch.targets, flat_case.examples.targets)


def test_sum_flat_gradient_and_update_flat(flat_case):
    """Only the update's first two blocks run."""
    case, layout, owned = flat_case, flat_case.layouts[0], slice(2 * flat.UPDATE_SPAN)
    flat.sum_flat_gradient(STREAM, case.batch, case.seen.dense[0], case.work)
    assert relative_error(case.work.gradients.ft, layout.stack_floats(case.gradients)) < SIXTEEN_BIT_LIMIT

    copies = case.quantized.ft.copy(), case.seen.ft.copy(), poisoned(layout.float_size, np.float32)
    parameters, recipe = (
        Parameters(*map(layout.stack_floats, case.model.floats), *copies),
        OptimizerSettings(ft_decay=0.1),
    )
    step = LayerStep(*np.float32(LayerSteps(recipe, layout.layer, True, POSITIONS).at(1, 0.01)))
    flat.update_flat(SimulatedStream(max_blocks=2), case.batch, parameters, case.seen.dense[0], case.work, step)
    gradients = layout.unstack_floats(case.work.gradients.ft)
    assert case.work.gradients.ft[owned].any()
    expected = reference.step(case.model, layout.layer, gradients, 0.01, recipe)
    for found, arrays in zip(parameters.floats, expected, strict=True):
        np.testing.assert_allclose(found[owned], layout.stack_floats(arrays)[owned], rtol=1e-4, atol=1e-7)
    np.testing.assert_array_equal(parameters.seen[owned], parameters.weights[owned])

    optimizer.quantize_ft(SimulatedStream(max_blocks=1), case.topology, parameters)
    np.testing.assert_array_equal(parameters.quantized[owned], quantize(parameters.seen[owned], 255))
