"""What a file without a header may be, if its size is not that of any net of the architecture."""

import bisect
from collections.abc import Callable

from cudatrainer.nets.architecture import Architecture
from kernels.limits import MAX_WIDTH, WIDTH_MULTIPLE

WIDTHS = range(8, 2 * MAX_WIDTH + 1, 8)  # engines take whole vectors
PADDED_TO = 64


def _packed_bytes(architecture: Architecture) -> int:
    *parts, last = architecture.layout.parts(architecture.topology)
    return sum(part.bytes for part in parts) + last.bytes - last.padding


def _one_perspective_bytes(architecture: Architecture) -> int:
    topology = architecture.topology
    l1 = (part for part in architecture.layout.parts(topology) if part.tensor == topology.dense_layers[0].weights)
    return _packed_bytes(architecture) - sum(part.bytes - part.padding for part in l1) // 2


def _packed_float_bytes(architecture: Architecture) -> int:
    return 4 * sum(tensor.size for tensor in architecture.topology.packed_tensors)


def _all_float_bytes(architecture: Architecture) -> int:
    return 4 * sum(tensor.size for tensor in architecture.topology.tensors)


def _width_with(size: int, architecture: Architecture, bytes_of: Callable[[Architecture], int]) -> int | None:
    place = bisect.bisect_right(WIDTHS, size, key=lambda width: bytes_of(architecture.with_width(width)))
    unpadded = bytes_of(architecture.with_width(WIDTHS[place - 1]))
    return WIDTHS[place - 1] if size in (unpadded, unpadded + -unpadded % PADDED_TO) else None


def explain_size(architecture: Architecture, size: int) -> str | None:
    if width := _width_with(size, architecture, _packed_bytes):
        supported = f"a width must be a multiple of {WIDTH_MULTIPLE} up to {MAX_WIDTH}"
        return f"its size is that of {architecture.name} at width {width}, which is not supported: {supported}"
    for bytes_of in (_packed_float_bytes, _all_float_bytes):
        if width := _width_with(size, architecture, bytes_of):
            return (
                f"its size is that of bullet's floats (raw.bin) at width {width}, which are not read; give "
                "quantised.bin, or import the folder optimiser_state with convertCheckpoint"
            )
    if width := _width_with(size, architecture, _one_perspective_bytes):
        return (
            f"its size is that of a net of one perspective at width {width}, which is not supported: "
            "L1 must read both sides' accumulators"
        )
    return None
