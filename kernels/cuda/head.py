"""The head in CUDA. A block takes a group, and keeps the lines in its shared memory.

In a product a thread owns four positions of four results, so one line's 16 bytes and four weights feed 16
multiply-adds. The threads that share the weights read them as one broadcast.
"""

from numba import cuda

from kernels.buffers import Batch, Buffer, PassWeights, Workspace
from kernels.cuda.intrinsics import bits_float, float_bits, load4, multiply_add, store
from kernels.cuda.kernel import device_formula, device_function, kernel
from kernels.cuda.types import F32s, Four, GivenLoss, I32s, U32s, i32, u32
from kernels.formulas import Loss, f32
from kernels.head import HeadDevice, Lanes, head_passes, i64
from kernels.head_program import LineRoom
from kernels.launchers import LaunchStream

THREADS = 256
LINE_FLOATS = 12 * 1024
LINE_ROOM = LineRoom(LINE_FLOATS, padding=4)


@device_function
def _multiply_add4(a: Four[float], b: Four[float], sums: Four[float]) -> Four[float]:
    front = multiply_add(a[0], b[0], sums[0]), multiply_add(a[1], b[1], sums[1])
    return front[0], front[1], multiply_add(a[2], b[2], sums[2]), multiply_add(a[3], b[3], sums[3])


@device_function
def _put(lines: F32s, at: int, value: float) -> None:
    lines[at] = value


_to_bits = device_function(lambda whole: bits_float(u32(whole)))
_from_bits = device_function(lambda value: i32(float_bits(value)))
_same = device_function(lambda value: value)
_spread4 = device_function(lambda value: (value, value, value, value))
_backpropagate, _score_group = head_passes(
    HeadDevice(
        device_function,
        THREADS,
        device_function(lambda: cuda.syncthreads()),
        u32,
        Lanes(4, load4, store, _spread4, device_function(lambda x, w, sums: _multiply_add4(x, _spread4(w), sums))),
        _multiply_add4,
        device_function(lambda four: (four[0] + four[1]) + (four[2] + four[3])),
        Lanes(1, device_function(lambda lines, at: lines[at]), _put, _same, multiply_add),
        device_formula,
        Lanes(
            1,
            device_function(lambda lines, at: _from_bits(lines[at])),
            device_function(lambda lines, at, whole: _put(lines, at, _to_bits(whole))),
            _same,
            device_function(lambda x, w, sums: i32(x * w + sums)),
        ),
        device_formula,
        _to_bits,
        _from_bits,
    )
)


@kernel(THREADS, resident=2)
def _backpropagate_head(
    program: I32s,
    reals: F32s,
    groups: U32s,
    targets: F32s,
    sums: F32s,
    weights: F32s,
    l1_deltas: F32s,
    psqt: F32s,
    parts: F32s,
    losses: F32s,
    loss: GivenLoss,
) -> None:
    lines, inputs = cuda.shared.array(LINE_FLOATS, f32, alignment=16), (program, reals, groups, targets, sums, weights)
    outputs = l1_deltas, psqt, parts, losses
    _backpropagate(lines, i64(cuda.threadIdx.x), i64(cuda.blockIdx.x), inputs, outputs, loss)


def backpropagate_head(
    stream: LaunchStream, batch: Batch, program: Buffer, weights: PassWeights, work: Workspace, loss: Loss
) -> None:
    inputs = program, program.view(f32), batch.groups, batch.targets, work.l1_sums, weights.floats
    outputs = work.l1_deltas, work.psqt, work.head_parts, work.losses
    stream.launch(_backpropagate_head, batch.counts.groups, *inputs, *outputs, loss)


@kernel(THREADS, resident=2)
def _score(program: I32s, reals: F32s, groups: U32s, sums: F32s, floats: F32s, wholes: I32s, out: F32s) -> None:
    lines, inputs = cuda.shared.array(LINE_FLOATS, f32, alignment=16), (program, reals, groups, sums, floats, wholes)
    _score_group(lines, i64(cuda.threadIdx.x), i64(cuda.blockIdx.x), inputs, out)


def score(stream: LaunchStream, batch: Batch, program: Buffer, weights: PassWeights, sums: Buffer, out: Buffer) -> None:
    inputs = program, program.view(f32), batch.groups, sums.view(f32), weights.floats, weights.quantized
    stream.launch(_score, batch.counts.groups, *inputs, out.view(f32))
