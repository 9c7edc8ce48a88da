"""The CUDA kernels of flat and listed tables and of PSQT under Numba's simulator, against the float64 reference."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset.features import make_examples
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT, SIXTEEN_BIT_LIMIT
from cudatrainer.diagnostics.harness import random_examples, small_architecture
from cudatrainer.diagnostics.reference import relative_error
from cudatrainer.nets.model import quantize
from cudatrainer.nets.presets import PRESETS
from cudatrainer.optimizers import USUAL, LayerSteps, OptimizerSettings
from kernels import optimizer
from kernels.buffers import FtStep
from kernels.cuda import flat, listed, listed_gradient, psqt
from kernels.formulas import LayerStep
from kernels.spec import MAX_PIECES
from tests.kernels.simulated_case import STREAM, Case
from tests.kernels.simulator import SimulatedStream, poisoned
from tests.own_architectures import OTHERS

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

FLAT, THREATS = OTHERS["bullet-simple"], small_architecture(32, 1, 1, PRESETS["threats"])
FEN = "k7/8/8/r3q3/8/1P2N3/P7/1K6 w"  # a pawn that defends a pawn has one of the first rows


@pytest.fixture(scope="module")
def flat_case():
    return Case(FLAT, random_examples(FLAT, 7))


def test_decode_boards(flat_case):
    batch = flat_case.batch
    lists = batch.features.reshape(-1, MAX_PIECES)[batch.slots]
    np.testing.assert_array_equal(lists, flat_case.examples.features.reshape(lists.shape))
    np.testing.assert_array_equal(batch.perspectives[batch.slots], np.arange(2 * flat_case.positions))
    np.testing.assert_array_equal(batch.targets, flat_case.examples.targets)


def test_sum_flat_gradient_and_update_flat_and_quantize_ft(flat_case):
    """Only the update's first two blocks run."""
    case, layout, owned = flat_case, flat_case.layouts[0], slice(2 * flat.UPDATE_SPAN)
    flat.sum_flat_gradient(STREAM, case.batch, case.l1_weights, case.work)
    assert relative_error(case.work.slabs, layout.stack_floats(case.backward.gradients)) < SIXTEEN_BIT_LIMIT

    parameters, recipe = case.parameters(case.model, 0), OptimizerSettings(ft_decay=0.1)
    step = FtStep([LayerStep(*np.float32(LayerSteps(recipe, layout.layers[0], True, case.positions).at(1, 0.01)))], 0)
    flat.update_flat(SimulatedStream(max_blocks=2), case.batch, parameters, case.l1_weights, case.work, step)
    assert case.work.slabs[owned].any()
    expected = reference.step(case.model, layout.layers[0], layout.unstack_floats(case.work.slabs), 0.01, recipe)
    for found, arrays in zip(parameters.floats, expected, strict=True):
        np.testing.assert_allclose(found[owned], layout.stack_floats(arrays)[owned], rtol=1e-4, atol=1e-7)
    np.testing.assert_array_equal(parameters.forward_weights[owned], parameters.weights[owned])

    optimizer.quantize_ft(SimulatedStream(max_blocks=1), case.topology, parameters)
    np.testing.assert_array_equal(parameters.quantized[owned], quantize(parameters.forward_weights[owned], 255))


def test_a_step_of_the_first_rows_of_threats():
    """A thread a row would take minutes, so the kernels see only the first 256 rows, and two entries make a crowd."""
    case, rows = Case(THREATS, make_examples(parse_fens([FEN] * 3), THREATS)), 256
    batch, work, ti, parameters = case.batch, case.work, case.layouts[1], case.parameters(case.model, 1)
    listed.count_threats(STREAM, batch)
    expected = ti.stack_floats(case.backward.gradients)
    step = FtStep([LayerSteps(USUAL, ti.layers[0], False, case.positions).at(1, 0.01)], steps_since_sync=0)
    first = int(np.flatnonzero(batch.listed_entries)[0])
    blocks = 2 + first // listed_gradient.WARPS
    for crowd in (2, case.positions):
        parameters.first_moments[:] = 0
        work.listed.row_ends[rows:] = 1000  # the other rows' entries go out of the way
        with (
            mock.patch.multiple(listed, CROWD=crowd),
            mock.patch.multiple(listed_gradient, CROWD=crowd, CROWDED_BLOCKS=1),
            mock.patch.dict(vars(case.topology), listed_starts=(0, rows)),
        ):
            listed.schedule_threat_rows(STREAM, batch, batch, work, step)
            listed_gradient.keep_deltas(STREAM, batch, case.l1_weights, work)
            listed_gradient.update_threats(SimulatedStream(blocks), batch, parameters, case.l1_weights, work, step)
        entries = slice((end := int(work.listed.row_ends[first])) - int(batch.listed_entries[first]), end)
        assert (work.listed.factors[entries].view(np.uint32) % 2 == 1).all()  # or the order would break ties
        own = slice(first * 32, (first + 1) * 32)
        assert relative_error(10 * parameters.first_moments[own], expected[own]) < GRADIENT_LIMIT
        np.testing.assert_array_equal(parameters.quantized[own], quantize(parameters.weights[own], 255))


def test_psqts_sums_and_gradient():
    """A thread a weight would take minutes, so only FT's first rows are converted."""
    architecture = small_architecture(32, 1, 2, PRESETS["stockfish-19"])
    case = Case(
        architecture, make_examples(parse_fens([FEN, FEN.replace(" w", " b"), FEN.replace("1K6", "2K5")]), architecture)
    )
    topology, span = case.topology, case.topology.psqt_span
    whole, floats = poisoned(3, np.int32), poisoned(3, np.float32)
    psqt.sum_psqt(STREAM, case.batch, case.copies.quantized[span], whole)
    psqt.sum_psqt(STREAM, case.batch, case.copies.rounded[span], floats)
    expected = reference.psqt_difference(topology, case.net.tensors, case.examples)
    assert whole.tolist() == reference.divided(expected, 2).tolist() and (expected % 2).any()
    np.testing.assert_allclose(floats, expected / 2 / 9600, rtol=1e-4)

    sums = np.zeros(span.stop - span.start, np.int64)
    work = SimpleNamespace(
        psqt=np.float32([0.5, -0.25, 2]), psqt_sums=sums, psqt_gradient=poisoned(sums.size, np.float32)
    )
    psqt.sum_psqt_gradient(SimulatedStream(max_blocks=2), case.batch, work)
    gradient = sums * 2.0**-32
    assert work.psqt_gradient[:512].any() and not gradient[:512].any()
    gradient[:512] = work.psqt_gradient[:512]
    assert gradient @ case.copies.quantized[span] == work.psqt @ expected / 2
