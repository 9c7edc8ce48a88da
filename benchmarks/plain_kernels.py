"""Our stand-in for the C++ trainer's two sparse kernels: the same design in plain numba.cuda, not its code.

A thread takes one column of one perspective. The forward pass reads and rounds two float32 weights for every
entry, and the gradient is summed with float atomics.
"""

from typing import Annotated, TypeAlias

import numpy as np
from numba import cuda
from numba.cuda.np.numpy_support import carray

from cudatrainer.dataset.features import Examples
from cudatrainer.device.base import Device, download, upload
from cudatrainer.diagnostics.benchmark import median_milliseconds
from cudatrainer.nets.model import FloatArray, Model
from kernels.buffers import Buffer
from kernels.cuda.kernel import Kernel, kernel, quantize
from kernels.cuda.types import U32, F32s, Parameter, Words, u32
from kernels.formulas import ZERO, f32
from kernels.spec import BUCKET_ROWS, BYTE_TOP, MAX_PIECES, ceil_div

U16s: TypeAlias = Annotated[Words, Parameter(np.uint16, is_pointer=True)]
THREADS = 256
SCALE, UNIT = f32(BYTE_TOP), f32(1 / BYTE_TOP)


@kernel(THREADS)
def _plain_accumulate(features: U16s, weights: F32s, out: F32s, width: U32, inputs: U32, count: U32) -> None:
    at = u32(cuda.grid(1))
    if at >= count:
        return
    perspective, column = u32(at // width), u32(at % width)
    total = f32(quantize(weights[u32((inputs + BUCKET_ROWS) * width + column)], SCALE))
    for entry in range(MAX_PIECES):
        feature = u32(features[u32(perspective * MAX_PIECES + entry)])
        if feature >= inputs:
            break
        shared = weights[u32((inputs + feature % BUCKET_ROWS) * width + column)]
        total += f32(quantize(weights[u32(feature * width + column)] + shared, SCALE))
    out[at] = total * UNIT


@kernel(THREADS)
def _plain_ft_gradient(features: U16s, errors: F32s, gradient: F32s, width: U32, inputs: U32, count: U32) -> None:
    at = u32(cuda.grid(1))
    if at >= count or errors[at] == ZERO:
        return
    perspective, column, error = u32(at // width), u32(at % width), errors[at]
    for entry in range(MAX_PIECES):
        feature = u32(features[u32(perspective * MAX_PIECES + entry)])
        if feature >= inputs:
            break
        cuda.atomic.add(carray(gradient, inputs * width), u32(feature * width + column), error)


class PlainKernels:
    def __init__(self, device: Device, model: Model, examples: Examples) -> None:
        topology, self._stream = model.architecture.topology, device.stream()
        self._sizes = topology.width, topology.ft.rows, 2 * len(examples.targets) * topology.width

        def resident(array: np.ndarray) -> Buffer:
            buffer = device.allocate(array.size, array.dtype)
            upload(self._stream, buffer, array.ravel())
            return buffer

        ft_rows = np.concatenate([model.weights[tensor.name] for tensor in topology.table_layers[0].tensors], axis=1)
        self._features, self._weights = resident(examples.features), resident(ft_rows)
        self._accumulators = device.allocate(self._sizes[2], np.float32)
        self._gradient = resident(np.zeros(topology.ft.rows * topology.width, np.float32))
        self._accumulate()
        self.accumulators = download(self._stream, self._accumulators).reshape(-1, 2, topology.width // 2)
        # The time depends only on which errors are zero: those behind a shut gate or a silent partner.
        is_open = (self.accumulators > UNIT / 2) & (self.accumulators < 1 - UNIT / 2) & (self.accumulators[:, ::-1] > 0)
        self.errors = is_open.astype(np.float32)
        self._errors = resident(self.errors)

    def _launch(self, chosen: Kernel, *buffers: Buffer) -> None:
        self._stream.launch(chosen, ceil_div(self._sizes[2], THREADS), self._features, *buffers, *self._sizes)
        self._stream.synchronize()

    def _accumulate(self) -> None:
        self._launch(_plain_accumulate, self._weights, self._accumulators)

    def _sum_gradient(self) -> None:
        self._launch(_plain_ft_gradient, self._errors, self._gradient)

    def gradient(self) -> FloatArray:
        self._stream.zero(self._gradient)
        self._sum_gradient()
        return download(self._stream, self._gradient).reshape(-1, self._sizes[0])

    def milliseconds(self, seconds: float) -> dict[str, float]:
        """The plain kernels' times, under the names of the kernels that replace them."""
        return {
            "accumulate": median_milliseconds(self._accumulate, seconds),
            "sum_ft_gradient": median_milliseconds(self._sum_gradient, seconds),
        }
