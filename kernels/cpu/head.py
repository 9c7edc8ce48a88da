"""The head on the CPU. A task is a group, and a vector holds one value of neighbouring positions."""

import numpy as np

from kernels.buffers import Batch, Buffer, PassWeights, Workspace
from kernels.cpu import simd
from kernels.cpu.inlining import inline
from kernels.cpu.operations import scalar_formula, vector_formula
from kernels.cpu.simd import Memory, load, scratch, store
from kernels.cpu.tasks import claimed, kernel
from kernels.formulas import Loss, f32
from kernels.head import HeadDevice, Lanes, head_passes
from kernels.head_program import LineRoom
from kernels.launchers import LaunchStream

LANES = 32 if simd.HAS_AVX512 else 16  # four such sums are eight registers, which hide the latency of an FMA
LINE_FLOATS = 96 * 1024
LINE_ROOM = LineRoom(LINE_FLOATS, padding=16)

_FLOATS = Lanes(
    LANES, inline(lambda lines, at: load(lines, at, LANES)), store, inline(lambda x: simd.spread(x, LANES)), simd.fma
)
_backpropagate, _score_group = head_passes(
    HeadDevice(
        inline,
        1,
        inline(lambda: None),
        np.uint64,
        _FLOATS,
        simd.fma,
        simd.total,
        _FLOATS,
        vector_formula,
        _FLOATS._replace(
            get=inline(lambda lines, at: simd.reinterpret(load(lines, at, LANES), np.int32)),
            put=inline(lambda lines, at, wholes: store(lines, at, simd.reinterpret(wholes, np.float32))),
        ),
        scalar_formula,
        inline(lambda whole: simd.total(simd.reinterpret(simd.spread(whole, 1), np.float32))),
        inline(lambda value: simd.total(simd.reinterpret(simd.spread(value, 1), np.int32))),
    )
)


@kernel
def _backpropagate_head(tasks: Memory, inputs: tuple[Memory, ...], outputs: tuple[Memory, ...], loss: Loss) -> None:
    lines, alone = scratch(np.float32, LINE_FLOATS), np.int64(0)
    for group in claimed(tasks):
        _backpropagate(lines, alone, group, inputs, outputs, loss)


def backpropagate_head(
    stream: LaunchStream, batch: Batch, program: Buffer, weights: PassWeights, work: Workspace, loss: Loss
) -> None:
    inputs = program, program.view(f32), batch.groups, batch.targets, work.l1_sums, weights.floats
    outputs = work.l1_deltas, work.psqt, work.head_parts, work.losses
    stream.launch(_backpropagate_head, batch.counts.groups, inputs, outputs, loss)


@kernel
def _score(tasks: Memory, inputs: tuple[Memory, ...], out: Memory) -> None:
    lines, alone = scratch(np.float32, LINE_FLOATS), np.int64(0)
    for group in claimed(tasks):
        _score_group(lines, alone, group, inputs, out)


def score(stream: LaunchStream, batch: Batch, program: Buffer, weights: PassWeights, sums: Buffer, out: Buffer) -> None:
    inputs = program, program.view(f32), batch.groups, sums.view(f32), weights.floats, weights.quantized
    stream.launch(_score, batch.counts.groups, inputs, out.view(f32))
