"""A tiny network and a batch in CUDA's order, with what the float64 reference makes of them."""

import functools

import numpy as np

from cudatrainer.dataset.batches import arrange, arrange_boards, cut_evenly
from cudatrainer.device.layouts import layer_layouts
from cudatrainer.diagnostics import reference
from cudatrainer.diagnostics.harness import lively_model
from cudatrainer.nets.model import pack
from kernels import backward, forward
from kernels.buffers import DenseCopies, FtOrder, Parameters, PassWeights, PlannedBatch, Workspace
from kernels.bursts import Burst
from kernels.cuda import flat, float_l1, head, listed
from kernels.formulas import Loss
from kernels.head_program import head_program
from kernels.inputs.listing import index_tables
from tests.kernels.simulator import SimulatedStream, poisoned

STREAM = SimulatedStream()


class Case:
    def __init__(self, architecture, examples):
        self.topology = topology = architecture.topology
        self.model, self.positions = lively_model(architecture), len(examples.targets)
        self.batch = PlannedBatch(topology, self.positions, poisoned)
        self.examples = examples.part(np.argsort(arrange(examples, architecture, self.batch)))
        if topology.is_flat:
            self._decode()
        if topology.has_lists:
            listed.list_threats(STREAM, self.batch, index_tables(topology.input_sets))
        self.forward = reference.forward(self.model, self.examples)
        self.backward = reference.backward(self.forward, self.examples)

        self.net, self.layouts = pack(self.model), layer_layouts(topology, FtOrder.BY_ROW)
        tables, dense, floats = self.layouts[: 1 + topology.has_lists], self.dense_layouts, self.model.weights
        self.copies = DenseCopies(
            np.concatenate([each.stack_quantized(self.net) for each in dense]),
            np.concatenate([each.stack_rounded(self.net) for each in dense]),
            np.concatenate([each.stack_folded(floats) for each in dense]),
        )
        quantized, own = [each.stack_quantized(self.net) for each in tables], [e.stack_floats(floats) for e in tables]
        self.quantized = PassWeights(quantized, self.copies.rounded, self.copies.quantized, dense[0].float_size)
        self.floats = self.quantized._replace(tables=own, floats=self.copies.unrounded, is_folded=False)
        folded = self.floats._replace(tables=[tables[0].stack_folded(floats), *own[1:]], is_folded=True)
        self.forward_weights = self.quantized if topology.is_rounded else folded

    @property
    def dense_layouts(self):
        return self.layouts[1 + self.topology.has_lists :]

    def _decode(self):
        step = Burst(self.topology, self.positions, np.zeros).batches[0]
        arrange_boards(self.examples.boards, step)
        lists = PlannedBatch(self.topology, self.positions, poisoned)
        cut_evenly(lists)
        self.batch = step.with_lists_of(lists)
        flat.decode_boards(STREAM, step.boards, self.batch)

    def sum_l1(self, l1, weights):
        """Returns the accumulators and L1's sums."""
        accumulators = poisoned(2 * self.positions * self.topology.padded_width, l1.form.accumulator_type)
        sums = poisoned(self.positions * l1.form.outputs, np.int32 if l1.form.as_engine else np.float32)
        accumulate = forward.accumulate_floats if l1.float_top else forward.accumulate
        accumulate(STREAM, self.batch, l1, weights, accumulators)
        multiply = forward.sum_l1 if l1.form.is_bytes else float_l1.sum_l1
        multiply(STREAM, self.batch, l1, accumulators, weights.of_l1(l1.form), sums)
        return accumulators, sums

    def score(self, l1, weights):
        sums = self.sum_l1(l1, weights)[1]
        out = poisoned(self.positions, sums.dtype)
        head.score(STREAM, self.batch, head_program(self.topology, l1, head.LINE_ROOM), weights, sums, out)
        return out

    @functools.cached_property
    def work(self):
        """As a step leaves it after L1's gradient."""
        work = Workspace(self.topology, self.positions, backward.scratch_sizes(self.topology, self.positions), poisoned)
        work.accumulators, work.l1_sums = self.sum_l1(work.l1, self.forward_weights)
        work.losses[:], program = 0, head_program(self.topology, work.l1, head.LINE_ROOM, keeps_deltas=True)
        head.backpropagate_head(STREAM, self.batch, program, self.forward_weights, work, Loss())
        sum_gradient = backward.sum_l1_gradient if work.l1.form.is_bytes else float_l1.sum_l1_gradient
        sum_gradient(STREAM, self.batch, self.forward_weights.of_l1(work.l1.form), work)
        return work

    @property
    def l1_weights(self):
        return self.forward_weights.of_l1(self.work.l1.form)

    def parameters(self, model, number):
        """Those of a layer. A table's copies are its own, so a test may change them."""
        layout, is_table = self.layouts[number], self.layouts[number].is_table
        copies = (each.tables[number].copy() if is_table else None for each in (self.quantized, self.forward_weights))
        quantized, forward_weights = copies
        floats = *map(layout.stack_floats, model.floats), poisoned(layout.float_size, np.float32)
        return Parameters(*floats, quantized, quantized if self.topology.is_rounded else forward_weights)
