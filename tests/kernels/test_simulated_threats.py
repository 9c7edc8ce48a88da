"""The CUDA kernels of threats under Numba's simulator, against the float64 reference."""

from unittest import mock

import numpy as np
import pytest

from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset.batches import arrange
from cudatrainer.dataset.features import make_examples
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import lively_model, small_architecture
from cudatrainer.nets.model import pack, quantize
from cudatrainer.nets.presets import PRESETS
from cudatrainer.optimizers import USUAL, LayerSteps
from cudatrainer.weights_storage import layer_layouts
from kernels import backward, forward, threats
from kernels.buffers import FtOrder, FtStep, LayerBuffers, Parameters, PlannedBatch, Workspace
from kernels.threat_index import INDEX_TABLES
from tests.kernels.simulator import SimulatedStream, poisoned

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:overflow encountered")]

SMALL, POSITIONS, STREAM = small_architecture(32, 1, 1, PRESETS["threats"]), 3, SimulatedStream()
FEN = "k7/8/8/r3q3/8/1P2N3/P7/1K6 w"  # a pawn that defends a pawn has one of the first rows


def test_a_step_of_the_first_rows():
    """A thread a row would take minutes, so the kernels see only the first 256 rows, and two entries make a crowd."""
    topology, model, examples = SMALL.topology, lively_model(SMALL), make_examples(parse_fens([FEN] * POSITIONS), SMALL)
    batch, layouts = PlannedBatch(topology, POSITIONS, poisoned), layer_layouts(topology, FtOrder.BY_ROW)
    arrange(examples, SMALL, batch)
    seen = LayerBuffers.of(topology, (layout.stack_quantized(pack(model)) for layout in layouts))
    work = Workspace(topology, POSITIONS, backward.ft_room(topology, POSITIONS), poisoned)
    threats.list_threats(STREAM, batch, INDEX_TABLES)
    threats.count_threats(STREAM, batch)
    forward.accumulate(STREAM, batch, seen, work.accumulators)
    forward.sum_l1(STREAM, batch, work.accumulators, seen.dense[0], work.l1_sums)
    backward.backpropagate_head(STREAM, batch, seen, work, USUAL.loss)

    ti, rows = layouts[1], 256
    expected = ti.stack_floats(reference.backward(reference.forward(model, examples), examples).gradients)
    parameters = Parameters(*map(ti.stack_floats, model.floats), seen.ti, seen.ti, poisoned(1, np.float32))
    step = FtStep(LayerSteps(USUAL, ti.layer, False, POSITIONS).at(1, 0.01), turn=0)
    first = int(np.flatnonzero(batch.threat_entries)[0])
    for crowd, blocks in ((2, 1), (POSITIONS, 2 + first // threats.WARPS)):
        parameters.first_moments[:] = 0
        work.threats.row_ends[rows:] = 1000  # the other rows' entries go out of the way
        with mock.patch.multiple(threats, THREAT_ROWS=rows, CROWD=crowd, CROWDED_BLOCKS=1):
            threats.schedule_threat_rows(STREAM, batch, batch, work, step)
            threats.update_threats(SimulatedStream(blocks), batch, parameters, seen.dense[0], work, step)
        own = slice(first * 32, (first + 1) * 32)
        assert reference.relative_error(10 * parameters.first_moments[own], expected[own]) < GRADIENT_LIMIT
        np.testing.assert_array_equal(parameters.quantized[own], quantize(parameters.weights[own], 255))
